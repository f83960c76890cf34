//! XLA's gather, which cuts a window out of a tensor at each of several starts.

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
    let (rank, sizes) = (b.rank(x)?, b.known_ints(sizes, "the slice sizes")?);
    ensure!(
        sizes.len() == rank,
        "it needs one slice size per axis of {}",
        b.ty(x)
    );
    let mut order: Vec<_> = numbers
        .start_index_map
        .iter()
        .map(|&axis| axis_index(axis, rank))
        .collect::<Result<_>>()?;
    let (depth, unmapped) = (
        order.len(),
        (0..rank)
            .filter(|axis| !order.contains(axis))
            .collect::<Vec<_>>(),
    );
    order.extend(unmapped);
    ensure!(order.len() == rank, "start_index_map repeats an axis");
    let sizes: Vec<_> = order.iter().map(|&axis| sizes[axis]).collect();

    let x = b.transpose(x, &order)?;
    let x = b.slice(
        x,
        &vec![0; rank],
        &[&vec![-1; depth], &sizes[depth..]].concat(),
    )?;
    let starts = coordinates_last(b, starts, numbers.index_vector_dim)?;
    let indices = window_indices(b, x, starts, &sizes[..depth])?;
    let windows = b.apply(Code::GatherNd, &[x, indices])?;
    arrange(b, windows, &order, &numbers)
}

fn coordinates_last(b: &mut Builder, starts: Value, axis: i64) -> Result<Value> {
    let rank = b.rank(starts)?;
    if axis == rank as i64 {
        b.expand_dims(starts, -1)
    } else {
        b.move_axis(starts, axis_index(axis, rank)?, rank - 1)
    }
}

/// The coordinates of each window's elements along the first axes of `x`. A window that would stick out is moved in.
fn window_indices(b: &mut Builder, x: Value, starts: Value, sizes: &[i64]) -> Result<Value> {
    let (extents, size) = (b.shape_part(x, 0, Some(sizes.len() as i64))?, b.ints(sizes));
    let (last, dtype) = (
        b.sub(extents, size)?,
        if b.dtype(starts) == DType::I32 {
            DType::I32
        } else {
            DType::I64
        },
    );
    let (starts, last) = (b.cast(starts, dtype)?, b.cast(last, dtype)?);
    let starts = b.minimum(starts, last)?;
    let starts = b.maximum(starts, 0)?;
    let starts = sizes
        .iter()
        .try_fold(starts, |starts, _| b.expand_dims(starts, -2))?;
    let yes = b.scalar(DType::Bool, 1.0);
    let window = b.apply(Code::Fill, &[size, yes])?;
    let offsets = b.apply(Code::Where, &[window])?;
    let offsets = b.reshape_to(offsets, &[sizes, &[sizes.len() as i64]].concat())?;
    let offsets = b.cast(offsets, dtype)?;
    b.add(starts, offsets)
}

/// `windows` has the batch axes, and then the operand's axes in `order`.
fn arrange(
    b: &mut Builder,
    windows: Value,
    order: &[usize],
    numbers: &DimensionNumbers,
) -> Result<Value> {
    let rank = b.rank(windows)?;
    let batch = rank - order.len();
    let mut window_axes: Vec<_> = (batch..rank).collect();
    window_axes.sort_by_key(|axis| order[axis - batch]);
    let (collapsed, kept): (Vec<_>, Vec<_>) = window_axes.into_iter().partition(|axis| {
        numbers
            .collapsed_slice_dims
            .contains(&(order[axis - batch] as i64))
    });
    let (result_rank, mut batch_axes, mut kept) =
        (rank - collapsed.len(), 0..batch, kept.into_iter());
    let source = |axis| {
        if numbers.offset_dims.contains(&axis) {
            kept.next()
        } else {
            batch_axes.next()
        }
    };
    let permutation: Option<Vec<_>> = (0..result_rank as i64).map(source).collect();
    let permutation = [
        permutation.context("offset_dims does not match the slices")?,
        collapsed,
    ]
    .concat();
    let arranged = b.transpose(windows, &permutation)?;
    b.squeeze(
        arranged,
        &(result_rank as i64..rank as i64).collect::<Vec<_>>(),
    )
}
