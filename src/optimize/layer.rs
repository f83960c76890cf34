//! One view of dense layers and of every kind of convolution.

use super::pattern::require;
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::Tensor;

/// The operand that holds the weights, in every kind of layer.
const WEIGHTS: usize = 1;

/// Sharing more than this is worth an op.
const MOST_COPIED_BYTES: usize = 64 << 10;

/// A float op that is linear in its input and has channels last.
pub struct Layer {
    op: Op,
    input_operand: usize,
    bias_operand: usize,
    /// The axis of the weights that runs over the input channels.
    pub input_axis: usize,
    /// The axis of the weights that runs over the output channels.
    pub channel_axis: usize,
    /// How many output channels there are.
    pub channels: usize,
}

impl Layer {
    pub fn of(b: &Builder, op: &Op) -> Option<Layer> {
        let (input_axis, channel_axis) = match op.code {
            Code::FullyConnected => (1, 0),
            Code::Conv2d | Code::TransposeConv => (3, 0),
            Code::DepthwiseConv2d => (3, 3),
            Code::Conv3d => (3, 4),
            Code::Conv3dTranspose => (4, 3),
            _ => return None,
        };
        require(b.is_f32(op.output()))?;
        let channels = b.ty(op.output()).dims.as_ref()?.last()?.value()?;

        // A transposed convolution takes (output shape, weights, input, bias), and the others take
        // (input, weights, bias).
        let is_transposed = matches!(op.code, Code::TransposeConv | Code::Conv3dTranspose);
        Some(Layer {
            op: op.clone(),
            input_operand: if is_transposed { 2 } else { 0 },
            bias_operand: if is_transposed { 3 } else { 2 },
            input_axis,
            channel_axis,
            channels: channels as usize,
        })
    }

    /// The layer that computes `value`, where nothing else uses it.
    pub fn before(b: &Builder, value: Value) -> Option<Layer> {
        let op = b.sole_source(value)?;
        Layer::of(b, &op)
    }

    pub fn input(&self) -> Value {
        self.op.inputs[self.input_operand]
    }

    pub fn weights(&self) -> Value {
        self.op.inputs[WEIGHTS]
    }

    pub fn bias(&self) -> Option<Value> {
        let bias = *self.op.inputs.get(self.bias_operand)?;
        (bias != Value::ABSENT).then_some(bias)
    }

    /// The weights, if they are constant and changing them adds little to the file.
    pub fn own_weights(&self, b: &Builder) -> Option<Tensor> {
        let weights = b.as_constant(self.weights())?;
        let is_unshared = b.users(self.weights()).len() == 1;
        require(is_unshared || weights.byte_len() <= MOST_COPIED_BYTES)?;
        Some(weights.clone())
    }

    /// Emits the layer again on other operands, unless the bias is computed.
    pub fn emit(
        &self,
        b: &mut Builder,
        input: Value,
        weights: Value,
        bias: Option<Value>,
    ) -> Option<Value> {
        let mut inputs = self.op.inputs.clone();
        inputs[self.input_operand] = input;
        inputs[WEIGHTS] = weights;
        if let Some(bias) = bias {
            require(b.as_constant(bias).is_some())?;
            inputs.resize(self.bias_operand + 1, Value::ABSENT);
            inputs[self.bias_operand] = bias;
        }

        b.origin = self.op.origin.clone();
        b.emit(self.op.code, &inputs, self.op.attrs.clone()).ok()
    }
}
