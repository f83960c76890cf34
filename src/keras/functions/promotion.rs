//! The dtype in which Keras combines operands of several.
//!
//! A float beats an integer, and that a boolean, whatever their widths. Python's own numbers only decide the kind.

use crate::keras::prelude::*;

fn kind(dtype: DType) -> u8 {
    match dtype {
        DType::Bool => 0,
        _ if dtype.is_integer() => 1,
        _ if dtype.is_float() => 2,
        _ => 3,
    }
}

fn wider(a: DType, b: DType) -> DType {
    let [low, high] = if (kind(a), a.size()) <= (kind(b), b.size()) {
        [a, b]
    } else {
        [b, a]
    };
    if a == b || kind(a) != kind(b) {
        return high;
    }
    if a.is_float() && a.size() == b.size() {
        return DType::F32;
    }
    if a.is_integer()
        && a.is_unsigned() != b.is_unsigned()
        && (high.is_unsigned() || a.size() == b.size())
    {
        let signed = [DType::I16, DType::I32, DType::I64]
            .into_iter()
            .find(|own| own.size() > high.size().max(low.size()));
        return signed.unwrap_or(DType::F32);
    }
    high
}

pub fn common_dtype(b: &Builder, operands: &[Arg]) -> Result<DType> {
    let mut of_tensors = None;
    let mut of_literals = DType::Bool;
    for operand in operands {
        let dtype = operand.dtype(b)?;
        if operand.is_literal() {
            of_literals = wider(of_literals, dtype);
        } else {
            of_tensors = Some(of_tensors.map_or(dtype, |earlier| wider(earlier, dtype)));
        }
    }
    Ok(of_tensors
        .filter(|&dtype| kind(dtype) >= kind(of_literals))
        .unwrap_or(of_literals))
}

/// The operands in their common dtype.
pub fn promoted(b: &mut Builder, operands: &[Arg]) -> Result<Vec<Value>> {
    ensure!(!operands.is_empty(), "it has no operands");
    let dtype = common_dtype(b, operands)?;
    operands
        .iter()
        .map(|operand| operand.to_value(b, dtype))
        .collect()
}

/// Two named arguments in their common dtype.
pub fn pair(b: &mut Builder, call: &Call, names: [&str; 2]) -> Result<[Value; 2]> {
    Ok(promoted(b, &names.map(|name| call.arg(name).clone()))?[..].try_into()?)
}

pub fn as_float(b: &mut Builder, x: Value) -> Result<Value> {
    if kind(b.dtype(x)) >= 2 {
        Ok(x)
    } else {
        b.cast(x, DType::F32)
    }
}
