//! `tf2lite diff` and `tf2lite verify`

use super::source::SourceFlags;
use super::{Failure, complain, destinations, say};
use anstyle::{AnsiColor, Style};
use std::path::PathBuf;
use tf2lite::{ChangeKind, CheckOptions, Comparison, Source};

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
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    flags: DiffFlags,
}

#[derive(clap::Args)]
pub struct DiffFlags {
    /// Also run both models, and compare their outputs and layers
    #[arg(long)]
    numeric: bool,
    /// Fail only for changes of these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = ChangeKind::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>())]
    only: Vec<String>,
    /// Fail if the file grows by more than this
    #[arg(long, value_name = "PERCENT", allow_negative_numbers = true, value_parser = finite)]
    max_growth: Option<f64>,
    #[command(flatten)]
    common: CommonFlags,
}

#[derive(clap::Args)]
pub struct VerifyArguments {
    /// The SavedModel or frozen graph
    source: PathBuf,
    /// The .tflite file that was made from it
    model: PathBuf,
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    common: CommonFlags,
}

/// A gate at NaN would let everything pass.
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .ok_or("it must be a finite number")
}

/// A comparison, and the gates that it fails.
pub struct Verdict {
    comparison: Comparison,
    failures: Vec<String>,
}

impl CommonFlags {
    fn compare(
        &self,
        check: fn(&Source, &Source, &CheckOptions) -> Result<Comparison, tf2lite::Error>,
        [first, second]: [&Source; 2],
        numeric: bool,
    ) -> Result<Comparison, Failure> {
        destinations::check(
            &[first, second],
            &[("--data", self.data.as_deref())],
            &[("--html", self.html.as_deref())],
        )?;
        let mut options = CheckOptions::default();
        (options.numeric, options.data, options.source) =
            (numeric, self.data.clone(), self.source.options());
        let comparison = check(first, second, &options)?;
        self.html
            .iter()
            .try_for_each(|page| comparison.save_html(page))?;
        Ok(comparison)
    }

    pub fn verify(&self, models: [&Source; 2]) -> Result<Verdict, Failure> {
        let comparison = self.compare(tf2lite::verify, models, true)?;
        let failure = snr_gate(
            &comparison,
            self.min_snr.unwrap_or(comparison.expected_snr_db),
            self.data.is_none(),
        );
        Ok(Verdict {
            comparison,
            failures: failure.into_iter().collect(),
        })
    }
}

impl DiffFlags {
    pub fn diff(&self, models: [&Source; 2]) -> Result<Verdict, Failure> {
        let DiffFlags {
            numeric,
            only,
            max_growth,
            common,
        } = self;
        let comparison =
            common.compare(tf2lite::diff, models, *numeric || common.min_snr.is_some())?;
        let is_gated = !only.is_empty() || common.min_snr.is_some() || max_growth.is_some();
        let changes = comparison.changes.iter();
        let counted = changes
            .filter(|change| !is_gated || only.iter().any(|kind| kind == change.kind.name()))
            .count();
        let growth = comparison.growth().unwrap_or(0.0);
        let failures = [
            (counted > 0)
                .then(|| format!("{counted} change{}", if counted == 1 { "" } else { "s" })),
            common
                .min_snr
                .and_then(|least| snr_gate(&comparison, least, common.data.is_none())),
            max_growth
                .filter(|&most| growth > most)
                .map(|most| format!("the file grew by more than {most}%")),
        ];
        Ok(Verdict {
            comparison,
            failures: failures.into_iter().flatten().collect(),
        })
    }
}

impl Verdict {
    pub fn json(&self) -> serde_json::Value {
        let mut json: serde_json::Value = self
            .comparison
            .to_json()
            .parse()
            .expect("the library writes JSON");
        (json["passed"], json["failures"]) = (
            self.failures.is_empty().into(),
            self.failures.clone().into(),
        );
        json
    }

    /// Returns whether it passes.
    fn announce(&self, as_json: bool, success: &str) -> bool {
        self.comparison
            .warnings
            .iter()
            .for_each(|warning| complain(&format!("warning: {warning}")));
        let passes = self.failures.is_empty();
        if as_json {
            show!("{:#}", self.json());
        } else {
            print(&self.comparison);
            let (colour, verdict) = if passes {
                (AnsiColor::Green, success.into())
            } else {
                (AnsiColor::Red, self.failures.join("; "))
            };
            show!("{0}{verdict}{0:#}", colour.on_default().bold());
        }
        passes
    }
}

/// Says how the comparison fails the ratio, if it does.
pub fn snr_gate(comparison: &Comparison, least: f64, is_seeded: bool) -> Option<String> {
    let worst = comparison
        .outputs
        .iter()
        .find(|output| output.snr_db == comparison.worst_snr_db() && output.snr_db < least)?;
    let hint = if is_seeded && worst.snr_db.is_finite() {
        " on seeded inputs; --data gives real ones"
    } else {
        ""
    };
    Some(format!(
        "output {} is below {least} dB: {}{hint}",
        worst.name,
        worst.ratio()
    ))
}

pub fn diff(arguments: &DiffArguments) -> Result<bool, Failure> {
    let verdict = arguments.flags.diff([
        &Source::open(&arguments.first)?,
        &Source::open(&arguments.second)?,
    ])?;
    let is_same = verdict.comparison.changes.is_empty();
    Ok(verdict.announce(
        arguments.json,
        if is_same {
            "the models are the same"
        } else {
            "the changes are within the gates"
        },
    ))
}

pub fn verify(arguments: &VerifyArguments) -> Result<bool, Failure> {
    let verdict = arguments.common.verify([
        &Source::open(&arguments.source)?,
        &Source::open(&arguments.model)?,
    ])?;
    Ok(verdict.announce(arguments.json, "the model agrees with its source"))
}

fn print(comparison: &Comparison) {
    let (heading, subject) = (Style::new().bold(), AnsiColor::Yellow.on_default());
    for changes in comparison.changes.chunk_by(|a, b| a.kind == b.kind) {
        show!("{heading}{}{heading:#}", changes[0].kind.name());
        changes.iter().take(SHOWN_PER_KIND).for_each(|change| {
            show!(
                "  {subject}{}{subject:#}: {}",
                change.subject,
                change.detail
            )
        });
        if changes.len() > SHOWN_PER_KIND {
            show!(
                "  and {} more, which --json lists",
                changes.len() - SHOWN_PER_KIND
            );
        }
    }
    if let Some(([before, after], growth)) = comparison
        .bytes
        .filter(|bytes| bytes[0] != bytes[1])
        .zip(comparison.growth())
    {
        show!("{heading}size{heading:#}\n  {before} -> {after} bytes ({growth:+.1}%)");
    }
    if !comparison.outputs.is_empty() {
        show!("{heading}results{heading:#}");
    }
    for output in &comparison.outputs {
        let verdict = if output.snr_db >= comparison.expected_snr_db {
            "agrees"
        } else {
            "differs"
        };
        show!(
            "  {subject}{}{subject:#}: {verdict}, {}, largest error {:.2e}",
            output.name,
            output.ratio(),
            output.max_error
        );
    }
    let event = if comparison.worst_snr_db() < comparison.expected_snr_db {
        "the models part"
    } else {
        "rounding first shows"
    };
    comparison
        .first_divergence
        .iter()
        .for_each(|layer| show!("  {event} at {layer}"));
}
