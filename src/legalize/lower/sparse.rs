//! Sparse tensors.
//!
//! A sparse tensor is three dense ones: `indices`, with a row of coordinates for each entry, then
//! `values` and `shape`. The lowerings work on the entries, and never build the dense tensor.

mod ctc;
pub(in crate::legalize) mod ragged;

use super::prelude::*;
use super::scatter::{counts, invert_permutation};
use super::search::descending_order;
use crate::compose::scatter::scatter_sum;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let sparse = vec![
        several("SparseReshape", reshape),
        several("SparseReorder", reorder),
        several("SparseSlice", slice),
        several("SparseFillEmptyRows", fill_empty_rows),
        one("SparseTensorDenseMatMul", matmul),
        one("SparseTensorDenseAdd", add_to_dense),
        one("SparseDenseCwiseAdd", |b, n| elementwise(b, n, Code::Add)),
        one("SparseDenseCwiseMul", |b, n| elementwise(b, n, Code::Mul)),
        one("SparseReduceSum", reduce_sum),
        several("CTCGreedyDecoder", ctc::decode_greedily),
    ];
    [sparse, ragged::rows()].concat()
}

/// The elements of a shape.
fn extents(b: &mut Builder, shape: Value) -> Result<Vec<Value>> {
    let rank = b.dim(shape, 0)?;
    let rank = b.known_int(rank, "the length of the shape")?;
    (0..rank).map(|axis| b.element(shape, axis)).collect()
}

/// Each entry's coordinate along `axis`.
fn coordinate(b: &mut Builder, indices: Value, axis: usize) -> Result<Value> {
    let axis = b.int(axis as i64);
    b.gather(indices, axis, 1)
}

/// Each entry's row-major index, as if the `skipped` axes were not there. It stays in int64, since a
/// sparse tensor may be vast.
fn ravel(b: &mut Builder, indices: Value, shape: Value, skipped: &[usize]) -> Result<Value> {
    let first = coordinate(b, indices, 0)?;
    let mut flat = b.fill_like(first, 0.0)?;
    for (axis, extent) in extents(b, shape)?.into_iter().enumerate() {
        if skipped.contains(&axis) {
            continue;
        }
        let outer = b.mul(flat, extent)?;
        let inner = coordinate(b, indices, axis)?;
        flat = b.add(outer, inner)?;
    }
    Ok(flat)
}

/// The coordinates that row-major indices have in `shape`, with a tensor for each axis.
pub(super) fn unravel(b: &mut Builder, mut flat: Value, shape: Value) -> Result<Vec<Value>> {
    let mut coordinates = Vec::new();
    for extent in extents(b, shape)?.into_iter().rev() {
        // An empty axis must not divide by zero.
        let extent = b.maximum(extent, 1)?;
        coordinates.push(b.floor_mod(flat, extent)?);
        flat = b.floor_div(flat, extent)?;
    }
    coordinates.reverse();
    Ok(coordinates)
}

/// The indices that sort a vector of non-negative integers. Equal ones keep their order.
fn ascending_order(b: &mut Builder, keys: Value) -> Result<Value> {
    let negated = b.neg(keys)?;
    let len = b.dim(keys, 0)?;
    descending_order(b, negated, len)
}

fn reshape(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, shape, requested] = n.inputs()?;
    let new_shape = infer_shape(b, shape, requested)?;

    let flat = ravel(b, indices, shape, &[])?;
    let coordinates = unravel(b, flat, new_shape)?;
    let new_indices = b.pack(&coordinates, 1)?;
    Ok(vec![new_indices, new_shape])
}

/// Replaces a -1 in `requested` by the extent that gives it as many elements as `shape`.
fn infer_shape(b: &mut Builder, shape: Value, requested: Value) -> Result<Value> {
    let factors = b.abs(requested)?;
    let is_inferred = b.less(requested, 0)?;

    let total = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let given = b.reduce(Code::ReduceProd, factors, &[0], false)?;
    let given = b.maximum(given, 1)?;
    let inferred = b.floor_div(total, given)?;
    b.select(is_inferred, inferred, requested)
}

/// Sorts the entries into row-major order.
fn reorder(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape] = n.inputs()?;
    let flat = ravel(b, indices, shape, &[])?;
    let order = ascending_order(b, flat)?;

    let indices = b.gather(indices, order, 0)?;
    let values = b.gather(values, order, 0)?;
    Ok(vec![indices, values])
}

fn slice(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape, start, size] = n.inputs()?;
    let relative = b.sub(indices, start)?;
    let available = b.sub(shape, start)?;

    let has_begun = b.greater_equal(relative, 0)?;
    let has_not_ended = b.less(relative, size)?;
    let is_in_range = b.and(has_begun, has_not_ended)?;
    let is_inside = b.reduce(Code::ReduceAll, is_in_range, &[1], false)?;
    let kept = b.true_places(is_inside, DType::I64)?;

    let indices = b.gather(relative, kept, 0)?;
    let values = b.gather(values, kept, 0)?;
    let shape = b.clamp(available, 0, size)?;
    Ok(vec![indices, values, shape])
}

/// Appends an entry for each empty row, and sorts all entries by row.
fn fill_empty_rows(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [indices, values, shape, default] = n.inputs()?;
    let rows = coordinate(b, indices, 0)?;
    let row_count = b.element(shape, 0)?;
    let rows = b.narrow_indices(rows)?;
    let row_count = b.narrow_indices(row_count)?;
    let row_lengths = counts(b, rows, row_count)?;
    let is_empty = b.equal(row_lengths, 0)?;

    // A new entry is at the start of its row.
    let empty_rows = b.apply(Code::Where, &[is_empty])?;
    let rank = extents(b, shape)?.len() as i64;
    let new_indices = b.pad(empty_rows, &[[0, 0], [0, rank - 1]])?;
    let new_count = b.shape_part(empty_rows, 0, Some(1))?;
    let new_values = b.apply(Code::Fill, &[new_count, default])?;

    let all_indices = b.concat(&[indices, new_indices], 0)?;
    let all_values = b.concat(&[values, new_values], 0)?;
    let all_rows = coordinate(b, all_indices, 0)?;
    let order = ascending_order(b, all_rows)?;

    // The last result tells where each of the old entries went.
    let destinations = invert_permutation(b, order)?;
    let begin = b.ints(&[0]);
    let old_count = b.shape(rows)?;
    let destinations = b.apply(Code::Slice, &[destinations, begin, old_count])?;

    Ok(vec![
        b.gather(all_indices, order, 0)?,
        b.gather(all_values, order, 0)?,
        is_empty,
        b.cast(destinations, DType::I64)?,
    ])
}

/// Each entry scales the dense row that its column names, and adds that to its own row of the result.
fn matmul(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, shape, mut dense] = n.inputs()?;
    let row_axis = usize::from(n.flag("adjoint_a")?);
    let column_axis = 1 - row_axis;
    if b.dtype(values).is_complex() {
        unsupported!("tf2lite converts it only for real numbers");
    }
    if n.flag("adjoint_b")? {
        dense = b.transpose(dense, &[1, 0])?;
    }

    let rows = coordinate(b, indices, row_axis)?;
    let columns = coordinate(b, indices, column_axis)?;
    let factors = b.expand_dims(values, 1)?;
    let dense_rows = b.gather(dense, columns, 0)?;
    let terms = b.mul(dense_rows, factors)?;

    let row_count = b.element(shape, row_axis as i64)?;
    b.apply(Code::UnsortedSegmentSum, &[terms, rows, row_count])
}

fn add_to_dense(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, _shape, dense] = n.inputs()?;
    scatter_sum(b, Code::Add, [dense, indices, values])
}

/// Combines each entry with its element of a dense operand, which broadcasts to the sparse shape.
fn elementwise(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [indices, values, shape, dense] = n.inputs()?;
    let rank = extents(b, shape)?.len();
    let dense_rank = b.rank(dense)?;
    ensure!(
        dense_rank <= rank,
        "the dense operand has more axes than the sparse one"
    );
    if dense_rank == 0 {
        return b.apply(code, &[values, dense]);
    }

    // To broadcast, drop the leading coordinates, and clamp the others to the dense shape.
    let indices = b.narrow(indices, 1, (rank - dense_rank) as i64, -1)?;
    let dense_shape = b.shape(dense)?;
    let last = b.sub(dense_shape, 1)?;
    let last = b.cast(last, DType::I64)?;
    let indices = b.minimum(indices, last)?;

    let dense_values = b.apply(Code::GatherNd, &[dense, indices])?;
    b.apply(code, &[values, dense_values])
}

/// A segment sum, with a segment for each element of the dense result.
fn reduce_sum(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, shape, axes] = n.inputs()?;
    let narrow_shape = b.narrow_indices(shape)?;
    let keep_dims = n.flag("keep_dims")?;
    let extents = extents(b, narrow_shape)?;

    let mut reduced_axes = Vec::new();
    for axis in b.known_ints(axes, "the axes")? {
        reduced_axes.push(axis_index(axis, extents.len())?);
    }
    let result_extents = reduced_extents(b, &extents, &reduced_axes, keep_dims);

    let segment_ids = ravel(b, indices, shape, &reduced_axes)?;
    let segment_count = b.product(&result_extents)?;
    let sums = b.apply(
        Code::UnsortedSegmentSum,
        &[values, segment_ids, segment_count],
    )?;
    b.reshape_by(sums, &result_extents)
}

fn reduced_extents(
    b: &mut Builder,
    extents: &[Value],
    axes: &[usize],
    keep_dims: bool,
) -> Vec<Value> {
    let one = b.int(1);
    let mut result = Vec::new();
    for (axis, &extent) in extents.iter().enumerate() {
        if !axes.contains(&axis) {
            result.push(extent);
        } else if keep_dims {
            result.push(one);
        }
    }
    result
}
