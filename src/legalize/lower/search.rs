//! Ops that find or order elements.

use super::prelude::*;

/// A longer sorted row is bisected, rather than compared whole with every value.
const LONGEST_COMPARED: i64 = 64;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("ArgMax", |b, n| extreme(b, n, Code::ArgMax)),
        one("ArgMin", |b, n| extreme(b, n, Code::ArgMin)),
        several("TopK", |b, n| {
            let k = b.int(n.attr("k")?);
            b.emit_several(Code::TopkV2, &[n.input()?, k], attrs![])
        })
        .ignoring(&["sorted"]),
        several("TopKV2", top_k).ignoring(&["sorted"]),
        several("ApproxTopK", approximate_top_k)
            .ignoring(&["recall_target", "reduction_input_size_override"]),
        one("NthElement", nth_element),
        one("InTopK", |b, n| {
            let ([scores, targets], k) = (n.inputs()?, b.int(n.attr("k")?));
            in_top_k(b, [scores, targets, k])
        }),
        one("InTopKV2", |b, n| in_top_k(b, n.inputs()?)),
        direct("Where", Code::Where),
        several("Unique UniqueV2", unique),
        several("UniqueWithCounts UniqueWithCountsV2", unique_with_counts),
        several("ListDiff", list_diff),
        one("Bucketize", |b, n| {
            b.emit(
                Code::Bucketize,
                n.all_inputs(),
                attrs![BOUNDARIES = n.attr("boundaries")?],
            )
        }),
        one("LowerBound", |b, n| count_before(b, n, Code::Less)),
        one("UpperBound", |b, n| count_before(b, n, Code::LessEqual)),
    ]
}

fn extreme(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let dtype = n.attr_or("output_type", DType::I64)?;
    let found = if dtype == DType::I64 {
        dtype
    } else {
        DType::I32
    };
    let places = b.emit(code, n.all_inputs(), attrs![OUTPUT_TYPE = found])?;
    b.cast(places, dtype)
}

fn top_k(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let ([x, k], index_type) = (n.inputs()?, n.attr_or("index_type", DType::I32)?);
    // The kernel counts in the dtype of its indices.
    let len = b.ty(x).dims.as_ref().and_then(|dims| dims.last()?.value());
    let is_short = index_type == DType::I16 && len.is_some_and(|len| i16::try_from(len).is_ok());
    let top = b.emit_several(
        Code::TopkV2,
        &[x, k],
        if is_short {
            attrs![OUT_TYPE = DType::I16]
        } else {
            attrs![]
        },
    )?;
    Ok(vec![top[0], b.cast(top[1], index_type)?])
}

/// The exact result meets every recall target.
fn approximate_top_k(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    if !n.attr_or("aggregate_to_topk", true)? {
        unsupported!("without aggregate_to_topk, the size of its result depends on the device");
    }
    let (x, k, largest) = (
        n.input()?,
        b.int(n.attr("k")?),
        n.attr_or("is_max_k", true)?,
    );
    let oriented = |b: &mut Builder, x| if largest { Ok(x) } else { b.neg(x) };
    let rank = b.rank(x)?;
    let axis = axis_index(n.attr_or("reduction_dimension", -1)?, rank)?;
    let x = b.move_axis(x, axis, rank - 1)?;
    let x = oriented(b, x)?;
    let top = b.emit_several(Code::TopkV2, &[x, k], attrs![])?;
    [oriented(b, top[0])?, top[1]]
        .into_iter()
        .map(|result| b.move_axis(result, rank - 1, axis))
        .collect()
}

fn nth_element(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, place] = n.inputs()?;
    let count = if n.flag("reverse")? {
        b.add(place, 1)?
    } else {
        b.dim(x, -1).and_then(|len| b.sub(len, place))?
    };
    let (largest, last) = (
        b.emit_several(Code::TopkV2, &[x, count], attrs![])?[0],
        b.sub(count, 1)?,
    );
    b.gather(largest, last, -1)
}

/// False where the target is not a class, or a score is not finite.
fn in_top_k(b: &mut Builder, [scores, targets, k]: [Value; 3]) -> Result<Value> {
    let (classes, yes, no) = (
        b.dim(scores, 1)?,
        b.scalar(DType::Bool, 1.0),
        b.scalar(DType::Bool, 0.0),
    );
    let is_target = super::indexing::one_hot(b, [targets, classes, yes, no], -1)?;
    let own = b.select(is_target, scores, 0)?;
    let own = b.reduce(Code::Sum, own, &[1], true)?;
    let is_better = b.greater(scores, own)?;
    let better = count_true(b, is_better, b.dtype(k))?;
    let size = b.abs(scores)?;
    let is_finite = b.less(size, f64::INFINITY)?;
    let (all_finite, exists) = (
        b.reduce(Code::ReduceAll, is_finite, &[1], false)?,
        b.reduce(Code::ReduceAny, is_target, &[1], false)?,
    );
    let (is_defined, is_top) = (b.and(all_finite, exists)?, b.less(better, k)?);
    b.and(is_defined, is_top)
}

/// Along the last axis.
fn count_true(b: &mut Builder, mask: Value, dtype: DType) -> Result<Value> {
    let ones = b.cast(mask, dtype)?;
    b.reduce(Code::Sum, ones, &[-1], false)
}

fn unique(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let (&x, axis) = n.all_inputs().split_first().context("it has no inputs")?;
    if !axis.is_empty() && b.rank(x)? != 1 {
        unsupported!("TFLite finds distinct elements of a vector, but not distinct slices");
    }
    b.emit_several(
        Code::Unique,
        &[x],
        attrs![IDX_OUT_TYPE = n.attr_or("out_idx", DType::I32)?],
    )
}

fn unique_with_counts(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let found = unique(b, n)?;
    let ids = b.narrow_indices(found[1])?;
    let counts = b
        .dim(found[0], 0)
        .and_then(|distinct| super::scatter::counts(b, ids, distinct))?;
    Ok(vec![found[0], found[1], b.cast(counts, b.dtype(found[1]))?])
}

fn list_diff(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, unwanted] = n.inputs()?;
    let column = b.expand_dims(x, 1)?;
    let differs = b.not_equal(column, unwanted)?;
    let stays = b.reduce(Code::ReduceAll, differs, &[1], false)?;
    let places = b.true_places(stays, n.attr_or("out_idx", DType::I32)?)?;
    Ok(vec![b.gather(x, places, 0)?, places])
}

/// For each value, how many entries of its sorted row come before it.
fn count_before(b: &mut Builder, n: &Node, precedes: Code) -> Result<Value> {
    let [sorted, values] = n.inputs()?;
    let (len, dtype) = (b.dim(sorted, 1)?, n.attr_or("out_type", DType::I32)?);
    if let Some(len) = b.fact(len).int().filter(|&len| len > LONGEST_COMPARED) {
        return bisect(b, [sorted, values], len, precedes).and_then(|counts| b.cast(counts, dtype));
    }
    let pairs = [b.expand_dims(sorted, 1)?, b.expand_dims(values, 2)?];
    let is_before = b.apply(precedes, &pairs)?;
    count_true(b, is_before, dtype)
}

/// Advances each count by ever smaller powers of two, wherever the last entry that it would pass precedes the value.
fn bisect(
    b: &mut Builder,
    [sorted, values]: [Value; 2],
    len: i64,
    precedes: Code,
) -> Result<Value> {
    let operands = [b.shape(values)?, b.int(0)];
    let start = b.apply(Code::Fill, &operands)?;
    (0..=len.ilog2()).rev().try_fold(start, |counts, bit| {
        let advanced = b.add(counts, 1i64 << bit)?;
        let advanced = b.minimum(advanced, len)?;
        let last = b.sub(advanced, 1)?;
        let entries = b.emit(
            Code::Gather,
            &[sorted, last],
            attrs![AXIS = 1, BATCH_DIMS = 1],
        )?;
        let is_before = b.apply(precedes, &[entries, values])?;
        b.select(is_before, advanced, counts)
    })
}
