//! Applies a function of numbers to whole tensors.
//!
//! Floats compute in float64 and integers in int64, and both round or wrap afterwards. Float32 is widened one element
//! at a time, so the common case makes no float64 copy.

use crate::error::unsupported;
use crate::ops::Site;
use crate::tensor::{DType, Element, Tensor};
use anyhow::Result;
use std::cmp::Ordering;

/// The operands at one common shape. That is a scalar if all are splats, so that the result is a splat too.
pub fn aligned(s: &Site) -> Result<Vec<Tensor>> {
    let operands = s.tensors();
    let shape = s.output_shape()?;

    if let Some(scalars) = operands.iter().map(Tensor::splat_element).collect() {
        return Ok(scalars);
    }
    Ok(operands
        .iter()
        .map(|operand| operand.broadcast(&shape))
        .collect())
}

/// Gives what was computed from the aligned operands the op's result type.
pub fn finish(s: &Site, result: Tensor) -> Result<Tensor> {
    Ok(result
        .cast(s.outputs[0].dtype)
        .broadcast(&s.output_shape()?))
}

pub fn map<T: Element>(x: &Tensor, f: impl Fn(T) -> T) -> Tensor {
    Tensor::from_vec(x.shape(), x.values().iter().map(|&x| f(x)).collect())
}

/// Combines two aligned operands.
pub fn zip<T: Element, R: Element>(operands: &[Tensor], f: impl Fn(T, T) -> R) -> Tensor {
    let x = operands[0].values();
    let y = operands[1].values();
    let results = x.iter().zip(y.iter()).map(|(&x, &y)| f(x, y));
    Tensor::from_vec(operands[0].shape(), results.collect())
}

/// Whether int64 holds every value of `dtype`.
pub fn fits_int64(dtype: DType) -> bool {
    dtype == DType::Bool || (dtype.is_integer() && dtype != DType::U64)
}

pub fn float_unary(s: &Site, f: impl Fn(f64) -> f64) -> Result<Tensor> {
    let result = match s.dtype(0) {
        DType::F32 => map(&aligned(s)?[0], |x: f32| f(x.into()) as f32),
        dtype if dtype.is_float() => map(&aligned(s)?[0], f),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    };
    finish(s, result)
}

pub fn numeric_unary(
    s: &Site,
    float: impl Fn(f64) -> f64,
    integer: impl Fn(i64) -> i64,
) -> Result<Tensor> {
    if fits_int64(s.dtype(0)) {
        finish(s, map(&aligned(s)?[0], integer))
    } else {
        float_unary(s, float)
    }
}

pub fn float_binary(s: &Site, f: impl Fn(f64, f64) -> f64) -> Result<Tensor> {
    let result = match s.dtype(0) {
        DType::F32 => zip(&aligned(s)?, |x: f32, y| f(x.into(), y.into()) as f32),
        dtype if dtype.is_float() => zip(&aligned(s)?, f),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    };
    finish(s, result)
}

/// `f` gives `None` where the kernel fails. That is left to run time, since the op may sit in a branch never taken.
pub fn integer_binary(s: &Site, f: impl Fn(i64, i64) -> Option<i64>) -> Result<Tensor> {
    if !fits_int64(s.dtype(0)) {
        unsupported!("it cannot be evaluated for {}", s.dtype(0));
    }

    let operands = aligned(s)?;
    let x = operands[0].values();
    let y = operands[1].values();
    let Some(results) = x.iter().zip(y.iter()).map(|(&x, &y)| f(x, y)).collect() else {
        unsupported!("an integer divisor is zero, or an exponent negative");
    };
    finish(s, Tensor::from_vec(operands[0].shape(), results))
}

pub fn numeric_binary(
    s: &Site,
    float: impl Fn(f64, f64) -> f64,
    integer: impl Fn(i64, i64) -> Option<i64>,
) -> Result<Tensor> {
    if s.dtype(0).is_float() {
        float_binary(s, float)
    } else {
        integer_binary(s, integer)
    }
}

/// `holds` gets `None` for a pair with a NaN.
pub fn compare(s: &Site, holds: impl Fn(Option<Ordering>) -> bool) -> Result<Tensor> {
    let operands = aligned(s)?;
    let flag = |order| u8::from(holds(order));

    let flags = match s.dtype(0) {
        DType::String => {
            let pairs = operands[0].strings().iter().zip(operands[1].strings());
            let flags = pairs.map(|(x, y)| flag(x.partial_cmp(y)));
            Tensor::from_vec(operands[0].shape(), flags.collect())
        }
        dtype if dtype.is_float() => zip(&operands, |x: f64, y| flag(x.partial_cmp(&y))),
        dtype if fits_int64(dtype) => zip(&operands, |x: i64, y| flag(x.partial_cmp(&y))),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    };
    finish(s, flags)
}
