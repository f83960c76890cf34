//! Elementwise ops in terms of plainer ones.

use super::{one, reshaped, sizes};
use crate::conform::Replacement;
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Grid, Site};
use crate::schema::keys::{ALPHA, APPROXIMATE};
use crate::schema::{Activation, Code};
use crate::target::Lack;
use crate::tensor::DType::{self, *};
use anyhow::Result;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, PI};

/// Each squaring doubles the relative error.
const MOST_MULTIPLIED_EXPONENT: f64 = 64.0;

pub fn expand(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    let y = op.inputs.get(1).copied().unwrap_or(x);
    one(match (op.code, b.dtype(y)) {
        (Code::Neg, F32 | I32) => b.mul(x, -1.0)?,
        (Code::Abs, F32 | I32) => b.neg(x).and_then(|negated| b.maximum(x, negated))?,
        (Code::Square, _) => b.mul(x, x)?,
        (Code::SquaredDifference, _) => b.sub(x, y).and_then(|difference| b.square(difference))?,
        (Code::Sign, F32 | I32) => sign(b, x)?,
        (Code::Ceil, F32) => b
            .neg(x)
            .and_then(|negated| b.floor(negated))
            .and_then(|floor| b.neg(floor))?,
        (Code::AddN, _) => op.inputs[1..]
            .iter()
            .try_fold(x, |sum, &term| b.add(sum, term))?,
        (Code::FloorDiv, I32) => floor_div(b, x, y)?,
        (Code::FloorMod, I32) => floor_div(b, x, y)
            .and_then(|times| b.mul(times, y))
            .and_then(|most| b.sub(x, most))?,
        (Code::Pow, F32 | I32) if let Some(result) = power(b, x, y)? => result,
        (Code::Atan2, F32) => arctangent(b, x, y)?,
        (Code::Relu, _) => b.maximum(x, 0.0)?,
        (Code::Relu6, _) => b.clamp(x, 0.0, 6.0)?,
        (Code::ReluN1To1, _) => {
            // Unlike a clamp, it gets a scale of its own when it is quantized.
            let operands = [x, b.zero_like(x)];
            b.emit(
                Code::Add,
                &operands,
                attrs![FUSED_ACTIVATION_FUNCTION = Activation::ReluN1To1],
            )?
        }
        (Code::Relu0To1, _) => b.clamp(x, 0.0, 1.0)?,
        (Code::LeakyRelu, F32) => {
            let slope = b.scalar_like(x, op.attrs.get(ALPHA).into());
            leaky(b, x, slope)?
        }
        (Code::Prelu, F32) => leaky(b, x, y)?,
        (Code::HardSwish, F32) => hard_swish(b, x)?,
        (Code::Gelu, F32) => gelu(b, x, op.attrs.get(APPROXIMATE))?,
        (Code::FakeQuant, F32) => snap(b, x, Grid::of(&Site::of(b, op))?)?,
        (Code::Cast, _) if b.dtype(op.output()) == Bool => b.not_equal(x, 0.0)?,
        (Code::Select, _) => select_rows(b, op)?,
        (Code::SelectV2, Bool | I32) => select_integers(b, op)?,
        (Code::SelectV2, _) if matches!(lack, Lack::TooNew(..)) => select_whole(b, op)?,
        (Code::ZerosLike, _) => b.fill_like(x, 0.0)?,
        _ => return Ok(None),
    })
}

fn indicator(b: &mut Builder, mask: Result<Value>, dtype: DType) -> Result<Value> {
    b.cast(mask?, dtype)
}

fn sign(b: &mut Builder, x: Value) -> Result<Value> {
    let (above, below, dtype) = (b.greater(x, 0.0), b.less(x, 0.0), b.dtype(x));
    let (above, below) = (indicator(b, above, dtype)?, indicator(b, below, dtype)?);
    b.sub(above, below)
}

/// DIV truncates, which is one too many where the remainder and the divisor differ in sign.
fn floor_div(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let quotient = b.div(x, y)?;
    let remainder = b.mul(quotient, y).and_then(|most| b.sub(x, most))?;
    let direction = b.clamp(y, -1, 1)?;
    let is_over = b
        .mul(remainder, direction)
        .and_then(|turned| b.less(turned, 0));
    let excess = indicator(b, is_over, I32)?;
    b.sub(quotient, excess)
}

fn power(b: &mut Builder, x: Value, y: Value) -> Result<Option<Value>> {
    let is_float = b.dtype(x) == F32;
    let is_whole =
        |n: &f64| n.fract() == 0.0 && n.abs() <= MOST_MULTIPLIED_EXPONENT && (is_float || *n > 0.0);
    let exponent = b
        .uniform_value(y)
        .filter(|_| b.ty(y).count() == Some(1) && b.rank(y).ok() <= b.rank(x).ok());
    let is_positive =
        |tensor: &crate::tensor::Tensor| tensor.values::<f32>().iter().all(|&base| base > 0.0);
    Ok(Some(match exponent {
        Some(0.0) => b.fill_like(x, 1.0)?,
        Some(n) if is_whole(&n) && n > 0.0 => multiplied(b, x, n as u32)?,
        Some(n) if is_whole(&n) => b
            .div(1.0, x)
            .and_then(|inverse| multiplied(b, inverse, -n as u32))?,
        _ if !is_float => return Ok(None),
        // A negative base then gives NaN, as it should.
        Some(n) if n.fract() != 0.0 => by_logarithm(b, x, y)?,
        _ if b.as_constant(x).is_some_and(is_positive) => by_logarithm(b, x, y)?,
        _ => signed_power(b, x, y)?,
    }))
}

fn multiplied(b: &mut Builder, x: Value, times: u32) -> Result<Value> {
    (0..times.ilog2()).rev().try_fold(x, |power, bit| {
        let squared = b.mul(power, power)?;
        if times >> bit & 1 == 1 {
            b.mul(squared, x)
        } else {
            Ok(squared)
        }
    })
}

fn by_logarithm(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    b.log(x)
        .and_then(|logarithm| b.mul(logarithm, y))
        .and_then(|scaled| b.exp(scaled))
}

/// A negative base has a power only for a whole exponent, and a negative one where that is odd.
fn signed_power(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let is_whole = b.floor(y).and_then(|floor| b.equal(floor, y))?;
    let base = b.abs(x).and_then(|size| b.select(is_whole, size, x))?;
    let size = by_logarithm(b, base, y)?;
    let is_odd = b.floor_mod(y, 2.0).and_then(|rest| b.equal(rest, 1.0))?;
    let is_negative = b
        .less(x, 0.0)
        .and_then(|is_below| b.and(is_below, is_odd))?;
    let signed = b
        .neg(size)
        .and_then(|negated| b.select(is_negative, negated, size))?;
    let is_zeroth = b.equal(y, 0.0)?;
    b.select(is_zeroth, 1.0, signed)
}

/// The angle within the first octant is halved twice, to where five terms of the series are exact, and then unfolded.
fn arctangent(b: &mut Builder, y: Value, x: Value) -> Result<Value> {
    let (rise, run) = (b.abs(y)?, b.abs(x)?);
    let (low, high) = (b.minimum(rise, run)?, b.maximum(rise, run)?);
    let is_origin = b.equal(high, 0.0)?;
    let mut slope = b
        .select(is_origin, 1.0, high)
        .and_then(|high| b.div(low, high))?;
    for _ in 0..2 {
        let secant = b
            .square(slope)
            .and_then(|square| b.add(square, 1.0))
            .and_then(|sum| b.sqrt(sum))?;
        slope = b.add(secant, 1.0).and_then(|sum| b.div(slope, sum))?;
    }
    let (square, mut series) = (b.square(slope)?, b.scalar_like(x, 4.0 / 9.0));
    for term in [-7.0, 5.0, -3.0, 1.0] {
        series = b
            .mul(series, square)
            .and_then(|product| b.add(product, 4.0 / term))?;
    }
    let mut angle = b.mul(series, slope)?;
    // A zero's sign shows in its reciprocal.
    let mut is_negative = |value| {
        b.div(1.0, value)
            .and_then(|inverse| b.add(inverse, value))
            .and_then(|sum| b.less(sum, 0.0))
    };
    let (is_left, is_down) = (is_negative(x)?, is_negative(y)?);
    for (is_mirrored, around) in [
        (b.greater(rise, run)?, FRAC_PI_2),
        (is_left, PI),
        (is_down, 0.0),
    ] {
        angle = b
            .sub(around, angle)
            .and_then(|mirrored| b.select(is_mirrored, mirrored, angle))?;
    }
    let is_number = b.add(rise, run).and_then(|sum| b.greater_equal(sum, 0.0))?;
    b.select(is_number, angle, f64::NAN)
}

fn leaky(b: &mut Builder, x: Value, slope: Value) -> Result<Value> {
    if b.uniform_value(slope)
        .is_some_and(|slope| slope > 0.0 && slope <= 1.0)
    {
        return b.mul(x, slope).and_then(|scaled| b.maximum(x, scaled));
    }
    let (above, below) = (b.apply(Code::Relu, &[x])?, b.minimum(x, 0.0)?);
    b.mul(below, slope).and_then(|scaled| b.add(above, scaled))
}

fn hard_swish(b: &mut Builder, x: Value) -> Result<Value> {
    let gate = b
        .add(x, 3.0)
        .and_then(|shifted| b.apply(Code::Relu6, &[shifted]))?;
    b.mul(gate, 1.0 / 6.0).and_then(|gate| b.mul(x, gate))
}

fn gelu(b: &mut Builder, x: Value, is_approximate: bool) -> Result<Value> {
    let gate = if is_approximate {
        // (1 + tanh(u)) / 2 is the logistic function of 2u.
        let scale = 2.0 * (2.0 / PI).sqrt();
        let bend = b
            .square(x)
            .and_then(|square| b.mul(square, 0.044715 * scale))?;
        let argument = b.add(bend, scale).and_then(|factor| b.mul(factor, x))?;
        b.apply(Code::Logistic, &[argument])?
    } else {
        let tail = b
            .mul(x, -FRAC_1_SQRT_2)
            .and_then(|scaled| b.apply(Code::Erfc, &[scaled]))?;
        b.mul(tail, 0.5)?
    };
    b.mul(x, gate)
}

fn snap(b: &mut Builder, x: Value, grid: Grid) -> Result<Value> {
    if grid.step == 0.0 {
        return b.fill_like(x, 0.0);
    }
    let [low, high] = grid.bounds().map(f64::from);
    let above = b
        .clamp(x, low, high)
        .and_then(|clamped| b.sub(clamped, low))?;
    let steps = b
        .mul(above, f64::from(grid.step.recip()))
        .and_then(|steps| b.add(steps, 0.5))?;
    b.floor(steps)
        .and_then(|steps| b.mul(steps, f64::from(grid.step)))
        .and_then(|above| b.add(above, low))
}

fn select_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut shape = sizes(b, op.inputs[0])?;
    shape.resize(b.rank(op.output())?, 1);
    let condition = reshaped(b, op.inputs[0], &shape)?;
    b.select(condition, op.inputs[1], op.inputs[2])
}

/// The first form of the op does not broadcast.
fn select_whole(b: &mut Builder, op: &Op) -> Result<Value> {
    let whole = b.ty(op.output()).clone();
    let like = op
        .inputs
        .iter()
        .copied()
        .find(|&x| b.ty(x).same_shape(&whole));
    let shape = match like {
        Some(like) => b.shape(like)?,
        None => sizes(b, op.output()).map(|sizes| b.ints(&sizes))?,
    };
    let spread = |&x: &Value| {
        if b.ty(x).same_shape(&whole) {
            Ok(x)
        } else {
            b.broadcast_to(x, shape)
        }
    };
    let operands: Vec<_> = op.inputs.iter().map(spread).collect::<Result<_>>()?;
    b.apply(Code::Select, &operands)
}

fn select_integers(b: &mut Builder, op: &Op) -> Result<Value> {
    let [condition, x, y] = [op.inputs[0], op.inputs[1], op.inputs[2]];
    if b.dtype(x) == Bool {
        let (first, second) = (
            b.and(condition, x)?,
            b.not(condition).and_then(|other| b.and(other, y))?,
        );
        return b.or(first, second);
    }
    let on = b.cast(condition, I32)?;
    let (first, second) = (b.mul(on, x)?, b.sub(1, on).and_then(|off| b.mul(off, y))?);
    b.add(first, second)
}
