//! Orders the ops for a low peak.
//!
//! What is alive after some ops have run depends on which they are, and not on their order. So of all the orders of one
//! set, only that with the lowest peak is continued, as in Liberis and Lane, "Neural networks on microcontrollers: saving
//! memory at inference via operator reordering" (2019). Of the sets of one size only the best few are, to keep this linear.

use super::schedule::{Schedule, Step, distinct_operands};
use crate::ir::{Module, Value};
use crate::ops::{Effects, Purity};
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::rc::Rc;

/// The sets that are continued, times the ops of the graph.
const MOST_STATES: usize = 40_000;
const MOST_WIDTH: usize = 200;
/// With more ops than this ready or waiting at once, a graph keeps its order.
const MOST_OPEN_OPS: usize = 128;

pub fn improved<'g>(module: &Module, given: &Schedule<'g>) -> Option<Schedule<'g>> {
    let needs = Needs::of(module, given);
    let width = (MOST_STATES / given.ops.len().max(1)).clamp(1, MOST_WIDTH);
    let ready = (0..given.ops.len())
        .filter(|&op| needs.earlier_counts[op] == 0)
        .collect();
    let mut states = vec![State {
        ready,
        alive: *given.before.first()?,
        ..State::default()
    }];
    // Each entry is an op, and the entry of the op before it.
    let mut history = Vec::new();

    for _ in 0..given.ops.len() {
        if states
            .iter()
            .any(|state| state.ready.len() + state.waiting.len() > MOST_OPEN_OPS)
        {
            return None;
        }
        let states_before: Vec<_> = states.into_iter().map(Rc::new).collect();
        let mut moves: Vec<_> = states_before
            .iter()
            .flat_map(|state| state.ready.iter().map(|&op| needs.weigh(state, op)))
            .collect();
        moves.sort_by_key(|next| (next.peak, next.alive));
        let mut seen = FxHashSet::default();
        moves.retain(|next| seen.insert(next.fingerprint));
        states = moves
            .iter()
            .take(width)
            .map(|next| needs.make(next, &mut history))
            .collect();
    }

    let best = states.first().filter(|best| best.peak < given.peak())?;
    let mut ops: Vec<_> = std::iter::successors(best.last, |&entry| history[entry].1)
        .map(|entry| given.ops[history[entry].0].clone())
        .collect();
    ops.reverse();
    Some(Schedule::in_order(given.graph, ops))
}

/// After some ops have run. Ops go by their positions in the given order.
#[derive(Clone, Default)]
struct State {
    ready: BTreeSet<usize>,
    /// How many of the ops before it have run, for each op that is not ready although some have.
    waiting: BTreeMap<usize, usize>,
    /// How many of its readers have run, for each tensor that some have read and others are yet to.
    reads: BTreeMap<usize, usize>,
    alive: u64,
    peak: u64,
    /// The same for the same set of ops.
    fingerprint: u64,
    /// An entry of the history.
    last: Option<usize>,
}

struct Move {
    from: Rc<State>,
    op: usize,
    alive: u64,
    peak: u64,
    fingerprint: u64,
}

/// Which ops must run before which.
struct Needs<'s, 'g> {
    given: &'s Schedule<'g>,
    later: Vec<Vec<usize>>,
    earlier_counts: Vec<usize>,
    /// By value. The app is a reader of an output.
    reader_counts: Vec<usize>,
}

impl<'s, 'g> Needs<'s, 'g> {
    fn of(module: &Module, given: &'s Schedule<'g>) -> Self {
        let graph = given.graph;
        let effects = Effects::of(module);
        let mut needs = Needs {
            given,
            later: vec![Vec::new(); given.ops.len()],
            earlier_counts: Vec::new(),
            reader_counts: vec![0; graph.value_capacity()],
        };
        graph
            .outputs()
            .iter()
            .for_each(|output| needs.reader_counts[output.index()] += 1);

        let mut last_with_effect = None;
        for (position, op) in given.ops.iter().enumerate() {
            let operands = distinct_operands(graph, op);
            operands
                .iter()
                .for_each(|operand| needs.reader_counts[operand.index()] += 1);
            let mut earlier: Vec<_> = operands
                .iter()
                .filter_map(|&operand| given.producer(operand))
                .collect();
            if effects.purity(op) != Purity::Pure || op.tensors().any(|value| graph.is_state(value))
            {
                earlier.extend(last_with_effect.replace(position));
            }
            earlier
                .iter()
                .for_each(|&before| needs.later[before].push(position));
            needs.earlier_counts.push(earlier.len());
        }
        needs
    }

    fn weigh(&self, from: &Rc<State>, op: usize) -> Move {
        let definition = &self.given.ops[op];
        let is_spent = |value: Value| {
            let reads = from.reads.get(&value.index()).copied().unwrap_or(0)
                + usize::from(definition.inputs.contains(&value));
            reads == self.reader_counts[value.index()]
        };
        let step = Step::of(self.given.graph, definition, is_spent);
        Move {
            from: from.clone(),
            op,
            alive: from.alive + step.kept - step.freed,
            peak: from.peak.max(from.alive + step.needed),
            fingerprint: from.fingerprint ^ FxBuildHasher.hash_one(FxBuildHasher.hash_one(op + 1)),
        }
    }

    fn make(&self, next: &Move, history: &mut Vec<(usize, Option<usize>)>) -> State {
        history.push((next.op, next.from.last));
        let mut state = State {
            alive: next.alive,
            peak: next.peak,
            fingerprint: next.fingerprint,
            last: Some(history.len() - 1),
            ..State::clone(&next.from)
        };
        state.ready.remove(&next.op);
        for &later in &self.later[next.op] {
            if count_up(&mut state.waiting, later, self.earlier_counts[later]) {
                state.ready.insert(later);
            }
        }
        for operand in distinct_operands(self.given.graph, &self.given.ops[next.op]) {
            count_up(
                &mut state.reads,
                operand.index(),
                self.reader_counts[operand.index()],
            );
        }
        state
    }
}

/// Whether the count of `key` is complete, and so is forgotten.
fn count_up(counts: &mut BTreeMap<usize, usize>, key: usize, complete: usize) -> bool {
    let count = counts.entry(key).or_default();
    *count += 1;
    *count == complete && counts.remove(&key).is_some()
}
