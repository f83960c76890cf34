//! The circular and hyperbolic functions that TFLite has no builtin for, in float32.
//!
//! The textbook formulas cancel near zero or overflow early. Each is rearranged here so that it does neither.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

/// From here on, `asinh` and `acosh` grow like the logarithm, to within rounding.
const LOGARITHMIC: f64 = 4096.0;
/// Up to here, the quarter turns in an angle number less than 2¹³.
const REDUCIBLE: f64 = 12_000.0;
/// The binary places at which π / 2 is cut into pieces. Every piece but the last has at most 11 bits, so that its
/// multiples are exact.
const QUARTER_TURN_CUTS: [i32; 4] = [10, 21, 32, 60];

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let function = match op.code {
        Code::Tan => tan,
        Code::Asin => asin,
        Code::Acos => acos,
        Code::Sinh => sinh,
        Code::Cosh => cosh,
        Code::Asinh => asinh,
        Code::Acosh => acosh,
        Code::Atanh => atanh,
        _ => return Ok(None),
    };
    function(b, op.inputs[0]).map(Some)
}

/// Removes whole quarter turns first: near its zeros, XNNPACK's cosine has few correct digits.
fn tan(b: &mut Builder, x: Value) -> Result<Value> {
    let turns = quarter_turns(b, x)?;
    let angle = subtract_quarter_turns(b, x, turns)?;
    let [cosine, sine] = b.rotation(angle)?;

    // tan(a + π / 2) = -1 / tan(a)
    let parity = b.floor_mod(turns, 2.0)?;
    let is_even = b.equal(parity, 0.0)?;
    let ratio = b.div(sine, cosine)?;
    let turned = b.div(-1.0, ratio)?;
    b.select(is_even, ratio, turned)
}

/// The nearest whole number of quarter turns, or zero for an angle too large to reduce.
fn quarter_turns(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let scaled = b.mul(x, FRAC_2_PI)?;
    let is_reducible = b.less(magnitude, REDUCIBLE)?;
    let nearest = b.round(scaled)?;
    b.select(is_reducible, nearest, 0.0)
}

/// Cody and Waite's argument reduction: `x - turns π / 2`, one piece of π / 2 at a time.
fn subtract_quarter_turns(b: &mut Builder, x: Value, turns: Value) -> Result<Value> {
    // What the float64 constant falls short by.
    let rounding = libm::cos(FRAC_PI_2);

    let mut angle = x;
    let mut rest = FRAC_PI_2;
    for place in QUARTER_TURN_CUTS {
        let piece = libm::ldexp(libm::ldexp(rest + rounding, place).round(), -place);
        let multiple = b.mul(turns, piece)?;
        angle = b.sub(angle, multiple)?;
        rest -= piece;
    }
    Ok(angle)
}

fn asin(b: &mut Builder, sine: Value) -> Result<Value> {
    let cosine = other_leg(b, sine)?;
    b.apply(Code::Atan2, &[sine, cosine])
}

fn acos(b: &mut Builder, cosine: Value) -> Result<Value> {
    let sine = other_leg(b, cosine)?;
    b.apply(Code::Atan2, &[sine, cosine])
}

/// `sqrt(1 - x²)`, factored so that nothing cancels near one.
fn other_leg(b: &mut Builder, x: Value) -> Result<Value> {
    let below = b.sub(1.0, x)?;
    let above = b.add(x, 1.0)?;
    let square = b.mul(below, above)?;
    b.sqrt(square)
}

/// Through `exp(|x| / 2)`, since `exp(|x|)` overflows before the result does.
fn cosh(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let half = b.mul(magnitude, 0.5)?;
    let root = b.exp(half)?;

    let half_root = b.mul(root, 0.5)?;
    let half_inverse = b.div(0.5, root)?;
    let rising = b.mul(half_root, root)?;
    let falling = b.div(half_inverse, root)?;
    b.add(rising, falling)
}

/// A difference of exponentials would cancel near zero.
fn sinh(b: &mut Builder, x: Value) -> Result<Value> {
    let tanh = b.apply(Code::Tanh, &[x])?;
    let cosh = cosh(b, x)?;
    b.mul(tanh, cosh)
}

/// `log(1 + excess(x))`, for a function that doubles `x` once that is large, where squaring it would overflow.
fn log_of_excess(
    b: &mut Builder,
    x: Value,
    excess: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let bounded = b.minimum(LOGARITHMIC, x)?;
    let excess = excess(b, bounded)?;
    let ratio = b.mul(x, 1.0 / LOGARITHMIC)?;
    let ratio = b.maximum(1.0, ratio)?;

    let up_to_bound = b.apply(Code::Log1p, &[excess])?;
    let past_bound = b.log(ratio)?;
    b.add(up_to_bound, past_bound)
}

fn asinh(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let sign = b.sign(x)?;
    let positive = log_of_excess(b, magnitude, asinh_excess)?;
    b.mul(positive, sign)
}

/// `x + sqrt(x² + 1) - 1 = x + x² / (1 + sqrt(x² + 1))`.
fn asinh_excess(b: &mut Builder, x: Value) -> Result<Value> {
    let square = b.square(x)?;
    let sum = b.add(square, 1.0)?;
    let root = b.sqrt(sum)?;
    let divisor = b.add(root, 1.0)?;
    let rest = b.div(square, divisor)?;
    b.add(x, rest)
}

fn acosh(b: &mut Builder, x: Value) -> Result<Value> {
    log_of_excess(b, x, acosh_excess)
}

/// `x - 1 + sqrt(x - 1) sqrt(x + 1)`. Separate roots give NaN for every `x` below one.
fn acosh_excess(b: &mut Builder, x: Value) -> Result<Value> {
    let below = b.sub(x, 1.0)?;
    let above = b.add(x, 1.0)?;
    let root_below = b.sqrt(below)?;
    let root_above = b.sqrt(above)?;
    let root = b.mul(root_below, root_above)?;
    b.add(below, root)
}

/// The logarithms lose a small `x`, which adding `x - tanh(estimate)` restores.
fn atanh(b: &mut Builder, x: Value) -> Result<Value> {
    let above = b.add(x, 1.0)?;
    let below = b.sub(1.0, x)?;
    let log_above = b.log(above)?;
    let log_below = b.log(below)?;
    let doubled = b.sub(log_above, log_below)?;
    let estimate = b.mul(doubled, 0.5)?;

    let reached = b.apply(Code::Tanh, &[estimate])?;
    let gap = b.sub(x, reached)?;
    b.add(estimate, gap)
}
