//! Finds the model that a path means, and tells its form by content.

use super::text;
use crate::error::{error, listed, suggestion};
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use std::path::{Path, PathBuf};

pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs";
const SAVED_MODEL_FILES: [&str; 2] = ["saved_model.pb", "saved_model.pbtxt"];

// The bytes with which a protocol buffer announces these.
const FIRST_FIELD_INTEGER: u8 = 0x08;
const SECOND_FIELD_MESSAGE: u8 = 0x12;

/// A model's main file, in binary form but not yet decoded.
pub struct Located {
    pub file: PathBuf,
    pub bytes: Bytes,
    pub is_saved_model: bool,
}

impl Located {
    /// The file that holds the graph: `path` itself, or the one in a SavedModel's folder.
    pub fn main_file(path: &Path) -> Result<PathBuf> {
        let shown = path.display();
        if is_checkpoint(path)? {
            bail!(
                "{shown} is a checkpoint, which is not a whole model\nrestore it in TensorFlow and export a SavedModel"
            );
        }
        if path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        {
            bail!(error!(Io, "{shown} does not exist{}", nearest_file(path)));
        }
        if !path.is_dir() {
            return Ok(path.into());
        }
        if let Some(file) = saved_model_in(path) {
            return Ok(file);
        }
        match &exports_in(path)?[..] {
            [only] => Ok(only.clone()),
            [] => bail!(
                "{shown} has no saved_model.pb\ngive the folder of a SavedModel, or a frozen graph's file"
            ),
            several => {
                let folders = several
                    .iter()
                    .filter_map(|file| file.parent())
                    .map(|folder| folder.display().to_string());
                bail!(
                    "{shown} holds several SavedModels\ngive one of {}",
                    listed(folders)
                )
            }
        }
    }

    pub fn new(file: PathBuf, bytes: Bytes) -> Result<Located> {
        if let Some(mistake) = mistaken_file(&file, &bytes) {
            bail!("{} {mistake}", file.display());
        }
        if text::is_text(&bytes) {
            return Located::from_text(file, &bytes);
        }
        // A SavedModel opens with its version, an integer; a GraphDef has no integer field at that place.
        let is_saved_model = match bytes[0] {
            FIRST_FIELD_INTEGER => true,
            SECOND_FIELD_MESSAGE => file.ends_with(SAVED_MODEL_FILES[0]),
            _ => false,
        };
        Ok(Located {
            file,
            bytes,
            is_saved_model,
        })
    }

    fn from_text(file: PathBuf, bytes: &[u8]) -> Result<Located> {
        let (content, ..) = encoding_rs::UTF_8.decode(bytes);

        let first_word = text::first_word(content.as_bytes());
        let is_saved_model =
            first_word.is_some_and(|word| word == b"meta_graphs" || word.starts_with(b"saved_"));
        let root = if is_saved_model {
            &text::SAVEDMODEL
        } else {
            &text::GRAPH
        };
        let binary = text::to_binary(content.as_bytes(), root)
            .with_context(|| format!("{} is not a valid text model", file.display()))?;
        Ok(Located {
            file,
            bytes: binary.into(),
            is_saved_model,
        })
    }

    pub fn owns(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else {
            return false;
        };
        // A file may be a link that leads out of its folder.
        let mut parts = self
            .side_folders()
            .chain(self.side_files())
            .chain([self.file.clone()]);
        parts.any(|part| part.canonicalize().is_ok_and(|part| path.starts_with(part)))
    }

    fn side_folders(&self) -> impl Iterator<Item = PathBuf> {
        let folders = ["variables", "assets"].map(|name| self.folder().join(name));
        folders.into_iter().filter(|_| self.is_saved_model)
    }

    /// A SavedModel's checkpoint and assets.
    pub fn side_files(&self) -> impl Iterator<Item = PathBuf> {
        let listings = self.side_folders().flat_map(|folder| folder.read_dir());
        listings.flatten().flatten().map(|entry| entry.path())
    }

    pub fn folder(&self) -> &Path {
        self.file
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }
}

/// A checkpoint goes by the prefix of its files, or by its folder.
fn is_checkpoint(path: &Path) -> Result<bool> {
    let is_prefix = !path.exists() && path.with_added_extension("index").is_file();
    Ok(is_prefix
        || (saved_model_in(path).is_none()
            && path.join("checkpoint").is_file()
            && exports_in(path)?.is_empty()))
}

fn nearest_file(path: &Path) -> String {
    let folder = path.parent().unwrap_or(path);
    let siblings = Path::new(".")
        .join(folder)
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let names: Vec<_> = siblings
        .filter_map(|sibling| sibling.file_name().into_string().ok())
        .collect();
    suggestion(
        &path.file_name().unwrap_or_default().to_string_lossy(),
        names.iter().map(String::as_str),
    )
}

fn exports_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let children = folder
        .read_dir()
        .with_context(|| format!("cannot read {}", folder.display()))?;
    let mut exports: Vec<_> = children
        .flatten()
        .filter_map(|child| saved_model_in(&child.path()))
        .collect();
    exports.sort();
    Ok(exports)
}

fn saved_model_in(folder: &Path) -> Option<PathBuf> {
    SAVED_MODEL_FILES
        .iter()
        .map(|name| folder.join(name))
        .find(|file| file.is_file())
}

/// Recognises what people commonly give in place of a model.
fn mistaken_file(file: &Path, bytes: &[u8]) -> Option<&'static str> {
    let extension = file
        .extension()
        .and_then(|extension| extension.to_str())
        .unwrap_or("");
    let (start, ..) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(4096)]);
    let start = start.trim_ascii_start().to_ascii_lowercase();
    let is_web_page = ["<!doctype", "<html", "<?xml"]
        .iter()
        .any(|tag| start.starts_with(tag));
    let is_archive = bytes.starts_with(b"PK\x03\x04")
        || bytes.starts_with(b"\x1f\x8b")
        || bytes.get(257..262) == Some(b"ustar");
    let is_checkpoint =
        ["index", "meta", "ckpt"].contains(&extension) || extension.starts_with("data-");

    Some(if bytes.is_empty() {
        "is empty\nexport or download it again"
    } else if bytes.starts_with(LFS_POINTER) {
        "is a Git LFS pointer, not a model\nrun `git lfs pull`"
    } else if is_web_page {
        "is a web page, not a model\ndownload the raw file"
    } else if start.starts_with('{') && text::is_text(bytes) {
        "is JSON, not a model that tf2lite reads\ngive the SavedModel or the frozen graph that it was made from"
    } else if extension == "onnx" {
        "is an ONNX model\ntf2lite reads the models of TensorFlow and Keras"
    } else if ["pt", "pth", "safetensors"].contains(&extension) {
        "holds PyTorch weights\ntf2lite reads the models of TensorFlow and Keras"
    } else if is_archive {
        "is an archive\nunpack it, and give the model inside"
    } else if is_checkpoint {
        "is part of a checkpoint, which is not a whole model\nrestore it in TensorFlow and export a SavedModel"
    } else {
        return None;
    })
}
