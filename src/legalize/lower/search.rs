//! Ops that find or order elements.

mod top_k;

use super::prelude::*;
use super::scatter::counts;
pub(super) use top_k::descending_order;

/// A longer sorted row is bisected, rather than compared whole with every value.
const LONGEST_COMPARED: i64 = 64;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let searches = vec![
        one("ArgMax", |b, n| arg_extreme(b, n, Code::ArgMax)),
        one("ArgMin", |b, n| arg_extreme(b, n, Code::ArgMin)),
        direct("Where", Code::Where),
        several("Unique UniqueV2", unique),
        several("UniqueWithCounts UniqueWithCountsV2", unique_with_counts),
        several("ListDiff", list_diff),
        one("Bucketize", bucketize),
        one("LowerBound", |b, n| search_sorted(b, n, Code::Less)),
        one("UpperBound", |b, n| search_sorted(b, n, Code::LessEqual)),
    ];
    [searches, top_k::rows()].concat()
}

fn arg_extreme(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let dtype = n.attr_or("output_type", DType::I64)?;
    let kernel_dtype = if dtype == DType::I64 {
        dtype
    } else {
        DType::I32
    };
    let indices = b.emit(code, n.all_inputs(), attrs![OUTPUT_TYPE = kernel_dtype])?;
    b.cast(indices, dtype)
}

/// Gives the distinct elements, and for each element its index among them.
fn unique(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let (&x, axis) = n.all_inputs().split_first().context("it has no inputs")?;
    if !axis.is_empty() && b.rank(x)? != 1 {
        unsupported!("TFLite finds distinct elements of a vector, but not distinct slices");
    }

    let index_dtype = n.attr_or("out_idx", DType::I32)?;
    b.emit_several(Code::Unique, &[x], attrs![IDX_OUT_TYPE = index_dtype])
}

fn unique_with_counts(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let results = unique(b, n)?;
    let distinct = results[0];
    let indices = results[1];

    let ids = b.narrow_indices(indices)?;
    let distinct_count = b.dim(distinct, 0)?;
    let counts = counts(b, ids, distinct_count)?;
    let counts = b.cast(counts, b.dtype(indices))?;
    Ok(vec![distinct, indices, counts])
}

/// Gives the elements of one vector that another lacks, and their indices.
fn list_diff(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, unwanted] = n.inputs()?;
    let column = b.expand_dims(x, 1)?;
    let differs = b.not_equal(column, unwanted)?;
    let is_kept = b.reduce(Code::ReduceAll, differs, &[1], false)?;

    let indices = b.true_places(is_kept, n.attr_or("out_idx", DType::I32)?)?;
    let kept = b.gather(x, indices, 0)?;
    Ok(vec![kept, indices])
}

fn bucketize(b: &mut Builder, n: &Node) -> Result<Value> {
    let options = attrs![BOUNDARIES = n.attr("boundaries")?];
    b.emit(Code::Bucketize, n.all_inputs(), options)
}

/// For each value, how many entries of its sorted row come before it. `precedes` is the comparison.
fn search_sorted(b: &mut Builder, n: &Node, precedes: Code) -> Result<Value> {
    let [sorted, values] = n.inputs()?;
    let len = b.dim(sorted, 1)?;
    let dtype = n.attr_or("out_type", DType::I32)?;
    if let Some(len) = b.fact(len).int()
        && len > LONGEST_COMPARED
    {
        let counts = bisect(b, sorted, values, len, precedes)?;
        return b.cast(counts, dtype);
    }

    let entries = b.expand_dims(sorted, 1)?;
    let values = b.expand_dims(values, 2)?;
    let is_before = b.apply(precedes, &[entries, values])?;
    count_true(b, is_before, dtype)
}

/// A binary search for all values at once. Each count advances by ever smaller powers of two,
/// wherever the last entry that it would pass precedes the value.
fn bisect(
    b: &mut Builder,
    sorted: Value,
    values: Value,
    len: i64,
    precedes: Code,
) -> Result<Value> {
    let shape = b.shape(values)?;
    let zero = b.int(0);
    let mut counts = b.apply(Code::Fill, &[shape, zero])?;

    for bit in (0..=len.ilog2()).rev() {
        let advanced = b.add(counts, 1i64 << bit)?;
        let advanced = b.minimum(advanced, len)?;
        let last_passed = b.sub(advanced, 1)?;

        let within_each_row = attrs![AXIS = 1, BATCH_DIMS = 1];
        let entries = b.emit(Code::Gather, &[sorted, last_passed], within_each_row)?;
        let is_before = b.apply(precedes, &[entries, values])?;
        counts = b.select(is_before, advanced, counts)?;
    }
    Ok(counts)
}

/// Along the last axis.
fn count_true(b: &mut Builder, mask: Value, dtype: DType) -> Result<Value> {
    let ones = b.cast(mask, dtype)?;
    b.reduce(Code::Sum, ones, &[-1], false)
}
