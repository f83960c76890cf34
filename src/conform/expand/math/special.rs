//! Functions that TFLite has no builtin for, in float32.
//!
//! The error functions are fitted polynomials. `expm1` and `log1p` go through TANH, whose kernels stay accurate near
//! zero. The gamma functions shift their argument up to where an asymptotic series is accurate, and reflect a negative
//! one. Both sides of every choice are computed, and a SELECT picks one.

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
/// The square of the largest `x` that `ERF` is fitted for. Past it, `erf` rounds to one.
const ERF_MOST_SQUARE: f64 = 16.0;
/// What the gamma functions add to their argument before they apply a series.
const GAMMA_SHIFT: i64 = 4;
/// Past this, a product of four factors would overflow, and its logarithm is lost in rounding anyway.
const MOST_GAMMA_FACTOR: f64 = 1e9;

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

/// By Horner's rule. The highest power comes first.
pub fn polynomial(b: &mut Builder, x: Value, coefficients: &[f64]) -> Result<Value> {
    let mut sum = b.scalar_like(x, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        let raised = b.mul(x, sum)?;
        sum = b.add(raised, coefficient)?;
    }
    Ok(sum)
}

/// The kernels of MINIMUM and MAXIMUM pass on a NaN only from their second operand.
fn at_most(b: &mut Builder, x: Value, bound: f64) -> Result<Value> {
    b.minimum(bound, x)
}

fn erf(b: &mut Builder, x: Value) -> Result<Value> {
    let square = b.square(x)?;
    let square = at_most(b, square, ERF_MOST_SQUARE)?;
    let slope = polynomial(b, square, &ERF)?;
    let argument = b.mul(x, slope)?;
    b.apply(Code::Tanh, &[argument])
}

fn erfc(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let shifted = b.add(magnitude, 2.0)?;
    let t = b.div(2.0, shifted)?;
    let series = polynomial(b, t, &ERFC)?;

    let square = b.square(x)?;
    let exponent = b.neg(square)?;
    let factor = b.mul(series, t)?;
    let decay = b.exp(exponent)?;
    let tail = b.mul(factor, decay)?;

    // erfc(-x) = 2 - erfc(x)
    let is_negative = b.less(x, 0.0)?;
    let mirrored = b.sub(2.0, tail)?;
    b.select(is_negative, mirrored, tail)
}

/// `tanh(x / 2) (exp(x) + 1)`, in which nothing cancels.
fn expm1(b: &mut Builder, x: Value) -> Result<Value> {
    let half = b.mul(x, 0.5)?;
    let exp = b.exp(x)?;
    let tanh = b.apply(Code::Tanh, &[half])?;
    let sum = b.add(exp, 1.0)?;
    b.mul(tanh, sum)
}

/// Two forms of `log(1 + x)`.
struct LogOfSum {
    /// Near zero the sum rounds most of `x` away, and XNNPACK's logarithm adds an error of the same size.
    plain: Value,
    /// Corrected by `tanh(log(1 + x) / 2) = x / (2 + x)`, which needs a finite logarithm.
    corrected: Value,
}

fn log_of_sum(b: &mut Builder, x: Value) -> Result<LogOfSum> {
    let sum = b.add(x, 1.0)?;
    let divisor = b.add(x, 2.0)?;
    let plain = b.log(sum)?;

    let wanted = b.div(x, divisor)?;
    let half = b.mul(plain, 0.5)?;
    let reached = b.apply(Code::Tanh, &[half])?;
    let gap = b.sub(wanted, reached)?;
    let correction = b.mul(gap, 2.0)?;
    let corrected = b.add(plain, correction)?;
    Ok(LogOfSum { plain, corrected })
}

fn log1p(b: &mut Builder, x: Value) -> Result<Value> {
    let log = log_of_sum(b, x)?;
    let magnitude = b.abs(x)?;
    let is_small = b.less(magnitude, 1.0)?;
    b.select(is_small, log.corrected, log.plain)
}

/// `max(x, 0) + log(1 + exp(-|x|))`. No step has a wide range, so each can be quantized.
fn softplus(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let ramp = b.apply(Code::Relu, &[x])?;
    let exponent = b.neg(magnitude)?;
    let exp = b.exp(exponent)?;
    let bend = log_of_sum(b, exp)?.corrected;
    b.add(ramp, bend)
}

/// Below zero, `Γ(x) Γ(-x) = -π / (x sin(πx))`.
fn lgamma(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let nearest = b.round(x)?;
    let direct = lgamma_of_positive(b, magnitude)?;

    // The sine is taken of the fraction alone, which keeps it accurate for a large `x`.
    let fraction = b.sub(x, nearest)?;
    let distance = b.abs(fraction)?;
    let angle = b.mul(distance, PI)?;
    let sine = b.apply(Code::Sin, &[angle])?;
    let log_sine = b.log(sine)?;
    let log_magnitude = b.log(magnitude)?;
    let log_divisor = b.apply(Code::AddN, &[direct, log_sine, log_magnitude])?;

    let is_pole = b.equal(fraction, 0.0)?;
    let reflected = b.sub(PI.ln(), log_divisor)?;
    let is_reflected = b.less_equal(x, 0.0)?;
    let reflected = b.select(is_pole, f64::INFINITY, reflected)?;
    b.select(is_reflected, reflected, direct)
}

/// Stirling's series at `x + 4`, where it is accurate, less the logarithm of `x (x + 1) (x + 2) (x + 3)`.
fn lgamma_of_positive(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, GAMMA_SHIFT)?;
    let log = b.log(shifted)?;
    let weight = b.add(x, GAMMA_SHIFT as f64 - 0.5)?;
    let inverse = b.div(1.0, shifted)?;
    let log_less_one = b.sub(log, 1.0)?;
    let inverse_square = b.square(inverse)?;
    let leading = b.mul(weight, log_less_one)?;

    let series = polynomial(b, inverse_square, &STIRLING)?;
    let series = b.mul(series, inverse)?;
    let rest = b.add(series, (TAU.ln() - 1.0) / 2.0)?;

    let log_product = log_rising_factorial(b, x)?;
    let difference = b.sub(leading, log_product)?;
    b.add(difference, rest)
}

/// `log(x (x + 1) (x + 2) (x + 3))`. The product of the inner two factors exceeds that of the outer two by 2.
fn log_rising_factorial(b: &mut Builder, x: Value) -> Result<Value> {
    let first = at_most(b, x, MOST_GAMMA_FACTOR)?;
    let last = b.add(first, 3.0)?;
    let outer = b.mul(first, last)?;
    let inner = b.add(outer, 2.0)?;
    let product = b.mul(outer, inner)?;
    b.log(product)
}

/// Below zero, `ψ(x) = ψ(1 - x) - π cot(πx)`.
fn digamma(b: &mut Builder, x: Value) -> Result<Value> {
    let is_reflected = b.less_equal(x, 0.0)?;
    let mirrored = b.sub(1.0, x)?;
    let nearest = b.round(x)?;
    let positive = b.select(is_reflected, mirrored, x)?;
    let fraction = b.sub(x, nearest)?;
    let direct = digamma_of_positive(b, positive)?;

    let angle = b.mul(fraction, PI)?;
    let [cosine, sine] = b.rotation(angle)?;
    let cotangent = b.div(cosine, sine)?;
    let term = b.mul(cotangent, PI)?;

    let is_pole = b.equal(fraction, 0.0)?;
    let reflected = b.sub(direct, term)?;
    let reflected = b.select(is_pole, f64::NAN, reflected)?;
    b.select(is_reflected, reflected, direct)
}

/// The asymptotic series at `x + 4`, less `1 / x + ... + 1 / (x + 3)`.
fn digamma_of_positive(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, GAMMA_SHIFT)?;
    let log = b.log(shifted)?;
    let inverse = b.div(1.0, shifted)?;
    let half_inverse = b.mul(inverse, 0.5)?;
    let inverse_square = b.square(inverse)?;
    let series = polynomial(b, inverse_square, &DIGAMMA)?;

    let mut excess = b.add(series, half_inverse)?;
    for step in (0..GAMMA_SHIFT).rev() {
        let divisor = b.add(x, step)?;
        let term = b.div(1.0, divisor)?;
        excess = b.add(excess, term)?;
    }
    b.sub(log, excess)
}
