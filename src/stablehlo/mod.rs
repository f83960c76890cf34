//! Reads StableHLO, the form in which JAX exports its programs, into ideal ops.
//!
//! `bytecode` and `text` each read one form of MLIR into a [`Program`]. `import` then runs its `main` op by op, inlining
//! calls, and lowers each op by its row in `registry`.

mod array;
mod attr;
mod bytecode;
mod call;
mod failures;
mod import;
mod lower;
mod ports;
mod program;
mod registry;
mod text;

pub use import::{Host, inline};
pub use ports::File;
pub use program::Program;
pub use registry::supported_ops;

/// What nearly every file of rows uses.
mod prelude {
    pub use super::array::Array;
    pub use super::call::Call;
    pub use super::import::Importer;
    pub use super::registry::{Row, direct, elementwise, lazy, one, structural};
    pub use crate::compose::prelude::*;
}
