//! The differences between two models' graphs and weights.
//!
//! Graphs pair by their signatures, and then by the ops that call them. Within a pair, [`Matching`] pairs the ops, and each
//! pair of ops is compared in its options, its operands and its results.

use super::interface::{entry_pairs, interface_changes, port_pairs, runtime_changes, type_change};
use super::matching::Matching;
use super::metadata::metadata_changes;
use super::options::option_changes;
use super::{Change, ChangeKind, label};
use crate::eval::Noise;
use crate::ir::{Entry, Graph, Module, Op, Value};
use crate::ops::Roles;
use crate::tensor::Tensor;
use rustc_hash::FxHashSet;

pub fn changes(first: &Module, second: &Module) -> Vec<Change> {
    let mut changes = interface_changes(first, second);
    changes.extend(runtime_changes(first, second));
    changes.extend(metadata_changes(first, second));

    let entries = entry_pairs(first, second).into_iter().rev();
    let mut pending: Vec<_> = entries
        .map(|(own, other)| GraphPair {
            first: own.graph,
            second: other.graph,
            entries: Some((own, other)),
        })
        .collect();
    let mut seen = FxHashSet::default();
    while let Some(pair) = pending.pop() {
        if seen.insert((pair.first, pair.second)) {
            pending.extend(compare_graphs(
                &first.graphs[pair.first],
                &second.graphs[pair.second],
                pair.entries,
                &mut changes,
            ));
        }
    }
    changes.sort_by_key(|change| change.kind);
    changes
}

/// A graph of each model, by index.
struct GraphPair<'a> {
    first: usize,
    second: usize,
    /// `None` for graphs that ops call.
    entries: Option<(&'a Entry, &'a Entry)>,
}

/// The inputs and outputs of `entries` pair by name, and others by position. Returns the graphs that paired ops call.
fn compare_graphs(
    first: &Graph,
    second: &Graph,
    entries: Option<(&Entry, &Entry)>,
    changes: &mut Vec<Change>,
) -> Vec<GraphPair<'static>> {
    let (input_positions, output_positions) = match entries {
        Some((own, other)) => (
            port_pairs(&own.inputs, &other.inputs),
            port_pairs(&own.outputs, &other.outputs),
        ),
        None => (
            in_order(&first.inputs, &second.inputs),
            in_order(first.outputs(), second.outputs()),
        ),
    };
    let inputs: Vec<_> = input_positions
        .iter()
        .map(|&(own, other)| (first.inputs[own], second.inputs[other]))
        .collect();
    let outputs: Vec<_> = output_positions
        .iter()
        .map(|&(own, other)| (first.outputs()[own], second.outputs()[other]))
        .collect();
    let matching = Matching::new(first, second, &inputs);

    let mut diff = GraphDiff {
        first,
        second,
        matching: &matching,
        compared: FxHashSet::default(),
        added_values: matching
            .added
            .iter()
            .flat_map(|&id| second.op(id).outputs.clone())
            .collect(),
        changes,
    };
    if entries.is_some() {
        diff.compared.extend(
            outputs
                .iter()
                .filter(|&&(own, _)| first.as_constant(own).is_none()),
        );
    }
    diff.note_unpaired_ops();

    let mut callees = Vec::new();
    for &(own, other) in &matching.pairs {
        diff.compare_ops(first.op(own), second.op(other));
        let called = first.op(own).callees().zip(second.op(other).callees());
        callees.extend(called.map(|((_, first), (_, second))| GraphPair {
            first,
            second,
            entries: None,
        }));
    }
    let subject = format!("graph '{}'", second.name);
    for (&(position, _), &(own, other)) in output_positions.iter().zip(&outputs) {
        diff.compare_operands(&subject, &format!("result {position}"), own, other);
    }
    callees
}

fn in_order(first: &[Value], second: &[Value]) -> Vec<(usize, usize)> {
    (0..first.len()).zip(0..second.len()).collect()
}

struct GraphDiff<'a> {
    first: &'a Graph,
    second: &'a Graph,
    matching: &'a Matching,
    /// Tensors that were compared already, or whose changes belong to the interface.
    compared: FxHashSet<(Value, Value)>,
    added_values: FxHashSet<Value>,
    changes: &'a mut Vec<Change>,
}

impl GraphDiff<'_> {
    fn note(&mut self, kind: ChangeKind, subject: &str, detail: impl AsRef<str>) {
        self.changes.push(Change::new(kind, subject, detail));
    }

    fn note_unpaired_ops(&mut self) {
        for &id in &self.matching.removed {
            self.note(
                ChangeKind::Ops,
                &label(self.first, self.first.op(id)),
                "removed",
            );
        }
        for &id in &self.matching.added {
            self.note(
                ChangeKind::Ops,
                &label(self.second, self.second.op(id)),
                "added",
            );
        }
    }

    fn compare_ops(&mut self, before: &Op, after: &Op) {
        let subject = label(self.second, after);
        for detail in option_changes(before, after) {
            self.note(ChangeKind::Options, &subject, detail);
        }
        for index in 0..before.inputs.len().max(after.inputs.len()) {
            let operand = |op: &Op| op.inputs.get(index).copied().unwrap_or(Value::ABSENT);
            self.compare_operands(
                &subject,
                &operand_name(after, index),
                operand(before),
                operand(after),
            );
        }
        for (&own, &other) in before.outputs.iter().zip(&after.outputs) {
            if self.compared.insert((own, other))
                && let Some(detail) = type_change(self.first.ty(own), self.second.ty(other))
            {
                self.note(ChangeKind::Tensors, &subject, detail);
            }
        }
    }

    fn compare_operands(&mut self, subject: &str, place: &str, own: Value, other: Value) {
        let before = operand_kind(self.first, own);
        let after = operand_kind(self.second, other);
        if before != after {
            return self.note(
                ChangeKind::Ops,
                subject,
                format!("{place}: {before} -> {after}"),
            );
        }
        if own == Value::ABSENT {
            return;
        }
        if self.first.as_constant(own).is_some() {
            return self.compare_constants(subject, place, own, other);
        }
        // Reading an added op, or no longer a removed one, follows from a change that is reported already.
        if self.matching.corresponds(own, other) == Some(false)
            && !self.added_values.contains(&other)
        {
            let source = self.second.value_name(other).unwrap_or("");
            self.note(
                ChangeKind::Ops,
                subject,
                format!("{place} now comes from '{source}'"),
            );
        }
    }

    fn compare_constants(&mut self, subject: &str, place: &str, own: Value, other: Value) {
        if !self.compared.insert((own, other)) {
            return;
        }
        if let Some(detail) = type_change(self.first.ty(own), self.second.ty(other)) {
            self.note(ChangeKind::Tensors, subject, format!("{place}: {detail}"));
        }
        if let Some(detail) = self.weight_change(own, other) {
            self.note(ChangeKind::Weights, subject, format!("{place}: {detail}"));
        }
        let constants = [self.first.as_constant(own), self.second.as_constant(other)];
        constants.into_iter().flatten().for_each(Tensor::release);
    }

    fn weight_change(&self, own: Value, other: Value) -> Option<String> {
        let before = self.first.as_constant(own)?;
        let after = self.second.as_constant(other)?;
        if before == after || before.shape() != after.shape() {
            return None;
        }
        let noise = Noise::between(
            &real_values(self.first, own, before),
            &real_values(self.second, other, after),
        );
        // The same numbers in another form are a change of the tensor's type.
        let has_other_form = before.dtype() != after.dtype() || self.first.ty(own).is_quantized();
        if noise.max_error == 0.0 && has_other_form {
            return None;
        }
        let differing = differing_elements(before, after);
        Some(format!(
            "{differing} of {} values differ, by up to {:.3e} ({:.1} dB)",
            before.len(),
            noise.max_error,
            noise.snr_db()
        ))
    }
}

/// Its role, where the op's row knows one.
fn operand_name(op: &Op, position: usize) -> String {
    let roles = Roles::of(op);
    let numbered = |role: &str, positions: &std::ops::Range<usize>| match positions.len() {
        1 => role.into(),
        _ => format!("{role} {}", position - positions.start),
    };
    match position {
        _ if roles.input == Some(position) => "input".into(),
        _ if roles.indices == Some(position) => "indices".into(),
        _ if roles.weights.contains(&position) && roles.indices.is_some() => "table".into(),
        _ if roles.weights.contains(&position) => numbered("weights", &roles.weights),
        _ if roles.biases.contains(&position) => numbered("bias", &roles.biases),
        _ if roles.states.contains(&position) => numbered("state", &roles.states),
        _ => format!("operand {position}"),
    }
}

fn operand_kind(graph: &Graph, value: Value) -> &'static str {
    if value == Value::ABSENT {
        "absent"
    } else if graph.as_constant(value).is_some() {
        "constant"
    } else {
        "computed"
    }
}

fn real_values(graph: &Graph, value: Value, stored: &Tensor) -> Tensor {
    match graph.quantization(value) {
        Some(quantization) => stored.dequantized(quantization),
        None => stored.clone(),
    }
}

fn differing_elements(before: &Tensor, after: &Tensor) -> usize {
    if before.dtype() != after.dtype() {
        return before.len();
    }
    match before.dtype().size() {
        0 => before
            .strings()
            .iter()
            .zip(after.strings())
            .filter(|(a, b)| a != b)
            .count(),
        size => before
            .bytes()
            .chunks(size)
            .zip(after.bytes().chunks(size))
            .filter(|(a, b)| a != b)
            .count(),
    }
}
