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
use rustfft::num_complex::Complex64;
use rustfft::{Fft, FftPlannerScalar};

// The operands of RFFT2D.
const INPUT: usize = 0;
const FFT_LENGTH: usize = 1;

pub fn rows() -> Vec<Row> {
    let part = |code| Row::new(code, 1..=1, infer_part).class(Class::Elementwise);

    vec![
        part(Code::Real).eval(|s| map_complex(s, |z| z.re)),
        part(Code::Imag).eval(|s| map_complex(s, |z| z.im)),
        part(Code::ComplexAbs).eval(|s| map_complex(s, |z| libm::hypot(z.re, z.im))),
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

fn map_complex(s: &Site, f: fn(Complex64) -> f64) -> Result<Tensor> {
    // A splat is computed once, and stays a splat.
    let x = s
        .tensor(0)
        .splat_element()
        .unwrap_or_else(|| s.tensor(0).clone());

    let bytes = x.cast(C128).bytes();
    let numbers = bytes
        .chunks_exact(C128.size())
        .map(bytemuck::pod_read_unaligned)
        .map(|[re, im]: [f64; 2]| Complex64::new(re, im));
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
    let bins = match width.value() {
        Some(0) => width,
        Some(width) => Dim::known(width / 2 + 1),
        None => Dim::derived("bins", &[width]),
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

/// Crops each image to the lengths, or pads it with zeros, and transforms it in float64.
fn eval_rfft(s: &Site) -> Result<Tensor> {
    if rfft_limit(s).is_some() {
        unsupported!("it can be evaluated only for lengths that are powers of two");
    }

    let x = s.tensor(INPUT);
    let values = x.values::<f64>();
    let (batch, &[input_height, input_width]) =
        x.shape().split_last_chunk().expect("at least two axes");
    let lengths = s.tensor(FFT_LENGTH).values::<i64>();
    let height = lengths[0] as usize;
    let width = lengths[1] as usize;
    let shape = s.output_shape()?;
    if batch.contains(&0) {
        // Planning takes memory by the lengths, even if there is nothing to transform.
        return Ok(Tensor::zeros(s.outputs[0].dtype, &shape));
    }

    // Vector instructions would make the rounding depend on the processor.
    let mut planner = FftPlannerScalar::new();
    let row_fft = planner.plan_fft_forward(width);
    let column_fft = planner.plan_fft_forward(height);

    let mut parts = Vec::new();
    for index in 0..batch.iter().product() {
        let mut image = vec![Complex64::ZERO; height * width];
        for (y, row) in image.chunks_mut(width).take(input_height).enumerate() {
            let input_row = &values[(index * input_height + y) * input_width..][..input_width];
            for (pixel, &value) in row.iter_mut().zip(input_row) {
                pixel.re = value;
            }
        }

        for bin in half_spectrum(image, &*row_fft, &*column_fft) {
            parts.extend([bin.re, bin.im]);
        }
    }

    let spectra = Tensor::from_bytes(C128, &shape, Tensor::vector(parts).bytes())?;
    Ok(spectra.cast(s.outputs[0].dtype))
}

/// Transforms the rows of a real image, and then those columns that symmetry does not make redundant.
fn half_spectrum(
    mut image: Vec<Complex64>,
    row_fft: &dyn Fft<f64>,
    column_fft: &dyn Fft<f64>,
) -> Vec<Complex64> {
    let width = row_fft.len();
    let height = column_fft.len();
    let bins = width / 2 + 1;

    row_fft.process(&mut image);
    let mut columns = first_columns(&image, width, bins);
    column_fft.process(&mut columns);
    first_columns(&columns, height, height)
}

/// The first `count` columns of a row-major matrix, one after another. With all of them, that is its transpose.
fn first_columns(matrix: &[Complex64], width: usize, count: usize) -> Vec<Complex64> {
    let column = |index: usize| matrix[index..].iter().step_by(width).copied();
    (0..count).flat_map(column).collect()
}
