//! Integer arithmetic that the kernels lack, computed exactly.
//!
//! Most of it is for int64, which has kernels that add, multiply, compare and take remainders, but none that divides,
//! shifts or works on bits. A uint64 is computed as the int64 with the same bits.

use super::complex::on_halves;
use crate::conform::dtype::compute_in;
use crate::ir::{Dim, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, F32, F64, I32, I64, U32, U64};
use crate::tensor::Tensor;
use anyhow::Result;

const TWO_TO_THE_64: f64 = (1u128 << 64) as f64;
/// The distance between neighbouring float64 values from 2^63 to 2^64.
const UPPER_SPACING: i64 = 1 << (64 - f64::MANTISSA_DIGITS);
/// The highest power of two that an int64 holds.
const HIGHEST_POWER: i64 = 62;
/// The bits of an exponent up to `HIGHEST_POWER + 1`.
const EXPONENT_BITS: u32 = 6;
/// A float32 estimate of a quotient has 22 correct bits, and each refinement adds as many.
const REFINEMENTS: usize = 2;

struct Division {
    quotient: Value,
    remainder: Value,
}

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
    use Code::*;
    let result = match (op.code, dtype, &op.inputs[..]) {
        (Round, _, &[x]) => x,
        (Abs | Relu, _, &[x]) if dtype.is_unsigned() => x,
        (Square, _, &[x]) => b.mul(x, x)?,
        (Relu, _, &[x]) => b.maximum(x, 0.0)?,
        (Relu6, _, &[x]) => b.clamp(x, 0.0, 6.0)?,
        (Sign, I64, &[x]) => b.clamp(x, -1.0, 1.0)?,
        (Abs, I64, &[x]) => {
            let negated = b.neg(x)?;
            b.maximum(x, negated)?
        }
        (SquaredDifference, I64, &[x, y]) => {
            let difference = b.sub(x, y)?;
            b.square(difference)?
        }
        (BitwiseXor | BitwiseAnd, I64 | U64, _) => on_halves(b, op, I32)?,
        (BitwiseAnd, U32, _) => cast_and_compute(b, op, I32)?,
        (RightShift, U64, &[x, count]) => unsigned_right_shift(b, x, count)?,
        (RightShift, I64, &[x, count]) => right_shift(b, x, count)?,
        (Div | FloorDiv, U32, _) => cast_and_compute(b, op, I64)?,
        (Div | FloorDiv, I64, &[x, y]) if fits_int32(b, x) && fits_int32(b, y) => {
            cast_and_compute(b, op, I32)?
        }
        (FloorDiv, I64, &[x, y]) => floor_div(b, x, y)?.quotient,
        (Div, I64, &[x, y]) => truncating_div(b, x, y)?,
        (Pow, I64, &[x, exponent]) => power(b, x, exponent)?,
        _ => return Ok(None),
    };
    Ok(Some(result))
}

fn cast_and_compute(b: &mut Builder, op: &Op, stand_in: DType) -> Result<Value> {
    Ok(compute_in(b, op, stand_in, |b, x, dtype| b.cast(x, dtype))?[0])
}

/// True of extents, which most int64 divisions work on, and of small constants. A product of extents may be larger.
fn fits_int32(b: &Builder, x: Value) -> bool {
    let is_small = |dim: Dim| dim.is_below(1 << 31);
    let fact = b.fact(x);
    if let Some(values) = fact.ints() {
        return values.into_iter().map(Dim::known).all(is_small);
    }
    let Some(elements) = &fact.partial else {
        return false;
    };
    elements.iter().all(|dim| dim.is_some_and(is_small))
}

/// Estimates the quotient in float32, and then estimates what it still lacks, until it is exact.
fn floor_div(b: &mut Builder, x: Value, y: Value) -> Result<Division> {
    let remainder = b.floor_mod(x, y)?;
    let multiple = b.sub(x, remainder)?;

    let divisor = b.cast(y, F32)?;
    let dividend = b.cast(x, F32)?;
    let estimate = b.div(dividend, divisor)?;
    let mut quotient = b.cast(estimate, I64)?;

    for _ in 0..REFINEMENTS {
        let covered = b.mul(quotient, y)?;
        let rest = b.sub(multiple, covered)?;
        let rest = b.cast(rest, F32)?;
        let estimate = b.div(rest, divisor)?;
        let rounded = b.round(estimate)?;
        let lacking = b.cast(rounded, I64)?;
        quotient = b.add(quotient, lacking)?;
    }
    Ok(Division {
        quotient,
        remainder,
    })
}

fn truncating_div(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let floored = floor_div(b, x, y)?;
    let is_negative = b.less(floored.quotient, 0.0)?;
    let is_inexact = b.not_equal(floored.remainder, 0.0)?;
    let is_rounded_away = b.and(is_negative, is_inexact)?;
    let correction = b.cast(is_rounded_away, I64)?;
    b.add(floored.quotient, correction)
}

/// Divides by a power of two. That of 63 does not fit, and leaves only the sign.
fn right_shift(b: &mut Builder, x: Value, count: Value) -> Result<Value> {
    let powers = (0..=HIGHEST_POWER).map(|bit| 1i64 << bit).collect();
    let powers = b.constant(Tensor::vector(powers));
    let bounded = b.clamp(count, 0, HIGHEST_POWER)?;
    let divisor = b.gather(powers, bounded, 0)?;

    let sign = b.clamp(x, -1, 0)?;
    let shifts_all = b.greater(count, HIGHEST_POWER)?;
    let shifted = b.floor_div(x, divisor)?;
    b.select(shifts_all, sign, shifted)
}

/// Shifts as int64, and adds what clears the copies of the sign bit.
fn unsigned_right_shift(b: &mut Builder, x: Value, count: Value) -> Result<Value> {
    let carry_for = |count| (1i128 << (u64::BITS - count)) as i64;
    let carries = b.constant(Tensor::vector((0..u64::BITS).map(carry_for).collect()));

    let count = b.minimum(count, i64::from(u64::BITS - 1))?;
    let signed = b.bitcast(x, I64)?;
    let count = b.bitcast(count, I64)?;
    let shifted = right_shift(b, signed, count)?;

    let is_negative = b.less(signed, 0.0)?;
    let carry = b.gather(carries, count, 0)?;
    let carry = b.select(is_negative, carry, 0.0)?;
    let cleared = b.add(shifted, carry)?;
    b.bitcast(cleared, U64)
}

/// `x + y = (x ^ y) + 2 (x & y)`. On halved operands nothing overflows, and only the lowest bit is left to add.
pub fn bitwise_and(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let one = b.scalar_like(x, 1.0);
    let half_x = b.apply(Code::RightShift, &[x, one])?;
    let half_y = b.apply(Code::RightShift, &[y, one])?;
    let sum = b.add(half_x, half_y)?;
    let differing = b.apply(Code::BitwiseXor, &[half_x, half_y])?;

    let parity_x = b.floor_mod(x, 2.0)?;
    let parity_y = b.floor_mod(y, 2.0)?;
    let upper_bits = b.sub(sum, differing)?;
    let lowest_bit = b.mul(parity_x, parity_y)?;
    b.add(upper_bits, lowest_bit)
}

/// Exponentiation by squaring: multiplies the squares that the exponent's bits pick.
///
/// A larger exponent keeps its parity, which is all that matters to the bases -1, 0 and 1.
fn power(b: &mut Builder, x: Value, exponent: Value) -> Result<Value> {
    let parity = b.floor_mod(exponent, 2.0)?;
    let most = b.add(parity, HIGHEST_POWER)?;
    let exponent = b.minimum(exponent, most)?;

    let mut product = b.scalar(I64, 1.0);
    let mut square = x;
    for bit in 0..EXPONENT_BITS {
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

    // From 2^63 on, the int64 is 2^64 too small.
    let near = b.cast(signed, if to == F64 { to } else { F32 })?;
    let is_upper = b.less(signed, 0.0)?;
    let unwrapped = if to == F64 {
        upper_half_to_float64(b, signed)?
    } else {
        b.add(near, TWO_TO_THE_64)?
    };
    let value = b.select(is_upper, unwrapped, near)?;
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
        F64 => wrap_float64(b, x)?,
        dtype if dtype.is_float() => wrap_float(b, x)?,
        _ => b.cast(x, I64)?,
    };
    b.bitcast(signed, U64)
}

/// To an int64 that wraps around at 2^63, where a cast would saturate.
fn wrap_float(b: &mut Builder, x: Value) -> Result<Value> {
    let is_upper = b.greater_equal(x, TWO_TO_THE_64 / 2.0)?;
    let wrapped = b.sub(x, TWO_TO_THE_64)?;
    let in_range = b.select(is_upper, wrapped, x)?;
    b.cast(in_range, I64)
}

/// As `wrap_float`, with no float64 arithmetic: the reverse of `upper_half_to_float64`.
fn wrap_float64(b: &mut Builder, x: Value) -> Result<Value> {
    let is_upper = b.greater_equal(x, TWO_TO_THE_64 / 2.0)?;
    let bits = b.bitcast(x, I64)?;
    let steps = b.sub(bits, TWO_TO_THE_64.to_bits() as i64)?;
    let upper = b.mul(steps, UPPER_SPACING)?;
    let lower = b.cast(x, I64)?;
    b.select(is_upper, upper, lower)
}
