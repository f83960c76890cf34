//! The native half of the Python package. Options arrive as command-line flags, so that they are defined only once.

#[path = "../../src/cli/mod.rs"]
mod cli;

use cli::Failure;
use cli::compare::{CommonFlags, DiffFlags};
use cli::convert::Job;
use cli::source::SourceFlags;
use pyo3::exceptions::{PyException, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use tf2lite::{Array, Calibration, DType, ErrorKind, Source};

pyo3::create_exception!(
    tf2lite,
    ConverterError,
    PyException,
    "The model cannot be converted."
);

fn raise(failure: impl Into<Failure>) -> PyErr {
    let Failure { kind, message } = failure.into();
    match kind {
        ErrorKind::Io => PyOSError::new_err(message),
        ErrorKind::InvalidOptions => PyValueError::new_err(message),
        _ => ConverterError::new_err(message),
    }
}

fn parse<T: clap::Args>(flags: Vec<OsString>) -> PyResult<T> {
    let command = T::augment_args(
        clap::Command::new("tf2lite")
            .no_binary_name(true)
            .disable_help_flag(true),
    );
    command
        .try_get_matches_from(flags)
        .and_then(|matches| T::from_arg_matches(&matches))
        .map_err(|error| {
            let text = error.to_string();
            PyValueError::new_err(
                text.split("Usage:")
                    .next()
                    .unwrap_or("")
                    .trim_start_matches("error: ")
                    .trim()
                    .to_string(),
            )
        })
}

/// A path, or a model's bytes.
fn open(model: &Bound<PyAny>) -> PyResult<Source> {
    match model.cast::<PyBytes>() {
        Ok(bytes) => Source::from_bytes(bytes.as_bytes().into()),
        Err(_) => Source::open(model.extract::<PathBuf>()?),
    }
    .map_err(raise)
}

/// An input's name, and its array's dtype, shape and bytes.
type Input<'py> = (String, String, Vec<usize>, Bound<'py, PyBytes>);

fn sample(item: Bound<PyAny>) -> PyResult<Vec<(String, Array)>> {
    let array = |(name, dtype, shape, bytes): Input| {
        let dtype = DType::from_name(&dtype)
            .ok_or_else(|| PyValueError::new_err(format!("input '{name}' cannot be {dtype}")))?;
        Ok((
            name,
            Array::new(dtype, &shape, bytes.as_bytes().into()).map_err(raise)?,
        ))
    };
    item.extract::<Vec<Input>>()?
        .into_iter()
        .map(array)
        .collect()
}

/// Pulls one sample at a time, holding the GIL only for that. An exception is kept in `failure`, to be raised as it is.
fn calibration(samples: Py<PyIterator>, failure: Arc<OnceLock<PyErr>>) -> Calibration {
    let samples = Arc::new(samples);
    Calibration::from_fn(move || {
        let (samples, failure) = (samples.clone(), failure.clone());
        std::iter::from_fn(move || {
            let next = Python::attach(|py| {
                samples
                    .bind(py)
                    .clone()
                    .next()
                    .map(|item| item.and_then(sample))
            })?;
            Some(next.map_err(|error| failure.get_or_init(|| error).to_string()))
        })
    })
}

/// Returns the file's bytes unless it was written to `out`, and the report as JSON.
#[pyfunction]
fn convert<'py>(
    model: &Bound<'py, PyAny>,
    out: Option<PathBuf>,
    flags: Vec<OsString>,
    samples: Option<Py<PyIterator>>,
) -> PyResult<(Option<Bound<'py, PyBytes>>, String)> {
    let (py, source, job, failure) = (
        model.py(),
        open(model)?,
        parse::<Job>(flags)?,
        Arc::default(),
    );
    let mut options = job.conversion.options();
    options.calibration = samples
        .map(|samples| calibration(samples, Arc::clone(&failure)))
        .or(options.calibration);
    let done = py.detach(|| job.run(&source, options, out.as_deref(), false));
    let done = done.map_err(|error| {
        failure
            .get()
            .map_or_else(|| raise(error), |cause| cause.clone_ref(py))
    })?;
    let fill = |buffer: &mut [u8]| py.detach(|| done.model.write_to(buffer)).map_err(raise);
    let bytes = out
        .is_none()
        .then(|| PyBytes::new_with(py, done.model.report().bytes as usize, fill));
    Ok((bytes.transpose()?, done.json().to_string()))
}

#[pyfunction]
fn diff(first: &Bound<PyAny>, second: &Bound<PyAny>, flags: Vec<OsString>) -> PyResult<String> {
    let (py, first, second, flags) = (
        first.py(),
        open(first)?,
        open(second)?,
        parse::<DiffFlags>(flags)?,
    );
    py.detach(|| {
        flags
            .diff([&first, &second])
            .map(|verdict| verdict.json().to_string())
    })
    .map_err(raise)
}

#[pyfunction]
fn verify(source: &Bound<PyAny>, model: &Bound<PyAny>, flags: Vec<OsString>) -> PyResult<String> {
    let (py, source, model, flags) = (
        source.py(),
        open(source)?,
        open(model)?,
        parse::<CommonFlags>(flags)?,
    );
    py.detach(|| {
        flags
            .verify([&source, &model])
            .map(|verdict| verdict.json().to_string())
    })
    .map_err(raise)
}

#[pyfunction]
fn inspect(model: &Bound<PyAny>, flags: Vec<OsString>) -> PyResult<String> {
    let (source, options) = (open(model)?, parse::<SourceFlags>(flags)?.options());
    model
        .py()
        .detach(|| {
            source
                .inspect(&options)
                .map(|inspection| cli::inspect::as_json(&inspection).to_string())
        })
        .map_err(raise)
}

/// Runs the command, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{ConverterError, convert, diff, inspect, main, verify};
}
