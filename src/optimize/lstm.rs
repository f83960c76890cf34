//! Recognises a loop that is an LSTM, whichever library wrote it, and fuses it into one op.

use super::control::{row_index, sole_callers, step};
use super::pattern::{both_orders, require};
use super::reshapes::permutation;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Graph, Module, Op, OpId, Value, attrs};
use crate::ops::{Builder, Effects, Purity, lstm};
use crate::schema::keys::{AXIS, TIME_MAJOR};
use crate::schema::{Activation, Code};
use crate::tensor::{Span, Tensor};
use anyhow::Result;

pub const RULES: &[Rule] = rules![take_batch_major_input: UnidirectionalSequenceLstm];

/// Returns whether any loop was fused.
pub fn fuse(module: &mut Module, effects: &Effects) -> bool {
    let mut fused = false;
    for (graph, id) in sole_callers(module, Code::While) {
        let (outer, op) = (&module.graphs[graph], module.graphs[graph].op(id).clone());
        let [cond, body] = op.loop_parts().map(|part| &module.graphs[part]);
        if let Some(found) =
            recognise(outer, &op, cond, body).filter(|_| effects.purity(&op) != Purity::Writes)
        {
            fused |= found.replace(&mut module.graphs[graph], id).is_ok();
        }
    }
    fused
}

/// What a loop's result holds, in terms of the LSTM's output at every step.
#[derive(Clone, Copy)]
enum Outcome {
    Sequence,
    LastStep,
}

/// The numbers are those of loop variables.
struct Lstm {
    sequence: usize,
    states: [usize; 2],
    input_weights: Tensor,
    recurrent_weights: Tensor,
    bias: Vec<f32>,
    outcomes: Vec<(usize, Outcome)>,
}

fn recognise(outer: &Graph, op: &Op, cond: &Graph, body: &Graph) -> Option<Lstm> {
    let variable = |value: Value| body.inputs.iter().position(|&input| input == value);
    let (hidden, (gates, cell)) = body
        .outputs()
        .iter()
        .enumerate()
        .find_map(|(index, &next)| Some((index, cell_step(body, next)?)))?;
    let (next_hidden, mut terms) = (body.outputs()[hidden], Vec::new());
    summands(body, gates, &mut terms, 3);
    let (constants, layers): (Vec<_>, Vec<_>) = terms
        .into_iter()
        .partition(|&term| body.as_constant(term).is_some());
    let layers: Vec<_> = layers
        .into_iter()
        .map(|term| body.made_by(term, Code::FullyConnected))
        .collect::<Option<_>>()?;
    let [first, second] = &layers[..] else {
        return None;
    };
    let (input, recurrent) = if first.inputs[0] == body.inputs[hidden] {
        (second, first)
    } else {
        (first, second)
    };
    require(recurrent.inputs[0] == body.inputs[hidden] && body.is_f32(gates))?;

    let gather = body
        .made_by(input.inputs[0], Code::Gather)
        .filter(|gather| gather.attrs.get(AXIS) == 0)?;
    let (sequence, time) = (variable(gather.inputs[0])?, variable(gather.inputs[1])?);
    require(
        body.outputs()[sequence] == gather.inputs[0]
            && step(body, time) == Some(1)
            && outer.fact(op.inputs[time]).int() == Some(0),
    )?;
    let [steps, batch, depth] = outer
        .ty(op.inputs[sequence])
        .dims
        .as_deref()?
        .try_into()
        .ok()?;
    require(
        body.ty(gather.inputs[1]).rank() == Some(0)
            && runs_until(outer, op, cond, body, cond.outputs()[0], time, steps),
    )?;

    let (input_weights, recurrent_weights) = (
        body.as_constant(input.inputs[1])?.clone(),
        body.as_constant(recurrent.inputs[1])?.clone(),
    );
    let units = recurrent_weights.shape()[1];
    // The kernel's states are tensors of a fixed size.
    let has_state_shape = |state: usize| {
        batch.value().is_some()
            && outer.ty(op.inputs[state]).dims == Some(vec![batch, units.into()])
    };
    require(
        input_weights.shape() == [4 * units, depth.value()? as usize]
            && recurrent_weights.shape()[0] == 4 * units,
    )?;
    require(has_state_shape(hidden) && has_state_shape(cell))?;
    let mut bias = vec![0.0; 4 * units];
    for part in layers
        .iter()
        .filter_map(|layer| layer.inputs.get(2).copied())
        .chain(constants)
        .filter(|&part| part != Value::ABSENT)
    {
        let part = body
            .as_constant(part)
            .filter(|part| part.shape() == [4 * units])?;
        bias.iter_mut()
            .zip(part.values::<f32>().iter())
            .for_each(|(sum, term)| *sum += term);
    }

    let outcome = |index: usize| {
        let next = body.outputs()[index];
        let fills_list = body
            .made_by(next, Code::DynamicUpdateSlice)
            .is_some_and(|write| {
                write.inputs[0] == body.inputs[index]
                    && unreshaped(body, write.inputs[1]) == next_hidden
                    && row_index(body, write.inputs[2]) == Some(gather.inputs[1])
            });
        if fills_list && outer.ty(op.inputs[index]).dims == Some(vec![steps, batch, units.into()]) {
            return Some((index, Outcome::Sequence));
        }
        (unreshaped(body, next) == next_hidden && outer.ty(op.outputs[index]).shape().is_some())
            .then_some((index, Outcome::LastStep))
    };
    let outcomes = (0..op.outputs.len())
        .filter(|&index| outer.users(op.outputs[index]).len() > 0)
        .map(outcome)
        .collect::<Option<_>>()?;
    Some(Lstm {
        sequence,
        states: [hidden, cell],
        input_weights,
        recurrent_weights,
        bias,
        outcomes,
    })
}

/// Matches `sigmoid(o) * tanh(sigmoid(f) * c + sigmoid(i) * tanh(g))`, where `i, f, g, o` are the quarters of one tensor
/// and the sum is the next `c`. Gives that tensor, and the variable `c`.
fn cell_step(body: &Graph, next_hidden: Value) -> Option<(Value, usize)> {
    let behind = |value, code| Some(body.made_by(value, code)?.inputs[0]);
    let gated = |value| {
        both_orders(&*body.made_by(value, Code::Mul)?)
            .find_map(|(gate, other)| Some((behind(gate, Code::Logistic)?, other)))
    };
    let (output_gate, squashed) = gated(next_hidden)?;
    let (next_cell, split) = (
        behind(squashed, Code::Tanh)?,
        body.made_by(output_gate, Code::Split)?,
    );
    let [input_gate, forget_gate, candidate, last] = split.outputs[..] else {
        return None;
    };
    require(
        last == output_gate
            && body.ty(split.inputs[1]).rank() == Some(2)
            && matches!(body.fact(split.inputs[0]).int(), Some(1 | -1)),
    )?;
    let cell = body.outputs().iter().position(|&next| next == next_cell)?;
    let is_new = |value| {
        gated(value).is_some_and(|(gate, other)| {
            gate == input_gate && behind(other, Code::Tanh) == Some(candidate)
        })
    };
    let mut orders = both_orders(&*body.made_by(next_cell, Code::Add)?);
    orders
        .any(|(old, new)| gated(old) == Some((forget_gate, body.inputs[cell])) && is_new(new))
        .then_some((split.inputs[1], cell))
}

fn summands(body: &Graph, value: Value, terms: &mut Vec<Value>, depth: usize) {
    match body.made_by(value, Code::Add).filter(|_| depth > 0) {
        Some(add) => add
            .inputs
            .iter()
            .for_each(|&term| summands(body, term, terms, depth - 1)),
        None => terms.push(value),
    }
}

fn unreshaped(body: &Graph, value: Value) -> Value {
    body.source(value)
        .filter(|op| matches!(op.code, Code::Reshape | Code::ExpandDims))
        .map_or(value, |op| op.inputs[0])
}

/// Whether `pred` is `time < steps`, however many times it says so.
fn runs_until(
    outer: &Graph,
    op: &Op,
    cond: &Graph,
    body: &Graph,
    pred: Value,
    time: usize,
    steps: Dim,
) -> bool {
    let is_bound = |bound: Value| {
        let invariant = cond
            .inputs
            .iter()
            .position(|&input| input == bound)
            .filter(|&index| body.outputs()[index] == body.inputs[index]);
        invariant
            .map_or(cond.fact(bound), |index| outer.fact(op.inputs[index]))
            .elements()
            == Some(vec![Some(steps)])
    };
    let is_test = |pred| {
        cond.made_by(pred, Code::Less)
            .is_some_and(|less| less.inputs[0] == cond.inputs[time] && is_bound(less.inputs[1]))
    };
    cond.made_by(pred, Code::LogicalAnd).map_or_else(
        || is_test(pred),
        |both| both.inputs.iter().all(|&part| is_test(part)),
    )
}

impl Lstm {
    fn replace(self, graph: &mut Graph, id: OpId) -> Result<()> {
        let (op, mut b) = (graph.op(id).clone(), Builder::before(graph, id));
        let mut operands = vec![Value::ABSENT; lstm::OPERANDS];
        operands[0] = op.inputs[self.sequence];
        operands[lstm::STATES].copy_from_slice(&self.states.map(|state| op.inputs[state]));
        let units = self.bias.len() / 4;
        let stacked = [
            (lstm::INPUT_WEIGHTS, self.input_weights),
            (lstm::RECURRENT_WEIGHTS, self.recurrent_weights),
            (lstm::BIASES, Tensor::vector(self.bias)),
        ];
        for (places, all_gates) in stacked {
            places.enumerate().for_each(|(gate, place)| {
                operands[place] = b.constant(all_gates.narrowed(0, Span::run(gate * units, units)))
            });
        }
        let options = attrs![
            FUSED_ACTIVATION_FUNCTION = Activation::Tanh,
            TIME_MAJOR = true
        ];
        let sequence = b.emit(Code::UnidirectionalSequenceLstm, &operands, options)?;
        for (index, outcome) in self.outcomes {
            let result = match outcome {
                Outcome::Sequence => sequence,
                Outcome::LastStep => {
                    let (last, shape) = (b.element(sequence, -1)?, b.shape(op.outputs[index])?);
                    b.reshape(last, shape)?
                }
            };
            b.replace_uses(op.outputs[index], result);
        }
        graph.erase(id);
        Ok(())
    }
}

const SWAP: [usize; 3] = [1, 0, 2];

/// Keras transposes its input for the loop, and the result back. The kernel takes either order.
fn take_batch_major_input(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.attrs.get(TIME_MAJOR))?;
    let backwards = b
        .solely_made_by(op.inputs[0], Code::ReverseV2)
        .filter(|reverse| b.fact(reverse.inputs[1]).int() == Some(0));
    let swap = b.source(
        backwards
            .as_ref()
            .map_or(op.inputs[0], |reverse| reverse.inputs[0]),
    )?;
    // With a batch of one, the transpose has become a reshape.
    let only_moves_a_one = matches!((&b.dims(*swap.inputs.first()?).ok()?[..], &b.dims(swap.output()).ok()?[..]),
        (&[one, steps, depth], &[own_steps, batch, own_depth]) if one.is(1) && batch.is(1) && (steps, depth) == (own_steps, own_depth));
    require(
        (swap.code == Code::Reshape && only_moves_a_one)
            || (swap.code == Code::Transpose && permutation(b, &swap)? == SWAP),
    )?;
    let (mut input, time_axis) = (swap.inputs[0], b.ints(&[1]));
    if backwards.is_some() {
        input = b.apply(Code::ReverseV2, &[input, time_axis]).ok()?;
    }
    let sequence = b
        .emit(
            op.code,
            &[&[input], &op.inputs[1..]].concat(),
            op.attrs.clone().with(TIME_MAJOR, false),
        )
        .ok()?;
    b.transpose(sequence, &SWAP).ok()
}
