//! Ops that find or order elements.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    Vec::new()
}
