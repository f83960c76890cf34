//! Makes a long loop fill its lists through a short window.
//!
//! The runtime copies every changed variable on each iteration, so filling n rows one by one moves
//! n² of them. Nested in a second loop, which cuts out about √n rows and puts them back, the same
//! loop moves n√n:
//!
//! ```text
//! while cond:                     while cond:
//!     list[time] = ...                window = list[first : first + size]
//!     time += 1               →       while cond and time < end:
//!                                         window[time - first] = ...
//!                                         time += 1
//!                                     list[first : first + size] = window
//! ```

use super::loops::{Caller, Loop, is_invariant, row_index, sole_callers, variable_of};
use super::pattern::require;
use crate::ir::{Dim, Graph, Module, Op, Type, Value};
use crate::ops::{Builder, Effects, Purity};
use crate::schema::Code;
use crate::schema::keys::{BODY_SUBGRAPH_INDEX, COND_SUBGRAPH_INDEX};
use crate::tensor::DType;
use anyhow::Result;

/// A list known to be shorter gains nothing.
const LEAST_ROWS: i64 = 200;

/// A window has `FEWEST_STEPS + n / ROWS_PER_STEP` rows, up to `MOST_STEPS`. That is near √n up to
/// a million rows, and needs no float op, which an integer model may not have.
const FEWEST_STEPS: f64 = 40.0;
const ROWS_PER_STEP: f64 = 128.0;
const MOST_STEPS: f64 = 512.0;

// The operands of DYNAMIC_UPDATE_SLICE.
const TARGET: usize = 0;
const UPDATE: usize = 1;
const START: usize = 2;

/// Returns whether any loop changed.
pub fn fill_through_windows(module: &mut Module, effects: &Effects) -> bool {
    let mut changed = false;
    for caller in sole_callers(module, Code::While) {
        let looped = Loop::at(module, caller);
        // The condition will be asked twice where a window ends.
        let may_repeat = looped
            .cond
            .ops()
            .all(|op| effects.purity(op) == Purity::Pure);
        if may_repeat && let Some(filling) = Filling::of(&looped) {
            changed |= filling.nest(module, caller).is_ok();
        }
    }
    changed
}

/// How a loop writes a long list, one row an iteration.
#[derive(Clone, Copy, PartialEq)]
struct RowWrite {
    /// The loop variable that counts the rows.
    time: usize,
    list_len: Dim,
}

impl RowWrite {
    /// Matches `list[time] = row`, where the loop does nothing else with the variable `list`.
    fn of(looped: &Loop, list: usize) -> Option<RowWrite> {
        let Loop { cond, body, .. } = looped;
        let old = body.inputs[list];
        let write = body.solely_made_by(body.outputs()[list], Code::DynamicUpdateSlice)?;
        require(write.inputs[TARGET] == old)?;
        require(body.users(old).len() == 1 && cond.users(cond.inputs[list]).len() == 0)?;

        let list_len = row_count(body, old)?;
        require(list_len.value().is_none_or(|len| len >= LEAST_ROWS))?;
        require(row_count(body, write.inputs[UPDATE])?.is(1))?;

        let row = row_index(body, write.inputs[START])?;
        let time = variable_of(body, row)?;
        require(body.dtype(row) == DType::I32 && looped.step(time)? == 1)?;
        Some(RowWrite { time, list_len })
    }
}

fn row_count(graph: &Graph, value: Value) -> Option<Dim> {
    graph.ty(value).dims.as_ref()?.first().copied()
}

/// The two variables that the inner loop has after the original ones.
struct Bounds {
    /// The row of the list at which the window starts.
    first: Value,
    /// The time at which the inner loop stops.
    end: Value,
}

/// The numbers of loop variables: a counter, and the lists of one length whose row it names.
struct Filling {
    time: usize,
    lists: Vec<usize>,
}

impl Filling {
    fn of(looped: &Loop) -> Option<Filling> {
        let body = looped.body;
        // Every variable must keep its size in bytes.
        for (&old, &new) in body.inputs.iter().zip(body.outputs()) {
            require(body.dtype(old).size() > 0 && body.ty(old).same_shape(body.ty(new)))?;
        }

        let variables = 0..body.inputs.len();
        let write = variables
            .clone()
            .find_map(|list| RowWrite::of(looped, list))?;
        let lists = variables.filter(|&list| RowWrite::of(looped, list) == Some(write));
        Some(Filling {
            time: write.time,
            lists: lists.collect(),
        })
    }

    /// The loop's graphs become the inner loop's, and the op gets new ones.
    fn nest(&self, module: &mut Module, caller: Caller) -> Result<()> {
        let op = caller.op(module);
        let [cond, body] = op.loop_parts();

        // The module changes only once all three graphs have been built.
        let (outer_body, types) = self.outer_body(&module.graphs[body], &op)?;
        let inner_cond = self.inner_cond(module.graphs[cond].clone(), &types, &op)?;
        let inner_body = self.inner_body(module.graphs[body].clone(), &types, &op)?;

        module.graphs[body] = inner_body;
        let outer_cond = std::mem::replace(&mut module.graphs[cond], inner_cond);

        let mut attrs = op.attrs.clone();
        attrs = attrs.with(COND_SUBGRAPH_INDEX, module.add_graph(outer_cond) as i64);
        attrs = attrs.with(BODY_SUBGRAPH_INDEX, module.add_graph(outer_body) as i64);
        module.graphs[caller.graph].set_attrs(caller.id, attrs);
        Ok(())
    }

    /// Cuts out the windows, runs the inner loop, and puts them back. Also gives the types of the
    /// inner loop's variables.
    fn outer_body(&self, body: &Graph, op: &Op) -> Result<(Graph, Vec<Type>)> {
        let mut graph = Graph::new(format!("{}/window", body.name));
        for &input in &body.inputs {
            graph.add_input(body.ty(input).clone());
        }
        let old = graph.inputs.clone();
        let mut b = Builder::new(&mut graph, op.origin.clone());

        let (rows, bounds) = next_window(&mut b, old[self.lists[0]], old[self.time])?;
        let mut operands = old.clone();
        operands.extend([bounds.first, bounds.end]);
        for &list in &self.lists {
            operands[list] = b.gather(old[list], rows, 0)?;
        }

        let types: Vec<_> = operands.iter().map(|&value| b.ty(value).clone()).collect();
        let results = b.emit_declared(Code::While, &operands, op.attrs.clone(), types.clone())?;

        let mut outputs = Vec::new();
        for (variable, (&before, after)) in old.iter().zip(results).enumerate() {
            let output = if self.lists.contains(&variable) {
                write_rows(&mut b, before, after, bounds.first)?
            } else if is_invariant(body, variable) {
                // The runtime does not copy an unchanged variable whose result is unused.
                before
            } else {
                after
            };
            outputs.push(output);
        }
        graph.set_outputs(&outputs);
        Ok((graph, types))
    }

    /// `cond` → `cond and time < end`
    fn inner_cond(&self, mut cond: Graph, types: &[Type], op: &Op) -> Result<Graph> {
        let bounds = self.take_windows(&mut cond, types);
        let time = cond.inputs[self.time];
        let goes_on = cond.outputs()[0];

        let mut b = Builder::new(&mut cond, op.origin.clone());
        let is_inside = b.less(time, bounds.end)?;
        let both = b.apply(Code::LogicalAnd, &[goes_on, is_inside])?;
        cond.set_outputs(&[both]);
        Ok(cond)
    }

    /// `list[time] = row` → `window[time - first] = row`
    fn inner_body(&self, mut body: Graph, types: &[Type], op: &Op) -> Result<Graph> {
        let bounds = self.take_windows(&mut body, types);
        let inputs = body.inputs.clone();
        let mut outputs = body.outputs().to_vec();
        outputs.extend([bounds.first, bounds.end]);
        let old_writes: Vec<_> = self
            .lists
            .iter()
            .filter_map(|&list| body.producer(outputs[list]))
            .collect();

        let mut b = Builder::new(&mut body, op.origin.clone());
        let offset = b.sub(inputs[self.time], bounds.first)?;
        for (&list, &write) in self.lists.iter().zip(&old_writes) {
            let row = b.op(write).inputs[UPDATE];
            outputs[list] = write_rows(&mut b, inputs[list], row, offset)?;
        }

        body.set_outputs(&outputs);
        for write in old_writes {
            body.erase(write);
        }
        Ok(body)
    }

    /// Changes a graph's inputs to the inner loop's: windows in place of the lists, and the bounds.
    fn take_windows(&self, graph: &mut Graph, types: &[Type]) -> Bounds {
        for &list in &self.lists {
            let input = graph.inputs[list];
            *graph.fact_mut(input) = types[list].clone().into();
        }

        let first = graph.add_input(Type::scalar(DType::I32));
        let end = graph.add_input(Type::scalar(DType::I32));
        Bounds { first, end }
    }
}

/// `list` with `rows` written over it from row `first` on.
fn write_rows(b: &mut Builder, list: Value, rows: Value, first: Value) -> Result<Value> {
    let start = b.row_start(list, first)?;
    b.apply(Code::DynamicUpdateSlice, &[list, rows, start])
}

/// The indices of the rows and the bounds of the window for the steps from `time` on.
///
/// It stays inside the list, so a write out of range is clamped to the same row as without it.
fn next_window(b: &mut Builder, list: Value, time: Value) -> Result<(Value, Bounds)> {
    let len = b.dim(list, 0)?;
    let extra_steps = b.floor_div(len, ROWS_PER_STEP)?;
    let steps = b.add(extra_steps, FEWEST_STEPS)?;
    let steps = b.minimum(steps, MOST_STEPS)?;

    let size = b.minimum(len, steps)?;
    let latest_first = b.sub(len, size)?;
    let first = b.clamp(time, 0.0, latest_first)?;

    let offsets = b.iota(size)?;
    let rows = b.add(offsets, first)?;
    let end = b.add(time, steps)?;
    Ok((rows, Bounds { first, end }))
}
