//! Expansions written for one op, for where no general remedy is exact or cheap.
//!
//! Each family matches on the op and on the limit that it exceeds, and emits other ideal ops that compute the same.
//! Those may exceed limits of their own, and are then rewritten in turn.

mod math;
mod movement;
mod neural;
mod segments;

pub(super) use math::add_in_turn;
pub(super) use neural::transpose_matrices;

use super::Replacement;
use crate::ir::Op;
use crate::ops::{Builder, Limit};

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    for family in [math::expand, movement::expand, neural::expand] {
        if let Some(results) = family(b, op, limit)? {
            return Ok(Some(results));
        }
    }
    Ok(None)
}
