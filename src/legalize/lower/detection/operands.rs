//! Operands with which TFLite's suppression kernel chooses the boxes that TensorFlow does.
//!
//! The two differ for equal scores, for boxes without area, and for an overlap that equals the threshold. So the kernel gets
//! ranks in place of the scores, stand-ins for such boxes, and the next float after the threshold.

use crate::legalize::lower::prelude::*;

/// A coordinate beyond those of any real box.
const FAR: f32 = 1e12;

/// Scores in the same order, of which no two are equal: positive for those above `least_score`, and zero for the others.
///
/// Of equal scores TensorFlow takes the first, and so does TOPK_V2. The suppression kernel takes any.
pub fn ranks(b: &mut Builder, scores: Value, least_score: Value) -> Result<Value> {
    let is_candidate = b.greater(scores, least_score)?;
    // A NaN would upset the sorting.
    let comparable = b.select(is_candidate, scores, least_score)?;
    let order = best_first(b, comparable)?;
    let ranks = count_down_along(b, order, scores)?;
    let ranks = b.select(is_candidate, ranks, 0)?;
    b.cast(ranks, DType::F32)
}

/// The same as [`ranks`], but only the `candidates` are sorted.
pub fn ranks_among(b: &mut Builder, scores: Value, candidates: Value) -> Result<Value> {
    let own_scores = b.gather(scores, candidates, 0)?;
    let order = best_first(b, own_scores)?;
    let order = b.gather(candidates, order, 0)?;
    let ranks = count_down_along(b, order, scores)?;
    b.cast(ranks, DType::F32)
}

fn best_first(b: &mut Builder, scores: Value) -> Result<Value> {
    let count = b.dim(scores, 0)?;
    Ok(b.emit_several(Code::TopkV2, &[scores, count], attrs![])?[1])
}

/// A vector as long as `like`, with n, ..., 2, 1 at the n `places` and zeros elsewhere.
fn count_down_along(b: &mut Builder, places: Value, like: Value) -> Result<Value> {
    let bounds = [b.dim(places, 0)?, b.int(0), b.int(-1)];
    let countdown = b.apply(Code::Range, &bounds)?;
    let operands = [places, b.shape(like)?, countdown, b.int(0)];
    b.apply(Code::SparseToDense, &operands)
}

/// The kernel would choose a box without area over and over, since it does not overlap itself. Each such box is swapped
/// for one of its own in a distant row, which overlaps no other either.
///
/// No overlap exceeds a `threshold` of 1, but the kernel would drop identical boxes. Then all boxes are swapped.
pub fn with_area(b: &mut Builder, boxes: Value, threshold: Option<Value>) -> Result<Value> {
    let boxes = b.cast(boxes, DType::F32)?;
    let areas = signed_areas(b, boxes)?;
    let mut is_swapped = b.equal(areas, 0.0)?;
    if let Some(threshold) = threshold {
        let keeps_all = b.greater_equal(threshold, 1.0)?;
        if b.uniform_value(keeps_all) != Some(0.0) {
            is_swapped = b.or(is_swapped, keeps_all)?;
        }
    }

    let count = b.dim(boxes, 0)?;
    let stand_ins = distant_boxes(b, count)?;
    b.select(is_swapped, stand_ins, boxes)
}

/// A column with `(y2 - y1) * (x2 - x1)` for each box `[y1, x1, y2, x2]`.
fn signed_areas(b: &mut Builder, boxes: Value) -> Result<Value> {
    let to_height = [-1f32, 0.0, 1.0, 0.0];
    let to_width = [0.0, -1.0, 0.0, 1.0];
    let to_sides = b.constant(Tensor::from_vec(&[2, 4], [to_height, to_width].concat()));
    let sides = b.emit(Code::BatchMatmul, &[boxes, to_sides], attrs![ADJ_Y = true])?;
    b.reduce(Code::ReduceProd, sides, &[1], true)
}

/// `count` boxes side by side, each one unit wide.
fn distant_boxes(b: &mut Builder, count: Value) -> Result<Value> {
    let start = b.scalar(DType::F32, 0.0);
    let limit = b.cast(count, DType::F32)?;
    let delta = b.scalar(DType::F32, 1.0);
    let numbers = b.apply(Code::Range, &[start, limit, delta])?;
    let numbers = b.expand_dims(numbers, 1)?;

    let step = b.constant(Tensor::vector(vec![0f32, 1.0, 0.0, 1.0]));
    let first = b.constant(Tensor::vector(vec![FAR, 0.0, 2.0 * FAR, 1.0]));
    let shifts = b.mul(numbers, step)?;
    b.add(shifts, first)
}

/// TFLite drops a box whose overlap reaches the limit. TensorFlow drops one that exceeds it.
///
/// The limit cannot pass 1: only its overlap with itself keeps the kernel from choosing a box again.
pub fn overlap_limit(b: &mut Builder, threshold: Value) -> Result<Value> {
    let threshold = b.cast(threshold, DType::F32)?;
    // This is from 0.75 to 1.5 units in the last place, so the sum rounds to the next float.
    let step = b.mul(threshold, 0.75 * f64::from(f32::EPSILON))?;
    let next = b.add(threshold, step)?;
    let limit = b.maximum(next, f64::from(f32::MIN_POSITIVE))?;
    b.minimum(limit, 1.0)
}
