//! Finds the model that a path means, and tells its form by content.

use super::text;
use crate::error::{error, listed, suggestion};
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use std::path::{Path, PathBuf};

pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs";
const SAVED_MODEL_FILES: [&str; 2] = ["saved_model.pb", "saved_model.pbtxt"];

/// A model's main file, in binary form but not yet decoded.
pub struct Located {
    pub file: PathBuf,
    pub bytes: Bytes,
    pub is_saved_model: bool,
}

impl Located {
    /// The file that holds the graph: `path` itself, or the one in a SavedModel's folder.
    pub fn main_file(path: &Path) -> Result<PathBuf> {
        let is_prefix = !path.exists() && path.with_added_extension("index").is_file();
        if is_prefix
            || (saved_model_in(path).is_none()
                && path.join("checkpoint").is_file()
                && exports_in(path)?.is_empty())
        {
            bail!(
                "{} is a checkpoint, which is not a whole model\nrestore it in TensorFlow and export a SavedModel",
                path.display()
            );
        }
        if path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        {
            bail!(error!(
                Io,
                "{} does not exist{}",
                path.display(),
                nearest_file(path)
            ));
        }
        if !path.is_dir() {
            return Ok(path.into());
        }
        if let Some(file) = saved_model_in(path) {
            return Ok(file);
        }
        let exports = exports_in(path)?;
        let folders = exports
            .iter()
            .filter_map(|file| file.parent())
            .map(|folder| folder.display().to_string());
        match &exports[..] {
            [only] => Ok(only.clone()),
            [] => bail!(
                "{} has no saved_model.pb\ngive the folder of a SavedModel, or a frozen graph's file",
                path.display()
            ),
            _ => bail!(
                "{} holds several SavedModels\ngive one of {}",
                path.display(),
                listed(folders)
            ),
        }
    }

    pub fn new(file: PathBuf, bytes: Bytes) -> Result<Located> {
        if let Some(mistake) = mistaken_file(&file, &bytes) {
            bail!("{} {mistake}", file.display());
        }
        let Some(text) = text::decode(&bytes) else {
            // A SavedModel opens with its version, an integer; a GraphDef has no integer field at that place.
            let is_saved_model =
                bytes[0] == 0x08 || (bytes[0] == 0x12 && file.ends_with(SAVED_MODEL_FILES[0]));
            return Ok(Located {
                file,
                bytes,
                is_saved_model,
            });
        };
        let is_saved_model = text::first_word(&text)
            .is_some_and(|word| word == b"meta_graphs" || word.starts_with(b"saved_"));
        let root = if is_saved_model {
            &text::SAVEDMODEL
        } else {
            &text::GRAPH
        };
        let binary = text::to_binary(&text, root)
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
        let parts = ["variables", "assets"]
            .iter()
            .filter(|_| self.is_saved_model)
            .map(|name| self.folder().join(name));
        parts
            .chain([self.file.clone()])
            .any(|part| part.canonicalize().is_ok_and(|part| path.starts_with(part)))
    }

    pub fn folder(&self) -> &Path {
        self.file
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }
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
    let start = bytes
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(bytes)
        .trim_ascii_start();
    let lower_start = start[..start.len().min(16)].to_ascii_lowercase();
    Some(match extension {
        _ if bytes.is_empty() => "is empty\nexport or download it again",
        _ if bytes.starts_with(LFS_POINTER) => {
            "is a Git LFS pointer, not a model\nrun `git lfs pull`"
        }
        _ if [&b"<!doctype"[..], b"<html", b"<?xml"]
            .iter()
            .any(|tag| lower_start.starts_with(tag)) =>
        {
            "is a web page, not a model\ndownload the raw file"
        }
        _ if extension == "keras" || bytes.starts_with(b"\x89HDF") => {
            "is a Keras file\nexport it first: keras.models.load_model(FILE).export(FOLDER)"
        }
        _ if start.starts_with(b"{") => {
            "is JSON, not a model that tf2lite reads\ngive the SavedModel or the frozen graph that it was made from"
        }
        "onnx" => "is an ONNX model\ntf2lite reads TensorFlow SavedModels and frozen graphs",
        "pt" | "pth" | "safetensors" => {
            "holds PyTorch weights\ntf2lite reads TensorFlow SavedModels and frozen graphs"
        }
        _ if bytes.starts_with(b"PK\x03\x04")
            || bytes.starts_with(b"\x1f\x8b")
            || bytes.get(257..262) == Some(b"ustar") =>
        {
            "is an archive\nunpack it, and give the model inside"
        }
        _ if ["index", "meta", "ckpt"].contains(&extension) || extension.starts_with("data-") => {
            "is part of a checkpoint, which is not a whole model\nrestore it in TensorFlow and export a SavedModel"
        }
        _ => return None,
    })
}
