//! Joins, updates and reductions that have less to do than their op can.

use super::pattern::{is_reduction, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Op, Value};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, KEEP_DIMS};

pub const RULES: &[Rule] = rules![
    drop_empty_parts: Concatenation,
    rejoin_pieces: Concatenation | Pack,
    pack_one_as_reshape: Pack,
    copy_once_as_reshape: BroadcastTo,
    overwrite_everything: DynamicUpdateSlice,
    reduce_single_elements: Sum | Mean | ReduceProd | ReduceMax | ReduceMin | ReduceAny | ReduceAll,
    keep_reduced_axes: Reshape | ExpandDims,
];

fn drop_empty_parts(b: &mut Builder, op: &Op) -> Option<Value> {
    let axis = axis_index(op.attrs.get(AXIS), b.ty(op.output()).rank()?).ok()?;
    let is_empty = |part: Value| {
        b.ty(part)
            .dims
            .as_ref()
            .is_some_and(|dims| dims[axis].is(0))
    };
    let parts: Vec<_> = op
        .inputs
        .iter()
        .copied()
        .filter(|&part| !is_empty(part))
        .collect();
    require((1..op.inputs.len()).contains(&parts.len()))?;
    b.concat(&parts, axis as i64).ok()
}

/// All the pieces of a tensor, joined in order along the axis that they were cut on.
fn rejoin_pieces(b: &mut Builder, op: &Op) -> Option<Value> {
    let cut = b
        .source(op.inputs[0])
        .filter(|cut| cut.outputs == op.inputs)?;
    let (whole, cut_axis) = match (cut.code, op.code) {
        (Code::Split, Code::Concatenation) => (cut.inputs[1], b.fact(cut.inputs[0]).int()?),
        (Code::SplitV, Code::Concatenation) => (cut.inputs[0], b.fact(cut.inputs[2]).int()?),
        (Code::Unpack, _) => (cut.inputs[0], cut.attrs.get(AXIS)),
        _ => return None,
    };
    let (rank, dims) = (b.ty(whole).rank()?, b.dims(op.output()).ok()?);
    require(axis_index(cut_axis, rank).ok()? == axis_index(op.attrs.get(AXIS), dims.len()).ok()?)?;
    if rank == dims.len() {
        Some(whole)
    } else {
        b.reshape_as(whole, op.output())
    }
}

fn pack_one_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let [only] = op.inputs[..] else { return None };
    b.expand_dims(only, op.attrs.get(AXIS)).ok()
}

fn copy_once_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let (own, dims) = (b.dims(op.inputs[0]).ok()?, b.dims(op.output()).ok()?);
    require(dims.strip_suffix(&own[..])?.iter().all(|dim| dim.is(1)))?;
    b.reshape_as(op.inputs[0], op.output())
}

/// The start is clamped, so it does not matter.
fn overwrite_everything(b: &mut Builder, op: &Op) -> Option<Value> {
    b.ty(op.inputs[0])
        .same_shape(b.ty(op.inputs[1]))
        .then_some(op.inputs[1])
}

fn reduce_single_elements(b: &mut Builder, op: &Op) -> Option<Value> {
    let (axes, dims) = (b.reduced_axes(op)?, b.dims(op.inputs[0]).ok()?);
    require(axes.iter().all(|&axis| dims[axis].is(1)))?;
    let removed = axes
        .iter()
        .filter(|_| !op.attrs.get(KEEP_DIMS))
        .map(|&axis| axis as i64);
    b.squeeze(op.inputs[0], &removed.collect::<Vec<_>>()).ok()
}

/// A reshape that puts back the axes that a reduction removed, or removes those that it kept.
fn keep_reduced_axes(b: &mut Builder, op: &Op) -> Option<Value> {
    let reduction = b
        .sole_source(op.inputs[0])
        .filter(|inner| is_reduction(inner.code))?;
    let (axes, keep) = (b.reduced_axes(&reduction)?, !reduction.attrs.get(KEEP_DIMS));
    let dims = b.dims(reduction.inputs[0]).ok()?.into_iter().enumerate();
    let left = dims.filter_map(|(axis, dim)| {
        if axes.contains(&axis) {
            keep.then_some(Dim::ONE)
        } else {
            Some(dim)
        }
    });
    require(left.eq(b.dims(op.output()).ok()?))?;
    b.emit(
        reduction.code,
        &reduction.inputs,
        reduction.attrs.clone().with(KEEP_DIMS, keep),
    )
    .ok()
}
