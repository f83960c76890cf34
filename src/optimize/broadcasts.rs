//! Copies that an op would make by itself when it broadcasts.

use super::pattern::{both_orders, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Op, Value};
use crate::ops::{self, Builder, Site};
use crate::schema::Code;

pub const RULES: &[Rule] = rules![
    broadcast_implicitly: Add | Sub | Mul | Div | FloorDiv | FloorMod | Pow | Maximum | Minimum | SquaredDifference
        | Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual | LogicalAnd | LogicalOr | SelectV2,
];

/// Every kernel broadcasts up to this rank.
const SAFE_RANK: usize = 4;

fn broadcast_implicitly(b: &mut Builder, op: &Op) -> Option<Value> {
    let rank = b.ty(op.output()).rank()?;
    (0..op.inputs.len()).find_map(|operand| {
        let (source, target) = spread(b, op.inputs[operand])?;
        let mut inputs = op.inputs.clone();
        inputs[operand] = source;
        let shapes: Vec<_> = inputs
            .iter()
            .map(|&input| b.dims(input).ok())
            .collect::<Option<_>>()?;
        let is_supplied = |(axis, dim): (usize, &Dim)| {
            shapes.iter().any(|dims| {
                dims.iter()
                    .rev()
                    .nth(axis)
                    .is_some_and(|own| dim.is(1) || own == dim)
            })
        };
        require(target.iter().rev().enumerate().all(is_supplied))?;
        let mut site = Site::new(b, &inputs, &op.attrs);
        site.outputs.push(b.ty(op.output()));
        require(rank <= SAFE_RANK || ops::row(op.code).ok()?.exceeded_limit(&site).is_none())?;
        b.emit(op.code, &inputs, op.attrs.clone()).ok()
    })
}

/// A smaller value and a shape, which broadcast to `value`.
fn spread(b: &mut Builder, value: Value) -> Option<(Value, Vec<Dim>)> {
    let dims = b.dims(value).ok()?;
    if let Some(tensor) = b.as_constant(value) {
        require(tensor.len() > 1)?;
        let element = tensor.splat_element()?;
        return Some((b.constant(element), dims));
    }
    let op = b.source(value)?;
    let neutral = match op.code {
        Code::BroadcastTo => return Some((op.inputs[0], dims)),
        Code::Fill => return Some((op.inputs[1], dims)),
        Code::ZerosLike => return Some((b.zero_like(value), dims)),
        Code::Tile => {
            let repeats_only_ones = b
                .dims(op.inputs[0])
                .ok()?
                .iter()
                .zip(&dims)
                .all(|(own, dim)| own.is(1) || own == dim);
            return repeats_only_ones.then_some((op.inputs[0], dims));
        }
        Code::LogicalAnd | Code::Mul => 1.0,
        Code::LogicalOr | Code::Add => 0.0,
        _ => return None,
    };
    both_orders(&op).find_map(|(x, other)| {
        let element = b
            .made_by(other, Code::Fill)
            .map_or(other, |fill| fill.inputs[1]);
        require(b.uniform_value(element) == Some(neutral))?;
        Some((x, b.dims(other).ok()?))
    })
}
