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
    /// Whether the file names only its inputs and outputs.
    pub omits_names: bool,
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

    pub fn is_caller(&self) -> bool {
        self.callees().next().is_some()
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

    /// For each graph, the entries that call it.
    pub fn entries_by_graph(&self) -> Vec<Vec<&Entry>> {
        let mut entries = vec![Vec::new(); self.graphs.len()];
        for entry in &self.entries {
            entries[entry.graph].push(entry);
        }
        entries
    }

    /// For each graph, how many ops run it.
    pub fn call_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.graphs.len()];
        for graph in &self.graphs {
            for id in graph.callers() {
                for (_, callee) in graph.op(id).callees() {
                    counts[callee] += 1;
                }
            }
        }
        counts
    }

    /// The same entries and metadata around other graphs.
    pub fn with_graphs(&self, graphs: Vec<Graph>) -> Module {
        Module {
            graphs,
            entries: self.entries.clone(),
            is_quantization_aware: self.is_quantization_aware,
            omits_names: self.omits_names,
            metadata: self.metadata.clone(),
            archive: self.archive.clone(),
        }
    }

    pub fn add_graph(&mut self, graph: Graph) -> usize {
        self.graphs.push(graph);
        self.graphs.len() - 1
    }

    /// Drops the graphs that no entry reaches, and puts the entries first, as the runtime expects.
    pub fn compact(&mut self) {
        let mut order = GraphOrder {
            new_indices: vec![None; self.graphs.len()],
            old_indices: Vec::new(),
        };
        for entry in &mut self.entries {
            entry.graph = order.new_index(entry.graph);
        }
        let mut unplaced: Vec<_> = self.graphs.drain(..).map(Some).collect();
        // The order grows as each kept graph names its callees.
        while let Some(&old_index) = order.old_indices.get(self.graphs.len()) {
            let mut graph = unplaced[old_index]
                .take()
                .expect("the order has each graph once");
            order.renumber_callees(&mut graph);
            self.graphs.push(graph);
        }
    }
}

/// Numbers graphs in the order in which they are first named.
struct GraphOrder {
    new_indices: Vec<Option<usize>>,
    old_indices: Vec<usize>,
}

impl GraphOrder {
    fn new_index(&mut self, old_index: usize) -> usize {
        *self.new_indices[old_index].get_or_insert_with(|| {
            self.old_indices.push(old_index);
            self.old_indices.len() - 1
        })
    }

    fn renumber_callees(&mut self, graph: &mut Graph) {
        for id in graph.callers() {
            let mut attrs = graph.op(id).attrs.clone();
            for (option, callee) in graph.op(id).callees() {
                attrs.insert(option, Attr::Int(self.new_index(callee) as i64));
            }
            graph.set_attrs(id, attrs);
        }
    }
}
