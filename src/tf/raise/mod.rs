//! Raises TF1 control flow, which is dataflow through Switch and Merge, to If and While nodes that call functions.
//!
//! Only the outermost constructs of a function are raised at a time; the functions cut out are then raised in turn.
//! Nodes keep their indices: a Merge or an Exit becomes an identity of the node that replaces its construct.

mod extract;
mod regions;

use super::library::Library;
use super::proto::attr_value::Value;
use super::proto::{AttrEntry, Tensor};
use super::{Function, FunctionRef, Node, Port};
use anyhow::{Context, Result, ensure};
use extract::{Edge, Piece};
use regions::{Regions, Role};
use std::collections::BTreeSet;

/// Raising recurses once per level, and copies what is nested each time.
const MAX_NESTING: usize = 100;

pub fn has_dataflow_control(function: &Function) -> bool {
    function
        .nodes
        .iter()
        .any(|node| matches!(Role::of(node), Role::Merge | Role::Exit))
}

/// Raises what `roots` need, without following the edges that `is_cut`.
pub fn raise(
    function: &mut Function,
    roots: &[usize],
    is_cut: &dyn Fn(Port) -> bool,
    library: &Library,
) -> Result<()> {
    raise_at(function, roots, is_cut, library, 0)
}

/// Raises what a function's results and effects need.
pub fn raise_function(function: &mut Function, library: &Library) -> Result<()> {
    raise_at(function, &function.roots(), &|_| false, library, 0)
}

fn raise_at(
    function: &mut Function,
    roots: &[usize],
    is_cut: &dyn Fn(Port) -> bool,
    library: &Library,
    depth: usize,
) -> Result<()> {
    if !has_dataflow_control(function) {
        return Ok(());
    }
    ensure!(
        depth < MAX_NESTING,
        "loops and conditionals nest past the limit of {MAX_NESTING} levels"
    );
    let regions = Regions::find(function, roots, is_cut);
    let raiser = Raiser {
        function,
        regions: &regions,
        library,
        depth,
    };
    let loops = regions
        .outermost_loops(function)
        .into_iter()
        .map(|members| raiser.raise_loop(&members));
    let conditionals = regions
        .outermost_conditionals(function)
        .into_iter()
        .map(|(pred, merges)| raiser.raise_conditional(pred, &merges));
    for Raised { node, readers } in loops.chain(conditionals).collect::<Result<Vec<_>>>()? {
        for (reader, outputs) in readers {
            let inputs = outputs
                .into_iter()
                .map(|output| Port {
                    node: function.nodes.len(),
                    output,
                })
                .collect();
            function.nodes[reader] = Node {
                name: function.nodes[reader].name.clone(),
                op: "IdentityN".into(),
                inputs,
                ..Node::default()
            };
        }
        function.nodes.push(node);
    }
    Ok(())
}

struct Raised {
    node: Node,
    /// The nodes that it replaces, and which of its results each one gives.
    readers: Vec<(usize, Vec<usize>)>,
}

struct Raiser<'a> {
    function: &'a Function,
    regions: &'a Regions,
    library: &'a Library,
    depth: usize,
}

impl Raiser<'_> {
    fn define(&self, attr: &str, mut function: Function) -> Result<AttrEntry> {
        let roots = function.roots();
        raise_at(
            &mut function,
            &roots,
            &|_| false,
            self.library,
            self.depth + 1,
        )?;
        let name = self.library.define_anonymous(function);
        Ok(AttrEntry::new(
            attr,
            Value::Func(FunctionRef {
                name,
                attr: Vec::new(),
            }),
        ))
    }

    fn input(&self, node: usize) -> Result<Port> {
        let node = &self.function.nodes[node];
        node.inputs
            .first()
            .copied()
            .with_context(|| format!("node '{}' has no input", node.name))
    }

    /// `members` are the nodes directly inside one loop.
    fn raise_loop(&self, members: &[usize]) -> Result<Raised> {
        let nodes = &self.function.nodes;
        let with_role = |role| {
            members
                .iter()
                .copied()
                .filter(move |&member| Role::of(&nodes[member]) == role)
        };
        let name = nodes[members[0]].name.clone();
        let condition = with_role(Role::LoopCond)
            .next()
            .with_context(|| format!("the loop at '{name}' has no LoopCond"))?;
        let source = |merge: usize, role| {
            nodes[merge]
                .inputs
                .iter()
                .map(|port| port.node)
                .find(|&node| Role::of(&nodes[node]) == role)
        };
        let carried: Vec<_> = with_role(Role::Merge)
            .filter_map(|merge| {
                Some((
                    merge,
                    source(merge, Role::Enter)?,
                    source(merge, Role::NextIteration)?,
                ))
            })
            .collect();
        let invariants: Vec<_> = with_role(Role::Enter)
            .filter(|enter| carried.iter().all(|variable| variable.1 != *enter))
            .collect();
        let parameters: Vec<_> = carried
            .iter()
            .map(|variable| variable.0)
            .chain(invariants.iter().copied())
            .map(Port::first)
            .collect();

        let variable_of = |node: usize| {
            let is_switch = Role::of(&nodes[node]) == Role::Switch
                && nodes[node].inputs.get(1) == Some(&Port::first(condition));
            let port = if is_switch {
                nodes[node].inputs[0]
            } else {
                Port::first(node)
            };
            parameters.iter().position(|parameter| *parameter == port)
        };
        let classify = |port: Port| match variable_of(port.node) {
            Some(variable) => Edge::Argument(parameters[variable]),
            None => Edge::Inside,
        };
        let nexts = carried.iter().map(|variable| Port::first(variable.2));
        let results: Vec<_> = nexts
            .chain(invariants.iter().copied().map(Port::first))
            .collect();
        let cut_out = |results: &[Port]| {
            Piece::collect(self.function, results, &classify).into_function(&parameters)
        };
        let attrs = vec![
            self.define("cond", cut_out(&[Port::first(condition)]))?,
            self.define("body", cut_out(&results))?,
        ];

        let enters: Vec<_> = carried
            .iter()
            .map(|variable| variable.1)
            .chain(invariants)
            .collect();
        let inputs = enters
            .iter()
            .map(|&enter| self.input(enter))
            .collect::<Result<_>>()?;
        let controls = enters
            .iter()
            .flat_map(|&enter| nodes[enter].controls.clone())
            .collect();
        let reader = |exit: usize| {
            let variable = variable_of(self.input(exit)?.node);
            Ok((
                exit,
                vec![variable.with_context(|| {
                    format!("node '{}' does not leave a loop variable", nodes[exit].name)
                })?],
            ))
        };
        let readers = with_role(Role::Exit).map(reader).collect::<Result<_>>()?;
        Ok(Raised {
            node: Node {
                name: scope_of(&nodes[condition].name).into(),
                op: "While".into(),
                inputs,
                controls,
                attrs,
                defect: None,
            },
            readers,
        })
    }

    /// Each Merge gives two results: its value, and the position of the input that the value came from.
    fn raise_conditional(&self, pred: Port, merges: &[usize]) -> Result<Raised> {
        let nodes = &self.function.nodes;
        let classify = |port: Port| match &nodes[port.node] {
            _ if self.regions.is_outside(port) => Edge::Argument(port),
            node if self.regions.opens_branch(port.node) => Edge::Argument(node.inputs[0]),
            _ => Edge::Inside,
        };
        let positions = |side| {
            merges
                .iter()
                .map(|&merge| usize::from(self.regions.side(nodes[merge].inputs[1]) == side))
                .collect::<Vec<_>>()
        };
        let results = |side| {
            merges
                .iter()
                .zip(positions(side))
                .map(|(&merge, position)| nodes[merge].inputs[position])
                .collect::<Vec<_>>()
        };
        let pieces = [0, 1].map(|side| Piece::collect(self.function, &results(side), &classify));
        let captured: BTreeSet<_> = pieces
            .iter()
            .flat_map(|piece| &piece.captures)
            .copied()
            .collect();
        let parameters: Vec<_> = captured.into_iter().collect();
        let controls = pieces
            .iter()
            .flat_map(|piece| &piece.outer_controls)
            .chain(merges.iter().flat_map(|&merge| &nodes[merge].controls));
        let controls = controls
            .copied()
            .filter(|&node| self.regions.is_outside(Port::first(node)))
            .collect();

        let mut attrs = Vec::new();
        for (side, (piece, attr)) in pieces
            .into_iter()
            .zip(["else_branch", "then_branch"])
            .enumerate()
        {
            let mut branch = piece.into_function(&parameters);
            for position in positions(side) {
                branch.results.push(Port::first(branch.nodes.len()));
                branch.nodes.push(integer_constant(position as i32));
            }
            attrs.push(self.define(attr, branch)?);
        }
        let (name, inputs) = (
            scope_of(&nodes[merges[0]].name).into(),
            [vec![pred], parameters].concat(),
        );
        let readers = merges
            .iter()
            .enumerate()
            .map(|(index, &merge)| (merge, vec![index, merges.len() + index]))
            .collect();
        Ok(Raised {
            node: Node {
                name,
                op: "If".into(),
                inputs,
                controls,
                attrs,
                defect: None,
            },
            readers,
        })
    }
}

fn scope_of(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(scope, _)| scope)
}

fn integer_constant(value: i32) -> Node {
    let tensor = Tensor {
        dtype: super::proto::DataType::DtInt32.into(),
        int_val: vec![value],
        ..Tensor::default()
    };
    Node {
        name: "value_index".into(),
        op: "Const".into(),
        attrs: vec![AttrEntry::new("value", Value::Tensor(tensor.into()))],
        ..Node::default()
    }
}
