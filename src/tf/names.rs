//! Looks up the tensors of a top-level graph by name.

use super::index::NodeIndex;
use super::shapes::ShapeTrust;
use super::{Feed, Function, Port, Shape, split_tensor_name};
use crate::error::{error, printable, suggestion};
use anyhow::{Context, Result};

/// Up to this version of GraphDef, a placeholder's empty shape means an unknown rank.
const LAST_AMBIGUOUS_SCALAR_VERSION: i32 = 21;

pub struct Names<'a> {
    pub graph: &'a Function,
    indices: NodeIndex,
    /// That of the GraphDef.
    version: i32,
}

impl<'a> Names<'a> {
    pub fn new(graph: &'a Function, version: i32) -> Self {
        let mut indices = NodeIndex::with_capacity(graph.nodes.len());
        for position in 0..graph.nodes.len() {
            indices.add(&graph.nodes, position);
        }
        Names {
            graph,
            indices,
            version,
        }
    }

    pub fn find(&self, name: &str) -> Option<Port> {
        let (node, output) = split_tensor_name(name);
        Some(Port {
            node: self.indices.find(&self.graph.nodes, node)?,
            output,
        })
    }

    pub fn port(&self, name: &str) -> Result<Port> {
        self.find(name).with_context(|| {
            let (node, _) = split_tensor_name(name);
            let hint = suggestion(node, self.graph.nodes.iter().map(|own| &*own.name));
            format!("the graph has no node '{}'{hint}", printable(node))
        })
    }

    /// For a name that the user has given with `flag`.
    pub fn flag_port(&self, flag: &str, name: &str) -> Result<Port> {
        let advice = "`tf2lite inspect` lists the model's inputs and outputs";
        self.port(name)
            .map_err(|cause| error!(InvalidOptions, "{flag}: {cause}\n{advice}"))
    }

    /// The tensor as an input, with the type that it declares if it is a placeholder.
    pub fn feed(&self, name: &str, port: Port) -> Result<Feed> {
        let node = &self.graph.nodes[port.node];
        let mut feed = Feed {
            name: name.into(),
            port,
            dtype: None,
            shape: None,
            shape_trust: ShapeTrust::Sizes,
        };
        if node.op.starts_with("Placeholder") {
            let in_node = || format!("input '{}'", printable(&node.name));
            let shape: Shape = node
                .optional_attr("shape")
                .with_context(in_node)?
                .unwrap_or_default();
            let is_ambiguous = (1..=LAST_AMBIGUOUS_SCALAR_VERSION).contains(&self.version)
                && shape.0 == Some(vec![]);
            feed.shape = Some(if is_ambiguous { Shape(None) } else { shape });
            feed.dtype = Some(node.attr("dtype").with_context(in_node)?);
        }
        Ok(feed)
    }
}
