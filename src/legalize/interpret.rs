//! Walks a TensorFlow function in dependency order, and lowers each node that is needed.

use super::failure::{FailureId, Problem};
use super::node::Node;
use super::registry::{self, Lower, Lowering};
use super::{Item, Scope};
use crate::diagnostic::diagnostic;
use crate::error::{ErrorKind, error, kind_of, printable, unsupported};
use crate::ir::{Origin, Value, attrs};
use crate::tf::{self, Function, FunctionRef, Port};
use anyhow::{Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;

const MAX_CALL_DEPTH: usize = 1000;
/// Stops a call tree that doubles at every level.
const MAX_LOWERED_NODES: usize = 4_000_000;

#[derive(Clone)]
enum State {
    Unvisited,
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
    states: Vec<State>,
}

impl Frame<'_> {
    fn origin(&self, node: usize) -> Origin {
        let node = &self.function.nodes[node];
        self.caller.child(node.name.clone(), node.op.clone())
    }

    /// The `position`th node that `node` waits for; `Some(None)` where that edge is fed.
    fn dependency(&self, node: usize, position: usize) -> Option<Option<usize>> {
        let node = &self.function.nodes[node];
        let control = || {
            node.controls
                .get(position - node.inputs.len())
                .copied()
                .map(Port::first)
        };
        let port = node.inputs.get(position).copied().or_else(control)?;
        Some((!self.fed.contains_key(&port)).then_some(port.node))
    }
}

impl Scope<'_, '_> {
    /// Lowers `function` into this graph with the given arguments, and returns its results.
    pub(super) fn inline(&mut self, function: &Function, arguments: &[Item]) -> Result<Vec<Item>> {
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
        check_size(self.inlined_size(function, 0))?;
        self.cx.call_stack.push(name.clone());
        let fed = arguments
            .iter()
            .enumerate()
            .map(|(index, item)| (Port::first(index), item.clone()))
            .collect();
        let results = self.run(function, fed, &function.results);
        self.cx.call_stack.pop();
        results
    }

    /// The least number of nodes that a call lowers. Counting is far quicker than running into the limit.
    fn inlined_size(&mut self, function: &Function, depth: usize) -> usize {
        if let Some(&size) = self.cx.inlined_sizes.get(&function.name) {
            return size;
        }
        // Recursion and too deep a nesting count as nothing here; `inline` reports them.
        self.cx.inlined_sizes.insert(function.name.clone(), 0);
        let (library, runs) = (
            &self.cx.program.library,
            function.reachable(function.roots(), |_| false),
        );
        let mut size = 0usize;
        for (node, _) in function
            .nodes
            .iter()
            .zip(runs)
            .skip(function.arity)
            .filter(|(_, runs)| *runs)
        {
            let name = match &*node.op {
                "PartitionedCall" | "StatefulPartitionedCall" => {
                    node.attr::<FunctionRef>("f").ok().map(|f| f.name)
                }
                op => library.has_function(op).then(|| op.into()),
            };
            let callee = name
                .filter(|_| depth < MAX_CALL_DEPTH)
                .and_then(|name| library.function(&name).ok());
            size = size.saturating_add(
                callee
                    .map_or(0, |callee| self.inlined_size(&callee, depth + 1))
                    .saturating_add(1),
            );
        }
        self.cx.inlined_sizes.insert(function.name.clone(), size);
        size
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
            states: vec![State::Unvisited; function.nodes.len()],
        };
        let roots: Vec<_> = wanted
            .iter()
            .filter(|port| !frame.fed.contains_key(port))
            .map(|port| port.node)
            .collect();
        let outcome = roots
            .iter()
            .chain(&function.effects)
            .try_for_each(|&root| self.visit(&mut frame, root));
        self.b.origin = frame.caller.clone();
        outcome.map(|()| wanted.iter().map(|&port| self.item(&frame, port)).collect())
    }

    /// Depth first, with a stack of its own, since a graph may be a million nodes deep.
    fn visit(&mut self, frame: &mut Frame, root: usize) -> Result<()> {
        let mut stack = Vec::new();
        let open = |frame: &mut Frame, stack: &mut Vec<_>, node: usize| {
            if let State::Unvisited = frame.states[node] {
                frame.states[node] = State::Open;
                stack.push((node, 0));
            }
        };
        open(frame, &mut stack, root);
        while let Some((node, position)) = stack.pop() {
            if let Some(dependency) = frame.dependency(node, position) {
                stack.push((node, position + 1));
                dependency
                    .into_iter()
                    .for_each(|dependency| open(frame, &mut stack, dependency));
                continue;
            }
            self.cx.lowered_nodes += 1;
            check_size(self.cx.lowered_nodes)?;
            let definition = &frame.function.nodes[node];
            let items: Vec<_> = definition
                .inputs
                .iter()
                .map(|&port| self.item(frame, port))
                .collect();
            self.b.origin = frame.origin(node);
            frame.states[node] = self.lower_node(definition, &items);
            match (&mut self.cx.inner_nodes, &frame.states[node]) {
                (Some(nodes), State::Done(results)) => {
                    nodes.add(&frame.origin(node), results.clone())
                }
                (Some(nodes), State::Failed(failure)) => {
                    nodes.add(&frame.origin(node), vec![Item::Failed(*failure)])
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn item(&mut self, frame: &Frame, port: Port) -> Item {
        let error = match (frame.fed.get(&port), &frame.states[port.node]) {
            (Some(item), _) => return item.clone(),
            (_, State::Failed(failure)) => return Item::Failed(*failure),
            (_, State::Done(items)) if port.output < items.len() => {
                return items[port.output].clone();
            }
            (_, State::Done(items)) => {
                anyhow!(
                    "its output {} is asked for, but it has only {}",
                    port.output,
                    items.len()
                )
            }
            _ => anyhow!("it depends on its own result, outside any loop"),
        };
        Item::Failed(self.cx.failures.add(
            frame.origin(port.node),
            Problem::Error(error),
            Vec::new(),
        ))
    }

    fn lower_node(&mut self, definition: &tf::Node, items: &[Item]) -> State {
        let (origin, library, op) = (
            self.b.origin.clone(),
            &self.cx.program.library,
            &definition.op,
        );
        let causes: Vec<_> = items.iter().filter_map(Item::failure).collect();
        let lowering = if library.has_function(op) {
            Some(registry::direct_call())
        } else {
            registry::find(op)
        };
        let has_rule = self
            .cx
            .settings
            .rules
            .iter()
            .any(|rule| rule.matches_op(op));
        let problem = if let Some(defect) = &definition.defect {
            Problem::Error(anyhow!("{defect}"))
        } else if lowering.is_none() && !has_rule && !self.allows_foreign(op) {
            Problem::UnknownOp {
                op: op.clone(),
                flex_has_it: library.flex_has(op),
            }
        } else if !causes.is_empty() && !lowering.is_some_and(|lowering| lowering.takes_failures) {
            Problem::Inherited
        } else {
            match self
                .apply_op_rule(definition, items)
                .unwrap_or_else(|| self.apply_or_pass_on(lowering, definition, items))
            {
                Ok(results) => return State::Done(results),
                Err(error) => Problem::Error(error),
            }
        };
        let failure = self.cx.failures.add(origin, problem, causes);
        // A node that may change state matters even if only a control edge leads to it.
        let only_reads =
            lowering.is_some_and(|lowering| !matches!(lowering.lower, Lower::Structural(_)));
        if !only_reads && items.iter().any(Item::is_state) {
            self.cx.failures.mark_needed(failure);
        }
        State::Failed(failure)
    }

    /// Builtins are used wherever they suffice, whatever else the settings allow.
    fn apply_or_pass_on(
        &mut self,
        lowering: Option<&Lowering>,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let Some(lowering) = lowering else {
            return self.emit_foreign(definition, items);
        };
        let can_leave =
            self.allows_foreign(&definition.op) && !matches!(lowering.lower, Lower::Structural(_));
        if can_leave && self.cx.settings.foreign_nodes.contains(&self.b.origin) {
            return self.emit_foreign(definition, items);
        }
        match self.apply(lowering, definition, items) {
            Err(error) if can_leave && kind_of(&error) == ErrorKind::Unsupported => {
                let reason = error.to_string();
                self.cx.warnings.push(diagnostic!(
                    ForeignOp,
                    "{} is no builtin: {}",
                    self.b.origin,
                    reason.lines().next().unwrap_or("")
                ));
                self.emit_foreign(definition, items)
            }
            results => results,
        }
    }

    fn apply(
        &mut self,
        lowering: &Lowering,
        definition: &tf::Node,
        items: &[Item],
    ) -> Result<Vec<Item>> {
        let is_structural = matches!(lowering.lower, Lower::Structural(_));
        let values = items
            .iter()
            .filter(|_| !is_structural)
            .map(|item| self.tensor(item))
            .collect::<Result<_>>()?;
        let node = Node::new(definition, items, values);
        let results = match lowering.lower {
            Lower::Direct(code) => vec![Item::Tensor(self.b.emit(
                code,
                node.all_inputs(),
                attrs![],
            )?)],
            Lower::One(lower) => vec![Item::Tensor(lower(&mut self.b, &node)?)],
            Lower::Several(lower) => lower(&mut self.b, &node)?
                .into_iter()
                .map(Item::Tensor)
                .collect(),
            Lower::Structural(lower) => lower(self, &node)?,
        };
        if let Some(name) = node.unread_attr(lowering.ignored_attrs) {
            unsupported!(
                "tf2lite does not implement its attribute '{}'",
                printable(name)
            );
        }
        Ok(results)
    }

    /// The item as a value of the graph. A variable stands for its content, as a TF1 reference variable does.
    pub(super) fn tensor(&mut self, item: &Item) -> Result<Value> {
        match item {
            Item::Tensor(value) => Ok(*value),
            Item::Variable(variable) => self.read_variable(*variable),
            Item::Failed(failure) => {
                self.cx.failures.mark_needed(*failure);
                bail!("an input of it could not be converted")
            }
            Item::List(_) => unsupported!("a list cannot be used as a tensor\nstack it first"),
            Item::Array { .. } | Item::Table(_) | Item::Stack(_) => {
                unsupported!("a handle cannot be used as a tensor")
            }
        }
    }

    pub(super) fn tensors<const N: usize>(&mut self, items: &[Item; N]) -> Result<[Value; N]> {
        let mut values = [Value::ABSENT; N];
        for (value, item) in values.iter_mut().zip(items) {
            *value = self.tensor(item)?;
        }
        Ok(values)
    }
}

fn check_size(nodes: usize) -> Result<()> {
    if nodes > MAX_LOWERED_NODES {
        unsupported!(
            "with its calls inlined, the model is past the limit of {MAX_LOWERED_NODES} nodes"
        );
    }
    Ok(())
}

impl Item {
    pub(super) fn failure(&self) -> Option<FailureId> {
        if let Item::Failed(failure) = self {
            Some(*failure)
        } else {
            None
        }
    }

    pub(super) fn is_state(&self) -> bool {
        matches!(self, Item::Variable(_) | Item::Table(_) | Item::Stack(_))
    }
}
