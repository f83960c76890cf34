//! Expansions of arithmetic.

use crate::conform::Replacement;
use crate::ir::Op;
use crate::ops::{Builder, Limit};
use crate::schema::Code;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Some(&x) = op.inputs.first() else { return Ok(None) };
    let is_integer = matches!(limit, Limit::DType(dtype) if dtype.is_integer());
    let result = match op.code {
        Code::Square if is_integer => b.mul(x, x)?,
        Code::Round if is_integer => x,
        Code::Relu if is_integer => b.maximum(x, 0.0)?,
        Code::Relu6 if is_integer => {
            let positive = b.maximum(x, 0.0)?;
            b.minimum(positive, 6.0)?
        }
        _ => return Ok(None),
    };
    Ok(Some(vec![result]))
}
