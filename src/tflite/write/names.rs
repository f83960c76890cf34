//! Short, distinct tensor names. The runtime ignores them; people read them in viewers and profiles.

use crate::ir::{Entry, Graph, Op, Value};
use crate::ops::Roles;
use crate::schema::Code;
use rustc_hash::FxHashMap;

/// Every value that a graph's file form needs, with its name: the inputs first, then the others as they are used.
pub fn tensors(graph: &Graph, entry: Option<&Entry>) -> Vec<(Value, String)> {
    let mut namer = Namer {
        graph,
        is_listed: vec![false; graph.value_capacity()],
        tensors: Vec::new(),
        taken: FxHashMap::with_capacity_and_hasher(graph.op_capacity(), Default::default()),
    };
    if let Some(entry) = entry {
        let inputs = graph.inputs.iter().zip(&entry.inputs);
        let outputs = graph.outputs().iter().zip(&entry.outputs);
        for (&value, name) in inputs.chain(outputs) {
            namer.add_exactly(value, name);
        }
    }
    for (index, &input) in graph.inputs.iter().enumerate() {
        namer.add(input, || format!("arg{index}"));
    }
    for op in graph.ops() {
        let layer = layer_name(op);
        for (operand, &input) in op.inputs.iter().enumerate() {
            namer.add(input, || format!("{layer}/{}", role(op, operand)));
        }
        for &output in &op.outputs {
            namer.add(output, || layer.clone());
        }
    }
    for &output in graph.outputs() {
        namer.add(output, || "result".into());
    }
    namer.tensors
}

struct Namer<'a> {
    graph: &'a Graph,
    is_listed: Vec<bool>,
    tensors: Vec<(Value, String)>,
    /// How many tensors have asked for each name.
    taken: FxHashMap<String, usize>,
}

impl Namer<'_> {
    fn add_exactly(&mut self, value: Value, name: &str) {
        if !std::mem::replace(&mut self.is_listed[value.index()], true) {
            let name = self.graph.value_name(value).unwrap_or(name);
            *self.taken.entry(name.into()).or_default() += 1;
            self.tensors.push((value, name.into()));
        }
    }

    fn add(&mut self, value: Value, name: impl FnOnce() -> String) {
        if value != Value::ABSENT && !self.is_listed[value.index()] {
            let mut name = name();
            while let Some(count) = self.taken.get_mut(&name) {
                name = format!("{name}:{count}");
                *count += 1;
            }
            self.add_exactly(value, &name);
        }
    }
}

fn layer_name(op: &Op) -> String {
    // A conversion has the origin of the op that it serves, and must not take that op's name.
    let suffix = match op.code {
        Code::Quantize => "/quantize",
        Code::Dequantize => "/dequantize",
        _ => "",
    };
    short_path(op) + suffix
}

fn short_path(op: &Op) -> String {
    let path = op.origin.short_path();
    if path.is_empty() {
        return op.code.name().to_lowercase();
    }
    path
}

fn role(op: &Op, operand: usize) -> &'static str {
    match Roles::of(op).as_layer() {
        Some(layer) if operand == layer.weights => "weights",
        Some(layer) if operand == layer.bias => "bias",
        _ => "const",
    }
}
