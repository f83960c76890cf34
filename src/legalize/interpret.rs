//! Walks a TensorFlow function in dependency order, and lowers each node that is needed.
//!
//! The walk is depth first from the wanted results and the function's effects, and stops at edges that are fed. A call is
//! inlined by running its function in a new frame, with the arguments fed. A node that fails does not stop the walk: its
//! results become [`Item::Failed`], so that one conversion can report every problem.

use super::failure::{FailureId, Problem};
use super::{Item, Scope};
use crate::error::{error, printable, unsupported};
use crate::ir::Origin;
use crate::tf::{self, Function, FunctionRef, Port};
use anyhow::{Context, Result, anyhow, ensure};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

const MAX_CALL_DEPTH: usize = 1000;
/// Stops a call tree that doubles at every level.
const MAX_LOWERED_NODES: usize = 4_000_000;

enum State {
    /// Its inputs are being lowered.
    Open,
    Done(Vec<Item>),
    Failed(FailureId),
}

/// One run of a function.
struct Frame<'f> {
    function: &'f Function,
    caller: Origin,
    fed: FxHashMap<Port, Item>,
    /// By node, for those that the walk has met. A signature may need only a small part of the top-level graph.
    states: FxHashMap<usize, State>,
}

impl Frame<'_> {
    fn origin(&self, node: usize) -> Origin {
        let node = &self.function.nodes[node];
        self.caller.child(node.name.clone(), node.op.clone())
    }

    /// The `position`th edge that `node` waits for: its inputs, then its control edges.
    fn dependency(&self, node: usize, position: usize) -> Option<Port> {
        let node = &self.function.nodes[node];
        if let Some(&input) = node.inputs.get(position) {
            return Some(input);
        }
        let control = node.controls.get(position - node.inputs.len())?;
        Some(Port::first(*control))
    }

    /// Starts on a node, unless the walk has met it before.
    fn open(&mut self, node: usize) -> Option<Visit> {
        let Entry::Vacant(slot) = self.states.entry(node) else {
            return None;
        };
        slot.insert(State::Open);
        Some(Visit {
            node,
            next_dependency: 0,
        })
    }
}

/// An open node on the walk's stack.
struct Visit {
    node: usize,
    next_dependency: usize,
}

impl Scope<'_, '_> {
    /// Lowers `function` into this graph with the given arguments, and returns its results.
    pub(super) fn inline(&mut self, function: &Function, arguments: &[Item]) -> Result<Vec<Item>> {
        self.check_call(function, arguments)?;

        // A function's first nodes are its arguments.
        let mut fed = FxHashMap::default();
        for (node, argument) in arguments.iter().enumerate() {
            fed.insert(Port::first(node), argument.clone());
        }

        self.cx.call_stack.push(function.name.clone());
        let results = self.run(function, fed, &function.results);
        self.cx.call_stack.pop();
        results
    }

    fn check_call(&mut self, function: &Function, arguments: &[Item]) -> Result<()> {
        let name = &function.name;
        ensure!(
            arguments.len() == function.arity,
            "'{name}' takes {} arguments, not {}",
            function.arity,
            arguments.len()
        );
        ensure!(
            !self.cx.call_stack.contains(name),
            error!(
                Unsupported,
                "function '{name}' calls itself, which TFLite cannot do"
            )
        );
        ensure!(
            self.cx.call_stack.len() < MAX_CALL_DEPTH,
            error!(
                Unsupported,
                "calls nest past the limit of {MAX_CALL_DEPTH} levels"
            )
        );
        check_size(self.inlined_size(function, 0))
    }

    /// The least number of nodes that a call lowers. Counting is far quicker than running into the limit.
    fn inlined_size(&mut self, function: &Function, depth: usize) -> usize {
        if let Some(&size) = self.cx.inlined_sizes.get(&function.name) {
            return size;
        }
        // Recursion and too deep a nesting count as nothing here; `inline` reports them.
        self.cx.inlined_sizes.insert(function.name.clone(), 0);

        let library = &self.cx.program.library;
        let runs = function.reachable(function.roots(), |_| false);
        let mut size = 0usize;
        for (node, runs) in function.nodes.iter().zip(runs).skip(function.arity) {
            if !runs {
                continue;
            }
            size = size.saturating_add(1);

            if depth < MAX_CALL_DEPTH
                && let Some(name) = self.callee_name(node)
                && let Ok(callee) = library.function(&name)
            {
                size = size.saturating_add(self.inlined_size(&callee, depth + 1));
            }
        }

        self.cx.inlined_sizes.insert(function.name.clone(), size);
        size
    }

    fn callee_name(&self, node: &tf::Node) -> Option<String> {
        match &*node.op {
            "PartitionedCall" | "StatefulPartitionedCall" => {
                Some(node.attr::<FunctionRef>("f").ok()?.name)
            }
            op if self.cx.program.library.has_function(op) => Some(op.into()),
            _ => None,
        }
    }

    /// Lowers what `wanted` and the function's effects need. A node that fails gives [`Item::Failed`], not an error.
    pub(super) fn run(
        &mut self,
        function: &Function,
        fed: FxHashMap<Port, Item>,
        wanted: &[Port],
    ) -> Result<Vec<Item>> {
        let mut frame = Frame {
            function,
            caller: self.b.origin.clone(),
            fed,
            states: FxHashMap::default(),
        };
        let mut roots = unfed_nodes(wanted, &frame.fed);
        roots.extend(&function.effects);

        let outcome = roots
            .into_iter()
            .try_for_each(|root| self.visit(&mut frame, root));
        self.b.origin = frame.caller.clone();
        outcome?;

        Ok(self.items(&frame, wanted))
    }

    /// Depth first, with a stack of its own, since a graph may be a million nodes deep.
    fn visit(&mut self, frame: &mut Frame, root: usize) -> Result<()> {
        let mut stack = Vec::from_iter(frame.open(root));
        while let Some(visit) = stack.last_mut() {
            let node = visit.node;
            let Some(port) = frame.dependency(node, visit.next_dependency) else {
                stack.pop();
                self.finish(frame, node)?;
                continue;
            };

            visit.next_dependency += 1;
            if !frame.fed.contains_key(&port) {
                stack.extend(frame.open(port.node));
            }
        }
        Ok(())
    }

    /// Lowers a node whose dependencies have all been visited.
    fn finish(&mut self, frame: &mut Frame, node: usize) -> Result<()> {
        self.cx.lowered_nodes += 1;
        check_size(self.cx.lowered_nodes)?;

        let definition = &frame.function.nodes[node];
        let inputs = self.items(frame, &definition.inputs);
        self.b.origin = frame.origin(node);
        let outcome = self.lower_node(definition, &inputs);
        crate::budget::check()
            .with_context(|| format!("node '{}'", printable(&definition.name)))?;

        if let Some(inner_nodes) = &mut self.cx.inner_nodes {
            let results = match &outcome {
                Ok(results) => results.clone(),
                Err(failure) => vec![Item::Failed(*failure)],
            };
            inner_nodes.add(&frame.origin(node), results);
        }

        frame
            .states
            .insert(node, outcome.map_or_else(State::Failed, State::Done));
        Ok(())
    }

    fn items(&mut self, frame: &Frame, ports: &[Port]) -> Vec<Item> {
        ports.iter().map(|&port| self.item(frame, port)).collect()
    }

    fn item(&mut self, frame: &Frame, port: Port) -> Item {
        if let Some(item) = frame.fed.get(&port) {
            return item.clone();
        }

        let error = match frame.states.get(&port.node) {
            Some(State::Failed(failure)) => return Item::Failed(*failure),
            Some(State::Done(items)) => match items.get(port.output) {
                Some(item) => return item.clone(),
                None => anyhow!(
                    "its output {} is asked for, but it has only {}",
                    port.output,
                    items.len()
                ),
            },
            None | Some(State::Open) => {
                anyhow!("it depends on its own result, outside any loop")
            }
        };
        let origin = frame.origin(port.node);
        let failure = self
            .cx
            .failures
            .add(origin, Problem::Error(error), Vec::new());
        Item::Failed(failure)
    }
}

/// The nodes that must run to give `ports`.
pub(super) fn unfed_nodes(ports: &[Port], fed: &FxHashMap<Port, Item>) -> Vec<usize> {
    let unfed = ports.iter().filter(|port| !fed.contains_key(port));
    unfed.map(|port| port.node).collect()
}

fn check_size(nodes: usize) -> Result<()> {
    if nodes > MAX_LOWERED_NODES {
        unsupported!(
            "with its calls inlined, the model is past the limit of {MAX_LOWERED_NODES} nodes"
        );
    }
    Ok(())
}
