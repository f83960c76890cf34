//! The fused LSTM on integers: int8 activations and weights, int32 biases and an int16 cell.

use super::Chooser;
use super::activations::Activations;
use super::parameters::Parameters;
use crate::ir::Value;
use crate::ops::lstm;
use crate::quantize::observe::Range;
use crate::quantize::plan::{Form, OpPlan, Operand, Storage};
use crate::quantize::scales;
use crate::quantize::sites::{OpSite, StateSetter};
use crate::schema::keys::DIAGONAL_RECURRENT_TENSORS;
use crate::tensor::DType;
use anyhow::{Context, Result};

/// The cell's scale is a power of two. Finer than a gate's it gains nothing, and the kernel's tanh takes none coarser.
const LEAST_CELL_EXPONENT: f32 = -12.0;
const MOST_CELL_EXPONENT: f32 = -9.0;
/// A cell has bits to spare, and grows on sequences that are longer than the samples.
const CELL_HEADROOM: f32 = 2.0;
/// Past this, a gate's sum overflows int32 as the kernel scales it.
const MOST_GATE_SUM: f32 = 2e5;

const OUTPUT_STATE: usize = lstm::STATES.start;
const CELL_STATE: usize = lstm::STATES.start + 1;

pub struct StateParameters {
    /// The op's result shares these.
    output: Parameters,
    cell: Parameters,
}

impl Chooser<'_> {
    /// `None` if the integer kernel cannot run the op.
    pub(super) fn state_parameters(&self, site: OpSite) -> Option<StateParameters> {
        let OpSite { index, op, .. } = site;
        let has = |operand| {
            op.inputs
                .get(operand)
                .is_some_and(|&input| site.is_float(input))
        };
        if !lstm::is_plain(&op.attrs, has) || op.attrs.get(DIAGONAL_RECURRENT_TENSORS) {
            return None;
        }

        let input = self.range(index, op.inputs[0])?;
        let output = self
            .range(index, op.output())?
            .union(self.first_range(site, op.inputs[OUTPUT_STATE])?);
        let cell = self
            .range(index, op.inputs[CELL_STATE])?
            .union(self.first_range(site, op.inputs[CELL_STATE])?);
        let sums_fit = sums_fit(site, &op.inputs[lstm::INPUT_WEIGHTS], input.magnitude())
            && sums_fit(
                site,
                &op.inputs[lstm::RECURRENT_WEIGHTS],
                output.magnitude(),
            )
            && sums_fit(site, &op.inputs[lstm::BIASES], 0.0);

        let exponent = (CELL_HEADROOM * cell.magnitude() / 32768.0).log2().ceil();
        let cell_scale = 2f32.powi(exponent.clamp(LEAST_CELL_EXPONENT, MOST_CELL_EXPONENT) as i32);
        sums_fit.then(|| StateParameters {
            output: Parameters::covering(output, DType::I8),
            cell: Parameters {
                scale: cell_scale,
                zero_point: 0,
            },
        })
    }

    /// The range of a state as a call starts. `None` if the state cannot be set as integers.
    fn first_range(&self, site: OpSite, state: Value) -> Option<Range> {
        let graph = site.graph;
        if !graph.is_state(state) || graph.ty(state).shape().is_none() {
            return None;
        }
        match graph.producer(state) {
            Some(_) => self.range(site.index, StateSetter::of_state(graph, state)?.first_value),
            None => Some(Range::ZERO),
        }
    }
}

/// Whether each of `weights` is a finite constant whose rows, times values of `magnitude`, sum to what the kernel holds.
fn sums_fit(site: OpSite, weights: &[Value], magnitude: f32) -> bool {
    let largest_sum = |value: Value| {
        let weights = site
            .graph
            .as_constant(value)
            .filter(|weights| !weights.is_empty())?;
        let row_length = *weights.shape().last()? as f32;
        Some(scales::magnitudes(weights, None)?[0] * magnitude * row_length)
    };
    weights
        .iter()
        .all(|&value| largest_sum(value).is_some_and(|sum| sum < MOST_GATE_SUM))
}

impl Activations<'_> {
    pub fn plan_lstm(&mut self, site: OpSite) -> Result<OpPlan> {
        let OpSite { graph, op, .. } = site;
        let states = self
            .chooser
            .state_parameters(site)
            .context("the LSTM has no integer form")?;
        let mut operands = vec![Operand::Plain; op.inputs.len()];
        let input = self.present_parameters(op.inputs[0])?;
        operands[0] = self.read(op.inputs[0], input);

        let real = |operand: usize| {
            graph
                .as_constant(op.inputs[operand])
                .context("the weights are not constant")
        };
        let one_scale = |operand| {
            scales::symmetric(real(operand)?, None, DType::I8).context("the weights are not finite")
        };
        for (operand, bias) in lstm::INPUT_WEIGHTS.zip(lstm::BIASES) {
            let mut weights = one_scale(operand)?;
            operands[bias] = self.plan_bias(real(bias)?, &mut weights, input);
            operands[operand] = Operand::Own(Storage::new(DType::I8, weights));
        }
        for operand in lstm::RECURRENT_WEIGHTS {
            operands[operand] = Operand::Own(Storage::new(DType::I8, one_scale(operand)?));
        }

        if let Some(setter) = StateSetter::of_state(graph, op.inputs[OUTPUT_STATE]) {
            self.read(setter.first_value, states.output);
        }
        operands[OUTPUT_STATE] = Operand::Stored(states.output.storage(DType::I8));
        operands[CELL_STATE] = Operand::Own(states.cell.storage(DType::I16));
        Ok(self.finish(site, Form::Lstm, operands, &[Some(states.output)]))
    }
}
