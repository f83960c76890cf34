//! Writes a run's stripes as ops.

use super::rows::{Piece, RowRule};
use super::{Cut, Run, Stripe};
use crate::ir::{Op, Value, attrs};
use crate::memory::copier::{Copier, with_extent};
use crate::memory::schedule::Schedule;
use crate::schema::keys::{NEW_SHAPE, PADDING};
use crate::schema::{Code, Padding};
use std::ops::Range;

/// `is_upwards` runs the last stripe first.
pub fn emit(
    copier: &mut Copier,
    schedule: &Schedule,
    positions: Range<usize>,
    cut: Cut,
    is_upwards: bool,
) {
    let rules: Vec<_> = schedule.ops[positions.clone()]
        .iter()
        .map(|op| RowRule::of(schedule.graph, op))
        .collect();
    let run = Run::new(schedule, positions, &rules).expect("it was offered");
    let mut stripes = run.stripes(cut).expect("it was offered");
    if is_upwards {
        stripes.reverse();
    }

    let inputs: Vec<_> = stripes
        .iter()
        .map(|stripe| slice_inputs(copier, &run, stripe))
        .collect();
    let mut parts = vec![Vec::new(); run.ops.len()];
    for (stripe, held) in stripes.iter().zip(inputs) {
        emit_stripe(copier, &run, stripe, held, &mut parts);
    }
    for (index, mut parts) in parts
        .into_iter()
        .enumerate()
        .filter(|(_, parts)| !parts.is_empty())
    {
        if is_upwards {
            parts.reverse();
        }
        copier.join(run.ops[index].0, parts, run.lanes[index].rows.axis);
    }
}

/// A value for each lane, of which those of the ops are yet to be filled in.
fn slice_inputs(copier: &mut Copier, run: &Run, stripe: &Stripe) -> Vec<Value> {
    let mut held = vec![Value::ABSENT; run.ops.len()];
    for (lane, rows) in run.lanes.iter().zip(&stripe.held).skip(run.ops.len()) {
        let whole = copier.value(lane.value);
        held.push(copier.slice(run.ops[0].0, whole, lane.rows.axis, rows.clone()));
    }
    held
}

fn emit_stripe(
    copier: &mut Copier,
    run: &Run,
    stripe: &Stripe,
    mut held: Vec<Value>,
    parts: &mut [Vec<Value>],
) {
    for (index, (&(op, rule), piece)) in run.ops.iter().zip(&stripe.pieces).enumerate() {
        let rows_of = |copier: &mut Copier, held: &[Value], lane: usize, rows: &Range<i64>| {
            let first = stripe.held[lane].start;
            copier.slice(
                op,
                held[lane],
                run.lanes[lane].rows.axis,
                rows.start - first..rows.end - first,
            )
        };
        let mut inputs = Vec::new();
        for (position, &operand) in op.inputs.iter().enumerate() {
            inputs.push(
                match rule.operands.iter().position(|&own| own == position) {
                    Some(number) => {
                        rows_of(copier, &held, run.sources[index][number], &piece.reads)
                    }
                    None => copier.value(operand),
                },
            );
        }
        held[index] = emit_piece(copier, op, rule, piece, run.lanes[index].rows.axis, inputs);
        if let Some(part) = &stripe.parts[index] {
            parts[index].push(rows_of(copier, &held, index, part));
        }
    }
}

/// Some ops have the size of their result among their operands.
fn emit_piece(
    copier: &mut Copier,
    op: &Op,
    rule: &RowRule,
    piece: &Piece,
    axis: usize,
    mut inputs: Vec<Value>,
) -> Value {
    let ty = with_extent(
        copier.old.ty(op.output()),
        axis,
        piece.makes.end - piece.makes.start,
    );
    let mut code = op.code;
    let mut attrs = op.attrs.clone();
    match (op.code, piece.border) {
        (Code::Reshape | Code::Squeeze | Code::ExpandDims, _) => {
            code = Code::Reshape;
            attrs = if op.code == Code::Reshape {
                attrs.without(NEW_SHAPE)
            } else {
                attrs![]
            };
            inputs = vec![inputs[0], copier.shape_setting(&ty)];
        }
        (Code::TransposeConv, _) => inputs[0] = copier.shape_setting(&ty),
        (Code::ResizeNearestNeighbor, _) => {
            inputs[1] = copier.setting(&[2], ty.sizes().into_iter().flatten().skip(1).take(2))
        }
        (Code::Pad, Some(border)) => {
            let mut amounts = copier.old.fact(op.inputs[1]).ints().unwrap_or_default();
            amounts[2 * axis..][..2].copy_from_slice(&border);
            inputs[1] = copier.setting(&[amounts.len() / 2, 2], amounts);
        }
        (_, Some(border)) => {
            let mut amounts = [[0; 2]; 4];
            amounts[axis] = border;
            amounts[3 - axis] = rule.border_across().unwrap_or_default();
            inputs[0] = pad(copier, op, inputs[0], amounts);
            attrs = attrs.with(PADDING, Padding::Valid);
        }
        _ => {}
    }
    copier.emit(op, code, &inputs, attrs, ty)
}

fn pad(copier: &mut Copier, op: &Op, x: Value, amounts: [[i64; 2]; 4]) -> Value {
    let mut ty = copier.new.ty(x).clone();
    for (axis, (size, [before, after])) in ty.sizes().into_iter().flatten().zip(amounts).enumerate()
    {
        ty = with_extent(&ty, axis, before + size + after);
    }
    if ty == *copier.new.ty(x) {
        return x;
    }
    let amounts = copier.setting(&[4, 2], amounts.into_iter().flatten());
    copier.emit(op, Code::Pad, &[x, amounts], attrs![], ty)
}
