//! Expansions of the ops that create, move or index elements.

use crate::conform::Replacement;
use crate::ir::Op;
use crate::ops::{Builder, Limit};
use crate::schema::Code;

pub fn expand(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    Ok(match op.code {
        Code::ZerosLike => Some(vec![b.fill_like(op.inputs[0], 0.0)?]),
        _ => None,
    })
}
