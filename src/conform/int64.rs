//! Computes a whole module in int32, for the devices that cannot cast to or from int64.

use crate::error::printable;
use crate::ir::{AttrType, Graph, Module, Op, Value};
use crate::schema::Code;
use crate::schema::keys::{IDX_OUT_TYPE, IN_DATA_TYPE, OUT_DATA_TYPE, OUT_TYPE, OUTPUT_TYPE};
use crate::target::{Platform, Usage};
use crate::tensor::DType::{I32, I64};
use rustc_hash::FxHashSet;

/// Returns whether it did. It does not where int64 is no obstacle, or where a constant or an op shows that all 64 bits are in use.
pub fn narrow_int64(module: &mut Module, platform: &Platform, warnings: &mut Vec<String>) -> bool {
    let wide_ops = || {
        module
            .graphs
            .iter()
            .flat_map(|graph| graph.ops().map(move |op| (graph, op)))
            .filter(|(graph, op)| is_wide(graph, op))
    };
    let is_needed = platform.device.is_some()
        && wide_ops().any(|(graph, op)| platform.lack(graph, op).is_some());
    if !is_needed || wide_ops().any(|(graph, op)| needs_all_bits(graph, op)) {
        return false;
    }
    let mut ports = Vec::new();
    for entry in &module.entries {
        let graph = &module.graphs[entry.graph];
        let named = entry
            .inputs
            .iter()
            .zip(&graph.inputs)
            .chain(entry.outputs.iter().zip(graph.outputs()));
        ports.extend(
            named
                .filter(|(_, port)| graph.dtype(**port) == I64)
                .map(|(name, _)| format!("'{}'", printable(name))),
        );
    }
    let interface = if ports.is_empty() {
        String::new()
    } else {
        format!(", also for {}", ports.join(", "))
    };
    warnings
        .push(format!("{platform} has few int64 kernels, so int64 is computed in int32{interface}; values must fit"));
    module.graphs.iter_mut().for_each(narrow_graph);
    true
}

fn is_wide(graph: &Graph, op: &Op) -> bool {
    Usage::of(graph, op)
        .activations()
        .any(|value| graph.dtype(value) == I64)
}

fn needs_all_bits(graph: &Graph, op: &Op) -> bool {
    let overflows = |input| {
        graph
            .fact(input)
            .ints()
            .into_iter()
            .flatten()
            .any(|value| i32::try_from(value).is_err())
    };
    matches!(
        op.code,
        Code::Bitcast | Code::Custom | Code::RightShift | Code::BitwiseXor | Code::BitwiseAnd
    ) || Usage::of(graph, op)
        .operands()
        .any(|input| graph.dtype(input) == I64 && overflows(input))
}

fn narrow_graph(graph: &mut Graph) {
    let (ids, mut wide) = (graph.op_ids().collect::<Vec<_>>(), Vec::<Value>::new());
    for id in ids
        .into_iter()
        .filter(|&id| is_wide(graph, graph.op(id)))
        .collect::<Vec<_>>()
    {
        let mut attrs = graph.op(id).attrs.clone();
        for key in [
            IDX_OUT_TYPE,
            IN_DATA_TYPE,
            OUT_DATA_TYPE,
            OUT_TYPE,
            OUTPUT_TYPE,
        ] {
            let name = key.name;
            if attrs.get(key) == I64 {
                attrs.insert(name, I32.into_attr());
            }
        }
        graph.set_attrs(id, attrs);
        wide.extend(Usage::of(graph, graph.op(id)).tensors());
    }
    wide.extend(graph.inputs.iter().chain(graph.outputs()));
    let mut seen = FxHashSet::default();
    for value in wide.into_iter().filter(|&value| seen.insert(value)) {
        let fact = graph.fact_mut(value);
        if fact.ty.dtype == I64 {
            fact.ty.dtype = I32;
            fact.constant = fact.constant.take().map(|constant| constant.cast(I32));
        }
    }
}
