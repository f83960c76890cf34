//! A whole model: its graphs, and which of them an app can call.

use super::{Attr, Graph, Op};
use crate::schema::keys::{BODY_SUBGRAPH_INDEX, COND_SUBGRAPH_INDEX};
use bytes::Bytes;

#[derive(Clone, Default)]
pub struct Module {
    pub graphs: Vec<Graph>,
    pub entries: Vec<Entry>,
    /// Whether the model was trained for quantization, so that its weights may lie on a grid.
    pub is_quantization_aware: bool,
    /// Named blobs that a file carries for other software.
    pub metadata: Vec<(String, Bytes)>,
    /// A zip archive that follows the model in its file.
    pub archive: Option<Bytes>,
}

/// A graph that an app calls, with a name for each of its inputs and results.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The signature key; a frozen graph has none.
    pub key: Option<String>,
    pub graph: usize,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

impl Op {
    /// The indices of a WHILE's condition and body.
    pub fn loop_parts(&self) -> [usize; 2] {
        [COND_SUBGRAPH_INDEX, BODY_SUBGRAPH_INDEX].map(|key| self.attrs.get(key) as usize)
    }

    /// The graphs that this op runs, with the option that names each.
    pub fn callees(&self) -> impl Iterator<Item = (&'static str, usize)> {
        self.attrs.iter().filter_map(|(name, attr)| match attr {
            Attr::Int(index) if name.ends_with("subgraph_index") => Some((name, *index as usize)),
            _ => None,
        })
    }
}

impl Module {
    /// The name of the one input that every entry has, if there are no others.
    pub fn only_input(&self) -> Option<&str> {
        let mut names = self.entries.iter().flat_map(|entry| &entry.inputs);
        names
            .next()
            .filter(|first| names.all(|name| name == *first))
            .map(String::as_str)
    }

    pub fn add_graph(&mut self, graph: Graph) -> usize {
        self.graphs.push(graph);
        self.graphs.len() - 1
    }

    /// Drops the graphs that no entry reaches, and puts the entries first, as the runtime expects.
    pub fn compact(&mut self) {
        let mut renumbered = vec![None; self.graphs.len()];
        let mut order = Vec::new();
        let mut number = |graph: usize, order: &mut Vec<usize>| {
            *renumbered[graph].get_or_insert_with(|| {
                order.push(graph);
                order.len() - 1
            })
        };
        self.entries
            .iter_mut()
            .for_each(|entry| entry.graph = number(entry.graph, &mut order));
        let mut kept = Vec::new();
        while let Some(&index) = order.get(kept.len()) {
            let mut graph = std::mem::replace(&mut self.graphs[index], Graph::new(""));
            let callers: Vec<_> = graph
                .op_ids()
                .filter(|&id| graph.op(id).callees().next().is_some())
                .collect();
            for id in callers {
                let mut attrs = graph.op(id).attrs.clone();
                for (option, callee) in graph.op(id).callees() {
                    attrs.insert(option, Attr::Int(number(callee, &mut order) as i64));
                }
                graph.set_attrs(id, attrs);
            }
            kept.push(graph);
        }
        self.graphs = kept;
    }
}
