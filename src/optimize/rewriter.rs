//! Applies rules from a worklist until none fires. All changes to the graph's structure happen here.

use super::Steps;
use super::pattern::has_activation;
use crate::ir::{Graph, Op, OpId, Value};
use crate::ops::{self, Builder, Effects, Purity, Site};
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
    pub fn new(
        families: &[&'static [Rule]],
        effects: &'a Effects,
        keep_runnable: bool,
        steps: &'a Steps,
    ) -> Self {
        let mut rules: Vec<_> = Code::all().map(|_| Vec::new()).collect();
        for rule in families.iter().copied().flatten() {
            rule.roots
                .iter()
                .for_each(|&root| rules[root as usize].push(rule));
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
        let mut worklist = Worklist::default();
        for id in graph.op_ids().collect::<Vec<_>>().into_iter().rev() {
            if self.is_dead(graph, id) {
                graph.erase(id)
            } else {
                worklist.push(id)
            }
        }
        let (budget, mut rewrites) = (MAX_REWRITES_PER_OP * (worklist.queue.len() + 1), 0);
        while let Some(id) = worklist.pop().filter(|_| self.steps.are_left()) {
            let mark = graph.op_capacity();
            if let Some((name, results)) = self.rewrite(graph, id) {
                self.steps
                    .count(|| format!("{name} at {}", graph.op(id).origin));
                self.replace(graph, id, &results, mark, &mut worklist);
                rewrites += 1;
                debug_assert!(rewrites < budget, "the rule {name} does not come to rest");
                if rewrites == budget {
                    break;
                }
            }
        }
        rewrites > 0
    }

    fn is_dead(&self, graph: &Graph, id: OpId) -> bool {
        !graph.is_erased(id)
            && graph.is_unused(id)
            && self.effects.purity(graph.op(id)) != Purity::Writes
    }

    fn rewrite(&self, graph: &mut Graph, id: OpId) -> Option<(&'static str, Vec<Value>)> {
        if graph.is_erased(id) {
            return None;
        }
        let op = graph.op(id).clone();
        if let Some(constants) = fold(graph, id, &op) {
            return Some(("fold", constants));
        }
        for rule in self.rules[op.code as usize]
            .iter()
            .filter(|_| op.outputs.len() == 1 && !has_activation(&op))
        {
            let mark = graph.op_capacity();
            let result = (rule.apply)(&mut Builder::before(graph, id), &op);
            let is_sound = |result: &Value| {
                debug_assert!(
                    graph.ty(*result).merge(graph.ty(op.output())).is_some(),
                    "the rule {} changes a type",
                    rule.name
                );
                !self.keep_runnable || graph.ops_since(mark).all(|new| runs(graph, new))
            };
            match result.filter(is_sound) {
                Some(result) => return Some((rule.name, vec![result])),
                None => graph.ops_since(mark).rev().for_each(|new| graph.erase(new)),
            }
        }
        None
    }

    fn replace(
        &self,
        graph: &mut Graph,
        id: OpId,
        results: &[Value],
        mark: usize,
        worklist: &mut Worklist,
    ) {
        for (old, &new) in graph.op(id).outputs.clone().into_iter().zip(results) {
            // A new op takes over the symbols that its users already know.
            if graph
                .producer(new)
                .is_some_and(|producer| producer.index() >= mark)
            {
                let mut fact = graph.fact(old).clone();
                fact.ty = fact.ty.merge(graph.ty(new)).unwrap_or(fact.ty);
                *graph.fact_mut(new) = fact;
            }
            for user in graph.users(old) {
                // A pattern may reach through a user from further down.
                graph
                    .op(user)
                    .outputs
                    .iter()
                    .flat_map(|&output| graph.users(output).take(4))
                    .for_each(|next| worklist.push(next));
                worklist.push(user);
            }
            graph.replace_uses(old, new);
        }
        graph
            .ops_since(mark)
            .rev()
            .for_each(|new| worklist.push(new));
        let mut doomed: Vec<_> = graph.ops_since(mark).chain([id]).collect();
        while let Some(id) = doomed.pop() {
            if self.is_dead(graph, id) {
                let inputs = graph.op(id).inputs.clone();
                graph.erase(id);
                for input in inputs {
                    doomed.extend(graph.producer(input));
                    // Patterns wait for an intermediate to lose its other users.
                    graph
                        .users(input)
                        .filter(|_| graph.users(input).len() <= 2)
                        .take(2)
                        .for_each(|user| worklist.push(user));
                }
            }
        }
    }
}

fn runs(graph: &Graph, id: OpId) -> bool {
    let op = graph.op(id);
    graph.is_erased(id)
        || ops::row(op.code).is_ok_and(|row| row.exceeded_limit(&Site::of(graph, op)).is_none())
}

/// The results as constants, where an earlier rewrite made them known.
fn fold(graph: &mut Graph, id: OpId, op: &Op) -> Option<Vec<Value>> {
    let is_constant =
        |input: &Value| *input == Value::ABSENT || graph.as_constant(*input).is_some();
    if op.is_pinned()
        || op.outputs.is_empty()
        || !(op.code == Code::Shape || op.inputs.iter().all(is_constant))
    {
        return None;
    }
    let mut b = Builder::before(graph, id);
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
