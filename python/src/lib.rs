//! The native half of the Python package. Each function calls the library's, and returns its result as JSON.

mod job;
mod keywords;

use job::Job;
use keywords::Keywords;
use pyo3::exceptions::{PyException, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator};
use std::ffi::OsString;
use std::path::PathBuf;
use tf2lite::{Error, ErrorKind, Model, Source};

pyo3::create_exception!(
    tf2lite,
    ConverterError,
    PyException,
    "The model cannot be converted."
);

fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::InvalidOptions => PyValueError::new_err(message),
        _ => ConverterError::new_err(message),
    }
}

/// `model` is a path, or a model's bytes.
fn open(model: &Bound<PyAny>) -> PyResult<Source> {
    let source = match model.cast::<PyBytes>() {
        Ok(bytes) => Source::from_bytes(bytes.as_bytes().into()),
        Err(_) => Source::open(model.extract::<PathBuf>()?),
    };
    source.map_err(raise)
}

/// Returns the file's bytes unless it was written to `out`, and the report.
#[pyfunction]
fn convert<'py>(
    model: &Bound<'py, PyAny>,
    out: Option<PathBuf>,
    keywords: Bound<PyDict>,
    samples: Option<Bound<'py, PyIterator>>,
) -> PyResult<(Option<Bound<'py, PyBytes>>, String)> {
    let py = model.py();
    let source = open(model)?;
    let (mut options, outputs) = Keywords(keywords).for_convert(out)?;
    let job = Job::new(&mut options);
    if samples.is_some() {
        options.calibration = Some(job.calibration());
    }

    let written = job.run(py, samples, || source.convert_to(&options, &outputs))?;
    let content = match outputs.model {
        Some(_) => None,
        None => Some(bytes_of(py, &written.model)?),
    };
    Ok((content, written.to_json()))
}

/// Computes the file straight into Python's memory.
fn bytes_of<'py>(py: Python<'py>, model: &Model) -> PyResult<Bound<'py, PyBytes>> {
    let fill = |buffer: &mut [u8]| py.detach(|| model.write_to(buffer)).map_err(raise);
    PyBytes::new_with(py, model.report().bytes as usize, fill)
}

#[pyfunction]
fn diff(
    py: Python,
    first: &Bound<PyAny>,
    second: &Bound<PyAny>,
    keywords: Bound<PyDict>,
) -> PyResult<String> {
    let first = open(first)?;
    let second = open(second)?;
    let mut options = Keywords(keywords).for_diff()?;
    let job = Job::new(&mut options.source);
    let comparison = job.run(py, None, || tf2lite::diff(&first, &second, &options))?;
    Ok(comparison.to_json())
}

#[pyfunction]
fn verify(
    py: Python,
    source: &Bound<PyAny>,
    model: &Bound<PyAny>,
    keywords: Bound<PyDict>,
) -> PyResult<String> {
    let source = open(source)?;
    let model = open(model)?;
    let mut options = Keywords(keywords).for_verify()?;
    let job = Job::new(&mut options.source);
    let comparison = job.run(py, None, || tf2lite::verify(&source, &model, &options))?;
    Ok(comparison.to_json())
}

#[pyfunction]
fn inspect(py: Python, model: &Bound<PyAny>, keywords: Bound<PyDict>) -> PyResult<String> {
    let source = open(model)?;
    let (mut options, page) = Keywords(keywords).for_inspect()?;
    let job = Job::new(&mut options);
    let inspection = job.run(py, None, || {
        let inspection = source.inspect(&options)?;
        page.map_or(Ok(()), |page| source.save_memory_page(&inspection, &page))?;
        Ok(inspection)
    })?;
    Ok(inspection.to_json())
}

/// Runs the command, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tf2lite::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{ConverterError, convert, diff, inspect, main, verify};
}
