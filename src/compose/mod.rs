//! What the front ends share: layers and array operations, composed of ideal ops.
//!
//! Everything here takes values and plain options, and knows no source format. Images have their channels last, and filters
//! have their spatial axes first, then the input channels, then the output channels.

pub mod addressing;
pub mod bits;
pub mod branches;
pub mod convolution;
pub mod einsum;
pub mod fourier;
pub mod indexing;
pub mod lookup;
pub mod loops;
pub mod math;
pub mod pooling;
pub mod ports;
pub mod resize;
pub mod scan;
pub mod scatter;
pub mod slicing;
pub mod state;
pub mod windows;

/// What nearly every file of a front end uses.
pub mod prelude {
    pub(crate) use crate::error::unsupported;
    pub(crate) use crate::ir::{Value, attrs};
    pub use crate::ops::{Builder, axis_index};
    pub use crate::schema::Code;
    pub use crate::tensor::{DType, Tensor};
    pub use anyhow::{Context, Result, bail, ensure};
}
