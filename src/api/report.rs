//! The description of a converted model.

use crate::error::printable;
use crate::ir::{Graph, Module, Value};
use crate::tensor::DType;
use crate::tflite;
use std::collections::BTreeMap;

/// What a converted model takes, gives and needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The model's entry points. An app that ignores signatures calls the first.
    pub signatures: Vec<Signature>,
    /// How often each op occurs, by its builtin or custom name.
    pub ops: BTreeMap<String, usize>,
    /// The oldest runtime that has all the builtins, such as `2.3.0`.
    pub min_runtime: Option<String>,
    /// The size of the file.
    pub bytes: u64,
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
}

impl Report {
    pub(super) fn new(module: &Module, bytes: u64, warnings: Vec<String>) -> anyhow::Result<Report> {
        let signatures = module.entries.iter().map(|entry| {
            let graph = &module.graphs[entry.graph];
            let (inputs, outputs) =
                (describe(graph, &graph.inputs, &entry.inputs), describe(graph, graph.outputs(), &entry.outputs));
            Signature { key: entry.key.clone(), inputs, outputs }
        });
        let mut ops = BTreeMap::new();
        module.graphs.iter().flat_map(Graph::ops).for_each(|op| *ops.entry(op.name()).or_default() += 1);
        let mut seen = rustc_hash::FxHashSet::default();
        Ok(Report {
            signatures: signatures.collect(),
            ops,
            min_runtime: tflite::min_runtime(&tflite::op_versions(module)?),
            bytes,
            warnings: warnings
                .iter()
                .filter(|warning| seen.insert(*warning))
                .map(|warning| printable(warning))
                .collect(),
        })
    }
}

fn describe(graph: &Graph, values: &[Value], names: &[String]) -> Vec<TensorInfo> {
    let info = |(&value, name): (&Value, &String)| {
        let shape =
            graph.ty(value).dims.as_ref().map(|dims| dims.iter().map(|dim| dim.value().unwrap_or(-1)).collect());
        TensorInfo { name: name.clone(), dtype: graph.dtype(value), shape }
    };
    values.iter().zip(names).map(info).collect()
}
