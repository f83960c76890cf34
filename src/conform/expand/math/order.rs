//! Compares float64 and uint64 values exactly, through int64 keys that are in the same order.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, F64, I64, U64};
use anyhow::Result;

const SIGN_BIT: i64 = i64::MIN;
/// Every larger magnitude is a NaN.
const INFINITY_BITS: i64 = f64::INFINITY.to_bits() as i64;

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    Ok(Some(match (op.code, dtype) {
        (Code::Less | Code::LessEqual | Code::Greater | Code::GreaterEqual, _)
        | (Code::Equal, F64) => compare(b, op.code, x, op.inputs[1])?,
        (Code::NotEqual, F64) => b.equal(x, op.inputs[1]).and_then(|equal| b.not(equal))?,
        (Code::Maximum, _) => b
            .less(x, op.inputs[1])
            .and_then(|less| b.select(less, op.inputs[1], x))?,
        (Code::Minimum, _) => b
            .greater(x, op.inputs[1])
            .and_then(|more| b.select(more, op.inputs[1], x))?,
        (Code::Relu, F64) => b.maximum(x, 0.0)?,
        (Code::Relu6, F64) => b
            .maximum(x, 0.0)
            .and_then(|positive| b.minimum(positive, 6.0))?,
        (Code::Neg, F64) => flip_top_bit(b, x).and_then(|bits| b.bitcast(bits, F64))?,
        (Code::Abs, F64) => sign_and_magnitude(b, x).and_then(|(_, bits)| b.bitcast(bits, F64))?,
        _ => return Ok(None),
    }))
}

fn flip_top_bit(b: &mut Builder, x: Value) -> Result<Value> {
    let bits = b.bitcast(x, I64)?;
    b.add(bits, SIGN_BIT)
}

/// Whether the sign bit is set, and the other bits.
fn sign_and_magnitude(b: &mut Builder, x: Value) -> Result<(Value, Value)> {
    let (bits, flipped) = (b.bitcast(x, I64)?, flip_top_bit(b, x)?);
    Ok((b.less(bits, 0.0)?, b.maximum(bits, flipped)?))
}

/// The key of a float64, which is one for both zeros, and whether it is a number.
fn float_key(b: &mut Builder, x: Value) -> Result<(Value, Value)> {
    let (negative, magnitude) = sign_and_magnitude(b, x)?;
    let negated = b.neg(magnitude)?;
    Ok((
        b.select(negative, negated, magnitude)?,
        b.less_equal(magnitude, INFINITY_BITS)?,
    ))
}

fn compare(b: &mut Builder, code: Code, x: Value, y: Value) -> Result<Value> {
    if b.dtype(x) == U64 {
        let keys = [flip_top_bit(b, x)?, flip_top_bit(b, y)?];
        return b.apply(code, &keys);
    }
    let ((x, x_is_number), (y, y_is_number)) = (float_key(b, x)?, float_key(b, y)?);
    let (holds, ordered) = (b.apply(code, &[x, y])?, b.and(x_is_number, y_is_number)?);
    b.and(holds, ordered)
}
