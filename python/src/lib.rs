//! The native half of the Python package. Options arrive as command-line flags, so that they are defined only once.

#[path = "../../src/cli/mod.rs"]
mod cli;

use pyo3::exceptions::{PyException, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use tf2lite::{Array, Calibration, CheckOptions, DType, ErrorKind, Options, Source};

pyo3::create_exception!(tf2lite, ConverterError, PyException, "The model cannot be converted.");

fn raise(error: tf2lite::Error) -> PyErr {
    match error.kind() {
        ErrorKind::Io => PyOSError::new_err(error.to_string()),
        ErrorKind::InvalidOptions => PyValueError::new_err(error.to_string()),
        _ => ConverterError::new_err(error.to_string()),
    }
}

#[derive(clap::Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    conversion: cli::conversion::ConversionFlags,
}

fn options(flags: Vec<String>) -> PyResult<Options> {
    let first_line =
        |error: clap::Error| error.to_string().lines().next().unwrap_or("").trim_start_matches("error: ").to_string();
    let flags =
        <Flags as clap::Parser>::try_parse_from(flags).map_err(|error| PyValueError::new_err(first_line(error)))?;
    Ok(flags.conversion.options())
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
        Ok((name, Array::new(dtype, &shape, bytes.as_bytes().into()).map_err(raise)?))
    };
    item.extract::<Vec<Input>>()?.into_iter().map(array).collect()
}

/// Pulls one sample at a time, holding the GIL only for that. An exception is kept in `failure`, to be raised as it is.
fn calibration(samples: Py<PyIterator>, failure: Arc<OnceLock<PyErr>>) -> Calibration {
    let samples = Arc::new(samples);
    Calibration::from_fn(move || {
        let (samples, failure) = (samples.clone(), failure.clone());
        std::iter::from_fn(move || {
            let next = Python::attach(|py| samples.bind(py).clone().next().map(|item| item.and_then(sample)))?;
            Some(next.map_err(|error| failure.get_or_init(|| error).to_string()))
        })
    })
}

/// Returns the file's bytes unless it was written to `out`, and the report as JSON.
#[pyfunction]
fn convert<'py>(
    model: &Bound<'py, PyAny>,
    out: Option<PathBuf>,
    c_array: Option<PathBuf>,
    flags: Vec<String>,
    samples: Option<Py<PyIterator>>,
) -> PyResult<(Option<Bound<'py, PyBytes>>, String)> {
    let (py, source, mut options, failure) = (model.py(), open(model)?, options(flags)?, Arc::default());
    let header = c_array.as_ref().map(|path| path.with_extension("h"));
    if let Some(path) = [&out, &c_array, &header].into_iter().flatten().find(|path| source.owns(path)) {
        return Err(PyValueError::new_err(format!("{} is part of the model being converted", path.display())));
    }
    if out.is_some() && [&c_array, &header].contains(&&out) {
        return Err(PyValueError::new_err("out and c_array name the same file"));
    }
    options.calibration = samples.map(|samples| calibration(samples, Arc::clone(&failure))).or(options.calibration);
    let converted = py.detach(|| source.convert(&options));
    let converted =
        converted.map_err(|error| failure.get().map_or_else(|| raise(error), |cause| cause.clone_ref(py)))?;
    let saved = |path| converted.to_c_array(path).and_then(|array| array.save().map(|()| array));
    let array = py.detach(|| c_array.map(saved).transpose()).map_err(raise)?;
    let bytes = match out {
        Some(out) => py.detach(|| converted.save(out)).map(|()| None).map_err(raise)?,
        None => Some(PyBytes::new_with(py, converted.report().bytes as usize, |buffer| {
            py.detach(|| converted.write_to(buffer)).map_err(raise)
        })?),
    };
    let mut report = cli::summary::json(converted.report());
    cli::summary::add_c_array(&mut report, array.as_ref());
    Ok((bytes, report.to_string()))
}

/// `diff`, or with `verifies` set, `verify`, as JSON.
#[pyfunction]
fn compare(
    models: [Bound<PyAny>; 2],
    verifies: bool,
    numeric: bool,
    data: Option<PathBuf>,
    flags: Vec<String>,
) -> PyResult<String> {
    let (first, second, mut check) = (open(&models[0])?, open(&models[1])?, CheckOptions::default());
    (check.numeric, check.data, check.source) = (numeric, data, options(flags)?);
    let run = if verifies { tf2lite::verify } else { tf2lite::diff };
    models[0].py().detach(|| run(&first, &second, &check).map(|comparison| comparison.to_json())).map_err(raise)
}

#[pyfunction]
fn inspect(model: &Bound<PyAny>, flags: Vec<String>) -> PyResult<String> {
    let (source, options) = (open(model)?, options(flags)?);
    model
        .py()
        .detach(|| source.inspect(&options).map(|inspection| cli::inspect::as_json(&inspection).to_string()))
        .map_err(raise)
}

/// Runs the command, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{ConverterError, compare, convert, inspect, main};
}
