//! Operations on bits, and on booleans.

use crate::compose::{bits, math};
use crate::stablehlo::prelude::*;

const FLOAT_EXPONENT_BITS: i64 = 8;
const FLOAT_MANTISSA_BITS: i64 = 23;

pub fn rows() -> Vec<Row> {
    vec![
        elementwise("and", |b, call| {
            b.apply(
                if is_boolean(call)? {
                    Code::LogicalAnd
                } else {
                    Code::BitwiseAnd
                },
                &call.sources::<2>()?,
            )
        }),
        elementwise("xor", |b, call| {
            b.apply(
                if is_boolean(call)? {
                    Code::NotEqual
                } else {
                    Code::BitwiseXor
                },
                &call.sources::<2>()?,
            )
        }),
        elementwise("or", |b, call| {
            let [x, y] = call.sources()?;
            if is_boolean(call)? {
                b.or(x, y)
            } else {
                bits::or(b, [x, y])
            }
        }),
        elementwise("not", |b, call| {
            if is_boolean(call)? {
                b.not(call.source()?)
            } else {
                bits::invert(b, call.source()?)
            }
        }),
        elementwise("shift_left", |b, call| {
            shift(b, call.sources()?, Shift::Left)
        }),
        elementwise("shift_right_logical", |b, call| {
            shift(b, call.sources()?, Shift::Logical)
        }),
        elementwise("shift_right_arithmetic", |b, call| {
            shift(b, call.sources()?, Shift::Arithmetic)
        }),
        elementwise("popcnt", |b, call| count_ones(b, call.source()?)),
        elementwise("count_leading_zeros", count_leading_zeros),
        elementwise("reduce_precision", reduce_precision),
        one("bitcast_convert", |b, call| {
            let x = call.input(b)?;
            b.bitcast(x, call.dtype()?)
        }),
    ]
}

fn is_boolean(call: &Call) -> Result<bool> {
    Ok(call.dtype()? == DType::Bool)
}

fn width(b: &Builder, x: Value) -> i64 {
    8 * b.dtype(x).size() as i64
}

#[derive(Clone, Copy, PartialEq)]
enum Shift {
    Left,
    /// To the right, with zeros moving in.
    Logical,
    /// To the right, with the highest bit repeated.
    Arithmetic,
}

/// A count that is negative, or as large as the width, shifts every bit out.
fn shift(b: &mut Builder, [x, count]: [Value; 2], kind: Shift) -> Result<Value> {
    let dtype = b.dtype(x);
    ensure!(dtype.is_integer(), "it needs integers, not {dtype}");
    let highest = width(b, x) - 1;
    let bounded = b.clamp(count, 0, highest)?;
    let is_within = b.equal(bounded, count)?;
    if kind == Shift::Arithmetic {
        let count = b.select(is_within, count, highest)?;
        return shift_right(b, [x, count], true);
    }
    let shifted = if kind == Shift::Left {
        bits::left_shift(b, [x, bounded])?
    } else {
        shift_right(b, [x, bounded], false)?
    };
    b.select(is_within, shifted, 0)
}

/// The kernel goes by the dtype to tell whether the sign moves in.
fn shift_right(b: &mut Builder, [x, count]: [Value; 2], is_signed: bool) -> Result<Value> {
    use DType::*;
    let dtype = b.dtype(x);
    let candidates = if is_signed {
        [I8, I16, I32, I64]
    } else {
        [U8, U16, U32, U64]
    };
    let working = candidates[dtype.size().ilog2() as usize];
    let x = b.bitcast(x, working)?;
    let count = b.cast(count, working)?;
    let shifted = b.apply(Code::RightShift, &[x, count])?;
    b.bitcast(shifted, dtype)
}

fn count_ones(b: &mut Builder, x: Value) -> Result<Value> {
    let count = bits::population_count(b, x)?;
    b.cast(count, b.dtype(x))
}

/// Sets every bit below the highest, and counts those that stay clear.
fn count_leading_zeros(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.source()?;
    ensure!(b.dtype(x).is_integer(), "it needs integers");
    for step in 0..width(b, x).ilog2() {
        let count = b.scalar_like(x, f64::from(1 << step));
        let lower = shift_right(b, [x, count], false)?;
        x = bits::or(b, [x, lower])?;
    }
    let clear = bits::invert(b, x)?;
    count_ones(b, clear)
}

fn reduce_precision(b: &mut Builder, call: &Call) -> Result<Value> {
    let dtype = call.dtype()?;
    if dtype == DType::F64 {
        unsupported!("tf2lite converts it only up to float32");
    }
    let exponent_bits = call.attrs.int("exponent_bits")?;
    let mantissa_bits = call.attrs.int("mantissa_bits")?;
    ensure!(
        exponent_bits > 0 && mantissa_bits >= 0,
        "its format has too few bits"
    );

    let x = b.cast(call.source()?, DType::F32)?;
    let mut rounded = x;
    if mantissa_bits < FLOAT_MANTISSA_BITS {
        rounded = round_mantissa(b, x, FLOAT_MANTISSA_BITS - mantissa_bits)?;
    }
    if exponent_bits < FLOAT_EXPONENT_BITS {
        rounded = bound_exponent(b, rounded, (1 << (exponent_bits - 1)) - 1)?;
    }
    let is_nan = math::is_nan(b, x)?;
    let result = b.select(is_nan, x, rounded)?;
    b.cast(result, dtype)
}

/// To nearest, with ties to even. A carry runs on into the exponent, as it should.
fn round_mantissa(b: &mut Builder, x: Value, dropped_bits: i64) -> Result<Value> {
    let bits = b.bitcast(x, DType::I32)?;
    let dropped = b.int(dropped_bits);
    let kept = b.apply(Code::RightShift, &[bits, dropped])?;
    let last_kept = b.floor_mod(kept, 2)?;
    let bias = b.add(last_kept, (1 << (dropped_bits - 1)) - 1)?;
    let biased = b.add(bits, bias)?;
    let kept = b.apply(Code::RightShift, &[biased, dropped])?;
    let rounded = b.mul(kept, 1i64 << dropped_bits)?;
    b.bitcast(rounded, DType::F32)
}

/// What is too large becomes infinite, and what would be subnormal becomes zero.
fn bound_exponent(b: &mut Builder, x: Value, highest: i32) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let is_tiny = b.less(magnitude, 2f64.powi(1 - highest))?;
    let is_huge = b.greater_equal(magnitude, 2f64.powi(highest + 1))?;
    let is_negative = b.less(x, 0.0)?;
    let infinity = b.select(is_negative, f64::NEG_INFINITY, f64::INFINITY)?;
    let flushed = b.select(is_tiny, 0.0, x)?;
    b.select(is_huge, infinity, flushed)
}
