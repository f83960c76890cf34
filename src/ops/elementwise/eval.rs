//! Evaluates elementwise ops. Floats compute in float64 and integers in int64, and both round or wrap afterwards.

use crate::error::unsupported;
use crate::ops::Site;
use crate::schema::Activation;
use crate::tensor::{DType, Element, Tensor};
use anyhow::Result;
use std::cmp::Ordering;

/// The operands at one common shape. That is a scalar if all are splats, so that the result is a splat too.
fn aligned(s: &Site) -> Result<Vec<Tensor>> {
    let (operands, shape) = (s.tensors(), s.output_shape()?);
    let elements: Option<_> = operands.iter().map(Tensor::splat_element).collect();
    Ok(elements.unwrap_or_else(|| {
        operands
            .iter()
            .map(|operand| operand.broadcast(&shape))
            .collect()
    }))
}

fn finish(s: &Site, result: Tensor) -> Result<Tensor> {
    Ok(result
        .cast(s.outputs[0].dtype)
        .broadcast(&s.output_shape()?))
}

fn map<T: Element>(x: &Tensor, f: impl Fn(T) -> T) -> Tensor {
    Tensor::from_vec(x.shape(), x.values().iter().map(|&x| f(x)).collect())
}

fn zip<T: Element, R: Element>(operands: &[Tensor], f: impl Fn(T, T) -> R) -> Tensor {
    let (x, y) = (operands[0].values(), operands[1].values());
    Tensor::from_vec(
        operands[0].shape(),
        x.iter().zip(y.iter()).map(|(&x, &y)| f(x, y)).collect(),
    )
}

fn fits_int64(dtype: DType) -> bool {
    dtype == DType::Bool || (dtype.is_integer() && dtype != DType::U64)
}

pub fn float_unary(s: &Site, f: impl Fn(f64) -> f64) -> Result<Tensor> {
    match s.dtype(0) {
        DType::F32 => finish(s, map(&aligned(s)?[0], |x: f32| f(x.into()) as f32)),
        dtype if dtype.is_float() => finish(s, map(&aligned(s)?[0], f)),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    }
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
    match s.dtype(0) {
        DType::F32 => finish(
            s,
            zip(&aligned(s)?, |x: f32, y| f(x.into(), y.into()) as f32),
        ),
        dtype if dtype.is_float() => finish(s, zip(&aligned(s)?, f)),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    }
}

/// `f` gives `None` where the kernel fails. That is left to run time, since the op may sit in a branch never taken.
pub fn integer_binary(s: &Site, f: impl Fn(i64, i64) -> Option<i64>) -> Result<Tensor> {
    if !fits_int64(s.dtype(0)) {
        unsupported!("it cannot be evaluated for {}", s.dtype(0));
    }
    let operands = aligned(s)?;
    let (x, y) = (operands[0].values(), operands[1].values());
    match x.iter().zip(y.iter()).map(|(&x, &y)| f(x, y)).collect() {
        Some(values) => finish(s, Tensor::from_vec(operands[0].shape(), values)),
        None => unsupported!("an integer divisor is zero, or an exponent negative"),
    }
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

pub fn compare(s: &Site, holds: impl Fn(Option<Ordering>) -> bool) -> Result<Tensor> {
    let operands = aligned(s)?;
    let flags = match s.dtype(0) {
        DType::String => {
            let pairs = operands[0].strings().iter().zip(operands[1].strings());
            Tensor::from_vec(
                operands[0].shape(),
                pairs
                    .map(|(x, y)| u8::from(holds(x.partial_cmp(y))))
                    .collect(),
            )
        }
        dtype if dtype.is_float() => zip(&operands, |x: f64, y| u8::from(holds(x.partial_cmp(&y)))),
        dtype if fits_int64(dtype) => {
            zip(&operands, |x: i64, y| u8::from(holds(x.partial_cmp(&y))))
        }
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    };
    finish(s, flags)
}

/// Weights times one factor per channel stay a recipe.
pub fn mul(s: &Site) -> Result<Tensor> {
    if s.dtype(0).is_complex() {
        return complex_mul(s);
    }
    let shape = s.output_shape()?;
    for (weights, factors) in [(s.tensor(0), s.tensor(1)), (s.tensor(1), s.tensor(0))] {
        let varying = factors
            .shape()
            .iter()
            .position(|&extent| extent == factors.len());
        if let Some(axis) =
            varying.filter(|_| weights.dtype() == DType::F32 && weights.shape() == shape)
            && factors.len() < weights.len()
            && factors.splat_element().is_none()
        {
            return Ok(weights.scaled(
                axis + shape.len() - factors.rank(),
                factors.values().into_owned(),
            ));
        }
    }
    numeric_binary(s, |x, y| x * y, |x, y| Some(x.wrapping_mul(y)))
}

fn complex_mul(s: &Site) -> Result<Tensor> {
    let operands = aligned(s)?;
    let [x, y] = [0, 1].map(|side| operands[side].cast(DType::C128).bytes());
    let product = |(x, y): (&[u8], &[u8])| {
        let [[a, b], [c, d]]: [[f64; 2]; 2] = [x, y].map(bytemuck::pod_read_unaligned);
        [a * c - b * d, a * d + b * c]
    };
    let parts = x
        .chunks(DType::C128.size())
        .zip(y.chunks(DType::C128.size()))
        .flat_map(product)
        .collect();
    finish(
        s,
        Tensor::from_bytes(
            DType::C128,
            operands[0].shape(),
            Tensor::vector(parts).bytes(),
        )?,
    )
}

pub fn floor_div(s: &Site) -> Result<Tensor> {
    // The quotient rounds to the operands' precision before it is floored.
    let single = s.dtype(0) != DType::F64;
    let float = |x: f64, y: f64| {
        if single {
            f64::from((x / y) as f32)
        } else {
            x / y
        }
        .floor()
    };
    numeric_binary(s, float, |x, y| {
        Some(x.checked_div(y)? - i64::from(x % y != 0 && (x < 0) != (y < 0)))
    })
}

pub fn floor_mod(s: &Site) -> Result<Tensor> {
    let float = |x: f64, y: f64| {
        if x % y != 0.0 && (x < 0.0) != (y < 0.0) {
            x % y + y
        } else {
            x % y
        }
    };
    numeric_binary(s, float, |x, y| {
        x.checked_rem(y).map(|rest| {
            if rest != 0 && (x < 0) != (y < 0) {
                rest + y
            } else {
                rest
            }
        })
    })
}

pub fn right_shift(s: &Site) -> Result<Tensor> {
    let most = 8 * s.dtype(0).size() as i64 - 1;
    integer_binary(s, |x, y| Some(x >> y.clamp(0, most)))
}

pub fn add_n(s: &Site) -> Result<Tensor> {
    let dtype = s.dtype(0);
    if !dtype.is_float() && !fits_int64(dtype) {
        unsupported!("it cannot be evaluated for {dtype}");
    }
    let add = |x, y| {
        if dtype.is_float() {
            zip(&[x, y], |x: f64, y| x + y)
        } else {
            zip(&[x, y], i64::wrapping_add)
        }
    };
    finish(
        s,
        aligned(s)?
            .into_iter()
            .reduce(add)
            .expect("at least two operands"),
    )
}

pub fn select(s: &Site) -> Result<Tensor> {
    let operands = aligned(s)?;
    let condition = operands[0].values::<u8>();
    let sources = [operands[2].materialized(), operands[1].materialized()];
    let picks = condition
        .iter()
        .enumerate()
        .map(|(index, &holds)| (usize::from(holds != 0), index, 1));
    finish(s, Tensor::join(&sources, operands[0].shape(), picks))
}

pub fn select_rows(s: &Site) -> Result<Tensor> {
    let condition = s.tensor(0).values::<u8>();
    let run = s.tensor(1).len() / condition.len().max(1);
    let sources = [s.tensor(2).materialized(), s.tensor(1).materialized()];
    let picks = condition
        .iter()
        .enumerate()
        .map(|(index, &holds)| (usize::from(holds != 0), index * run, run));
    Ok(Tensor::join(&sources, &s.output_shape()?, picks))
}

/// The interval that a fused activation clamps to.
pub fn bounds(activation: Activation) -> Option<(f64, f64)> {
    match activation {
        Activation::Relu => Some((0.0, f64::INFINITY)),
        Activation::Relu6 => Some((0.0, 6.0)),
        Activation::ReluN1To1 => Some((-1.0, 1.0)),
        _ => None,
    }
}

pub fn activate(x: &Tensor, activation: Activation) -> Tensor {
    let Some((low, high)) = bounds(activation) else {
        return x.clone();
    };
    match x.dtype() {
        DType::F32 => {
            let (low, high) = (low as f32, high as f32);
            map(x, move |x: f32| x.clamp(low, high))
        }
        dtype if dtype.is_float() => map(x, |x: f64| x.clamp(low, high)).cast(dtype),
        dtype => map(x, |x: i64| x.clamp(low as i64, high as i64)).cast(dtype),
    }
}
