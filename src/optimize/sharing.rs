//! Computes equal values once.

use crate::ir::{Attrs, Graph, Module, Op, OpId, Value};
use crate::kernels::runtime_limit;
use crate::ops::{Effects, Purity, readers_keep, readers_stay_valid};
use crate::schema::Code;
use crate::tensor::{DType, Quantization};
use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::hash::BuildHasher;

/// Merges equal constants, and pure ops with equal operands and options. Returns whether any op was merged.
pub fn merge_equal_ops(graph: &mut Graph, effects: &Effects) -> bool {
    merge_equal_constants(graph);
    let ids: Vec<_> = graph.op_ids().collect();
    // An op's operands are final once it is here, since all that it reads came before it.
    let mut computed = HashTable::with_capacity(ids.len());
    let mut has_merged = false;
    for id in ids {
        let hash_of = |&id: &OpId| FxBuildHasher.hash_one(Computation::of(graph, id));
        let is_equal =
            |&earlier: &OpId| Computation::of(graph, earlier) == Computation::of(graph, id);
        let hash = hash_of(&id);
        if let Some(&first) = computed.find(hash, is_equal) {
            has_merged |= merge(graph, id, first);
        } else if effects.purity(graph.op(id)) == Purity::Pure {
            computed.insert_unique(hash, id, hash_of);
        }
    }
    has_merged
}

/// What decides an op's results.
#[derive(PartialEq, Hash)]
struct Computation<'g> {
    code: Code,
    inputs: &'g [Value],
    attrs: &'g Attrs,
    /// How each result is stored. That is declared, so equal ops on equal operands may differ in it.
    storages: SmallVec<[Option<(DType, &'g Quantization)>; 1]>,
}

impl Computation<'_> {
    fn of(graph: &Graph, id: OpId) -> Computation<'_> {
        let op = graph.op(id);
        let storage = |&output: &Value| Some((graph.dtype(output), &**graph.quantization(output)?));
        Computation {
            code: op.code,
            inputs: &op.inputs,
            attrs: &op.attrs,
            storages: op.outputs.iter().map(storage).collect(),
        }
    }
}

/// Returns whether `first` has taken the place of `repeat`.
fn merge(graph: &mut Graph, repeat: OpId, first: OpId) -> bool {
    let old_results = graph.op(repeat).outputs.clone();
    let new_results = graph.op(first).outputs.clone();
    let pairs = old_results.iter().zip(&new_results);
    let suits = |(&old, &new): (&Value, &Value)| {
        readers_stay_valid(graph, old, new) && readers_still_run(graph, old, new)
    };
    if !pairs.clone().all(suits) {
        return false;
    }
    for (&old, &new) in pairs {
        graph.replace_uses(old, new);
    }
    graph.erase(repeat);
    true
}

/// Equal values may have other symbols for their sizes. A kernel that cannot broadcast relies on those of its operand.
fn readers_still_run(graph: &Graph, old: Value, new: Value) -> bool {
    let runs = |reader: &Op| runtime_limit(graph, reader).is_none();
    graph.ty(old).dims == graph.ty(new).dims || readers_keep(graph, old, new, runs)
}

fn merge_equal_constants(graph: &mut Graph) {
    let mut first_values = FxHashMap::default();
    let mut changes = Vec::new();
    for id in graph.op_ids() {
        let first_equal = |&input: &Value| match graph.as_constant(input) {
            Some(tensor) if graph.quantization(input).is_none() => {
                *first_values.entry(tensor).or_insert(input)
            }
            _ => input,
        };
        let inputs: SmallVec<[_; 4]> = graph.op(id).inputs.iter().map(first_equal).collect();
        if inputs != graph.op(id).inputs {
            changes.push((id, inputs));
        }
    }
    for (id, inputs) in changes {
        graph.set_inputs(id, &inputs);
    }
}

/// Whether two signatures read one large constant, which the file would hold once.
pub fn entries_share_weights(module: &Module) -> bool {
    const LEAST_BYTES: usize = 16 << 10;
    let mut readers = FxHashMap::default();
    module.entries.len() > 1
        && module.entries.iter().any(|entry| {
            let graph = &module.graphs[entry.graph];
            let constants = graph
                .ops()
                .flat_map(|op| &op.inputs)
                .filter_map(|&input| graph.as_constant(input));
            constants
                .filter(|tensor| tensor.byte_len() >= LEAST_BYTES)
                .any(|tensor| *readers.entry(tensor).or_insert(entry.graph) != entry.graph)
        })
}
