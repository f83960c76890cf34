//! Computes equal values once.

use crate::ir::{Attrs, Graph, Module, Op, Value};
use crate::kernels::runtime_limit;
use crate::ops::{Effects, Purity};
use crate::schema::Code;
use crate::tensor::{DType, Quantization};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Merges equal constants, and pure ops with equal operands and options. Returns whether any op was merged.
pub fn merge_equal_ops(graph: &mut Graph, effects: &Effects) -> bool {
    merge_equal_constants(graph);
    let ids: Vec<_> = graph.op_ids().collect();
    let mut computed = FxHashSet::<Computation>::with_capacity_and_hasher(ids.len(), FxBuildHasher);
    let mut has_merged = false;
    for id in ids {
        let computation = Computation::of(graph, graph.op(id));
        if let Some(first) = computed.get(&computation) {
            let pairs = computation.op.outputs.iter().zip(&first.op.outputs);
            if !pairs
                .clone()
                .all(|(&old, &new)| readers_still_run(graph, old, new))
            {
                continue;
            }
            for (&old, &new) in pairs {
                graph.replace_uses(old, new);
            }
            graph.erase(id);
            has_merged = true;
        } else if effects.purity(&computation.op) == Purity::Pure {
            computed.insert(computation);
        }
    }
    has_merged
}

/// Equal values may have other symbols for their sizes. A kernel that cannot broadcast relies on those of its operand.
fn readers_still_run(graph: &Graph, old: Value, new: Value) -> bool {
    /// No such kernel takes more.
    const MOST_OPERANDS: usize = 3;
    let still_runs = |reader: &Op| {
        let mut changed = reader.clone();
        for input in changed.inputs.iter_mut().filter(|input| **input == old) {
            *input = new;
        }
        runtime_limit(graph, &changed).is_none() || runtime_limit(graph, reader).is_some()
    };

    let readers = graph.users(old).map(|id| graph.op(id));
    let mut short_readers = readers.filter(|reader| reader.inputs.len() <= MOST_OPERANDS);
    graph.ty(old).dims == graph.ty(new).dims || short_readers.all(|reader| still_runs(reader))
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

/// How a result is stored. That is declared, so equal ops on equal operands may differ in it.
type Storage = Option<(DType, Arc<Quantization>)>;

/// An op, compared by what it computes.
struct Computation {
    op: Arc<Op>,
    /// Empty unless a result is quantized.
    storages: Vec<Storage>,
}

impl Computation {
    fn of(graph: &Graph, op: &Arc<Op>) -> Computation {
        let storage =
            |&output: &Value| Some((graph.dtype(output), graph.quantization(output)?.clone()));
        let is_quantized = op
            .outputs
            .iter()
            .any(|&output| graph.quantization(output).is_some());
        let storages = if is_quantized {
            op.outputs.iter().map(storage).collect()
        } else {
            Vec::new()
        };
        Computation {
            op: op.clone(),
            storages,
        }
    }

    fn key(&self) -> (Code, &[Value], &Attrs, &[Storage]) {
        (
            self.op.code,
            &self.op.inputs,
            &self.op.attrs,
            &self.storages,
        )
    }
}

impl PartialEq for Computation {
    fn eq(&self, other: &Computation) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Computation {}

impl Hash for Computation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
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
