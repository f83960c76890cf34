//! Hybrid kernels take float inputs and integer weights. They round each row or image of their input to int8 as they
//! run, with a scale from its own range. That rounding, not the weights', is what ruins features of different sizes.

use crate::ir::{Graph, Op};
use crate::ops::Roles;
use crate::schema::Code;
use crate::schema::keys::ASYMMETRIC_QUANTIZE_INPUTS;
use crate::tensor::{DType, Quantization, Tensor, vectorized};

/// How a hybrid kernel rounds its input.
#[derive(Clone, Copy)]
pub struct InputRounding {
    /// How many elements share a scale, or `None` for those of each image.
    run: Option<usize>,
    is_asymmetric: bool,
}

impl InputRounding {
    /// For an op of `graph` with weights that have these `scales`, and with the option for asymmetric rounding as given.
    pub fn of(graph: &Graph, op: &Op, scales: &Quantization, is_asymmetric: bool) -> Option<Self> {
        let roles = Roles::of(op);
        let depth_of = |value| graph.ty(value).sizes()?.last()?.to_owned().try_into().ok();
        let (run, is_asymmetric) = match op.code {
            Code::Conv2d => (None, scales.is_per_channel()),
            Code::DepthwiseConv2d | Code::TransposeConv => (None, true),
            // It cuts an input of any shape into rows as long as those of its weights.
            Code::FullyConnected => (depth_of(roles.weights_of(op)?), is_asymmetric),
            _ => (depth_of(op.inputs[roles.input?]), is_asymmetric),
        };
        Some(InputRounding { run, is_asymmetric })
    }

    pub fn apply(self, input: &Tensor) -> Tensor {
        if input.is_empty() || input.rank() == 0 {
            return input.clone();
        }
        let len = self.run.unwrap_or(input.len() / input.shape()[0]);
        let mut values = input.values::<f32>().into_owned();
        vectorized(
            #[inline(always)]
            || {
                for run in values.chunks_mut(len.max(1)) {
                    self.round(run);
                }
            },
        );
        Tensor::from_vec(input.shape(), values)
    }

    #[inline(always)] // into each instruction set's copy of the caller
    fn round(self, run: &mut [f32]) {
        // The bits of a positive float order as it does, and integer maxima vectorize.
        let mut highest = 0;
        let mut lowest = 0;
        for value in &*run {
            highest = highest.max(value.to_bits() as i32);
            lowest = lowest.max((-value).to_bits() as i32);
        }
        let high = f32::from_bits(highest as u32);
        let low = -f32::from_bits(lowest as u32);
        let step = if self.is_asymmetric {
            (high - low) / 255.0
        } else {
            high.max(-low) / 127.0
        };
        if step.is_normal() {
            for value in run {
                *value = (*value / step).round_ties_even() * step;
            }
        }
    }
}

/// Rounds the input of `op` among `operands`, if its kernel is a hybrid one.
pub fn round_input(graph: &Graph, op: &Op, operands: &mut [Option<Tensor>]) {
    let roles = Roles::of(op);
    let is_asymmetric = op.attrs.get(ASYMMETRIC_QUANTIZE_INPUTS);
    if let Some(position) = roles.input
        && let Some(weights) = roles.weights_of(op)
        && let Some(scales) = graph.quantization(weights)
        && let Some(Some(input)) = operands.get_mut(position)
        && graph.dtype(op.inputs[position]) == DType::F32
        && let Some(rounding) = InputRounding::of(graph, op, scales, is_asymmetric)
    {
        *input = rounding.apply(input);
    }
}
