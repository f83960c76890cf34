//! Cuts part of a graph out as a function.

use super::regions::Role;
use crate::tf::{Function, Node, Port};
use std::collections::{BTreeMap, BTreeSet};

pub enum Edge {
    Inside,
    /// The piece gets this value as an argument, identified by the given port.
    Argument(Port),
}

/// The nodes that some results need, up to the edges that are arguments.
pub struct Piece<'a> {
    source: &'a Function,
    classify: &'a dyn Fn(Port) -> Edge,
    results: Vec<Port>,
    nodes: BTreeSet<usize>,
    pub captures: BTreeSet<Port>,
    /// Nodes beyond the boundary that must run before the piece does.
    pub outer_controls: Vec<usize>,
}

impl<'a> Piece<'a> {
    pub fn collect(
        source: &'a Function,
        results: &[Port],
        classify: &'a dyn Fn(Port) -> Edge,
    ) -> Piece<'a> {
        let mut piece = Piece {
            source,
            classify,
            results: results.to_vec(),
            nodes: BTreeSet::new(),
            captures: BTreeSet::new(),
            outer_controls: Vec::new(),
        };
        let mut pending: Vec<_> = results.iter().map(|&port| (port, true)).collect();
        while let Some((port, is_data)) = pending.pop() {
            let node = &source.nodes[port.node];
            match classify(port) {
                Edge::Argument(outer) => {
                    // The node at the border is left out, but what it waits for still counts.
                    if outer != port {
                        piece.outer_controls.extend(&node.controls);
                    }
                    if is_data {
                        piece.captures.insert(outer);
                    } else {
                        piece.outer_controls.push(outer.node);
                    }
                }
                Edge::Inside if piece.nodes.insert(port.node) => {
                    pending.extend(node.inputs.iter().map(|&input| (input, true)));
                    pending.extend(
                        node.controls
                            .iter()
                            .map(|&control| (Port::first(control), false)),
                    );
                }
                Edge::Inside => {}
            }
        }
        piece
    }

    /// `parameters` must include all the captures.
    pub fn into_function(self, parameters: &[Port]) -> Function {
        let arguments: BTreeMap<_, _> = parameters.iter().copied().zip(0..).collect();
        let copies: BTreeMap<_, _> = self.nodes.iter().copied().zip(parameters.len()..).collect();
        let moved = |&port: &Port| match (self.classify)(port) {
            Edge::Argument(outer) => Port::first(arguments[&outer]),
            Edge::Inside => Port {
                node: copies[&port.node],
                ..port
            },
        };

        let mut nodes = Vec::new();
        for parameter in parameters {
            let name = self.source.nodes[parameter.node].name.clone();
            nodes.push(Node {
                name,
                op: "_Arg".into(),
                ..Node::default()
            });
        }
        for &index in &self.nodes {
            let mut node = self.source.nodes[index].clone();
            if self.ends_loop_part(index) {
                node.op = "RefIdentity".into();
            }
            node.inputs = node.inputs.iter().map(moved).collect();
            node.controls = node
                .controls
                .iter()
                .filter_map(|control| copies.get(control).copied())
                .collect();
            nodes.push(node);
        }
        Function {
            arity: parameters.len(),
            nodes,
            results: self.results.iter().map(moved).collect(),
            ..Function::default()
        }
    }

    /// The nodes that end a loop's condition and body only pass their input on. Those of inner loops are still needed.
    fn ends_loop_part(&self, index: usize) -> bool {
        let role = Role::of(&self.source.nodes[index]);
        matches!(role, Role::NextIteration | Role::LoopCond)
            && self.results.contains(&Port::first(index))
    }
}
