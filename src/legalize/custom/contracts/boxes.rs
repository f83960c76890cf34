//! The post-processing of detectors.

use super::Call;
use crate::ir::{Value, attrs};
use crate::legalize::custom::detection::emit_post_process;
use crate::legalize::custom::trial::Sampler;
use crate::legalize::lower::detection::{ranks, with_area};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail, ensure};

/// How many numbers describe a box or an anchor.
const COORDINATES: usize = 4;

/// The argument of the padded suppression that says that no box has its corners the wrong way round.
const CANONICALIZED: usize = 6;

/// A trial has this many boxes where their number is open.
const DRAWN_BOXES: usize = 24;

pub fn post_process(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    emit_post_process(b, call.arguments()?, &call.annotation.attr, None)
}

pub fn draw_post_process(sampler: &mut Sampler) -> Result<Vec<Tensor>> {
    let [encodings, scores, anchors] = sampler.call.arguments()?;
    let classes: i64 = sampler.call.annotation.attr("num_classes")?;
    let count = sampler.fixed_size(&[encodings, scores], 1);
    let count = count
        .or(sampler.fixed_size(&[anchors], 0))
        .unwrap_or(DRAWN_BOXES);
    let encoding_len = sampler.fixed_size(&[encodings], 2).unwrap_or(COORDINATES);
    let columns = sampler.fixed_size(&[scores], 2).unwrap_or(classes as usize);

    Ok(vec![
        sampler.uniform(&[1, count, encoding_len], [-2.0, 2.0])?,
        sampler.scores(&[1, count, columns])?,
        sampler.uniform(&[count, COORDINATES], [0.2, 0.8])?,
    ])
}

/// The function inside `tf.image.non_max_suppression_padded`.
pub fn padded_suppression(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let &[
        boxes,
        scores,
        max_output_size,
        iou_threshold,
        score_threshold,
        ..,
    ] = call.inputs
    else {
        bail!("it must take at least 5 arguments")
    };
    ensure!(
        b.ty(boxes).rank() == Some(2),
        "TFLite's op takes no batch of boxes"
    );

    // The function takes a box without any positive coordinate for padding, and never chooses it.
    let farthest = b.reduce(Code::ReduceMax, boxes, &[1], false)?;
    let is_real = b.greater(farthest, 0.0)?;
    let real_scores = b.select(is_real, scores, f64::NEG_INFINITY)?;

    let flag = call.inputs.get(CANONICALIZED);
    let is_canonical = flag.is_some_and(|&flag| b.uniform_value(flag) == Some(1.0));
    let mut sides = sides_of(b, boxes)?;
    if !is_canonical {
        sides = turned_like_first(b, sides, scores, score_threshold)?;
    }
    // To the function, a box that is the wrong way round overlaps nothing. The kernel would turn it.
    let shorter_side = b.reduce(Code::ReduceMin, sides, &[1], true)?;
    let is_upright = b.greater(shorter_side, 0.0)?;
    let boxes = b.select(is_upright, boxes, 0.0)?;

    let boxes = with_area(b, boxes, None)?;
    let ranks = ranks(b, real_scores, score_threshold)?;
    let iou_threshold = b.minimum(iou_threshold, 1.0)?;
    let rank_threshold = b.scalar(DType::F32, 0.0);
    let operands = [boxes, ranks, max_output_size, iou_threshold, rank_threshold];
    let mut results = b.emit_several(Code::NonMaxSuppressionV4, &operands, attrs![])?;

    // TensorFlow's own function gives its indices as a batch of one.
    let body_rank = call
        .body_types
        .as_ref()
        .and_then(|types| types.first()?.rank());
    if body_rank != Some(1) {
        results[0] = b.expand_dims(results[0], 0)?;
    }
    Ok(results)
}

/// The height and the width of each box, with their signs.
fn sides_of(b: &mut Builder, boxes: Value) -> Result<Value> {
    let near_corners = b.narrow(boxes, 1, 0, 2)?;
    let far_corners = b.narrow(boxes, 1, 2, 2)?;
    b.sub(far_corners, near_corners)
}

/// The function turns all boxes along each axis on which the first is the wrong way round, unless that scores too low.
fn turned_like_first(
    b: &mut Builder,
    sides: Value,
    scores: Value,
    score_threshold: Value,
) -> Result<Value> {
    let first_sides = b.narrow(sides, 0, 0, 1)?;
    let first_score = b.narrow(scores, 0, 0, 1)?;
    let is_reversed = b.less(first_sides, 0.0)?;
    let is_candidate = b.greater(first_score, score_threshold)?;
    let is_turned = b.and(is_reversed, is_candidate)?;

    let turned = b.neg(sides)?;
    b.select(is_turned, turned, sides)
}

pub fn draw_suppression(sampler: &mut Sampler) -> Result<Vec<Tensor>> {
    let count = sampler
        .fixed_size(&sampler.call.inputs[..2], 0)
        .unwrap_or(DRAWN_BOXES);
    let drawn = sampler.uniform(&[count, COORDINATES], [0.1, 0.6])?;

    // The second corner lies far enough from the first that many boxes overlap.
    let mut boxes = drawn.values::<f32>().into_owned();
    for corners in boxes.chunks_mut(COORDINATES) {
        corners[2] += corners[0] + 0.3;
        corners[3] += corners[1] + 0.3;
    }

    let max_output_size = Tensor::scalar(count.min(DRAWN_BOXES) as i32);
    let iou_threshold = Tensor::scalar(0.5f32);
    let score_threshold = Tensor::scalar(0.2f32);
    Ok(vec![
        Tensor::from_vec(drawn.shape(), boxes),
        sampler.scores(&[count])?,
        max_output_size,
        iou_threshold,
        score_threshold,
    ])
}
