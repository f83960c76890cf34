//! Counting values into bins, as a segment sum with a segment for each bin.

use super::segments::{counts, value_row_ids};
use crate::legalize::lower::prelude::*;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        one("Bincount", plain_bincount),
        one("DenseBincount", dense_bincount),
        one("SparseBincount", sparse_bincount),
        one("RaggedBincount", ragged_bincount),
        one("HistogramFixedWidth", histogram),
    ]
}

/// The rows of a batch, each of which is counted on its own.
struct Rows {
    /// The row of each value.
    ids: Value,
    count: Value,
}

fn plain_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [values, bins, weights] = n.inputs()?;
    let ids = bin_ids(b, values, bins)?;
    sum_weights(b, ids, bins, weights)
}

fn dense_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [values, bins, weights] = n.inputs()?;
    if b.rank(values)? != 2 {
        return bincount(b, n, values, bins, weights, None);
    }

    let count = b.dim(values, 0)?;
    let ids = b.iota(count)?;
    let ids = b.expand_dims(ids, 1)?;
    bincount(b, n, values, bins, weights, Some(Rows { ids, count }))
}

fn sparse_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, shape, bins, weights] = n.inputs()?;
    let rank = b.dim(shape, 0)?;
    if b.known_int(rank, "the rank of the sparse tensor")? == 1 {
        return bincount(b, n, values, bins, weights, None);
    }

    let row_axis = b.int(0);
    let count = b.element(shape, 0)?;
    let ids = b.gather(indices, row_axis, 1)?;
    let rows = Rows {
        ids: b.narrow_indices(ids)?,
        count: b.narrow_indices(count)?,
    };
    bincount(b, n, values, bins, weights, Some(rows))
}

fn ragged_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [splits, values, bins, weights] = n.inputs()?;
    let narrow_splits = b.narrow_indices(splits)?;
    let value_count = b.dim(values, 0)?;
    let split_count = b.dim(splits, 0)?;

    let rows = Rows {
        ids: value_row_ids(b, narrow_splits, value_count)?,
        count: b.sub(split_count, 1)?,
    };
    bincount(b, n, values, bins, weights, Some(rows))
}

/// With `binary_output`, a bin tells only whether it has a value.
fn bincount(
    b: &mut Builder,
    n: &Node,
    values: Value,
    bins: Value,
    mut weights: Value,
    rows: Option<Rows>,
) -> Result<Value> {
    let ids = bin_ids(b, values, bins)?;
    let bins = b.narrow_indices(bins)?;
    let is_binary = n.flag("binary_output")?;
    if is_binary {
        weights = b.constant(Tensor::zeros(b.dtype(weights), &[0]));
    }

    let sums = match rows {
        Some(rows) => sum_weights_by_row(b, ids, bins, weights, rows)?,
        None => sum_weights(b, ids, bins, weights)?,
    };
    if is_binary {
        return b.minimum(sums, 1);
    }
    Ok(sums)
}

/// Values past the last bin get a negative id, which the kernel drops. It is the lowest, so that it
/// stays negative when a row's first bin is added.
fn bin_ids(b: &mut Builder, values: Value, bins: Value) -> Result<Value> {
    let has_bin = b.less(values, bins)?;
    let ids = b.select(has_bin, values, i64::from(i32::MIN))?;
    b.narrow_indices(ids)
}

/// Gives each row bins of its own, one run after another.
fn sum_weights_by_row(
    b: &mut Builder,
    ids: Value,
    bins: Value,
    weights: Value,
    rows: Rows,
) -> Result<Value> {
    let first_bins = b.mul(rows.ids, bins)?;
    let all_bins = b.mul(rows.count, bins)?;
    let ids = b.add(ids, first_bins)?;
    let sums = sum_weights(b, ids, all_bins, weights)?;
    b.reshape_by(sums, &[rows.count, bins])
}

/// Empty weights stand for ones.
fn sum_weights(b: &mut Builder, ids: Value, bins: Value, weights: Value) -> Result<Value> {
    let weights = match b.ty(weights).count() {
        Some(0) => {
            let shape = b.shape(ids)?;
            let one = b.scalar_like(weights, 1.0);
            b.apply(Code::Fill, &[shape, one])?
        }
        Some(_) => weights,
        None => weights_or_ones(b, weights, ids)?,
    };
    b.apply(Code::UnsortedSegmentSum, &[weights, ids, bins])
}

/// Decides at run time: a one is put after the weights, and every id without a weight reads that.
fn weights_or_ones(b: &mut Builder, weights: Value, ids: Value) -> Result<Value> {
    let positions = b.positions(ids)?;
    let flat = b.flatten(weights)?;
    let one = b.scalar_like(weights, 1.0);
    let one = b.reshape_to(one, &[1])?;
    let weight_count = b.dim(flat, 0)?;

    let extended = b.concat(&[flat, one], 0)?;
    let indices = b.minimum(positions, weight_count)?;
    b.gather(extended, indices, 0)
}

/// Values outside the range count in the first and the last bin.
fn histogram(b: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, mut range, bins] = n.inputs()?;
    let working_dtype = histogram_dtype(b, range);

    // An int64 may be far from zero, so it is made an offset before it is rounded.
    let is_int64 = b.dtype(x) == DType::I64;
    if !is_int64 {
        x = b.cast(x, working_dtype)?;
        range = b.cast(range, working_dtype)?;
    }
    let low = b.element(range, 0)?;
    let high = b.element(range, 1)?;
    if is_int64 {
        x = b.maximum(x, low)?;
    }

    let bin_count = b.cast(bins, working_dtype)?;
    let last_bin = b.sub(bin_count, 1)?;
    let span = b.sub(high, low)?;
    let span = b.cast(span, working_dtype)?;
    let bin_width = b.div(span, bin_count)?;

    let offsets = b.sub(x, low)?;
    let offsets = b.cast(offsets, working_dtype)?;
    let ids = b.div(offsets, bin_width)?;
    let ids = b.clamp(ids, 0, last_bin)?;
    let ids = b.cast(ids, DType::I32)?;

    let counts = counts(b, ids, bins)?;
    b.cast(counts, n.attr_or("dtype", DType::I32)?)
}

/// Float64 for wide values, unless they are whole and their range is short enough for float32 to keep
/// them apart.
fn histogram_dtype(b: &Builder, range: Value) -> DType {
    const LONGEST_IN_FLOAT32: u64 = 1 << 16;
    match (b.dtype(range), b.fact(range).ints().as_deref()) {
        (DType::I64, Some(&[low, high])) if low.abs_diff(high) <= LONGEST_IN_FLOAT32 => DType::F32,
        (DType::I64 | DType::F64, _) => DType::F64,
        _ => DType::F32,
    }
}
