//! The circular and hyperbolic functions that TFLite has no builtin for, in float32.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

/// From here on, `asinh` and `acosh` grow like the logarithm, to within rounding.
const LOGARITHMIC: f64 = 4096.0;
/// Up to here, the quarter turns in an angle number less than 2¹³.
const REDUCIBLE: f64 = 12_000.0;

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    Ok(Some(match op.code {
        Code::Tan => tan(b, x)?,
        Code::Asin => other_leg(b, x).and_then(|cosine| b.apply(Code::Atan2, &[x, cosine]))?,
        Code::Acos => other_leg(b, x).and_then(|sine| b.apply(Code::Atan2, &[sine, x]))?,
        Code::Sinh => sinh(b, x)?,
        Code::Cosh => cosh(b, x)?,
        Code::Asinh => asinh(b, x)?,
        Code::Acosh => acosh(b, x)?,
        Code::Atanh => atanh(b, x)?,
        _ => return Ok(None),
    }))
}

/// Removes whole quarter turns first: near its zeros, XNNPACK's cosine has few correct digits.
fn tan(b: &mut Builder, x: Value) -> Result<Value> {
    let (size, scaled) = (b.abs(x)?, b.mul(x, FRAC_2_PI)?);
    let (is_reducible, nearest) = (b.less(size, REDUCIBLE)?, b.round(scaled)?);
    let turns = b.select(is_reducible, nearest, 0.0)?;
    let (mut angle, mut rest) = (x, FRAC_PI_2);
    let rounding = libm::cos(FRAC_PI_2); // what the float64 constant falls short by
    // Every piece of π / 2 but the last has at most 11 bits, so that its multiples are exact.
    for bits in [10, 21, 32, 60] {
        let piece = libm::ldexp(libm::ldexp(rest + rounding, bits).round(), -bits);
        let multiple = b.mul(turns, piece)?;
        (angle, rest) = (b.sub(angle, multiple)?, rest - piece);
    }
    let ([cosine, sine], parity) = (b.rotation(angle)?, b.floor_mod(turns, 2.0)?);
    let (is_even, ratio) = (b.equal(parity, 0.0)?, b.div(sine, cosine)?);
    let turned = b.div(-1.0, ratio)?;
    b.select(is_even, ratio, turned)
}

/// `sqrt(1 - x²)`, factored so that nothing cancels near one.
fn other_leg(b: &mut Builder, x: Value) -> Result<Value> {
    let (below, above) = (b.sub(1.0, x)?, b.add(x, 1.0)?);
    let square = b.mul(below, above)?;
    b.sqrt(square)
}

/// Through `exp(|x| / 2)`, since `exp(|x|)` overflows before the result does.
fn cosh(b: &mut Builder, x: Value) -> Result<Value> {
    let size = b.abs(x)?;
    let half = b.mul(size, 0.5)?;
    let root = b.exp(half)?;
    let (halved, inverse) = (b.mul(root, 0.5)?, b.div(0.5, root)?);
    let (rising, falling) = (b.mul(halved, root)?, b.div(inverse, root)?);
    b.add(rising, falling)
}

/// A difference of exponentials would cancel near zero.
fn sinh(b: &mut Builder, x: Value) -> Result<Value> {
    let (tanh, cosh) = (b.apply(Code::Tanh, &[x])?, cosh(b, x)?);
    b.mul(tanh, cosh)
}

/// `log(1 + excess(x))`, for a function that doubles `x` once that is large, where squaring it would overflow.
fn log_of_excess(
    b: &mut Builder,
    x: Value,
    excess: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let bounded = b.minimum(LOGARITHMIC, x)?;
    let (excess, ratio) = (excess(b, bounded)?, b.mul(x, 1.0 / LOGARITHMIC)?);
    let ratio = b.maximum(1.0, ratio)?;
    let (near, far) = (b.apply(Code::Log1p, &[excess])?, b.log(ratio)?);
    b.add(near, far)
}

/// `x + sqrt(x² + 1) - 1 = x + x² / (1 + sqrt(x² + 1))`.
fn asinh(b: &mut Builder, x: Value) -> Result<Value> {
    let (size, sign) = (b.abs(x)?, b.sign(x)?);
    let positive = log_of_excess(b, size, |b, x| {
        let square = b.square(x)?;
        let sum = b.add(square, 1.0)?;
        let root = b.sqrt(sum)?;
        let divisor = b.add(root, 1.0)?;
        let rest = b.div(square, divisor)?;
        b.add(x, rest)
    })?;
    b.mul(positive, sign)
}

/// Separate roots give NaN for every `x` below one.
fn acosh(b: &mut Builder, x: Value) -> Result<Value> {
    log_of_excess(b, x, |b, x| {
        let (below, above) = (b.sub(x, 1.0)?, b.add(x, 1.0)?);
        let roots = [b.sqrt(below)?, b.sqrt(above)?];
        let root = b.mul(roots[0], roots[1])?;
        b.add(below, root)
    })
}

/// The logarithms lose a small `x`, which adding `x - tanh(estimate)` restores.
fn atanh(b: &mut Builder, x: Value) -> Result<Value> {
    let (above, below) = (b.add(x, 1.0)?, b.sub(1.0, x)?);
    let logs = [b.log(above)?, b.log(below)?];
    let doubled = b.sub(logs[0], logs[1])?;
    let estimate = b.mul(doubled, 0.5)?;
    let reached = b.apply(Code::Tanh, &[estimate])?;
    let gap = b.sub(x, reached)?;
    b.add(estimate, gap)
}
