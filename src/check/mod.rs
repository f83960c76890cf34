//! Compares and describes models. The types here are public, through `api`.

mod census;
mod html;
mod interface;
mod json;
mod layers;
mod matching;
mod memory_page;
mod metadata;
mod numeric;
mod options;
mod plot;
mod repeats;
mod structure;

pub use census::{OpCost, op_costs};
pub use json::{AgreementJson, finite_db};
pub use numeric::{Data, InputSizes, QUANTIZED_SNR_DB, Reference, compare_results};
pub use structure::changes;

use crate::diagnostic::Diagnostic;
use crate::error::printable;
use crate::eval::{Figure, Standard, ratio_text};
use crate::ir::{Graph, Op};
use serde::Serialize;

/// How two models differ, from [`diff`](crate::diff) or [`verify`](crate::verify).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// The two models' names.
    pub models: [String; 2],
    /// Their file sizes; `None` where the first is no `.tflite` file.
    pub bytes: Option<[u64; 2]>,
    /// What matters most comes first. Renaming or reordering what is inside a model is no change.
    pub changes: Vec<Change>,
    /// How well each output agrees, if the models were run.
    pub outputs: Vec<Agreement>,
    /// The second model's inner tensors that have a counterpart, in the order in which they are computed.
    pub layers: Vec<Agreement>,
    /// The first of `layers` that departs from its counterpart by more than rounding explains.
    pub first_divergence: Option<String>,
    /// The ratio that rounding alone stays above: lower where a model is quantized.
    pub expected_snr_db: f64,
    /// What the files hold that was not read as it is stored, and so is not compared; and what the data leaves out.
    pub warnings: Vec<Diagnostic>,
    /// A sentence for each gate that the comparison fails.
    pub failures: Vec<String>,
    pub(crate) has_four_bits: bool,
}

impl Comparison {
    /// Whether the models are the same, or within the gates of the [`CheckOptions`](crate::CheckOptions).
    pub fn passed(&self) -> bool {
        self.failures.is_empty()
    }

    /// Whether one of the `outputs` is as close as the models' types let it be. A quantized classifier is judged by its
    /// divergence, and any other output by [`expected_snr_db`](Self::expected_snr_db).
    pub fn agrees(&self, output: &Agreement) -> bool {
        if self.expected_snr_db > QUANTIZED_SNR_DB {
            return output.snr_db >= self.expected_snr_db;
        }
        output
            .figure
            .excess(Standard::usable(self.expected_snr_db, self.has_four_bits))
            <= 1.0
    }

    /// The gates decide for an output that any applies to, and [`agrees`](Self::agrees) for the others.
    pub fn accepts(&self, output: &Agreement) -> bool {
        output.passes_gates.unwrap_or_else(|| self.agrees(output))
    }

    /// The layers whose effect on the outputs is known, the most harmful first.
    pub fn layers_by_effect(&self) -> Vec<&Agreement> {
        let mut layers: Vec<_> = self
            .layers
            .iter()
            .filter(|layer| layer.effect_db.is_some())
            .collect();
        let effect = |layer: &Agreement| layer.effect_db.unwrap_or(f64::INFINITY);
        layers.sort_by(|a, b| effect(a).total_cmp(&effect(b)));
        layers
    }

    /// By how many percent the second file is larger than the first.
    pub fn growth(&self) -> Option<f64> {
        self.bytes
            .map(|[before, after]| 100.0 * (after as f64 / before as f64 - 1.0))
    }

    /// The lowest ratio of any output; infinite if there is none.
    pub fn worst_snr_db(&self) -> f64 {
        self.outputs
            .iter()
            .map(|output| output.snr_db)
            .fold(f64::INFINITY, f64::min)
    }
}

/// One difference between two models.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What sort of difference it is.
    pub kind: ChangeKind,
    /// The input, op or tensor that it concerns.
    pub subject: String,
    /// What happened to it, for people to read.
    pub detail: String,
}

impl Change {
    pub(crate) fn new(kind: ChangeKind, subject: &str, detail: impl AsRef<str>) -> Change {
        Change {
            kind,
            subject: printable(subject),
            detail: printable(detail.as_ref()),
        }
    }
}

/// The sorts of difference, from the most to the least likely to break an app.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Signatures, and the names, order, types, shapes and quantization of inputs and outputs.
    Interface,
    /// What the runtime must have: ops, their versions, and custom or Flex kernels.
    Runtime,
    /// An op is added, removed or connected differently.
    Ops,
    /// An op's options.
    Options,
    /// An inner tensor's type, shape or quantization.
    Tensors,
    /// A constant's values.
    Weights,
    /// Metadata, and the archive that follows a model.
    Metadata,
}

impl ChangeKind {
    /// Every kind, in order.
    pub const ALL: &[ChangeKind] = {
        use ChangeKind::*;
        &[Interface, Runtime, Ops, Options, Tensors, Weights, Metadata]
    };

    /// The word for it in JSON and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            ChangeKind::Interface => "interface",
            ChangeKind::Runtime => "runtime",
            ChangeKind::Ops => "ops",
            ChangeKind::Options => "options",
            ChangeKind::Tensors => "tensors",
            ChangeKind::Weights => "weights",
            ChangeKind::Metadata => "metadata",
        }
    }
}

/// How closely a tensor follows its reference, over all samples.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Agreement {
    /// The tensor's name.
    pub name: String,
    /// The signal-to-noise ratio in decibels: infinite for equal values, and minus infinity for different shapes or where
    /// no number was compared. For an output it is that of its worst part: its small columns, or its detections.
    pub snr_db: f64,
    /// The largest absolute difference.
    pub max_error: f64,
    /// For people: what the ratio is of, such as `column 4`, if not simply of all elements.
    pub detail: Option<String>,
    /// For an output that reads as classes: the share of its rows whose top class is the reference's.
    pub top1_agreement: Option<f64>,
    /// For the same: the mean Kullback-Leibler divergence of a row from the reference's, in nats.
    pub kl_divergence: Option<f64>,
    /// For the same, if the data has labels: the share of them that the reference gets right, and then the model.
    pub accuracy: Option<[f64; 2]>,
    /// For an output that reads as embeddings: the mean cosine between a row and the reference's.
    pub cosine: Option<f64>,
    /// For a layer, if a page was asked for: the ratio in decibels that the outputs would have with its own error alone.
    pub effect_db: Option<f64>,
    /// For an output that a gate applies to: whether it passes all such gates.
    pub passes_gates: Option<bool>,
    pub(crate) figure: Figure,
}

impl Agreement {
    pub(crate) fn new(name: &str, figure: impl Into<Figure>) -> Agreement {
        let mut figure: Figure = figure.into();
        figure.detail = figure.detail.as_deref().map(printable);
        Agreement {
            name: printable(name),
            snr_db: figure.snr_db,
            max_error: figure.max_error,
            detail: figure.detail.clone(),
            top1_agreement: figure.classes.map(|classes| classes.agreement),
            kl_divergence: figure.classes.map(|classes| classes.divergence),
            accuracy: figure.classes.and_then(|classes| classes.accuracy),
            cosine: figure.cosine,
            effect_db: None,
            passes_gates: None,
            figure,
        }
    }

    /// The ratio, its detail and the figures for the output's task, such as `3.0 dB (column 4)` or `31.0 dB, cosine 0.9996`.
    pub fn summary(&self) -> String {
        self.figure.summary()
    }

    /// The ratio for people to read, such as `41.2 dB` or `equal`.
    pub fn ratio(&self) -> String {
        ratio_text(self.snr_db)
    }
}

/// The file's name for an op's first result, or else the node that it came from.
fn label(graph: &Graph, op: &Op) -> String {
    const MOST_CHARS: usize = 80;
    let tensor_name = op
        .outputs
        .first()
        .and_then(|&output| graph.value_name(output));
    let names = tensor_name.map_or_else(|| op.origin.path(), Into::into);
    // The official converter joins the names of fused nodes with semicolons.
    let short: String = names
        .chars()
        .take_while(|&c| c != ';')
        .take(MOST_CHARS)
        .collect();
    if short.is_empty() {
        op.name()
    } else {
        format!("{} '{short}'", op.name())
    }
}
