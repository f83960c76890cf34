//! Ops that write at computed indices, or reduce by segment.

mod bincount;
mod segments;

use super::prelude::*;
use super::slicing::{mirror_pad, strided_slice};
use crate::compose::scatter::{Slices, as_rows, reshape_like, scatter_sum, scatter_update};
use segments::{Segments, segment_count};
pub(super) use segments::{counts, value_row_ids};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let scatters = vec![
        direct("ScatterNd", Code::ScatterNd),
        direct("XlaDynamicUpdateSlice", Code::DynamicUpdateSlice),
        one("SparseToDense", |b, n| {
            b.apply(Code::SparseToDense, n.all_inputs())
        })
        .ignoring(&["validate_indices"]),
        one("TensorScatterUpdate", |b, n| scatter_update(b, n.inputs()?)),
        one("TensorScatterAdd", |b, n| scatter_add(b, n.inputs()?)),
        one("TensorScatterSub", |b, n| scatter_sub(b, n.inputs()?)),
        one("TensorScatterMax", |b, n| {
            scatter_extreme(b, n, Code::UnsortedSegmentMax, Code::Maximum)
        }),
        one("TensorScatterMin", |b, n| {
            scatter_extreme(b, n, Code::UnsortedSegmentMin, Code::Minimum)
        }),
        one("DynamicStitch ParallelDynamicStitch", stitch),
        one("InvertPermutation", |b, n| {
            invert_permutation(b, n.input()?)
        }),
        one("InplaceUpdate", |b, n| {
            by_rows(b, n.inputs()?, scatter_update)
        }),
        one("InplaceAdd", |b, n| by_rows(b, n.inputs()?, scatter_add)),
        one("InplaceSub", |b, n| by_rows(b, n.inputs()?, scatter_sub)),
        one("TensorStridedSliceUpdate", |b, n| {
            replace_slice(b, n, n.inputs()?)
        }),
        one("StridedSliceGrad", strided_slice_gradient),
        one("MirrorPadGrad", mirror_pad_gradient),
    ];
    [scatters, segments::rows(), bincount::rows()].concat()
}

fn scatter_add(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Add, operands)
}

fn scatter_sub(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Sub, operands)
}

/// Reduces the updates of each slice with `by_segment`, and combines that with `x` by `pairwise`.
fn scatter_extreme(b: &mut Builder, n: &Node, by_segment: Code, pairwise: Code) -> Result<Value> {
    let [x, indices, updates] = n.inputs()?;
    let slices = Slices::of(b, x, indices)?;
    let segments = Segments {
        data: as_rows(b, updates, slices.update_count, slices.shape)?,
        ids: slices.targets,
        count: slices.count,
    };

    let extremes = segments.reduce(b, by_segment)?;
    let extremes = reshape_like(b, extremes, x)?;
    b.apply(pairwise, &[x, extremes])
}

/// Scatters whole rows of `x`. A scalar update stands for all of them.
pub(in crate::legalize) fn by_rows(
    b: &mut Builder,
    [x, rows, updates]: [Value; 3],
    scatter: fn(&mut Builder, [Value; 3]) -> Result<Value>,
) -> Result<Value> {
    let indices = b.reshape_to(rows, &[-1, 1])?;
    let mut extents = b.dim_values(x)?;
    let update_count = b.dim(indices, 0)?;
    ensure!(!extents.is_empty(), "a scalar has no rows");
    extents[0] = update_count;

    let shape = b.pack(&extents, 0)?;
    let updates = if b.ty(updates).rank() == Some(0) {
        b.broadcast_to(updates, shape)?
    } else {
        b.reshape(updates, shape)?
    };
    scatter(b, [x, indices, updates])
}

/// `x[begin:end:strides] = new`, with the node's masks.
pub(in crate::legalize) fn replace_slice(
    b: &mut Builder,
    n: &Node,
    [x, begin, end, strides, new]: [Value; 5],
) -> Result<Value> {
    // The same slice of the elements' flat indices tells which are meant.
    let all_indices = b.positions(x)?;
    let indices = strided_slice(b, n, [all_indices, begin, end, strides])?;
    let slice_shape = b.shape(indices)?;
    let updates = b.broadcast_to(new, slice_shape)?;

    let flat = b.flatten(x)?;
    let shape = b.shape(x)?;
    let updated = by_rows(b, [flat, indices, updates], scatter_update)?;
    b.reshape(updated, shape)
}

fn strided_slice_gradient(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, begin, end, strides, gradient] = n.inputs()?;
    let zero = b.zero_like(gradient);
    let zeros = b.apply(Code::Fill, &[shape, zero])?;
    replace_slice(b, n, [zeros, begin, end, strides, gradient])
}

/// Pads the elements' flat indices, which tells where each part of the gradient belongs.
fn mirror_pad_gradient(b: &mut Builder, n: &Node) -> Result<Value> {
    let [gradient, amounts] = n.inputs()?;
    let amounts = b.narrow_indices(amounts)?;
    let padded_shape = b.shape(gradient)?;
    let added = b.reduce(Code::Sum, amounts, &[1], false)?;
    let shape = b.sub(padded_shape, added)?;

    let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let indices = b.iota(count)?;
    let indices = b.reshape(indices, shape)?;
    let sources = mirror_pad(b, n, [indices, amounts])?;

    let sums = b.apply(Code::UnsortedSegmentSum, &[gradient, sources, count])?;
    b.reshape(sums, shape)
}

/// `result[indices[i]] = parts[i]` for each `i`. Where indices repeat, the last row stays.
fn stitch(b: &mut Builder, n: &Node) -> Result<Value> {
    let (indices, parts) = n.all_inputs().split_at(n.all_inputs().len() / 2);
    ensure!(
        !parts.is_empty() && indices.len() == parts.len(),
        "it needs as many index tensors as data tensors"
    );
    let index_rank = b.rank(indices[0])?;
    let row_shape = b.shape_part(parts[0], index_rank as i64, None)?;

    let mut targets = Vec::new();
    let mut rows = Vec::new();
    for (&indices, &part) in indices.iter().zip(parts) {
        let flat = b.flatten(indices)?;
        let count = b.dim(flat, 0)?;
        targets.push(flat);
        rows.push(as_rows(b, part, count, row_shape)?);
    }
    let targets = b.concat(&targets, 0)?;
    let rows = b.concat(&rows, 0)?;

    let row_count = b.dim(targets, 0)?;
    let result_len = segment_count(b, targets)?;
    let numbers = b.iota(row_count)?;
    let latest = b.apply(Code::UnsortedSegmentMax, &[numbers, targets, result_len])?;

    // TensorFlow leaves a row that no index names undefined, so the first will do.
    let kept = b.maximum(latest, 0)?;
    b.gather(rows, kept, 0)
}

/// Each segment has one element, so the sum only moves it.
pub(super) fn invert_permutation(b: &mut Builder, permutation: Value) -> Result<Value> {
    let len = b.dim(permutation, 0)?;
    let indices = b.iota(len)?;
    let inverse = b.apply(Code::UnsortedSegmentSum, &[indices, permutation, len])?;
    b.cast(inverse, b.dtype(permutation))
}
