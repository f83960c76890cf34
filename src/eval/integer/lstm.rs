//! The integer UNIDIRECTIONAL_SEQUENCE_LSTM. `ops::lstm` has the formula, and the places of the operands.
//!
//! Each gate is an int16 sum with steps of 2^-12, and then an int16 activation with steps of 2^-15. The cell's scale is a
//! power of two. LiteRT works its activations out in fixed point, and Micro looks them up.

use super::Call;
use super::fixed_point::Fixed16;
use super::format::{Format, Output, map_integers};
use super::multiplier::{Multiplier, shift_rounding};
use super::sigmoid::{Scaling, logistic_int16, tanh_int16};
use crate::error::unsupported;
use crate::eval::Runtime;
use crate::ops::lstm::{self, CELL_GATE, FORGET_GATE, INPUT_GATE, OUTPUT_GATE, Run, Sequence};
use crate::schema::keys::CELL_CLIP;
use crate::tensor::DType;
use anyhow::{Result, ensure};

const GATE_EXPONENT: i32 = -12;
const ACTIVATION_EXPONENT: i32 = -15;
/// The scales of the cell that the kernels' tanh takes.
const CELL_EXPONENTS: std::ops::RangeInclusive<i32> = -15..=-9;

/// `None` unless the op's input is quantized.
pub fn run(call: &Call) -> Result<Option<Run>> {
    if call.format_of_operand(lstm::INPUT).is_none() {
        return Ok(None);
    }
    lstm::check_plain(&call.op.attrs, call.operands)?;
    let input = call.stored(lstm::INPUT)?;
    let sequence = Sequence::of(&call.op.attrs, &input.tensor)?;
    let layer = Layer::new(call, sequence.depth)?;
    let units = layer.units;

    let states = [
        call.stored(lstm::STATES.start)?,
        call.stored(lstm::STATES.start + 1)?,
    ];
    ensure!(
        states
            .iter()
            .all(|state| state.tensor.len() == sequence.batch * units),
        "the sizes of its weights and states do not match"
    );
    let mut outputs = states[0].steps();
    let mut cells = states[1].steps();

    let x = input.steps();
    let shape = sequence.result_shape(units)?;
    let mut results = vec![0; shape.iter().product()];
    for item in 0..sequence.batch {
        let output = &mut outputs[item * units..][..units];
        let cell = &mut cells[item * units..][..units];
        for row in sequence.rows_of(item) {
            let next_output = &mut results[row * units..][..units];
            layer.step(
                &x[row * sequence.depth..][..sequence.depth],
                output,
                cell,
                next_output,
            );
            output.copy_from_slice(next_output);
        }
    }

    Ok(Some(Run {
        sequence: layer.output.store(&shape, results),
        states: [
            layer.output.store(states[0].shape(), outputs),
            Output::whole(states[1].format).store(states[1].shape(), cells),
        ],
        cell_peak: 0.0,
    }))
}

/// One matrix of a gate, with what takes its sums to the gate's scale.
struct Weights {
    values: Vec<i32>,
    multiplier: Multiplier,
}

impl Weights {
    fn new(call: &Call, operand: usize, len: usize, factor: Format) -> Result<Weights> {
        let weights = call.stored(operand)?;
        ensure!(
            weights.tensor.len() == len,
            "the sizes of its weights and states do not match"
        );
        let multiplier =
            Multiplier::new(weights.format.scale * factor.scale).shifted(-GATE_EXPONENT);
        Ok(Weights {
            values: weights.steps(),
            multiplier,
        })
    }

    fn sum(&self, unit: usize, x: &[i32], bias: i32) -> i32 {
        let products = self.values[unit * x.len()..]
            .iter()
            .zip(x)
            .map(|(weight, &x)| weight.wrapping_mul(x));
        self.multiplier
            .apply(products.fold(bias, i32::wrapping_add))
    }
}

struct Gate {
    input: Weights,
    recurrent: Weights,
    biases: Vec<i32>,
}

/// What is the same at every step.
struct Layer {
    runtime: Runtime,
    units: usize,
    gates: Vec<Gate>,
    cell_exponent: i32,
    cell_clip: Option<i32>,
    /// For the product of two activations.
    to_output: Multiplier,
    output: Output,
}

impl Layer {
    fn new(call: &Call, depth: usize) -> Result<Layer> {
        let input = call.stored(lstm::INPUT)?.format;
        let output = call.stored(lstm::STATES.start)?.format;
        let cell = call.stored(lstm::STATES.start + 1)?.format;
        let cell_exponent = cell.scale.log2().round() as i32;
        if input.dtype != DType::I8
            || cell.dtype != DType::I16
            || !CELL_EXPONENTS.contains(&cell_exponent)
        {
            unsupported!(
                "only an integer LSTM with int8 inputs and an int16 cell of up to 64 can be evaluated"
            );
        }

        let units = call.tensor(lstm::BIASES.start)?.len();
        let mut gates = Vec::new();
        for gate in 0..lstm::BIASES.len() {
            let biases = call.tensor(lstm::BIASES.start + gate)?;
            ensure!(
                biases.len() == units && biases.dtype() == DType::I32,
                "its biases must be alike, and int32"
            );
            gates.push(Gate {
                input: Weights::new(call, lstm::INPUT_WEIGHTS.start + gate, units * depth, input)?,
                recurrent: Weights::new(
                    call,
                    lstm::RECURRENT_WEIGHTS.start + gate,
                    units * units,
                    output,
                )?,
                biases: map_integers(biases, |bias| bias),
            });
        }

        let clip = call.op.attrs.get(CELL_CLIP);
        let to_output = match call.runtime {
            Runtime::LiteRt => Multiplier::new(output.scale.recip()),
            Runtime::Micro => Multiplier::new(f64::from(output.scale).recip()),
        };
        Ok(Layer {
            runtime: call.runtime,
            units,
            gates,
            cell_exponent,
            cell_clip: (clip > 0.0).then(|| saturated((clip / cell.scale) as i32)),
            to_output: to_output.shifted(2 * ACTIVATION_EXPONENT),
            output: Output::whole(output),
        })
    }

    /// Takes one item of the batch one step on: updates its `cell`, and fills `output`.
    fn step(&self, x: &[i32], last_output: &[i32], cell: &mut [i32], output: &mut [i32]) {
        for unit in 0..self.units {
            let sum = |gate: usize| self.gate_sum(&self.gates[gate], unit, x, last_output);

            let kept = self.sigmoid(sum(FORGET_GATE)) * cell[unit];
            let added = self.sigmoid(sum(INPUT_GATE)) * self.tanh(sum(CELL_GATE), GATE_EXPONENT);
            let kept = self.times_power_of_two(kept, ACTIVATION_EXPONENT);
            let added =
                self.times_power_of_two(added, 2 * ACTIVATION_EXPONENT - self.cell_exponent);
            cell[unit] = saturated(kept + added);
            if let Some(clip) = self.cell_clip {
                cell[unit] = cell[unit].clamp(-clip, clip);
            }

            let shown = self.sigmoid(sum(OUTPUT_GATE)) * self.tanh(cell[unit], self.cell_exponent);
            output[unit] =
                self.output.stored(self.to_output.apply(shown)) - self.output.format.zero_point;
        }
    }

    fn gate_sum(&self, gate: &Gate, unit: usize, x: &[i32], last_output: &[i32]) -> i32 {
        let from_input = saturated(gate.input.sum(unit, x, gate.biases[unit]));
        let mut from_output = gate.recurrent.sum(unit, last_output, 0);
        if self.runtime == Runtime::Micro {
            from_output = saturated(from_output);
        }
        saturated(from_input.wrapping_add(from_output))
    }

    /// `exponent` is negative.
    fn times_power_of_two(&self, product: i32, exponent: i32) -> i32 {
        match self.runtime {
            Runtime::LiteRt => shift_rounding(product, -exponent as u32),
            Runtime::Micro => saturated(Multiplier::new(1.0).shifted(exponent).apply(product)),
        }
    }

    fn sigmoid(&self, steps: i32) -> i32 {
        match self.runtime {
            Runtime::LiteRt => Fixed16::from_raw(steps, 15 + GATE_EXPONENT)
                .logistic()
                .raw(),
            Runtime::Micro => logistic_int16(steps, Scaling::for_exponent(GATE_EXPONENT)),
        }
    }

    /// Of steps of `2^exponent`.
    fn tanh(&self, steps: i32, exponent: i32) -> i32 {
        match self.runtime {
            Runtime::LiteRt => Fixed16::from_raw(steps, 15 + exponent).tanh().raw(),
            Runtime::Micro => tanh_int16(steps, Scaling::for_exponent(exponent)),
        }
    }
}

fn saturated(x: i32) -> i32 {
    x.clamp(i16::MIN.into(), i16::MAX.into())
}
