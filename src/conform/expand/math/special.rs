//! Functions that TFLite has no builtin for, in float32.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::f64::consts::{PI, TAU};

/// `atanh(erf(x)) / x` in powers of `x²` up to `x = 4`: a minimax fit for the relative error of `erf`.
const ERF: [f64; 7] = [
    1.418528787e-07,
    -5.668486614e-06,
    8.763739268e-05,
    -6.197848284e-04,
    -1.918306095e-04,
    1.027690557e-01,
    1.128379274e+00,
];
/// `erfc(x) exp(x²) / t` in powers of `t = 2 / (2 + x)` up to `x = 10.1`: a minimax fit for the relative error.
const ERFC: [f64; 10] = [
    1.198245324e-02,
    -1.216525431e-01,
    4.252546312e-01,
    -6.652657631e-01,
    4.174531007e-01,
    -9.634870534e-02,
    2.248931466e-01,
    2.387762252e-01,
    2.828422295e-01,
    2.820652050e-01,
];
/// What Stirling's series adds to the leading terms, times `x`, in powers of `1 / x²`.
const STIRLING: [f64; 3] = [1.0 / 1260.0, -1.0 / 360.0, 1.0 / 12.0];
/// What `log(x) - 1 / 2x` exceeds `digamma(x)` by, in powers of `1 / x²`.
const DIGAMMA: [f64; 4] = [1.0 / 252.0, -1.0 / 120.0, 1.0 / 12.0, 0.0];

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let function = match op.code {
        Code::Digamma => digamma,
        Code::Erf => erf,
        Code::Erfc => erfc,
        Code::Expm1 => expm1,
        Code::Lgamma => lgamma,
        Code::Log1p => log1p,
        Code::Softplus => softplus,
        _ => return Ok(None),
    };
    function(b, op.inputs[0]).map(Some)
}

/// The highest power comes first.
pub fn polynomial(b: &mut Builder, x: Value, coefficients: &[f64]) -> Result<Value> {
    let leading = b.scalar_like(x, coefficients[0]);
    coefficients[1..]
        .iter()
        .try_fold(leading, |sum, &coefficient| {
            let raised = b.mul(x, sum)?;
            b.add(raised, coefficient)
        })
}

/// The kernels of MINIMUM and MAXIMUM pass on a NaN only from their second operand.
fn at_most(b: &mut Builder, x: Value, bound: f64) -> Result<Value> {
    b.minimum(bound, x)
}

fn erf(b: &mut Builder, x: Value) -> Result<Value> {
    let square = b.square(x)?;
    let square = at_most(b, square, 16.0)?;
    let slope = polynomial(b, square, &ERF)?;
    let argument = b.mul(x, slope)?;
    b.apply(Code::Tanh, &[argument])
}

fn erfc(b: &mut Builder, x: Value) -> Result<Value> {
    let size = b.abs(x)?;
    let shifted = b.add(size, 2.0)?;
    let t = b.div(2.0, shifted)?;
    let (series, square) = (polynomial(b, t, &ERFC)?, b.square(x)?);
    let exponent = b.neg(square)?;
    let (factor, decay) = (b.mul(series, t)?, b.exp(exponent)?);
    let tail = b.mul(factor, decay)?;
    let (negative, mirrored) = (b.less(x, 0.0)?, b.sub(2.0, tail)?);
    b.select(negative, mirrored, tail)
}

/// `tanh(x / 2) (exp(x) + 1)`, in which nothing cancels.
fn expm1(b: &mut Builder, x: Value) -> Result<Value> {
    let (half, exp) = (b.mul(x, 0.5)?, b.exp(x)?);
    let (ratio, sum) = (b.apply(Code::Tanh, &[half])?, b.add(exp, 1.0)?);
    b.mul(ratio, sum)
}

/// `log(1 + x)` as it is, and corrected by `tanh(log(1 + x) / 2) = x / (2 + x)`, which needs a finite logarithm.
///
/// Near zero the sum rounds most of `x` away, and XNNPACK's logarithm adds an error of the same size.
fn logs_of_sum(b: &mut Builder, x: Value) -> Result<(Value, Value)> {
    let (sum, divisor) = (b.add(x, 1.0)?, b.add(x, 2.0)?);
    let (plain, wanted) = (b.log(sum)?, b.div(x, divisor)?);
    let half = b.mul(plain, 0.5)?;
    let reached = b.apply(Code::Tanh, &[half])?;
    let gap = b.sub(wanted, reached)?;
    let correction = b.mul(gap, 2.0)?;
    Ok((plain, b.add(plain, correction)?))
}

fn log1p(b: &mut Builder, x: Value) -> Result<Value> {
    let ((plain, corrected), size) = (logs_of_sum(b, x)?, b.abs(x)?);
    let is_small = b.less(size, 1.0)?;
    b.select(is_small, corrected, plain)
}

/// `max(x, 0) + log(1 + exp(-|x|))`. No step has a wide range, so each can be quantized.
fn softplus(b: &mut Builder, x: Value) -> Result<Value> {
    let (size, ramp) = (b.abs(x)?, b.apply(Code::Relu, &[x])?);
    let exp = b.neg(size).and_then(|exponent| b.exp(exponent))?;
    let (_, bend) = logs_of_sum(b, exp)?;
    b.add(ramp, bend)
}

/// Below zero, `Γ(x) Γ(-x) = -π / (x sin(πx))`.
fn lgamma(b: &mut Builder, x: Value) -> Result<Value> {
    let (size, nearest) = (b.abs(x)?, b.round(x)?);
    let (direct, fraction) = (lgamma_of_positive(b, size)?, b.sub(x, nearest)?);
    let distance = b.abs(fraction)?;
    let angle = b.mul(distance, PI)?;
    let sine = b.apply(Code::Sin, &[angle])?;
    let (log_sine, log_size) = (b.log(sine)?, b.log(size)?);
    let divisor = b.apply(Code::AddN, &[direct, log_sine, log_size])?;
    let (is_pole, reflected) = (b.equal(fraction, 0.0)?, b.sub(PI.ln(), divisor)?);
    let (not_positive, reflected) = (
        b.less_equal(x, 0.0)?,
        b.select(is_pole, f64::INFINITY, reflected)?,
    );
    b.select(not_positive, reflected, direct)
}

/// Stirling's series at `x + 4`, where it is accurate, less the logarithm of `x (x + 1) (x + 2) (x + 3)`.
fn lgamma_of_positive(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, 4.0)?;
    let (log, weight, inverse) = (b.log(shifted)?, b.add(x, 3.5)?, b.div(1.0, shifted)?);
    let (log_less_one, inverse_square) = (b.sub(log, 1.0)?, b.square(inverse)?);
    let (leading, series) = (
        b.mul(weight, log_less_one)?,
        polynomial(b, inverse_square, &STIRLING)?,
    );
    let series = b.mul(series, inverse)?;
    let rest = b.add(series, (TAU.ln() - 1.0) / 2.0)?;
    // Past this bound the product would overflow, and its logarithm is lost in rounding anyway.
    let bounded = at_most(b, x, 1e9)?;
    let last = b.add(bounded, 3.0)?;
    let outer = b.mul(bounded, last)?;
    let inner = b.add(outer, 2.0)?;
    let product = b.mul(outer, inner)?;
    let log_product = b.log(product)?;
    let difference = b.sub(leading, log_product)?;
    b.add(difference, rest)
}

/// Below zero, `ψ(x) = ψ(1 - x) - π cot(πx)`.
fn digamma(b: &mut Builder, x: Value) -> Result<Value> {
    let (not_positive, mirrored, nearest) = (b.less_equal(x, 0.0)?, b.sub(1.0, x)?, b.round(x)?);
    let (positive, fraction) = (b.select(not_positive, mirrored, x)?, b.sub(x, nearest)?);
    let (direct, angle) = (digamma_of_positive(b, positive)?, b.mul(fraction, PI)?);
    let [cosine, sine] = b.rotation(angle)?;
    let cotangent = b.div(cosine, sine)?;
    let term = b.mul(cotangent, PI)?;
    let (is_pole, reflected) = (b.equal(fraction, 0.0)?, b.sub(direct, term)?);
    let reflected = b.select(is_pole, f64::NAN, reflected)?;
    b.select(not_positive, reflected, direct)
}

/// The asymptotic series at `x + 4`, less `1 / x + ... + 1 / (x + 3)`.
fn digamma_of_positive(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, 4.0)?;
    let (log, inverse) = (b.log(shifted)?, b.div(1.0, shifted)?);
    let (half, inverse_square) = (b.mul(inverse, 0.5)?, b.square(inverse)?);
    let series = polynomial(b, inverse_square, &DIGAMMA)?;
    let mut excess = b.add(series, half)?;
    for step in (0..4i64).rev() {
        let divisor = b.add(x, step)?;
        let term = b.div(1.0, divisor)?;
        excess = b.add(excess, term)?;
    }
    b.sub(log, excess)
}
