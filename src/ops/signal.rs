//! Complex numbers and Fourier transforms.

mod parts;

use super::Site;
use super::row::{Class, Limit, Row};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType::{C64, C128, F32, F64};
use crate::tensor::Tensor;
use anyhow::{Result, bail};
use std::f64::consts::TAU;

/// The real and the imaginary part.
type Complex = [f64; 2];

// The operands of RFFT2D.
const INPUT: usize = 0;
const FFT_LENGTH: usize = 1;

pub fn rows() -> Vec<Row> {
    let part = |code| Row::new(code, 1..=1, infer_part).class(Class::Elementwise);

    vec![
        part(Code::Real).eval(|s| map_complex(s, |[real, _]| real)),
        part(Code::Imag).eval(|s| map_complex(s, |[_, imaginary]| imaginary)),
        part(Code::ComplexAbs)
            .eval(|s| map_complex(s, |[real, imaginary]| libm::hypot(real, imaginary))),
        Row::new(Code::Rfft2d, 2..=2, infer_rfft)
            .dtypes(&[F32])
            .int32_operands(&[FFT_LENGTH])
            .limit(rfft_limit)
            .eval(eval_rfft),
    ]
}

fn infer_part(s: &Site) -> Result<Type> {
    match s.dtype(0) {
        C64 => Ok(s.ty(0).with_dtype(F32)),
        C128 => Ok(s.ty(0).with_dtype(F64)),
        other => bail!("it needs complex numbers, not {other}"),
    }
}

fn map_complex(s: &Site, f: fn(Complex) -> f64) -> Result<Tensor> {
    // A splat is computed once, and stays a splat.
    let x = s
        .tensor(0)
        .splat_element()
        .unwrap_or_else(|| s.tensor(0).clone());

    let bytes = x.cast(C128).bytes();
    let numbers = bytes
        .chunks_exact(C128.size())
        .map(bytemuck::pod_read_unaligned);
    let result = Tensor::from_vec(x.shape(), numbers.map(f).collect());
    Ok(result
        .cast(s.outputs[0].dtype)
        .broadcast(&s.output_shape()?))
}

fn infer_rfft(s: &Site) -> Result<Type> {
    let dtype = match s.dtype(INPUT) {
        F32 => C64,
        F64 => C128,
        other => bail!("it needs float32 or float64, not {other}"),
    };

    s.dims_of_rank::<1>(FFT_LENGTH)?;
    let lengths = s
        .extents(FFT_LENGTH)?
        .unwrap_or_else(|| vec![Dim::fresh(), Dim::fresh()]);
    let [height, width] = lengths[..] else {
        bail!("it needs two lengths, not {}", lengths.len())
    };

    let Some(dims) = s.dims(INPUT) else {
        return Ok(Type::unranked(dtype));
    };
    let [batch @ .., _, _] = dims else {
        bail!("it needs at least two axes")
    };

    // The spectrum of a real signal is symmetric, so only its first half is kept.
    let bins = if width.is(0) {
        width
    } else {
        width.floor_div(2).plus(Dim::ONE)
    };
    Ok(Type::new(dtype, [batch, &[height, bins]].concat()))
}

fn rfft_limit(s: &Site) -> Option<Limit> {
    const LEAST_HEIGHT: i64 = 1;
    const LEAST_WIDTH: i64 = 2;

    let lengths = s.input(FFT_LENGTH).elements()?;
    for (length, least) in lengths.into_iter().zip([LEAST_HEIGHT, LEAST_WIDTH]) {
        if let Some(length) = length.and_then(Dim::value)
            && (length < least || length.count_ones() != 1)
        {
            return Some(Limit::Other("takes only lengths that are powers of two"));
        }
    }
    None
}

/// Crops each image to the lengths, or pads it with zeros, and transforms its rows and then its columns.
fn eval_rfft(s: &Site) -> Result<Tensor> {
    if rfft_limit(s).is_some() {
        unsupported!("it can be evaluated only for lengths that are powers of two");
    }
    let (x, lengths) = (s.tensor(0), s.tensor(1).values::<i64>());
    let (height, width) = (lengths[0] as usize, lengths[1] as usize);
    let (batch, &[own_height, own_width]) =
        x.shape().split_last_chunk().expect("at least two axes");
    let (values, bins) = (x.values::<f64>(), width / 2 + 1);
    let mut spectra = Vec::new();
    for image in 0..batch.iter().product() {
        let at = |row, column| {
            let inside = row < own_height && column < own_width;
            [
                if inside {
                    values[(image * own_height + row) * own_width + column]
                } else {
                    0.0
                },
                0.0,
            ]
        };
        let rows: Vec<_> = (0..height)
            .map(|row| fft((0..width).map(|column| at(row, column)).collect()))
            .collect();
        let columns: Vec<_> = (0..bins)
            .map(|bin| fft(rows.iter().map(|row| row[bin]).collect()))
            .collect();
        spectra
            .extend((0..height).flat_map(|row| columns.iter().flat_map(move |column| column[row])));
    }
    let bytes = Tensor::vector(spectra).bytes();
    Ok(Tensor::from_bytes(C128, &s.output_shape()?, bytes)?.cast(s.outputs[0].dtype))
}

/// The length must be a power of two.
fn fft(signal: Vec<Complex>) -> Vec<Complex> {
    let len = signal.len();
    if len == 1 {
        return signal;
    }
    let [even, odd] = [0, 1].map(|first| fft(signal[first..].iter().step_by(2).copied().collect()));
    let bin = |index: usize| {
        let (sin, cos) = libm::sincos(-TAU * index as f64 / len as f64);
        let (even, odd) = (even[index % (len / 2)], odd[index % (len / 2)]);
        [
            even[0] + odd[0] * cos - odd[1] * sin,
            even[1] + odd[0] * sin + odd[1] * cos,
        ]
    };
    (0..len).map(bin).collect()
}
