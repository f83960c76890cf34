//! The fused recurrent cells of TensorFlow 1, written out.
//!
//! A cell computes all its gates in one dense layer over the input and the hidden state, and splits the result. BlockLSTM
//! runs the LSTM cell in a loop over time, and writes each step's results into stacks that start as zeros.

use super::prelude::*;
use super::repeat::{Part, repeat};
use crate::compose::loops::{write_entry, zero_stack};
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};

/// The input gate, the forget gate, the candidate and the output gate.
const LSTM_GATES: i64 = 4;
/// The reset gate and the update gate.
const GRU_GATES: i64 = 2;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        several("LSTMBlockCell", lstm_step),
        structural("BlockLSTM BlockLSTMV2", lstm_sequence),
        several("GRUBlockCell", gru_step),
    ]
}

/// One dense layer over the input and the state, side by side.
fn joint_layer(
    b: &mut Builder,
    x: Value,
    state: Value,
    weights: Value,
    bias: Value,
) -> Result<Value> {
    let joined = b.concat(&[x, state], 1)?;
    let product = b.apply(Code::BatchMatmul, &[joined, weights])?;
    b.add(product, bias)
}

fn split_gates(b: &mut Builder, gates: Value, count: i64) -> Result<Vec<Value>> {
    let axis = b.int(1);
    b.emit_several(Code::Split, &[axis, gates], attrs![NUM_SPLITS = count])
}

/// An LSTM's attributes.
struct Lstm {
    forget_bias: f32,
    cell_clip: f32,
    has_peepholes: bool,
    /// Whether the forget gate comes before the candidate.
    forgets_first: bool,
}

struct LstmWeights {
    matrix: Value,
    input_peephole: Value,
    forget_peephole: Value,
    output_peephole: Value,
    bias: Value,
}

impl LstmWeights {
    /// From the last five operands of the op.
    fn of(values: &[Value]) -> Result<LstmWeights> {
        let [
            matrix,
            input_peephole,
            forget_peephole,
            output_peephole,
            bias,
        ] = values.try_into()?;
        Ok(LstmWeights {
            matrix,
            input_peephole,
            forget_peephole,
            output_peephole,
            bias,
        })
    }
}

/// What one step computes.
struct LstmResults {
    input_gate: Value,
    cell: Value,
    forget_gate: Value,
    output_gate: Value,
    candidate: Value,
    squashed_cell: Value,
    hidden: Value,
}

impl LstmResults {
    const COUNT: usize = 7;

    /// In the order of the op's results.
    fn values(&self) -> [Value; Self::COUNT] {
        [
            self.input_gate,
            self.cell,
            self.forget_gate,
            self.output_gate,
            self.candidate,
            self.squashed_cell,
            self.hidden,
        ]
    }
}

impl Lstm {
    fn of(n: &Node) -> Result<Lstm> {
        let is_v2 = n.op() == "BlockLSTMV2";
        Ok(Lstm {
            forget_bias: n.attr_or("forget_bias", if is_v2 { 0.0 } else { 1.0 })?,
            cell_clip: n.attr_or("cell_clip", if is_v2 { 0.0 } else { 3.0 })?,
            has_peepholes: n.flag("use_peephole")?,
            forgets_first: is_v2,
        })
    }

    fn step(
        &self,
        b: &mut Builder,
        x: Value,
        old_cell: Value,
        old_hidden: Value,
        weights: &LstmWeights,
    ) -> Result<LstmResults> {
        let sums = joint_layer(b, x, old_hidden, weights.matrix, weights.bias)?;
        let mut sums = split_gates(b, sums, LSTM_GATES)?;
        if self.forgets_first {
            sums.swap(1, 2);
        }
        let [input_sum, candidate_sum, forget_sum, output_sum] = sums[..].try_into()?;

        let forget_sum = b.add(forget_sum, f64::from(self.forget_bias))?;
        let input_gate = self.gate(b, input_sum, old_cell, weights.input_peephole)?;
        let forget_gate = self.gate(b, forget_sum, old_cell, weights.forget_peephole)?;
        let candidate = b.apply(Code::Tanh, &[candidate_sum])?;

        let added = b.mul(candidate, input_gate)?;
        let kept = b.mul(old_cell, forget_gate)?;
        let mut cell = b.add(added, kept)?;
        if self.cell_clip > 0.0 {
            let limit = f64::from(self.cell_clip);
            cell = b.clamp(cell, -limit, limit)?;
        }

        let output_gate = self.gate(b, output_sum, cell, weights.output_peephole)?;
        let squashed_cell = b.apply(Code::Tanh, &[cell])?;
        let hidden = b.mul(squashed_cell, output_gate)?;
        Ok(LstmResults {
            input_gate,
            cell,
            forget_gate,
            output_gate,
            candidate,
            squashed_cell,
            hidden,
        })
    }

    fn gate(&self, b: &mut Builder, mut sum: Value, cell: Value, peephole: Value) -> Result<Value> {
        if self.has_peepholes {
            let seen = b.mul(cell, peephole)?;
            sum = b.add(sum, seen)?;
        }
        b.apply(Code::Logistic, &[sum])
    }
}

fn lstm_step(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, cell, hidden, weights @ ..] = n.inputs::<8>()?;
    let weights = LstmWeights::of(&weights)?;
    let results = Lstm::of(n)?.step(b, x, cell, hidden, &weights)?;
    Ok(results.values().to_vec())
}

/// What the loop over time only reads.
struct Sequence {
    length: Value,
    /// By time, batch and feature.
    inputs: Value,
    weights: LstmWeights,
}

impl Sequence {
    fn of(values: &[Value]) -> Result<Sequence> {
        Ok(Sequence {
            length: values[0],
            inputs: values[1],
            weights: LstmWeights::of(&values[2..])?,
        })
    }
}

/// What each round of that loop changes.
struct State {
    time: Value,
    cell: Value,
    hidden: Value,
    /// One for each of a step's results, with an entry per time.
    stacks: Vec<Value>,
}

impl State {
    fn of(values: &[Value]) -> State {
        State {
            time: values[0],
            cell: values[1],
            hidden: values[2],
            stacks: values[3..].to_vec(),
        }
    }

    fn values(&self) -> Vec<Value> {
        let mut values = vec![self.time, self.cell, self.hidden];
        values.extend(&self.stacks);
        values
    }

    fn next(&self, b: &mut Builder, lstm: &Lstm, sequence: &Sequence) -> Result<State> {
        let x = b.gather(sequence.inputs, self.time, 0)?;
        let results = lstm.step(b, x, self.cell, self.hidden, &sequence.weights)?;
        let time = b.add(self.time, 1)?;

        let mut stacks = Vec::new();
        for (&stack, result) in self.stacks.iter().zip(results.values()) {
            stacks.push(write_entry(b, stack, self.time, result)?);
        }
        Ok(State {
            time,
            cell: results.cell,
            hidden: results.hidden,
            stacks,
        })
    }
}

/// The results of steps past the length stay zero.
fn lstm_sequence(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [length, inputs, cell, hidden, weights @ ..] = s.tensors(n.items::<9>()?)?;
    let lstm = Lstm::of(n)?;
    let length = s.b.narrow_indices(length)?;
    let mut fixed = vec![length, inputs];
    fixed.extend(weights);

    let steps = s.b.dim(inputs, 0)?;
    let cell_extents = s.b.dim_values(cell)?;
    let zeros = zero_stack(&mut s.b, steps, &cell_extents, n.attr("T")?)?;
    let first = State {
        time: s.b.int(0),
        cell,
        hidden,
        stacks: vec![zeros; LstmResults::COUNT],
    };

    let step: Part = &|s, fixed, state| {
        let next = State::of(state).next(&mut s.b, &lstm, &Sequence::of(fixed)?)?;
        Ok(next.values())
    };
    let last = repeat(s, &fixed, &first.values(), &has_steps_left, step)?;
    let stacks = State::of(&last).stacks;
    Ok(stacks.into_iter().map(Item::Tensor).collect())
}

fn has_steps_left(s: &mut Scope, fixed: &[Value], state: &[Value]) -> Result<Vec<Value>> {
    let time = State::of(state).time;
    let length = Sequence::of(fixed)?.length;
    Ok(vec![s.b.less(time, length)?])
}

fn gru_step(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [
        x,
        old_hidden,
        gate_weights,
        candidate_weights,
        gate_bias,
        candidate_bias,
    ] = n.inputs()?;

    let gate_sums = joint_layer(b, x, old_hidden, gate_weights, gate_bias)?;
    let gates = b.apply(Code::Logistic, &[gate_sums])?;
    let gates = split_gates(b, gates, GRU_GATES)?;
    let [reset_gate, update_gate] = gates[..].try_into()?;

    let remembered = b.mul(old_hidden, reset_gate)?;
    let candidate_sum = joint_layer(b, x, remembered, candidate_weights, candidate_bias)?;
    let candidate = b.apply(Code::Tanh, &[candidate_sum])?;

    let difference = b.sub(old_hidden, candidate)?;
    let kept = b.mul(update_gate, difference)?;
    let hidden = b.add(candidate, kept)?;
    Ok(vec![reset_gate, update_gate, candidate, hidden])
}
