//! Samples of real input, from which integer quantization learns the range of every tensor.

use crate::data::{self, Batches, Columns, Opener, SampleSource};
use crate::error::Error;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where calibration samples come from. They are read as they are needed, and only a few megabytes of them are kept in memory.
#[derive(Clone)]
pub struct Calibration {
    /// `None` for an iterator.
    path: Option<PathBuf>,
    open: Opener,
}

impl Calibration {
    /// An `.npz` with an array per input, an `.npy`, or a folder of either. An array holds one sample or many.
    pub fn from_path(path: impl Into<PathBuf>) -> Calibration {
        let path = path.into();
        Calibration {
            path: Some(path.clone()),
            open: Arc::new(move || batches_at(&path)),
        }
    }

    /// `samples` starts the data afresh for each conversion. An item has an array for each input, by the input's name or
    /// as `arr_0`, `arr_1` and so on; a name like `KEY/x` serves only the signature `KEY`. An `Err` stops the conversion
    /// with its message.
    pub fn from_fn<I>(samples: impl Fn() -> I + Send + Sync + 'static) -> Calibration
    where
        I: Iterator<Item = Result<Vec<(String, Array)>, String>> + 'static,
    {
        Calibration {
            path: None,
            open: Arc::new(move || Box::new(samples().map(columns_of))),
        }
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn name(&self) -> String {
        self.path()
            .map_or("from the caller".into(), |path| path.display().to_string())
    }

    pub(super) fn source(&self) -> SampleSource {
        let can_reopen = self
            .path()
            .is_some_and(|path| path.is_file() || path.is_dir());
        SampleSource::new(self.name(), self.open.clone(), can_reopen)
    }
}

fn batches_at(path: &Path) -> Batches<'static> {
    let open_in_folder =
        |file: PathBuf| Columns::open(&file).with_context(|| file.display().to_string());
    match data::files_at(path) {
        Ok(files) if path.is_dir() => Box::new(files.into_iter().map(open_in_folder)),
        Ok(files) => Box::new(files.into_iter().map(|file| Columns::open(&file))),
        Err(error) => Box::new(std::iter::once(Err(error))),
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
