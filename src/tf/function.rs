//! A TensorFlow graph or function, with its edges resolved from names to indices.

use super::attr::{self, FromAttr, FunctionRef};
use super::library::Library;
use super::proto::attr_value::Value;
use super::proto::{self, AttrEntry};
use super::resolver::Resolver;
use super::text;
use anyhow::{Context, Result};
use prost::Message;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// One result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port {
    pub node: usize,
    pub output: usize,
}

impl Port {
    pub fn first(node: usize) -> Port {
        Port { node, output: 0 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: Arc<str>,
    pub op: Arc<str>,
    pub inputs: Vec<Port>,
    /// Nodes that must run first.
    pub controls: Vec<usize>,
    pub attrs: Vec<AttrEntry>,
    /// Why an input could not be resolved. It matters only if the node is needed.
    pub defect: Option<String>,
}

impl Node {
    pub fn attr<T: FromAttr>(&self, name: &str) -> Result<T> {
        attr::require(&self.attrs, name)
    }

    pub fn optional_attr<T: FromAttr>(&self, name: &str) -> Result<Option<T>> {
        attr::find(&self.attrs, name)
    }

    pub fn is_placeholder(&self) -> bool {
        matches!(&*self.op, "Placeholder" | "PlaceholderV2")
    }

    pub fn is_variable(&self) -> bool {
        matches!(&*self.op, "VarHandleOp" | "Variable" | "VariableV2")
    }

    /// What identifies the variable or table that this node stands for.
    pub fn resource_name(&self) -> String {
        let shared = self.optional_attr::<String>("shared_name").ok().flatten();
        shared
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| self.name.to_string())
    }

    /// Its inputs, and the first result of each node that must run before it.
    pub fn sources(&self) -> impl Iterator<Item = Port> {
        self.inputs
            .iter()
            .copied()
            .chain(self.controls.iter().copied().map(Port::first))
    }

    /// The functions that it may call: those in its attributes, and one that has its op's name.
    pub(super) fn possible_callees(&self) -> impl Iterator<Item = &str> {
        let references = self.attrs.iter().flat_map(|entry| match entry.raw() {
            Some(Value::Func(reference)) => std::slice::from_ref(reference),
            Some(Value::List(list)) => &list.func,
            _ => &[],
        });
        references
            .map(|reference| reference.name.as_str())
            .chain([&*self.op])
    }

    /// Every node that this one depends on.
    pub fn predecessors(&self) -> impl Iterator<Item = usize> {
        self.sources().map(|port| port.node)
    }
}

/// The first `arity` nodes stand for the arguments. A top-level graph has neither arguments nor results.
#[derive(Clone, Debug, Default)]
pub struct Function {
    pub name: String,
    pub arity: usize,
    pub nodes: Vec<Node>,
    pub results: Vec<Port>,
    /// Nodes that must run although no result needs them.
    pub effects: Vec<usize>,
    pub attrs: Vec<AttrEntry>,
}

impl Function {
    pub fn from_graph(nodes: Vec<proto::Node>, library: &Library) -> Result<Function> {
        let resolver = Resolver::new(&[], nodes, library)?;
        Ok(Function {
            nodes: resolver.nodes,
            ..Function::default()
        })
    }

    pub fn from_proto(function: proto::Function, library: &Library) -> Result<Function> {
        let signature = function.signature.unwrap_or_default();
        let resolver = Resolver::new(&signature.input_arg, function.node_def, library)?;

        let mut effects: Vec<_> = function
            .control_ret
            .iter()
            .map(|entry| resolver.node(&entry.value))
            .collect::<Result<_>>()?;
        // The order of a map in a file is arbitrary, and must not reach the output.
        effects.sort_unstable();

        let returned: FxHashMap<_, _> = function
            .ret
            .iter()
            .map(|entry| (&entry.key, &entry.value))
            .collect();
        let mut results = Vec::new();
        for result in &signature.output_arg {
            let tensor = returned
                .get(&result.name)
                .with_context(|| format!("result '{}' is not set", result.name))?;
            results.push(resolver.port(tensor)?);
        }
        Ok(Function {
            name: signature.name,
            arity: signature.input_arg.len(),
            nodes: resolver.nodes,
            results,
            effects,
            attrs: function.attr,
        })
    }

    /// What the function says that it implements: stored as a name with attributes, as their text form or as a name.
    pub fn annotation(&self) -> Option<FunctionRef> {
        let entry = self
            .attrs
            .iter()
            .rfind(|entry| entry.key == "_implements")?;
        if let Ok(annotation) = entry.parse() {
            return Some(annotation);
        }
        let name: String = entry.parse().ok()?;
        Some(annotation_in_text(&name).unwrap_or(FunctionRef {
            name,
            attr: Vec::new(),
        }))
    }

    /// The nodes that a call has to run.
    pub fn roots(&self) -> Vec<usize> {
        self.results
            .iter()
            .map(|port| port.node)
            .chain(self.effects.iter().copied())
            .collect()
    }

    /// Marks `roots` and every node that they depend on, without following the edges that `is_cut`.
    pub fn reachable(
        &self,
        roots: impl IntoIterator<Item = usize>,
        is_cut: impl Fn(Port) -> bool,
    ) -> Vec<bool> {
        let mut reached = vec![false; self.nodes.len()];
        let mut pending: Vec<_> = roots.into_iter().collect();
        while let Some(index) = pending.pop() {
            if !reached[index] {
                reached[index] = true;
                pending.extend(
                    self.nodes[index]
                        .sources()
                        .filter(|&port| !is_cut(port))
                        .map(|port| port.node),
                );
            }
        }
        reached
    }
}

fn annotation_in_text(text: &str) -> Option<FunctionRef> {
    let binary = text::to_binary(text.as_bytes(), &text::NAMEATTRLIST).ok()?;
    FunctionRef::decode(&binary[..])
        .ok()
        .filter(|annotation| !annotation.name.is_empty())
}

/// Splits `node:3` into its parts; a bare name means output 0.
pub fn split_tensor_name(name: &str) -> (&str, usize) {
    name.rsplit_once(':')
        .and_then(|(node, output)| Some((node, output.parse().ok()?)))
        .unwrap_or((name, 0))
}
