//! Reductions by segment. All use the unsorted kernels: SEGMENT_SUM fails on ids with gaps, which TensorFlow allows.

use crate::legalize::lower::prelude::*;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        one("UnsortedSegmentSum SegmentSumV2", |b, n| {
            with_given_ids(b, n, Code::UnsortedSegmentSum)
        }),
        one("UnsortedSegmentProd SegmentProdV2", |b, n| {
            with_given_ids(b, n, Code::UnsortedSegmentProd)
        }),
        one("UnsortedSegmentMax SegmentMaxV2", |b, n| {
            with_given_ids(b, n, Code::UnsortedSegmentMax)
        }),
        one("UnsortedSegmentMin SegmentMinV2", |b, n| {
            with_given_ids(b, n, Code::UnsortedSegmentMin)
        }),
        one("SegmentSum", |b, n| {
            sorted(b, n).and_then(|operands| b.apply(Code::UnsortedSegmentSum, &operands))
        }),
        one("SegmentProd", |b, n| {
            sorted(b, n).and_then(|operands| b.apply(Code::UnsortedSegmentProd, &operands))
        }),
        one("SegmentMax", |b, n| {
            sorted_extreme(b, n, Code::UnsortedSegmentMax)
        }),
        one("SegmentMin", |b, n| {
            sorted_extreme(b, n, Code::UnsortedSegmentMin)
        }),
        one("SegmentMean", |b, n| {
            sorted(b, n).and_then(|operands| scaled_sum(b, operands, |_, size| Ok(size)))
        }),
        one(
            "SparseSegmentSum SparseSegmentSumWithNumSegments",
            |b, n| sparse(b, n).and_then(|operands| b.apply(Code::UnsortedSegmentSum, &operands)),
        )
        .ignoring(&["sparse_gradient"]),
        one(
            "SparseSegmentMean SparseSegmentMeanWithNumSegments",
            |b, n| sparse(b, n).and_then(|operands| scaled_sum(b, operands, |_, size| Ok(size))),
        )
        .ignoring(&["sparse_gradient"]),
        one(
            "SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments",
            |b, n| {
                sparse(b, n).and_then(|operands| scaled_sum(b, operands, |b, size| b.sqrt(size)))
            },
        )
        .ignoring(&["sparse_gradient"]),
        one("Bincount", |b, n| {
            let [values, bins, weights] = n.inputs()?;
            let ids = bin_ids(b, values, bins)?;
            count_into(b, ids, bins, weights)
        }),
        one("DenseBincount", dense_bincount),
        one("SparseBincount", sparse_bincount),
        one("RaggedBincount", ragged_bincount),
        one("HistogramFixedWidth", histogram),
    ]
}

/// The data, the segment id of each of its slices, and the number of segments.
type Operands = [Value; 3];

/// A slice with a negative id is dropped, so that id must stay negative in the kernel's int32.
fn with_given_ids(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [x, mut ids, count] = n.inputs()?;
    if b.dtype(ids) == DType::I64 {
        ids = b.maximum(ids, i64::from(i32::MIN))?;
    }
    unsorted(b, code, [x, ids, count])
}

pub(super) fn unsorted(b: &mut Builder, code: Code, operands: Operands) -> Result<Value> {
    let (result, dtype) = (b.apply(code, &operands)?, b.dtype(operands[0]));
    let is_extreme = matches!(code, Code::UnsortedSegmentMax | Code::UnsortedSegmentMin);
    if !is_extreme || crate::ops::row(code)?.dtypes.contains(&dtype) {
        return Ok(result);
    }
    // The kernel will run in another dtype, and put that one's limit in the empty segments.
    let nothing = [
        b.constant(Tensor::zeros(dtype, &[0])),
        b.ints(&[]),
        b.int(1),
    ];
    let limit = b.apply(code, &nothing)?;
    fill_empty(b, result, operands, limit)
}

/// One more than the highest of a vector of ids, or zero if there are none.
pub(super) fn segment_count(b: &mut Builder, ids: Value) -> Result<Value> {
    let mut highest = b.reduce(Code::ReduceMax, ids, &[0], false)?;
    if b.ty(ids).count().is_none_or(|count| count == 0) {
        highest = b.maximum(highest, -1)?;
    }
    b.add(highest, 1)
}

fn sorted(b: &mut Builder, n: &Node) -> Result<Operands> {
    let [x, ids] = n.inputs()?;
    let ids = b.narrow_indices(ids)?;
    Ok([x, ids, segment_count(b, ids)?])
}

fn sparse(b: &mut Builder, n: &Node) -> Result<Operands> {
    let (x, indices, ids, count) = match *n.all_inputs() {
        [x, indices, ids] => (x, indices, ids, segment_count(b, ids)?),
        [x, indices, ids, count] => (x, indices, ids, count),
        _ => bail!("it needs 3 or 4 inputs"),
    };
    Ok([b.gather(x, indices, 0)?, ids, count])
}

/// How often each number below `count` is among `ids`, in int32.
pub(in crate::legalize) fn counts(b: &mut Builder, ids: Value, count: Value) -> Result<Value> {
    let (shape, one) = (b.shape(ids)?, b.int(1));
    let ones = b.apply(Code::Fill, &[shape, one])?;
    b.apply(Code::UnsortedSegmentSum, &[ones, ids, count])
}

/// How many slices each segment has, in a shape that broadcasts to `result`.
fn sizes(b: &mut Builder, result: Value, [_, ids, count]: Operands) -> Result<Value> {
    let sizes = counts(b, ids, count)?;
    (1..b.rank(result)?).try_fold(sizes, |sizes, _| b.expand_dims(sizes, 1))
}

fn fill_empty(b: &mut Builder, result: Value, operands: Operands, filler: Value) -> Result<Value> {
    let sizes = sizes(b, result, operands)?;
    let is_empty = b.equal(sizes, 0)?;
    b.select(is_empty, filler, result)
}

fn sorted_extreme(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let operands = sorted(b, n)?;
    let (result, zero) = (b.apply(code, &operands)?, b.zero_like(operands[0]));
    fill_empty(b, result, operands, zero)
}

/// Each segment's sum over a function of its size.
fn scaled_sum(
    b: &mut Builder,
    operands: Operands,
    divisor: fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let sums = b.apply(Code::UnsortedSegmentSum, &operands)?;
    let sizes = sizes(b, sums, operands)?;
    let sizes = b.maximum(sizes, 1)?;
    let sizes = b.cast(sizes, b.dtype(sums))?;
    let divisor = divisor(b, sizes)?;
    b.div(sums, divisor)
}

/// Values past the last bin get a negative id, which the kernel drops.
fn bin_ids(b: &mut Builder, values: Value, bins: Value) -> Result<Value> {
    let has_bin = b.less(values, bins)?;
    let ids = b.select(has_bin, values, i64::from(i32::MIN))?;
    b.narrow_indices(ids)
}

/// Empty weights stand for ones.
fn count_into(b: &mut Builder, ids: Value, bins: Value, weights: Value) -> Result<Value> {
    let weights = if b.ty(weights).count() == Some(0) {
        let (shape, one) = (b.shape(ids)?, b.scalar_like(weights, 1.0));
        b.apply(Code::Fill, &[shape, one])?
    } else if b.ty(weights).count().is_some() {
        weights
    } else {
        weights_or_ones(b, weights, ids)?
    };
    b.apply(Code::UnsortedSegmentSum, &[weights, ids, bins])
}

/// Decides at run time: the weights are followed by ones, and as many are taken as there are ids.
fn weights_or_ones(b: &mut Builder, weights: Value, ids: Value) -> Result<Value> {
    let (places, flat, one) = (
        b.positions(ids)?,
        b.flatten(weights)?,
        b.scalar_like(weights, 1.0),
    );
    let (one, last) = (b.reshape_to(one, &[1])?, b.dim(flat, 0)?);
    let (pool, places) = (b.concat(&[flat, one], 0)?, b.minimum(places, last)?);
    b.gather(pool, places, 0)
}

/// `rows` holds the row of each value and the number of rows, if each row is counted on its own.
fn bincount(
    b: &mut Builder,
    n: &Node,
    [values, bins, weights]: [Value; 3],
    rows: Option<[Value; 2]>,
) -> Result<Value> {
    let (ids, bins) = (bin_ids(b, values, bins)?, b.narrow_indices(bins)?);
    let is_binary = n.flag("binary_output")?;
    let weights = if is_binary {
        b.constant(Tensor::zeros(b.dtype(weights), &[0]))
    } else {
        weights
    };
    let counts = if let Some([row, rows]) = rows {
        let (first, total) = (b.mul(row, bins)?, b.mul(rows, bins)?);
        let ids = b.add(ids, first)?;
        let counts = count_into(b, ids, total, weights)?;
        b.reshape_by(counts, &[rows, bins])?
    } else {
        count_into(b, ids, bins, weights)?
    };
    if is_binary {
        b.minimum(counts, 1)
    } else {
        Ok(counts)
    }
}

fn dense_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let operands @ [values, _, _] = n.inputs()?;
    if b.rank(values)? != 2 {
        return bincount(b, n, operands, None);
    }
    let rows = b.dim(values, 0)?;
    let row = b.iota(rows)?;
    let row = b.expand_dims(row, 1)?;
    bincount(b, n, operands, Some([row, rows]))
}

fn sparse_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, values, shape, bins, weights] = n.inputs()?;
    let rank = b.dim(shape, 0)?;
    if b.known_int(rank, "the rank of the sparse tensor")? == 1 {
        return bincount(b, n, [values, bins, weights], None);
    }
    let (first, rows) = (b.int(0), b.element(shape, 0)?);
    let row = b.gather(indices, first, 1)?;
    let rows = [b.narrow_indices(row)?, b.narrow_indices(rows)?];
    bincount(b, n, [values, bins, weights], Some(rows))
}

fn ragged_bincount(b: &mut Builder, n: &Node) -> Result<Value> {
    let [splits, values, bins, weights] = n.inputs()?;
    let (splits, len, starts) = (
        b.narrow_indices(splits)?,
        b.dim(values, 0)?,
        b.dim(splits, 0)?,
    );
    let rows = [rows_of_values(b, splits, len)?, b.sub(starts, 1)?];
    bincount(b, n, [values, bins, weights], Some(rows))
}

/// The row of each of `len` values in a ragged tensor: the number of rows that end at or before it.
pub(in crate::legalize) fn rows_of_values(
    b: &mut Builder,
    splits: Value,
    len: Value,
) -> Result<Value> {
    let (ends, places) = (b.narrow(splits, 0, 1, -1)?, b.add(len, 1)?);
    let operands = [counts(b, ends, places)?, b.int(0)];
    let operands = [
        b.apply(Code::Cumsum, &operands)?,
        b.ints(&[0]),
        b.vector(&[len])?,
    ];
    b.apply(Code::Slice, &operands)
}

/// Values outside the range count in the first and the last bin.
fn histogram(b: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, mut range, bins] = n.inputs()?;
    let working = histogram_dtype(b, range);
    // An int64 may be far from zero, so it is made an offset before it is rounded.
    if b.dtype(x) != DType::I64 {
        x = b.cast(x, working)?;
        range = b.cast(range, working)?;
    }
    let low = b.element(range, 0)?;
    let high = b.element(range, 1)?;
    if b.dtype(x) == DType::I64 {
        x = b.maximum(x, low)?;
    }

    let width = b.cast(bins, working)?;
    let last = b.sub(width, 1)?;
    let span = b.sub(high, low).and_then(|span| b.cast(span, working))?;
    let step = b.div(span, width)?;
    let offsets = b.sub(x, low).and_then(|offsets| b.cast(offsets, working))?;
    let places = b.div(offsets, step)?;
    let ids = b
        .clamp(places, 0, last)
        .and_then(|places| b.cast(places, DType::I32))?;
    let counts = counts(b, ids, bins)?;
    b.cast(counts, n.attr_or("dtype", DType::I32)?)
}

/// Float64 for wide values, unless they are whole and their range is short enough for float32 to keep them apart.
fn histogram_dtype(b: &Builder, range: Value) -> DType {
    const LONGEST_IN_FLOAT32: u64 = 1 << 16;
    match (b.dtype(range), b.fact(range).ints().as_deref()) {
        (DType::I64, Some(&[low, high])) if low.abs_diff(high) <= LONGEST_IN_FLOAT32 => DType::F32,
        (DType::I64 | DType::F64, _) => DType::F64,
        _ => DType::F32,
    }
}
