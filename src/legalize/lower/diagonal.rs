//! Ops on the diagonals of matrices.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    Vec::new()
}
