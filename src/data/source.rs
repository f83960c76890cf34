//! Samples that can be read more than once.
//!
//! Files are simply opened again. What an iterator or a pipe gives is copied to a temporary file as it is first read.

use super::{Batch, Batches, Columns};
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub type Opener = Arc<dyn Fn() -> Batches<'static> + Send + Sync>;

pub struct SampleSource {
    name: String,
    open: Opener,
    /// Whether opening it again gives the same samples.
    can_reopen: bool,
    spool: OnceLock<Arc<Mutex<Spool>>>,
}

impl SampleSource {
    pub fn new(name: String, open: Opener, can_reopen: bool) -> SampleSource {
        SampleSource {
            name,
            open,
            can_reopen,
            spool: OnceLock::new(),
        }
    }

    /// For messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// For a reader that no other follows.
    pub fn read_once(&self) -> Batches<'static> {
        match self.spool.get() {
            Some(spool) => replay(spool.clone()),
            None => (self.open)(),
        }
    }

    /// A later reader gets the batches that this one has taken.
    pub fn read(&self) -> Batches<'static> {
        if self.can_reopen || self.spool.get().is_some() {
            return self.read_once();
        }
        let spool = self.spool.get_or_init(Default::default).clone();
        Box::new((self.open)().map(move |columns| {
            let batch = columns?.into_batch()?;
            locked(&spool)
                .add(&batch)
                .context("cannot keep the samples in a temporary file")?;
            Ok(batch.into())
        }))
    }
}

fn replay(spool: Arc<Mutex<Spool>>) -> Batches<'static> {
    let count = locked(&spool).batches.len();
    Box::new((0..count).map(move |index| locked(&spool).batch(index).map(Columns::from)))
}

fn locked(spool: &Mutex<Spool>) -> MutexGuard<'_, Spool> {
    spool.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Spool {
    file: Option<File>,
    batches: Vec<Vec<(String, SpooledArray)>>,
}

#[derive(Clone)]
enum SpooledArray {
    InFile {
        dtype: DType,
        shape: Vec<usize>,
        offset: u64,
    },
    /// Strings have no fixed size, and are short.
    Held(Tensor),
}

impl Spool {
    fn file(&mut self) -> Result<&mut File> {
        if self.file.is_none() {
            self.file = Some(tempfile::tempfile()?);
        }
        self.file.as_mut().context("there is no temporary file")
    }

    fn add(&mut self, batch: &Batch) -> Result<()> {
        let mut arrays = Vec::new();
        for (name, tensor) in &batch.0 {
            arrays.push((name.clone(), self.write(tensor)?));
        }
        self.batches.push(arrays);
        Ok(())
    }

    fn write(&mut self, tensor: &Tensor) -> Result<SpooledArray> {
        if tensor.dtype().size() == 0 {
            return Ok(SpooledArray::Held(tensor.clone()));
        }
        let file = self.file()?;
        let offset = file.seek(SeekFrom::End(0))?;
        file.write_all(&tensor.bytes())?;
        Ok(SpooledArray::InFile {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            offset,
        })
    }

    fn batch(&mut self, index: usize) -> Result<Batch> {
        let mut arrays = Vec::new();
        for (name, array) in self.batches[index].clone() {
            arrays.push((name, self.read(array)?));
        }
        Ok(Batch(arrays))
    }

    fn read(&mut self, array: SpooledArray) -> Result<Tensor> {
        match array {
            SpooledArray::Held(tensor) => Ok(tensor),
            SpooledArray::InFile {
                dtype,
                shape,
                offset,
            } => {
                let mut bytes = vec![0; dtype.size() * shape.iter().product::<usize>()];
                let file = self.file()?;
                file.seek(SeekFrom::Start(offset))?;
                file.read_exact(&mut bytes)?;
                Tensor::from_bytes(dtype, &shape, bytes.into())
            }
        }
    }
}
