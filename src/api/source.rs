//! A model that has been opened.

use super::{Model, Options, Stage, pipeline};
use crate::error::{Error, kind_of};
use crate::ir::Module;
use crate::metadata::{self, Request};
use crate::tf::Located;
use crate::{files, tflite};
use anyhow::Result;
use bytes::Bytes;
use std::fmt;
use std::path::{Path, PathBuf};

/// A model to convert or check: a SavedModel or a frozen graph, binary or text, or a `.tflite` file.
pub struct Source {
    pub(super) name: PathBuf,
    pub(super) form: Form,
}

pub(super) enum Form {
    TensorFlow(Located),
    Tflite(Bytes),
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name).finish()
    }
}

impl Source {
    /// Opens a SavedModel's folder, the folder above a single versioned export, or a model's file. The form is told by
    /// content. The files are mapped, not read, and must not change while the source or a model made from it is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Source, Error> {
        let open = |path: &Path| {
            let file = Located::main_file(path)?;
            Source::new(path.into(), files::map(&file)?, file)
        };
        open(path.as_ref()).map_err(Error::from_internal)
    }

    /// A frozen graph or a `.tflite` file that is in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Source, Error> {
        Source::new("the model".into(), bytes.into(), "the model".into())
            .map_err(Error::from_internal)
    }

    fn new(name: PathBuf, bytes: Bytes, file: PathBuf) -> Result<Source> {
        Ok(Source {
            name,
            form: if tflite::is_tflite(&bytes) {
                Form::Tflite(bytes)
            } else {
                Form::TensorFlow(Located::new(file, bytes)?)
            },
        })
    }

    /// Whether `path` is one of the source's own files, which storing a model there would destroy.
    pub fn owns(&self, path: impl AsRef<Path>) -> bool {
        match &self.form {
            Form::TensorFlow(located) => located.owns(path.as_ref()),
            Form::Tflite(_) => path
                .as_ref()
                .canonicalize()
                .is_ok_and(|path| self.name.canonicalize().is_ok_and(|own| own == path)),
        }
    }

    /// Whether this is a `.tflite` file that tf2lite wrote.
    pub fn is_written_by_tf2lite(&self) -> bool {
        matches!(&self.form, Form::Tflite(bytes) if tflite::is_own_file(bytes))
    }

    /// Converts the graph. The weights are not computed until the [`Model`] is stored.
    pub fn convert(&self, options: &Options) -> Result<Model, Error> {
        pipeline::guarded(|| self.model(options))
    }

    fn model(&self, options: &Options) -> Result<Model> {
        // A typing mistake must not wait for calibration to end.
        let request = options.metadata.as_ref().map(Request::read).transpose()?;
        let mut outcome = pipeline::run(self, options, Stage::Conform)?;

        let has_metadata = outcome
            .module
            .metadata
            .iter()
            .any(|(name, _)| name == metadata::BUFFER);
        let described = match &self.form {
            Form::Tflite(bytes) if has_metadata => Some(self.read(bytes)?.module),
            _ => None,
        };
        if let Some(request) = request {
            metadata::attach(
                &mut outcome.module,
                described.as_ref(),
                &request,
                &mut outcome.warnings,
            )?;
        } else if let Some(described) = described {
            metadata::check_carried(&described, &outcome.module)?;
        }
        Model::new(outcome)
    }

    /// The graph as text after `stage`. It is for people to read, and its form may change.
    pub fn dump(&self, options: &Options, stage: Stage) -> Result<String, Error> {
        pipeline::guarded(|| {
            Ok(crate::text::print(
                &pipeline::run(self, options, stage)?.module,
            ))
        })
    }

    /// The text of the `.tflite` file that this source is, or converts to. It too is for people to read.
    pub fn graph_text(&self, options: &Options) -> Result<String, Error> {
        pipeline::guarded(|| Ok(crate::text::print(&self.as_file(options)?.module)))
    }

    /// The `.tflite` file that this source is, or converts to.
    pub(super) fn as_file(&self, options: &Options) -> Result<File> {
        match &self.form {
            Form::Tflite(bytes) => self.read(bytes),
            Form::TensorFlow(_) => self.read(&self.model(options)?.to_bytes().into()),
        }
    }

    pub(super) fn read(&self, bytes: &Bytes) -> Result<File> {
        let located = |error| {
            Error::new(
                kind_of(&error),
                format!(
                    "cannot read {} as a TFLite model: {error:#}",
                    self.name.display()
                ),
            )
        };
        let contents = tflite::read(bytes.clone()).map_err(located)?;
        Ok(File {
            module: contents.module,
            bytes: bytes.len() as u64,
            warnings: [contents.warnings, contents.unknown_options.clone()].concat(),
            unknown_options: contents.unknown_options,
        })
    }
}

pub(super) struct File {
    pub module: Module,
    pub bytes: u64,
    pub warnings: Vec<String>,
    /// Those of the warnings that rule out converting the file.
    pub unknown_options: Vec<String>,
}
