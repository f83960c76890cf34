//! Bessel functions and normal quantiles in float32. Each is one polynomial, fitted for the least relative error.

use super::special::polynomial;
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::f64::consts::FRAC_1_SQRT_2;

/// `i0e(x) sqrt(x + 4)` in powers of `(x - 4) / (x + 4)`.
const I0E: [f64; 15] = [
    7.246993206e-04,
    -7.905374909e-03,
    -1.926373963e-03,
    3.685200844e-02,
    1.363784723e-03,
    -8.333513126e-02,
    7.079959607e-03,
    1.372506397e-01,
    -6.355929230e-02,
    -1.796271879e-01,
    3.402630387e-01,
    -3.572628408e-01,
    3.300360767e-01,
    -3.465015317e-01,
    5.854896203e-01,
];
/// `i1e(x) sqrt(x + 4)³ / x` in the same powers.
const I1E: [f64; 15] = [
    -6.635531079e-03,
    7.908684063e-03,
    3.122884576e-02,
    -3.431699074e-02,
    -7.164194454e-02,
    7.057322790e-02,
    1.178410326e-01,
    -1.144519906e-01,
    -1.689175419e-01,
    2.462087610e-01,
    1.460716409e-01,
    -7.270257445e-01,
    1.140356469e+00,
    -1.249424177e+00,
    1.011167653e+00,
];
/// `ndtri(p) / (s (2p - 1))` in powers of `9 / s - 2`, where `s² = 9 - log(4p (1 - p))`.
const QUANTILE: [f64; 15] = [
    -1.096499072e-02,
    -1.809643714e-02,
    4.004615815e-02,
    8.252342354e-02,
    -3.798405985e-02,
    -1.468173548e-01,
    -4.041492506e-02,
    1.013382000e-01,
    1.025978079e-01,
    3.888329483e-02,
    -1.079691686e-02,
    -5.264702255e-02,
    -1.783804449e-01,
    -4.535917760e-01,
    1.002076036e+00,
];
/// The 4 in the variable of `I0E` and `I1E`.
const BESSEL_SHIFT: f64 = 4.0;
/// The 9 in the variable of `QUANTILE`.
const QUANTILE_SHIFT: f64 = 9.0;

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let function = match op.code {
        Code::BesselI0e => bessel_i0e,
        Code::BesselI1e => bessel_i1e,
        Code::Erfinv => erfinv,
        Code::Ndtri => ndtri,
        _ => return Ok(None),
    };
    function(b, op.inputs[0]).map(Some)
}

fn bessel_i0e(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = shifted_magnitude(b, x)?;
    bessel_series(b, shifted, &I0E)
}

fn bessel_i1e(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = shifted_magnitude(b, x)?;
    let even = bessel_series(b, shifted, &I1E)?;
    let odd = b.div(x, shifted)?;
    b.mul(even, odd)
}

fn shifted_magnitude(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    b.add(magnitude, BESSEL_SHIFT)
}

/// The polynomial over `sqrt(shifted)`, where `shifted` is `|x| + 4`.
fn bessel_series(b: &mut Builder, shifted: Value, coefficients: &[f64]) -> Result<Value> {
    let ratio = b.div(2.0 * BESSEL_SHIFT, shifted)?;
    let variable = b.sub(1.0, ratio)?;

    // XNNPACK's square root is wrong in the top quarter of the float range, so both sides of the quotient are halved.
    let quarter = b.mul(shifted, 0.25)?;
    let halved: Vec<_> = coefficients.iter().map(|whole| whole / 2.0).collect();
    let series = polynomial(b, variable, &halved)?;
    let root = b.sqrt(quarter)?;
    b.div(series, root)
}

/// `erfinv(x) = ndtri((x + 1) / 2) / sqrt(2)`.
fn erfinv(b: &mut Builder, x: Value) -> Result<Value> {
    let lower_tail = b.add(x, 1.0)?;
    let upper_tail = b.sub(1.0, x)?;
    let factor = b.mul(x, FRAC_1_SQRT_2)?;
    let slope = quantile_slope(b, lower_tail, upper_tail)?;
    b.mul(factor, slope)
}

fn ndtri(b: &mut Builder, p: Value) -> Result<Value> {
    let lower_tail = b.mul(p, 2.0)?;
    let upper_tail = b.sub(2.0, lower_tail)?;
    let centered = b.sub(lower_tail, 1.0)?;
    let slope = quantile_slope(b, lower_tail, upper_tail)?;
    b.mul(centered, slope)
}

/// `ndtri(p) / (2p - 1)`, where the tails are `2p` and `2 - 2p`.
fn quantile_slope(b: &mut Builder, lower_tail: Value, upper_tail: Value) -> Result<Value> {
    let product = b.mul(lower_tail, upper_tail)?;
    let log = b.log(product)?;
    let square = b.sub(QUANTILE_SHIFT, log)?;
    let root = b.sqrt(square)?;

    let ratio = b.div(QUANTILE_SHIFT, root)?;
    let variable = b.sub(ratio, 2.0)?;
    let series = polynomial(b, variable, &QUANTILE)?;

    let is_pole = b.equal(product, 0.0)?;
    let slope = b.mul(series, root)?;
    b.select(is_pole, f64::INFINITY, slope)
}
