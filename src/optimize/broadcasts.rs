//! Copies that an op would make by itself when it broadcasts.

use super::operands::SAFE_RANK;
use super::pattern::{both_orders, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Op, Value};
use crate::ops::{self, Builder, Site};
use crate::schema::Code;

pub const RULES: &[Rule] = rules![
    broadcast_implicitly: Add | Sub | Mul | Div | FloorDiv | FloorMod | Pow | Maximum | Minimum
        | SquaredDifference | Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual
        | LogicalAnd | LogicalOr | SelectV2,
];

/// `op(broadcast(x, dims), y)` → `op(x, y)`, where `x` and `y` bring about `dims` between them
fn broadcast_implicitly(b: &mut Builder, op: &Op) -> Option<Value> {
    let rank = b.ty(op.output()).rank()?;
    (0..op.inputs.len()).find_map(|operand| skip_broadcast(b, op, operand, rank))
}

/// Emits `op`, whose result has `rank` axes, on what one of its operands is a broadcast of.
fn skip_broadcast(b: &mut Builder, op: &Op, operand: usize, rank: usize) -> Option<Value> {
    let broadcast = Broadcast::of(b, op.inputs[operand])?;
    let mut inputs = op.inputs.clone();
    inputs[operand] = broadcast.source;

    let mut shapes = Vec::new();
    for &input in &inputs {
        shapes.push(b.dims(input).ok()?);
    }
    require(supply_every_axis(&shapes, &broadcast.dims))?;

    if rank > SAFE_RANK {
        let mut site = Site::new(b, &inputs, &op.attrs);
        site.outputs.push(b.ty(op.output()));
        require(ops::row(op.code).ok()?.exceeded_limit(&site).is_none())?;
    }
    b.emit(op.code, &inputs, op.attrs.clone()).ok()
}

/// Whether each of the `wanted` extents is in one of the shapes, with their last axes aligned.
fn supply_every_axis(shapes: &[Vec<Dim>], wanted: &[Dim]) -> bool {
    wanted.iter().rev().enumerate().all(|(from_end, dim)| {
        let mut extents = shapes
            .iter()
            .filter_map(|dims| dims.iter().rev().nth(from_end));
        extents.any(|own| dim.is(1) || own == dim)
    })
}

/// `source`, broadcast against a shape.
struct Broadcast {
    source: Value,
    dims: Vec<Dim>,
}

impl Broadcast {
    /// Matches the ways of spelling a broadcast, a constant of equal elements among them.
    fn of(b: &mut Builder, value: Value) -> Option<Broadcast> {
        let dims = b.dims(value).ok()?;
        if let Some(tensor) = b.as_constant(value) {
            require(tensor.len() > 1)?;
            let element = tensor.splat_element()?;
            let source = b.constant(element);
            return Some(Broadcast { source, dims });
        }

        let op = b.source(value)?;
        let source = match op.code {
            Code::BroadcastTo => op.inputs[0],
            Code::Fill => op.inputs[1],
            Code::ZerosLike => b.zero_like(value),
            Code::Tile if stretches_only_ones(&b.dims(op.inputs[0]).ok()?, &dims) => op.inputs[0],
            Code::LogicalAnd | Code::Mul => return Broadcast::by_neutral_operand(b, &op, 1.0),
            Code::LogicalOr | Code::Add => return Broadcast::by_neutral_operand(b, &op, 0.0),
            _ => return None,
        };
        Some(Broadcast { source, dims })
    }

    /// Matches `x * ones(dims)`, `x + zeros(dims)` and their like.
    fn by_neutral_operand(b: &Builder, op: &Op, neutral: f64) -> Option<Broadcast> {
        both_orders(op).find_map(|(source, other)| {
            let element = match b.made_by(other, Code::Fill) {
                Some(fill) => fill.inputs[1],
                None => other,
            };
            require(b.uniform_value(element)? == neutral)?;

            let dims = b.dims(other).ok()?;
            Some(Broadcast { source, dims })
        })
    }
}

fn stretches_only_ones(before: &[Dim], after: &[Dim]) -> bool {
    before
        .iter()
        .zip(after)
        .all(|(old, new)| old.is(1) || old == new)
}
