//! Evaluates the binary ops that take more than one line to define.

use super::eval::{aligned, finish, fits_int64, integer_binary, numeric_binary, zip};
use crate::error::unsupported;
use crate::ops::Site;
use crate::tensor::{DType, Tensor};
use anyhow::Result;

pub fn mul(s: &Site) -> Result<Tensor> {
    if s.dtype(0).is_complex() {
        return complex_mul(s);
    }

    let x = s.tensor(0);
    let y = s.tensor(1);
    let shape = s.output_shape()?;
    if let Some(scaled) = scale_channels(x, y, &shape).or_else(|| scale_channels(y, x, &shape)) {
        return Ok(scaled);
    }
    numeric_binary(s, |x, y| x * y, |x, y| Some(x.wrapping_mul(y)))
}

/// The product as a recipe, which copies no weights, if there is one factor per channel.
fn scale_channels(weights: &Tensor, factors: &Tensor, shape: &[usize]) -> Option<Tensor> {
    if weights.dtype() != DType::F32 || weights.shape() != shape {
        return None;
    }
    let own_axis = factors
        .shape()
        .iter()
        .position(|&extent| extent == factors.len())?;
    if factors.len() >= weights.len() || factors.splat_element().is_some() {
        return None;
    }

    let axis = own_axis + shape.len() - factors.rank();
    Some(weights.scaled(axis, factors.values().into_owned()))
}

fn complex_mul(s: &Site) -> Result<Tensor> {
    let operands = aligned(s)?;
    let x = operands[0].cast(DType::C128).bytes();
    let y = operands[1].cast(DType::C128).bytes();
    let size = DType::C128.size();

    let mut parts = Vec::with_capacity(2 * operands[0].len());
    for (x, y) in x.chunks(size).zip(y.chunks(size)) {
        let [a, b]: [f64; 2] = bytemuck::pod_read_unaligned(x);
        let [c, d]: [f64; 2] = bytemuck::pod_read_unaligned(y);
        parts.extend([a * c - b * d, a * d + b * c]);
    }

    let bytes = Tensor::vector(parts).bytes();
    finish(
        s,
        Tensor::from_bytes(DType::C128, operands[0].shape(), bytes)?,
    )
}

pub fn floor_div(s: &Site) -> Result<Tensor> {
    let is_double = s.dtype(0) == DType::F64;
    let float = |x: f64, y: f64| {
        // The quotient rounds to the operands' precision before it is floored.
        let quotient = if is_double {
            x / y
        } else {
            f64::from((x / y) as f32)
        };
        quotient.floor()
    };
    let integer = |x: i64, y: i64| {
        let truncated = x.checked_div(y)?;
        let was_rounded_up = x % y != 0 && (x < 0) != (y < 0);
        Some(truncated - i64::from(was_rounded_up))
    };
    numeric_binary(s, float, integer)
}

/// The result has the sign of the divisor, where `%` gives that of the dividend.
pub fn floor_mod(s: &Site) -> Result<Tensor> {
    let float = |x: f64, y: f64| {
        let remainder = x % y;
        let has_wrong_sign = remainder != 0.0 && (x < 0.0) != (y < 0.0);
        if has_wrong_sign {
            remainder + y
        } else {
            remainder
        }
    };
    let integer = |x: i64, y: i64| {
        let remainder = x.checked_rem(y)?;
        let has_wrong_sign = remainder != 0 && (x < 0) != (y < 0);
        Some(if has_wrong_sign {
            remainder + y
        } else {
            remainder
        })
    };
    numeric_binary(s, float, integer)
}

pub fn pow(s: &Site) -> Result<Tensor> {
    numeric_binary(s, libm::pow, |base, exponent| {
        let exponent = u32::try_from(exponent).ok()?;
        Some(base.wrapping_pow(exponent))
    })
}

/// Unlike `f64::max`, this keeps a NaN in either operand.
pub fn maximum(s: &Site) -> Result<Tensor> {
    let float = |x: f64, y: f64| if x > y || x.is_nan() { x } else { y };
    numeric_binary(s, float, |x, y| Some(x.max(y)))
}

/// Unlike `f64::min`, this keeps a NaN in either operand.
pub fn minimum(s: &Site) -> Result<Tensor> {
    let float = |x: f64, y: f64| if x < y || x.is_nan() { x } else { y };
    numeric_binary(s, float, |x, y| Some(x.min(y)))
}

pub fn squared_difference(s: &Site) -> Result<Tensor> {
    numeric_binary(
        s,
        |x, y| (x - y) * (x - y),
        |x, y| Some(x.wrapping_sub(y).wrapping_pow(2)),
    )
}

pub fn right_shift(s: &Site) -> Result<Tensor> {
    let bits = 8 * s.dtype(0).size() as i64;
    integer_binary(s, |x, shift| Some(x >> shift.clamp(0, bits - 1)))
}

pub fn add_n(s: &Site) -> Result<Tensor> {
    let dtype = s.dtype(0);
    if !dtype.is_float() && !fits_int64(dtype) {
        unsupported!("it cannot be evaluated for {dtype}");
    }

    let add = |sum, term| {
        if dtype.is_float() {
            zip(&[sum, term], |x: f64, y| x + y)
        } else {
            zip(&[sum, term], i64::wrapping_add)
        }
    };
    let sum = aligned(s)?.into_iter().reduce(add);
    finish(s, sum.expect("at least two operands"))
}
