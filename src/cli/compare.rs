//! `tf2lite diff` and `tf2lite verify`

use super::flags::SourceFlags;
use super::flags::values::{parse_normalization, parse_percent, parse_share};
use super::terminal::{say, warn};
use crate::{Change, ChangeKind, CheckOptions, Comparison, Error, Normalization, Options, Source};
use anstyle::{AnsiColor, Style};
use std::path::PathBuf;

/// Changes of one kind beyond these are counted, not listed.
const SHOWN_PER_KIND: usize = 20;
const SHOWN_EFFECTS: usize = 3;
const HEADING: Style = Style::new().bold();
const SUBJECT: Style = AnsiColor::Yellow.on_default();

/// Prints a line, in colour on a terminal.
macro_rules! show {
    ($($text:tt)*) => { say(&(format!($($text)*) + "\n")) };
}

#[derive(clap::Args)]
struct CommonFlags {
    /// Inputs to run on: an .npz or .npy file, or a folder of them or of JPEG, PNG or WAV files [default: seeded inputs]
    #[arg(long, value_name = "FILE.npz")]
    data: Option<PathBuf>,
    /// For image and sound files: the model gets (value - MEAN) / STD. Either may be a list, with a number per channel
    #[arg(long, value_name = "MEAN/STD", value_parser = parse_normalization, allow_hyphen_values = true)]
    normalize: Option<Normalization>,
    /// Fail if an output's signal-to-noise ratio is below this
    #[arg(long, value_name = "DB", allow_negative_numbers = true)]
    min_snr: Option<f64>,
    /// Fail if fewer top classes agree, or embeddings have a lower cosine: 0.99 or 99%
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    min_agreement: Option<f64>,
    /// Fail if a classifier's KL divergence is above this
    #[arg(long, value_name = "NATS")]
    max_divergence: Option<f64>,
    /// Fail if the second model is this many percentage points less accurate on the labels in --data
    #[arg(long, value_name = "POINTS", value_parser = parse_percent, allow_negative_numbers = true)]
    max_accuracy_drop: Option<f64>,
    /// Also write the result as a page, which ranks the layers by their effect on the outputs
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
}

#[derive(clap::Args)]
pub struct DiffArguments {
    /// The earlier model
    first: PathBuf,
    /// The later model
    second: PathBuf,
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    /// Also run both models, and compare their outputs and layers
    #[arg(long)]
    numeric: bool,
    /// Fail only for changes of these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = kind_names())]
    only: Vec<String>,
    /// Fail if the file grows by more than this
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, allow_negative_numbers = true)]
    max_growth: Option<f64>,
    #[command(flatten)]
    common: CommonFlags,
}

#[derive(clap::Args)]
pub struct VerifyArguments {
    /// The model that was converted
    source: PathBuf,
    /// The .tflite file that was made from it
    model: PathBuf,
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    common: CommonFlags,
}

fn kind_names() -> Vec<&'static str> {
    ChangeKind::ALL.iter().map(|kind| kind.name()).collect()
}

impl CommonFlags {
    fn options(&self, threads: Option<usize>) -> CheckOptions {
        CheckOptions {
            data: self.data.clone(),
            source: Options {
                normalization: self.normalize.clone(),
                ..self.source.options(threads)
            },
            min_agreement: self.min_agreement,
            max_divergence: self.max_divergence,
            max_accuracy_drop: self.max_accuracy_drop,
            min_snr_db: self.min_snr,
            html: self.html.clone(),
            ..CheckOptions::default()
        }
    }
}

/// Returns whether the comparison passes.
pub fn diff(arguments: &DiffArguments, threads: Option<usize>) -> Result<bool, Error> {
    let is_named = |kind: &ChangeKind| arguments.only.iter().any(|name| name == kind.name());
    let options = CheckOptions {
        numeric: arguments.numeric,
        only: ChangeKind::ALL.iter().copied().filter(is_named).collect(),
        max_growth: arguments.max_growth,
        ..arguments.common.options(threads)
    };
    let first = Source::open(&arguments.first)?;
    let second = Source::open(&arguments.second)?;
    let comparison = crate::diff(&first, &second, &options)?;

    let success = if comparison.changes.is_empty() {
        "the models are the same"
    } else {
        "the changes are within the gates"
    };
    announce(&comparison, arguments.json, success);
    Ok(comparison.passed())
}

/// Returns whether the comparison passes.
pub fn verify(arguments: &VerifyArguments, threads: Option<usize>) -> Result<bool, Error> {
    let source = Source::open(&arguments.source)?;
    let model = Source::open(&arguments.model)?;
    let comparison = crate::verify(&source, &model, &arguments.common.options(threads))?;
    let success = match arguments.common.data {
        Some(_) => "the model agrees with its source",
        None => "the model agrees with its source on seeded inputs",
    };
    announce(&comparison, arguments.json, success);
    Ok(comparison.passed())
}

fn announce(comparison: &Comparison, as_json: bool, success: &str) {
    comparison.warnings.iter().for_each(warn);
    if as_json {
        return show!("{}", comparison.to_json());
    }
    let (colour, verdict) = if comparison.passed() {
        (AnsiColor::Green, success.into())
    } else {
        (AnsiColor::Red, comparison.failures.join("; "))
    };
    let style = colour.on_default().bold();
    show!("{style}{verdict}{style:#}");

    print_results(comparison);
    print_size(comparison);
    let changes = comparison.summed_changes();
    changes
        .chunk_by(|a, b| a.kind == b.kind)
        .for_each(print_changes);
}

/// The changes are of one kind.
fn print_changes(changes: &[Change]) {
    show!("{HEADING}{}{HEADING:#}", changes[0].kind.name());
    for change in changes.iter().take(SHOWN_PER_KIND) {
        show!(
            "  {SUBJECT}{}{SUBJECT:#}: {}",
            change.subject,
            change.detail
        );
    }
    if changes.len() > SHOWN_PER_KIND {
        show!(
            "  and {} more, which --json lists",
            changes.len() - SHOWN_PER_KIND
        );
    }
}

fn print_size(comparison: &Comparison) {
    if let Some([before, after]) = comparison.bytes
        && let Some(growth) = comparison.growth()
        && before != after
    {
        show!("{HEADING}size{HEADING:#}\n  {before} -> {after} bytes ({growth:+.1}%)");
    }
}

fn print_results(comparison: &Comparison) {
    if !comparison.outputs.is_empty() {
        show!("{HEADING}results{HEADING:#}");
    }
    for output in &comparison.outputs {
        let name = &output.name;
        let verdict = if comparison.accepts(output) {
            "agrees"
        } else {
            "differs"
        };
        show!(
            "  {SUBJECT}{name}{SUBJECT:#}: {verdict}, {}, largest error {:.2e}",
            output.summary(),
            output.max_error
        );
    }
    if let Some(layer) = &comparison.first_divergence {
        let differs = comparison
            .outputs
            .iter()
            .any(|output| !comparison.accepts(output));
        let event = if differs {
            "the models part"
        } else {
            "rounding first shows"
        };
        show!("  {event} at {layer}");
    }
    for layer in comparison
        .layers_by_effect()
        .into_iter()
        .take(SHOWN_EFFECTS)
    {
        if let Some(effect_db) = layer.effect_db.filter(|effect| effect.is_finite()) {
            show!("  {} alone leaves {effect_db:.1} dB", layer.name);
        }
    }
}
