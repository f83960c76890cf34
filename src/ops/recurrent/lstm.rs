//! The operands of UNIDIRECTIONAL_SEQUENCE_LSTM, and what its float and integer kernels compute.
//!
//! At each step, four gates each take a weighted sum of the input and of the last output. From those,
//!
//! ```text
//! cell   = sigmoid(forget gate) * cell + sigmoid(input gate) * tanh(cell gate)
//! output = sigmoid(output gate) * tanh(cell)
//! ```
//!
//! The integer kernel is modelled by the same float32 arithmetic, rounded wherever that kernel stores an integer.

use crate::error::unsupported;
use crate::ir::Attrs;
use crate::schema::Activation;
use crate::schema::keys::{CELL_CLIP, FUSED_ACTIVATION_FUNCTION, TIME_MAJOR};
use crate::tensor::{Tensor, checked_len};
use anyhow::{Context, Result};
use std::borrow::Cow;
use std::ops::Range;

pub const INPUT: usize = 0;
/// Each range has the gates in the order input, forget, cell, output.
pub const INPUT_WEIGHTS: Range<usize> = 1..5;
pub const RECURRENT_WEIGHTS: Range<usize> = 5..9;
pub const BIASES: Range<usize> = 12..16;
/// The output state, then the cell state.
pub const STATES: Range<usize> = 18..20;
pub const OPERANDS: usize = 24;

// The places of the gates within each range.
const INPUT_GATE: usize = 0;
const FORGET_GATE: usize = 1;
const CELL_GATE: usize = 2;
const OUTPUT_GATE: usize = 3;

/// The integer kernel sums a gate in int16 with this scale, so it saturates at 8.
pub const GATE_SCALE: f32 = 1.0 / 4096.0;

/// How the integer kernel stores its states between steps.
#[derive(Clone, Copy)]
pub struct StoredStates {
    pub output_scale: f32,
    pub output_zero_point: i64,
    pub cell_scale: f32,
}

pub struct Run {
    pub sequence: Tensor,
    /// The output state and the cell state after the last step.
    pub states: [Tensor; 2],
    /// The largest magnitude that the cell held at any step.
    pub cell_peak: f32,
}

/// Whether the op has tanh, all four gates, and no peepholes, projection or normalization.
pub fn is_plain(attrs: &Attrs, has: impl Fn(usize) -> bool) -> bool {
    let needed = [INPUT..RECURRENT_WEIGHTS.end, BIASES, STATES];
    let is_needed = |operand| needed.iter().any(|group| group.contains(&operand));

    attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::Tanh
        && (0..OPERANDS).all(|operand| has(operand) == is_needed(operand))
}

/// All tensors are real ones. With `stored`, they are rounded wherever the integer kernel loses precision.
pub fn run(
    attrs: &Attrs,
    operands: &[Option<Tensor>],
    stored: Option<StoredStates>,
) -> Result<Run> {
    if !is_plain(attrs, |index| operand(operands, index).is_some()) {
        unsupported!(
            "only an LSTM with tanh, and without peepholes, projection or normalization, can be evaluated"
        );
    }

    let input = operand(operands, INPUT).context("it has no input")?;
    let [first, second, depth] = input
        .shape()
        .try_into()
        .ok()
        .context("its input must have rank 3")?;
    let time_major = attrs.get(TIME_MAJOR);
    let steps = if time_major { first } else { second };
    let batch = if time_major { second } else { first };

    let layer = Layer::new(attrs, operands, depth, stored)?;
    let units = layer.units;
    let initial_states = values_of(operands, STATES, batch * units)?;
    let mut outputs = initial_states[0].to_vec();
    let mut cells = initial_states[1].to_vec();

    let x = input.values::<f32>();
    let sequence_shape = [first, second, units];
    let mut sequence = vec![0.0; checked_len(&sequence_shape)?];
    let mut cell_peak = 0f32;
    for item in 0..batch {
        let output = &mut outputs[item * units..][..units];
        let cell = &mut cells[item * units..][..units];
        for step in 0..steps {
            let row = if time_major {
                step * batch + item
            } else {
                item * steps + step
            };
            let next_output = &mut sequence[row * units..][..units];
            layer.step(&x[row * depth..][..depth], output, cell, next_output);
            output.copy_from_slice(next_output);
            cell_peak = cell.iter().fold(cell_peak, |peak, x| peak.max(x.abs()));
        }
    }

    Ok(Run {
        sequence: Tensor::from_vec(&sequence_shape, sequence),
        states: [outputs, cells].map(|state| Tensor::from_vec(&[batch, units], state)),
        cell_peak,
    })
}

fn operand(operands: &[Option<Tensor>], index: usize) -> Option<&Tensor> {
    operands.get(index)?.as_ref()
}

/// The values of a group of operands, each of which must have `len` elements.
fn values_of(
    operands: &[Option<Tensor>],
    group: Range<usize>,
    len: usize,
) -> Result<Vec<Cow<'_, [f32]>>> {
    let mut values = Vec::new();
    for index in group {
        let tensor = operand(operands, index)
            .filter(|tensor| tensor.len() == len)
            .context("the sizes of its weights and states do not match")?;
        values.push(tensor.values());
    }
    Ok(values)
}

/// What is the same at every step. The weights and biases are indexed by gate.
struct Layer<'a> {
    units: usize,
    input_weights: Vec<Cow<'a, [f32]>>,
    recurrent_weights: Vec<Cow<'a, [f32]>>,
    biases: Vec<Cow<'a, [f32]>>,
    cell_clip: f32,
    stored: Option<StoredStates>,
}

impl<'a> Layer<'a> {
    fn new(
        attrs: &Attrs,
        operands: &'a [Option<Tensor>],
        depth: usize,
        stored: Option<StoredStates>,
    ) -> Result<Self> {
        let units = operand(operands, BIASES.start).map_or(0, Tensor::len);
        let clip = attrs.get(CELL_CLIP);
        Ok(Layer {
            units,
            input_weights: values_of(operands, INPUT_WEIGHTS, units * depth)?,
            recurrent_weights: values_of(operands, RECURRENT_WEIGHTS, units * units)?,
            biases: values_of(operands, BIASES, units)?,
            cell_clip: if clip > 0.0 { clip } else { f32::INFINITY },
            stored,
        })
    }

    /// Takes one item of the batch one step on: updates its `cell`, and fills `output`.
    fn step(&self, x: &[f32], last_output: &[f32], cell: &mut [f32], output: &mut [f32]) {
        for unit in 0..self.units {
            let sum = |gate| self.gate_sum(gate, unit, x, last_output);

            let kept = sigmoid(sum(FORGET_GATE)) * cell[unit];
            let added = sigmoid(sum(INPUT_GATE)) * sum(CELL_GATE).tanh();
            cell[unit] = self
                .round_cell(kept + added)
                .clamp(-self.cell_clip, self.cell_clip);
            output[unit] = self.round_output(sigmoid(sum(OUTPUT_GATE)) * cell[unit].tanh());
        }
    }

    /// One unit of a gate, before its activation.
    fn gate_sum(&self, gate: usize, unit: usize, x: &[f32], last_output: &[f32]) -> f32 {
        let input_weights = &self.input_weights[gate][unit * x.len()..][..x.len()];
        let recurrent_weights = &self.recurrent_weights[gate][unit * self.units..][..self.units];

        let from_input = self.round_gate(dot(input_weights, x) + self.biases[gate][unit]);
        self.round_gate(from_input + dot(recurrent_weights, last_output))
    }

    fn round_gate(&self, real: f32) -> f32 {
        match self.stored {
            Some(_) => round_to_int16(real, GATE_SCALE),
            None => real,
        }
    }

    fn round_cell(&self, real: f32) -> f32 {
        match self.stored {
            Some(stored) => round_to_int16(real, stored.cell_scale),
            None => real,
        }
    }

    fn round_output(&self, real: f32) -> f32 {
        match self.stored {
            Some(stored) => round_to_int8(real, stored.output_scale, stored.output_zero_point),
            None => real,
        }
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn round_to_int8(real: f32, scale: f32, zero_point: i64) -> f32 {
    let lowest = f32::from(i8::MIN) - zero_point as f32;
    let highest = f32::from(i8::MAX) - zero_point as f32;
    (real / scale).round().clamp(lowest, highest) * scale
}

fn round_to_int16(real: f32, scale: f32) -> f32 {
    (real / scale)
        .round()
        .clamp(i16::MIN.into(), i16::MAX.into())
        * scale
}

/// Of slices of one length. Separate sums let the loop vectorize.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 8;
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();

    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }

    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest).sum()
}
