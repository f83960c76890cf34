//! Integer arithmetic that the kernels lack, computed exactly.

use super::complex::on_halves;
use crate::conform::dtype::compute_in;
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, F32, F64, I32, I64, U32, U64};
use crate::tensor::Tensor;
use anyhow::Result;

const TWO_TO_THE_64: f64 = (1u128 << 64) as f64;
/// The distance between neighbouring float64 values from 2^63 to 2^64.
const UPPER_SPACING: i64 = 1 << (64 - f64::MANTISSA_DIGITS);

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    Ok(Some(match (op.code, dtype) {
        (Code::Round, _) => x,
        (Code::Abs | Code::Relu, _) if dtype.is_unsigned() => x,
        (Code::Square, _) => b.mul(x, x)?,
        (Code::Relu, _) => b.maximum(x, 0.0)?,
        (Code::Relu6, _) => clamp(b, x, 0.0, 6.0)?,
        (Code::Sign, I64) => clamp(b, x, -1.0, 1.0)?,
        (Code::Abs, I64) => b.neg(x).and_then(|negated| b.maximum(x, negated))?,
        (Code::SquaredDifference, I64) => b
            .sub(x, op.inputs[1])
            .and_then(|difference| b.square(difference))?,
        (Code::BitwiseXor | Code::BitwiseAnd, I64 | U64) => on_halves(b, op, I32)?,
        (Code::BitwiseAnd, U32) => cast_and_compute(b, op, I32)?,
        (Code::RightShift, U64) => unsigned_right_shift(b, x, op.inputs[1])?,
        (Code::RightShift, I64) => right_shift(b, x, op.inputs[1])?,
        (Code::Div | Code::FloorDiv, U32) => cast_and_compute(b, op, I64)?,
        (Code::Div | Code::FloorDiv, I64)
            if op.inputs.iter().all(|&operand| fits_int32(b, operand)) =>
        {
            cast_and_compute(b, op, I32)?
        }
        (Code::FloorDiv, I64) => floor_div(b, x, op.inputs[1])?.0,
        (Code::Div, I64) => truncating_div(b, x, op.inputs[1])?,
        (Code::Pow, I64) => power(b, x, op.inputs[1])?,
        _ => return Ok(None),
    }))
}

fn clamp(b: &mut Builder, x: Value, low: f64, high: f64) -> Result<Value> {
    let raised = b.maximum(x, low)?;
    b.minimum(raised, high)
}

fn cast_and_compute(b: &mut Builder, op: &Op, stand_in: DType) -> Result<Value> {
    Ok(compute_in(b, op, stand_in, |b, x, dtype| b.cast(x, dtype))?[0])
}

/// True of extents, which most int64 divisions work on, and of small constants.
fn fits_int32(b: &Builder, x: Value) -> bool {
    let fits = |value: i64| value.unsigned_abs() <= i32::MAX as u64;
    match (b.fact(x).ints(), &b.fact(x).partial) {
        (Some(values), _) => values.into_iter().all(fits),
        // A known factor may carry an extent past 32 bits.
        (_, Some(elements)) => elements
            .iter()
            .all(|dim| dim.is_some_and(|dim| dim.value().map_or(dim.factored().0 == 1, fits))),
        _ => false,
    }
}

/// The quotient and the remainder. Each float32 estimate of what the quotient still lacks gains 22 bits.
fn floor_div(b: &mut Builder, x: Value, y: Value) -> Result<(Value, Value)> {
    let remainder = b.floor_mod(x, y)?;
    let (multiple, divisor, dividend) = (b.sub(x, remainder)?, b.cast(y, F32)?, b.cast(x, F32)?);
    let estimate = b.div(dividend, divisor)?;
    let mut quotient = b.cast(estimate, I64)?;
    for _ in 0..2 {
        let covered = b.mul(quotient, y)?;
        let rest = b.sub(multiple, covered)?;
        let rest = b.cast(rest, F32)?;
        let estimate = b.div(rest, divisor)?;
        let rounded = b.round(estimate)?;
        let lacking = b.cast(rounded, I64)?;
        quotient = b.add(quotient, lacking)?;
    }
    Ok((quotient, remainder))
}

fn truncating_div(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let (quotient, remainder) = floor_div(b, x, y)?;
    let (negative, inexact) = (b.less(quotient, 0.0)?, b.not_equal(remainder, 0.0)?);
    let rounded_away = b.and(negative, inexact)?;
    let correction = b.cast(rounded_away, I64)?;
    b.add(quotient, correction)
}

/// Divides by a power of two. That of 63 does not fit, and leaves only the sign.
fn right_shift(b: &mut Builder, x: Value, count: Value) -> Result<Value> {
    let powers = b.constant(Tensor::vector((0..63).map(|bit| 1i64 << bit).collect()));
    let bounded = clamp(b, count, 0.0, 62.0)?;
    let (divisor, sign) = (b.gather(powers, bounded, 0)?, clamp(b, x, -1.0, 0.0)?);
    let (shifts_all, shifted) = (b.greater(count, 62.0)?, b.floor_div(x, divisor)?);
    b.select(shifts_all, sign, shifted)
}

/// Shifts as int64, and adds what clears the copies of the sign bit.
fn unsigned_right_shift(b: &mut Builder, x: Value, count: Value) -> Result<Value> {
    let carries = b.constant(Tensor::vector(
        (0..64)
            .map(|count| (1i128 << (64 - count)) as i64)
            .collect(),
    ));
    let count = b.minimum(count, 63.0)?;
    let (signed, count) = (b.bitcast(x, I64)?, b.bitcast(count, I64)?);
    let (shifted, is_negative) = (right_shift(b, signed, count)?, b.less(signed, 0.0)?);
    let carry = b.gather(carries, count, 0)?;
    let carry = b.select(is_negative, carry, 0.0)?;
    let cleared = b.add(shifted, carry)?;
    b.bitcast(cleared, U64)
}

/// `x + y = (x ^ y) + 2 (x & y)`. On halved operands nothing overflows, and only the lowest bit is left to add.
pub fn bitwise_and(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let one = b.scalar_like(x, 1.0);
    let halves = [
        b.apply(Code::RightShift, &[x, one])?,
        b.apply(Code::RightShift, &[y, one])?,
    ];
    let (sum, differing) = (
        b.add(halves[0], halves[1])?,
        b.apply(Code::BitwiseXor, &halves)?,
    );
    let parities = [b.floor_mod(x, 2.0)?, b.floor_mod(y, 2.0)?];
    let (upper, lowest) = (b.sub(sum, differing)?, b.mul(parities[0], parities[1])?);
    b.add(upper, lowest)
}

/// Multiplies the squares that the exponent's bits pick. Six bits reach every power that fits.
///
/// A larger exponent keeps its parity, which is all that matters to the bases -1, 0 and 1.
fn power(b: &mut Builder, x: Value, exponent: Value) -> Result<Value> {
    let parity = b.floor_mod(exponent, 2.0)?;
    let most = b.add(parity, 62.0)?;
    let exponent = b.minimum(exponent, most)?;
    let (mut product, mut square) = (b.scalar(I64, 1.0), x);
    for bit in 0..6 {
        let low_bits = b.floor_mod(exponent, 2i64 << bit)?;
        let is_set = b.greater_equal(low_bits, 1i64 << bit)?;
        // The first factor always stays, to give the product its shape.
        if bit == 0 || b.uniform_value(is_set) != Some(0.0) {
            let factor = b.select(is_set, square, 1.0)?;
            product = b.mul(product, factor)?;
        }
        square = b.mul(square, square)?;
    }
    Ok(product)
}

pub fn cast_from_uint64(b: &mut Builder, x: Value, to: DType) -> Result<Value> {
    let signed = b.bitcast(x, I64)?;
    if !to.is_float() && !to.is_complex() {
        return b.cast(signed, to);
    }
    let near = b.cast(signed, if to == F64 { to } else { F32 })?;
    let wrapped = b.less(signed, 0.0)?;
    let unwrapped = if to == F64 {
        upper_half_to_float64(b, signed)?
    } else {
        b.add(near, TWO_TO_THE_64)?
    };
    let value = b.select(wrapped, unwrapped, near)?;
    b.cast(value, to)
}

/// Counts the float64 values back from 2^64, which takes no float64 arithmetic. Ties round to even.
fn upper_half_to_float64(b: &mut Builder, signed: Value) -> Result<Value> {
    let in_pair = b.floor_mod(signed, 2 * UPPER_SPACING)?;
    let is_odd = b.greater_equal(in_pair, UPPER_SPACING)?;
    let tie_break = b.cast(is_odd, I64)?;
    let rounding = b.add(tie_break, UPPER_SPACING / 2 - 1)?;
    let raised = b.add(signed, rounding)?;
    let steps = b.floor_div(raised, UPPER_SPACING)?;
    let bits = b.add(steps, TWO_TO_THE_64.to_bits() as i64)?;
    b.bitcast(bits, F64)
}

pub fn cast_to_uint64(b: &mut Builder, x: Value) -> Result<Value> {
    let signed = match b.dtype(x) {
        F64 => {
            // The reverse of `upper_half_to_float64`.
            let is_upper = b.greater_equal(x, TWO_TO_THE_64 / 2.0)?;
            let bits = b.bitcast(x, I64)?;
            let steps = b.sub(bits, TWO_TO_THE_64.to_bits() as i64)?;
            let upper = b.mul(steps, UPPER_SPACING)?;
            let lower = b.cast(x, I64)?;
            b.select(is_upper, upper, lower)?
        }
        dtype if dtype.is_float() => {
            let is_upper = b.greater_equal(x, TWO_TO_THE_64 / 2.0)?;
            let wrapped = b.sub(x, TWO_TO_THE_64)?;
            let x = b.select(is_upper, wrapped, x)?;
            b.cast(x, I64)?
        }
        _ => b.cast(x, I64)?,
    };
    b.bitcast(signed, U64)
}
