//! Folds per-channel scales and shifts into the weights and bias of the layer before them.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::Tensor;
use std::sync::Arc;

pub const RULES: &[Rule] = rules![fold_shift_into_bias: Add, fold_scale_into_weights: Mul | Div];

/// An op that is linear in its input and has output channels last.
struct Layer {
    op: Arc<Op>,
    bias_operand: usize,
    /// The axis of the weights, operand 1, that runs over the output channels.
    channel_axis: usize,
    channels: usize,
}

impl Layer {
    fn before(b: &Builder, value: Value) -> Option<Layer> {
        let op = b.sole_source(value).filter(|_| b.is_f32(value))?;
        let (bias_operand, channel_axis) = match op.code {
            Code::Conv2d | Code::FullyConnected => (2, 0),
            Code::DepthwiseConv2d => (2, 3),
            Code::TransposeConv => (3, 0),
            Code::Conv3d => (2, 4),
            Code::Conv3dTranspose => (3, 3),
            _ => return None,
        };
        let channels = b.ty(value).dims.as_ref()?.last()?.value()? as usize;
        Some(Layer { op, bias_operand, channel_axis, channels })
    }

    /// A constant that varies along the channels at most, as one value for each.
    fn per_channel(&self, b: &Builder, constant: Value) -> Option<Tensor> {
        let tensor = b.finite_constant(constant).filter(|_| b.absorbs(self.op.output(), constant))?;
        require(tensor.shape().last().is_none_or(|&last| last == tensor.len()))?;
        Some(tensor.reshaped(&[tensor.len()]).broadcast(&[self.channels]))
    }

    fn bias(&self) -> Option<Value> {
        self.op.inputs.get(self.bias_operand).copied().filter(|&bias| bias != Value::ABSENT)
    }

    fn emit(&self, b: &mut Builder, weights: Value, bias: Option<Value>) -> Option<Value> {
        require(bias.is_none_or(|bias| b.as_constant(bias).is_some()))?;
        let mut inputs = self.op.inputs.clone();
        inputs[1] = weights;
        if let Some(bias) = bias {
            inputs.resize(self.bias_operand + 1, Value::ABSENT);
            inputs[self.bias_operand] = bias;
        }
        b.origin = self.op.origin.clone();
        b.emit(self.op.code, &inputs, self.op.attrs.clone()).ok()
    }
}

fn fold_shift_into_bias(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, shift) = b.with_constant(op)?;
    let layer = Layer::before(b, x)?;
    let shift = layer.per_channel(b, shift)?;
    let shift = b.constant(shift);
    let bias = layer.bias().map_or(Ok(shift), |bias| b.add(bias, shift)).ok()?;
    layer.emit(b, layer.op.inputs[1], Some(bias))
}

fn fold_scale_into_weights(b: &mut Builder, op: &Op) -> Option<Value> {
    /// Sharing more than this is worth an op.
    const MOST_COPIED_BYTES: usize = 64 << 10;
    let (x, scale) = b.with_constant(op).filter(|&(x, _)| op.code == Code::Mul || x == op.inputs[0])?;
    let layer = Layer::before(b, x)?;
    let weights = b.as_constant(layer.op.inputs[1])?.clone();
    require(b.users(layer.op.inputs[1]).len() == 1 || weights.byte_len() <= MOST_COPIED_BYTES)?;
    let scale = layer.per_channel(b, scale)?;
    let factors: Vec<f32> =
        scale.values::<f32>().iter().map(|&x| if op.code == Code::Div { x.recip() } else { x }).collect();
    require(factors.iter().all(|factor| factor.is_finite()))?;
    let (scale, weights) =
        (b.constant(Tensor::vector(factors.clone())), b.constant(weights.scaled(layer.channel_axis, factors)));
    let bias = layer.bias().map(|bias| b.mul(bias, scale)).transpose().ok()?;
    layer.emit(b, weights, bias)
}
