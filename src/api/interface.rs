//! Gives a new model the order and the tensor names of one that apps already use.

use crate::error::{error, listed};
use crate::ir::{Entry, Graph, Module, Value};
use anyhow::Result;

pub fn imitate(module: &mut Module, old: &Module) -> Result<()> {
    let are_only_entries = module.entries.len() == 1 && old.entries.len() == 1;
    let mut matched = Vec::new();
    for old_entry in &old.entries {
        let is_counterpart = |entry: &Entry| are_only_entries || entry.key == old_entry.key;
        let Some(position) = module.entries.iter().position(is_counterpart) else {
            return Err(error!(
                InvalidOptions,
                "--match: the new model lacks the signature {}",
                listed(&old_entry.key)
            ));
        };
        let mut entry = module.entries.remove(position);
        let graph = &mut module.graphs[entry.graph];
        imitate_entry(graph, &mut entry, &old.graphs[old_entry.graph], old_entry)?;
        matched.push(entry);
    }
    module.entries.splice(0..0, matched);
    module.compact();
    Ok(())
}

fn imitate_entry(
    graph: &mut Graph,
    entry: &mut Entry,
    old_graph: &Graph,
    old_entry: &Entry,
) -> Result<()> {
    let order = order_like(&entry.outputs, &old_entry.outputs)?;
    let outputs = reordered(graph.outputs(), &order);
    entry.outputs = reordered(&entry.outputs, &order);
    copy_names(graph, &outputs, old_graph, old_graph.outputs());
    graph.set_outputs(&outputs);

    let order = order_like(&entry.inputs, &old_entry.inputs)?;
    let inputs = reordered(&graph.inputs, &order);
    entry.inputs = reordered(&entry.inputs, &order);
    copy_names(graph, &inputs, old_graph, &old_graph.inputs);
    graph.inputs = inputs;
    Ok(())
}

/// Where each of `wanted` is among `names`. A lone name stands for any.
fn order_like(names: &[String], wanted: &[String]) -> Result<Vec<usize>> {
    let position = |name: &String| names.iter().position(|own| own == name || names.len() == 1);
    match wanted.iter().map(position).collect::<Option<Vec<_>>>() {
        Some(order) if order.len() == names.len() => Ok(order),
        _ => Err(error!(
            InvalidOptions,
            "--match: the old file has {}, and the new model {}",
            listed(wanted),
            listed(names)
        )),
    }
}

fn reordered<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order
        .iter()
        .map(|&position| items[position].clone())
        .collect()
}

fn copy_names(graph: &mut Graph, values: &[Value], old_graph: &Graph, old_values: &[Value]) {
    for (&value, &old) in values.iter().zip(old_values) {
        if let Some(name) = old_graph.value_name(old) {
            graph.set_value_name(value, name.into());
        }
    }
}
