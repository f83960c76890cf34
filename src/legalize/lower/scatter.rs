//! Ops that write at computed indices, or reduce by segment.

mod segments;

use super::prelude::*;
pub(super) use segments::{counts, rows_of_values};
use segments::{segment_count, unsorted};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let scatters = vec![
        direct("ScatterNd", Code::ScatterNd),
        direct("XlaDynamicUpdateSlice", Code::DynamicUpdateSlice),
        one("SparseToDense", |b, n| {
            b.apply(Code::SparseToDense, n.all_inputs())
        })
        .ignoring(&["validate_indices"]),
        one("TensorScatterUpdate", |b, n| scatter_update(b, n.inputs()?)),
        one("TensorScatterAdd", |b, n| {
            scatter_sum(b, Code::Add, n.inputs()?)
        }),
        one("TensorScatterSub", |b, n| {
            scatter_sum(b, Code::Sub, n.inputs()?)
        }),
        one("TensorScatterMax", |b, n| {
            scatter_extreme(b, Code::UnsortedSegmentMax, Code::Maximum, n.inputs()?)
        }),
        one("TensorScatterMin", |b, n| {
            scatter_extreme(b, Code::UnsortedSegmentMin, Code::Minimum, n.inputs()?)
        }),
        one("DynamicStitch ParallelDynamicStitch", stitch),
        one("InvertPermutation", |b, n| inverse(b, n.input()?)),
        one("InplaceUpdate", |b, n| {
            by_rows(b, n.inputs()?, scatter_update)
        }),
        one("InplaceAdd", |b, n| {
            by_rows(b, n.inputs()?, |b, operands| {
                scatter_sum(b, Code::Add, operands)
            })
        }),
        one("InplaceSub", |b, n| {
            by_rows(b, n.inputs()?, |b, operands| {
                scatter_sum(b, Code::Sub, operands)
            })
        }),
        one("TensorStridedSliceUpdate", |b, n| {
            replace_slice(b, n, n.inputs()?)
        }),
        one("StridedSliceGrad", |b, n| {
            let [shape, begin, end, strides, gradient] = n.inputs()?;
            let zero = b.zero_like(gradient);
            let zeros = b.apply(Code::Fill, &[shape, zero])?;
            replace_slice(b, n, [zeros, begin, end, strides, gradient])
        }),
        one("MirrorPadGrad", mirror_pad_gradient),
    ];
    [scatters, segments::rows()].concat()
}

/// Adds updates to `x`, or with `Code::Sub` subtracts them. The last axis of `indices` holds coordinates.
pub(in crate::legalize) fn scatter_sum(
    b: &mut Builder,
    code: Code,
    [x, indices, updates]: [Value; 3],
) -> Result<Value> {
    let shape = b.shape(x)?;
    let sums = b.apply(Code::ScatterNd, &[indices, updates, shape])?;
    b.apply(code, &[x, sums])
}

/// Replaces slices of `x`. The last axis of `indices` holds coordinates. Where they repeat, the last update stays.
pub(in crate::legalize) fn scatter_update(
    b: &mut Builder,
    [x, indices, updates]: [Value; 3],
) -> Result<Value> {
    let Slots {
        depth,
        count,
        targets,
    } = Slots::of(b, x, indices)?;
    let (slice, writes) = (b.shape_part(x, depth, None)?, b.dim(targets, 0)?);
    let rows = [
        as_rows(b, x, count, slice)?,
        as_rows(b, updates, writes, slice)?,
    ];
    let pool = b.concat(&rows, 0)?;
    // The updates follow the old rows in the pool, so the highest number that a slot gets is the row to keep.
    let (old, new) = (b.iota(count)?, b.iota(writes)?);
    let new = b.add(new, count)?;
    let latest = b.apply(Code::UnsortedSegmentMax, &[new, targets, count])?;
    let sources = b.maximum(latest, old)?;
    let (result, shape) = (b.gather(pool, sources, 0)?, b.shape(x)?);
    b.reshape(result, shape)
}

/// Scatters whole rows of `x`. A scalar update stands for all of them.
pub(in crate::legalize) fn by_rows(
    b: &mut Builder,
    [x, rows, updates]: [Value; 3],
    scatter: fn(&mut Builder, [Value; 3]) -> Result<Value>,
) -> Result<Value> {
    let rows = b.reshape_to(rows, &[-1, 1])?;
    let mut extents = b.dim_values(x)?;
    *extents.first_mut().context("a scalar has no rows")? = b.dim(rows, 0)?;
    let shape = b.pack(&extents, 0)?;
    let code = if b.ty(updates).rank() == Some(0) {
        Code::BroadcastTo
    } else {
        Code::Reshape
    };
    let updates = b.apply(code, &[updates, shape])?;
    scatter(b, [x, rows, updates])
}

/// `x[begin:end:strides] = new`, with the node's masks. Slicing the numbers of the places tells which are meant.
pub(in crate::legalize) fn replace_slice(
    b: &mut Builder,
    n: &Node,
    [x, begin, end, strides, new]: [Value; 5],
) -> Result<Value> {
    let places = b.positions(x)?;
    let places = super::slicing::strided_slice(b, n, [places, begin, end, strides])?;
    let new = b
        .shape(places)
        .and_then(|shape| b.broadcast_to(new, shape))?;
    let (operands, shape) = ([b.flatten(x)?, places, new], b.shape(x)?);
    let updated = by_rows(b, operands, scatter_update)?;
    b.reshape(updated, shape)
}

/// Pads the numbers of the places, and sums the gradient by them.
fn mirror_pad_gradient(b: &mut Builder, n: &Node) -> Result<Value> {
    let [gradient, amounts] = n.inputs()?;
    let (amounts, padded) = (b.narrow_indices(amounts)?, b.shape(gradient)?);
    let shape = b
        .reduce(Code::Sum, amounts, &[1], false)
        .and_then(|added| b.sub(padded, added))?;
    let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let places = b
        .iota(count)
        .and_then(|numbers| b.reshape(numbers, shape))?;
    let places = super::slicing::mirror_pad(b, n, [places, amounts])?;
    let sums = b.apply(Code::UnsortedSegmentSum, &[gradient, places, count])?;
    b.reshape(sums, shape)
}

fn scatter_extreme(
    b: &mut Builder,
    by_segment: Code,
    pairwise: Code,
    [x, indices, updates]: [Value; 3],
) -> Result<Value> {
    let Slots {
        depth,
        count,
        targets,
    } = Slots::of(b, x, indices)?;
    let (slice, writes) = (b.shape_part(x, depth, None)?, b.dim(targets, 0)?);
    let rows = as_rows(b, updates, writes, slice)?;
    let (extremes, shape) = (
        unsorted(b, by_segment, [rows, targets, count])?,
        b.shape(x)?,
    );
    let extremes = b.reshape(extremes, shape)?;
    b.apply(pairwise, &[x, extremes])
}

/// The slices of a tensor that coordinates can name, numbered in order.
struct Slots {
    /// How many axes the coordinates cover.
    depth: i64,
    count: Value,
    /// The slot of each update, as an int32 vector.
    targets: Value,
}

impl Slots {
    fn of(b: &mut Builder, x: Value, indices: Value) -> Result<Slots> {
        let depth = *b
            .dims(indices)?
            .last()
            .context("the indices must not be a scalar")?;
        let depth = b.known(depth, "the number of coordinates in an index")?;
        let extents: Vec<_> = (0..depth)
            .map(|axis| b.dim(x, axis))
            .collect::<Result<_>>()?;
        Ok(Slots {
            depth,
            count: b.product(&extents)?,
            targets: b.flat_indices(indices, &extents)?,
        })
    }
}

/// Reshapes `x` to `count` slices of the shape `slice`.
fn as_rows(b: &mut Builder, x: Value, count: Value, slice: Value) -> Result<Value> {
    let count = b.vector(&[count])?;
    let shape = b.concat(&[count, slice], 0)?;
    b.reshape(x, shape)
}

fn stitch(b: &mut Builder, n: &Node) -> Result<Value> {
    let (indices, parts) = n.all_inputs().split_at(n.all_inputs().len() / 2);
    ensure!(
        !parts.is_empty() && indices.len() == parts.len(),
        "it needs as many index tensors as data tensors"
    );
    let slice = b.shape_part(parts[0], b.rank(indices[0])? as i64, None)?;
    let (mut targets, mut rows) = (Vec::new(), Vec::new());
    for (&indices, &part) in indices.iter().zip(parts) {
        let flat = b.flatten(indices)?;
        let count = b.dim(flat, 0)?;
        targets.push(flat);
        rows.push(as_rows(b, part, count, slice)?);
    }
    let (targets, pool) = (b.concat(&targets, 0)?, b.concat(&rows, 0)?);
    let (writes, count) = (b.dim(targets, 0)?, segment_count(b, targets)?);
    let numbers = b.iota(writes)?;
    let latest = b.apply(Code::UnsortedSegmentMax, &[numbers, targets, count])?;
    // TensorFlow leaves a row that no index names undefined.
    let sources = b.maximum(latest, 0)?;
    b.gather(pool, sources, 0)
}

pub(super) fn inverse(b: &mut Builder, permutation: Value) -> Result<Value> {
    let len = b.dim(permutation, 0)?;
    let places = b.iota(len)?;
    let inverse = b.apply(Code::UnsortedSegmentSum, &[places, permutation, len])?;
    b.cast(inverse, b.dtype(permutation))
}
