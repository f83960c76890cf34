//! Finds the floats that hold integers. A cast back to integers truncates, so any rounding would leave an index off by one.
//!
//! A forward pass marks the values that may hold whole numbers: what comes from inputs, integers and tables through
//! nothing but moves and exact arithmetic. A backward walk from each cast then collects those of them that it depends on,
//! through loops, branches and variables too.
//!
//! An app truncates too, when it reads a class from a float output. So integers that are only moved to an output count as well.

use super::Settings;
use super::sites::{Located, OpSite, floats, is_float, sites};
use crate::ir::{Graph, Module, Op, Value};
use crate::ops;
use crate::schema::Code::*;
use crate::tensor::{DType, Span, Tensor};
use rustc_hash::FxHashSet;

/// The floats that must not be rounded, constants and inputs included.
pub fn exact_values(module: &Module, settings: &Settings) -> FxHashSet<Located> {
    let mut exact = truncated_values(module);
    let gives_floats = settings.output_type.is_none_or(|dtype| dtype == DType::F32);
    if settings.activations().is_some() && gives_floats && !settings.integer_only {
        for entry in &module.entries {
            let labels = returned_labels(&module.graphs[entry.graph]);
            exact.extend(labels.into_iter().map(|value| (entry.graph, value)));
        }
    }
    exact
}

/// The floats through which integers reach the graph's results, perhaps with an offset.
fn returned_labels(graph: &Graph) -> FxHashSet<Value> {
    let mut labels = FxHashSet::default();
    for op in graph.ops().filter(|op| graph.is_ordinary(op)) {
        let is_label = |input: &Value| labels.contains(input);
        let is_offset = |&input: &Value| graph.as_constant(input).is_some_and(is_whole);
        let gives_labels = match op.code {
            Cast => graph.dtype(op.inputs[0]).is_integer(),
            Add | Sub => op.inputs.iter().any(is_label) && op.inputs.iter().any(is_offset),
            _ => only_picks(op) && op.inputs.iter().any(is_label),
        };
        if gives_labels {
            labels.extend(floats(graph, &op.outputs));
        }
    }

    let mut returned = FxHashSet::default();
    let mut pending = graph.outputs().to_vec();
    while let Some(value) = pending.pop() {
        if labels.contains(&value) && returned.insert(value) {
            let producer = graph.producer(value).map(|id| graph.op(id));
            pending.extend(producer.into_iter().flat_map(|op| &op.inputs));
        }
    }
    returned
}

/// The floats that a cast to integers depends on.
pub fn truncated_values(module: &Module) -> FxHashSet<Located> {
    let truncations = sites(module).filter(|site| is_truncation(site.graph, site.op));
    let mut pending: Vec<_> = truncations
        .map(|site| (site.index, site.op.inputs[0]))
        .collect();
    if pending.is_empty() {
        return FxHashSet::default();
    }

    let may_be_whole: Vec<_> = module.graphs.iter().map(possibly_whole_results).collect();
    let calls = Calls::of(module);
    let mut exact = FxHashSet::default();
    while let Some((index, value)) = pending.pop() {
        let graph = &module.graphs[index];
        let is_candidate = graph.producer(value).is_none() || may_be_whole[index].contains(&value);
        if is_float(graph, value) && is_candidate && exact.insert((index, value)) {
            calls.add_sources(index, value, &mut pending);
        }
    }
    exact
}

fn is_truncation(graph: &Graph, op: &Op) -> bool {
    op.code == Cast
        && !op.is_opaque()
        && is_float(graph, op.inputs[0])
        && graph.dtype(op.output()).is_integer()
}

/// Whether a constant has nothing but whole numbers. Trained weights fail at once, so few of them are read.
pub fn is_whole(tensor: &Tensor) -> bool {
    const FIRST_LOOK: usize = 64;
    let all_whole = |part: &Tensor| part.values::<f32>().iter().all(|&x| x == x.trunc());
    let flat = tensor.reshaped(&[tensor.len()]);
    all_whole(&flat.narrowed(0, Span::run(0, FIRST_LOOK.min(flat.len())))) && all_whole(tensor)
}

/// The ops' results that may hold whole numbers, in all their elements or in some.
fn possibly_whole_results(graph: &Graph) -> FxHashSet<Value> {
    let mut whole = FxHashSet::default();
    for op in graph.ops().filter(|op| graph.is_ordinary(op)) {
        let mut floats = op
            .inputs
            .iter()
            .copied()
            .filter(|&input| is_float(graph, input));
        let is_computed_whole =
            |value: Value| graph.producer(value).is_none() || whole.contains(&value);
        let gives_whole = match op.code {
            Floor | Ceil | Round | Cast | While | If | ReadVariable => true,
            // A table or an input may hold ids beside other features.
            _ if only_picks(op) => floats.clone().next().is_none() || floats.any(is_computed_whole),
            // A division by a power of two arrives as a product with its reciprocal.
            Mul => floats.all(is_computed_whole),
            // The constants come last, since reading them is slow.
            _ if is_exact_arithmetic(op) => {
                floats.clone().all(is_computed_whole)
                    && floats
                        .filter_map(|input| graph.as_constant(input))
                        .all(is_whole)
            }
            _ => false,
        };
        if gives_whole {
            whole.extend(op.outputs.iter().copied());
        }
    }
    whole
}

fn only_picks(op: &Op) -> bool {
    ops::only_moves(op.code) || matches!(op.code, Select | SelectV2 | TopkV2 | OneHot)
}

fn is_exact_arithmetic(op: &Op) -> bool {
    matches!(
        op.code,
        Add | AddN | Sub | Div | FloorDiv | FloorMod | Neg | Abs | Square | Relu
    ) || matches!(
        op.code,
        Sum | Cumsum | ReduceProd | BatchMatmul | FullyConnected
    ) || matches!(op.code, Maximum | Minimum | ReduceMax | ReduceMin)
}

/// How values pass from one graph to another.
struct Calls<'a> {
    module: &'a Module,
    /// By graph: the ops that run it, each with the index of its own graph.
    callers: Vec<Vec<(usize, &'a Op)>>,
    /// Everything that is ever assigned to a variable.
    assigned: Vec<Located>,
}

impl<'a> Calls<'a> {
    fn of(module: &'a Module) -> Calls<'a> {
        let mut callers = vec![Vec::new(); module.graphs.len()];
        let mut assigned = Vec::new();
        for OpSite { index, op, .. } in sites(module) {
            for (_, callee) in op.callees() {
                callers[callee].push((index, op));
            }
            if op.code == AssignVariable {
                assigned.extend(op.inputs.get(1).map(|&content| (index, content)));
            }
        }
        Calls {
            module,
            callers,
            assigned,
        }
    }

    /// Adds the values that `value` takes its elements from.
    fn add_sources(&self, index: usize, value: Value, sources: &mut Vec<Located>) {
        let graph = &self.module.graphs[index];
        let Some(id) = graph.producer(value) else {
            if let Some(position) = graph.inputs.iter().position(|&input| input == value) {
                for &(caller_index, caller) in &self.callers[index] {
                    self.add_passed(caller_index, caller, position, sources);
                }
            }
            return;
        };
        let op = graph.op(id);
        let position = op
            .outputs
            .iter()
            .position(|&output| output == value)
            .unwrap_or(0);
        match op.code {
            While => self.add_passed(index, op, position, sources),
            If => sources.extend(
                op.callees()
                    .map(|(_, branch)| (branch, self.module.graphs[branch].outputs()[position])),
            ),
            ReadVariable => sources.extend(&self.assigned),
            _ => sources.extend(op.inputs.iter().map(|&input| (index, input))),
        }
    }

    /// Adds what `caller` passes to its graphs at `position`.
    fn add_passed(&self, index: usize, caller: &Op, position: usize, sources: &mut Vec<Located>) {
        match caller.code {
            If => sources.push((index, caller.inputs[position + 1])),
            While => {
                let [condition, body] = caller.loop_parts();
                sources.push((index, caller.inputs[position]));
                sources.push((condition, self.module.graphs[condition].inputs[position]));
                sources.push((body, self.module.graphs[body].outputs()[position]));
            }
            _ => {}
        }
    }
}
