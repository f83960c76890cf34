//! `tf2lite convert`

use super::compare::snr_gate;
use super::conversion::ConversionFlags;
use super::{Failure, complain, say, store, summary, ticker};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use tf2lite::{Agreement, CArray, CheckOptions, ErrorKind, Model, Options, Progress, Source, Stage};

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, a frozen graph or a .tflite file
    model: PathBuf,
    /// The file to write [default: the model's name with .tflite, in the current folder]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Also write the model as C++ for a microcontroller, with its op resolver and arena size in a header beside it
    #[arg(long, value_name = "FILE.cc", help_heading = "Shipping")]
    c_array: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    /// Print the summary, or the error, as JSON
    #[arg(long, conflicts_with_all = ["quiet", "dump_after"])]
    pub json: bool,
    /// Run the result against the unoptimized source, and write nothing if they differ
    #[arg(long)]
    verify: bool,
    /// Inputs, and perhaps expected outputs, for --verify [default: seeded inputs]
    #[arg(long, value_name = "FILE.npz", requires = "verify")]
    data: Option<PathBuf>,
    /// Print how long each stage took
    #[arg(long)]
    timings: bool,
    /// Print the graph as text after a stage
    #[arg(long, value_name = "STAGE", value_parser = PossibleValuesParser::new(["legalize", "optimize", "conform"]).map(stage))]
    dump_after: Option<Stage>,
    #[command(flatten)]
    conversion: ConversionFlags,
}

fn stage(name: String) -> Stage {
    match name.as_str() {
        "legalize" => Stage::Legalize,
        "optimize" => Stage::Optimize,
        _ => Stage::Conform,
    }
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let start = Instant::now();
    let (source, mut options) = (Source::open(&arguments.model)?, arguments.conversion.options());
    let out = arguments.out.clone().unwrap_or_else(|| default_output(&arguments.model));
    check_destinations(&source, &out, arguments.c_array.as_deref())?;
    if let Some(stage) = arguments.dump_after {
        say(&source.dump(&options, stage)?);
    }
    let (samples, shows_progress) =
        (Arc::new(AtomicUsize::new(0)), !arguments.quiet && std::io::stderr().is_terminal());
    let counter = samples.clone();
    options.progress = Some(Progress::new(move |count| counter.store(count, Ordering::Relaxed)));
    let model = ticker::during(shows_progress.then_some("converting"), &samples, || source.convert(&options))?;
    let array = arguments.c_array.as_ref().map(|path| model.to_c_array(path)).transpose()?;
    if let (Some(page), Some(accuracy)) = (&arguments.conversion.quantization.html, &model.report().accuracy) {
        store(page, accuracy, &[&source])?;
    }
    let verified = arguments.verify.then(|| verify(&source, &model, arguments, options)).transpose()?;
    let saving = Instant::now();
    ticker::during(shows_progress.then_some("writing"), &samples, || {
        array.iter().try_for_each(CArray::save).and_then(|()| model.save(&out))
    })?;
    for (stage, time) in
        model.report().timings.iter().chain(&[("write", saving.elapsed())]).filter(|_| arguments.timings)
    {
        complain(&format!("{stage:10}{:9.1} ms", time.as_secs_f64() * 1e3));
    }

    warn(&[&model.report().warnings[..], array.as_ref().map_or(&[], |array| &array.warnings)].concat());
    if arguments.json {
        let mut json = summary::json(model.report());
        summary::add_c_array(&mut json, array.as_ref());
        (json["format"], json["file"], json["seconds"]) =
            (1.into(), out.to_string_lossy().into(), start.elapsed().as_secs_f64().into());
        say(&format!("{json:#}\n"));
    } else if !arguments.quiet && arguments.dump_after.is_none() {
        verified.iter().flatten().for_each(|output| say(&format!("  verified {}: {}\n", output.name, output.ratio())));
        say(&summary::text(model.report(), &out, start.elapsed()));
        array.iter().for_each(|array| say(&summary::c_array_text(array)));
    }
    Ok(())
}

/// No file may replace a part of the source, or another that is written.
fn check_destinations(source: &Source, out: &Path, c_array: Option<&Path>) -> Result<(), Failure> {
    let refuse = |path: &Path, reason: &str, flag: &str| {
        Err(Failure::usage(format!("{} is {reason}\ngive {flag} another file", path.display())))
    };
    if source.owns(out) {
        return refuse(out, "part of the model being converted", "-o");
    }
    let resolved = |path: &Path| {
        let in_folder = || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.into())
    };
    for path in c_array.into_iter().flat_map(|path| [path.into(), path.with_extension("h")]) {
        if source.owns(&path) {
            return refuse(&path, "part of the model being converted", "--c-array");
        }
        if resolved(&path) == resolved(out) {
            return refuse(&path, "also where the .tflite file goes", "-o or --c-array");
        }
    }
    Ok(())
}

fn warn(warnings: &[String]) {
    const SHOWN: usize = 10;
    warnings.iter().take(SHOWN).for_each(|warning| complain(&format!("warning: {warning}")));
    if warnings.len() > SHOWN {
        complain(&format!("and {} more warnings, which --json lists", warnings.len() - SHOWN));
    }
}

fn verify(source: &Source, model: &Model, arguments: &Arguments, options: Options) -> Result<Vec<Agreement>, Failure> {
    let mut check = CheckOptions::default();
    (check.source, check.data) = (options, arguments.data.clone());
    let comparison = tf2lite::verify(source, &Source::from_bytes(model.to_bytes())?, &check)?;
    let Some(failure) = snr_gate(&comparison, comparison.expected_snr_db) else { return Ok(comparison.outputs) };
    let place =
        comparison.first_divergence.map_or(String::new(), |layer| format!("\nit parts from its source at {layer}"));
    Err(Failure { kind: ErrorKind::Unsupported, message: format!("the model fails --verify: {failure}{place}") })
}

fn default_output(model: &Path) -> PathBuf {
    let model = model.canonicalize().unwrap_or_else(|_| model.into());
    let name = if model.is_dir() { model.file_name() } else { model.file_stem() };
    format!("{}.tflite", name.map_or("model".into(), |name| name.to_string_lossy())).into()
}
