//! Which nodes have a side effect, so that they matter although nothing reads their results.
//!
//! TensorFlow's own mark, `is_stateful`, is too wide: reading a variable and drawing a random number have it. So its ops
//! are judged here. One without results can only be there for its effect, and those with both are listed. Any other op is
//! taken at the model's word, and counts as having an effect if the model says nothing. A call has its functions' effects.

use super::library::Library;
use super::{Function, Node, op_defs};
use rustc_hash::FxHashSet;

/// Ops without results that change nothing for a later call. They order, check, print, or free what is no longer used.
const HARMLESS: &[&str] = &[
    "Assert",
    "ConsumeMutexLock",
    "ControlTrigger",
    "DisableCopyOnRead",
    "NoOp",
    "PrintV2",
    "StackClose",
    "StackCloseV2",
    "SyncDevice",
    "TensorArrayClose",
    "TensorArrayCloseV2",
    "TensorArrayCloseV3",
];

/// How the names start of TensorFlow's ops that have results, and also an effect.
const WITH_RESULTS: &[&str] = &[
    // They change a variable or a generator.
    "Apply",
    "Assign",
    "CountUpTo",
    "ResourceCountUpTo",
    "RngReadAndSkip",
    "SparseApply",
    "StatefulRandom",
    "StatefulStandardNormal",
    "StatefulTruncatedNormal",
    "StatefulUniform",
    "StridedSliceAssign",
    // They put something into a container, or take it out.
    "AddManySparseToTensorsMap",
    "AddSparseToTensorsMap",
    "GetSessionHandle",
    "InfeedDequeue",
    "IteratorGetNext",
    "MapUnstage",
    "MultiDeviceIteratorGetNext",
    "MultiDeviceIteratorInit",
    "OrderedMapUnstage",
    "OutfeedDequeue",
    "QueueDequeue",
    "RecordInput",
    "TakeManySparseFromTensorsMap",
    "Unstage",
    // They talk to other devices.
    "AllToAll",
    "CrossReplicaSum",
    "Recv",
    "RemoteCall",
    "WorkerHeartbeat",
    "_HostRecv",
    "_Recv",
];

/// They run the user's Python code.
const PYTHON_CALLS: &[&str] = &["EagerPyFunc", "PyFunc"];

/// How the names start of the ops that `tf.function` leaves out of a function's control outputs, so that they may run side
/// by side. They run all the same.
const UNLISTED: &[&str] = &["Collective", "NcclAllReduce", "Recv", "SaveV2"];

/// Completes the list of nodes that a call runs although no result needs them.
pub(super) fn add_unlisted(function: &mut Function) {
    for (index, node) in function.nodes.iter().enumerate() {
        let is_unlisted = UNLISTED.iter().any(|start| node.op.starts_with(start));
        if is_unlisted && !function.effects.contains(&index) {
            function.effects.push(index);
        }
    }
}

impl Library {
    /// Whether running `node`, with all that it calls, may do more than give results.
    pub fn has_effect(&self, node: &Node) -> bool {
        if self.op_has_effect(&node.op) {
            return true;
        }

        let mut pending: Vec<_> = node.possible_callees().map(String::from).collect();
        let mut seen = FxHashSet::default();
        while let Some(name) = pending.pop() {
            let Ok(function) = self.function(&name) else {
                continue;
            };
            let runs = function.reachable(function.roots(), |_| false);
            for (inner, runs) in function.nodes.iter().zip(runs).skip(function.arity) {
                if !runs {
                    continue;
                }
                if self.op_has_effect(&inner.op) {
                    return true;
                }
                let callees = inner.possible_callees().map(String::from);
                pending.extend(callees.filter(|callee| seen.insert(callee.clone())));
            }
        }
        false
    }

    fn op_has_effect(&self, op: &str) -> bool {
        if self.has_function(op) || HARMLESS.contains(&op) {
            return false;
        }
        let Some(definition) = self.op_def(op) else {
            return true;
        };
        if definition.output_arg.is_empty() {
            return true;
        }
        if op_defs::find(op).is_none() {
            return definition.is_stateful;
        }

        // The scatters into a TF1 variable, which ScatterNd and ScatterNdNonAliasingAdd are not.
        let is_scatter = op.starts_with("Scatter") && op != "ScatterNd" && !op.contains("NonAlias");
        is_scatter
            || PYTHON_CALLS.contains(&op)
            || WITH_RESULTS.iter().any(|start| op.starts_with(start))
    }
}
