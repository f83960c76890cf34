//! Elementwise ops in terms of plainer ones.

use super::{one, reshaped, sizes};
use crate::conform::Replacement;
use crate::conform::expand::add_in_turn;
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Grid, Limit, Site};
use crate::schema::keys::{ALPHA, APPROXIMATE};
use crate::schema::{Activation, Code};
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::Result;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, PI};

/// Each squaring doubles the relative error.
const MOST_MULTIPLIED_EXPONENT: f64 = 64.0;
/// The factor of `x³` in the tanh form of GELU.
const GELU_CUBIC: f64 = 0.044715;
/// `atan(t) = t - t³ / 3 + t⁵ / 5 - ...`, with the highest power first.
const ARCTANGENT_DIVISORS: [f64; 5] = [9.0, -7.0, 5.0, -3.0, 1.0];
/// How often an angle of up to π / 4 is halved for that series to be exact in float32.
const ANGLE_HALVINGS: u32 = 2;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    // The second operand has the data's dtype in a SELECT too, whose first is the condition.
    let y = op.inputs.get(1).copied().unwrap_or(x);

    one(match (op.code, b.dtype(y)) {
        (Code::Neg, F32 | I32) => b.mul(x, -1.0)?,
        (Code::Abs, F32 | I32) => {
            let negated = b.neg(x)?;
            b.maximum(x, negated)?
        }
        (Code::Square, _) => b.mul(x, x)?,
        (Code::SquaredDifference, _) => {
            let difference = b.sub(x, y)?;
            b.square(difference)?
        }
        (Code::Sign, F32) if b.ty(x).shape().is_some() => sign_by_selection(b, x)?,
        (Code::Sign, F32 | I32) => sign_by_casts(b, x)?,
        (Code::Ceil, F32) => ceil(b, x)?,
        (Code::AddN, _) => add_in_turn(b, &op.inputs)?,
        (Code::FloorDiv, I32) => floor_div(b, x, y)?,
        (Code::FloorMod, I32) => floor_mod(b, x, y)?,
        (Code::Pow, F32 | I32) if let Some(result) = power(b, x, y)? => result,
        (Code::Atan2, F32) => atan2(b, x, y)?,
        (Code::Relu, _) => b.maximum(x, 0.0)?,
        (Code::Relu6, _) => b.clamp(x, 0.0, 6.0)?,
        (Code::ReluN1To1, _) => relu_n1_to_1(b, x)?,
        (Code::Relu0To1, _) => b.clamp(x, 0.0, 1.0)?,
        (Code::LeakyRelu, F32) => {
            let slope = b.scalar_like(x, op.attrs.get(ALPHA).into());
            leaky_relu(b, x, slope)?
        }
        (Code::Prelu, F32) => leaky_relu(b, x, y)?,
        (Code::HardSwish, F32) => hard_swish(b, x)?,
        (Code::Gelu, F32) if op.attrs.get(APPROXIMATE) => approximate_gelu(b, x)?,
        (Code::Gelu, F32) => gelu(b, x)?,
        (Code::FakeQuant, F32) => round_to_grid(b, x, Grid::of(&Site::of(b, op))?)?,
        (Code::Cast, _) if b.dtype(op.output()) == Bool => b.not_equal(x, 0.0)?,
        (Code::Select, _) => select_rows(b, op)?,
        (Code::SelectV2, Bool) => select_booleans(b, x, y, op.inputs[2])?,
        (Code::SelectV2, I32) => select_integers(b, x, y, op.inputs[2])?,
        (Code::SelectV2, _) if matches!(limit, Limit::TooNew(..)) => select_whole(b, op)?,
        (Code::ZerosLike, _) => b.fill_like(x, 0.0)?,
        _ => return Ok(None),
    })
}

/// This makes zero of a NaN, but needs no SELECT, which old runtimes cannot broadcast to an open shape.
fn sign_by_casts(b: &mut Builder, x: Value) -> Result<Value> {
    let dtype = b.dtype(x);
    let is_positive = b.greater(x, 0.0)?;
    let is_negative = b.less(x, 0.0)?;
    let positive = b.cast(is_positive, dtype)?;
    let negative = b.cast(is_negative, dtype)?;
    b.sub(positive, negative)
}

/// What is neither positive nor negative is a zero or a NaN, and is its own sign.
fn sign_by_selection(b: &mut Builder, x: Value) -> Result<Value> {
    let is_positive = b.greater(x, 0.0)?;
    let is_negative = b.less(x, 0.0)?;
    // Not `x` itself: a quantized SELECT would give its coarse scale to the result.
    let zero_or_nan = b.mul(x, 0.0)?;
    let unless_positive = b.select(is_negative, -1.0, zero_or_nan)?;
    b.select(is_positive, 1.0, unless_positive)
}

fn ceil(b: &mut Builder, x: Value) -> Result<Value> {
    let negated = b.neg(x)?;
    let floor = b.floor(negated)?;
    b.neg(floor)
}

/// DIV truncates, which is one too many where the remainder and the divisor differ in sign.
fn floor_div(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let quotient = b.div(x, y)?;
    let multiple = b.mul(quotient, y)?;
    let remainder = b.sub(x, multiple)?;

    let divisor_sign = b.clamp(y, -1, 1)?;
    let agreement = b.mul(remainder, divisor_sign)?;
    let signs_differ = b.less(agreement, 0)?;
    let excess = b.cast(signs_differ, I32)?;
    b.sub(quotient, excess)
}

fn floor_mod(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let quotient = floor_div(b, x, y)?;
    let multiple = b.mul(quotient, y)?;
    b.sub(x, multiple)
}

fn power(b: &mut Builder, x: Value, y: Value) -> Result<Option<Value>> {
    let is_float = b.dtype(x) == F32;
    let is_small_whole = |n: f64| n.fract() == 0.0 && n.abs() <= MOST_MULTIPLIED_EXPONENT;

    let result = match single_exponent(b, x, y) {
        Some(0.0) => b.fill_like(x, 1.0)?,
        Some(n) if is_small_whole(n) && n > 0.0 => power_by_squaring(b, x, n as u32)?,
        _ if !is_float => return Ok(None),
        Some(n) if is_small_whole(n) => {
            let inverse = b.div(1.0, x)?;
            power_by_squaring(b, inverse, -n as u32)?
        }
        // A negative base then gives NaN, as it should.
        Some(n) if n.fract() != 0.0 => power_by_logarithm(b, x, y)?,
        _ if b.as_constant(x).is_some_and(is_positive) => power_by_logarithm(b, x, y)?,
        _ => signed_power(b, x, y)?,
    };
    Ok(Some(result))
}

/// The value of `y`, if that is one number which leaves the shape of `x` as it is.
fn single_exponent(b: &Builder, x: Value, y: Value) -> Option<f64> {
    let keeps_shape = b.ty(y).count() == Some(1) && b.ty(y).rank() <= b.ty(x).rank();
    b.uniform_value(y).filter(|_| keeps_shape)
}

fn is_positive(tensor: &Tensor) -> bool {
    tensor.values::<f32>().iter().all(|&value| value > 0.0)
}

/// Goes through the bits of a positive exponent, from the second highest down.
fn power_by_squaring(b: &mut Builder, x: Value, exponent: u32) -> Result<Value> {
    let mut power = x;
    for bit in (0..exponent.ilog2()).rev() {
        power = b.mul(power, power)?;
        if exponent >> bit & 1 == 1 {
            power = b.mul(power, x)?;
        }
    }
    Ok(power)
}

fn power_by_logarithm(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let log = b.log(x)?;
    let scaled = b.mul(log, y)?;
    b.exp(scaled)
}

/// A negative base has a power only for a whole exponent, and a negative one where that is odd.
fn signed_power(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let floor = b.floor(y)?;
    let is_whole = b.equal(floor, y)?;
    let magnitude = b.abs(x)?;
    let base = b.select(is_whole, magnitude, x)?;
    let unsigned = power_by_logarithm(b, base, y)?;

    let parity = b.floor_mod(y, 2.0)?;
    let is_odd = b.equal(parity, 1.0)?;
    let base_is_negative = b.less(x, 0.0)?;
    let is_negative = b.and(base_is_negative, is_odd)?;
    let negated = b.neg(unsigned)?;
    let signed = b.select(is_negative, negated, unsigned)?;

    let exponent_is_zero = b.equal(y, 0.0)?;
    b.select(exponent_is_zero, 1.0, signed)
}

/// Finds the angle within the first octant, and mirrors it into the point's own.
fn atan2(b: &mut Builder, y: Value, x: Value) -> Result<Value> {
    let rise = b.abs(y)?;
    let run = b.abs(x)?;
    let shorter = b.minimum(rise, run)?;
    let longer = b.maximum(rise, run)?;
    let is_origin = b.equal(longer, 0.0)?;
    let divisor = b.select(is_origin, 1.0, longer)?;
    let slope = b.div(shorter, divisor)?;
    let mut angle = arctangent_up_to_one(b, slope)?;

    let is_left = has_sign_bit(b, x)?;
    let is_below = has_sign_bit(b, y)?;
    let is_steep = b.greater(rise, run)?;
    for (is_mirrored, total) in [(is_steep, FRAC_PI_2), (is_left, PI), (is_below, 0.0)] {
        let mirrored = b.sub(total, angle)?;
        angle = b.select(is_mirrored, mirrored, angle)?;
    }

    // MINIMUM and MAXIMUM may have lost a NaN.
    let sum = b.add(rise, run)?;
    let is_number = b.greater_equal(sum, 0.0)?;
    b.select(is_number, angle, f64::NAN)
}

/// Halves the angle by `tan(a / 2) = tan(a) / (1 + sec(a))`, and scales the series up to make up for it.
fn arctangent_up_to_one(b: &mut Builder, mut slope: Value) -> Result<Value> {
    for _ in 0..ANGLE_HALVINGS {
        let square = b.square(slope)?;
        let sum = b.add(square, 1.0)?;
        let secant = b.sqrt(sum)?;
        let divisor = b.add(secant, 1.0)?;
        slope = b.div(slope, divisor)?;
    }

    let scale = f64::from(1 << ANGLE_HALVINGS);
    let square = b.square(slope)?;
    let mut series = b.scalar_like(slope, scale / ARCTANGENT_DIVISORS[0]);
    for divisor in &ARCTANGENT_DIVISORS[1..] {
        let raised = b.mul(series, square)?;
        series = b.add(raised, scale / divisor)?;
    }
    b.mul(series, slope)
}

/// A zero's sign shows in its reciprocal.
fn has_sign_bit(b: &mut Builder, x: Value) -> Result<Value> {
    let inverse = b.div(1.0, x)?;
    let sum = b.add(inverse, x)?;
    b.less(sum, 0.0)
}

/// As a fused activation. Unlike a clamp, it gets a scale of its own when it is quantized.
fn relu_n1_to_1(b: &mut Builder, x: Value) -> Result<Value> {
    let zero = b.zero_like(x);
    let options = attrs![FUSED_ACTIVATION_FUNCTION = Activation::ReluN1To1];
    b.emit(Code::Add, &[x, zero], options)
}

fn leaky_relu(b: &mut Builder, x: Value, slope: Value) -> Result<Value> {
    let is_gentle = |slope: f64| slope > 0.0 && slope <= 1.0;
    if b.uniform_value(slope).is_some_and(is_gentle) {
        let scaled = b.mul(x, slope)?;
        return b.maximum(x, scaled);
    }

    let positive = b.apply(Code::Relu, &[x])?;
    let negative = b.minimum(x, 0.0)?;
    let scaled = b.mul(negative, slope)?;
    b.add(positive, scaled)
}

/// `x relu6(x + 3) / 6`.
fn hard_swish(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, 3.0)?;
    let clamped = b.apply(Code::Relu6, &[shifted])?;
    let gate = b.mul(clamped, 1.0 / 6.0)?;
    b.mul(x, gate)
}

/// `x erfc(-x / sqrt(2)) / 2`.
fn gelu(b: &mut Builder, x: Value) -> Result<Value> {
    let scaled = b.mul(x, -FRAC_1_SQRT_2)?;
    let tail = b.apply(Code::Erfc, &[scaled])?;
    let gate = b.mul(tail, 0.5)?;
    b.mul(x, gate)
}

/// The tanh form, whose gate `(1 + tanh(u)) / 2` is the logistic function of `2u`.
fn approximate_gelu(b: &mut Builder, x: Value) -> Result<Value> {
    let scale = 2.0 * (2.0 / PI).sqrt();
    let square = b.square(x)?;
    let bend = b.mul(square, GELU_CUBIC * scale)?;
    let factor = b.add(bend, scale)?;
    let argument = b.mul(factor, x)?;
    let gate = b.apply(Code::Logistic, &[argument])?;
    b.mul(x, gate)
}

fn round_to_grid(b: &mut Builder, x: Value, grid: Grid) -> Result<Value> {
    if grid.step == 0.0 {
        return b.fill_like(x, 0.0);
    }

    let [low, high] = grid.bounds().map(f64::from);
    let clamped = b.clamp(x, low, high)?;
    let offset = b.sub(clamped, low)?;
    let steps = b.mul(offset, f64::from(grid.step.recip()))?;

    let raised = b.add(steps, 0.5)?;
    let whole_steps = b.floor(raised)?;
    let rounded_offset = b.mul(whole_steps, f64::from(grid.step))?;
    b.add(rounded_offset, low)
}

/// SELECT lines its condition up with the first axes, and SELECT_V2 with the last.
fn select_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut shape = sizes(b, op.inputs[0])?;
    shape.resize(b.rank(op.output())?, 1);
    let condition = reshaped(b, op.inputs[0], &shape)?;
    b.select(condition, op.inputs[1], op.inputs[2])
}

/// The first form of the op does not broadcast.
fn select_whole(b: &mut Builder, op: &Op) -> Result<Value> {
    let result_type = b.ty(op.output()).clone();
    let shape = match op
        .inputs
        .iter()
        .find(|&&x| b.ty(x).same_shape(&result_type))
    {
        Some(&full) => b.shape(full)?,
        None => b.ints(&sizes(b, op.output())?),
    };

    let mut inputs = op.inputs.clone();
    for x in &mut inputs {
        if !b.ty(*x).same_shape(&result_type) {
            *x = b.broadcast_to(*x, shape)?;
        }
    }
    b.apply(Code::Select, &inputs)
}

fn select_booleans(b: &mut Builder, condition: Value, x: Value, y: Value) -> Result<Value> {
    let from_x = b.and(condition, x)?;
    let opposite = b.not(condition)?;
    let from_y = b.and(opposite, y)?;
    b.or(from_x, from_y)
}

fn select_integers(b: &mut Builder, condition: Value, x: Value, y: Value) -> Result<Value> {
    let weight_x = b.cast(condition, I32)?;
    let from_x = b.mul(weight_x, x)?;
    let weight_y = b.sub(1, weight_x)?;
    let from_y = b.mul(weight_y, y)?;
    b.add(from_x, from_y)
}
