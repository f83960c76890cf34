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

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    Ok(Some(match op.code {
        Code::BesselI0e => bessel(b, x, &I0E)?.0,
        Code::BesselI1e => {
            let (even, shifted) = bessel(b, x, &I1E)?;
            let odd = b.div(x, shifted)?;
            b.mul(even, odd)?
        }
        Code::Erfinv => {
            let (tails, scaled) = ([b.add(x, 1.0)?, b.sub(1.0, x)?], b.mul(x, FRAC_1_SQRT_2)?);
            quantile(b, scaled, tails)?
        }
        Code::Ndtri => {
            let doubled = b.mul(x, 2.0)?;
            let (tails, centered) = ([doubled, b.sub(2.0, doubled)?], b.sub(doubled, 1.0)?);
            quantile(b, centered, tails)?
        }
        _ => return Ok(None),
    }))
}

/// The polynomial over `sqrt(|x| + 4)`, and `|x| + 4`.
fn bessel(b: &mut Builder, x: Value, coefficients: &[f64]) -> Result<(Value, Value)> {
    let size = b.abs(x)?;
    let shifted = b.add(size, 4.0)?;
    let ratio = b.div(8.0, shifted)?;
    let place = b.sub(1.0, ratio)?;
    // XNNPACK's square root is wrong in the top quarter of the float range.
    let (quarter, halved) = (
        b.mul(shifted, 0.25)?,
        coefficients.iter().map(|coefficient| coefficient / 2.0),
    );
    let (series, root) = (
        polynomial(b, place, &halved.collect::<Vec<_>>())?,
        b.sqrt(quarter)?,
    );
    Ok((b.div(series, root)?, shifted))
}

/// `factor ndtri(p) / (2p - 1)`, where `tails` are `2p` and `2 - 2p`.
fn quantile(b: &mut Builder, factor: Value, tails: [Value; 2]) -> Result<Value> {
    let product = b.mul(tails[0], tails[1])?;
    let log = b.log(product)?;
    let square = b.sub(9.0, log)?;
    let root = b.sqrt(square)?;
    let ratio = b.div(9.0, root)?;
    let place = b.sub(ratio, 2.0)?;
    let series = polynomial(b, place, &QUANTILE)?;
    let (is_pole, slope) = (b.equal(product, 0.0)?, b.mul(series, root)?);
    let slope = b.select(is_pole, f64::INFINITY, slope)?;
    b.mul(factor, slope)
}
