//! Compares float64 and uint64 values exactly, through int64 keys that are in the same order.
//!
//! The key of a uint64 is its bits with the top one flipped. The bits of a float64's magnitude are already in order,
//! so its key is those, negated for a negative number. A NaN has no place in the order, and is masked separately.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, F64, I64, U64};
use anyhow::Result;

const SIGN_BIT: i64 = i64::MIN;
/// Every larger magnitude is a NaN.
const INFINITY_BITS: i64 = f64::INFINITY.to_bits() as i64;

/// A float64, taken apart.
struct SignAndMagnitude {
    is_negative: Value,
    /// The bits without the sign, as an int64.
    magnitude: Value,
}

struct FloatKey {
    /// Both zeros have the same key.
    key: Value,
    is_number: Value,
}

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
    use Code::*;
    let result = match (op.code, dtype, &op.inputs[..]) {
        (Less | LessEqual | Greater | GreaterEqual, _, &[x, y]) | (Equal, F64, &[x, y]) => {
            compare(b, op.code, x, y)?
        }
        (NotEqual, F64, &[x, y]) => {
            let is_equal = b.equal(x, y)?;
            b.not(is_equal)?
        }
        (Maximum, _, &[x, y]) => {
            let is_less = b.less(x, y)?;
            b.select(is_less, y, x)?
        }
        (Minimum, _, &[x, y]) => {
            let is_greater = b.greater(x, y)?;
            b.select(is_greater, y, x)?
        }
        (Relu, F64, &[x]) => b.maximum(x, 0.0)?,
        (Relu6, F64, &[x]) => b.clamp(x, 0.0, 6.0)?,
        (Neg, F64, &[x]) => {
            let bits = flip_top_bit(b, x)?;
            b.bitcast(bits, F64)?
        }
        (Abs, F64, &[x]) => {
            let bits = sign_and_magnitude(b, x)?.magnitude;
            b.bitcast(bits, F64)?
        }
        _ => return Ok(None),
    };
    Ok(Some(result))
}

/// As an int64. The sum wraps around.
fn flip_top_bit(b: &mut Builder, x: Value) -> Result<Value> {
    let bits = b.bitcast(x, I64)?;
    b.add(bits, SIGN_BIT)
}

fn sign_and_magnitude(b: &mut Builder, x: Value) -> Result<SignAndMagnitude> {
    let bits = b.bitcast(x, I64)?;
    let flipped = flip_top_bit(b, x)?;
    Ok(SignAndMagnitude {
        is_negative: b.less(bits, 0.0)?,
        magnitude: b.maximum(bits, flipped)?,
    })
}

fn float_key(b: &mut Builder, x: Value) -> Result<FloatKey> {
    let x = sign_and_magnitude(b, x)?;
    let negated = b.neg(x.magnitude)?;
    Ok(FloatKey {
        key: b.select(x.is_negative, negated, x.magnitude)?,
        is_number: b.less_equal(x.magnitude, INFINITY_BITS)?,
    })
}

fn compare(b: &mut Builder, code: Code, x: Value, y: Value) -> Result<Value> {
    if b.dtype(x) == U64 {
        let keys = [flip_top_bit(b, x)?, flip_top_bit(b, y)?];
        return b.apply(code, &keys);
    }

    let x = float_key(b, x)?;
    let y = float_key(b, y)?;
    let holds = b.apply(code, &[x.key, y.key])?;
    let are_numbers = b.and(x.is_number, y.is_number)?;
    b.and(holds, are_numbers)
}
