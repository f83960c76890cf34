//! `tf2lite convert`

use super::flags::ConversionFlags;
use super::terminal::{complain, is_standard_output, say, warn};
use super::{progress, summary};
use crate::{Error, Options, Outputs, Source, Stage, Written};
use clap::builder::{PossibleValue, PossibleValuesParser};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const STAGES: [(&str, Stage); 3] = [
    ("legalize", Stage::Legalize),
    ("optimize", Stage::Optimize),
    ("conform", Stage::Conform),
];
/// Warnings beyond these are counted, not listed.
const SHOWN_WARNINGS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// A SavedModel's folder, a Keras file, StableHLO, a frozen graph or a .tflite file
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
    /// Print how long each pass took
    #[arg(long)]
    timings: bool,
    /// Print the graph as text after a stage, or after a pass that --timings names
    #[arg(long, value_name = "STAGE", value_parser = stages_and_passes())]
    dump_after: Option<String>,
    /// Also write the model as C++ for a microcontroller, with its op resolver and arena size in a header beside it
    #[arg(long, value_name = "FILE.cc", help_heading = "Shipping")]
    c_array: Option<PathBuf>,
    /// Run the result against the unoptimized source, and write nothing if they differ
    #[arg(long)]
    verify: bool,
    /// Inputs, and perhaps expected outputs, for --verify [default: seeded inputs, and any calibration samples]
    #[arg(long, value_name = "FILE.npz", requires = "verify")]
    data: Option<PathBuf>,
    #[command(flatten)]
    conversion: ConversionFlags,
}

/// The help lists only the stages, since the passes may change.
fn stages_and_passes() -> PossibleValuesParser {
    let stages = STAGES.map(|(name, _)| PossibleValue::new(name));
    let passes = crate::pass_names()
        .into_iter()
        .map(|name| PossibleValue::new(name).hide(true));
    PossibleValuesParser::new(stages.into_iter().chain(passes))
}

pub fn run(arguments: &Arguments, threads: Option<usize>) -> Result<(), Error> {
    let start = Instant::now();
    let source = Source::open(&arguments.model)?;
    let options = arguments.conversion.options(threads);
    let out = match &arguments.out {
        Some(out) => out.clone(),
        None => source.default_output()?,
    };
    // Standard output that takes the model must get nothing else.
    let print: fn(&str) = if is_standard_output(&out) {
        |text| complain(text.trim_end())
    } else {
        say
    };
    if let Some(step) = &arguments.dump_after {
        print(&dump(&source, &options, step)?);
    }

    let outputs = arguments.outputs(&out);
    let written = if !arguments.quiet && std::io::stderr().is_terminal() {
        progress::shown(|progress| {
            source.convert_to(
                &Options {
                    progress: Some(progress),
                    ..options
                },
                &outputs,
            )
        })?
    } else {
        source.convert_to(&options, &outputs)?
    };

    if arguments.timings {
        print_timings(&written);
    }
    print_warnings(&written);
    if arguments.json {
        print(&as_json(&written, &out, start.elapsed()));
    } else if !arguments.quiet && arguments.dump_after.is_none() {
        print(&summary::of_written(&written, &out, start.elapsed()));
    }
    Ok(())
}

impl Arguments {
    fn outputs(&self, out: &Path) -> Outputs {
        Outputs {
            model: Some(out.into()),
            c_array: self.c_array.clone(),
            html: self.conversion.quantization.html.clone(),
            recipe: self.conversion.quantization.save_recipe.clone(),
            verify: self.verify,
            data: self.data.clone(),
        }
    }
}

fn dump(source: &Source, options: &Options, step: &str) -> Result<String, Error> {
    match STAGES.iter().find(|(name, _)| *name == step) {
        Some(&(_, stage)) => source.dump(options, stage),
        None => source.dump_pass(options, step),
    }
}

fn print_timings(written: &Written) {
    let writing = ("write", written.writing_time);
    for (pass, time) in written.model.report().timings.iter().chain([&writing]) {
        complain(&format!("{pass:10}{:9.1} ms", time.as_secs_f64() * 1e3));
    }
}

fn print_warnings(written: &Written) {
    written.warnings().take(SHOWN_WARNINGS).for_each(warn);
    let others = written.warnings().skip(SHOWN_WARNINGS).count();
    if others > 0 {
        complain(&format!("and {others} more warnings, which --json lists"));
    }
}

fn as_json(written: &Written, out: &Path, elapsed: Duration) -> String {
    let mut json: serde_json::Value = written.to_json().parse().expect("the library writes JSON");
    json["file"] = out.to_string_lossy().into();
    json["seconds"] = elapsed.as_secs_f64().into();
    format!("{json:#}\n")
}
