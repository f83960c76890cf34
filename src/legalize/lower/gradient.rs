//! The gradients of activations, which a model that trains or explains itself computes.
//!
//! Each multiplies the incoming gradient by the activation's slope. A slope is a function of the activation's input `x`,
//! or of its output `y`.

use super::activation::LEAKY_RELU_ALPHA;
use super::prelude::*;
use crate::compose::math::{SELU_ALPHA, SELU_SCALE};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("ReluGrad", |b, n| gradient_first(b, n, relu_slope)),
        one("Relu6Grad", |b, n| gradient_first(b, n, relu6_slope)),
        one("LeakyReluGrad", leaky_relu_gradient),
        one("EluGrad", |b, n| gradient_first(b, n, elu_slope)),
        one("SeluGrad", |b, n| gradient_first(b, n, selu_slope)),
        one("SoftplusGrad", |b, n| gradient_first(b, n, softplus_slope)),
        one("SoftsignGrad", |b, n| gradient_first(b, n, softsign_slope)),
        one("SigmoidGrad", |b, n| gradient_last(b, n, sigmoid_slope)),
        one("TanhGrad", |b, n| gradient_last(b, n, tanh_slope)),
        one("ReciprocalGrad InvGrad", |b, n| {
            gradient_last(b, n, reciprocal_slope)
        }),
    ]
}

/// For an op whose operands are the incoming gradient and what the slope depends on. The slope may be boolean.
fn gradient_first(
    b: &mut Builder,
    n: &Node,
    slope: impl Fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let [gradient, x] = n.inputs()?;
    let slope = slope(b, x)?;
    let slope = b.cast(slope, b.dtype(gradient))?;
    b.mul(gradient, slope)
}

/// For an op with the operands the other way round.
fn gradient_last(
    b: &mut Builder,
    n: &Node,
    slope: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let [y, gradient] = n.inputs()?;
    if b.dtype(y).is_complex() {
        unsupported!("tf2lite converts it only for real numbers");
    }
    let slope = slope(b, y)?;
    b.mul(gradient, slope)
}

fn leaky_relu_gradient(b: &mut Builder, n: &Node) -> Result<Value> {
    let alpha = n.attr_or("alpha", LEAKY_RELU_ALPHA)?;
    gradient_first(b, n, |b, x| {
        let is_positive = b.greater(x, 0)?;
        let leak = b.scalar_like(x, alpha.into());
        b.select(is_positive, 1, leak)
    })
}

fn relu_slope(b: &mut Builder, x: Value) -> Result<Value> {
    b.greater(x, 0)
}

fn relu6_slope(b: &mut Builder, x: Value) -> Result<Value> {
    let is_positive = b.greater(x, 0)?;
    let is_below_six = b.less(x, 6)?;
    b.and(is_positive, is_below_six)
}

fn elu_slope(b: &mut Builder, y: Value) -> Result<Value> {
    exponential_slope(b, y, 1.0, 1.0)
}

fn selu_slope(b: &mut Builder, y: Value) -> Result<Value> {
    exponential_slope(b, y, SELU_SCALE, SELU_ALPHA)
}

/// Of a function that is `scale * alpha * (exp(x) - 1)` below zero, and `scale * x` above.
fn exponential_slope(b: &mut Builder, y: Value, scale: f64, alpha: f64) -> Result<Value> {
    let is_negative = b.less(y, 0)?;
    let shifted = b.add(y, scale * alpha)?;
    b.select(is_negative, shifted, scale)
}

fn softplus_slope(b: &mut Builder, x: Value) -> Result<Value> {
    b.apply(Code::Logistic, &[x])
}

fn softsign_slope(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let divisor = b.add(magnitude, 1)?;
    let square = b.square(divisor)?;
    b.div(1, square)
}

fn sigmoid_slope(b: &mut Builder, y: Value) -> Result<Value> {
    let complement = b.sub(1, y)?;
    b.mul(y, complement)
}

fn tanh_slope(b: &mut Builder, y: Value) -> Result<Value> {
    let square = b.square(y)?;
    b.sub(1, square)
}

fn reciprocal_slope(b: &mut Builder, y: Value) -> Result<Value> {
    let square = b.square(y)?;
    b.neg(square)
}
