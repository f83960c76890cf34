//! Expansions of arithmetic.

mod complex;
mod fitted;
mod integer;
mod order;
mod special;
mod trigonometry;

use crate::conform::{Replacement, rank};
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Limit};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let result = match (limit, op.code) {
        (Limit::Internal, _) => without_builtin(b, op)?,
        (Limit::DType(dtype), Code::AddN) if !matches!(dtype, DType::F16 | DType::BF16) => {
            Some(add_in_turn(b, &op.inputs)?)
        }
        (Limit::DType(dtype), _) if dtype.is_complex() => return complex::expand(b, op, dtype),
        (Limit::DType(dtype), _) => without_dtype(b, op, dtype)?,
        (Limit::Other(_), Code::Cast) => Some(cast(b, op.inputs[0], b.dtype(op.output()))?),
        (Limit::Other(_), Code::Atan2 | Code::SelectV2) => Some(with_equal_shapes(b, op)?),
        _ => None,
    };
    Ok(result.map(|result| vec![result]))
}

/// The internal ops, which TFLite has no kernel for at all.
fn without_builtin(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    if op.code == Code::BitwiseAnd {
        return integer::bitwise_and(b, op.inputs[0], op.inputs[1]).map(Some);
    }
    for family in [trigonometry::expand, fitted::expand, special::expand] {
        if let Some(result) = family(b, op)? {
            return Ok(Some(result));
        }
    }
    Ok(None)
}

/// The ops whose kernel lacks a real dtype.
fn without_dtype(b: &mut Builder, op: &Op, dtype: DType) -> Result<Option<Value>> {
    if matches!(dtype, DType::F64 | DType::U64)
        && let Some(result) = order::expand(b, op, dtype)?
    {
        return Ok(Some(result));
    }
    if dtype.is_integer() {
        return integer::expand(b, op, dtype);
    }
    Ok(None)
}

/// The sum of one or more terms, as a chain of ADDs.
pub fn add_in_turn(b: &mut Builder, terms: &[Value]) -> Result<Value> {
    let mut sum = terms[0];
    for &term in &terms[1..] {
        sum = b.add(sum, term)?;
    }
    Ok(sum)
}

/// The casts that the kernel lacks.
fn cast(b: &mut Builder, x: Value, to: DType) -> Result<Value> {
    match (b.dtype(x), to) {
        (DType::C128, _) | (_, DType::C128) => complex::cast(b, x, to),
        (DType::U64, _) => integer::cast_from_uint64(b, x, to),
        _ => integer::cast_to_uint64(b, x),
    }
}

/// Broadcasts the operands for a kernel that cannot, and flattens them if their rank is unknown.
fn with_equal_shapes(b: &mut Builder, op: &Op) -> Result<Value> {
    let ty = b.ty(op.output()).clone();
    if ty.rank().is_none() {
        return rank::with_explicit_broadcast(b, op);
    }

    let shape = match op.inputs.iter().find(|&&x| b.ty(x).same_shape(&ty)) {
        Some(&full) => b.shape(full)?,
        None => {
            let shapes = [b.shape(op.inputs[0])?, b.shape(op.inputs[1])?];
            b.apply(Code::BroadcastArgs, &shapes)?
        }
    };

    let mut inputs = op.inputs.clone();
    for x in &mut inputs {
        if b.as_constant(*x).is_some() && ty.shape().is_some() {
            *x = b.broadcast_to(*x, shape)?;
        } else if !b.ty(*x).same_shape(&ty) {
            // Declared, since inference may not see that both operands get the same extents.
            *x = b.emit_declared(Code::BroadcastTo, &[*x, shape], attrs![], vec![ty.clone()])?[0];
        }
    }
    b.apply(op.code, &inputs)
}
