//! A model in the form that its framework has saved, before any front end has read it.

use crate::compose::ports::SIGNATURE_KEY;
use crate::tf::{self, Located, Outline};
use crate::{keras, stablehlo};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::path::{Path, PathBuf};

pub enum Original {
    TensorFlow(Located),
    Keras(keras::File),
    StableHlo(stablehlo::File),
}

impl Original {
    /// The file that holds the graph: `path` itself, or the one in a model's folder.
    pub fn main_file(path: &Path) -> Result<PathBuf> {
        keras::File::in_folder(path).map_or_else(|| Located::main_file(path), Ok)
    }

    /// Tells the form by the content of the main file.
    pub fn new(path: PathBuf, bytes: Bytes) -> Result<Original> {
        if keras::File::is_keras(&path, &bytes) {
            return Ok(Original::Keras(keras::File { path, bytes }));
        }
        if stablehlo::File::is_stablehlo(&bytes) {
            return Ok(Original::StableHlo(stablehlo::File { path, bytes }));
        }
        Located::new(path, bytes).map(Original::TensorFlow)
    }

    pub fn main_bytes(&self) -> &Bytes {
        match self {
            Original::TensorFlow(located) => &located.bytes,
            Original::Keras(file) => &file.bytes,
            Original::StableHlo(file) => &file.bytes,
        }
    }

    /// The weights and assets beside the main file.
    pub fn side_files(&self) -> Vec<PathBuf> {
        match self {
            Original::TensorFlow(located) => located.side_files().collect(),
            Original::Keras(file) => file.side_files(),
            Original::StableHlo(_) => Vec::new(),
        }
    }

    /// Whether `path` is one of its files, or in one of its folders.
    pub fn owns(&self, path: &Path) -> bool {
        let main_file = match self {
            Original::TensorFlow(located) => return located.owns(path),
            Original::Keras(file) => &file.path,
            Original::StableHlo(file) => &file.path,
        };
        let Ok(path) = path.canonicalize() else {
            return false;
        };
        self.side_files()
            .iter()
            .chain([main_file])
            .any(|own| own.canonicalize().is_ok_and(|own| own == path))
    }

    pub fn outline(&self, tags: &[String]) -> Result<Outline> {
        match self {
            Original::TensorFlow(located) => tf::outline(located, tags),
            Original::StableHlo(file) => Ok(Outline {
                ops: file.load()?.op_counts(),
                signature_keys: vec![SIGNATURE_KEY.into()],
                ..Outline::default()
            }),
            Original::Keras(file) => Ok(Outline {
                ops: load_keras(file)?.classes(),
                signature_keys: vec![SIGNATURE_KEY.into()],
                ..Outline::default()
            }),
        }
    }
}

pub(super) fn load_keras(file: &keras::File) -> Result<keras::Model> {
    keras::Model::load(file).with_context(|| file.path.display().to_string())
}
