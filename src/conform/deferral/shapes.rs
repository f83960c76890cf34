//! Proves that a kernel accepts whichever shapes its operands turn out to have. An op that is not listed has no proof.
//!
//! An open size may be zero. XNNPACK then fails to prepare convolutions and pools, even if it is the batch that is empty.

use crate::ir::{Dim, Graph, Op, Value};
use crate::kernels::Usage;
use crate::ops::{Class, axis_index};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y, AXIS, BATCH_DIMS, SQUEEZE_DIMS};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// The operands whose values decide the shape of the result.
pub fn size_operands(code: Code) -> Range<usize> {
    use Code::*;
    match code {
        Fill | TransposeConv => 0..1,
        Range => 0..3,
        Reshape | BroadcastTo | Tile | Pad | Padv2 | MirrorPad | TopkV2 | OneHot => 1..2,
        ResizeBilinear | ResizeNearestNeighbor => 1..2,
        Slice => 1..3,
        StridedSlice => 1..4,
        _ => 0..0,
    }
}

/// `early` has the tensors that the runtime may compute while it prepares the graph.
pub fn always_fit(graph: &Graph, op: &Op, early: &FxHashSet<Value>) -> bool {
    let usage = Usage::of(graph, op);
    if usage.is_static() {
        let sizes = size_operands(op.code);
        return !sizes
            .filter_map(|index| usage.operand(index))
            .any(|size| early.contains(&size));
    }
    open_shapes_fit(&usage).unwrap_or(false)
}

/// `None` where a rank or a setting is not known.
fn open_shapes_fit(u: &Usage) -> Option<bool> {
    use Code::*;
    Some(match u.op.code {
        // The graphs that they run are judged on their own.
        If | While => true,
        Shape | Rank | ZerosLike | Cast | Quantize | Dequantize | Where => true,
        ReadVariable | AssignVariable | HashtableFind => true,
        Transpose | ExpandDims | StridedSlice | ReverseV2 | EmbeddingLookup => dims(u, 0).is_some(),
        Sum | Mean | ReduceMax | ReduceMin | ReduceProd | ReduceAny | ReduceAll | Cumsum => {
            dims(u, 0).is_some()
        }
        Softmax | LogSoftmax | L2Normalization => is_fixed(dims(u, 0)?.last()?),
        ArgMax | ArgMin => are_fixed(dims(u, 0)?, &constant(u, 1)?)?,
        Bitcast => u.dtype(0)?.size() >= u.result_dtype()?.size(),
        Gather => dims(u, 0).is_some() && u.attr(BATCH_DIMS) == 0,
        Pad | Padv2 | Tile | OneHot => dims(u, 0).is_some() && !u.is_computed(1),
        Fill => extents(u, 0).is_some(),
        Range => counts_up_to_an_extent(u)?,
        Reshape => keeps_the_count(u)?,
        Squeeze => are_fixed(dims(u, 0)?, &u.attr(SQUEEZE_DIMS))?,
        Split => are_fixed(dims(u, 1)?, &constant(u, 0)?)?,
        SplitV => !u.is_computed(1) && are_fixed(dims(u, 0)?, &constant(u, 2)?)?,
        Slice => takes_all_of_open_axes(u)?,
        Concatenation => agree_but_for(u, Some(u.attr(AXIS)))?,
        Pack | AddN | Select | Atan2 => agree_but_for(u, None)?,
        DynamicUpdateSlice => update_fits(dims(u, 0)?, dims(u, 1)?),
        FullyConnected => is_fixed(dims(u, 0)?.last()?) && has_fixed_settings(u),
        BatchMatmul => can_multiply(u)?,
        ResizeBilinear | ResizeNearestNeighbor => {
            dims(u, 0)?.iter().skip(1).all(is_fixed) && has_fixed_settings(u)
        }
        Prelu => operands_broadcast(u)?,
        _ => u.class() == Class::Elementwise && operands_broadcast(u)?,
    })
}

fn dims<'a>(u: &Usage<'a>, operand: usize) -> Option<&'a [Dim]> {
    u.graph.ty(u.operand(operand)?).dims.as_deref()
}

fn constant(u: &Usage, operand: usize) -> Option<Vec<i64>> {
    u.graph.fact(u.operand(operand)?).ints()
}

/// The elements of an operand, if each is a known number or the extent of some tensor.
fn extents(u: &Usage, operand: usize) -> Option<Vec<Dim>> {
    let elements = u.graph.fact(u.operand(operand)?).elements()?;
    elements.into_iter().collect()
}

fn is_fixed(dim: &Dim) -> bool {
    dim.value().is_some()
}

fn are_fixed(dims: &[Dim], axes: &[i64]) -> Option<bool> {
    for &axis in axes {
        if !is_fixed(&dims[axis_index(axis, dims.len()).ok()?]) {
            return Some(false);
        }
    }
    Some(true)
}

/// Whether the weights, the bias or the size that follow the first operand are the same on every run.
fn has_fixed_settings(u: &Usage) -> bool {
    let has_fixed_shape = |value| u.graph.ty(value).shape().is_some();
    let has_computed_size = size_operands(u.op.code).any(|index| u.is_computed(index));
    u.operands().skip(1).all(has_fixed_shape) && !has_computed_size
}

fn counts_up_to_an_extent(u: &Usage) -> Option<bool> {
    Some(constant(u, 0)? == [0] && extents(u, 1).is_some() && constant(u, 2)? == [1])
}

fn keeps_the_count(u: &Usage) -> Option<bool> {
    let wanted = extents(u, 1)?;
    let input = dims(u, 0)?;
    if !wanted.iter().any(|dim| dim.is(-1)) {
        return Some(Dim::product(&wanted) == Dim::product(input));
    }

    // The size that is left to the kernel must come out whole.
    let given: Vec<_> = wanted.into_iter().filter(|dim| !dim.is(-1)).collect();
    Some(Dim::divide_evenly(input, &given))
}

fn takes_all_of_open_axes(u: &Usage) -> Option<bool> {
    let bounds = constant(u, 1)?.into_iter().zip(constant(u, 2)?);
    let mut axes = dims(u, 0)?.iter().zip(bounds);
    Some(axes.all(|(dim, bounds)| is_fixed(dim) || bounds == (0, -1)))
}

/// Whether all operands have one shape, apart from `free_axis`.
fn agree_but_for(u: &Usage, free_axis: Option<i64>) -> Option<bool> {
    let first = dims(u, 0)?;
    let free_axis = free_axis.and_then(|axis| axis_index(axis, first.len()).ok());
    for operand in 1..u.op.inputs.len() {
        let other = dims(u, operand)?;
        let agrees = |axis| Some(axis) == free_axis || first[axis] == other[axis];
        if other.len() != first.len() || !(0..first.len()).all(agrees) {
            return Some(false);
        }
    }
    Some(true)
}

fn update_fits(whole: &[Dim], update: &[Dim]) -> bool {
    let fits = |(whole, part): (&Dim, &Dim)| whole == part || (is_fixed(whole) && is_fixed(part));
    whole.iter().zip(update).all(fits)
}

fn can_multiply(u: &Usage) -> Option<bool> {
    let (left_batch, [left_rows, left_columns]) = dims(u, 0)?.split_last_chunk()?;
    let (right_batch, [right_rows, right_columns]) = dims(u, 1)?.split_last_chunk()?;
    let left = if u.attr(ADJ_X) {
        left_rows
    } else {
        left_columns
    };
    let right = if u.attr(ADJ_Y) {
        right_columns
    } else {
        right_rows
    };
    // XNNPACK takes no empty matrix on the right.
    let is_filled = is_fixed(right_rows) && is_fixed(right_columns);
    Some(is_filled && left == right && broadcast(left_batch, right_batch))
}

fn operands_broadcast(u: &Usage) -> Option<bool> {
    for second in 1..u.op.inputs.len() {
        for first in 0..second {
            let is_scalar = |operand| dims(u, operand).is_some_and(<[Dim]>::is_empty);
            let has_scalar = is_scalar(first) || is_scalar(second);
            if !has_scalar && !broadcast(dims(u, first)?, dims(u, second)?) {
                return Some(false);
            }
        }
    }
    Some(true)
}

fn broadcast(a: &[Dim], b: &[Dim]) -> bool {
    let mut pairs = a.iter().rev().zip(b.iter().rev());
    pairs.all(|(a, b)| a == b || a.is(1) || b.is(1))
}
