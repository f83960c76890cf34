//! XLA's gather, which cuts a window out of a tensor at each of several starts.
//!
//! A start has coordinates for only some of the operand's axes. Those axes are moved to the front,
//! and the others are sliced once for all windows. GATHER_ND then reads every element of every window
//! along the front axes, and a transpose puts the axes of the result where XLA has them.

use crate::legalize::lower::prelude::*;
use bytes::Bytes;
use prost::Message;

#[derive(Message)]
struct DimensionNumbers {
    /// The result's axes that run along a window.
    #[prost(int64, repeated, tag = "1")]
    offset_dims: Vec<i64>,
    /// The operand's axes that the result leaves out.
    #[prost(int64, repeated, tag = "2")]
    collapsed_slice_dims: Vec<i64>,
    /// The operand's axis for each coordinate of a start.
    #[prost(int64, repeated, tag = "3")]
    start_index_map: Vec<i64>,
    /// The axis of the starts along which the coordinates run.
    #[prost(int64, tag = "4")]
    index_vector_dim: i64,
    #[prost(int64, repeated, tag = "5")]
    operand_batching_dims: Vec<i64>,
}

pub(super) fn gather(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, starts, sizes] = n.inputs()?;
    let numbers = DimensionNumbers::decode(n.attr::<Bytes>("dimension_numbers")?)?;
    if !numbers.operand_batching_dims.is_empty() {
        unsupported!("batching dimensions are not supported");
    }
    let rank = b.rank(x)?;
    let sizes = b.known_ints(sizes, "the slice sizes")?;
    ensure!(
        sizes.len() == rank,
        "it needs one slice size per axis of {}",
        b.ty(x)
    );

    let order = indexed_axes_first(&numbers, rank)?;
    let sizes: Vec<_> = order.iter().map(|&axis| sizes[axis]).collect();
    let (indexed_sizes, other_sizes) = sizes.split_at(numbers.start_index_map.len());

    let x = b.transpose(x, &order)?;
    let mut slice_sizes = vec![-1; indexed_sizes.len()];
    slice_sizes.extend(other_sizes);
    let x = b.slice(x, &vec![0; rank], &slice_sizes)?;

    let starts = coordinates_last(b, starts, numbers.index_vector_dim)?;
    let indices = window_indices(b, x, starts, indexed_sizes)?;
    let windows = b.apply(Code::GatherNd, &[x, indices])?;
    arrange(b, windows, &order, &numbers)
}

/// The operand's axes: those of a start's coordinates, and then the others.
fn indexed_axes_first(numbers: &DimensionNumbers, rank: usize) -> Result<Vec<usize>> {
    let mut order = Vec::new();
    for &axis in &numbers.start_index_map {
        order.push(axis_index(axis, rank)?);
    }
    for axis in 0..rank {
        if !order.contains(&axis) {
            order.push(axis);
        }
    }
    ensure!(order.len() == rank, "start_index_map repeats an axis");
    Ok(order)
}

/// An `axis` just past the last means that each start is a single coordinate.
fn coordinates_last(b: &mut Builder, starts: Value, axis: i64) -> Result<Value> {
    let rank = b.rank(starts)?;
    if axis == rank as i64 {
        return b.expand_dims(starts, -1);
    }
    b.move_axis(starts, axis_index(axis, rank)?, rank - 1)
}

/// The coordinates of each window's elements along the first axes of `x`.
fn window_indices(b: &mut Builder, x: Value, starts: Value, sizes: &[i64]) -> Result<Value> {
    let dtype = if b.dtype(starts) == DType::I32 {
        DType::I32
    } else {
        DType::I64
    };
    let depth = sizes.len() as i64;
    let extents = b.shape_part(x, 0, Some(depth))?;
    let window_shape = b.ints(sizes);

    // A window that would stick out is moved in.
    let last_start = b.sub(extents, window_shape)?;
    let starts = b.cast(starts, dtype)?;
    let last_start = b.cast(last_start, dtype)?;
    let starts = b.minimum(starts, last_start)?;
    let mut starts = b.maximum(starts, 0)?;
    for _ in 0..depth {
        starts = b.expand_dims(starts, -2)?;
    }

    // WHERE lists all coordinates of a window that is true throughout.
    let yes = b.scalar(DType::Bool, 1.0);
    let window = b.apply(Code::Fill, &[window_shape, yes])?;
    let offsets = b.apply(Code::Where, &[window])?;
    let offsets = b.reshape_to(offsets, &[sizes, &[depth]].concat())?;
    let offsets = b.cast(offsets, dtype)?;
    b.add(starts, offsets)
}

/// Puts the axes in the result's order, and drops the collapsed ones. `windows` has the batch axes,
/// and then the operand's axes in `order`.
fn arrange(
    b: &mut Builder,
    windows: Value,
    order: &[usize],
    numbers: &DimensionNumbers,
) -> Result<Value> {
    let rank = b.rank(windows)?;
    let batch_rank = rank - order.len();
    let operand_axis = |axis: &usize| order[axis - batch_rank] as i64;

    let mut window_axes: Vec<_> = (batch_rank..rank).collect();
    window_axes.sort_by_key(operand_axis);
    let is_collapsed = |axis: &usize| numbers.collapsed_slice_dims.contains(&operand_axis(axis));
    let (collapsed, kept): (Vec<_>, Vec<_>) = window_axes.into_iter().partition(is_collapsed);

    let mut permutation = interleave(batch_rank, &kept, &numbers.offset_dims)?;
    let collapsed_at_end: Vec<_> = (permutation.len() as i64..rank as i64).collect();
    permutation.extend(collapsed);

    let arranged = b.transpose(windows, &permutation)?;
    b.squeeze(arranged, &collapsed_at_end)
}

/// An order with `window_axes` at `offset_dims`, and the batch axes between them.
fn interleave(batch_rank: usize, window_axes: &[usize], offset_dims: &[i64]) -> Result<Vec<usize>> {
    let rank = batch_rank + window_axes.len();
    let mut batch_axes = 0..batch_rank;
    let mut window_axes = window_axes.iter().copied();

    let mut order = Vec::new();
    for position in 0..rank as i64 {
        let axis = if offset_dims.contains(&position) {
            window_axes.next()
        } else {
            batch_axes.next()
        };
        order.push(axis.context("offset_dims does not match the slices")?);
    }
    Ok(order)
}
