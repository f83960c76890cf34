//! A TensorFlow graph or function, with its edges resolved from names to indices.

use super::attr::{self, FromAttr, FunctionRef};
use super::library::Library;
use super::proto::{self, AttrEntry};
use super::text;
use crate::error::printable;
use anyhow::{Context, Result, anyhow, bail, ensure};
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

    /// Every node that this one depends on.
    pub fn predecessors(&self) -> impl Iterator<Item = usize> {
        self.inputs
            .iter()
            .map(|port| port.node)
            .chain(self.controls.iter().copied())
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
        let mut resolver = Resolver::new(&[], nodes, library)?;
        resolver.connect();
        Ok(Function {
            nodes: resolver.nodes,
            ..Function::default()
        })
    }

    pub fn from_proto(function: proto::Function, library: &Library) -> Result<Function> {
        let signature = function.signature.unwrap_or_default();
        let mut resolver = Resolver::new(&signature.input_arg, function.node_def, library)?;
        resolver.connect();
        let returned: FxHashMap<_, _> = function
            .ret
            .iter()
            .map(|entry| (&entry.key, &entry.value))
            .collect();
        let results = signature.output_arg.iter().map(|result| {
            resolver.port(
                returned
                    .get(&result.name)
                    .with_context(|| format!("result '{}' is not set", result.name))?,
            )
        });
        let mut effects: Vec<_> = function
            .control_ret
            .iter()
            .map(|entry| resolver.node(&entry.value))
            .collect::<Result<_>>()?;
        // The order of a map in a file is arbitrary, and must not reach the output.
        effects.sort_unstable();
        Ok(Function {
            results: results.collect::<Result<_>>()?,
            name: signature.name,
            arity: signature.input_arg.len(),
            nodes: resolver.nodes,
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
        entry.parse().ok().or_else(|| {
            let name: String = entry.parse().ok()?;
            let binary = text::to_binary(name.as_bytes(), &text::NAMEATTRLIST).ok();
            let parsed = binary
                .and_then(|binary| FunctionRef::decode(&binary[..]).ok())
                .filter(|parsed| !parsed.name.is_empty());
            Some(parsed.unwrap_or(FunctionRef {
                name,
                attr: Vec::new(),
            }))
        })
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
            if !std::mem::replace(&mut reached[index], true) {
                let node = &self.nodes[index];
                let sources = node
                    .inputs
                    .iter()
                    .copied()
                    .chain(node.controls.iter().map(|&node| Port::first(node)));
                pending.extend(sources.filter(|&port| !is_cut(port)).map(|port| port.node));
            }
        }
        reached
    }
}

/// Splits `node:3` into its parts; a bare name means output 0.
pub fn split_tensor_name(name: &str) -> (&str, usize) {
    name.rsplit_once(':')
        .and_then(|(node, output)| Some((node, output.parse().ok()?)))
        .unwrap_or((name, 0))
}

struct Resolver<'a> {
    nodes: Vec<Node>,
    input_names: Vec<Vec<String>>,
    indices: FxHashMap<Arc<str>, usize>,
    /// A node may share its name with an argument; a bare name then means the argument.
    arguments: FxHashMap<Arc<str>, usize>,
    library: &'a Library,
}

impl<'a> Resolver<'a> {
    fn new(
        arguments: &[proto::ArgDef],
        definitions: Vec<proto::Node>,
        library: &'a Library,
    ) -> Result<Self> {
        let argument = |arg: &proto::ArgDef| Node {
            name: arg.name.as_str().into(),
            op: "_Arg".into(),
            ..Node::default()
        };
        let mut nodes: Vec<_> = arguments.iter().map(argument).collect();
        let arguments = nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (node.name.clone(), index))
            .collect();
        let mut input_names = vec![Vec::new(); nodes.len()];
        let mut indices =
            FxHashMap::with_capacity_and_hasher(definitions.len(), Default::default());
        nodes.reserve(definitions.len());
        for proto::Node {
            name,
            op,
            input,
            attr,
        } in definitions
        {
            let name: Arc<str> = name.into();
            ensure!(
                indices.insert(name.clone(), nodes.len()).is_none(),
                "two nodes are named '{}'",
                printable(&name)
            );
            nodes.push(Node {
                name,
                op: op.into(),
                attrs: attr,
                ..Node::default()
            });
            input_names.push(input);
        }
        Ok(Resolver {
            nodes,
            input_names,
            indices,
            arguments,
            library,
        })
    }

    fn connect(&mut self) {
        for (index, names) in std::mem::take(&mut self.input_names)
            .into_iter()
            .enumerate()
        {
            for name in names {
                let connected = match name.strip_prefix('^') {
                    Some(name) => self
                        .node(name)
                        .map(|node| self.nodes[index].controls.push(node)),
                    None => self
                        .port(&name)
                        .map(|port| self.nodes[index].inputs.push(port)),
                };
                if let Err(error) = connected {
                    self.nodes[index].defect = Some(printable(&format!("{error:#}")));
                }
            }
        }
    }

    fn node(&self, name: &str) -> Result<usize> {
        let found = self.indices.get(name).or_else(|| self.arguments.get(name));
        found
            .copied()
            .ok_or_else(|| anyhow!("it reads '{name}', but no node has that name"))
    }

    /// Resolves `node`, `node:index` or `node:result:index`.
    fn port(&self, name: &str) -> Result<Port> {
        let (head, index) = split_tensor_name(name);
        let Some((node, result)) = head.split_once(':') else {
            let node = self
                .arguments
                .get(head)
                .copied()
                .map_or_else(|| self.node(head), Ok)?;
            return Ok(Port {
                node,
                output: index,
            });
        };
        let node = self.node(node)?;
        match self.library.result_offset(&self.nodes[node], result) {
            Some(offset) => Ok(Port {
                node,
                output: offset.saturating_add(index),
            }),
            None => bail!(
                "it reads '{name}', but {} has no result '{result}'",
                self.nodes[node].op
            ),
        }
    }
}
