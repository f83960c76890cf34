//! Converts TensorFlow models to TFLite, without Python or TensorFlow.
//!
//! Open a [`Source`], convert it with [`Options`], and store the resulting [`Model`]:
//!
//! ```
//! use tf2lite::{Options, Source};
//!
//! let mut options = Options::default();
//! options.shapes.push(("image".into(), vec![1, 16, 16, 1]));
//! let model = Source::open("models/digits")?.convert(&options)?;
//!
//! assert_eq!(model.report().signatures[0].outputs[0].shape, Some(vec![1, 10]));
//! assert_eq!(&model.to_bytes()[4..8], b"TFL3");
//! # Ok::<(), tf2lite::Error>(())
//! ```

#![warn(missing_docs)]

mod api;
mod check;
mod conform;
mod data;
mod error;
mod eval;
mod files;
mod firmware;
mod flexbuffer;
mod ir;
mod legalize;
mod metadata;
mod ops;
mod optimize;
mod quantize;
mod schema;
mod target;
mod tensor;
mod text;
mod tf;
mod tflite;

#[cfg(test)]
#[path = "../converter-tests/internal/mod.rs"]
mod internal_tests;

pub use api::*;
pub use check::{Agreement, Change, ChangeKind, Comparison, OpCost};
pub use error::{Error, ErrorKind};
pub use firmware::CArray;
pub use legalize::{CustomOp, CustomOpRule, OpCall, TensorType};
pub use metadata::{Metadata, StoredMetadata};
pub use quantize::Quantize;
pub use target::{Obstacle, Target};
pub use tensor::DType;
