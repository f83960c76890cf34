//! The differences between two models' graphs and weights.

use super::interface::{
    entry_pairs, interface_changes, port_pairs, runtime_changes, tensor_changes,
};
use super::matching::{Matching, own_options};
use super::metadata::metadata_changes;
use super::{Change, ChangeKind, label};
use crate::eval::Noise;
use crate::flexbuffer::Flex;
use crate::ir::{Attr, CUSTOM_OPTIONS, Graph, Module, Op, Value};
use crate::text::option_value;
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::collections::{BTreeMap, BTreeSet};

pub fn changes(first: &Module, second: &Module) -> Result<Vec<Change>> {
    let mut changes = [
        interface_changes(first, second),
        runtime_changes(first, second)?,
        metadata_changes(first, second),
    ]
    .concat();
    let entry = |(own, other): (&crate::ir::Entry, &crate::ir::Entry)| {
        (
            [own.graph, other.graph],
            Some([
                port_pairs(&own.inputs, &other.inputs),
                port_pairs(&own.outputs, &other.outputs),
            ]),
        )
    };
    let (mut pending, mut seen): (Vec<_>, _) = (
        entry_pairs(first, second)
            .into_iter()
            .map(entry)
            .rev()
            .collect(),
        FxHashSet::default(),
    );
    while let Some((indices, ports)) = pending.pop() {
        if seen.insert(indices) {
            let graphs = [&first.graphs[indices[0]], &second.graphs[indices[1]]];
            let callees = GraphDiff::run(graphs, ports, &mut changes);
            pending.extend(callees.into_iter().map(|indices| (indices, None)));
        }
    }
    changes.sort_by_key(|change| change.kind);
    Ok(changes)
}

struct GraphDiff<'a> {
    graphs: [&'a Graph; 2],
    matching: Matching,
    /// Tensors that were compared already, or whose changes belong to the interface.
    compared: FxHashSet<[Value; 2]>,
    added_values: FxHashSet<Value>,
    changes: &'a mut Vec<Change>,
}

impl<'a> GraphDiff<'a> {
    /// `ports` pairs an entry's inputs and its outputs; other graphs pair by position. Returns the pairs of graphs that
    /// matching ops run.
    fn run(
        graphs: [&'a Graph; 2],
        ports: Option<[Vec<(usize, usize)>; 2]>,
        changes: &'a mut Vec<Change>,
    ) -> Vec<[usize; 2]> {
        let [first, second] = graphs;
        let in_order = |a: &[Value], b: &[Value]| {
            (0..a.len().min(b.len()))
                .map(|position| (position, position))
                .collect()
        };
        let is_entry = ports.is_some();
        let [inputs, outputs] = ports.unwrap_or_else(|| {
            [
                in_order(&first.inputs, &second.inputs),
                in_order(first.outputs(), second.outputs()),
            ]
        });
        let inputs: Vec<_> = inputs
            .into_iter()
            .map(|(own, other)| (first.inputs[own], second.inputs[other]))
            .collect();
        let outputs: Vec<_> = outputs
            .into_iter()
            .map(|(own, other)| (own, [first.outputs()[own], second.outputs()[other]]))
            .collect();
        let matching = Matching::new(first, second, &inputs);
        let added_values = matching
            .added
            .iter()
            .flat_map(|&id| second.op(id).outputs.clone())
            .collect();
        let in_interface = |pair: &[Value; 2]| is_entry && first.as_constant(pair[0]).is_none();
        let compared = outputs
            .iter()
            .map(|output| output.1)
            .filter(in_interface)
            .collect();
        let mut diff = GraphDiff {
            graphs,
            matching,
            compared,
            added_values,
            changes,
        };

        for (side, ids, detail) in [
            (0, diff.matching.removed.clone(), "removed"),
            (1, diff.matching.added.clone(), "added"),
        ] {
            ids.into_iter().for_each(|id| {
                diff.note(
                    ChangeKind::Ops,
                    &label(graphs[side], graphs[side].op(id)),
                    detail,
                )
            });
        }
        let mut callees = Vec::new();
        for (own, other) in diff.matching.pairs.clone() {
            let ops = [&**first.op(own), &**second.op(other)];
            diff.compare_ops(ops);
            callees.extend(
                ops[0]
                    .callees()
                    .zip(ops[1].callees())
                    .map(|(own, other)| [own.1, other.1]),
            );
        }
        outputs.into_iter().for_each(|(position, pair)| {
            diff.compare_operands(
                &format!("graph '{}'", second.name),
                &format!("result {position}"),
                pair,
            )
        });
        callees
    }

    fn note(&mut self, kind: ChangeKind, subject: &str, detail: impl AsRef<str>) {
        self.changes.push(Change::new(kind, subject, detail));
    }

    fn compare_ops(&mut self, ops: [&Op; 2]) {
        let subject = label(self.graphs[1], ops[1]);
        if !own_options(ops[0]).eq(own_options(ops[1])) {
            let [before, after] = ops.map(options);
            for name in before
                .keys()
                .chain(after.keys())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .filter(|name| before.get(*name) != after.get(*name))
            {
                let [before, after] = [&before, &after]
                    .map(|options| options.get(name).map_or("unset", String::as_str));
                self.note(
                    ChangeKind::Options,
                    &subject,
                    format!("{name}: {before} -> {after}"),
                );
            }
        }
        for operand in 0..ops[0].inputs.len().max(ops[1].inputs.len()) {
            self.compare_operands(
                &subject,
                &format!("operand {operand}"),
                ops.map(|op| op.inputs.get(operand).copied().unwrap_or(Value::ABSENT)),
            );
        }
        for (&own, &other) in ops[0].outputs.iter().zip(&ops[1].outputs) {
            if self.compared.insert([own, other]) {
                tensor_changes(self.graphs, [own, other])
                    .into_iter()
                    .for_each(|detail| self.note(ChangeKind::Tensors, &subject, detail));
            }
        }
    }

    fn compare_operands(&mut self, subject: &str, place: &str, values: [Value; 2]) {
        let kind = |side: usize| match values[side] {
            Value::ABSENT => "absent",
            value if self.graphs[side].as_constant(value).is_some() => "constant",
            _ => "computed",
        };
        match [kind(0), kind(1)] {
            ["constant", "constant"] if self.compared.insert(values) => {
                self.compare_constants(subject, place, values)
            }
            [before, after] if before != after => self.note(
                ChangeKind::Ops,
                subject,
                format!("{place}: {before} -> {after}"),
            ),
            // Reading an added op, or no longer a removed one, follows from a change that is reported already.
            ["computed", _]
                if self.matching.corresponds(values[0], values[1]) == Some(false)
                    && !self.added_values.contains(&values[1]) =>
            {
                self.note(
                    ChangeKind::Ops,
                    subject,
                    format!(
                        "{place} now comes from '{}'",
                        self.graphs[1].value_name(values[1]).unwrap_or("")
                    ),
                );
            }
            _ => {}
        }
    }

    fn compare_constants(&mut self, subject: &str, place: &str, values: [Value; 2]) {
        tensor_changes(self.graphs, values)
            .into_iter()
            .for_each(|detail| {
                self.note(ChangeKind::Tensors, subject, format!("{place}: {detail}"))
            });
        let [Some(before), Some(after)] =
            [0, 1].map(|side| self.graphs[side].as_constant(values[side]))
        else {
            return;
        };
        if before == after || before.shape() != after.shape() {
            return;
        }
        let real = |side: usize, stored: &crate::tensor::Tensor| {
            self.graphs[side]
                .quantization(values[side])
                .map_or(stored.clone(), |by| stored.dequantized(by))
        };
        let noise = Noise::between(&real(0, before), &real(1, after));
        // The same numbers in another form are a change of the tensor, which is noted above.
        if noise.max_error == 0.0
            && (before.dtype() != after.dtype() || self.graphs[0].quantization(values[0]).is_some())
        {
            return;
        }
        let differing = match (before.dtype() == after.dtype(), before.dtype().size()) {
            (false, _) => before.len(),
            (true, 0) => before
                .strings()
                .iter()
                .zip(after.strings())
                .filter(|(a, b)| a != b)
                .count(),
            (true, size) => before
                .bytes()
                .chunks(size)
                .zip(after.bytes().chunks(size))
                .filter(|(a, b)| a != b)
                .count(),
        };
        let detail = format!(
            "{place}: {differing} of {} values differ, by up to {:.3e} ({:.1} dB)",
            before.len(),
            noise.max_error,
            noise.snr_db()
        );
        self.note(ChangeKind::Weights, subject, detail);
    }
}

/// An op's options by name, with defaults filled in and a custom op's bytes decoded.
fn options(op: &Op) -> BTreeMap<String, String> {
    let bytes = op.attrs.get(CUSTOM_OPTIONS);
    if op.name() == "MaxUnpooling2D" {
        let fields = [
            "padding",
            "stride_w",
            "stride_h",
            "filter_width",
            "filter_height",
            "activation",
        ]
        .into_iter()
        .zip(bytes.as_chunks().0);
        return fields
            .map(|(name, &field)| (name.into(), i32::from_le_bytes(field).to_string()))
            .collect();
    }
    if let Ok(Flex::Map(entries)) = Flex::decode(&bytes) {
        return entries
            .into_iter()
            .map(|(name, value)| (name, flex_text(&value)))
            .collect();
    }
    let defaults = op
        .code
        .fields()
        .iter()
        .filter(|field| !field.is_vector && !field.name.ends_with("subgraph_index"))
        .map(|field| (field.name, Attr::Int(field.default)));
    let all = defaults.chain(own_options(op).map(|(name, attr)| (name, attr.clone())));
    all.map(|(name, attr)| (name.into(), option_value(op.code, name, &attr)))
        .collect()
}

/// Kernels read a flag from an integer too, and floats in single precision.
fn flex_text(value: &Flex) -> String {
    match value {
        Flex::String(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        Flex::Int(value) => value.to_string(),
        Flex::Ints(values) => format!("{values:?}"),
        Flex::Floats(values) => format!(
            "{:?}",
            values.iter().map(|&value| value as f32).collect::<Vec<_>>()
        ),
        Flex::Vector(items) => format!(
            "[{}]",
            items.iter().map(flex_text).collect::<Vec<_>>().join(", ")
        ),
        other => other.number().map_or_else(
            || format!("{other:?}"),
            |number| (number as f32).to_string(),
        ),
    }
}
