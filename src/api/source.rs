//! A model that has been opened.

use super::blame::blame_file;
use super::{Model, interface};
use crate::diagnostic::diagnostic;
use crate::error::{Error, ErrorKind, kind_of};
use crate::ir::Module;
use crate::metadata::{self, Request};
use crate::pipeline::{
    self, Input, Normalization, Options, Original, Outcome, Stage, Threads, Until,
};
use crate::tflite::{self, Contents};
use crate::{files, text};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::fmt;
use std::path::{Path, PathBuf};

const SIZE_RETRIES: usize = 3;

/// A model to convert or check: a SavedModel, a frozen graph, a Keras file or a `.tflite` file.
pub struct Source {
    pub(super) name: PathBuf,
    pub(super) form: Form,
    pub(super) stamps: files::Stamps,
}

pub(super) enum Form {
    Original(Original),
    Tflite(Bytes),
}

/// A `.tflite` file that has been read.
pub(super) struct File {
    pub contents: Contents,
    pub bytes: u64,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name).finish()
    }
}

impl Source {
    /// Opens a SavedModel's folder, the folder above a single versioned export, or a model's file. The form is told by
    /// content. The files are mapped, not read, and it is an error if they change while the source or a model made from it is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Source, Error> {
        let mut stamps = files::Stamps::new();
        let opening = stamps.clone();
        let open = |path: &Path| {
            let file = Original::main_file(path)?;
            stamps.add(&file);
            let source = Source::new(path.into(), files::map(&file)?, file)?;
            if let Form::Original(original) = &source.form {
                for file in original.side_files() {
                    stamps.add(&file);
                }
            }
            Ok(Source { stamps, ..source })
        };
        opening
            .guard(|| open(path.as_ref()))?
            .map_err(Error::from_internal)
    }

    /// A model of one file that is in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Source, Error> {
        Source::new("the model".into(), bytes.into(), "the model".into())
            .map_err(Error::from_internal)
    }

    fn new(name: PathBuf, bytes: Bytes, file: PathBuf) -> Result<Source> {
        let form = if tflite::is_tflite(&bytes) {
            Form::Tflite(bytes)
        } else {
            Form::Original(Original::new(file, bytes)?)
        };
        Ok(Source {
            name,
            form,
            stamps: files::Stamps::new(),
        })
    }

    /// The size of its files.
    pub(super) fn bytes(&self) -> u64 {
        let main = match &self.form {
            Form::Original(original) => original.main_bytes(),
            Form::Tflite(bytes) => bytes,
        };
        // A source from memory or from a pipe has no stamps.
        self.stamps.bytes().max(main.len() as u64)
    }

    /// Those of a job that reads this source alone.
    pub(super) fn threads(&self, options: &Options) -> Result<Threads, Error> {
        Threads::new(options, self.bytes(), self.stamps.clone())
    }

    /// Whether `path` is one of the source's own files, which storing a model there would destroy.
    pub fn owns(&self, path: impl AsRef<Path>) -> bool {
        match &self.form {
            Form::Original(original) => original.owns(path.as_ref()),
            Form::Tflite(_) => {
                matches!((path.as_ref().canonicalize(), self.name.canonicalize()), (Ok(path), Ok(own)) if path == own)
            }
        }
    }

    /// Converts the graph. The weights are not computed until the [`Model`] is stored.
    pub fn convert(&self, options: &Options) -> Result<Model, Error> {
        let threads = self.threads(options)?;
        threads.run(|| self.model(options, &threads))
    }

    /// The graph as text after `stage`. It is for people to read, and its form may change.
    pub fn dump(&self, options: &Options, stage: Stage) -> Result<String, Error> {
        self.dump_until(options, Until::EndOf(stage))
    }

    /// The same after one of [`pass_names`](crate::pass_names).
    pub fn dump_pass(&self, options: &Options, pass: &str) -> Result<String, Error> {
        self.dump_until(options, Until::Pass(pass))
    }

    fn dump_until(&self, options: &Options, until: Until) -> Result<String, Error> {
        self.threads(options)?
            .run(|| Ok(text::print(&self.run(options, until)?.module)))
    }

    /// The text of the `.tflite` file that this source is, or converts to. It too is for people to read.
    pub fn graph_text(&self, options: &Options) -> Result<String, Error> {
        let threads = self.threads(options)?;
        threads.run(|| {
            Ok(text::print(
                &self.as_file(options, &threads)?.contents.module,
            ))
        })
    }

    pub(super) fn run(&self, options: &Options, until: Until) -> Result<Outcome> {
        let bytes = match &self.form {
            Form::Original(original) => {
                return pipeline::run(Input::Original(original), options, until);
            }
            Form::Tflite(bytes) => bytes,
        };
        match pipeline::run(Input::Tflite(self.read(bytes)?.contents), options, until) {
            Err(cause) if kind_of(&cause) == ErrorKind::Internal => {
                Err(blame_file(cause, &self.read(bytes)?.contents.module))
            }
            outcome => outcome,
        }
    }

    pub(super) fn model(&self, options: &Options, threads: &Threads) -> Result<Model> {
        let mut model = self.model_of_any_size(options, threads)?;
        let Some(most_bytes) = options.max_size else {
            return Ok(model);
        };

        // The quantizer does not foresee metadata and the last few ops, so it may have to leave room for them.
        let mut aim = most_bytes;
        for _ in 0..SIZE_RETRIES {
            let excess = model.report().bytes.saturating_sub(most_bytes);
            if excess == 0 || options.calibration.is_none() {
                break;
            }
            aim = aim.saturating_sub(2 * excess);
            let tighter = Options {
                max_size: Some(aim),
                ..options.clone()
            };
            match self.model_of_any_size(&tighter, threads) {
                Ok(smaller) => model = smaller,
                Err(cause) if kind_of(&cause) == ErrorKind::Unsupported => break,
                Err(cause) => return Err(cause),
            }
        }
        check_size(model.report().bytes, most_bytes, options)?;
        Ok(model)
    }

    fn model_of_any_size(&self, options: &Options, threads: &Threads) -> Result<Model> {
        // A typing mistake must not wait for calibration to end.
        let request = options.metadata.as_ref().map(Request::read).transpose()?;
        let mut outcome = self.run(options, Until::END)?;
        if let Some(path) = &options.match_interface {
            let shipped = Source::open(path)?.as_file(&Options::default(), threads)?;
            interface::imitate(&mut outcome.module, &shipped.contents.module)?;
        }

        let described = self.described_module(&outcome.module)?;
        if let Some(mut request) = request {
            if let Some(Normalization { mean, std }) = &options.normalization {
                request.assume_normalization(mean, std, &outcome.module);
            }
            metadata::attach(
                &mut outcome.module,
                described.as_ref(),
                &request,
                &mut outcome.diagnostics,
            )?;
        } else if let Some(described) = described {
            metadata::check_carried(&described, &outcome.module)?;
        }
        Model::new(outcome, threads.clone())
    }

    /// The source's own module, if `converted` has task metadata from it.
    fn described_module(&self, converted: &Module) -> Result<Option<Module>> {
        let has_metadata = converted
            .metadata
            .iter()
            .any(|(name, _)| name == metadata::BUFFER);
        match &self.form {
            Form::Tflite(bytes) if has_metadata => Ok(Some(self.read(bytes)?.contents.module)),
            _ => Ok(None),
        }
    }

    /// The `.tflite` file that this source is, or converts to.
    pub(super) fn as_file(&self, options: &Options, threads: &Threads) -> Result<File> {
        match &self.form {
            Form::Tflite(bytes) => self.read(bytes),
            Form::Original(_) => self.read(&self.model(options, threads)?.in_memory()?.into()),
        }
    }

    pub(super) fn read(&self, bytes: &Bytes) -> Result<File> {
        let contents = tflite::read(bytes.clone())
            .with_context(|| format!("cannot read {} as a TFLite model", self.name.display()))?;
        Ok(File {
            contents,
            bytes: bytes.len() as u64,
        })
    }
}

fn check_size(bytes: u64, most_bytes: u64, options: &Options) -> Result<()> {
    if bytes <= most_bytes {
        return Ok(());
    }
    let problem = diagnostic!(
        TooLarge,
        "the model does not fit --max-size {most_bytes}: its file has {bytes} bytes"
    );
    let remedy = match options.calibration {
        Some(_) => "raise --max-size",
        None => "with --quantize and --calibration, tf2lite chooses precisions that fit",
    };
    Err(problem.remedy(remedy).error(ErrorKind::Unsupported).into())
}
