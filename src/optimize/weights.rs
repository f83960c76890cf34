//! Folds per-channel scales and shifts into the weights and bias of the layer before or after them.
//!
//! In float that changes next to nothing. Before quantization it can ruin a model: a scale that evens out features of
//! very different sizes must stay in front of the kernel that rounds them, and weights that share one scale must stay
//! alike in size. So the rules depend on how the layers are going to be rounded.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, dims_of};
use crate::ops::{Builder, Window};
use crate::schema::{Code, Padding};
use crate::tensor::Tensor;

/// Factors that differ by no more than this change the error of rounding by a decibel or two at most.
const MOST_EVEN_SPREAD: f32 = 1.5;

/// How the layers' weights are going to be stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Rounding {
    #[default]
    None,
    /// Each output channel keeps its precision, whatever its size.
    PerChannel,
    /// The same, but that the channels of a dense layer share a scale.
    PerTensorDense,
    PerTensor,
}

pub fn rules_for(rounding: Rounding) -> [&'static [Rule]; 2] {
    let output_rules: &[Rule] = match rounding {
        Rounding::None | Rounding::PerChannel => {
            rules![fold_shift_into_bias: Add, fold_scale_into_weights: Mul | Div]
        }
        Rounding::PerTensorDense => {
            rules![fold_shift_into_bias: Add, fold_scale_unless_uneven_for_dense: Mul | Div]
        }
        Rounding::PerTensor => {
            rules![fold_shift_into_bias: Add, fold_even_scale_into_weights: Mul | Div]
        }
    };
    let input_rules: &[Rule] = match rounding {
        Rounding::None => rules![
            fold_input_scale: Conv2d | DepthwiseConv2d | TransposeConv | Conv3d | Conv3dTranspose | FullyConnected,
            fold_input_shift: Conv2d | DepthwiseConv2d | FullyConnected,
        ],
        // The shift stays too: without it, the weights' errors would be multiplied by the input's mean.
        _ => rules![
            fold_even_input_scale: Conv2d | DepthwiseConv2d | TransposeConv | Conv3d | Conv3dTranspose | FullyConnected,
        ],
    };
    [output_rules, input_rules]
}

/// An op that is linear in its input and has channels last. Its weights are operand 1.
pub struct Layer {
    op: Op,
    input_operand: usize,
    bias_operand: usize,
    /// The axes of the weights that run over the input and the output channels.
    input_axis: usize,
    channel_axis: usize,
    pub channels: usize,
}

impl Layer {
    fn of(b: &Builder, op: &Op) -> Option<Layer> {
        let (input_operand, bias_operand, input_axis, channel_axis) = match op.code {
            Code::FullyConnected => (0, 2, 1, 0),
            Code::Conv2d => (0, 2, 3, 0),
            Code::DepthwiseConv2d => (0, 2, 3, 3),
            Code::TransposeConv => (2, 3, 3, 0),
            Code::Conv3d => (0, 2, 3, 4),
            Code::Conv3dTranspose => (2, 3, 4, 3),
            _ => return None,
        };
        require(b.is_f32(op.output()))?;
        let channels = b.ty(op.output()).dims.as_ref()?.last()?.value()? as usize;
        Some(Layer {
            op: op.clone(),
            input_operand,
            bias_operand,
            input_axis,
            channel_axis,
            channels,
        })
    }

    pub fn before(b: &Builder, value: Value) -> Option<Layer> {
        Layer::of(b, &*b.sole_source(value)?)
    }

    /// The weights, if changing them adds little to the file.
    pub fn own_weights(&self, b: &Builder) -> Option<Tensor> {
        /// Sharing more than this is worth an op.
        const MOST_COPIED_BYTES: usize = 64 << 10;
        let is_unshared = b.users(self.op.inputs[1]).len() == 1;
        b.as_constant(self.op.inputs[1])
            .filter(|all| is_unshared || all.byte_len() <= MOST_COPIED_BYTES)
            .cloned()
    }

    fn input(&self) -> Value {
        self.op.inputs[self.input_operand]
    }

    fn bias(&self) -> Option<Value> {
        self.op
            .inputs
            .get(self.bias_operand)
            .copied()
            .filter(|&bias| bias != Value::ABSENT)
    }

    fn emit(
        &self,
        b: &mut Builder,
        input: Value,
        weights: Value,
        bias: Option<Value>,
    ) -> Option<Value> {
        require(bias.is_none_or(|bias| b.as_constant(bias).is_some()))?;
        let mut inputs = self.op.inputs.clone();
        (inputs[self.input_operand], inputs[1]) = (input, weights);
        if let Some(bias) = bias {
            inputs.resize(self.bias_operand + 1, Value::ABSENT);
            inputs[self.bias_operand] = bias;
        }
        b.origin = self.op.origin.clone();
        b.emit(self.op.code, &inputs, self.op.attrs.clone()).ok()
    }
}

/// A constant that varies along the last axis of `x` at most, as one value for each of so many channels.
fn per_channel(b: &Builder, x: Value, constant: Value, channels: usize) -> Option<Tensor> {
    let tensor = b
        .finite_constant(constant)
        .filter(|_| b.absorbs(x, constant))?;
    require(
        tensor
            .shape()
            .last()
            .is_none_or(|&last| last == tensor.len())
            && [1, channels].contains(&tensor.len()),
    )?;
    Some(tensor.reshaped(&[tensor.len()]).broadcast(&[channels]))
}

/// The computed and the constant operand of a product, or of a division by a constant.
fn scaling(b: &Builder, op: &Op) -> Option<(Value, Value)> {
    require(matches!(op.code, Code::Mul | Code::Div))?;
    b.with_constant(op)
        .filter(|&(x, scale)| (op.code == Code::Mul || x == op.inputs[0]) && b.is_moderate(scale))
}

fn factors(scaling: &Op, scale: &Tensor) -> Option<Vec<f32>> {
    let factor = |&x: &f32| {
        Some(if scaling.code == Code::Div {
            x.recip()
        } else {
            x
        })
        .filter(|x| x.is_finite())
    };
    scale.values().iter().map(factor).collect()
}

fn fold_shift_into_bias(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, shift) = b.with_constant(op)?;
    let layer = Layer::before(b, x)?;
    let shift = per_channel(b, x, shift, layer.channels)?;
    let shift = b.constant(shift);
    let bias = layer
        .bias()
        .map_or(Ok(shift), |bias| b.add(bias, shift))
        .ok()?;
    layer.emit(b, layer.input(), layer.op.inputs[1], Some(bias))
}

fn fold_scale_into_weights(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, scale) = scaling(b, op)?;
    let layer = Layer::before(b, x)?;
    let factors = factors(op, &per_channel(b, x, scale, layer.channels)?)?;
    let weights = layer
        .own_weights(b)?
        .scaled(layer.channel_axis, factors.clone());
    let (scale, weights) = (b.constant(Tensor::vector(factors)), b.constant(weights));
    let bias = layer
        .bias()
        .map(|bias| b.mul(bias, scale))
        .transpose()
        .ok()?;
    layer.emit(b, layer.input(), weights, bias)
}

/// Whether `op` scales by a constant whose factors are alike in size. A factor of zero needs no precision.
fn scales_evenly(b: &Builder, op: &Op) -> Option<()> {
    let (_, scale) = scaling(b, op)?;
    let largest = b.largest_magnitude(scale)?;
    let is_even = |factor: &f32| *factor == 0.0 || factor.abs() * MOST_EVEN_SPREAD >= largest;
    require(b.finite_constant(scale)?.values().iter().all(is_even))
}

fn fold_even_scale_into_weights(b: &mut Builder, op: &Op) -> Option<Value> {
    scales_evenly(b, op)?;
    fold_scale_into_weights(b, op)
}

fn fold_scale_unless_uneven_for_dense(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, _) = scaling(b, op)?;
    if b.made_by(x, Code::FullyConnected).is_some() {
        scales_evenly(b, op)?;
    }
    fold_scale_into_weights(b, op)
}

fn fold_even_input_scale(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = b.sole_source(Layer::of(b, op)?.input())?;
    scales_evenly(b, &product)?;
    fold_input_scale(b, op)
}

fn fold_input_scale(b: &mut Builder, op: &Op) -> Option<Value> {
    let layer = Layer::of(b, op)?;
    let product = b.sole_source(layer.input())?;
    let ((x, scale), weights) = (scaling(b, &product)?, layer.own_weights(b)?);
    let factors = factors(
        &product,
        &per_channel(b, x, scale, weights.shape()[layer.input_axis])?,
    )?;
    let weights = b.constant(weights.scaled(layer.input_axis, factors));
    layer.emit(b, x, weights, layer.bias())
}

/// The new bias is the layer's response to the shift alone. Padding would be left out of the shift.
fn fold_input_shift(b: &mut Builder, op: &Op) -> Option<Value> {
    /// Reading more weights than this slows the conversion, for an op that is cheap next to such a layer.
    const MOST_WEIGHTS: usize = 1 << 18;
    /// A larger shift may cancel most of the input, and the digits lost would show.
    const MOST_SHIFT: f32 = 16.0;
    let layer = Layer::of(b, op)?;
    let (x, shift) = b.with_constant(&*b.solely_made_by(layer.input(), Code::Add)?)?;
    let weights = b
        .as_constant(op.inputs[1])
        .filter(|weights| (1..=MOST_WEIGHTS).contains(&weights.len()))?;
    let (depth, size) = (
        weights.shape()[layer.input_axis],
        &weights.shape()[1..weights.rank() - 1],
    );
    let windows = Window::per_axis(&op.attrs, &dims_of(size));
    let stays_inside = |(window, &size): (&Window, &usize)| {
        size == 1 || (window.padding, window.dilation) == (Padding::Valid, 1)
    };
    require(
        windows.iter().zip(size).all(stays_inside) && b.dims(x).ok()?.last()?.is(depth as i64),
    )?;
    require(b.largest_magnitude(shift)? <= MOST_SHIFT)?;
    let patch = per_channel(b, x, shift, depth)?.broadcast(&[&[1], size, &[depth]].concat());
    let patch = b.constant(patch);
    let response = layer.emit(b, patch, op.inputs[1], layer.bias())?;
    require(b.largest_magnitude(response)? <= MOST_SHIFT)?;
    let bias = b.flatten(response).ok()?;
    layer.emit(b, x, op.inputs[1], Some(bias))
}
