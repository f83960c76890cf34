//! The fused recurrent cells of TensorFlow 1, written out.

use super::prelude::*;
use super::repeat::{Part, repeat, write_entry, zero_stack};
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        several("LSTMBlockCell", |b, n| {
            let [x, cell, hidden, weights @ ..] = n.inputs::<8>()?;
            Lstm::of(n)?.step(b, [x, cell, hidden], &weights)
        }),
        structural("BlockLSTM BlockLSTMV2", lstm_sequence),
        several("GRUBlockCell", gru_step),
    ]
}

/// One layer over the input and the state, side by side.
fn joint_layer(b: &mut Builder, parts: [Value; 2], weights: Value, bias: Value) -> Result<Value> {
    let joined = b.concat(&parts, 1)?;
    let product = b.apply(Code::BatchMatmul, &[joined, weights])?;
    b.add(product, bias)
}

fn split(b: &mut Builder, gates: Value, count: i64) -> Result<Vec<Value>> {
    let axis = b.int(1);
    b.emit_several(Code::Split, &[axis, gates], attrs![NUM_SPLITS = count])
}

struct Lstm {
    forget_bias: f32,
    cell_clip: f32,
    has_peepholes: bool,
    /// Whether the forget gate comes before the candidate.
    forgets_first: bool,
}

impl Lstm {
    /// Where the new cell and hidden states are among a step's results.
    const STATES: [usize; 2] = [1, 6];
    const RESULTS: usize = 7;

    fn of(n: &Node) -> Result<Lstm> {
        let is_v2 = n.op() == "BlockLSTMV2";
        Ok(Lstm {
            forget_bias: n.attr_or("forget_bias", if is_v2 { 0.0 } else { 1.0 })?,
            cell_clip: n.attr_or("cell_clip", if is_v2 { 0.0 } else { 3.0 })?,
            has_peepholes: n.flag("use_peephole")?,
            forgets_first: is_v2,
        })
    }

    /// `weights` are the matrix, the three peepholes and the bias.
    fn step(
        &self,
        b: &mut Builder,
        [x, cell, hidden]: [Value; 3],
        weights: &[Value],
    ) -> Result<Vec<Value>> {
        let gates = joint_layer(b, [x, hidden], weights[0], weights[4])?;
        let gates = split(b, gates, 4)?;
        let (forget, candidate) = if self.forgets_first {
            (gates[1], gates[2])
        } else {
            (gates[2], gates[1])
        };
        let forget = b.add(forget, f64::from(self.forget_bias))?;
        let (input, forget) = (
            self.gate(b, gates[0], cell, weights[1])?,
            self.gate(b, forget, cell, weights[2])?,
        );
        let candidate = b.apply(Code::Tanh, &[candidate])?;
        let (added, kept) = (b.mul(candidate, input)?, b.mul(cell, forget)?);
        let mut cell = b.add(added, kept)?;
        if self.cell_clip > 0.0 {
            cell = b.clamp(cell, f64::from(-self.cell_clip), f64::from(self.cell_clip))?;
        }
        let (output, squashed) = (
            self.gate(b, gates[3], cell, weights[3])?,
            b.apply(Code::Tanh, &[cell])?,
        );
        Ok(vec![
            input,
            cell,
            forget,
            output,
            candidate,
            squashed,
            b.mul(squashed, output)?,
        ])
    }

    fn gate(&self, b: &mut Builder, mut sum: Value, cell: Value, peephole: Value) -> Result<Value> {
        if self.has_peepholes {
            let seen = b.mul(cell, peephole)?;
            sum = b.add(sum, seen)?;
        }
        b.apply(Code::Logistic, &[sum])
    }
}

/// The loop's state is the time, the two states, and a stack for each result. Steps past the length stay zero.
fn lstm_sequence(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let ([length, x, cell, hidden, weights @ ..], lstm) =
        (s.tensors(n.items::<9>()?)?, Lstm::of(n)?);
    let (length, steps, extents) = (
        s.b.narrow_indices(length)?,
        s.b.dim(x, 0)?,
        s.b.dim_values(cell)?,
    );
    let stack = zero_stack(&mut s.b, steps, &extents, n.attr("T")?)?;
    let state = [vec![s.b.int(0), cell, hidden], vec![stack; Lstm::RESULTS]].concat();
    let step: Part = &|s, fixed, state| {
        let (time, x) = (state[0], s.b.gather(fixed[1], state[0], 0)?);
        let results = lstm.step(&mut s.b, [x, state[1], state[2]], &fixed[2..])?;
        let mut next = vec![s.b.add(time, 1)?];
        next.extend(Lstm::STATES.map(|index| results[index]));
        for (&result, &stack) in results.iter().zip(&state[3..]) {
            next.push(write_entry(&mut s.b, stack, time, result)?);
        }
        Ok(next)
    };
    let goes_on: Part = &|s, fixed, state| Ok(vec![s.b.less(state[0], fixed[0])?]);
    let last = repeat(
        s,
        &[&[length, x], &weights[..]].concat(),
        &state,
        goes_on,
        step,
    )?;
    Ok(last[3..].iter().copied().map(Item::Tensor).collect())
}

fn gru_step(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [
        x,
        hidden,
        gate_weights,
        candidate_weights,
        gate_bias,
        candidate_bias,
    ] = n.inputs()?;
    let sums = joint_layer(b, [x, hidden], gate_weights, gate_bias)?;
    let gates = b.apply(Code::Logistic, &[sums])?;
    let gates = split(b, gates, 2)?;
    let remembered = b.mul(hidden, gates[0])?;
    let sum = joint_layer(b, [x, remembered], candidate_weights, candidate_bias)?;
    let candidate = b.apply(Code::Tanh, &[sum])?;
    let difference = b.sub(hidden, candidate)?;
    let kept = b.mul(gates[1], difference)?;
    Ok(vec![gates[0], gates[1], candidate, b.add(candidate, kept)?])
}
