//! The `.tflite` file format.

mod archive;
mod image;
mod names;
mod options;
mod read;
pub mod table;
mod write;

pub use image::Image;
pub use read::{is_own_file, is_tflite, read};
#[cfg(test)]
pub use write::write_with_limit;
pub use write::{min_runtime, op_versions, write};

/// How `QuantizationDetails` says that scales belong to blocks.
const BLOCKWISE: u8 = 2;

/// What a file says of its writer.
const DESCRIPTION: &str = "tf2lite";
