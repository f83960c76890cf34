//! Raises a TF1 loop to a While node.
//!
//! A variable comes in through an Enter, and a Merge takes either that or the last NextIteration. A Switch on the LoopCond
//! then sends it into the body or to an Exit. A value that the loop only reads has an Enter alone.

use super::extract::{Edge, Piece};
use super::regions::Role;
use super::{Raised, Raiser, Replaced, scope_of};
use crate::tf::{Node, Port};
use anyhow::{Context, Result};

/// The nodes of one loop variable. For one that does not change, all are its Enter.
struct Variable {
    enter: usize,
    /// It gives the value at the start of an iteration.
    current: usize,
    /// It gives the value at the end.
    next: usize,
}

struct Loop<'a> {
    nodes: &'a [Node],
    condition: usize,
    variables: Vec<Variable>,
}

/// `members` are the nodes directly inside one loop.
pub(super) fn raise(raiser: &Raiser, members: &[usize]) -> Result<Raised> {
    let nodes = &raiser.function.nodes;
    let found = Loop::new(nodes, members)?;
    let parameters: Vec<_> = found
        .variables
        .iter()
        .map(|variable| Port::first(variable.current))
        .collect();
    let results: Vec<_> = found
        .variables
        .iter()
        .map(|variable| Port::first(variable.next))
        .collect();

    let classify = |port: Port| match found.variable_at(port.node) {
        Some(variable) => Edge::Argument(parameters[variable]),
        None => Edge::Inside,
    };
    let cut_out = |results: &[Port]| {
        Piece::collect(raiser.function, results, &classify).into_function(&parameters)
    };
    let cond = raiser.define("cond", cut_out(&[Port::first(found.condition)]))?;
    let body = raiser.define("body", cut_out(&results))?;

    let enters = found
        .variables
        .iter()
        .map(|variable| &nodes[variable.enter]);
    let node = Node {
        name: scope_of(&nodes[found.condition].name).into(),
        op: "While".into(),
        inputs: enters.clone().map(|enter| enter.inputs[0]).collect(),
        controls: enters.flat_map(|enter| enter.controls.clone()).collect(),
        attrs: vec![cond, body],
        defect: None,
    };

    let mut replaced = Vec::new();
    for exit in with_role(nodes, members, Role::Exit) {
        let variable = found.variable_at(nodes[exit].inputs[0].node);
        let variable = variable.with_context(|| {
            format!("node '{}' does not leave a loop variable", nodes[exit].name)
        })?;
        replaced.push(Replaced {
            node: exit,
            results: vec![variable],
        });
    }
    Ok(Raised { node, replaced })
}

fn with_role(nodes: &[Node], members: &[usize], role: Role) -> impl Iterator<Item = usize> {
    members
        .iter()
        .copied()
        .filter(move |&member| Role::of(&nodes[member]) == role)
}

impl<'a> Loop<'a> {
    fn new(nodes: &'a [Node], members: &[usize]) -> Result<Self> {
        let condition = with_role(nodes, members, Role::LoopCond).next();
        let condition = condition
            .with_context(|| format!("the loop at '{}' has no LoopCond", nodes[members[0]].name))?;

        let changing = |merge: usize| {
            let source = |role| {
                nodes[merge]
                    .inputs
                    .iter()
                    .map(|port| port.node)
                    .find(|&node| Role::of(&nodes[node]) == role)
            };
            Some(Variable {
                enter: source(Role::Enter)?,
                current: merge,
                next: source(Role::NextIteration)?,
            })
        };
        let mut variables: Vec<_> = with_role(nodes, members, Role::Merge)
            .filter_map(changing)
            .collect();
        for enter in with_role(nodes, members, Role::Enter) {
            if variables.iter().all(|variable| variable.enter != enter) {
                variables.push(Variable {
                    enter,
                    current: enter,
                    next: enter,
                });
            }
        }
        Ok(Loop {
            nodes,
            condition,
            variables,
        })
    }

    /// The position of the variable whose current value a node gives, itself or as this loop's Switch.
    fn variable_at(&self, index: usize) -> Option<usize> {
        let node = &self.nodes[index];
        let is_own_switch =
            Role::of(node) == Role::Switch && node.inputs[1] == Port::first(self.condition);
        let port = if is_own_switch {
            node.inputs[0]
        } else {
            Port::first(index)
        };
        self.variables
            .iter()
            .position(|variable| Port::first(variable.current) == port)
    }
}
