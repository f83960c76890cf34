//! The fused LSTM on integers: int8 activations and weights, int32 biases and an int16 cell.

use super::{Plan, Rebuild};
use crate::ir::{Attrs, Graph, INTERMEDIATES, Op, Type, Value};
use crate::ops::lstm;
use crate::quantize::calibrate::Range;
use crate::quantize::kernels::{self, is_float};
use crate::quantize::parameters::Parameters;
use crate::quantize::weight_only::{pinned, stored_constant};
use crate::quantize::weights;
use crate::schema::Code;
use crate::schema::keys::DIAGONAL_RECURRENT_TENSORS;
use crate::tensor::DType;
use anyhow::{Context, Result};

/// The cell's scale is a power of two. Finer than a gate's it gains nothing, and the kernel's tanh takes none coarser.
const CELL_EXPONENTS: [f32; 2] = [-12.0, -9.0];
/// A cell has bits to spare, and grows on sequences that are longer than the samples.
const CELL_HEADROOM: f32 = 2.0;
/// Past this, a gate's sum overflows int32 as the kernel scales it.
const MOST_GATE_REACH: f32 = 2e5;

/// What an op writes into a state before each call. Without one, the state lasts from call to call.
fn first_value(graph: &Graph, state: Value) -> Option<Value> {
    Some(kernels::sets_state(graph, graph.op(graph.producer(state)?))?.0)
}

impl Plan<'_> {
    /// Of the output state, which the result shares, and of the cell. `None` if the integer kernel cannot run the op.
    pub(super) fn state_parameters(&self, index: usize, op: &Op) -> Option<[Parameters; 2]> {
        let graph = &self.module.graphs[index];
        let has = |operand| {
            op.inputs
                .get(operand)
                .is_some_and(|&input| is_float(graph, input))
        };
        if !lstm::is_plain(&op.attrs, has) || op.attrs.get(DIAGONAL_RECURRENT_TENSORS) {
            return None;
        }
        let [output, cell] = op.inputs[lstm::STATES].try_into().ok()?;
        let is_settable = |state: Value| {
            graph.is_state(state)
                && graph.ty(state).shape().is_some()
                && graph.producer(state).is_some() == first_value(graph, state).is_some()
        };
        let first = |state| {
            first_value(graph, state).map_or(Some(Range::ZERO), |first| self.range(index, first))
        };
        let (fed, shown) = (
            self.range(index, op.inputs[0])?,
            self.range(index, op.output())?.union(first(output)?),
        );
        let fits = |operands: std::ops::Range<usize>, operand_reach: f32| {
            let reach = |&weights: &Value| {
                let weights = graph
                    .as_constant(weights)
                    .filter(|weights| !weights.is_empty())?;
                Some(
                    weights::magnitudes(weights, None)?[0]
                        * operand_reach
                        * *weights.shape().last()? as f32,
                )
            };
            op.inputs[operands]
                .iter()
                .all(|weights| reach(weights).is_some_and(|reach| reach < MOST_GATE_REACH))
        };
        let is_usable = is_settable(output)
            && is_settable(cell)
            && fits(lstm::INPUT_WEIGHTS, fed.reach())
            && fits(lstm::RECURRENT_WEIGHTS, shown.reach())
            && fits(lstm::BIASES, 0.0);
        let cell_reach = CELL_HEADROOM * self.range(index, cell)?.union(first(cell)?).reach();
        let exponent = (cell_reach / 32768.0)
            .log2()
            .ceil()
            .clamp(CELL_EXPONENTS[0], CELL_EXPONENTS[1]);
        let cell = Parameters {
            scale: 2f32.powi(exponent as i32),
            zero_point: 0,
        };
        is_usable.then(|| [Parameters::covering(shown, DType::I8), cell])
    }
}

impl Rebuild<'_> {
    pub(super) fn lstm(&mut self, op: &Op, attrs: Attrs) -> Result<()> {
        let [output, cell] = self
            .plan
            .state_parameters(self.index, op)
            .context("the LSTM has no integer form")?;
        let (mut operands, (input, data)) = (
            vec![Value::ABSENT; lstm::OPERANDS],
            self.stored(op.inputs[0])?,
        );
        operands[0] = data;
        let real = |operand: usize| {
            self.old
                .as_constant(op.inputs[operand])
                .context("the weights are not constant")
        };
        let scale = |operand| {
            weights::symmetric(real(operand)?, None, DType::I8)
                .context("the weights are not finite")
        };
        for ((fed, recurrent), bias) in lstm::INPUT_WEIGHTS
            .zip(lstm::RECURRENT_WEIGHTS)
            .zip(lstm::BIASES)
        {
            let mut by = scale(fed)?;
            operands[bias] = self.bias(real(bias)?, &mut by, input);
            operands[fed] = stored_constant(&mut self.b, real(fed)?, by, DType::I8);
            operands[recurrent] =
                stored_constant(&mut self.b, real(recurrent)?, scale(recurrent)?, DType::I8);
        }
        for (operand, (parameters, dtype)) in
            lstm::STATES.zip([(output, DType::I8), (cell, DType::I16)])
        {
            operands[operand] = self.state(op.inputs[operand], parameters, dtype)?;
        }

        // The kernel reads the parameters of its four gates and of its output from tensors that hold nothing.
        let gate = (
            DType::I16,
            Parameters {
                scale: lstm::GATE_SCALE,
                zero_point: 0,
            },
        );
        let described = [gate, gate, gate, gate, (DType::I8, output)];
        let types = described
            .iter()
            .map(|&(dtype, _)| Type::new(dtype, [0usize.into()]));
        let types = [self.old.ty(op.output()).with_dtype(DType::I8)]
            .into_iter()
            .chain(types)
            .collect();
        let results = self.b.emit_declared(
            op.code,
            &operands,
            attrs.with(INTERMEDIATES, described.len() as i64),
            types,
        )?;
        for (&tensor, (_, parameters)) in results[1..].iter().zip(described) {
            self.b
                .set_quantization(tensor, parameters.quantization().into());
        }
        self.sources.insert(results[0], op.output());
        self.bind_stored(op.output(), results[0], output);
        Ok(())
    }

    fn state(&mut self, old: Value, parameters: Parameters, dtype: DType) -> Result<Value> {
        let ty = self.old.ty(old).with_dtype(dtype);
        let state = match first_value(self.old, old) {
            None => self.b.add_value(ty.into()),
            Some(first) => {
                let first = match dtype {
                    DType::I8 => self.stored_as(first, parameters)?,
                    _ => self.converted(first, parameters, dtype)?,
                };
                // FILL would do for a single number, but on microcontrollers it has no int16.
                let operands = [first, self.b.ints(&ty.sizes().unwrap_or_default())];
                self.b.emit_declared(
                    Code::BroadcastTo,
                    &operands,
                    pinned(&Attrs::default(), 3),
                    vec![ty],
                )?[0]
            }
        };
        self.b
            .set_quantization(state, parameters.quantization().into());
        self.b.mark_state(state);
        Ok(state)
    }
}
