//! Data movement that does nothing, or that a single reshape or transpose can do.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Graph, MAX_TRACKED_ELEMENTS, Op, Value};
use crate::ops::{Builder, Site, Step, axis_index, slice_steps};
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::tensor::DType;

pub const RULES: &[Rule] = rules![
    drop_same_shape: Reshape | Squeeze | BroadcastTo | Tile | Slice | Pad | Padv2 | MirrorPad,
    drop_single_piece: Concatenation | Split | SplitV,
    drop_whole_slice: StridedSlice,
    gather_in_order_as_reshape: Gather,
    skip_inner_reshape: Reshape,
    use_constant_shape: Reshape | Squeeze | ExpandDims,
    merge_transposes: Transpose,
    transpose_as_reshape: Transpose,
    pick_packed_element: StridedSlice,
    pack_as_gather: Pack,
];

/// None of these ops can give its input's shape without giving its input.
fn drop_same_shape(b: &mut Builder, op: &Op) -> Option<Value> {
    b.ty(op.inputs[0])
        .same_shape(b.ty(op.output()))
        .then_some(op.inputs[0])
}

fn drop_single_piece(_: &mut Builder, op: &Op) -> Option<Value> {
    match op.code {
        Code::Concatenation => (op.inputs.len() == 1).then_some(op.inputs[0]),
        Code::Split => Some(op.inputs[1]),
        _ => Some(op.inputs[0]),
    }
}

fn drop_whole_slice(b: &mut Builder, op: &Op) -> Option<Value> {
    require(
        b.fact(op.inputs[3])
            .ints()?
            .iter()
            .all(|&stride| stride > 0),
    )?;
    let steps = slice_steps(&Site::of(b, op)).ok()??;
    require(steps.iter().all(|step| matches!(step, Step::Range { .. })))?;
    drop_same_shape(b, op)
}

/// Taking every index of an axis in order only regroups the axis.
fn gather_in_order_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let (dims, indices) = (b.dims(op.inputs[0]).ok()?, b.as_constant(op.inputs[1])?);
    let extent = dims[axis_index(op.attrs.get(AXIS), dims.len()).ok()?];
    require(op.attrs.get(BATCH_DIMS) == 0 && extent == indices.len().into())?;
    require(
        indices
            .values::<i64>()
            .iter()
            .zip(0..)
            .all(|(&index, place)| index == place),
    )?;
    drop_same_shape(b, op).or_else(|| b.reshape_as(op.inputs[0], op.output()))
}

fn skip_inner_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let inner = b
        .source(op.inputs[0])
        .filter(|inner| matches!(inner.code, Code::Reshape | Code::Squeeze | Code::ExpandDims))?;
    b.reshape(inner.inputs[0], op.inputs[1]).ok()
}

/// A constant shape frees the ops that computed it, and keeps the op on XNNPACK.
fn use_constant_shape(b: &mut Builder, op: &Op) -> Option<Value> {
    let shape = b.constant_shape(&b.dims(op.output()).ok()?)?;
    let is_ambiguous = |sizes: Vec<i64>| sizes.contains(&0) && sizes.contains(&-1);
    require(op.code != Code::Reshape || b.fact(op.inputs[1]).ints().is_none_or(is_ambiguous))?;
    b.reshape(op.inputs[0], shape).ok()
}

pub fn permutation(graph: &Graph, transpose: &Op) -> Option<Vec<usize>> {
    // Nothing has checked the operands of a pinned op.
    require(!transpose.is_pinned())?;
    let axes = graph.fact(transpose.inputs[1]).ints()?;
    axes.iter()
        .map(|&axis| axis_index(axis, axes.len()).ok())
        .collect()
}

fn merge_transposes(b: &mut Builder, op: &Op) -> Option<Value> {
    let inner = b.made_by(op.inputs[0], Code::Transpose)?;
    let (first, second) = (permutation(b, &inner)?, permutation(b, op)?);
    b.transpose(
        inner.inputs[0],
        &second.iter().map(|&axis| first[axis]).collect::<Vec<_>>(),
    )
    .ok()
}

/// Moving only axes of size one leaves the elements in their order.
pub fn keeps_element_order(dims: &[Dim], axes: &[usize]) -> bool {
    axes.iter().filter(|&&axis| !dims[axis].is(1)).is_sorted()
}

fn transpose_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let (axes, dims) = (permutation(b, op)?, b.dims(op.inputs[0]).ok()?);
    if axes.is_sorted() {
        return Some(op.inputs[0]);
    }
    require(keeps_element_order(&dims, &axes))?;
    b.reshape_as(op.inputs[0], op.output())
}

fn pick_packed_element(b: &mut Builder, op: &Op) -> Option<Value> {
    let pack = b.made_by(op.inputs[0], Code::Pack)?;
    Some(pack.inputs[picked_index(b, op)?])
}

/// The index of the one element that a strided slice takes from a vector of known length.
fn picked_index(b: &Builder, slice: &Op) -> Option<usize> {
    let [Step::Index { entry, .. }] = slice_steps(&Site::of(b, slice)).ok()??[..] else {
        return None;
    };
    axis_index(
        b.fact(slice.inputs[1]).ints()?[entry],
        b.ty(slice.inputs[0]).count()?,
    )
    .ok()
}

/// A shape made of constants and of several extents of one other shape takes at most two ops.
fn pack_as_gather(b: &mut Builder, op: &Op) -> Option<Value> {
    let (constants, picks): (Vec<Value>, Vec<_>) =
        op.inputs.iter().partition(|&&x| b.as_constant(x).is_some());
    require(picks.len() >= 2 && b.dtype(op.output()) == DType::I32)?;
    let shape = b.made_by(picks[0], Code::StridedSlice)?.inputs[0];
    let mut appended = b
        .ty(shape)
        .count()
        .filter(|&count| count <= MAX_TRACKED_ELEMENTS)?..;
    let place = |&x: &Value| match b.as_constant(x) {
        Some(_) => appended.next(),
        None => picked_index(
            b,
            &*b.solely_made_by(x, Code::StridedSlice)
                .filter(|pick| pick.inputs[0] == shape)?,
        ),
    };
    let places: Vec<_> = op
        .inputs
        .iter()
        .map(place)
        .map(|place| Some(place? as i64))
        .collect::<Option<_>>()?;
    let constants = b.vector(&constants).ok()?;
    let (pool, places) = (b.concat(&[shape, constants], 0).ok()?, b.ints(&places));
    b.gather(pool, places, 0).ok()
}
