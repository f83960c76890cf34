//! The operands of UNIDIRECTIONAL_SEQUENCE_LSTM, and what its float kernel computes.
//!
//! At each step, four gates each take a weighted sum of the input and of the last output. From those,
//!
//! ```text
//! cell   = sigmoid(forget gate) * cell + sigmoid(input gate) * tanh(cell gate)
//! output = sigmoid(output gate) * tanh(cell)
//! ```

use crate::budget;
use crate::error::unsupported;
use crate::ir::Attrs;
use crate::schema::Activation;
use crate::schema::keys::{CELL_CLIP, FUSED_ACTIVATION_FUNCTION, TIME_MAJOR};
use crate::tensor::{Tensor, checked_len};
use anyhow::{Context, Result, ensure};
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
pub const INPUT_GATE: usize = 0;
pub const FORGET_GATE: usize = 1;
pub const CELL_GATE: usize = 2;
pub const OUTPUT_GATE: usize = 3;

/// The integer kernel sums a gate in int16 with this scale, so it saturates at 8.
pub const GATE_SCALE: f32 = 1.0 / 4096.0;

/// The extents of the input.
pub struct Sequence {
    pub batch: usize,
    steps: usize,
    pub depth: usize,
    is_time_major: bool,
}

impl Sequence {
    pub fn of(attrs: &Attrs, input: &Tensor) -> Result<Sequence> {
        let [first, second, depth] = input
            .shape()
            .try_into()
            .ok()
            .context("its input must have rank 3")?;
        let is_time_major = attrs.get(TIME_MAJOR);
        let [steps, batch] = if is_time_major {
            [first, second]
        } else {
            [second, first]
        };
        Ok(Sequence {
            batch,
            steps,
            depth,
            is_time_major,
        })
    }

    pub fn result_shape(&self, units: usize) -> Result<[usize; 3]> {
        let shape = if self.is_time_major {
            [self.steps, self.batch, units]
        } else {
            [self.batch, self.steps, units]
        };
        let len = checked_len(&shape)?;
        budget::admit_run_bytes(0, len as u64 * size_of::<f32>() as u64)?;
        Ok(shape)
    }

    /// The rows of the input, and of the result, that an item of the batch has, step by step.
    pub fn rows_of(&self, item: usize) -> impl Iterator<Item = usize> {
        (0..self.steps).map(move |step| {
            if self.is_time_major {
                step * self.batch + item
            } else {
                item * self.steps + step
            }
        })
    }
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

pub fn check_plain(attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<()> {
    if !is_plain(attrs, |index| operand(operands, index).is_some()) {
        unsupported!(
            "only an LSTM with tanh, and without peepholes, projection or normalization, can be evaluated"
        );
    }
    Ok(())
}

pub fn run(attrs: &Attrs, operands: &[Option<Tensor>]) -> Result<Run> {
    check_plain(attrs, operands)?;
    let is_number = |operand: &Tensor| operand.dtype().size() > 0;
    ensure!(operands.iter().flatten().all(is_number), "it needs numbers");
    let input = operand(operands, INPUT).context("it has no input")?;
    let sequence = Sequence::of(attrs, input)?;
    let Sequence { batch, depth, .. } = sequence;

    let layer = Layer::new(attrs, operands, depth)?;
    let units = layer.units;
    let initial_states = values_of(operands, STATES, batch * units)?;
    let mut outputs = initial_states[0].to_vec();
    let mut cells = initial_states[1].to_vec();

    let x = input.values::<f32>();
    let shape = sequence.result_shape(units)?;
    let mut results = vec![0.0; shape.iter().product()];
    let mut cell_peak = 0f32;
    for item in 0..batch {
        let output = &mut outputs[item * units..][..units];
        let cell = &mut cells[item * units..][..units];
        for row in sequence.rows_of(item) {
            let next_output = &mut results[row * units..][..units];
            layer.step(&x[row * depth..][..depth], output, cell, next_output);
            output.copy_from_slice(next_output);
            cell_peak = cell.iter().fold(cell_peak, |peak, x| peak.max(x.abs()));
        }
    }

    Ok(Run {
        sequence: Tensor::from_vec(&shape, results),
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
}

impl<'a> Layer<'a> {
    fn new(attrs: &Attrs, operands: &'a [Option<Tensor>], depth: usize) -> Result<Self> {
        let units = operand(operands, BIASES.start).map_or(0, Tensor::len);
        let clip = attrs.get(CELL_CLIP);
        Ok(Layer {
            units,
            input_weights: values_of(operands, INPUT_WEIGHTS, units * depth)?,
            recurrent_weights: values_of(operands, RECURRENT_WEIGHTS, units * units)?,
            biases: values_of(operands, BIASES, units)?,
            cell_clip: if clip > 0.0 { clip } else { f32::INFINITY },
        })
    }

    /// Takes one item of the batch one step on: updates its `cell`, and fills `output`.
    fn step(&self, x: &[f32], last_output: &[f32], cell: &mut [f32], output: &mut [f32]) {
        for unit in 0..self.units {
            let sum = |gate| self.gate_sum(gate, unit, x, last_output);

            let kept = sigmoid(sum(FORGET_GATE)) * cell[unit];
            let added = sigmoid(sum(INPUT_GATE)) * sum(CELL_GATE).tanh();
            cell[unit] = (kept + added).clamp(-self.cell_clip, self.cell_clip);
            output[unit] = sigmoid(sum(OUTPUT_GATE)) * cell[unit].tanh();
        }
    }

    /// One unit of a gate, before its activation.
    fn gate_sum(&self, gate: usize, unit: usize, x: &[f32], last_output: &[f32]) -> f32 {
        let input_weights = &self.input_weights[gate][unit * x.len()..][..x.len()];
        let recurrent_weights = &self.recurrent_weights[gate][unit * self.units..][..self.units];

        let from_input = dot(input_weights, x) + self.biases[gate][unit];
        from_input + dot(recurrent_weights, last_output)
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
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
