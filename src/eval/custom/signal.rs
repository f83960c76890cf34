//! The ops of TFLite Micro's audio front end that keep no state.

use super::number;
use crate::flexbuffer::Flex;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

fn integers(tensor: &Tensor, dtype: DType) -> Result<Vec<i64>> {
    ensure!(tensor.dtype() == dtype, "an operand must be {dtype}");
    Ok(tensor.cast(DType::I64).values::<i64>().into())
}

/// Multiplies each frame by the weights, which are in fixed point.
pub fn window(options: &Flex, frames: &Tensor, weights: &Tensor) -> Result<Tensor> {
    ensure!(
        frames.shape().last() == Some(&weights.len()),
        "it needs a weight for each sample of a frame"
    );
    let shift = number(options, "shift").clamp(0.0, 31.0) as u32;
    let weights = integers(weights, DType::I16)?;
    let pairs = integers(frames, DType::I16)?
        .into_iter()
        .zip(weights.iter().cycle());
    let weighted = pairs.map(|(sample, weight)| {
        ((sample * weight) >> shift).clamp(i16::MIN.into(), i16::MAX.into())
    });
    Ok(Tensor::from_vec(frames.shape(), weighted.collect()).cast(DType::I16))
}

/// The squared magnitudes of a spectrum of pairs. The kernel writes only the bins from `start_index` to `end_index`.
pub fn energy(options: &Flex, spectrum: &Tensor) -> Result<Tensor> {
    let bins = number(options, "start_index") as usize..number(options, "end_index") as usize;
    let parts = integers(spectrum, DType::I16)?;
    let energy = |(bin, [real, imaginary]): (usize, &[i64; 2])| {
        if bins.contains(&bin) {
            real * real + imaginary * imaginary
        } else {
            0
        }
    };
    Ok(
        Tensor::vector(parts.as_chunks().0.iter().enumerate().map(energy).collect())
            .cast(DType::U32),
    )
}
