//! What each TensorFlow op means, by family.

pub(super) mod activation;
pub(super) mod argmax_pool;
pub(super) mod cells;
pub(super) mod convolution;
pub(super) mod detection;
pub(super) mod diagonal;
pub(super) mod fake_quant;
pub(super) mod gradient;
pub(super) mod image;
pub(super) mod indexing;
mod layout;
pub(super) mod linalg;
pub(super) mod math;
pub(super) mod matmul;
pub(super) mod normalization;
pub(super) mod pooling;
pub(super) mod random;
pub(super) mod reduce;
mod repeat;
pub(super) mod scatter;
pub(super) mod search;
pub(super) mod shape;
pub(super) mod signal;
pub(super) mod slicing;
pub(super) mod sparse;
pub(super) mod structure;

/// What nearly every family's file uses.
mod prelude {
    pub(super) use crate::compose::prelude::*;
    pub(super) use crate::legalize::node::Node;
    pub(super) use crate::legalize::registry::{Lowering, direct, one, several};
}
