//! Moves elementwise ops ahead of data movement, to where they fuse or let two reshapes meet.

use super::layer::Layer;
use super::operands::{SAFE_RANK, is_reshape};
use super::pattern::{is_elementwise, require};
use super::reshapes::permutation;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::Tensor;
use std::ops::Range;

pub const RULES: &[Rule] = rules![
    activate_before_moving: Relu | Relu6 | ReluN1To1,
    activate_before_rounding: Relu,
adjust_channels_before_reshape: Add | Mul | Div,
    scale_factor_of_product: Mul,
    join_reshapes_around_elementwise: Reshape,
join_reshapes_around_softmax: Reshape,
transpose_without_unit_axes: Transpose,
];

/// How many reshapes and transposes a layer is looked for behind.
const MOST_MOVES: usize = 3;

/// The magnitudes of a scale that are safe to apply before a matrix product rather than after it.
const MOVABLE_SCALES: Range<f64> = 1e-6..1e6;

/// A chain of reshapes and transposes, each of which has one user. It may be empty.
struct Moves {
    start: Value,
    last_first: Vec<Op>,
}

impl Moves {
    fn leading_to(b: &Builder, value: Value) -> Moves {
        let mut start = value;
        let mut last_first = Vec::new();
        while last_first.len() < MOST_MOVES
            && let Some(op) = b.sole_source(start)
            && (is_reshape(op.code) || op.code == Code::Transpose)
        {
            start = op.inputs[0];
            last_first.push(op);
        }
        Moves { start, last_first }
    }

    /// Emits the same moves from another start.
    fn repeat_on(&self, b: &mut Builder, mut x: Value) -> Option<Value> {
        for op in self.last_first.iter().rev() {
            x = b.with_first_operand(op, x)?;
        }
        Some(x)
    }
}

/// `relu(moves(layer(x)))` → `moves(relu(layer(x)))`, where the activation can fuse
fn activate_before_moving(b: &mut Builder, op: &Op) -> Option<Value> {
    let moves = Moves::leading_to(b, op.inputs[0]);
    require(!moves.last_first.is_empty() && b.can_take_activation(moves.start))?;

    let activated = b.with_first_operand(op, moves.start)?;
    moves.repeat_on(b, activated)
}

/// `relu(fake_quant(layer(x)))` → `fake_quant(relu(layer(x)))`, which is the same since zero is on every grid
fn activate_before_rounding(b: &mut Builder, op: &Op) -> Option<Value> {
    let rounding = b.solely_made_by(op.inputs[0], Code::FakeQuant)?;
    require(b.can_take_activation(rounding.inputs[0]))?;
    let activated = b.with_first_operand(op, rounding.inputs[0])?;
    b.with_first_operand(&rounding, activated)
}

/// `reshape(layer(x)) + c` → `reshape(layer(x) + c)`, where `c` can fold into the layer
///
/// The same for `*` and `/`.
fn adjust_channels_before_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let (reshaped, constant) = b.with_constant(op)?;
    require(op.code != Code::Div || reshaped == op.inputs[0])?;
    let reshape = b.sole_source(reshaped)?;
    require(is_reshape(reshape.code) && b.absorbs(reshaped, constant))?;

    let layer = Layer::before(b, reshape.inputs[0])?;
    let dims = b.dims(reshaped).ok()?;
    let per_channel = over_channels(b.finite_constant(constant)?, &dims, layer.channels)?;

    let per_channel = b.constant(per_channel);
    let adjusted = b.apply(op.code, &[reshape.inputs[0], per_channel]).ok()?;
    b.with_first_operand(&reshape, adjusted)
}

/// A constant that broadcasts to `dims`, as a scalar or as one value for each channel. That takes
/// the last of `dims` to be the channels split up, and the constant to vary along those alone.
fn over_channels(constant: &Tensor, dims: &[Dim], channels: usize) -> Option<Tensor> {
    if constant.len() == 1 {
        return Some(constant.reshaped(&[]));
    }

    let holds_channels = |&first: &usize| Dim::product(&dims[first..]).is(channels as i64);
    let first = (0..dims.len()).find(holds_channels)?;
    let mut channel_shape = Vec::new();
    for dim in &dims[first..] {
        channel_shape.push(dim.value()? as usize);
    }

    let leading_axes = constant.rank().saturating_sub(channel_shape.len());
    let (leading, trailing) = constant.shape().split_at(leading_axes);
    require(leading.iter().all(|&extent| extent == 1))?;

    let per_channel = constant.reshaped(trailing).broadcast(&channel_shape);
    Some(per_channel.reshaped(&[channels]))
}

/// `matmul(moves(layer(x)), y) * scale` → `matmul(moves(layer(x) * scale), y)`, for either factor
///
/// The scale of attention scores then folds into the layer's weights.
fn scale_factor_of_product(b: &mut Builder, op: &Op) -> Option<Value> {
    let (scores, scale) = b.with_number(op)?;
    require(MOVABLE_SCALES.contains(&scale.abs()))?;
    let product = b.solely_made_by(scores, Code::BatchMatmul)?;

    (0..2).find_map(|operand| {
        let mut factors = product.inputs.clone();
        factors[operand] = scale_at_layer(b, factors[operand], scale)?;
        b.emit(product.code, &factors, product.attrs.clone()).ok()
    })
}

/// Emits `value * scale` with the multiplication right after a layer that can take it.
fn scale_at_layer(b: &mut Builder, value: Value, scale: f64) -> Option<Value> {
    let moves = Moves::leading_to(b, value);
    let layer = Layer::before(b, moves.start)?;
    layer.own_weights(b)?;

    let scaled = b.mul(moves.start, scale).ok()?;
    moves.repeat_on(b, scaled)
}

/// `reshape(f(reshape(x)))` → `reshape(f(x))`, for an elementwise `f` of `x` and scalars
fn join_reshapes_around_elementwise(b: &mut Builder, op: &Op) -> Option<Value> {
    let middle = b.sole_source(op.inputs[0])?;
    let is_scalar = |&value: &Value| b.ty(value).rank() == Some(0);
    require(is_elementwise(middle.code) && middle.inputs[1..].iter().all(is_scalar))?;
    let inner = b.solely_made_by(middle.inputs[0], Code::Reshape)?;

    let result = b.with_first_operand(&middle, inner.inputs[0])?;
    b.with_first_operand(op, result)
}

/// `reshape(softmax(reshape(x)))` → `reshape(softmax(x))`, where the inner reshape keeps the rows
fn join_reshapes_around_softmax(b: &mut Builder, op: &Op) -> Option<Value> {
    let softmax = b.solely_made_by(op.inputs[0], Code::Softmax)?;
    let x = b.solely_made_by(softmax.inputs[0], Code::Reshape)?.inputs[0];
    require(b.dims(x).ok()?.last()? == b.dims(softmax.output()).ok()?.last()?)?;
    let result = b.with_first_operand(&softmax, x)?;
    b.with_first_operand(op, result)
}

/// `transpose(reshape(x))` → `reshape(transpose(reshape(x)))` without the axes of size one, where it has many axes
///
/// The new reshapes join those around them, and delegates take the smaller transpose.
fn transpose_without_unit_axes(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = b.solely_made_by(op.inputs[0], Code::Reshape)?.inputs[0];
    let dims = b.dims(op.inputs[0]).ok()?;
    let kept: Vec<_> = (0..dims.len()).filter(|&axis| !dims[axis].is(1)).collect();
    require(dims.len() > SAFE_RANK && kept.len() <= SAFE_RANK)?;
    let order: Vec<_> = permutation(b, op)?
        .iter()
        .filter_map(|axis| kept.iter().position(|own| own == axis))
        .collect();
    let shape = b.constant_shape(&kept.iter().map(|&axis| dims[axis]).collect::<Vec<_>>())?;
    let squeezed = b.reshape(x, shape).ok()?;
    let transposed = b.transpose(squeezed, &order).ok()?;
    b.reshape_as(transposed, op.output())
}
