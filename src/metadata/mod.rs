//! The description of a model that MediaPipe Tasks reads: a flatbuffer among the model's buffers, and the label files
//! in a zip archive behind the model.

mod archive;
mod compose;
mod description;
mod flatten;
mod inputs;
mod json;
mod normalization;
mod outputs;
mod port;
mod request;
mod stored;
mod wire;

pub use compose::{attach, check_carried, count_in_floats};
pub use json::read_text;
pub use request::Request;
pub use stored::{Field, StoredMetadata};

use std::path::PathBuf;

/// The buffer's name in a model.
pub const BUFFER: &str = "TFLITE_METADATA";

/// What a model's inputs and outputs mean, in the JSON that `docs/metadata.md` describes. The default has only what
/// the graph shows. Files are read, and mistakes reported, when a model is converted.
#[derive(Clone, Debug)]
pub struct Metadata(Origin);

#[derive(Clone, Debug)]
enum Origin {
    File(PathBuf),
    Json(String),
}

impl Metadata {
    /// A JSON file. The label files that it names are relative to its folder.
    pub fn from_file(path: impl Into<PathBuf>) -> Metadata {
        Metadata(Origin::File(path.into()))
    }

    /// The JSON file, if it is one.
    pub(crate) fn path(&self) -> Option<&std::path::Path> {
        match &self.0 {
            Origin::File(path) => Some(path),
            Origin::Json(_) => None,
        }
    }

    /// JSON text. The label files that it names are relative to the current folder.
    pub fn from_json(json: impl Into<String>) -> Metadata {
        Metadata(Origin::Json(json.into()))
    }
}

impl Default for Metadata {
    fn default() -> Metadata {
        Metadata::from_json("{}")
    }
}
