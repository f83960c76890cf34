//! Turns the names by which nodes refer to each other into indices.

use super::index::NodeIndex;
use super::library::Library;
use super::{Node, Port, proto, split_tensor_name};
use crate::error::printable;
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub struct Resolver<'a> {
    /// One for each argument, then the others.
    pub nodes: Vec<Node>,
    indices: NodeIndex,
    /// A node may share its name with an argument; a bare name then means the argument.
    arguments: FxHashMap<Arc<str>, usize>,
    library: &'a Library,
}

impl<'a> Resolver<'a> {
    /// Makes the nodes, and connects them.
    pub fn new(
        arguments: &[proto::ArgDef],
        definitions: Vec<proto::Node>,
        library: &'a Library,
    ) -> Result<Self> {
        let mut resolver = Resolver {
            nodes: Vec::with_capacity(arguments.len() + definitions.len()),
            indices: NodeIndex::with_capacity(definitions.len()),
            arguments: FxHashMap::default(),
            library,
        };
        for argument in arguments {
            let name: Arc<str> = argument.name.as_str().into();
            resolver
                .arguments
                .insert(name.clone(), resolver.nodes.len());
            resolver.nodes.push(Node {
                name,
                op: "_Arg".into(),
                ..Node::default()
            });
        }

        let mut input_names = Vec::with_capacity(definitions.len());
        for definition in definitions {
            let name: Arc<str> = definition.name.into();
            let is_new = resolver.indices.find(&resolver.nodes, &name).is_none();
            ensure!(is_new, "two nodes are named '{}'", printable(&name));
            resolver.nodes.push(Node {
                name,
                op: definition.op.into(),
                attrs: definition.attr,
                ..Node::default()
            });
            resolver
                .indices
                .add(&resolver.nodes, resolver.nodes.len() - 1);
            input_names.push(definition.input);
        }

        for (index, names) in (arguments.len()..).zip(input_names) {
            for name in names {
                if let Err(error) = resolver.connect(index, &name) {
                    resolver.nodes[index].defect = Some(printable(&format!("{error:#}")));
                }
            }
        }
        Ok(resolver)
    }

    /// `^node` is a control edge.
    fn connect(&mut self, reader: usize, name: &str) -> Result<()> {
        if let Some(name) = name.strip_prefix('^') {
            let control = self.node(name)?;
            self.nodes[reader].controls.push(control);
        } else {
            let input = self.port(name)?;
            self.nodes[reader].inputs.push(input);
        }
        Ok(())
    }

    pub fn node(&self, name: &str) -> Result<usize> {
        let found = self.indices.find(&self.nodes, name);
        found
            .or_else(|| self.arguments.get(name).copied())
            .with_context(|| format!("it reads '{name}', but no node has that name"))
    }

    /// Resolves `node`, `node:index` or `node:result:index`.
    pub fn port(&self, name: &str) -> Result<Port> {
        let (head, index) = split_tensor_name(name);
        let Some((node, result)) = head.split_once(':') else {
            let node = match self.arguments.get(head) {
                Some(&argument) => argument,
                None => self.node(head)?,
            };
            return Ok(Port {
                node,
                output: index,
            });
        };
        let node = self.node(node)?;
        let Some(offset) = self.library.result_offset(&self.nodes[node], result) else {
            bail!(
                "it reads '{name}', but {} has no result '{result}'",
                self.nodes[node].op
            );
        };
        Ok(Port {
            node,
            output: offset.saturating_add(index),
        })
    }
}
