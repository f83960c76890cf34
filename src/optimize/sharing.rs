//! Computes equal values once.

use crate::ir::{Graph, Value};
use crate::ops::{Effects, Purity};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// Merges equal constants, and pure ops with equal operands and options. Returns whether any op was merged.
pub fn merge_equal_ops(graph: &mut Graph, effects: &Effects) -> bool {
    let (mut constants, mut computed) = (FxHashMap::default(), FxHashMap::default());
    let mut merged = false;
    for id in graph.op_ids().collect::<Vec<_>>() {
        let first_equal = |&input: &Value| {
            graph
                .as_constant(input)
                .filter(|_| graph.quantization(input).is_none())
                .map_or(input, |tensor| *constants.entry(tensor.clone()).or_insert(input))
        };
        let inputs: Vec<_> = graph.op(id).inputs.iter().map(first_equal).collect();
        if inputs != graph.op(id).inputs {
            graph.set_inputs(id, &inputs);
        }
        let op = graph.op(id).clone();
        if effects.purity(&op) != Purity::Pure {
            continue;
        }
        match computed.entry((op.code, inputs, op.attrs.clone())) {
            Entry::Vacant(slot) => drop(slot.insert(id)),
            Entry::Occupied(first) => {
                for (&old, new) in op.outputs.iter().zip(graph.op(*first.get()).outputs.clone()) {
                    graph.replace_uses(old, new);
                }
                graph.erase(id);
                merged = true;
            }
        }
    }
    merged
}
