//! Where a model's bytes and arithmetic go.

use crate::ir::Module;
use crate::ops::multiply_adds;
use crate::tensor::Tensor;
use rustc_hash::FxHashSet;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// What all the ops of one name cost together.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OpCost {
    /// The builtin's or the custom op's name.
    pub name: String,
    /// How often it occurs.
    pub count: usize,
    /// The size of the constants that it reads. A shared one counts for its first reader.
    pub bytes: u64,
    /// Multiply-adds in one pass, taking open sizes as 1 and a loop as one iteration.
    pub multiply_adds: u64,
}

/// The costliest first.
pub fn op_costs(module: &Module) -> Vec<OpCost> {
    let mut costs = BTreeMap::new();
    let mut counted = FxHashSet::default();
    for graph in &module.graphs {
        for op in graph.ops() {
            let cost = costs.entry(op.name()).or_insert_with(|| OpCost {
                name: op.name(),
                ..OpCost::default()
            });
            cost.count += 1;
            cost.multiply_adds = cost
                .multiply_adds
                .saturating_add(multiply_adds(graph, op).unwrap_or(0));
            for tensor in op
                .inputs
                .iter()
                .filter_map(|&input| graph.as_constant(input))
            {
                if counted.insert(tensor.reshaped(&[tensor.len()])) {
                    cost.bytes += stored_bytes(tensor) as u64;
                }
            }
        }
    }
    let mut costs: Vec<_> = costs.into_values().collect();
    costs.sort_by_key(|cost| Reverse((cost.multiply_adds, cost.bytes, cost.count)));
    costs
}

fn stored_bytes(tensor: &Tensor) -> usize {
    if tensor.dtype().is_packed() {
        return tensor.len().div_ceil(2);
    }
    let with_offset = tensor
        .strings()
        .iter()
        .map(|string| string.len() + size_of::<i32>());
    tensor.byte_len() + with_offset.sum::<usize>()
}
