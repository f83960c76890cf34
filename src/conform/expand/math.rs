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
        (Limit::Internal, Code::BitwiseAnd) => {
            Some(integer::bitwise_and(b, op.inputs[0], op.inputs[1])?)
        }
        (Limit::Internal, _) if let Some(result) = trigonometry::expand(b, op)? => Some(result),
        (Limit::Internal, _) if let Some(result) = fitted::expand(b, op)? => Some(result),
        (Limit::Internal, _) => special::expand(b, op)?,
        (Limit::DType(dtype), Code::AddN) if !matches!(dtype, DType::F16 | DType::BF16) => Some(
            op.inputs[1..]
                .iter()
                .try_fold(op.inputs[0], |sum, &x| b.add(sum, x))?,
        ),
        (Limit::DType(dtype), _) if dtype.is_complex() => return complex::expand(b, op, dtype),
        (Limit::DType(dtype @ (DType::F64 | DType::U64)), _)
            if let Some(result) = order::expand(b, op, dtype)? =>
        {
            Some(result)
        }
        (Limit::DType(dtype), _) if dtype.is_integer() => integer::expand(b, op, dtype)?,
        (Limit::Other(_), Code::Cast) => Some(cast(b, op.inputs[0], b.dtype(op.output()))?),
        (Limit::Other(_), Code::Atan2 | Code::SelectV2) => Some(with_equal_shapes(b, op)?),
        _ => None,
    };
    Ok(result.map(|result| vec![result]))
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
        Some(&whole) => b.shape(whole)?,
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
