//! Expansions written for one op, for where no general remedy is exact or cheap.

mod math;
mod movement;
mod neural;
mod segments;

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
