//! The tensors whose accuracy counts, and a module that gives them as results.

use crate::eval::{OutputKind, output_kinds};
use crate::ir::{Entry, Graph, Module, Value};
use crate::quantize::apply::Quantized;
use crate::quantize::sites::label;
use crate::schema::Code;
use crate::tensor::Tensor;
use rustc_hash::FxHashSet;

pub struct Probe {
    pub name: String,
    pub kind: OutputKind,
    place: ProbePlace,
}

#[derive(Clone, Copy)]
enum ProbePlace {
    Output(usize),
    Inner(Value),
}

/// What one run gives for each probe of its entry, if it computes it.
pub type Readings = Vec<Option<Tensor>>;

/// A module whose entries give their inner probes too, behind their own results.
pub struct Probed {
    pub module: Module,
    /// By entry and probe: its position among the results.
    positions: Vec<Vec<Option<usize>>>,
}

impl Probed {
    pub fn of_float(float: &Module) -> Probed {
        Probed::new(float.clone(), float, |_, value| Some(value))
    }

    /// `float` is the module that `quantized` was made from.
    pub fn of_quantized(quantized: &Quantized, float: &Module) -> Probed {
        let stand_in = |index: usize, value: Value| {
            let mut sources = quantized.sources[index].iter();
            Some(*sources.find(|(_, source)| **source == value)?.0)
        };
        Probed::new(quantized.module.clone(), float, stand_in)
    }

    /// `stand_in` gives the value of `module` for one of the graph of `float` with that index.
    fn new(
        mut module: Module,
        float: &Module,
        stand_in: impl Fn(usize, Value) -> Option<Value>,
    ) -> Probed {
        let mut positions = Vec::new();
        for entry in &float.entries {
            let graph = &mut module.graphs[entry.graph];
            let mut results = graph.outputs().to_vec();
            let position = |probe: Probe| match probe.place {
                // An output counts as the app gets it, after any conversion.
                ProbePlace::Output(position) => Some(position),
                ProbePlace::Inner(value) => {
                    results.push(stand_in(entry.graph, value)?);
                    Some(results.len() - 1)
                }
            };
            positions.push(probes(float, entry).into_iter().map(position).collect());
            graph.set_outputs(&results);
        }
        Probed { module, positions }
    }

    pub fn readings(&self, entry: usize, results: &[Tensor]) -> Readings {
        let reading = |position: &Option<usize>| Some(results[(*position)?].clone());
        self.positions[entry].iter().map(reading).collect()
    }
}

/// An entry's real outputs and its detections. A class index flips on the smallest error, so the real numbers that decide
/// it stand in for it.
pub fn probes(module: &Module, entry: &Entry) -> Vec<Probe> {
    let graph = &module.graphs[entry.graph];
    let scope = match &entry.key {
        Some(key) if module.entries.len() > 1 => format!("{key}: "),
        _ => String::new(),
    };

    let mut probes = Vec::new();
    let mut seen = FxHashSet::default();
    let kinds = output_kinds(module, entry.graph);
    for (position, (&output, kind)) in graph.outputs().iter().zip(kinds).enumerate() {
        if kind == OutputKind::Detections || is_real(graph, output) {
            seen.insert(output);
            probes.push(Probe {
                name: format!("{scope}{}", entry.outputs[position]),
                kind,
                place: ProbePlace::Output(position),
            });
        }
    }

    let mut pending = graph.outputs().to_vec();
    while let Some(value) = pending.pop() {
        let Some(id) = graph.producer(value).filter(|_| seen.insert(value)) else {
            continue;
        };
        let op = graph.op(id);
        if is_real(graph, value) {
            probes.push(Probe {
                name: format!("{scope}{}", label(op)),
                kind: OutputKind::of_real(graph, value),
                place: ProbePlace::Inner(value),
            });
        } else if !matches!(op.code, Code::Shape | Code::Rank) {
            pending.extend(&op.inputs);
        }
    }
    probes
}

/// A custom op's floats may be indices and counts.
fn is_real(graph: &Graph, value: Value) -> bool {
    graph.dtype(value).is_float()
        && graph
            .producer(value)
            .is_none_or(|id| graph.op(id).code != Code::Custom)
}
