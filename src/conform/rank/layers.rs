//! Ops that work along one axis, and so need at most three: the axes before it, that one, and those after it.

use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, KEEP_NUM_DIMS};
use anyhow::Result;

/// The axis of a view from [`around_axis`] that was not merged.
const MIDDLE: i64 = 1;

/// A softmax or a dense layer, which treat each row on its own.
pub fn on_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut extents = b.dim_values(op.inputs[0])?;
    let last = extents.len() - 1;
    let rows = b.product(&extents[..last])?;

    let mut inputs = op.inputs.clone();
    inputs[0] = b.reshape_by(inputs[0], &[rows, extents[last]])?;
    let matrix = b.emit(op.code, &inputs, op.attrs.clone())?;
    if op.code == Code::FullyConnected && !op.attrs.get(KEEP_NUM_DIMS) {
        return Ok(matrix);
    }

    extents[last] = b.dim(matrix, 1)?;
    b.reshape_by(matrix, &extents)
}

pub fn concat(b: &mut Builder, op: &Op) -> Result<Value> {
    let first = op.inputs[0];
    let axis = axis_index(op.attrs.get(AXIS), b.rank(first)?)?;

    let mut views = Vec::new();
    for &part in &op.inputs {
        views.push(around_axis(b, part, axis)?);
    }
    let joined = b.emit(op.code, &views, op.attrs.clone().with(AXIS, MIDDLE))?;
    with_axes_of(b, joined, first, axis)
}

pub fn split(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let x = op.inputs[1];
    let axis = axis_index(b.known_int(op.inputs[0], "the axis")?, b.rank(x)?)?;

    let operands = [b.int(MIDDLE), around_axis(b, x, axis)?];
    let options = attrs![NUM_SPLITS = op.outputs.len() as i64];
    let mut pieces = b.emit_several(Code::Split, &operands, options)?;
    for piece in &mut pieces {
        *piece = with_axes_of(b, *piece, x, axis)?;
    }
    Ok(pieces)
}

fn around_axis(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let extents = b.dim_values(x)?;
    let before = b.product(&extents[..axis])?;
    let after = b.product(&extents[axis + 1..])?;
    b.reshape_by(x, &[before, extents[axis], after])
}

/// Gives a view the axes of `original` back. It keeps its own extent along `axis`.
fn with_axes_of(b: &mut Builder, view: Value, original: Value, axis: usize) -> Result<Value> {
    let mut extents = b.dim_values(original)?;
    extents[axis] = b.dim(view, MIDDLE)?;
    b.reshape_by(view, &extents)
}
