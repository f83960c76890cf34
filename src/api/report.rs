//! The description of a converted model.

use crate::check::{Agreement, Change, ChangeKind, Comparison, QUANTIZED_SNR_DB};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::printable;
use crate::eval::Figure;
use crate::ir::{DETECTION, Entry, Graph, Module, Value};
use crate::kernels::Release;
use crate::metadata::StoredMetadata;
use crate::quantize::{Accuracy, Layer};
use crate::schema::Code;
use crate::tensor::DType;
use rustc_hash::FxHashSet;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// What a converted model takes, gives and needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The model's entry points. An app that ignores signatures calls the first.
    pub signatures: Vec<Signature>,
    /// How often each op occurs, by its builtin or custom name.
    pub ops: BTreeMap<String, usize>,
    /// The ops that are not builtins, by name.
    pub custom_ops: Vec<CustomOpUse>,
    /// The oldest runtime whose builtins are known to run the model, such as `2.3.0`.
    pub min_runtime: Option<String>,
    /// What the file tells MediaPipe Tasks about the model.
    pub metadata: Option<StoredMetadata>,
    /// The size of the file.
    pub bytes: u64,
    /// After calibration: the outputs and layers against the float model's.
    pub accuracy: Option<Comparison>,
    /// How many samples were calibrated on.
    pub calibration_samples: usize,
    /// How many of them the outputs' accuracy is measured on: all up to a budget, and beyond it an even spread.
    pub measured_samples: usize,
    /// The ops that were kept in float to restore accuracy.
    pub kept_float: Vec<String>,
    /// How long each pass took, under names that may change. Storing the model is not among them.
    pub timings: Vec<(&'static str, std::time::Duration)>,
    /// What the user should know, although the model converted.
    ///
    /// ```
    /// use tf2lite::{DiagnosticCode, Options, Source, Target};
    ///
    /// let mut options = Options::default();
    /// options.target = Some(Target::Micro);
    /// let model = Source::open("models/digits")?.convert(&options)?;
    ///
    /// for warning in &model.report().warnings {
    ///     eprintln!("warning: {warning}");
    /// }
    /// let first = &model.report().warnings[0];
    /// assert_eq!(first.code, DiagnosticCode::SizesChanged);
    /// assert_eq!(first.subject.as_deref(), Some("image"));
    /// # Ok::<(), tf2lite::Error>(())
    /// ```
    pub warnings: Vec<Diagnostic>,
}

/// One way to call a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Signature {
    /// `None` for a frozen graph, which has no signatures.
    pub key: Option<String>,
    /// In the file's order.
    pub inputs: Vec<TensorInfo>,
    /// In the file's order.
    pub outputs: Vec<TensorInfo>,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in the signature, or as the options gave it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// -1 for an open size; `None` if even the rank is open.
    pub shape: Option<Vec<i64>>,
    /// For people: what an output holds, where a well-known op gives it, such as `detection boxes`.
    pub role: Option<&'static str>,
    /// How a quantized tensor stores real numbers.
    pub quantization: Option<Quantization>,
}

/// A real value is `scale * (stored - zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Quantization {
    /// The real size of one step.
    pub scale: f32,
    /// The stored value that means zero.
    pub zero_point: i64,
}

/// A custom op in a model.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CustomOpUse {
    /// The name that its kernel is registered under.
    pub name: String,
    /// Where that kernel comes from.
    pub provider: Provider,
}

/// Where a custom op's kernel comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Provider {
    /// The stock runtime has it.
    Runtime,
    /// The Flex delegate has it, which the standard runtime packages lack.
    FlexDelegate,
    /// The app must register it.
    App,
}

impl CustomOpUse {
    fn new(name: String) -> CustomOpUse {
        let provider = match name.as_str() {
            DETECTION | "AudioSpectrogram" | "Mfcc" | "NumericVerify" => Provider::Runtime,
            name if name.starts_with("Flex") => Provider::FlexDelegate,
            _ => Provider::App,
        };
        CustomOpUse { name, provider }
    }
}

impl Report {
    /// [`Report::add_file`] completes it.
    pub(super) fn new(module: &Module, mut warnings: Vec<Diagnostic>) -> Report {
        let metadata = StoredMetadata::read(module).unwrap_or_else(|damage| {
            warnings.push(diagnostic!(DamagedMetadata, "{damage:#}"));
            None
        });
        let mut seen = FxHashSet::default();
        let warnings = warnings
            .iter()
            .filter(|warning| seen.insert(*warning))
            .map(Diagnostic::printable)
            .collect();

        let mut ops = BTreeMap::new();
        let mut custom_names = BTreeSet::new();
        for op in module.graphs.iter().flat_map(Graph::ops) {
            *ops.entry(op.name()).or_default() += 1;
            if op.code == Code::Custom {
                custom_names.insert(op.name());
            }
        }

        Report {
            signatures: module
                .entries
                .iter()
                .map(|entry| Signature::of(module, entry))
                .collect(),
            ops,
            custom_ops: custom_names.into_iter().map(CustomOpUse::new).collect(),
            min_runtime: None,
            metadata,
            bytes: 0,
            accuracy: None,
            calibration_samples: 0,
            measured_samples: 0,
            kept_float: Vec::new(),
            timings: Vec::new(),
            warnings,
        }
    }

    pub(super) fn add_file(&mut self, bytes: u64, min_runtime: Option<Release>) {
        self.bytes = bytes;
        self.min_runtime = min_runtime.map(Release::in_full);
    }

    pub(super) fn add_accuracy(&mut self, accuracy: Accuracy) {
        let output = |(name, figure): &(String, Figure)| Agreement::new(name, figure.clone());
        let layer = |layer: &Layer| Agreement {
            effect_db: layer.effect_db,
            ..Agreement::new(&layer.name, layer.noise)
        };
        let change = |(op, precision): &(String, &str)| match *precision {
            "float" => Change::new(ChangeKind::Ops, op, "stays in float"),
            precision => Change::new(ChangeKind::Ops, op, format!("is {precision}")),
        };
        self.accuracy = Some(Comparison {
            models: ["the float model".into(), "the quantized model".into()],
            changes: accuracy.raised.iter().map(change).collect(),
            outputs: accuracy.outputs.iter().map(output).collect(),
            layers: accuracy.layers.iter().map(layer).collect(),
            expected_snr_db: QUANTIZED_SNR_DB,
            ..Comparison::default()
        });
        self.calibration_samples = accuracy.samples;
        self.measured_samples = accuracy.measured_samples;
        let kept_float = accuracy
            .raised
            .iter()
            .filter(|(_, precision)| *precision == "float");
        self.kept_float = kept_float.map(|(op, _)| printable(op)).collect();
    }
}

impl Signature {
    fn of(module: &Module, entry: &Entry) -> Signature {
        let graph = &module.graphs[entry.graph];
        let describe = |(name, &value): (&String, &Value)| TensorInfo::of(graph, value, name);
        Signature {
            key: entry.key.clone(),
            inputs: entry
                .inputs
                .iter()
                .zip(&graph.inputs)
                .map(describe)
                .collect(),
            outputs: entry
                .outputs
                .iter()
                .zip(graph.outputs())
                .map(describe)
                .collect(),
        }
    }
}

impl TensorInfo {
    fn of(graph: &Graph, value: Value, name: &str) -> TensorInfo {
        let one_scale = graph
            .quantization(value)
            .filter(|stored| stored.scales.len() == 1);
        TensorInfo {
            name: name.into(),
            dtype: graph.dtype(value),
            shape: graph.ty(value).sizes(),
            role: role(graph, value),
            quantization: one_scale.map(|stored| Quantization {
                scale: stored.scales[0],
                zero_point: stored.zero_points[0],
            }),
        }
    }
}

fn role(graph: &Graph, value: Value) -> Option<&'static str> {
    const DETECTION_ROLES: [&str; 4] = [
        "detection boxes",
        "detection classes",
        "detection scores",
        "detection count",
    ];
    let op = graph.op(graph.producer(value)?);
    if op.name() != DETECTION {
        return None;
    }
    let position = op.outputs.iter().position(|&output| output == value)?;
    DETECTION_ROLES.get(position).copied()
}
