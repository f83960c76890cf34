//! `tf2lite diff` and `tf2lite verify`

use super::source::SourceFlags;
use super::{Failure, complain, say, store};
use anstyle::{AnsiColor, Style};
use std::path::{Path, PathBuf};
use tf2lite::{CheckOptions, Comparison, Source};

/// Changes of one kind beyond these are counted, not listed.
const SHOWN_PER_KIND: usize = 20;

/// Prints a line, in colour on a terminal.
macro_rules! show {
    ($($text:tt)*) => { say(&(format!($($text)*) + "\n")) };
}

#[derive(clap::Args)]
pub struct CommonFlags {
    /// Inputs to run on: an .npz or .npy file, or a folder of them [default: seeded inputs]
    #[arg(long, value_name = "FILE.npz")]
    data: Option<PathBuf>,
    /// Fail if an output's signal-to-noise ratio is below this
    #[arg(long, value_name = "DB", allow_negative_numbers = true, value_parser = finite)]
    min_snr: Option<f64>,
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    /// Also write the result as a page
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
    /// Also run both models, and compare their outputs and layers
    #[arg(long)]
    numeric: bool,
    /// Fail only for changes of these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = ["interface", "runtime", "ops", "options", "tensors", "weights", "metadata"])]
    only: Vec<String>,
    /// Fail if the file grows by more than this
    #[arg(long, value_name = "PERCENT", allow_negative_numbers = true, value_parser = finite)]
    max_growth: Option<f64>,
    #[command(flatten)]
    pub common: CommonFlags,
}

#[derive(clap::Args)]
pub struct VerifyArguments {
    /// The SavedModel or frozen graph
    source: PathBuf,
    /// The .tflite file that was made from it
    model: PathBuf,
    #[command(flatten)]
    pub common: CommonFlags,
}

/// A gate at NaN would let everything pass.
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("it must be a finite number")
}

impl CommonFlags {
    fn options(&self, numeric: bool) -> CheckOptions {
        let mut options = CheckOptions::default();
        (options.numeric, options.data, options.source) =
            (numeric || self.min_snr.is_some(), self.data.clone(), self.source.options());
        options
    }

    /// Prints the comparison and the gates that it fails, and returns whether it passes.
    fn conclude(
        &self,
        comparison: &Comparison,
        sources: [&Source; 2],
        failed_gates: &[String],
        success: &str,
    ) -> Result<bool, Failure> {
        if let Some(page) = &self.html {
            store(page, comparison, &sources)?;
        }
        comparison.warnings.iter().for_each(|warning| complain(&format!("warning: {warning}")));
        if self.json {
            say(&(comparison.to_json() + "\n"));
        } else {
            print(comparison);
            let (colour, verdict) = if failed_gates.is_empty() {
                (AnsiColor::Green, success.into())
            } else {
                (AnsiColor::Red, failed_gates.join("; "))
            };
            show!("{0}{verdict}{0:#}", colour.on_default().bold());
        }
        Ok(failed_gates.is_empty())
    }
}

fn open_both(first: &Path, second: &Path) -> Result<[Source; 2], Failure> {
    Ok([Source::open(first)?, Source::open(second)?])
}

/// Says how the comparison fails the ratio, if it does.
pub fn snr_gate(comparison: &Comparison, least: f64) -> Option<String> {
    let worst =
        comparison.outputs.iter().find(|output| output.snr_db == comparison.worst_snr_db() && output.snr_db < least)?;
    Some(format!("output {} is below {least} dB: {}", worst.name, worst.ratio()))
}

pub fn diff(arguments: &DiffArguments) -> Result<bool, Failure> {
    let ([first, second], common) = (open_both(&arguments.first, &arguments.second)?, &arguments.common);
    let comparison = tf2lite::diff(&first, &second, &common.options(arguments.numeric))?;
    let is_gated = !arguments.only.is_empty() || common.min_snr.is_some() || arguments.max_growth.is_some();
    let counted = comparison
        .changes
        .iter()
        .filter(|change| !is_gated || arguments.only.iter().any(|kind| kind == change.kind.name()))
        .count();
    let growth = comparison.growth().unwrap_or(0.0);
    let failed = [
        (counted > 0).then(|| format!("{counted} change{}", if counted == 1 { "" } else { "s" })),
        common.min_snr.and_then(|least| snr_gate(&comparison, least)),
        arguments.max_growth.filter(|&most| growth > most).map(|most| format!("the file grew by more than {most}%")),
    ];
    let success =
        if comparison.changes.is_empty() { "the models are the same" } else { "the changes are within the gates" };
    common.conclude(&comparison, [&first, &second], &failed.into_iter().flatten().collect::<Vec<_>>(), success)
}

pub fn verify(arguments: &VerifyArguments) -> Result<bool, Failure> {
    let ([source, model], common) = (open_both(&arguments.source, &arguments.model)?, &arguments.common);
    let comparison = tf2lite::verify(&source, &model, &common.options(true))?;
    let failed = snr_gate(&comparison, common.min_snr.unwrap_or(comparison.expected_snr_db));
    common.conclude(&comparison, [&source, &model], failed.as_slice(), "the model agrees with its source")
}

fn print(comparison: &Comparison) {
    let (heading, subject) = (Style::new().bold(), AnsiColor::Yellow.on_default());
    for changes in comparison.changes.chunk_by(|a, b| a.kind == b.kind) {
        show!("{heading}{}{heading:#}", changes[0].kind.name());
        changes
            .iter()
            .take(SHOWN_PER_KIND)
            .for_each(|change| show!("  {subject}{}{subject:#}: {}", change.subject, change.detail));
        if changes.len() > SHOWN_PER_KIND {
            show!("  and {} more, which --json lists", changes.len() - SHOWN_PER_KIND);
        }
    }
    if let Some(([before, after], growth)) =
        comparison.bytes.filter(|bytes| bytes[0] != bytes[1]).zip(comparison.growth())
    {
        show!("{heading}size{heading:#}\n  {before} -> {after} bytes ({growth:+.1}%)");
    }
    if !comparison.outputs.is_empty() {
        show!("{heading}results{heading:#}");
    }
    for output in &comparison.outputs {
        let verdict = if output.snr_db >= comparison.expected_snr_db { "agrees" } else { "differs" };
        show!(
            "  {subject}{}{subject:#}: {verdict}, {}, largest error {:.2e}",
            output.name,
            output.ratio(),
            output.max_error
        );
    }
    comparison.first_divergence.iter().for_each(|layer| show!("  the models part at {layer}"));
}
