//! What a model holds, told without converting it.

use super::program::open_graph;
use super::proto::attr_value::Value;
use super::{Located, signature};
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Outline {
    /// The ops of the graph and of the functions that it calls, leaving aside saving and restoring.
    pub ops: BTreeMap<String, usize>,
    pub signature_keys: Vec<String>,
    /// For a graph without signatures: its placeholders, and the nodes that nothing reads.
    pub likely_inputs: Vec<String>,
    pub likely_outputs: Vec<String>,
}

pub fn outline(located: &Located, tags: &[String]) -> Result<Outline> {
    let (meta, root, library) = open_graph(located, tags)?;
    let signature_keys: Vec<_> = meta
        .signature_def
        .iter()
        .map(|entry| entry.key.clone())
        .filter(|key| !key.starts_with("__"))
        .collect();
    let guessed = |names: Vec<String>| {
        if signature_keys.is_empty() {
            names
        } else {
            Vec::new()
        }
    };
    let likely_inputs = guessed(
        root.nodes
            .iter()
            .filter(|node| node.is_placeholder())
            .map(|node| node.name.to_string())
            .collect(),
    );
    let likely_outputs = guessed(
        signature::final_nodes(&root)
            .into_iter()
            .map(|(_, node)| node.name.to_string())
            .collect(),
    );

    let (mut ops, mut seen, mut pending) = (
        BTreeMap::new(),
        FxHashSet::default(),
        vec![std::sync::Arc::new(root)],
    );
    while let Some(function) = pending.pop() {
        for node in &function.nodes[function.arity..] {
            *ops.entry(node.op.to_string()).or_default() += 1;
            let references = node.attrs.iter().flat_map(|entry| match entry.raw() {
                Some(Value::Func(reference)) => std::slice::from_ref(reference),
                Some(Value::List(list)) => &list.func,
                _ => &[],
            });
            let callees = references
                .map(|reference| reference.name.as_str())
                .chain([&*node.op]);
            let new = callees.filter(|name| {
                library.has_function(name)
                    && !name.contains("__traced_")
                    && seen.insert(name.to_string())
            });
            pending.extend(new.filter_map(|name| library.function(name).ok()));
        }
    }
    Ok(Outline {
        ops,
        signature_keys,
        likely_inputs,
        likely_outputs,
    })
}
