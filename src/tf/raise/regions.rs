//! Works out which loop or branch each node of a TF1 graph belongs to.
//!
//! Regions form a tree. Nodes are placed in forward order, each in the deepest region of its inputs. An Enter opens a loop
//! and the results of a Switch open two branches; an Exit's result and a Merge of two such branches go back up.

use crate::tf::{Function, Node, Port};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Switch,
    Merge,
    Enter,
    Exit,
    NextIteration,
    LoopCond,
    Identity,
    Other,
}

impl Role {
    /// The forms for reference variables act like the plain ones.
    pub fn of(node: &Node) -> Role {
        match (
            node.op.strip_prefix("Ref").unwrap_or(&node.op),
            node.inputs.len(),
        ) {
            ("Switch", 2) => Role::Switch,
            ("Merge", _) => Role::Merge,
            ("Enter", 1) => Role::Enter,
            ("Exit", 1) => Role::Exit,
            ("NextIteration", 1) => Role::NextIteration,
            ("LoopCond", 1) => Role::LoopCond,
            ("Identity", 1) => Role::Identity,
            _ => Role::Other,
        }
    }
}

const TOP: usize = 0;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Kind {
    Top,
    Loop {
        frame: String,
    },
    Branch {
        within: usize,
        pred: Port,
        side: usize,
    },
}

struct Region {
    kind: Kind,
    parent: usize,
    depth: usize,
}

pub struct Regions {
    regions: Vec<Region>,
    by_kind: FxHashMap<Kind, usize>,
    /// The needed nodes, each after its inputs.
    order: Vec<usize>,
    /// Where each node runs.
    places: Vec<usize>,
    /// Where a node's results are, for those that cross a border.
    crossings: FxHashMap<Port, usize>,
    cuts: FxHashSet<Port>,
}

impl Regions {
    pub fn find(function: &Function, roots: &[usize], is_cut: &dyn Fn(Port) -> bool) -> Regions {
        let needed = function.reachable(roots.iter().copied(), is_cut);
        let mut regions = Regions {
            regions: vec![Region {
                kind: Kind::Top,
                parent: TOP,
                depth: 0,
            }],
            by_kind: FxHashMap::default(),
            order: forward_order(function, &needed),
            places: vec![TOP; function.nodes.len()],
            crossings: FxHashMap::default(),
            cuts: function
                .nodes
                .iter()
                .flat_map(Node::sources)
                .filter(|&port| is_cut(port))
                .collect(),
        };
        for node in regions.order.clone() {
            regions.place(function, node);
        }
        regions
    }

    fn of(&self, port: Port) -> usize {
        if self.cuts.contains(&port) {
            TOP
        } else {
            self.crossings
                .get(&port)
                .copied()
                .unwrap_or(self.places[port.node])
        }
    }

    fn intern(&mut self, kind: Kind, parent: usize) -> usize {
        *self.by_kind.entry(kind).or_insert_with_key(|kind| {
            self.regions.push(Region {
                kind: kind.clone(),
                parent,
                depth: self.regions[parent].depth + 1,
            });
            self.regions.len() - 1
        })
    }

    fn place(&mut self, function: &Function, index: usize) {
        let node = &function.nodes[index];
        let within = self.deepest_source(function, node);
        self.places[index] = within;
        match Role::of(node) {
            Role::Enter => {
                let frame = node.attr("frame_name").unwrap_or_default();
                self.places[index] = self.intern(Kind::Loop { frame }, within);
            }
            Role::Exit => {
                self.crossings
                    .insert(Port::first(index), self.regions[within].parent);
            }
            Role::Switch if Role::of(&function.nodes[node.inputs[1].node]) != Role::LoopCond => {
                let pred = self.behind_identities(function, node.inputs[1]);
                for side in 0..2 {
                    let branch = self.intern(Kind::Branch { within, pred, side }, within);
                    self.crossings.insert(
                        Port {
                            node: index,
                            output: side,
                        },
                        branch,
                    );
                }
            }
            Role::Merge => {
                if let Some((outer, _)) = self.joined_branches(node) {
                    self.places[index] = outer;
                }
            }
            _ => {}
        }
    }

    fn deepest_source(&self, function: &Function, node: &Node) -> usize {
        // A control edge waits for a Switch itself, not for one of its sides.
        let of_control = |&control: &usize| match Role::of(&function.nodes[control]) {
            Role::Switch => self.places[control],
            _ => self.of(Port::first(control)),
        };
        let sources = node
            .inputs
            .iter()
            .map(|&port| self.of(port))
            .chain(node.controls.iter().map(of_control));
        sources
            .max_by_key(|&region| self.regions[region].depth)
            .unwrap_or(TOP)
    }

    /// One conditional reads its predicate through several identities.
    fn behind_identities(&self, function: &Function, port: Port) -> Port {
        let source = |port: &Port| {
            let node = &function.nodes[port.node];
            (Role::of(node) == Role::Identity && !self.cuts.contains(port)).then(|| node.inputs[0])
        };
        std::iter::successors(Some(port), source)
            .take(function.nodes.len())
            .last()
            .unwrap_or(port)
    }

    /// Where a Merge that joins the two sides of one predicate is, and that predicate.
    fn joined_branches(&self, merge: &Node) -> Option<(usize, Port)> {
        let [first, second] = merge.inputs[..] else {
            return None;
        };
        let Kind::Branch { within, pred, side } = self.regions[self.of(first)].kind else {
            return None;
        };
        let other_side = Kind::Branch {
            within,
            pred,
            side: 1 - side,
        };
        (self.regions[self.of(second)].kind == other_side).then_some((within, pred))
    }

    pub fn is_outside(&self, port: Port) -> bool {
        self.of(port) == TOP
    }

    /// Whether `node` is a Switch into an outermost conditional.
    pub fn opens_branch(&self, node: usize) -> bool {
        self.places[node] == TOP && self.crossings.contains_key(&Port { node, output: 1 })
    }

    /// 1 for a port on the true side of its predicate.
    pub fn side(&self, port: Port) -> usize {
        if let Kind::Branch { side, .. } = self.regions[self.of(port)].kind {
            side
        } else {
            0
        }
    }

    /// For each, the nodes directly inside it.
    pub fn outermost_loops(&self, function: &Function) -> Vec<Vec<usize>> {
        let mut loops = BTreeMap::<_, Vec<_>>::new();
        for &node in &self.order {
            if let Region {
                kind: Kind::Loop { .. },
                parent: TOP,
                ..
            } = self.regions[self.places[node]]
            {
                loops.entry(self.places[node]).or_default().push(node);
            }
        }
        let has_exit = |members: &Vec<usize>| {
            members
                .iter()
                .any(|&member| Role::of(&function.nodes[member]) == Role::Exit)
        };
        loops.into_values().filter(has_exit).collect()
    }

    /// For each, its predicate and its Merges. Merges belong together if their branches share a computation: having one
    /// predicate is not enough, since one conditional may feed another on the same predicate.
    pub fn outermost_conditionals(&self, function: &Function) -> Vec<(Port, Vec<usize>)> {
        let mut groups = Groups((0..function.nodes.len()).collect());
        for &node in &self.order {
            for source in function.nodes[node].predecessors() {
                let is_inside = self.places[source] != TOP && !self.is_outside(Port::first(source));
                if is_inside && !self.is_free_to_copy(function, source) {
                    groups.join(node, source);
                }
            }
        }

        let mut conditionals = BTreeMap::<_, Vec<_>>::new();
        for &index in &self.order {
            let node = &function.nodes[index];
            if Role::of(node) == Role::Merge
                && let Some((TOP, pred)) = self.joined_branches(node)
            {
                conditionals
                    .entry((groups.root(index), pred))
                    .or_default()
                    .push(index);
            }
        }
        conditionals
            .into_iter()
            .map(|((_, pred), merges)| (pred, merges))
            .collect()
    }

    /// Whether a node computes nothing, so that two conditionals may each have a copy.
    fn is_free_to_copy(&self, function: &Function, index: usize) -> bool {
        let node = &function.nodes[index];
        let is_pivot = Role::of(node) == Role::Identity
            && self.opens_branch(node.inputs[0].node)
            && node.controls.is_empty();
        is_pivot || self.opens_branch(index) || &*node.op == "Const"
    }
}

/// The needed nodes with each after its inputs, leaving aside the edges that close loops.
fn forward_order(function: &Function, needed: &[bool]) -> Vec<usize> {
    enum Step {
        Visit(usize),
        /// The node's inputs are done.
        List(usize),
    }
    let mut order = Vec::new();
    let mut seen = vec![false; needed.len()];
    let mut pending: Vec<_> = (0..needed.len()).rev().map(Step::Visit).collect();
    while let Some(step) = pending.pop() {
        match step {
            Step::List(node) => order.push(node),
            Step::Visit(node) if needed[node] && !seen[node] => {
                seen[node] = true;
                pending.push(Step::List(node));
                let is_forward =
                    |&source: &usize| Role::of(&function.nodes[source]) != Role::NextIteration;
                pending.extend(
                    function.nodes[node]
                        .predecessors()
                        .filter(is_forward)
                        .map(Step::Visit),
                );
            }
            Step::Visit(_) => {}
        }
    }
    order
}

/// Disjoint sets of nodes.
struct Groups(Vec<usize>);

impl Groups {
    fn root(&mut self, mut node: usize) -> usize {
        while self.0[node] != node {
            self.0[node] = self.0[self.0[node]];
            node = self.0[node];
        }
        node
    }

    fn join(&mut self, a: usize, b: usize) {
        let root = self.root(a);
        self.0[root] = self.root(b);
    }
}
