//! What a model holds, told without converting it.

use super::library::Library;
use super::meta_graph::{self, Opened};
use super::{Function, Located, signature};
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::sync::Arc;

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
    let Opened {
        meta,
        root,
        library,
    } = meta_graph::open(located, tags)?;
    let keys = meta.signature_def.into_iter().map(|entry| entry.key);
    let mut outline = Outline {
        signature_keys: keys.filter(|key| !key.starts_with("__")).collect(),
        ..Outline::default()
    };
    if outline.signature_keys.is_empty() {
        let placeholders = root.nodes.iter().filter(|node| node.is_placeholder());
        outline.likely_inputs = placeholders.map(|node| node.name.to_string()).collect();
        outline.likely_outputs = signature::final_nodes(&root)
            .into_iter()
            .map(|(_, node)| node.name.to_string())
            .collect();
    }
    outline.ops = count_ops(root, &library);
    Ok(outline)
}

fn count_ops(root: Function, library: &Library) -> BTreeMap<String, usize> {
    let mut ops = BTreeMap::new();
    let mut seen = FxHashSet::default();
    let mut pending = vec![Arc::new(root)];
    while let Some(function) = pending.pop() {
        for node in &function.nodes[function.arity..] {
            *ops.entry(node.op.to_string()).or_default() += 1;
            for name in node.possible_callees() {
                let saves_or_restores = name.contains("__traced_");
                if library.has_function(name) && !saves_or_restores && seen.insert(name.to_string())
                {
                    pending.extend(library.function(name).ok());
                }
            }
        }
    }
    ops
}
