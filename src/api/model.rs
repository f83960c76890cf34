//! A converted model, and the ways to store it.

use super::Report;
use crate::data::Batch;
use crate::diagnostic::diagnostic;
use crate::error::{Error, ErrorKind, error};
use crate::files::Delivery;
use crate::firmware::CArray;
use crate::ir::Graph;
use crate::pipeline::{Outcome, Threads};
use crate::tflite::{self, Image};
use anyhow::{Context, ensure};
use std::fmt;
use std::io::Write;
use std::path::Path;

/// A converted model. Its weights are still in the source's files, and are computed as they are stored.
pub struct Model {
    image: Image,
    report: Report,
    /// As JSON, if it was asked for.
    pub(super) recipe: Option<String>,
    /// Calibration samples, if they were asked for.
    pub(super) samples: Vec<Batch>,
    pub(super) has_integer_activations: bool,
    /// Those that converted it, which also compute its weights.
    pub(super) threads: Threads,
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("report", &self.report)
            .finish_non_exhaustive()
    }
}

impl Model {
    pub(super) fn new(outcome: Outcome, threads: Threads) -> anyhow::Result<Model> {
        let Outcome {
            module,
            diagnostics,
            quantized,
            mut timings,
        } = outcome;
        let (image, mut report) = rayon::join(
            || tflite::write(&module),
            || Report::new(&module, diagnostics),
        );
        let image = image?;
        crate::budget::admit_file(image.len())?;
        report.add_file(image.len(), image.min_runtime);
        if let Some(accuracy) = quantized.accuracy {
            report.add_accuracy(accuracy);
        }
        let has_integer_activations = module.graphs.iter().any(computes_quantized_tensors);
        // Freeing a large graph takes about as long as writing it, and nothing has to wait for that.
        rayon::spawn(move || drop(module));

        timings.lap("layout");
        report.timings = timings.laps;
        Ok(Model {
            image,
            report,
            recipe: quantized.recipe.map(|recipe| recipe.to_json()),
            samples: quantized.samples,
            has_integer_activations,
            threads,
        })
    }

    /// What the model takes, gives and needs.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Writes the file on all of the conversion's threads. It appears only when complete: a failure leaves an earlier file
    /// as it was. It is a failure if one of the source's files has been written to since it was opened.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.save_with(path.as_ref(), Delivery::default())
    }

    /// The files in `others` appear with it, or not at all.
    pub(super) fn save_with(&self, path: &Path, mut others: Delivery) -> Result<(), Error> {
        let image = &self.image;
        self.threads.run(|| {
            Ok(others.add(
                path,
                |file| image.write_in_parallel(file),
                |mut pipe| image.write_in_order(&mut pipe),
            )?)
        })?;
        others.commit()
    }

    /// Streams the file to `writer`.
    pub fn write_to(&self, mut writer: impl Write) -> Result<(), Error> {
        let write = || self.image.write_in_order(&mut writer);
        let written = self.threads.inputs.guard(write)?;
        written
            .context("cannot write the model")
            .map_err(Error::from_internal)
    }

    /// The model as C++ for TensorFlow Lite for Microcontrollers, to be saved at `path`, such as `model.cc`. It fails
    /// for a model that Micro cannot run.
    pub fn to_c_array(&self, path: impl AsRef<Path>) -> Result<CArray, Error> {
        let path = path.as_ref();
        self.threads.run(|| {
            let fits = self.image.len() < crate::memory::MOST_BYTES / 2;
            ensure!(
                fits,
                error!(Unsupported, "--c-array: the model is larger than 1 GiB")
            );
            CArray::new(self.in_memory()?.into(), path)
        })
    }

    /// The whole file in memory.
    ///
    /// # Panics
    ///
    /// If one of the source's files has been written to since it was opened, or memory is short.
    /// [`write_to`](Self::write_to) returns an error instead.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.in_memory().unwrap_or_else(|error| panic!("{error}"))
    }

    pub(super) fn in_memory(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(self.image.len() as usize).is_err() {
            let problem = diagnostic!(
                OverBudget,
                "there is no memory for a model of {} bytes",
                self.image.len()
            );
            return Err(problem
                .remedy("give the process more memory")
                .error(ErrorKind::Unsupported));
        }
        self.write_to(&mut bytes)?;
        Ok(bytes)
    }
}

fn computes_quantized_tensors(graph: &Graph) -> bool {
    let mut results = graph.ops().flat_map(|op| &op.outputs);
    results.any(|&result| graph.ty(result).is_quantized())
}
