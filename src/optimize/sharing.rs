//! Computes equal values once.

use crate::ir::{Attrs, Graph, Op, Value};
use crate::ops::{Effects, Purity};
use crate::schema::Code;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Merges equal constants, and pure ops with equal operands and options. Returns whether any op was merged.
pub fn merge_equal_ops(graph: &mut Graph, effects: &Effects) -> bool {
    merge_equal_constants(graph);
    let ids: Vec<_> = graph.op_ids().collect();
    let mut computed = FxHashSet::with_capacity_and_hasher(ids.len(), FxBuildHasher);
    let mut merged = false;
    for id in ids {
        let op = Computation(graph.op(id).clone());
        if let Some(Computation(first)) = computed.get(&op) {
            op.0.outputs
                .iter()
                .zip(&first.outputs)
                .for_each(|(&old, &new)| graph.replace_uses(old, new));
            graph.erase(id);
            merged = true;
        } else if effects.purity(&op.0) == Purity::Pure {
            computed.insert(op);
        }
    }
    merged
}

fn merge_equal_constants(graph: &mut Graph) {
    let (mut firsts, mut changes) = (FxHashMap::default(), Vec::new());
    for id in graph.op_ids() {
        let first_equal = |&input: &Value| {
            let constant = graph
                .as_constant(input)
                .filter(|_| graph.quantization(input).is_none());
            constant.map_or(input, |tensor| *firsts.entry(tensor).or_insert(input))
        };
        let inputs: SmallVec<[_; 4]> = graph.op(id).inputs.iter().map(first_equal).collect();
        changes.extend((*inputs != *graph.op(id).inputs).then_some((id, inputs)));
    }
    changes
        .into_iter()
        .for_each(|(id, inputs)| graph.set_inputs(id, &inputs));
}

/// An op, compared by what it computes.
struct Computation(Arc<Op>);

impl Computation {
    fn key(&self) -> (Code, &[Value], &Attrs) {
        (self.0.code, &self.0.inputs, &self.0.attrs)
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
