//! Runs an op on fewer axes, by merging neighbours that it treats alike.
//!
//! Merging neighbouring axes is a reshape, which moves no data. So the operands are reshaped to a rank that the kernel
//! takes, and the result is reshaped back. Extents are int32 scalars throughout, which fold wherever they are known.

mod elementwise;
mod layers;
mod movement;
mod unshaped;

pub use elementwise::with_explicit_broadcast;

use super::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{self, Builder, Class, axis_index};
use crate::schema::Code;
use crate::schema::keys::{KEEP_DIMS, SQUEEZE_DIMS};
use anyhow::Result;

pub fn reduce_rank(b: &mut Builder, op: &Op, most: usize) -> Replacement {
    use Code::*;
    let result = match op.code {
        Slice => Some(movement::slice(b, op, most)?),
        StridedSlice => movement::strided_slice(b, op, most)?,
        Pad | Padv2 => Some(movement::pad(b, op, most)?),
        BroadcastTo => Some(movement::broadcast(b, op, most)?),
        Transpose => Some(movement::transpose(b, op, most)?),
        SparseToDense => Some(movement::sparse_to_dense(b, op)?),
        Softmax | FullyConnected => Some(layers::on_rows(b, op)?),
        Concatenation => Some(layers::concat(b, op)?),
        Split => return layers::split(b, op).map(Some),
        Squeeze => squeeze_as_reshape(b, op)?,
        Sum | Mean | ReduceProd | ReduceMax | ReduceMin | ReduceAny | ReduceAll => {
            Some(reduce_as_matrix(b, op)?)
        }
        code if ops::row(code)?.class == Class::Elementwise => {
            Some(elementwise::reduce_rank(b, op, most)?)
        }
        _ => None,
    };
    Ok(result.map(|result| vec![result]))
}

fn squeeze_as_reshape(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let x = op.inputs[0];
    let extents = b.dim_values(x)?;
    let squeezed = axis_indices(&op.attrs.get(SQUEEZE_DIMS), extents.len())?;
    if squeezed.is_empty() {
        // Every axis of size 1 goes, and only the result's type tells which those are.
        let dims = b.ty(op.output()).dims.clone();
        let Some(shape) = dims.and_then(|dims| b.constant_shape(&dims)) else {
            return Ok(None);
        };
        return b.reshape(x, shape).map(Some);
    }

    let kept = other_axes(&squeezed, extents.len());
    b.reshape_by(x, &extents_along(&extents, &kept)).map(Some)
}

/// Reduces in one step, with the reduced axes moved last: a mean of means would round twice.
fn reduce_as_matrix(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let extents = b.dim_values(x)?;
    let mut reduced = constant_axes(b, op.inputs[1], extents.len())?;
    reduced.sort_unstable();
    reduced.dedup();
    let kept = other_axes(&reduced, extents.len());

    let rows = b.product(&extents_along(&extents, &kept))?;
    let columns = b.product(&extents_along(&extents, &reduced))?;
    let moved = b.transpose(x, &[&kept[..], &reduced].concat())?;
    let matrix = b.reshape_by(moved, &[rows, columns])?;
    let result = b.reduce(op.code, matrix, &[1], false)?;

    let mut result_extents = extents_along(&extents, &kept);
    if op.attrs.get(KEEP_DIMS) {
        for axis in reduced {
            result_extents.insert(axis, b.int(1));
        }
    }
    b.reshape_by(result, &result_extents)
}

/// The axes that an operand names, none negative.
fn constant_axes(b: &Builder, axes: Value, rank: usize) -> Result<Vec<usize>> {
    let axes = b.known_ints(axes, &format!("with a rank of {rank}, the axes"))?;
    axis_indices(&axes, rank)
}

/// Counts each axis from the front.
pub fn axis_indices(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| axis_index(axis, rank)).collect()
}

fn other_axes(axes: &[usize], rank: usize) -> Vec<usize> {
    (0..rank).filter(|axis| !axes.contains(axis)).collect()
}

fn extents_along(extents: &[Value], axes: &[usize]) -> Vec<Value> {
    axes.iter().map(|&axis| extents[axis]).collect()
}
