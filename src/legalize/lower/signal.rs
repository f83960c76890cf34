//! Complex numbers and Fourier transforms.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    Vec::new()
}
