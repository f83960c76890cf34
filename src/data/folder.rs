//! The files that a path to data stands for.

use super::media::{self, MediaReader, Preprocessing};
use super::names::name_lone_array;
use super::{Batch, Batches, Columns};
use crate::diagnostic::Diagnostic;
use crate::error::error;
use crate::ir::{Entry, Module};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Pictures often lie in a folder for each class, below one for each split.
const MOST_DEPTH: usize = 3;

#[derive(Clone)]
pub struct DataFiles {
    files: Arc<[PathBuf]>,
    /// `None` for arrays.
    media: Option<Arc<MediaReader>>,
    is_folder: bool,
    /// The model's signature, if it has only one.
    entry: Option<Entry>,
}

impl DataFiles {
    /// `path` itself, or the array files in that folder. If it has none, the media files in and below it, for the inputs of
    /// `module`. Other files are passed over.
    pub fn at(
        path: &Path,
        module: &Module,
        preprocessing: &Preprocessing,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<DataFiles> {
        let is_folder = path.is_dir();
        let mut files = vec![path.to_path_buf()];
        if is_folder {
            files = files_below(path, 0)?;
            files.retain(|file| has_extension(file, &["npy", "npz"]));
        }
        let mut candidates = files.clone();
        if files.is_empty() {
            candidates = files_below(path, MOST_DEPTH)?;
        }

        let mut media = None;
        if files.is_empty() || media::is_media(path) && !is_folder {
            let reader = MediaReader::new(&mut candidates, module, preprocessing, diagnostics)?;
            media = Some(Arc::new(reader.ok_or_else(|| {
                error!(
                    InvalidOptions,
                    "{} holds no .npy or .npz file, and no JPEG, PNG or WAV file",
                    path.display()
                )
            })?));
        }
        Ok(DataFiles {
            files: candidates.into(),
            media,
            is_folder,
            entry: match &module.entries[..] {
                [only] => Some(only.clone()),
                _ => None,
            },
        })
    }

    /// Each file is opened when its turn comes.
    pub fn batches(&self) -> Batches<'static> {
        let own = self.clone();
        Box::new((0..self.files.len()).map(move |position| {
            let file = &own.files[position];
            let columns = match &own.media {
                Some(reader) => reader.read(file).map(Columns::from),
                None => Columns::open(file).map(|columns| Columns(own.named(columns.0))),
            };
            if own.is_folder {
                columns.with_context(|| file.display().to_string())
            } else {
                columns
            }
        }))
    }

    pub fn read_all(&self) -> Result<Vec<Batch>> {
        let read = |file: &PathBuf| {
            let batch = match &self.media {
                Some(reader) => reader.read(file),
                None => Batch::read(file).map(|batch| Batch(self.named(batch.0))),
            };
            batch.with_context(|| file.display().to_string())
        };
        self.files.iter().map(read).collect()
    }

    fn named<T>(&self, mut arrays: Vec<(String, T)>) -> Vec<(String, T)> {
        if let Some(entry) = &self.entry {
            name_lone_array(&mut arrays, entry);
        }
        arrays
    }
}

/// In order, without hidden ones, and from no more than `depth` folders down.
fn files_below(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let children = folder
        .read_dir()
        .with_context(|| format!("cannot read {}", folder.display()))?;
    let is_shown =
        |child: &std::fs::DirEntry| !child.file_name().as_encoded_bytes().starts_with(b".");
    let mut paths: Vec<_> = children
        .flatten()
        .filter(is_shown)
        .map(|child| child.path())
        .collect();
    paths.sort();

    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path);
        } else if depth > 0 {
            files.extend(files_below(&path, depth - 1)?);
        }
    }
    Ok(files)
}

pub fn has_extension(file: &Path, extensions: &[&str]) -> bool {
    let own = file.extension().unwrap_or_default();
    extensions
        .iter()
        .any(|extension| own.eq_ignore_ascii_case(extension))
}
