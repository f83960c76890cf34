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

/// `concat(x, empty, y)` → `concat(x, y)`
fn drop_empty_parts(b: &mut Builder, op: &Op) -> Option<Value> {
    let rank = b.ty(op.output()).rank()?;
    let axis = axis_index(op.attrs.get(AXIS), rank).ok()?;

    let mut parts = op.inputs.to_vec();
    parts.retain(|&part| match &b.ty(part).dims {
        Some(dims) => !dims[axis].is(0),
        None => true,
    });
    require(!parts.is_empty() && parts.len() < op.inputs.len())?;
    b.concat(&parts, axis as i64).ok()
}

/// ```text
/// concat(split(x))   →  x
/// pack(unpack(x))    →  x
/// concat(unpack(x))  →  reshape(x)
/// ```
///
/// All the pieces must be joined, in order, along the axis that they were cut on.
fn rejoin_pieces(b: &mut Builder, op: &Op) -> Option<Value> {
    let cut = b.source_if(op.inputs[0], |cut| cut.outputs == op.inputs)?;
    let (whole, cut_axis) = match (cut.code, op.code) {
        (Code::Split, Code::Concatenation) => (cut.inputs[1], b.fact(cut.inputs[0]).int()?),
        (Code::SplitV, Code::Concatenation) => (cut.inputs[0], b.fact(cut.inputs[2]).int()?),
        (Code::Unpack, _) => (cut.inputs[0], cut.attrs.get(AXIS)),
        _ => return None,
    };

    let whole_rank = b.ty(whole).rank()?;
    let joined_rank = b.ty(op.output()).rank()?;
    let cut_axis = axis_index(cut_axis, whole_rank).ok()?;
    let join_axis = axis_index(op.attrs.get(AXIS), joined_rank).ok()?;
    require(cut_axis == join_axis)?;

    if whole_rank == joined_rank {
        return Some(whole);
    }
    b.reshape_as(whole, op.output())
}

/// `pack(x)` → `expand_dims(x)`
fn pack_one_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let [only] = op.inputs[..] else { return None };
    b.expand_dims(only, op.attrs.get(AXIS)).ok()
}

/// `broadcast_to(x, [1, ..., 1, shape(x)...])` → `reshape(x)`
fn copy_once_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let before = b.dims(op.inputs[0]).ok()?;
    let after = b.dims(op.output()).ok()?;
    let added = after.strip_suffix(&before[..])?;
    require(added.iter().all(|dim| dim.is(1)))?;
    b.reshape_as(op.inputs[0], op.output())
}

/// `dynamic_update_slice(x, update, start)` → `update`, where that has the shape of `x`
///
/// The start is clamped, so it does not matter.
fn overwrite_everything(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = op.inputs[0];
    let update = op.inputs[1];
    b.ty(x).same_shape(b.ty(update)).then_some(update)
}

/// `reduce(x, axes)` → `squeeze(x, axes)`, or `x` with `keep_dims`, where those axes have size one
fn reduce_single_elements(b: &mut Builder, op: &Op) -> Option<Value> {
    let axes = b.reduced_axes(op)?;
    let dims = b.dims(op.inputs[0]).ok()?;
    require(axes.iter().all(|&axis| dims[axis].is(1)))?;

    let removed = if op.attrs.get(KEEP_DIMS) {
        Vec::new()
    } else {
        axes.iter().map(|&axis| axis as i64).collect()
    };
    b.squeeze(op.inputs[0], &removed).ok()
}

/// `reshape(reduce(x))` → `reduce(x)` with `keep_dims` flipped
///
/// The reshape must put back the axes that the reduction removed, or remove those that it kept.
fn keep_reduced_axes(b: &mut Builder, op: &Op) -> Option<Value> {
    let reduction = b.sole_source(op.inputs[0])?;
    require(is_reduction(reduction.code))?;
    let axes = b.reduced_axes(&reduction)?;
    let keep_dims = !reduction.attrs.get(KEEP_DIMS);

    let input_dims = b.dims(reduction.inputs[0]).ok()?;
    let mut result_dims = Vec::new();
    for (axis, dim) in input_dims.into_iter().enumerate() {
        if !axes.contains(&axis) {
            result_dims.push(dim);
        } else if keep_dims {
            result_dims.push(Dim::ONE);
        }
    }
    require(result_dims == b.dims(op.output()).ok()?)?;

    let options = reduction.attrs.clone().with(KEEP_DIMS, keep_dims);
    b.emit(reduction.code, &reduction.inputs, options).ok()
}
