//! One view of dense layers and of every kind of convolution.

use super::pattern::require;
use crate::ir::{Op, Value};
use crate::ops::{Builder, LayerRoles, Roles};
use crate::tensor::Tensor;

/// Sharing more than this is worth an op.
const MOST_COPIED_BYTES: usize = 64 << 10;

/// A float op that is linear in its input and has channels last.
pub struct Layer {
    op: Op,
    roles: LayerRoles,
    /// The axis of the weights that runs over the input channels.
    pub input_axis: usize,
    /// The axis of the weights that runs over the output channels.
    pub channel_axis: usize,
    /// How many output channels there are.
    pub channels: usize,
}

impl Layer {
    pub fn of(b: &Builder, op: &Op) -> Option<Layer> {
        let roles = Roles::of(op).as_layer()?;
        require(b.is_f32(op.output()))?;
        let channels = b.ty(op.output()).dims.as_ref()?.last()?.value()?;
        Some(Layer {
            op: op.clone(),
            roles,
            input_axis: roles.axes.input,
            channel_axis: roles.axes.channel,
            channels: channels as usize,
        })
    }

    /// The layer that computes `value`, where nothing else uses it.
    pub fn before(b: &Builder, value: Value) -> Option<Layer> {
        let op = b.sole_source(value)?;
        Layer::of(b, &op)
    }

    pub fn input(&self) -> Value {
        self.op.inputs[self.roles.input]
    }

    pub fn weights(&self) -> Value {
        self.op.inputs[self.roles.weights]
    }

    pub fn bias(&self) -> Option<Value> {
        let bias = *self.op.inputs.get(self.roles.bias)?;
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
        inputs[self.roles.input] = input;
        inputs[self.roles.weights] = weights;
        if let Some(bias) = bias {
            require(b.as_constant(bias).is_some())?;
            inputs.resize(self.roles.bias + 1, Value::ABSENT);
            inputs[self.roles.bias] = bias;
        }

        b.origin = self.op.origin.clone();
        b.emit(self.op.code, &inputs, self.op.attrs.clone()).ok()
    }
}
