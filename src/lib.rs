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
//!
//! The command is behind the default feature `cli`. A library user can turn it off with `default-features = false`.
//!
//! # Quantizing
//!
//! The integer modes learn each tensor's range from samples, and measure what that costs. A model that collapses is
//! repaired or refused.
//!
//! ```
//! use tf2lite::{Calibration, Options, Quantize, Source};
//!
//! let mut options = Options::default();
//! options.quantize = Some(Quantize::Int8);
//! options.calibration = Some(Calibration::from_path("models/digits-calibration.npz"));
//! let model = Source::open("models/digits")?.convert(&options)?;
//!
//! let accuracy = model.report().accuracy.as_ref().expect("a calibrated model is measured");
//! assert!(accuracy.worst_snr_db() > 30.0);
//! # Ok::<(), tf2lite::Error>(())
//! ```
//!
//! # Checking
//!
//! [`verify`] runs a model against its source, [`diff`] compares two, and [`Source::inspect`] describes one.
//! [`Report::warnings`] and [`Error::diagnostic`] give a [`Diagnostic`], whose code a program can act on.
//!
//! # In a build script
//!
//! [`Source::convert_to`] does all that `tf2lite convert` does. With this `build.rs`, a crate gets its model from
//! `include_bytes!(concat!(env!("OUT_DIR"), "/digits.tflite"))`:
//!
//! ```
//! use std::path::Path;
//! use tf2lite::{Options, Outputs, Source};
//!
//! fn build_model(out_dir: &Path) -> Result<(), tf2lite::Error> {
//!     println!("cargo::rerun-if-changed=models/digits");
//!     let mut outputs = Outputs::default();
//!     outputs.model = Some(out_dir.join("digits.tflite"));
//!     outputs.verify = true;
//!
//!     let written = Source::open("models/digits")?.convert_to(&Options::default(), &outputs)?;
//!     for warning in written.warnings() {
//!         println!("cargo::warning={warning}");
//!     }
//!     Ok(())
//! }
//! // In `main`, pass the folder that the variable OUT_DIR names.
//! # let folder = tempfile::tempdir().unwrap();
//! # build_model(folder.path())?;
//! # assert!(folder.path().join("digits.tflite").is_file());
//! # Ok::<(), tf2lite::Error>(())
//! ```

#![deny(missing_docs)]

mod api;
mod budget;
mod check;
#[cfg(feature = "cli")]
mod cli;
mod compose;
mod conform;
mod data;
mod diagnostic;
mod error;
mod eval;
mod files;
mod firmware;
mod flexbuffer;
mod ir;
mod keras;
mod kernels;
mod legalize;
mod memory;
mod metadata;
mod ops;
mod optimize;
mod pipeline;
mod progress;
mod quantize;
mod schema;
mod stablehlo;
mod tensor;
mod text;
mod tf;
mod tflite;

#[cfg(test)]
#[path = "../converter-tests/internal/mod.rs"]
mod internal_tests;

pub use api::*;
pub use check::{Agreement, Change, ChangeKind, Comparison, OpCost};
pub use diagnostic::{Diagnostic, DiagnosticCode};
pub use error::{Error, ErrorKind};
pub use firmware::CArray;
pub use kernels::{Obstacle, Target};
pub use legalize::{CustomOp, CustomOpRule, OpCall, TensorType};
pub use metadata::{Metadata, StoredMetadata};
pub use pipeline::{Array, Calibration, Normalization, Options, Recipe, Stage};
pub use progress::{Cancellation, Phase, Progress};
pub use quantize::{Effort, Quantize};
pub use tensor::DType;

/// The command, for the binary and for the Python package's.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main;
pub use memory::{ArenaStep, ArenaTensor, Memory};
