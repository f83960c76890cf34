//! Reads a variable once between writes.

use crate::ir::{Graph, Op, Value};
use crate::ops::{Effects, Purity};
use crate::schema::Code;
use crate::schema::keys::{CONTAINER, SHARED_NAME};
use rustc_hash::FxHashMap;

/// Returns whether any read was dropped.
pub fn merge_reads(graph: &mut Graph, effects: &Effects) -> bool {
    // By variable: the read that still has its value.
    let mut current = FxHashMap::<_, Value>::default();
    let mut has_merged = false;
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        match (op.code, variable_of(graph, &op)) {
            (Code::ReadVariable, Some(variable)) if graph.is_ordinary(&op) => {
                let first = *current.entry(variable).or_insert(op.output());
                if first != op.output() && graph.ty(first) == graph.ty(op.output()) {
                    graph.replace_uses(op.output(), first);
                    graph.erase(id);
                    has_merged = true;
                }
            }
            (Code::AssignVariable, Some(variable)) => drop(current.remove(&variable)),
            _ if !current.is_empty() && effects.purity(&op) == Purity::Writes => current.clear(),
            _ => {}
        }
    }
    has_merged
}

/// The container and the name of the variable whose handle is the op's first operand.
fn variable_of(graph: &Graph, op: &Op) -> Option<(String, String)> {
    let handle = graph.op(graph.producer(*op.inputs.first()?)?);
    (handle.code == Code::VarHandle)
        .then(|| (handle.attrs.get(CONTAINER), handle.attrs.get(SHARED_NAME)))
}
