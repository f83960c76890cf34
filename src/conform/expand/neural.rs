//! Expansions of layers: convolutions, pools, products and normalizations.

use crate::conform::Replacement;
use crate::ir::Op;
use crate::ops::{Builder, Limit};

pub fn expand(_: &mut Builder, _: &Op, _: Limit) -> Replacement {
    Ok(None)
}
