//! Moves elementwise ops ahead of data movement, to where they fuse or let two reshapes meet.

use super::pattern::{is_elementwise, require};
use super::rewriter::{Rule, rules};
use super::weights::Layer;
use crate::ir::{Dim, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use std::sync::Arc;

pub const RULES: &[Rule] = rules![
    activate_before_moving: Relu | Relu6 | ReluN1To1,
    adjust_channels_before_reshape: Add | Mul | Div,
    scale_factor_of_product: Mul,
    join_reshapes_around_elementwise: Reshape,
];

/// How many reshapes and transposes a layer is looked for behind.
const MOST_MOVES: usize = 3;

fn sole_move(b: &Builder, value: Value) -> Option<Arc<Op>> {
    b.sole_source(value).filter(|op| {
        matches!(
            op.code,
            Code::Reshape | Code::Squeeze | Code::ExpandDims | Code::Transpose
        )
    })
}

/// The moves that lead to `value`, last first, and the value that they start from.
fn moves_to(b: &Builder, value: Value) -> (Vec<Arc<Op>>, Value) {
    let moves = std::iter::successors(sole_move(b, value), |op| sole_move(b, op.inputs[0]));
    let moves: Vec<_> = moves.take(MOST_MOVES).collect();
    let start = moves.last().map_or(value, |op| op.inputs[0]);
    (moves, start)
}

fn repeat_moves(b: &mut Builder, moves: &[Arc<Op>], start: Value) -> Option<Value> {
    moves
        .iter()
        .rev()
        .try_fold(start, |x, op| b.with_first_operand(op, x))
}

fn activate_before_moving(b: &mut Builder, op: &Op) -> Option<Value> {
    let (moves, start) = moves_to(b, op.inputs[0]);
    require(!moves.is_empty() && b.can_take_activation(start))?;
    let activated = b.with_first_operand(op, start)?;
    repeat_moves(b, &moves, activated)
}

/// A constant over the last axes of a reshape is one per channel, if those axes are the channels split up.
fn adjust_channels_before_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, constant) = b
        .with_constant(op)
        .filter(|&(x, _)| op.code != Code::Div || x == op.inputs[0])?;
    let reshape =
        sole_move(b, x).filter(|inner| inner.code != Code::Transpose && b.absorbs(x, constant))?;
    let (channels, dims) = (
        Layer::before(b, reshape.inputs[0])?.channels,
        b.dims(x).ok()?,
    );
    let tensor = b.finite_constant(constant)?;
    let per_channel = if tensor.len() == 1 {
        tensor.reshaped(&[])
    } else {
        let split = (0..dims.len())
            .map(|first| &dims[first..])
            .find(|last| Dim::product(last).is(channels as i64))?;
        let split: Vec<_> = split
            .iter()
            .map(|dim| Some(dim.value()? as usize))
            .collect::<Option<_>>()?;
        let (ones, own) = tensor
            .shape()
            .split_at(tensor.rank().saturating_sub(split.len()));
        require(ones.iter().all(|&extent| extent == 1))?;
        tensor.reshaped(own).broadcast(&split).reshaped(&[channels])
    };
    let per_channel = b.constant(per_channel);
    let adjusted = b.apply(op.code, &[reshape.inputs[0], per_channel]).ok()?;
    b.with_first_operand(&reshape, adjusted)
}

/// The scale of attention scores goes to the layer that makes one of their factors.
fn scale_factor_of_product(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, number) = b
        .with_number(op)
        .filter(|(_, number)| (1e-6..1e6).contains(&number.abs()))?;
    let product = b.solely_made_by(x, Code::BatchMatmul)?;
    (0..2).find_map(|operand| {
        let (moves, start) = moves_to(b, product.inputs[operand]);
        Layer::before(b, start)?.own_weights(b)?;
        let (scaled, mut factors) = (b.mul(start, number).ok()?, product.inputs.clone());
        factors[operand] = repeat_moves(b, &moves, scaled)?;
        b.emit(product.code, &factors, product.attrs.clone()).ok()
    })
}

fn join_reshapes_around_elementwise(b: &mut Builder, op: &Op) -> Option<Value> {
    let middle = b
        .sole_source(op.inputs[0])
        .filter(|middle| is_elementwise(middle.code))?;
    require(
        middle.inputs[1..]
            .iter()
            .all(|&other| b.ty(other).rank() == Some(0)),
    )?;
    let inner = b.solely_made_by(middle.inputs[0], Code::Reshape)?;
    let result = b.with_first_operand(&middle, inner.inputs[0])?;
    b.with_first_operand(op, result)
}
