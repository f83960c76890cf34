//! The description of a converted model.

use crate::check::{Agreement, Change, ChangeKind, Comparison, QUANTIZED_SNR_DB};
use crate::error::printable;
use crate::ir::{DETECTION, Graph, Module, Value};
use crate::metadata::StoredMetadata;
use crate::quantize::Measurement;
use crate::schema::Code;
use crate::target::Release;
use crate::tensor::DType;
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
    /// After calibration: the outputs and layers against the float model's, on the first few samples.
    pub accuracy: Option<Comparison>,
    /// How many samples were calibrated on.
    pub calibration_samples: usize,
    /// The ops that were kept in float to restore accuracy.
    pub kept_float: Vec<String>,
    /// How long each stage took, under names that may change. Storing the model is not among them.
    pub timings: Vec<(&'static str, std::time::Duration)>,
    /// What the user should know, although the model converted.
    pub warnings: Vec<String>,
}

/// One way to call a model.
#[derive(Clone, Debug)]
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
#[derive(Clone, Debug, PartialEq)]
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
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quantization {
    /// The real size of one step.
    pub scale: f32,
    /// The stored value that means zero.
    pub zero_point: i64,
}

/// A custom op in a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CustomOpUse {
    /// The name that its kernel is registered under.
    pub name: String,
    /// Where that kernel comes from.
    pub provider: Provider,
}

/// Where a custom op's kernel comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub(super) fn add_measurement(
        &mut self,
        Measurement {
            outputs,
            layers,
            kept_float,
            samples,
        }: Measurement,
    ) {
        self.calibration_samples = samples;
        let [outputs, layers] = [outputs, layers].map(|all| {
            all.iter()
                .map(|(name, noise)| Agreement::new(name, *noise))
                .collect()
        });
        let models = ["the float model", "the quantized model"].map(String::from);
        let changes = kept_float
            .iter()
            .map(|op| Change::new(ChangeKind::Ops, op, "stays in float"))
            .collect();
        self.accuracy = Some(Comparison {
            models,
            changes,
            outputs,
            layers,
            expected_snr_db: QUANTIZED_SNR_DB,
            ..Comparison::default()
        });
        self.kept_float = kept_float.iter().map(|op| printable(op)).collect();
    }

    pub(super) fn new(
        module: &Module,
        bytes: u64,
        mut warnings: Vec<String>,
    ) -> anyhow::Result<Report> {
        let metadata = StoredMetadata::read(module).unwrap_or_else(|damage| {
            warnings.push(format!("{damage:#}"));
            None
        });
        let signatures = module.entries.iter().map(|entry| {
            let graph = &module.graphs[entry.graph];
            let (inputs, outputs) = (
                describe(graph, &graph.inputs, &entry.inputs),
                describe(graph, graph.outputs(), &entry.outputs),
            );
            Signature {
                key: entry.key.clone(),
                inputs,
                outputs,
            }
        });
        let mut ops = BTreeMap::new();
        module
            .graphs
            .iter()
            .flat_map(Graph::ops)
            .for_each(|op| *ops.entry(op.name()).or_default() += 1);
        let custom_ops: BTreeSet<_> = module
            .graphs
            .iter()
            .flat_map(Graph::ops)
            .filter(|op| op.code == Code::Custom)
            .map(|op| op.name())
            .collect();
        let mut seen = rustc_hash::FxHashSet::default();
        Ok(Report {
            signatures: signatures.collect(),
            ops,
            custom_ops: custom_ops.into_iter().map(CustomOpUse::new).collect(),
            min_runtime: Release::oldest_for(module).map(Release::in_full),
            metadata,
            bytes,
            accuracy: None,
            calibration_samples: 0,
            timings: Vec::new(),
            kept_float: Vec::new(),
            warnings: warnings
                .iter()
                .filter(|warning| seen.insert(*warning))
                .map(|warning| printable(warning))
                .collect(),
        })
    }
}

fn describe(graph: &Graph, values: &[Value], names: &[String]) -> Vec<TensorInfo> {
    let info = |(&value, name): (&Value, &String)| TensorInfo {
        name: name.clone(),
        dtype: graph.dtype(value),
        shape: graph.ty(value).sizes(),
        role: role(graph, value),
        quantization: graph
            .quantization(value)
            .filter(|stored| stored.scales.len() == 1)
            .map(|stored| Quantization {
                scale: stored.scales[0],
                zero_point: stored.zero_points[0],
            }),
    };
    values.iter().zip(names).map(info).collect()
}

fn role(graph: &Graph, value: Value) -> Option<&'static str> {
    let op = Some(graph.op(graph.producer(value)?)).filter(|op| op.name() == DETECTION)?;
    let roles = [
        "detection boxes",
        "detection classes",
        "detection scores",
        "detection count",
    ];
    op.outputs
        .iter()
        .zip(roles)
        .find_map(|(&output, role)| (output == value).then_some(role))
}
