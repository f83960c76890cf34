//! `tf2lite convert`

use super::compare::snr_gate;
use super::conversion::ConversionFlags;
use super::{Failure, complain, destinations, say, summary, ticker};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tf2lite::{
    Agreement, CArray, CheckOptions, ErrorKind, Model, Options, Progress, Source, Stage,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, a frozen graph or a .tflite file
    model: PathBuf,
    /// The file to write [default: the model's name with .tflite, in the current folder]
    #[arg(short, long, alias = "output", value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    /// Print the summary, or the error, as JSON
    #[arg(long, conflicts_with_all = ["quiet", "dump_after"])]
    pub json: bool,
    /// Print how long each stage took
    #[arg(long)]
    timings: bool,
    /// Print the graph as text after a stage
    #[arg(long, value_name = "STAGE", value_parser = PossibleValuesParser::new(["legalize", "optimize", "conform"]).map(stage))]
    dump_after: Option<Stage>,
    #[command(flatten)]
    job: Job,
}

/// All that is done with a source, apart from printing.
#[derive(clap::Args)]
pub struct Job {
    /// Also write the model as C++ for a microcontroller, with its op resolver and arena size in a header beside it
    #[arg(long, value_name = "FILE.cc", help_heading = "Shipping")]
    c_array: Option<PathBuf>,
    /// Run the result against the unoptimized source, and write nothing if they differ
    #[arg(long)]
    verify: bool,
    /// Inputs, and perhaps expected outputs, for --verify [default: seeded inputs]
    #[arg(long, value_name = "FILE.npz", requires = "verify")]
    data: Option<PathBuf>,
    #[command(flatten)]
    pub conversion: ConversionFlags,
}

pub struct Done {
    pub model: Model,
    array: Option<CArray>,
    verified: Vec<Agreement>,
    saving: Duration,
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
    let (source, options) = (
        Source::open(&arguments.model)?,
        arguments.job.conversion.options(),
    );
    let out = match &arguments.out {
        Some(out) => out.clone(),
        None => default_output(&arguments.model)?,
    };
    if let Some(stage) = arguments.dump_after {
        say(&source.dump(&options, stage)?);
    }
    let done = arguments.job.run(
        &source,
        options,
        Some(&out),
        !arguments.quiet && std::io::stderr().is_terminal(),
    )?;
    let report = done.model.report();
    for (stage, time) in report
        .timings
        .iter()
        .chain(&[("write", done.saving)])
        .filter(|_| arguments.timings)
    {
        complain(&format!("{stage:10}{:9.1} ms", time.as_secs_f64() * 1e3));
    }

    warn(
        &[
            &report.warnings[..],
            done.array.as_ref().map_or(&[], |array| &array.warnings),
        ]
        .concat(),
    );
    let print = if out == Path::new("/dev/stdout") {
        |text: &str| complain(text.trim_end())
    } else {
        say
    };
    if arguments.json {
        let mut json = done.json();
        (json["format"], json["file"], json["seconds"]) = (
            1.into(),
            out.to_string_lossy().into(),
            start.elapsed().as_secs_f64().into(),
        );
        print(&format!("{json:#}\n"));
    } else if !arguments.quiet && arguments.dump_after.is_none() {
        done.verified
            .iter()
            .for_each(|output| print(&format!("  verified {}: {}\n", output.name, output.ratio())));
        print(&summary::text(report, &out, start.elapsed()));
        done.array
            .iter()
            .for_each(|array| print(&summary::c_array_text(array)));
    }
    Ok(())
}

impl Job {
    /// Writes nothing until all that can fail for another reason is done.
    pub fn run(
        &self,
        source: &Source,
        mut options: Options,
        out: Option<&Path>,
        shows_progress: bool,
    ) -> Result<Done, Failure> {
        self.check_destinations(source, out)?;
        let (count, step) = (Arc::new(ticker::Count::default()), |name| {
            shows_progress.then_some(name)
        });
        let counter = count.clone();
        options.progress = Some(Progress::new(move |done, total| counter.set(done, total)));
        let model = ticker::during(step("converting"), &count, || source.convert(&options))?;
        let array = self
            .c_array
            .as_ref()
            .map(|path| model.to_c_array(path))
            .transpose()?;
        if let Some(array) = &array {
            array.check_header_path()?;
        }
        if let Some(page) = &self.conversion.quantization.html {
            let unmeasured = || {
                Failure::usage(
                    "--html needs --calibration\n`tf2lite verify --html` measures the other modes"
                        .into(),
                )
            };
            // It tells why --verify fails, so it comes first.
            model
                .report()
                .accuracy
                .as_ref()
                .ok_or_else(unmeasured)?
                .save_html(page)?;
        }
        let verified = if self.verify {
            self.verify(source, &model, options)?
        } else {
            Vec::new()
        };
        let saving = Instant::now();
        ticker::during(step("writing"), &count, || {
            out.into_iter()
                .try_for_each(|out| model.save(out))
                .and_then(|()| array.iter().try_for_each(CArray::save))
        })?;
        Ok(Done {
            model,
            array,
            verified,
            saving: saving.elapsed(),
        })
    }

    fn check_destinations(&self, source: &Source, out: Option<&Path>) -> Result<(), Failure> {
        if out
            .and_then(Path::extension)
            .is_some_and(|extension| ["c", "cc", "cpp", "h"].iter().any(|own| extension == *own))
        {
            return Err(Failure::usage(
                "-o names the .tflite file\nfor C++ source, use --c-array FILE.cc".into(),
            ));
        }
        let (quantization, header) = (
            &self.conversion.quantization,
            self.c_array.as_ref().map(|path| path.with_extension("h")),
        );
        let read = [
            ("--calibration", quantization.calibration.as_deref()),
            ("--data", self.data.as_deref()),
            ("--match", self.conversion.interface.as_deref()),
            ("--metadata", self.conversion.metadata.metadata.as_deref()),
        ];
        let written = [
            ("-o", out),
            ("--html", quantization.html.as_deref()),
            ("--c-array", self.c_array.as_deref()),
            (
                "--c-array",
                header
                    .as_deref()
                    .filter(|&header| Some(header) != self.c_array.as_deref()),
            ),
        ];
        destinations::check(&[source], &read, &written)
    }

    fn verify(
        &self,
        source: &Source,
        model: &Model,
        options: Options,
    ) -> Result<Vec<Agreement>, Failure> {
        let mut check = CheckOptions::default();
        (check.source, check.data) = (options, self.data.clone());
        let comparison = tf2lite::verify(source, &Source::from_bytes(model.to_bytes())?, &check)?;
        let Some(failure) = snr_gate(&comparison, comparison.expected_snr_db, self.data.is_none())
        else {
            return Ok(comparison.outputs);
        };
        let place = comparison.first_divergence.map_or(String::new(), |layer| {
            format!("\nit parts from its source at {layer}")
        });
        Err(Failure {
            kind: ErrorKind::Unsupported,
            message: format!("the model fails --verify: {failure}{place}"),
        })
    }
}

impl Done {
    pub fn json(&self) -> serde_json::Value {
        let mut json = summary::json(self.model.report());
        summary::add_c_array(&mut json, self.array.as_ref());
        json
    }
}

fn warn(warnings: &[String]) {
    const SHOWN: usize = 10;
    warnings
        .iter()
        .take(SHOWN)
        .for_each(|warning| complain(&format!("warning: {warning}")));
    if warnings.len() > SHOWN {
        complain(&format!(
            "and {} more warnings, which --json lists",
            warnings.len() - SHOWN
        ));
    }
}

/// The user has not named this file, so it may replace only one that tf2lite wrote.
fn default_output(model: &Path) -> Result<PathBuf, Failure> {
    let model = model.canonicalize().unwrap_or_else(|_| model.into());
    let name = if model.is_dir() {
        model.file_name()
    } else {
        model.file_stem()
    };
    let name = name.map_or("model".into(), |name| name.to_string_lossy());
    let out = PathBuf::from(format!("{name}.tflite"));

    let is_own = || Source::open(&out).is_ok_and(|earlier| earlier.is_written_by_tf2lite());
    let is_source = out.canonicalize().is_ok_and(|out| out == model);
    if out.is_file() && !is_source && !is_own() {
        let out = out.display();
        return Err(Failure::usage(format!(
            "{out} exists, and tf2lite did not write it\nname another file with -o, or replace it with -o {out}"
        )));
    }
    Ok(out)
}
