//! The gradients of activations, which a model that trains or explains itself computes.

use super::activation::{SELU_ALPHA, SELU_SCALE};
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("ReluGrad", |b, n| by_input(b, n, |b, x| b.greater(x, 0))),
        one("Relu6Grad", |b, n| {
            by_input(b, n, |b, x| {
                let (above, below) = (b.greater(x, 0)?, b.less(x, 6)?);
                b.and(above, below)
            })
        }),
        one("LeakyReluGrad", |b, n| {
            let alpha = f64::from(n.attr_or::<f32>("alpha", 0.2)?);
            by_input(b, n, |b, x| {
                let (is_positive, leak) = (b.greater(x, 0)?, b.scalar_like(x, alpha));
                b.select(is_positive, 1, leak)
            })
        }),
        one("EluGrad", |b, n| {
            by_input(b, n, |b, y| exponential_slope(b, y, 1.0, 1.0))
        }),
        one("SeluGrad", |b, n| {
            by_input(b, n, |b, y| exponential_slope(b, y, SELU_SCALE, SELU_ALPHA))
        }),
        one("SoftplusGrad", |b, n| {
            by_input(b, n, |b, x| b.apply(Code::Logistic, &[x]))
        }),
        one("SoftsignGrad", |b, n| {
            by_input(b, n, |b, x| {
                let size = b.abs(x)?;
                let divisor = b.add(size, 1)?;
                let square = b.square(divisor)?;
                b.div(1, square)
            })
        }),
        one("SigmoidGrad", |b, n| {
            by_output(b, n, |b, y| b.sub(1, y).and_then(|rest| b.mul(y, rest)))
        }),
        one("TanhGrad", |b, n| {
            by_output(b, n, |b, y| b.square(y).and_then(|square| b.sub(1, square)))
        }),
        one("ReciprocalGrad InvGrad", |b, n| {
            by_output(b, n, |b, y| b.square(y).and_then(|square| b.neg(square)))
        }),
    ]
}

/// For an op whose operands are the incoming gradient and what the slope depends on.
fn by_input(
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
fn by_output(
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

fn exponential_slope(b: &mut Builder, y: Value, scale: f64, alpha: f64) -> Result<Value> {
    let (negative, shifted) = (b.less(y, 0)?, b.add(y, scale * alpha)?);
    b.select(negative, shifted, scale)
}
