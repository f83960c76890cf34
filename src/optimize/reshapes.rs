//! Data movement that does nothing, or that a single reshape or transpose can do.

use super::operands::is_reshape;
use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Graph, KEPT, MAX_TRACKED_ELEMENTS, Op, Value};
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

// Operands of STRIDED_SLICE.
const BEGIN: usize = 1;
const STRIDES: usize = 3;

/// `op(x, ...)` → `x`, where the result has the shape of `x`
///
/// None of these ops can give its input's shape without giving its input.
fn drop_same_shape(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = op.inputs[0];
    b.ty(x).same_shape(b.ty(op.output())).then_some(x)
}

/// `concat(x)` or `split(x, 1)` → `x`
///
/// Rules run only on ops with one result, so any split that gets here has one piece.
fn drop_single_piece(_: &mut Builder, op: &Op) -> Option<Value> {
    match op.code {
        Code::Concatenation => (op.inputs.len() == 1).then_some(op.inputs[0]),
        Code::Split => Some(op.inputs[1]),
        _ => Some(op.inputs[0]),
    }
}

/// `x[:, :]` → `x`
fn drop_whole_slice(b: &mut Builder, op: &Op) -> Option<Value> {
    let strides = b.fact(op.inputs[STRIDES]).ints()?;
    require(strides.iter().all(|&stride| stride > 0))?;

    let steps = slice_steps(&Site::of(b, op)).ok()??;
    require(steps.iter().all(|step| matches!(step, Step::Range { .. })))?;
    drop_same_shape(b, op)
}

/// `gather(x, [0, 1, ..., n - 1])` → `x` or `reshape(x)`, along an axis of size `n`
fn gather_in_order_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let dims = b.dims(op.inputs[0]).ok()?;
    let indices = b.as_constant(op.inputs[1])?;
    let axis = axis_index(op.attrs.get(AXIS), dims.len()).ok()?;
    require(op.attrs.get(BATCH_DIMS) == 0 && dims[axis] == indices.len().into())?;

    let in_order = 0..indices.len() as i64;
    require(indices.values::<i64>().iter().copied().eq(in_order))?;
    drop_same_shape(b, op).or_else(|| b.reshape_as(op.inputs[0], op.output()))
}

/// `reshape(reshape(x), shape)` → `reshape(x, shape)`
fn skip_inner_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let inner = b.source(op.inputs[0])?;
    require(is_reshape(inner.code))?;
    b.reshape(inner.inputs[0], op.inputs[1]).ok()
}

/// `reshape(x, computed)`, `squeeze(x)` or `expand_dims(x)` → `reshape(x, constant)`
///
/// A constant shape frees the ops that computed it, and keeps the op on XNNPACK.
fn use_constant_shape(b: &mut Builder, op: &Op) -> Option<Value> {
    let dims = b.dims(op.output()).ok()?;
    let shape = b.constant_shape(&dims)?;

    if op.code == Code::Reshape
        && let Some(sizes) = b.fact(op.inputs[1]).ints()
    {
        // A shape that is constant already stays, unless a 0 leaves its -1 undetermined.
        require(sizes.contains(&0) && sizes.contains(&-1))?;
    }
    b.reshape(op.inputs[0], shape).ok()
}

/// For each axis of a transpose's result, the axis of its input, if they are known.
pub fn permutation(graph: &Graph, transpose: &Op) -> Option<Vec<usize>> {
    // Nothing has checked the operands of an opaque op.
    require(graph.is_ordinary(transpose))?;
    let axes = graph.fact(transpose.inputs[1]).ints()?;
    axes.iter()
        .map(|&axis| axis_index(axis, axes.len()).ok())
        .collect()
}

/// `transpose(transpose(x, first), second)` → `transpose(x, first[second])`
fn merge_transposes(b: &mut Builder, op: &Op) -> Option<Value> {
    let inner = b.made_by(op.inputs[0], Code::Transpose)?;
    let first = permutation(b, &inner)?;
    let second = permutation(b, op)?;

    let both: Vec<_> = second.iter().map(|&axis| first[axis]).collect();
    b.transpose(inner.inputs[0], &both).ok()
}

/// Moving only axes of size one leaves the elements in their order.
pub fn keeps_element_order(dims: &[Dim], axes: &[usize]) -> bool {
    axes.iter().filter(|&&axis| !dims[axis].is(1)).is_sorted()
}

/// `transpose(x)` → `x` where no axis moves, or `reshape(x)` where only axes of size one do
fn transpose_as_reshape(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = op.inputs[0];
    let axes = permutation(b, op)?;
    let dims = b.dims(x).ok()?;
    if axes.is_sorted() {
        return Some(x);
    }

    require(keeps_element_order(&dims, &axes))?;
    b.reshape_as(x, op.output())
}

/// `pack(x, y, z)[1]` → `y`
fn pick_packed_element(b: &mut Builder, op: &Op) -> Option<Value> {
    let pack = b.op(b.producer(op.inputs[0])?);
    require(pack.code == Code::Pack && !pack.is_opaque() && !pack.attrs.get(KEPT))?;

    // Only this operand is looked at, since a long list may have a slice for each.
    let element = pack.inputs[picked_index(b, op)?];
    (!b.ty(element).is_quantized()).then_some(element)
}

/// The index of the one element that a strided slice takes from a vector of known length.
fn picked_index(b: &Builder, slice: &Op) -> Option<usize> {
    let steps = slice_steps(&Site::of(b, slice)).ok()??;
    let [Step::Index { entry, .. }] = steps[..] else {
        return None;
    };

    let index = b.fact(slice.inputs[BEGIN]).ints()?[entry];
    let len = b.ty(slice.inputs[0]).count()?;
    axis_index(index, len).ok()
}

/// `pack(shape[1], 7, shape[0])` → `gather(concat(shape, [7]), [1, len(shape), 0])`
///
/// A shape made of constants and of several extents of one other shape then takes at most two ops.
fn pack_as_gather(b: &mut Builder, op: &Op) -> Option<Value> {
    let mut extents = op.inputs.to_vec();
    extents.retain(|&element| b.as_constant(element).is_none());
    require(extents.len() >= 2 && b.dtype(op.output()) == DType::I32)?;

    let shape = b.operand_of(extents[0], Code::StridedSlice)?;
    let shape_len = b.ty(shape).count()?;
    require(shape_len <= MAX_TRACKED_ELEMENTS)?;

    let mut constants = Vec::new();
    let mut indices = Vec::new();
    for &element in &op.inputs {
        if b.as_constant(element).is_some() {
            indices.push((shape_len + constants.len()) as i64);
            constants.push(element);
        } else {
            let slice = b.solely_made_by(element, Code::StridedSlice)?;
            require(slice.inputs[0] == shape)?;
            indices.push(picked_index(b, &slice)? as i64);
        }
    }

    let constants = b.vector(&constants).ok()?;
    let pool = b.concat(&[shape, constants], 0).ok()?;
    let indices = b.ints(&indices);
    b.gather(pool, indices, 0).ok()
}
