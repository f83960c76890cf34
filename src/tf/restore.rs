//! Finds each variable's checkpoint entry by following the model's restore op: names alone do not tell.

use super::library::Library;
use super::{Function, FunctionRef, Port};
use crate::tensor::{Span, Tensor};
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// Restore functions call each other only a level or two deep.
const MAX_DEPTH: usize = 4;

#[derive(Clone)]
pub struct SavedAs {
    pub key: String,
    /// Which part of the entry a partitioned variable holds; empty for all of it.
    slice: String,
}

impl SavedAs {
    /// A slice reads like `200 3 0,100:-`: the whole shape, then `start,length` or `-` per axis.
    pub fn select(&self, whole: Tensor) -> Result<Tensor> {
        let Some((_, axes)) = self.slice.rsplit_once(' ') else {
            return Ok(whole);
        };
        let spans: Option<Vec<_>> = axes
            .split(':')
            .zip(whole.shape())
            .map(|(text, &extent)| span(text, extent))
            .collect();
        let spans = spans.filter(|spans| spans.len() == whole.rank());
        let spans = spans
            .with_context(|| format!("the slice '{}' does not fit '{}'", self.slice, self.key))?;
        Ok(whole.sliced(&spans))
    }
}

fn span(text: &str, extent: usize) -> Option<Span> {
    let Some((start, len)) = text.split_once(',') else {
        return Some(Span::run(0, extent));
    };
    let span = Span::run(start.parse().ok()?, len.parse().ok()?);
    (span.start.saturating_add(span.len) <= extent).then_some(span)
}

/// What follows a table's name, for its keys and for its values.
pub const TABLE_PARTS: [&str; 2] = [":keys", ":values"];

/// By the variable's resource name.
pub type Bindings = FxHashMap<String, SavedAs>;

/// What a tensor of the restore op stands for.
#[derive(Clone)]
enum Meaning {
    Variable(String),
    Saved(SavedAs),
    Other,
}

pub fn bindings(root: &Function, restore_op: usize, library: &Library) -> Result<Bindings> {
    let mut bindings = Bindings::default();
    let mut tracer = Tracer::new(root, Vec::new(), library);
    tracer.scan(&root.reachable([restore_op], |_| false), 0, &mut bindings)?;
    // In a TF1 graph, a variable that starts as a copy of another goes its own way in training.
    if &*root.nodes[restore_op].op == "StatefulPartitionedCall" {
        tracer.bind_originals(&mut bindings)?;
    }
    Ok(bindings)
}

struct Tracer<'a> {
    function: &'a Function,
    arguments: Vec<Meaning>,
    library: &'a Library,
    string_lists: FxHashMap<usize, Tensor>,
}

impl<'a> Tracer<'a> {
    fn new(function: &'a Function, arguments: Vec<Meaning>, library: &'a Library) -> Self {
        Tracer {
            function,
            arguments,
            library,
            string_lists: FxHashMap::default(),
        }
    }

    /// Binds the variables that are assigned by the nodes marked in `runs`, and by their callees.
    fn scan(&mut self, runs: &[bool], depth: usize, bindings: &mut Bindings) -> Result<()> {
        let running = self
            .function
            .nodes
            .iter()
            .zip(runs)
            .filter(|(_, runs)| **runs);
        for (node, _) in running {
            match (&*node.op, &node.inputs[..]) {
                ("Assign" | "AssignVariableOp", &[target, value]) => {
                    if let (Meaning::Variable(name), Meaning::Saved(saved)) =
                        (self.trace(target)?, self.trace(value)?)
                    {
                        bindings.insert(name, saved);
                    }
                }
                ("LookupTableImportV2", &[table, keys, values]) => {
                    for (part, port) in TABLE_PARTS.into_iter().zip([keys, values]) {
                        if let (Meaning::Variable(name), Meaning::Saved(saved)) =
                            (self.trace(table)?, self.trace(port)?)
                        {
                            bindings.insert(name + part, saved);
                        }
                    }
                }
                ("PartitionedCall" | "StatefulPartitionedCall", inputs) if depth < MAX_DEPTH => {
                    let callee = self
                        .library
                        .function(&node.attr::<FunctionRef>("f")?.name)?;
                    let arguments = inputs
                        .iter()
                        .map(|&port| self.trace(port))
                        .collect::<Result<_>>()?;
                    let all_nodes = vec![true; callee.nodes.len()];
                    Tracer::new(&callee, arguments, self.library).scan(
                        &all_nodes,
                        depth + 1,
                        bindings,
                    )?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A wrapper, such as a Keras 3 variable, is exported as a copy of the variable that it wraps. Only the copy is
    /// restored, and only the original is used.
    fn bind_originals(&mut self, bindings: &mut Bindings) -> Result<()> {
        let nodes = &self.function.nodes;
        for assignment in nodes.iter().filter(|node| &*node.op == "AssignVariableOp") {
            if let &[copy, value] = &assignment.inputs[..]
                && let ("ReadVariableOp", &[original]) =
                    (&*nodes[value.node].op, &nodes[value.node].inputs[..])
                && let (Meaning::Variable(copy), Meaning::Variable(original)) =
                    (self.trace(copy)?, self.trace(original)?)
                && let Some(saved) = bindings.get(&copy).cloned()
            {
                bindings.entry(original).or_insert(saved);
            }
        }
        Ok(())
    }

    /// Follows a tensor back to its source. A graph may have a cycle, so the steps are counted.
    fn trace(&mut self, mut port: Port) -> Result<Meaning> {
        let nodes = &self.function.nodes;
        for _ in 0..nodes.len() {
            let node = &nodes[port.node];
            match (&*node.op, &node.inputs[..]) {
                ("_Arg", _) => {
                    return Ok(self
                        .arguments
                        .get(port.node)
                        .cloned()
                        .unwrap_or(Meaning::Other));
                }
                // A cast or reshape is made up for when the value is fitted to its variable.
                ("Identity" | "Cast" | "Reshape", &[source, ..]) => port = source,
                ("RestoreV2", &[_, keys, slices]) => {
                    let key = self.string(keys, port.output)?;
                    let slice = self.string(slices, port.output)?;
                    return Ok(Meaning::Saved(SavedAs { key, slice }));
                }
                _ if node.is_variable() || node.op.starts_with("Mutable") => {
                    return Ok(Meaning::Variable(node.resource_name()));
                }
                _ => break,
            }
        }
        Ok(Meaning::Other)
    }

    fn string(&mut self, list: Port, index: usize) -> Result<String> {
        let node = &self.function.nodes[list.node];
        let constant = match self.string_lists.entry(list.node) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(
                node.attr("value")
                    .with_context(|| format!("node '{}'", node.name))?,
            ),
        };
        let string = constant
            .strings()
            .get(index)
            .with_context(|| format!("node '{}' lists too few checkpoint entries", node.name))?;
        Ok(String::from_utf8_lossy(string).into_owned())
    }
}
