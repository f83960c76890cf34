//! The `.tflite` file format.

mod image;
mod names;
mod options;
mod write;

pub use image::Image;
pub use write::{min_runtime, op_versions, write};
