//! Elementwise ops that broadcast along more axes than their kernel can.

use crate::ir::{Dim, Op, Type, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use std::ops::RangeInclusive;

/// Merging axes is free, while broadcasting first makes copies.
pub fn reduce_rank(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    match with_merged_axes(b, op, most)? {
        Some(result) => Ok(result),
        None => with_explicit_broadcast(b, op),
    }
}

fn with_merged_axes(b: &mut Builder, op: &Op, most: usize) -> Result<Option<Value>> {
    let Some(result_dims) = b.ty(op.output()).dims.clone() else {
        return Ok(None);
    };
    let rank = result_dims.len();
    let mut operand_dims = Vec::new();
    for &x in &op.inputs {
        let dims = b.dims(x)?;
        operand_dims.push([vec![Dim::ONE; rank - dims.len()], dims].concat());
    }
    let Some(groups) = mergeable_axes(&result_dims, &operand_dims) else {
        return Ok(None);
    };
    if groups.len() > most {
        return Ok(None);
    }

    let one = b.int(1);
    let mut inputs = Vec::new();
    let mut result_extents = vec![one; rank];
    for (&x, dims) in op.inputs.iter().zip(&operand_dims) {
        let extents = [vec![one; rank - b.rank(x)?], b.dim_values(x)?].concat();
        for axis in (0..rank).filter(|&axis| !dims[axis].is(1)) {
            result_extents[axis] = extents[axis];
        }

        let mut merged = Vec::new();
        for group in &groups {
            merged.push(b.product(&extents[group.clone()])?);
        }
        inputs.push(b.reshape_by(x, &merged)?);
    }

    let result = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.reshape_by(result, &result_extents).map(Some)
}

/// Neighbouring axes merge where every operand either spans both or broadcasts along both.
///
/// `None` if only the run can tell whether some operand broadcasts. All dims have the result's rank.
fn mergeable_axes(result: &[Dim], operands: &[Vec<Dim>]) -> Option<Vec<RangeInclusive<usize>>> {
    let is_decided = |dims: &Vec<Dim>| {
        dims.iter()
            .zip(result)
            .all(|(dim, full)| dim.is(1) || dim == full)
    };
    if !operands.iter().all(is_decided) {
        return None;
    }

    let are_alike = |&axis: &usize, &next: &usize| {
        operands
            .iter()
            .all(|dims| dims[axis].is(1) == dims[next].is(1))
    };
    let axes: Vec<_> = (0..result.len())
        .filter(|&axis| !result[axis].is(1))
        .collect();
    let groups = axes.chunk_by(are_alike);
    Some(
        groups
            .map(|group| group[0]..=group[group.len() - 1])
            .collect(),
    )
}

/// Broadcasts the operands by separate ops, so that the kernel need not.
///
/// Declaring the operands' types is what shows their shapes to be equal.
pub fn with_explicit_broadcast(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = common_shape(b, op)?;
    let result_type = b.ty(op.output()).clone();
    if result_type.dims.is_none() {
        return on_flattened_operands(b, op, shape);
    }

    let mut inputs = op.inputs.clone();
    for x in &mut inputs {
        let ty = result_type.with_dtype(b.dtype(*x));
        if *b.ty(*x) != ty {
            *x = b.emit_declared(Code::BroadcastTo, &[*x, shape], attrs![], vec![ty])?[0];
        }
    }
    b.emit(op.code, &inputs, op.attrs.clone())
}

/// Without a rank, only vectors can be declared to have equal shapes.
fn on_flattened_operands(b: &mut Builder, op: &Op, shape: Value) -> Result<Value> {
    let vector = Type::of_rank(b.dtype(op.output()), Some(1));
    let mut inputs = op.inputs.clone();
    for x in &mut inputs {
        let ty = vector.with_dtype(b.dtype(*x));
        let operands = [b.broadcast_to(*x, shape)?, b.ints(&[-1])];
        *x = b.emit_declared(Code::Reshape, &operands, attrs![], vec![ty])?[0];
    }

    let flat = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.reshape(flat, shape)
}

/// The shape that the operands broadcast to.
fn common_shape(b: &mut Builder, op: &Op) -> Result<Value> {
    let result_type = b.ty(op.output());
    if let Some(&full) = op.inputs.iter().find(|&&x| b.ty(x).same_shape(result_type)) {
        return b.shape(full);
    }

    let mut common = b.shape(op.inputs[0])?;
    for &x in &op.inputs[1..] {
        let shape = b.shape(x)?;
        common = b.apply(Code::BroadcastArgs, &[common, shape])?;
    }
    Ok(common)
}
