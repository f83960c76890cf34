//! Samples of real input, from which the quantizer learns the range of every tensor and what its rounding costs.

use super::Options;
use crate::data::{Columns, DataFiles, Feedback, Opener, Preprocessing, SampleSource};
use crate::diagnostic::Diagnostic;
use crate::error::Error;
use crate::ir::Module;
use crate::metadata::Request;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where calibration samples come from. They are read as they are needed, and only a bounded number is kept in memory.
#[derive(Clone)]
pub struct Calibration(Origin);

#[derive(Clone)]
enum Origin {
    Path(PathBuf),
    Iterator(Opener),
}

/// A model gets `(value - mean) / std` for each value in a file: a pixel from 0 to 255, or a sound sample from -1 to 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Normalization {
    /// One number, or one for each channel.
    pub mean: Vec<f32>,
    /// Likewise.
    pub std: Vec<f32>,
}

/// What the options say of how media files become the inputs of `module`.
pub fn preprocessing(options: &Options, module: &Module) -> Result<Preprocessing> {
    let request = options.metadata.as_ref().map(Request::read).transpose()?;
    let mut preprocessing = request.map(|own| own.preprocessing()).unwrap_or_default();
    if let Some(Normalization { mean, std }) = &options.normalization {
        preprocessing.mean_and_std = Some([mean.clone(), std.clone()]);
    }
    preprocessing.feedback = Feedback::new(module, &options.feedback)?;
    Ok(preprocessing)
}

impl Calibration {
    /// An `.npz` with an array per input, an `.npy`, or a folder of either. An array holds one sample or many. For a model
    /// with one input, the folder may hold JPEG, PNG or WAV files instead.
    pub fn from_path(path: impl Into<PathBuf>) -> Calibration {
        Calibration(Origin::Path(path.into()))
    }

    /// `samples` starts the data afresh for each conversion. An item has an array for each input, by the input's name or
    /// as `arr_0`, `arr_1` and so on; a name like `KEY/x` serves only the signature `KEY`. An `Err` stops the conversion
    /// with its message.
    pub fn from_fn<I>(samples: impl Fn() -> I + Send + Sync + 'static) -> Calibration
    where
        I: Iterator<Item = Result<Vec<(String, Array)>, String>> + 'static,
    {
        let open = move || Box::new(samples().map(columns_of)) as _;
        Calibration(Origin::Iterator(Arc::new(open)))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.0 {
            Origin::Path(path) => Some(path),
            Origin::Iterator(_) => None,
        }
    }

    fn name(&self) -> String {
        self.path()
            .map_or("from the caller".into(), |path| path.display().to_string())
    }

    pub(super) fn source(
        &self,
        module: &Module,
        options: &Options,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<SampleSource> {
        let path = match &self.0 {
            Origin::Path(path) => path,
            Origin::Iterator(open) => {
                return Ok(SampleSource::new(self.name(), open.clone(), false));
            }
        };
        let files = DataFiles::at(path, module, &preprocessing(options, module)?, diagnostics);
        let files = files.with_context(|| format!("calibration data {}", self.name()))?;
        let can_reopen = path.is_file() || path.is_dir();
        Ok(SampleSource::new(
            self.name(),
            Arc::new(move || files.batches()),
            can_reopen,
        ))
    }
}

fn columns_of(item: Result<Vec<(String, Array)>, String>) -> Result<Columns> {
    let arrays = item.map_err(anyhow::Error::msg)?;
    Ok(Columns(
        arrays
            .into_iter()
            .map(|(name, array)| (name, array.0.into()))
            .collect(),
    ))
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Calibration").field(&self.name()).finish()
    }
}

/// The data of one input.
#[derive(Clone, Debug)]
pub struct Array(Tensor);

impl Array {
    /// `bytes` holds the elements in row-major order, little-endian.
    pub fn new(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Array, Error> {
        Tensor::from_bytes(dtype, shape, bytes.into())
            .map(Array)
            .map_err(Error::from_internal)
    }

    /// `values` is in row-major order.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Result<Array, Error> {
        Array::new(DType::F32, shape, bytemuck::cast_slice(values).into())
    }
}
