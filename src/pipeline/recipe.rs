//! Where a recipe comes from.

use crate::metadata::read_text;
use crate::quantize::RecipeFile;
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

/// The precisions of a model's ops, in the JSON that `docs/quantization.md` describes. It is read, and mistakes are
/// reported, when a model is converted.
#[derive(Clone, Debug)]
pub struct Recipe(Origin);

#[derive(Clone, Debug)]
enum Origin {
    File(PathBuf),
    Json(String),
}

impl Recipe {
    /// A JSON file.
    pub fn from_file(path: impl Into<PathBuf>) -> Recipe {
        Recipe(Origin::File(path.into()))
    }

    /// JSON text.
    pub fn from_json(json: impl Into<String>) -> Recipe {
        Recipe(Origin::Json(json.into()))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.0 {
            Origin::File(path) => Some(path),
            Origin::Json(_) => None,
        }
    }

    pub(super) fn read(&self) -> Result<RecipeFile> {
        match &self.0 {
            Origin::Json(json) => RecipeFile::parse(json).context("--recipe"),
            Origin::File(path) => RecipeFile::parse(&read_text(path)?)
                .with_context(|| format!("--recipe {}", path.display())),
        }
    }
}
