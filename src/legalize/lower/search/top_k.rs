//! The largest elements along an axis. TOPK_V2 is also the only way that TFLite has to sort.

use super::count_true;
use crate::compose::indexing::one_hot;
use crate::ir::Attrs;
use crate::legalize::lower::prelude::*;

pub fn rows() -> Vec<Lowering> {
    vec![
        several("TopK", top_k_v1).ignoring(&["sorted"]),
        several("TopKV2", top_k_v2).ignoring(&["sorted"]),
        several("ApproxTopK", approximate_top_k)
            .ignoring(&["recall_target", "reduction_input_size_override"]),
        one("NthElement", nth_element),
        one("InTopK", in_top_k_v1),
        one("InTopKV2", |b, n| in_top_k(b, n.inputs()?)),
    ]
}

/// The `k` largest elements along the last axis, from the largest down. Equal ones keep their order.
struct Top {
    values: Value,
    indices: Value,
}

impl Top {
    fn of(b: &mut Builder, x: Value, k: Value, options: Attrs) -> Result<Top> {
        let results = b.emit_several(Code::TopkV2, &[x, k], options)?;
        Ok(Top {
            values: results[0],
            indices: results[1],
        })
    }
}

/// The indices that sort a vector of `len` keys from the largest down. Equal ones keep their order.
pub(in crate::legalize) fn descending_order(
    b: &mut Builder,
    keys: Value,
    len: Value,
) -> Result<Value> {
    Ok(Top::of(b, keys, len, attrs![])?.indices)
}

fn top_k_v1(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let k = b.int(n.attr("k")?);
    let top = Top::of(b, n.input()?, k, attrs![])?;
    Ok(vec![top.values, top.indices])
}

fn top_k_v2(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, k] = n.inputs()?;
    let index_dtype = n.attr_or("index_type", DType::I32)?;

    // The kernel counts in the dtype of its indices, so that must hold the length too.
    let len = b.ty(x).dims.as_ref().and_then(|dims| dims.last()?.value());
    let len_fits_int16 = len.is_some_and(|len| i16::try_from(len).is_ok());
    let options = if index_dtype == DType::I16 && len_fits_int16 {
        attrs![OUT_TYPE = DType::I16]
    } else {
        attrs![]
    };

    let top = Top::of(b, x, k, options)?;
    let indices = b.cast(top.indices, index_dtype)?;
    Ok(vec![top.values, indices])
}

/// The exact result meets every recall target.
fn approximate_top_k(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    if !n.attr_or("aggregate_to_topk", true)? {
        unsupported!("without aggregate_to_topk, the size of its result depends on the device");
    }
    let x = n.input()?;
    let k = b.int(n.attr("k")?);
    let wants_smallest = !n.attr_or("is_max_k", true)?;
    let rank = b.rank(x)?;
    let axis = axis_index(n.attr_or("reduction_dimension", -1)?, rank)?;

    let mut x = b.move_axis(x, axis, rank - 1)?;
    if wants_smallest {
        x = b.neg(x)?;
    }
    let mut top = Top::of(b, x, k, attrs![])?;
    if wants_smallest {
        top.values = b.neg(top.values)?;
    }

    let values = b.move_axis(top.values, rank - 1, axis)?;
    let indices = b.move_axis(top.indices, rank - 1, axis)?;
    Ok(vec![values, indices])
}

/// The element at `index` in ascending order, or with `reverse` in descending order.
fn nth_element(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, index] = n.inputs()?;
    let k = if n.flag("reverse")? {
        b.add(index, 1)?
    } else {
        let len = b.dim(x, -1)?;
        b.sub(len, index)?
    };

    let top = Top::of(b, x, k, attrs![])?;
    let last = b.sub(k, 1)?;
    b.gather(top.values, last, -1)
}

fn in_top_k_v1(b: &mut Builder, n: &Node) -> Result<Value> {
    let [scores, targets] = n.inputs()?;
    let k = b.int(n.attr("k")?);
    in_top_k(b, [scores, targets, k])
}

/// Whether fewer than `k` classes score higher than the target.
fn in_top_k(b: &mut Builder, [scores, targets, k]: [Value; 3]) -> Result<Value> {
    let class_count = b.dim(scores, 1)?;
    let yes = b.scalar(DType::Bool, 1.0);
    let no = b.scalar(DType::Bool, 0.0);
    let is_target = one_hot(b, [targets, class_count, yes, no], -1)?;

    let masked = b.select(is_target, scores, 0)?;
    let target_score = b.reduce(Code::Sum, masked, &[1], true)?;
    let is_better = b.greater(scores, target_score)?;
    let better_count = count_true(b, is_better, b.dtype(k))?;

    // The result is false where a score is not finite, or the target is not a class.
    let magnitudes = b.abs(scores)?;
    let is_finite = b.less(magnitudes, f64::INFINITY)?;
    let all_finite = b.reduce(Code::ReduceAll, is_finite, &[1], false)?;
    let target_exists = b.reduce(Code::ReduceAny, is_target, &[1], false)?;
    let is_defined = b.and(all_finite, target_exists)?;

    let is_in_top = b.less(better_count, k)?;
    b.and(is_defined, is_in_top)
}
