//! Matches the arithmetic of one LSTM step in a loop's body.
//!
//! ```text
//! i, f, g, o   = split(dense(x) + dense(hidden) + bias, 4)
//! next_cell    = sigmoid(f) * cell + sigmoid(i) * tanh(g)
//! next_hidden  = sigmoid(o) * tanh(next_cell)
//! ```

use crate::ir::{Graph, Op, Value};
use crate::optimize::pattern::{both_orders, require};
use crate::schema::Code;
use crate::tensor::Tensor;

/// The input, forget, cell and output gates, in the order of both the split and the kernel.
pub const GATES: usize = 4;

/// How deep the additions that make up the gates may nest.
const MOST_NESTED_SUMS: usize = 3;

// The operands of FULLY_CONNECTED after its input.
const WEIGHTS: usize = 1;
const BIAS: usize = 2;

/// One step. The weights and the bias hold all gates, stacked along their first axis.
pub struct Cell {
    /// What the step reads of the sequence.
    pub x: Value,
    pub states: States,
    pub units: usize,
    pub input_weights: Tensor,
    pub recurrent_weights: Tensor,
    pub bias: Tensor,
}

/// The loop variables that an LSTM updates.
pub struct States {
    pub hidden: usize,
    pub cell: usize,
}

impl Cell {
    pub fn find(body: &Graph) -> Option<Cell> {
        let (states, gates) =
            (0..body.outputs().len()).find_map(|hidden| state_update(body, hidden))?;
        require(body.is_f32(gates))?;

        let mut layers = Vec::new();
        let mut constants = Vec::new();
        for term in summands(body, gates, MOST_NESTED_SUMS) {
            match body.as_constant(term) {
                Some(_) => constants.push(term),
                None => layers.push(body.made_by(term, Code::FullyConnected)?),
            }
        }

        let hidden = body.inputs[states.hidden];
        let (input, recurrent) = match &layers[..] {
            [recurrent, input] if recurrent.inputs[0] == hidden => (input, recurrent),
            [input, recurrent] if recurrent.inputs[0] == hidden => (input, recurrent),
            _ => return None,
        };
        let input_weights = body.as_constant(input.inputs[WEIGHTS])?;
        let recurrent_weights = body.as_constant(recurrent.inputs[WEIGHTS])?;
        let &[rows, units] = recurrent_weights.shape() else {
            return None;
        };
        require(rows == GATES * units)?;

        let layer_biases = layers.iter().filter_map(bias_of);
        let biases: Vec<_> = layer_biases.chain(constants).collect();
        Some(Cell {
            x: input.inputs[0],
            states,
            units,
            input_weights: input_weights.clone(),
            recurrent_weights: recurrent_weights.clone(),
            bias: sum_of_vectors(body, &biases, rows)?,
        })
    }
}

/// Matches the updates of both states, given which variable is the hidden one. Also gives the
/// tensor that is split into the gates.
fn state_update(body: &Graph, hidden: usize) -> Option<(States, Value)> {
    let (output_gate, squashed_cell) = gated(body, body.outputs()[hidden])?;
    let next_cell = body.operand_of(squashed_cell, Code::Tanh)?;
    let cell = body.outputs().iter().position(|&next| next == next_cell)?;

    let split = body.made_by(output_gate, Code::Split)?;
    let [input_gate, forget_gate, candidate, last] = split.outputs[..] else {
        return None;
    };
    require(last == output_gate && splits_columns(body, &split))?;

    let is_remembered = |term| gated(body, term) == Some((forget_gate, body.inputs[cell]));
    let is_new = |term| {
        gated(body, term).is_some_and(|(gate, squashed)| {
            gate == input_gate && body.operand_of(squashed, Code::Tanh) == Some(candidate)
        })
    };
    let sum = body.made_by(next_cell, Code::Add)?;
    require(both_orders(&sum).any(|(old, new)| is_remembered(old) && is_new(new)))?;

    Some((States { hidden, cell }, split.inputs[1]))
}

/// `gate` and `x`, where `value` is `sigmoid(gate) * x`.
fn gated(body: &Graph, value: Value) -> Option<(Value, Value)> {
    let product = body.made_by(value, Code::Mul)?;
    both_orders(&product).find_map(|(sigmoid, x)| {
        let gate = body.operand_of(sigmoid, Code::Logistic)?;
        Some((gate, x))
    })
}

/// Whether a SPLIT cuts a matrix along its last axis.
fn splits_columns(body: &Graph, split: &Op) -> bool {
    let axis = body.fact(split.inputs[0]).int();
    let rank = body.ty(split.inputs[1]).rank();
    rank == Some(2) && matches!(axis, Some(1 | -1))
}

/// The terms of a sum from left to right, through at most `depth` levels of additions.
fn summands(body: &Graph, value: Value, depth: usize) -> Vec<Value> {
    match body.made_by(value, Code::Add) {
        Some(sum) if depth > 0 => {
            let mut terms = summands(body, sum.inputs[0], depth - 1);
            terms.extend(summands(body, sum.inputs[1], depth - 1));
            terms
        }
        _ => vec![value],
    }
}

fn bias_of(dense: &Op) -> Option<Value> {
    let bias = *dense.inputs.get(BIAS)?;
    (bias != Value::ABSENT).then_some(bias)
}

/// `None` unless every term is a constant vector of `len` elements.
fn sum_of_vectors(body: &Graph, terms: &[Value], len: usize) -> Option<Tensor> {
    let mut sums = vec![0.0_f32; len];
    for &term in terms {
        let term = body.as_constant(term)?;
        require(term.shape() == [len])?;
        for (sum, element) in sums.iter_mut().zip(term.values::<f32>().iter()) {
            *sum += element;
        }
    }
    Some(Tensor::vector(sums))
}
