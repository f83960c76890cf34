//! Hybrid kernels take float inputs and integer weights. They round each row or image of their input to int8 as they
//! run, with a scale from its own range. That rounding, not the weights', is what ruins features of different sizes.

use crate::ir::{Graph, Op};
use crate::ops::Roles;
use crate::schema::Code;
use crate::schema::keys::ASYMMETRIC_QUANTIZE_INPUTS;
use crate::tensor::{DType, Tensor};

/// Rounds the input of `op` among `operands`, if its kernel is a hybrid one.
pub fn round_input(graph: &Graph, op: &Op, operands: &mut [Option<Tensor>]) {
    let roles = Roles::of(op);
    let (Some(input_operand), Some(weights)) = (roles.input, roles.weights_of(op)) else {
        return;
    };
    let Some(scales) = graph.quantization(weights) else {
        return;
    };
    let Some(Some(input)) = operands.get_mut(input_operand) else {
        return;
    };
    if graph.dtype(op.inputs[input_operand]) != DType::F32 || input.is_empty() || input.rank() == 0
    {
        return;
    }

    let image = input.len() / input.shape()[0];
    let row = input.shape()[input.rank() - 1];
    let is_asymmetric = op.attrs.get(ASYMMETRIC_QUANTIZE_INPUTS);
    *input = match op.code {
        Code::Conv2d => rounded(input, image, scales.is_per_channel()),
        Code::DepthwiseConv2d | Code::TransposeConv => rounded(input, image, true),
        // It cuts an input of any shape into rows as long as those of its weights.
        Code::FullyConnected => {
            let depth = graph
                .ty(weights)
                .shape()
                .and_then(|shape| shape.last().copied());
            rounded(input, depth.unwrap_or(row).max(1), is_asymmetric)
        }
        _ => rounded(input, row, is_asymmetric),
    };
}

/// Each run of `len` elements has a scale of its own.
fn rounded(input: &Tensor, len: usize, is_asymmetric: bool) -> Tensor {
    let mut values = input.values::<f32>().into_owned();
    for run in values.chunks_mut(len) {
        let low = run.iter().copied().fold(0.0, f32::min);
        let high = run.iter().copied().fold(0.0, f32::max);
        let step = if is_asymmetric {
            (high - low) / 255.0
        } else {
            high.max(-low) / 127.0
        };
        if step.is_normal() {
            run.iter_mut()
                .for_each(|value| *value = (*value / step).round_ties_even() * step);
        }
    }
    Tensor::from_vec(input.shape(), values)
}
