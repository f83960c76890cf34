//! The operands of UNIDIRECTIONAL_SEQUENCE_LSTM, and what its float and integer kernels compute.

use crate::error::unsupported;
use crate::ir::Attrs;
use crate::schema::Activation;
use crate::schema::keys::{CELL_CLIP, FUSED_ACTIVATION_FUNCTION, TIME_MAJOR};
use crate::tensor::{Tensor, checked_len};
use anyhow::{Context, Result};
use std::ops::Range;

/// Each range has the gates in the order input, forget, cell, output.
pub const INPUT_WEIGHTS: Range<usize> = 1..5;
pub const RECURRENT_WEIGHTS: Range<usize> = 5..9;
pub const BIASES: Range<usize> = 12..16;
/// The output state, then the cell state.
pub const STATES: Range<usize> = 18..20;
pub const OPERANDS: usize = 24;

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
    let is_needed = |operand| {
        [0..RECURRENT_WEIGHTS.end, BIASES, STATES]
            .iter()
            .any(|group| group.contains(&operand))
    };
    attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::Tanh
        && (0..OPERANDS).all(|operand| has(operand) == is_needed(operand))
}

/// All tensors are real ones. With `stored`, they are rounded wherever the integer kernel loses precision.
pub fn run(
    attrs: &Attrs,
    operands: &[Option<Tensor>],
    stored: Option<StoredStates>,
) -> Result<Run> {
    let operand = |index: usize| operands.get(index).and_then(Option::as_ref);
    if !is_plain(attrs, |index| operand(index).is_some()) {
        unsupported!(
            "only an LSTM with tanh, and without peepholes, projection or normalization, can be evaluated"
        );
    }
    let (x, units) = (
        operand(0).context("it has no input")?,
        operand(BIASES.start).map_or(0, Tensor::len),
    );
    let [first, second, depth] = x
        .shape()
        .try_into()
        .ok()
        .context("its input must have rank 3")?;
    let time_major = attrs.get(TIME_MAJOR);
    let (steps, batch) = if time_major {
        (first, second)
    } else {
        (second, first)
    };
    let group = |operands: Range<usize>, len: usize| {
        let values = operands.map(|index| {
            Some(
                operand(index)
                    .filter(|tensor| tensor.len() == len)?
                    .values::<f32>(),
            )
        });
        values
            .collect::<Option<Vec<_>>>()
            .context("the sizes of its weights and states do not match")
    };
    let (weights, recurrent) = (
        group(INPUT_WEIGHTS, units * depth)?,
        group(RECURRENT_WEIGHTS, units * units)?,
    );
    let (biases, states) = (group(BIASES, units)?, group(STATES, batch * units)?);

    let clip = Some(attrs.get(CELL_CLIP))
        .filter(|&clip| clip > 0.0)
        .unwrap_or(f32::INFINITY);
    let sigmoid = |z: f32| 1.0 / (1.0 + (-z).exp());
    let as_gate = |z: f32| stored.map_or(z, |_| in_int16(z, GATE_SCALE));
    let as_cell = |cell: f32| {
        stored
            .map_or(cell, |stored| in_int16(cell, stored.cell_scale))
            .clamp(-clip, clip)
    };
    let as_output = |output: f32| stored.map_or(output, |stored| stored.output(output));
    let (x, mut sequence, mut cell_peak) = (
        x.values::<f32>(),
        vec![0.0; checked_len(&[first, second, units])?],
        0f32,
    );
    let mut last_states = [Vec::new(), Vec::new()];
    for item in 0..batch {
        let [mut output, mut cell] =
            [0, 1].map(|state| states[state][item * units..][..units].to_vec());
        for step in 0..steps {
            let row = if time_major {
                step * batch + item
            } else {
                item * steps + step
            };
            for unit in 0..units {
                let [input, forget, candidate, show] = [0, 1, 2, 3].map(|gate| {
                    let fed = dot(
                        &weights[gate][unit * depth..][..depth],
                        &x[row * depth..][..depth],
                    );
                    as_gate(
                        as_gate(fed + biases[gate][unit])
                            + dot(&recurrent[gate][unit * units..][..units], &output),
                    )
                });
                cell[unit] =
                    as_cell(sigmoid(forget) * cell[unit] + sigmoid(input) * candidate.tanh());
                cell_peak = cell_peak.max(cell[unit].abs());
                sequence[row * units + unit] = as_output(sigmoid(show) * cell[unit].tanh());
            }
            output.copy_from_slice(&sequence[row * units..][..units]);
        }
        last_states[0].extend(output);
        last_states[1].extend(cell);
    }
    Ok(Run {
        sequence: Tensor::from_vec(&[first, second, units], sequence),
        states: last_states.map(|state| Tensor::from_vec(&[batch, units], state)),
        cell_peak,
    })
}

impl StoredStates {
    fn output(self, real: f32) -> f32 {
        let zero = self.output_zero_point as f32;
        (real / self.output_scale)
            .round()
            .clamp(-128.0 - zero, 127.0 - zero)
            * self.output_scale
    }
}

fn in_int16(real: f32, scale: f32) -> f32 {
    (real / scale).round().clamp(-32768.0, 32767.0) * scale
}

/// Of slices of one length. Separate sums let the loop vectorize.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter()
        .chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b))
        .sum()
}
