//! Samples of real input, from which integer quantization learns the range of every tensor.

use crate::data::{self, Batches, Columns};
use crate::error::Error;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use std::{fmt, path::PathBuf, sync::Arc};

/// Where calibration samples come from. They are read as they are needed, and only the first few are kept.
#[derive(Clone)]
pub struct Calibration {
    name: String,
    batches: Arc<dyn Fn() -> Batches<'static> + Send + Sync>,
}

impl Calibration {
    /// An `.npz` with an array per input, an `.npy`, or a folder of either. An array holds one sample or many.
    pub fn from_path(path: impl Into<PathBuf>) -> Calibration {
        let path = path.into();
        let name = path.display().to_string();
        let batches = move || -> Batches {
            let is_folder = path.is_dir();
            let read = move |file: PathBuf| {
                if is_folder {
                    Columns::open(&file).with_context(|| file.display().to_string())
                } else {
                    Columns::open(&file)
                }
            };
            match data::files_at(&path) {
                Ok(files) => Box::new(files.into_iter().map(read)),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        };
        Calibration {
            name,
            batches: Arc::new(batches),
        }
    }

    /// `samples` starts the data afresh for each conversion. An item has an array for each input, by the input's name or
    /// as `arr_0`, `arr_1` and so on; a name like `KEY/x` serves only the signature `KEY`. An `Err` stops the conversion
    /// with its message.
    pub fn from_fn<I>(samples: impl Fn() -> I + Send + Sync + 'static) -> Calibration
    where
        I: Iterator<Item = Result<Vec<(String, Array)>, String>> + 'static,
    {
        let batch = |item: Result<Vec<(String, Array)>, String>| {
            Ok(Columns(
                item.map_err(anyhow::Error::msg)?
                    .into_iter()
                    .map(|(name, array)| (name, array.0.into()))
                    .collect(),
            ))
        };
        Calibration {
            name: "from the caller".into(),
            batches: Arc::new(move || Box::new(samples().map(batch))),
        }
    }

    pub(super) fn open(&self) -> (String, Batches<'static>) {
        (self.name.clone(), (self.batches)())
    }
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Calibration").field(&self.name).finish()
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

/// Is told how many calibration samples are done.
#[derive(Clone)]
pub struct Progress(pub(super) Arc<dyn Fn(usize, Option<usize>) + Send + Sync>);

impl Progress {
    /// `report` is called every few samples, with the number done and the number in all, if that is known. For a folder,
    /// or an iterator that knows its length, the total is an estimate from the part read so far.
    pub fn new(report: impl Fn(usize, Option<usize>) + Send + Sync + 'static) -> Progress {
        Progress(Arc::new(report))
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Progress")
    }
}
