//! Bounds every value of a module, for every run that does not fail.
//!
//! This is interval analysis by abstract interpretation (Cousot and Cousot, 1977). Each interval starts empty and only
//! grows. An op is visited again whenever an operand has grown, and IF and WHILE pass intervals into their graphs and
//! back. An interval that keeps growing is widened, first to int32 and then to its whole dtype, which keeps the time linear.
//!
//! Two facts cut intervals down. A value that is used as an index or a size is a valid one, since the run would fail
//! otherwise. And inside a loop's body, its condition holds.

mod rules;
mod uses;

pub use rules::terms_per_result;

use super::interval::Interval;
use crate::ir::{Graph, Module, Op, OpId, Value};
use crate::schema::Code;
use crate::tensor::DType;
use std::collections::VecDeque;

/// How often a value that a loop carries may grow before it is widened.
const CARRIED_PATIENCE: u8 = 3;
/// The same for any other value. It is higher, so that what follows from a widened value is not widened again.
const PATIENCE: u8 = 24;

/// The interval of each value of one graph.
#[derive(Clone)]
pub struct Ranges(Vec<Interval>);

impl Ranges {
    /// Nothing is known of a value that was added after the analysis.
    pub fn of(&self, value: Value) -> Interval {
        self.0.get(value.index()).copied().unwrap_or(Interval::ALL)
    }
}

/// The ranges of each graph. `stored_int64` bounds the module's int64 inputs and variables.
pub fn analyze(module: &Module, stored_int64: Interval) -> Vec<Ranges> {
    let mut analysis = Analysis::new(module, stored_int64);
    for entry in &module.entries {
        analysis.open_inputs(entry.graph, stored_int64);
    }
    while let Some(place) = analysis.pending.pop_front() {
        analysis.graphs[place.graph].is_pending[place.op.index()] = false;
        analysis.visit(place);
    }
    analysis
        .graphs
        .into_iter()
        .map(|state| state.ranges)
        .collect()
}

#[derive(Clone, Copy)]
struct Place {
    graph: usize,
    op: OpId,
}

struct GraphState {
    ranges: Ranges,
    /// What the uses of each value allow it to be.
    valid: Vec<Interval>,
    growths: Vec<u8>,
    is_pending: Vec<bool>,
    callers: Vec<Place>,
}

impl GraphState {
    fn new(graph: &Graph) -> GraphState {
        let mut ranges = vec![Interval::EMPTY; graph.value_capacity()];
        let mut is_computed = vec![false; graph.value_capacity()];
        for value in graph
            .inputs
            .iter()
            .chain(graph.ops().flat_map(|op| &op.outputs))
        {
            is_computed[value.index()] = true;
        }
        for &value in graph.ops().flat_map(|op| &op.inputs).chain(graph.outputs()) {
            if !is_computed[value.index()] && ranges[value.index()].is_empty() {
                ranges[value.index()] = rules::of_stored(graph, value);
            }
        }
        GraphState {
            ranges: Ranges(ranges),
            valid: uses::valid_ranges(graph),
            growths: vec![0; graph.value_capacity()],
            is_pending: vec![false; graph.op_capacity()],
            callers: Vec::new(),
        }
    }
}

struct Analysis<'a> {
    module: &'a Module,
    stored_int64: Interval,
    graphs: Vec<GraphState>,
    pending: VecDeque<Place>,
}

impl<'a> Analysis<'a> {
    fn new(module: &'a Module, stored_int64: Interval) -> Analysis<'a> {
        let mut analysis = Analysis {
            module,
            stored_int64,
            graphs: module.graphs.iter().map(GraphState::new).collect(),
            pending: VecDeque::new(),
        };
        for (index, graph) in module.graphs.iter().enumerate() {
            for id in graph.op_ids() {
                let place = Place {
                    graph: index,
                    op: id,
                };
                analysis.enqueue(place);
                for (_, callee) in graph.op(id).callees() {
                    analysis.graphs[callee].callers.push(place);
                }
            }
        }
        // An op that this analysis does not follow may run a graph on anything.
        for (index, entries) in module.entries_by_graph().iter().enumerate() {
            let is_entry = !entries.is_empty();
            let callers = &analysis.graphs[index].callers;
            let is_opaque =
                |place: &Place| !is_followed(module, module.graphs[place.graph].op(place.op));
            if callers.iter().any(is_opaque) || (callers.is_empty() && !is_entry) {
                analysis.open_inputs(index, Interval::of_dtype(DType::I64));
            }
        }
        analysis
    }

    fn open_inputs(&mut self, index: usize, int64: Interval) {
        let graph = &self.module.graphs[index];
        for &input in &graph.inputs {
            self.grow(index, input, unknown(graph.dtype(input), int64), PATIENCE);
        }
    }

    fn enqueue(&mut self, place: Place) {
        let is_pending = &mut self.graphs[place.graph].is_pending[place.op.index()];
        if !std::mem::replace(is_pending, true) {
            self.pending.push_back(place);
        }
    }

    fn range(&self, index: usize, value: Value) -> Interval {
        self.graphs[index].ranges.of(value)
    }

    fn grow(&mut self, index: usize, value: Value, by: Interval, patience: u8) {
        let graph = &self.module.graphs[index];
        let state = &mut self.graphs[index];
        let valid = state.valid[value.index()];
        let before = state.ranges.of(value);
        let mut after = before.hull(by.stored_as(graph.dtype(value)).clamped_to(valid));
        if after == before {
            return;
        }

        let growths = &mut state.growths[value.index()];
        *growths = growths.saturating_add(1);
        if *growths > patience {
            let all = Interval::of_dtype(graph.dtype(value));
            after = after.widened(before, all).clamped_to(valid);
        }
        state.ranges.0[value.index()] = after;
        for op in graph.users(value) {
            self.enqueue(Place { graph: index, op });
        }
    }

    fn visit(&mut self, place: Place) {
        let graph = &self.module.graphs[place.graph];
        let op = graph.op(place.op);
        match op.code {
            Code::Return => {
                for caller in self.graphs[place.graph].callers.clone() {
                    self.enqueue(caller);
                }
            }
            Code::If if is_followed(self.module, op) => self.visit_branches(place.graph, op),
            Code::While if is_followed(self.module, op) => self.visit_loop(place.graph, op),
            Code::ReadVariable => {
                for &output in &op.outputs {
                    let range = unknown(graph.dtype(output), self.stored_int64);
                    self.grow(place.graph, output, range, PATIENCE);
                }
            }
            _ => {
                let results = rules::of_results(graph, op, &self.graphs[place.graph].ranges);
                for (&output, range) in op.outputs.iter().zip(results) {
                    self.grow(place.graph, output, range, PATIENCE);
                }
            }
        }
    }

    fn visit_branches(&mut self, index: usize, op: &Op) {
        for (_, callee) in op.callees() {
            let branch = &self.module.graphs[callee];
            for (&input, &operand) in branch.inputs.iter().zip(&op.inputs[1..]) {
                self.grow(callee, input, self.range(index, operand), PATIENCE);
            }
            for (&output, &result) in op.outputs.iter().zip(branch.outputs()) {
                self.grow(index, output, self.range(callee, result), PATIENCE);
            }
        }
    }

    /// The condition's inputs see every value that is carried, from the first to the last.
    fn visit_loop(&mut self, index: usize, op: &Op) {
        let [condition_index, body_index] = op.loop_parts();
        let condition = &self.module.graphs[condition_index];
        let body = &self.module.graphs[body_index];
        for (slot, &carried) in condition.inputs.iter().enumerate() {
            let first = self.range(index, op.inputs[slot]);
            let next = self.range(body_index, body.outputs()[slot]);
            self.grow(condition_index, carried, first.hull(next), CARRIED_PATIENCE);
        }

        let comparisons = uses::comparisons_that_hold(condition);
        for (slot, &carried) in condition.inputs.iter().enumerate() {
            let ranges = &self.graphs[condition_index].ranges;
            let range = ranges.of(carried);
            let allowed = comparisons
                .iter()
                .map(|comparison| comparison.allows(carried, ranges));
            let inside = allowed.fold(range, Interval::intersection);
            self.grow(body_index, body.inputs[slot], inside, PATIENCE);
            self.grow(index, op.outputs[slot], range, PATIENCE);
        }
    }
}

fn unknown(dtype: DType, int64: Interval) -> Interval {
    if dtype == DType::I64 {
        int64
    } else {
        Interval::of_dtype(dtype)
    }
}

/// Whether the op is an IF or a WHILE whose operands and results match those of its graphs, as a file's need not.
fn is_followed(module: &Module, op: &Op) -> bool {
    let has_ports = |index: usize, inputs: usize, outputs: usize| {
        let graph = &module.graphs[index];
        graph.inputs.len() == inputs && graph.outputs().len() == outputs
    };
    let operands = op.inputs.len();
    let results = op.outputs.len();
    if op.callees().count() != 2 || operands == 0 {
        return false;
    }
    match op.code {
        Code::If => op
            .callees()
            .all(|(_, branch)| has_ports(branch, operands - 1, results)),
        Code::While => {
            let [condition, body] = op.loop_parts();
            operands == results
                && has_ports(condition, operands, 1)
                && has_ports(body, operands, results)
        }
        _ => false,
    }
}
