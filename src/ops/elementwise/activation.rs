//! Activations, as ops of their own and as options fused into other ops.

use super::eval::{float_binary, float_unary, map, numeric_unary};
use super::{binary, unary};
use crate::ops::{Row, Site};
use crate::schema::keys::{ALPHA, APPROXIMATE};
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use std::f64::consts::SQRT_2;

pub fn rows() -> Vec<Row> {
    vec![
        unary(Code::Relu).eval(|s| numeric_unary(s, |x| x.clamp(0.0, f64::INFINITY), |x| x.max(0))),
        unary(Code::Relu6).eval(|s| numeric_unary(s, |x| x.clamp(0.0, 6.0), |x| x.clamp(0, 6))),
        unary(Code::ReluN1To1).eval(|s| float_unary(s, |x| x.clamp(-1.0, 1.0))),
        unary(Code::Relu0To1).eval(|s| float_unary(s, |x| x.clamp(0.0, 1.0))),
        unary(Code::Tanh).eval(|s| float_unary(s, libm::tanh)),
        unary(Code::Logistic).eval(|s| float_unary(s, logistic)),
        unary(Code::Elu).eval(|s| float_unary(s, elu)),
        unary(Code::Softplus).eval(|s| float_unary(s, softplus)),
        unary(Code::HardSwish).eval(|s| float_unary(s, hard_swish)),
        unary(Code::LeakyRelu).eval(eval_leaky_relu),
        unary(Code::Gelu).eval(eval_gelu),
        binary(Code::Prelu, 4)
            .dtypes(&[DType::F32])
            .eval(|s| float_binary(s, prelu)),
    ]
}

fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-x))
}

fn elu(x: f64) -> f64 {
    if x < 0.0 { libm::expm1(x) } else { x }
}

/// `log(1 + exp(x))`, in a form that does not overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + libm::log1p(libm::exp(-x.abs()))
}

fn hard_swish(x: f64) -> f64 {
    x * (x + 3.0).clamp(0.0, 6.0) / 6.0
}

fn prelu(x: f64, alpha: f64) -> f64 {
    if x >= 0.0 { x } else { alpha * x }
}

fn eval_leaky_relu(s: &Site) -> Result<Tensor> {
    let alpha = f64::from(s.attr(ALPHA));
    float_unary(s, |x| if x > 0.0 { x } else { alpha * x })
}

fn eval_gelu(s: &Site) -> Result<Tensor> {
    if s.attr(APPROXIMATE) {
        float_unary(s, approximate_gelu)
    } else {
        float_unary(s, gelu)
    }
}

fn gelu(x: f64) -> f64 {
    0.5 * x * libm::erfc(-x / SQRT_2)
}

fn approximate_gelu(x: f64) -> f64 {
    const SQRT_2_OVER_PI: f64 = 0.797_884_560_802_865_4;
    const CUBIC_FACTOR: f64 = 0.044715;
    0.5 * x * (1.0 + libm::tanh(SQRT_2_OVER_PI * (x + CUBIC_FACTOR * x * x * x)))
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

/// Applies a fused activation to an op's result.
pub fn activate(x: &Tensor, activation: Activation) -> Tensor {
    let Some((low, high)) = bounds(activation) else {
        return x.clone();
    };
    match x.dtype() {
        DType::F32 => {
            let low = low as f32;
            let high = high as f32;
            map(x, move |x: f32| x.clamp(low, high))
        }
        dtype if dtype.is_float() => map(x, |x: f64| x.clamp(low, high)).cast(dtype),
        dtype => map(x, |x: i64| x.clamp(low as i64, high as i64)).cast(dtype),
    }
}
