//! Runs an op on fewer axes, by merging neighbours that it treats alike.

mod movement;

use super::Replacement;
use crate::ir::{Dim, Op, Type, Value, attrs};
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
        Squeeze => squeeze_as_reshape(b, op)?,
        Sum | Mean | ReduceProd | ReduceMax | ReduceMin | ReduceAny | ReduceAll => {
            Some(reduce_as_matrix(b, op)?)
        }
        code if ops::row(code)?.class == Class::Elementwise => match with_merged_axes(b, op, most)?
        {
            None => Some(with_explicit_broadcast(b, op)?),
            merged => merged,
        },
        _ => None,
    };
    Ok(result.map(|result| vec![result]))
}

fn squeeze_as_reshape(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let (x, named) = (op.inputs[0], op.attrs.get(SQUEEZE_DIMS));
    let extents = b.dim_values(x)?;
    let axes: Vec<_> = named
        .into_iter()
        .map(|axis| axis_index(axis, extents.len()))
        .collect::<Result<_>>()?;
    if axes.is_empty() {
        let shape = b
            .ty(op.output())
            .dims
            .clone()
            .and_then(|dims| b.constant_shape(&dims));
        return shape.map(|shape| b.reshape(x, shape)).transpose();
    }
    let kept: Vec<_> = (0..extents.len())
        .filter(|axis| !axes.contains(axis))
        .map(|axis| extents[axis])
        .collect();
    b.reshape_by(x, &kept).map(Some)
}

/// Reduces in one step, with the reduced axes moved last: a mean of means would round twice.
fn reduce_as_matrix(b: &mut Builder, op: &Op) -> Result<Value> {
    let extents = b.dim_values(op.inputs[0])?;
    let axes = movement::constant_axes(b, op.inputs[1], extents.len())?;
    let (reduced, kept): (Vec<_>, Vec<_>) =
        (0..extents.len()).partition(|axis| axes.contains(axis));
    let of = |axes: &[usize]| axes.iter().map(|&axis| extents[axis]).collect::<Vec<_>>();
    let size = [b.product(&of(&kept))?, b.product(&of(&reduced))?];
    let moved = b.transpose(op.inputs[0], &[&kept[..], &reduced].concat())?;
    let matrix = b.reshape_by(moved, &size)?;
    let (result, mut shape) = (b.reduce(op.code, matrix, &[1], false)?, of(&kept));
    if op.attrs.get(KEEP_DIMS) {
        reduced
            .into_iter()
            .for_each(|axis| shape.insert(axis, b.int(1)));
    }
    b.reshape_by(result, &shape)
}

/// Neighbouring axes merge where every operand either spans both or broadcasts along both.
fn with_merged_axes(b: &mut Builder, op: &Op, most: usize) -> Result<Option<Value>> {
    let Some(dims) = b.ty(op.output()).dims.clone() else {
        return Ok(None);
    };
    let padded = |x: &Value| {
        b.dims(*x)
            .map(|own| [vec![Dim::ONE; dims.len() - own.len()], own].concat())
    };
    let operands: Vec<_> = op.inputs.iter().map(padded).collect::<Result<_>>()?;
    if operands.iter().any(|own| {
        own.iter()
            .zip(&dims)
            .any(|(own, dim)| !own.is(1) && own != dim)
    }) {
        return Ok(None);
    }
    let axes: Vec<_> = (0..dims.len()).filter(|&axis| !dims[axis].is(1)).collect();
    let groups: Vec<_> = axes
        .chunk_by(|&a, &b| operands.iter().all(|own| own[a].is(1) == own[b].is(1)))
        .collect();
    if groups.len() > most {
        return Ok(None);
    }
    let (one, mut inputs) = (b.int(1), Vec::new());
    let mut result_extents = vec![one; dims.len()];
    for (&x, own) in op.inputs.iter().zip(&operands) {
        let extents = [vec![one; dims.len() - b.rank(x)?], b.dim_values(x)?].concat();
        (0..dims.len())
            .filter(|&axis| !own[axis].is(1))
            .for_each(|axis| result_extents[axis] = extents[axis]);
        let merged = groups
            .iter()
            .map(|group| b.product(&extents[group[0]..=group[group.len() - 1]]));
        let merged: Vec<_> = merged.collect::<Result<_>>()?;
        inputs.push(b.reshape_by(x, &merged)?);
    }
    let result = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.reshape_by(result, &result_extents).map(Some)
}

/// Broadcasts the operands by separate ops, so that the kernel need not.
pub fn with_explicit_broadcast(b: &mut Builder, op: &Op) -> Result<Value> {
    let (shape, result) = (common_shape(b, op)?, b.ty(op.output()).clone());
    // Declaring the operands' types is what shows their shapes to be equal. Without a rank, only vectors can show it.
    let common = if result.dims.is_some() {
        result.clone()
    } else {
        Type::of_rank(result.dtype, Some(1))
    };
    let mut inputs = Vec::new();
    for &x in &op.inputs {
        let ty = common.with_dtype(b.dtype(x));
        let (code, operands) = match result.dims {
            Some(_) => (Code::BroadcastTo, [x, shape]),
            None => (Code::Reshape, [b.broadcast_to(x, shape)?, b.ints(&[-1])]),
        };
        inputs.push(if *b.ty(x) == ty {
            x
        } else {
            b.emit_declared(code, &operands, attrs![], vec![ty])?[0]
        });
    }
    let computed = b.emit(op.code, &inputs, op.attrs.clone())?;
    if result.dims.is_some() {
        Ok(computed)
    } else {
        b.reshape(computed, shape)
    }
}

fn common_shape(b: &mut Builder, op: &Op) -> Result<Value> {
    if let Some(&full) = op
        .inputs
        .iter()
        .find(|&&x| b.ty(x).same_shape(b.ty(op.output())))
    {
        return b.shape(full);
    }
    let first = b.shape(op.inputs[0])?;
    op.inputs[1..].iter().try_fold(first, |shape, &x| {
        let own = b.shape(x)?;
        b.apply(Code::BroadcastArgs, &[shape, own])
    })
}
