//! Applies rules from a worklist until none fires.
//!
//! Every op starts on the list. When one is replaced, the new ops and the readers of its results go to the front, and the ops
//! that only it has read are erased. So the time grows with the number of rewrites, not with the size of the graph.

use super::Steps;
use super::pattern::is_matchable;
use crate::ir::{Graph, Op, OpId, Value};
use crate::kernels::runtime_limit;
use crate::ops::{Builder, Effects, Purity};
use crate::schema::Code;
use std::collections::VecDeque;

/// Stops rules that undo each other. Real graphs take a few rewrites per op at most.
const MAX_REWRITES_PER_OP: usize = 100;

/// A rewrite gives the value that replaces the root's only result, or `None` if it does not apply. It may emit ops
/// before it knows: those of a rewrite that gives up are erased.
pub struct Rule {
    pub name: &'static str,
    pub roots: &'static [Code],
    pub apply: fn(&mut Builder, &Op) -> Option<Value>,
}

/// `rules![function: Root | Root, ...]`
macro_rules! rules {
    ($($function:ident: $($root:ident)|+),* $(,)?) => {
        &[$($crate::optimize::rewriter::Rule {
            name: stringify!($function),
            roots: &[$($crate::schema::Code::$root),+],
            apply: $function,
        }),*]
    };
}
pub(super) use rules;

pub struct Rewriter<'a> {
    /// Indexed by code.
    rules: Vec<Vec<&'static Rule>>,
    effects: &'a Effects,
    keep_runnable: bool,
    steps: &'a Steps,
}

#[derive(Default)]
struct Worklist {
    queue: VecDeque<OpId>,
    is_queued: Vec<bool>,
}

impl Worklist {
    /// Changed ops go first, so that a chain folds up while its parts are at hand.
    fn push(&mut self, id: OpId) {
        self.is_queued
            .resize(self.is_queued.len().max(id.index() + 1), false);
        if id != OpId::RETURN && !std::mem::replace(&mut self.is_queued[id.index()], true) {
            self.queue.push_front(id);
        }
    }

    fn pop(&mut self) -> Option<OpId> {
        self.queue
            .pop_front()
            .inspect(|id| self.is_queued[id.index()] = false)
    }
}

impl<'a> Rewriter<'a> {
    /// With `keep_runnable`, a rewrite counts only if the runtime has a kernel for all that it emits.
    pub fn new(
        families: &[&'static [Rule]],
        effects: &'a Effects,
        keep_runnable: bool,
        steps: &'a Steps,
    ) -> Self {
        let mut rules: Vec<_> = Code::all().map(|_| Vec::new()).collect();
        for rule in families.iter().copied().flatten() {
            for &root in rule.roots {
                rules[root as usize].push(rule);
            }
        }
        Rewriter {
            rules,
            effects,
            keep_runnable,
            steps,
        }
    }

    /// Returns whether any rule fired.
    pub fn run(&self, graph: &mut Graph) -> bool {
        let mut worklist = self.all_live_ops(graph);
        let budget = MAX_REWRITES_PER_OP * (worklist.queue.len() + 1);
        let mut rewrites = 0;
        while rewrites < budget
            && self.steps.are_left()
            && crate::budget::check().is_ok()
            && let Some(id) = worklist.pop()
        {
            if graph.is_erased(id) {
                continue;
            }
            let op = graph.op(id).clone();
            let mark = graph.op_capacity();
            let Some(name) = self.rewrite(graph, id, &op, &mut worklist) else {
                continue;
            };
            self.steps.count(|| format!("{name} at {}", op.origin));
            self.clean_up(graph, &op, mark, &mut worklist);
            rewrites += 1;
            debug_assert!(rewrites < budget, "the rule {name} does not come to rest");
        }
        rewrites > 0
    }

    /// Erases the dead ops, and lists the others in the order of execution.
    fn all_live_ops(&self, graph: &mut Graph) -> Worklist {
        let mut worklist = Worklist::default();
        for id in graph.op_ids().collect::<Vec<_>>().into_iter().rev() {
            if self.is_dead(graph, id) {
                graph.erase(id);
            } else {
                worklist.push(id);
            }
        }
        worklist
    }

    fn is_dead(&self, graph: &Graph, id: OpId) -> bool {
        !graph.is_erased(id)
            && graph.is_unused(id)
            && self.effects.purity(graph.op(id)) != Purity::Writes
    }

    /// Folds the op, or replaces it by the first rule that fires. Returns the name of what has.
    fn rewrite(
        &self,
        graph: &mut Graph,
        id: OpId,
        op: &Op,
        worklist: &mut Worklist,
    ) -> Option<&'static str> {
        if has_known_operands(graph, op)
            && graph.is_ordinary(op)
            && replace(graph, id, worklist, |b| fold(b, op))
        {
            return Some("fold");
        }
        let rules = &self.rules[op.code as usize];
        if rules.is_empty() || op.outputs.len() != 1 || !is_matchable(graph, op) {
            return None;
        }
        let fires = |rule: &&&Rule| replace(graph, id, worklist, |b| self.apply(rule, b, id, op));
        rules.iter().find(fires).map(|rule| rule.name)
    }

    fn apply(&self, rule: &Rule, b: &mut Builder, id: OpId, op: &Op) -> Option<Vec<Value>> {
        let results = vec![(rule.apply)(b, op)?];
        debug_assert!(
            b.can_stand_for(id, &results),
            "the rule {} changes a type",
            rule.name
        );
        let runs = |new: OpId| runtime_limit(b, b.op(new)).is_none();
        (!self.keep_runnable || b.new_ops().into_iter().all(runs)).then_some(results)
    }

    /// Lists the ops that have taken the place of `old`, and erases those that nothing needs any more.
    fn clean_up(&self, graph: &mut Graph, old: &Op, mark: usize, worklist: &mut Worklist) {
        for new in graph.ops_since(mark).rev() {
            worklist.push(new);
        }
        let mut doomed: Vec<_> = graph.ops_since(mark).collect();
        release_operands(graph, old, &mut doomed, worklist);
        while let Some(id) = doomed.pop() {
            if self.is_dead(graph, id) {
                let dead = graph.op(id).clone();
                graph.erase(id);
                release_operands(graph, &dead, &mut doomed, worklist);
            }
        }
    }
}

/// Returns whether `replacement` has replaced the op. The ops that read its results are then due for another look.
fn replace(
    graph: &mut Graph,
    id: OpId,
    worklist: &mut Worklist,
    replacement: impl FnOnce(&mut Builder) -> Option<Vec<Value>>,
) -> bool {
    let outcome = Builder::try_replace(graph, id, |b| {
        let results = replacement(b);
        if results.is_some() {
            list_readers(b, b.op(id), worklist);
        }
        Ok(results)
    });
    outcome.unwrap_or(false)
}

fn list_readers(graph: &Graph, op: &Op, worklist: &mut Worklist) {
    /// A pattern may reach through a reader from further down, but no pattern has a result with more readers than this.
    const MOST_INDIRECT_READERS: usize = 4;
    for reader in op.outputs.iter().flat_map(|&output| graph.users(output)) {
        for &result in &graph.op(reader).outputs {
            for indirect in graph.users(result).take(MOST_INDIRECT_READERS) {
                worklist.push(indirect);
            }
        }
        worklist.push(reader);
    }
}

/// After `erased` is gone, its operands' ops may be dead too, and patterns that waited for an operand to lose its other
/// readers may fire.
fn release_operands(graph: &Graph, erased: &Op, doomed: &mut Vec<OpId>, worklist: &mut Worklist) {
    const MOST_READERS_IN_A_PATTERN: usize = 2;
    for &input in &erased.inputs {
        doomed.extend(graph.producer(input));
        if graph.users(input).len() <= MOST_READERS_IN_A_PATTERN {
            for reader in graph.users(input) {
                worklist.push(reader);
            }
        }
    }
}

fn has_known_operands(graph: &Graph, op: &Op) -> bool {
    let is_known = |input: &Value| *input == Value::ABSENT || graph.as_constant(*input).is_some();
    !op.outputs.is_empty() && (op.code == Code::Shape || op.inputs.iter().all(is_known))
}

/// The results as constants, where an earlier rewrite has made them known.
fn fold(b: &mut Builder, op: &Op) -> Option<Vec<Value>> {
    let facts = b.result_facts(op.code, &op.inputs, &op.attrs).ok()??;
    let constants: Vec<_> = facts
        .into_iter()
        .map(|fact| fact.constant)
        .collect::<Option<_>>()?;
    Some(
        constants
            .into_iter()
            .map(|tensor| b.constant(tensor))
            .collect(),
    )
}
