//! Reads Keras's files, of Keras 1 to 3, into ideal ops. No code in a file is run.
//!
//! `container` finds the configuration and the weights in a file. `config` makes a tree of layers of the first, and `weights`
//! gives each layer its own of the second. `import` then calls the layers as Keras would, each through its row in `registry`.

mod arg;
mod call;
mod config;
mod container;
mod functions;
mod hdf5;
mod import;
mod layer;
mod layers;
mod network;
mod ports;
mod registry;
mod weights;

pub use container::File;
pub use ports::Model;
pub use registry::supported_layers;

/// What nearly every file of rows uses.
mod prelude {
    pub use super::arg::{Arg, Masked};
    pub use super::call::Call;
    pub use super::layer::{Layer, Version};
    pub use super::registry::{Row, layer, op};
    pub use crate::compose::prelude::*;
}
