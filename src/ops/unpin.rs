//! Opens a file's ops to the optimizer, where a row describes them fully. The others stay as the file has them.

use super::{Builder, Site, row};
use crate::ir::{Fact, Graph, Module, Op, PINNED_VERSION, Value};
use crate::schema::Code;

pub fn unpin(module: &mut Module) {
    for graph in &mut module.graphs {
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            if let Some(facts) = inferred(graph, &op) {
                graph.set_attrs(id, op.attrs.clone().without(PINNED_VERSION));
                op.outputs
                    .iter()
                    .zip(facts)
                    .for_each(|(&output, fact)| *graph.fact_mut(output) = fact);
            }
        }
    }
}

/// What is known of the results of an op that can be unpinned. A file's symbols say nothing; inferred ones do.
fn inferred(graph: &mut Graph, op: &Op) -> Option<Vec<Fact>> {
    let is_special = |&value: &Value| {
        graph.quantization(value).is_some()
            || graph.is_state(value)
            || graph.dtype(value).is_packed()
    };
    let row = row(op.code)
        .ok()
        .filter(|_| !op.inputs.iter().chain(&op.outputs).any(is_special))?;
    if matches!(op.code, Code::Quantize | Code::Dequantize | Code::FakeQuant) {
        return None;
    }
    let facts = Builder::new(graph, op.origin.clone())
        .result_facts(op.code, &op.inputs, &op.attrs)
        .ok()?;
    let facts = facts.unwrap_or_else(|| {
        op.outputs
            .iter()
            .map(|&output| graph.fact(output).clone())
            .collect()
    });
    let site = Site::of(graph, op);
    let agrees = facts.len() == op.outputs.len()
        && facts
            .iter()
            .zip(&site.outputs)
            .all(|(fact, declared)| fact.ty.dtype == declared.dtype);
    if !agrees || op.code == Code::Custom || row.exceeded_limit(&site).is_some() {
        return None;
    }
    let combined = |(fact, declared): (Fact, &&crate::ir::Type)| {
        // The runtime recomputes shapes, so where the declared one conflicts it is the one that is wrong.
        let ty = fact.ty.merge(declared).unwrap_or_else(|| fact.ty.clone());
        Fact {
            partial: fact.elements(),
            ..ty.into()
        }
    };
    Some(facts.into_iter().zip(&site.outputs).map(combined).collect())
}
