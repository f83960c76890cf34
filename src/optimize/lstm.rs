//! Recognises a loop that is an LSTM, whichever library wrote it, and fuses it into one op.
//!
//! The loop is matched by what it computes. Its body must be an LSTM [`Cell`] on row `time` of a
//! sequence, `time` must count through all of the rows, and every result that is used must follow
//! from the hidden state at each step, which is all that UNIDIRECTIONAL_SEQUENCE_LSTM gives.

mod cell;

use super::loops::{Loop, is_invariant, row_index, sole_callers, variable_of};
use super::pattern::require;
use super::reshapes::permutation;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Graph, Module, Op, OpId, Value, attrs};
use crate::ops::{Builder, Effects, Purity, lstm};
use crate::schema::keys::{AXIS, TIME_MAJOR};
use crate::schema::{Activation, Code};
use crate::tensor::Span;
use anyhow::Result;
use cell::{Cell, GATES};

pub const RULES: &[Rule] = rules![take_batch_major_input: UnidirectionalSequenceLstm];

/// Transposes `[batch, time, depth]` into `[time, batch, depth]`, and back.
const SWAP_BATCH_AND_TIME: [usize; 3] = [1, 0, 2];

/// Returns whether any loop was fused.
pub fn fuse(module: &mut Module, effects: &Effects) -> bool {
    let mut fused = false;
    for caller in sole_callers(module, Code::While) {
        let looped = Loop::at(module, caller);
        if effects.purity(looped.op) == Purity::Writes {
            continue;
        }
        if let Some(found) = Lstm::recognise(&looped) {
            let outer = &mut module.graphs[caller.graph];
            fused |= found.replace(outer, caller.id).is_ok();
        }
    }
    fused
}

/// A loop's pass over a `[steps, batch, depth]` sequence, one row an iteration.
struct Scan {
    /// The loop variable that holds the sequence.
    sequence: usize,
    /// The loop variable that counts its rows.
    time: usize,
    steps: Dim,
    batch: Dim,
    depth: Dim,
}

impl Scan {
    /// Matches a loop in which `row` is `sequence[time]`, for `time` in `0..steps`.
    fn of(looped: &Loop, row: Value) -> Option<Scan> {
        let Loop {
            op, outer, body, ..
        } = looped;
        let gather = body.made_by(row, Code::Gather)?;
        require(gather.attrs.get(AXIS) == 0 && body.ty(gather.inputs[1]).rank()? == 0)?;

        let sequence = variable_of(body, gather.inputs[0])?;
        require(is_invariant(body, sequence))?;
        let &[steps, batch, depth] = outer.ty(op.inputs[sequence]).dims.as_deref()? else {
            return None;
        };

        let time = variable_of(body, gather.inputs[1])?;
        require(outer.fact(op.inputs[time]).int()? == 0 && looped.step(time)? == 1)?;
        require(runs_until(looped, time, steps))?;

        Some(Scan {
            sequence,
            time,
            steps,
            batch,
            depth,
        })
    }
}

/// Whether the loop's condition is `time < steps`, said once or twice.
fn runs_until(looped: &Loop, time: usize, steps: Dim) -> bool {
    let cond = looped.cond;
    let is_test = |test: Value| {
        cond.made_by(test, Code::Less).is_some_and(|less| {
            less.inputs[0] == cond.inputs[time] && always_equals(looped, less.inputs[1], steps)
        })
    };

    let goes_on = cond.outputs()[0];
    match cond.made_by(goes_on, Code::LogicalAnd) {
        Some(both) => both.inputs.iter().copied().all(is_test),
        None => is_test(goes_on),
    }
}

/// Whether a value of the loop's condition is `extent` in every iteration.
fn always_equals(looped: &Loop, value: Value, extent: Dim) -> bool {
    let Loop {
        op,
        outer,
        cond,
        body,
    } = looped;
    let fact = match variable_of(cond, value) {
        Some(variable) if is_invariant(body, variable) => outer.fact(op.inputs[variable]),
        _ => cond.fact(value),
    };
    fact.elements() == Some(vec![Some(extent)])
}

/// What a loop's result holds of the hidden state.
#[derive(Clone, Copy)]
enum Outcome {
    EveryStep,
    LastStep,
}

impl Outcome {
    fn of(looped: &Loop, cell: &Cell, scan: &Scan, variable: usize) -> Option<Outcome> {
        let Loop {
            op, outer, body, ..
        } = looped;
        let next = body.outputs()[variable];
        let next_hidden = body.outputs()[cell.states.hidden];

        // list[time] = next_hidden
        if let Some(write) = body.made_by(next, Code::DynamicUpdateSlice)
            && write.inputs[0] == body.inputs[variable]
            && before_reshape(body, write.inputs[1]) == next_hidden
            && row_index(body, write.inputs[2]) == Some(body.inputs[scan.time])
        {
            let list_dims = outer.ty(op.inputs[variable]).dims.as_deref()?;
            require(list_dims == [scan.steps, scan.batch, cell.units.into()])?;
            return Some(Outcome::EveryStep);
        }

        require(before_reshape(body, next) == next_hidden)?;
        require(outer.ty(op.outputs[variable]).shape().is_some())?;
        Some(Outcome::LastStep)
    }
}

fn before_reshape(body: &Graph, value: Value) -> Value {
    match body.source(value) {
        Some(op) if matches!(op.code, Code::Reshape | Code::ExpandDims) => op.inputs[0],
        _ => value,
    }
}

/// A loop that can be fused.
struct Lstm {
    cell: Cell,
    scan: Scan,
    /// By loop variable, for the results that are used.
    outcomes: Vec<(usize, Outcome)>,
}

impl Lstm {
    fn recognise(looped: &Loop) -> Option<Lstm> {
        let Loop {
            op, outer, body, ..
        } = looped;
        let cell = Cell::find(body)?;
        let scan = Scan::of(looped, cell.x)?;

        let depth = scan.depth.value()? as usize;
        require(cell.input_weights.shape() == [GATES * cell.units, depth])?;

        // The kernel's states are tensors of a fixed size.
        require(scan.batch.value().is_some())?;
        for state in [cell.states.hidden, cell.states.cell] {
            let dims = outer.ty(op.inputs[state]).dims.as_deref()?;
            require(dims == [scan.batch, cell.units.into()])?;
        }

        let mut outcomes = Vec::new();
        for (variable, &result) in op.outputs.iter().enumerate() {
            if outer.users(result).len() > 0 {
                outcomes.push((variable, Outcome::of(looped, &cell, &scan, variable)?));
            }
        }
        Some(Lstm {
            cell,
            scan,
            outcomes,
        })
    }

    /// Puts the fused op in place of the loop `id`.
    fn replace(&self, graph: &mut Graph, id: OpId) -> Result<()> {
        let op = graph.op(id).clone();
        let mut b = Builder::before(graph, id);

        let operands = self.operands(&mut b, &op);
        let options = attrs![
            FUSED_ACTIVATION_FUNCTION = Activation::Tanh,
            TIME_MAJOR = true
        ];
        let every_step = b.emit(Code::UnidirectionalSequenceLstm, &operands, options)?;

        for &(variable, outcome) in &self.outcomes {
            let old = op.outputs[variable];
            let new = match outcome {
                Outcome::EveryStep => every_step,
                Outcome::LastStep => {
                    let last = b.element(every_step, -1)?;
                    let shape = b.shape(old)?;
                    b.reshape(last, shape)?
                }
            };
            b.replace_uses(old, new);
        }
        graph.erase(id);
        Ok(())
    }

    /// The kernel's operands, among which each gate has its own weights and bias.
    fn operands(&self, b: &mut Builder, while_op: &Op) -> Vec<Value> {
        let cell = &self.cell;
        let hidden_state = while_op.inputs[cell.states.hidden];
        let cell_state = while_op.inputs[cell.states.cell];

        let mut operands = vec![Value::ABSENT; lstm::OPERANDS];
        operands[0] = while_op.inputs[self.scan.sequence];
        operands[lstm::STATES].copy_from_slice(&[hidden_state, cell_state]);

        let stacked = [
            (lstm::INPUT_WEIGHTS, &cell.input_weights),
            (lstm::RECURRENT_WEIGHTS, &cell.recurrent_weights),
            (lstm::BIASES, &cell.bias),
        ];
        for (positions, all_gates) in stacked {
            for (gate, position) in positions.enumerate() {
                let rows = Span::run(gate * cell.units, cell.units);
                operands[position] = b.constant(all_gates.narrowed(0, rows));
            }
        }
        operands
    }
}

/// `time_major_lstm(swap(x))` → `swap(batch_major_lstm(x))`, also with time reversed in between
///
/// Keras swaps the batch and time axes for the loop, and swaps them back in the result. The swap
/// that this rule emits cancels against the second.
fn take_batch_major_input(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.attrs.get(TIME_MAJOR))?;
    let unreversed = before_reversing_time(b, op.inputs[0]);
    let mut x = before_swapping_batch_and_time(b, unreversed.unwrap_or(op.inputs[0]))?;

    let time_axis = b.ints(&[1]);
    if unreversed.is_some() {
        x = b.apply(Code::ReverseV2, &[x, time_axis]).ok()?;
    }
    let every_step = b.emit_variant(op, x, op.attrs.clone().with(TIME_MAJOR, false))?;
    b.transpose(every_step, &SWAP_BATCH_AND_TIME).ok()
}

/// `x` where `value` is `x` reversed along its first axis, and is used nowhere else.
fn before_reversing_time(b: &Builder, value: Value) -> Option<Value> {
    let reverse = b.solely_made_by(value, Code::ReverseV2)?;
    require(b.fact(reverse.inputs[1]).int()? == 0)?;
    Some(reverse.inputs[0])
}

/// The batch-major sequence that `value` is the time-major form of.
fn before_swapping_batch_and_time(b: &Builder, value: Value) -> Option<Value> {
    let swap = b.source(value)?;
    let x = *swap.inputs.first()?;
    let before = b.dims(x).ok()?;
    let after = b.dims(value).ok()?;

    let is_swap = match (swap.code, &before[..]) {
        (Code::Transpose, _) => permutation(b, &swap)? == SWAP_BATCH_AND_TIME,
        // With a batch of one, the transpose has become a reshape.
        (Code::Reshape, &[batch, steps, depth]) => batch.is(1) && after == [steps, batch, depth],
        _ => false,
    };
    is_swap.then_some(x)
}
