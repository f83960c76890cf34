//! Reads the ways to call a model.

use crate::ir::{Entry, Graph, Value};
use crate::schema::slot;
use crate::tflite::table::Table;
use anyhow::{Context, Result};

/// A tensor, and what a signature calls it.
struct Port {
    value: Value,
    name: String,
}

/// `tensor_values` has the value of each tensor of each graph.
pub fn entries(model: Table, graphs: &[Graph], tensor_values: &[Vec<Value>]) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for signature in model.tables(slot::model::SIGNATURE_DEFS)? {
        entries.push(signed_entry(signature, graphs, tensor_values)?);
    }
    // The first subgraph is the one that apps without signatures call.
    if entries.iter().all(|entry| entry.graph != 0) {
        let first = &graphs[0];
        entries.push(Entry {
            key: None,
            graph: 0,
            inputs: names(first, &first.inputs, Vec::new()),
            outputs: names(first, first.outputs(), Vec::new()),
        });
    }
    entries.sort_by_key(|entry| entry.graph);
    Ok(entries)
}

fn signed_entry(signature: Table, graphs: &[Graph], tensor_values: &[Vec<Value>]) -> Result<Entry> {
    let key = signature.text(slot::signature_def::SIGNATURE_KEY)?;
    let index = signature.scalar(slot::signature_def::SUBGRAPH_INDEX, 0u32)? as usize;
    let missing = || format!("signature '{key}' names a subgraph or a tensor that does not exist");
    let values = tensor_values.get(index).with_context(missing)?;

    let port = |table: Table| {
        let tensor = table.scalar(slot::tensor_map::TENSOR_INDEX, 0u32)? as usize;
        let value = *values.get(tensor).with_context(missing)?;
        Ok(Port {
            value,
            name: table.text(slot::tensor_map::NAME)?,
        })
    };
    let ports = |side| {
        signature
            .tables(side)?
            .into_iter()
            .map(port)
            .collect::<Result<Vec<_>>>()
    };
    let graph = &graphs[index];
    let inputs = names(graph, &graph.inputs, ports(slot::signature_def::INPUTS)?);
    let outputs = names(graph, graph.outputs(), ports(slot::signature_def::OUTPUTS)?);
    Ok(Entry {
        key: Some(key),
        graph: index,
        inputs,
        outputs,
    })
}

/// A tensor that the signature does not name goes by its own name.
fn names(graph: &Graph, values: &[Value], mut ports: Vec<Port>) -> Vec<String> {
    let name = |&value: &Value| match ports.iter().position(|port| port.value == value) {
        Some(position) => ports.remove(position).name,
        None => graph.value_name(value).unwrap_or("").into(),
    };
    values.iter().map(name).collect()
}
