//! Kernels for the custom ops whose contracts tf2lite knows.

mod audio;
mod detection;
mod image;
mod signal;

use super::meter::Meter;
use crate::error::unsupported;
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION, Op};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail};

pub fn evaluate(op: &Op, operands: &[Tensor], meter: &mut Meter) -> Result<Vec<Tensor>> {
    let name = op.name();
    let options = op.attrs.get(CUSTOM_OPTIONS);
    match (name.as_str(), operands) {
        (DETECTION, [encodings, scores, anchors]) => {
            detection::post_process(&Flex::decode(&options)?, encodings, scores, anchors, meter)
        }
        ("MaxPoolWithArgmax", [image]) => {
            image::max_pool_with_argmax(&Flex::decode(&options)?, image, meter)
        }
        ("MaxUnpooling2D", [values, indices]) => {
            Ok(vec![image::max_unpool(&options, values, indices, meter)?])
        }
        ("Convolution2DTransposeBias", [x, filter, bias]) => {
            image::transpose_conv(&options, x, filter, bias, meter)
        }
        ("SignalWindow", [frames, weights]) => Ok(vec![signal::window(
            &Flex::decode(&options)?,
            frames,
            weights,
        )?]),
        ("SignalEnergy", [spectrum]) => {
            Ok(vec![signal::energy(&Flex::decode(&options)?, spectrum)?])
        }
        ("DenseImageWarp", [image, flow]) => Ok(vec![image::warp(image, flow)?]),
        ("AudioSpectrogram", [audio]) => Ok(vec![audio::spectrogram(
            &Flex::decode(&options)?,
            audio,
            meter,
        )?]),
        ("Mfcc", [spectrogram, rate]) => {
            let options = Flex::decode(&options)?;
            Ok(vec![audio::mfcc(&options, spectrogram, rate, meter)?])
        }
        _ => unsupported!("tf2lite has no kernel for the custom op {name}"),
    }
}

/// The shape of an operand that a kernel takes only as float32 of rank `N`.
fn float_shape<const N: usize>(tensor: &Tensor) -> Result<[usize; N]> {
    match tensor.shape().try_into() {
        Ok(shape) if tensor.dtype() == DType::F32 => Ok(shape),
        _ => bail!("an operand must be float32 with {N} axes"),
    }
}

/// A numeric or boolean option. One that is missing reads as zero, as it does in the runtime.
fn number(options: &Flex, key: &str) -> f64 {
    options.get(key).number().unwrap_or(0.0)
}
