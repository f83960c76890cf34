//! Folds per-channel scales and shifts into the weights and bias of the layer before or after them.
//!
//! In float that changes next to nothing. Before quantization it can ruin a model: a scale that
//! evens out features of very different sizes must stay in front of the kernel that rounds them,
//! and weights that share one scale must stay alike in size. So the rules depend on how the layers
//! are going to be rounded.

use super::layer::Layer;
use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, dims_of};
use crate::ops::{Builder, Window};
use crate::schema::{Code, Padding};
use crate::tensor::Tensor;

/// Factors that differ by no more than this change the error of rounding by a decibel or two
/// at most.
const MOST_EVEN_SPREAD: f32 = 1.5;

/// Reading more weights than this to fold an input's shift slows the conversion, for an op that is
/// cheap next to such a layer.
const MOST_WEIGHTS_READ: usize = 1 << 18;

/// A larger shift may cancel most of the input, and the digits lost would show.
const MOST_INPUT_SHIFT: f32 = 16.0;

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

/// The rules for what follows a layer, and those for what precedes one.
pub fn rules_for(rounding: Rounding) -> [&'static [Rule]; 2] {
    [output_rules(rounding), input_rules(rounding)]
}

fn output_rules(rounding: Rounding) -> &'static [Rule] {
    match rounding {
        Rounding::None | Rounding::PerChannel => {
            rules![fold_shift_into_bias: Add, fold_scale_into_weights: Mul | Div]
        }
        Rounding::PerTensorDense => {
            rules![fold_shift_into_bias: Add, fold_scale_unless_uneven_for_dense: Mul | Div]
        }
        Rounding::PerTensor => {
            rules![fold_shift_into_bias: Add, fold_even_scale_into_weights: Mul | Div]
        }
    }
}

fn input_rules(rounding: Rounding) -> &'static [Rule] {
    match rounding {
        Rounding::None => rules![
            fold_input_scale: Conv2d | DepthwiseConv2d | TransposeConv | Conv3d | Conv3dTranspose
                | FullyConnected,
            fold_input_shift: Conv2d | DepthwiseConv2d | FullyConnected,
        ],
        // The shift stays too: without it, the weights' errors would be multiplied by the input's
        // mean.
        _ => rules![
            fold_even_input_scale: Conv2d | DepthwiseConv2d | TransposeConv | Conv3d
                | Conv3dTranspose | FullyConnected,
        ],
    }
}

/// A constant as one value for each of so many channels, if it varies along the last axis of `x`
/// at most.
fn per_channel(b: &Builder, x: Value, constant: Value, channels: usize) -> Option<Tensor> {
    let tensor = b.finite_constant(constant)?;
    require(b.absorbs(x, constant))?;

    let len = tensor.len();
    let is_one_row = tensor.shape().last().is_none_or(|&last| last == len);
    require(is_one_row && (len == 1 || len == channels))?;
    Some(tensor.reshaped(&[len]).broadcast(&[channels]))
}

/// `x * scale` or `x / scale`, for a constant `scale`.
struct Scaling {
    x: Value,
    scale: Value,
    divides: bool,
}

impl Scaling {
    fn of(b: &Builder, op: &Op) -> Option<Scaling> {
        require(matches!(op.code, Code::Mul | Code::Div))?;
        let (x, scale) = b.with_constant(op)?;
        let divides = op.code == Code::Div;
        require(!divides || x == op.inputs[0])?;
        require(b.is_moderate(scale))?;
        Some(Scaling { x, scale, divides })
    }

    /// The scaling that computes a layer's input, where nothing else uses it.
    fn before(b: &Builder, layer: &Layer) -> Option<Scaling> {
        let op = b.sole_source(layer.input())?;
        Scaling::of(b, &op)
    }

    /// What each of so many channels is multiplied by.
    fn factors(&self, b: &Builder, channels: usize) -> Option<Vec<f32>> {
        let scale = per_channel(b, self.x, self.scale, channels)?;
        let mut factors = scale.values::<f32>().to_vec();
        if self.divides {
            for factor in &mut factors {
                *factor = factor.recip();
            }
        }
        require(factors.iter().all(|factor| factor.is_finite()))?;
        Some(factors)
    }

    /// Gives up unless the factors are alike in size. A factor of zero needs no precision.
    fn require_even(&self, b: &Builder) -> Option<()> {
        let largest = b.largest_magnitude(self.scale)?;
        let is_even = |&factor: &f32| factor == 0.0 || factor.abs() * MOST_EVEN_SPREAD >= largest;
        require(b.finite_constant(self.scale)?.values().iter().all(is_even))
    }
}

/// `layer(x, w, bias) + shift` → `layer(x, w, bias + shift)`
fn fold_shift_into_bias(b: &mut Builder, op: &Op) -> Option<Value> {
    let (y, shift) = b.with_constant(op)?;
    let layer = Layer::before(b, y)?;
    let shift = per_channel(b, y, shift, layer.channels)?;

    let shift = b.constant(shift);
    let bias = match layer.bias() {
        Some(bias) => b.add(bias, shift).ok()?,
        None => shift,
    };
    layer.emit(b, layer.input(), layer.weights(), Some(bias))
}

/// `layer(x, w, bias) * scale` → `layer(x, w * scale, bias * scale)`
fn fold_scale_into_weights(b: &mut Builder, op: &Op) -> Option<Value> {
    let scaling = Scaling::of(b, op)?;
    let layer = Layer::before(b, scaling.x)?;
    let factors = scaling.factors(b, layer.channels)?;
    let weights = layer.own_weights(b)?;

    let scale = b.constant(Tensor::vector(factors.clone()));
    let weights = b.constant(weights.scaled(layer.channel_axis, factors));
    let bias = match layer.bias() {
        Some(bias) => Some(b.mul(bias, scale).ok()?),
        None => None,
    };
    layer.emit(b, layer.input(), weights, bias)
}

/// `layer(x, w, bias) * scale` → `layer(x, w * scale, bias * scale)`, for an even scale
fn fold_even_scale_into_weights(b: &mut Builder, op: &Op) -> Option<Value> {
    Scaling::of(b, op)?.require_even(b)?;
    fold_scale_into_weights(b, op)
}

/// `layer(x, w, bias) * scale` → `layer(x, w * scale, bias * scale)`, for a convolution or an even
/// scale
fn fold_scale_unless_uneven_for_dense(b: &mut Builder, op: &Op) -> Option<Value> {
    let scaling = Scaling::of(b, op)?;
    if b.made_by(scaling.x, Code::FullyConnected).is_some() {
        scaling.require_even(b)?;
    }
    fold_scale_into_weights(b, op)
}

/// `layer(x * scale, w, bias)` → `layer(x, w * scale, bias)`
fn fold_input_scale(b: &mut Builder, op: &Op) -> Option<Value> {
    let layer = Layer::of(b, op)?;
    let scaling = Scaling::before(b, &layer)?;
    let weights = layer.own_weights(b)?;
    let depth = weights.shape()[layer.input_axis];
    let factors = scaling.factors(b, depth)?;

    let weights = b.constant(weights.scaled(layer.input_axis, factors));
    layer.emit(b, scaling.x, weights, layer.bias())
}

/// `layer(x * scale, w, bias)` → `layer(x, w * scale, bias)`, for an even scale
fn fold_even_input_scale(b: &mut Builder, op: &Op) -> Option<Value> {
    let layer = Layer::of(b, op)?;
    Scaling::before(b, &layer)?.require_even(b)?;
    fold_input_scale(b, op)
}

/// `layer(x + shift, w, bias)` → `layer(x, w, layer(shift, w, bias))`
///
/// The new bias is the layer's response to one patch of the shift alone, which the builder folds.
fn fold_input_shift(b: &mut Builder, op: &Op) -> Option<Value> {
    let layer = Layer::of(b, op)?;
    let sum = b.solely_made_by(layer.input(), Code::Add)?;
    let (x, shift) = b.with_constant(&sum)?;
    let weights = b.as_constant(layer.weights())?;
    require((1..=MOST_WEIGHTS_READ).contains(&weights.len()))?;

    let depth = weights.shape()[layer.input_axis];
    let filter_size = &weights.shape()[1..weights.rank() - 1];
    let windows = Window::per_axis(&op.attrs, &dims_of(filter_size));
    require(windows.iter().all(stays_inside_patch))?;
    require(b.dims(x).ok()?.last()?.is(depth as i64))?;
    require(b.largest_magnitude(shift)? <= MOST_INPUT_SHIFT)?;

    let patch_shape = [&[1], filter_size, &[depth]].concat();
    let patch = per_channel(b, x, shift, depth)?.broadcast(&patch_shape);
    let patch = b.constant(patch);
    let response = layer.emit(b, patch, layer.weights(), layer.bias())?;
    require(b.largest_magnitude(response)? <= MOST_INPUT_SHIFT)?;

    let bias = b.flatten(response).ok()?;
    layer.emit(b, x, layer.weights(), Some(bias))
}

/// Whether a window reads only a patch of its own size, and no padding, which is not shifted.
fn stays_inside_patch(window: &Window) -> bool {
    window.size.is(1) || (window.padding == Padding::Valid && window.dilation == 1)
}
