//! Non-maximum suppression.

mod combined;
mod overlaps;

use super::prelude::*;
use crate::legalize::registry::structural;

/// The kernel allocates as many results as are asked for, and models say "all" with a huge number.
const MOST_PADDING: i64 = 1 << 16;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("NonMaxSuppression", |b, n| {
            let [boxes, scores, most] = n.inputs()?;
            let overlap = b.scalar(DType::F32, n.attr_or("iou_threshold", 0.5f32)?.into());
            let any_score = b.scalar(DType::F32, f32::MIN.into());
            Ok(suppress(b, [boxes, scores, most, overlap, any_score], None, false)?[0])
        }),
        one("NonMaxSuppressionV2", |b, n| {
            let ([boxes, scores, most, overlap], any_score) =
                (n.inputs()?, b.scalar(DType::F32, f32::MIN.into()));
            Ok(suppress(b, [boxes, scores, most, overlap, any_score], None, false)?[0])
        }),
        one("NonMaxSuppressionV3", |b, n| {
            Ok(suppress(b, n.inputs()?, None, false)?[0])
        }),
        several("NonMaxSuppressionV4", |b, n| {
            suppress(b, n.inputs()?, None, n.flag("pad_to_max_output_size")?)
        }),
        several("NonMaxSuppressionV5", |b, n| {
            let [operands @ .., sigma] = n.inputs::<6>()?;
            let mut results =
                suppress(b, operands, Some(sigma), n.flag("pad_to_max_output_size")?)?;
            results[1] = b.cast(results[1], b.dtype(operands[1]))?;
            Ok(results)
        }),
        structural("CombinedNonMaxSuppression", combined::lower),
        structural("NonMaxSuppressionWithOverlaps", overlaps::lower),
    ]
}

/// TensorFlow's results: the chosen indices, their scores if there is a `sigma`, and their number.
pub(super) fn suppress(
    b: &mut Builder,
    operands: [Value; 5],
    sigma: Option<Value>,
    padded: bool,
) -> Result<Vec<Value>> {
    let [boxes, scores, most, overlap, least_score] = operands;
    let most = if padded {
        most
    } else {
        at_most_all(b, most, scores)?
    };
    let sigma = sigma.map(|sigma| b.cast(sigma, DType::F32)).transpose()?;
    let overlap = overlap_limit(b, overlap, sigma)?;
    let (scores, least_score) = (
        b.cast(scores, DType::F32)?,
        b.cast(least_score, DType::F32)?,
    );
    let inputs: Vec<_> = [with_area(b, boxes)?, scores, most, overlap, least_score]
        .into_iter()
        .chain(sigma)
        .collect();
    let code = if sigma.is_some() {
        Code::NonMaxSuppressionV5
    } else {
        Code::NonMaxSuppressionV4
    };
    let mut results = b.emit_several(code, &inputs, attrs![])?;
    if !padded && let Some((count, lists)) = results.split_last_mut() {
        let (begin, size) = (b.ints(&[0]), b.reshape_to(*count, &[1])?);
        for list in lists {
            *list = b.apply(Code::Slice, &[*list, begin, size])?;
        }
    }
    Ok(results)
}

fn at_most_all(b: &mut Builder, most: Value, scores: Value) -> Result<Value> {
    if b.fact(most).int().is_some_and(|most| most <= MOST_PADDING) {
        return Ok(most);
    }
    let all = b.dim(scores, 0)?;
    b.minimum(most, all)
}

/// The kernel would choose a box without area over and over, since it does not overlap itself. Each such box is swapped
/// for one of its own in a distant row, which overlaps no other either.
pub(in crate::legalize) fn with_area(b: &mut Builder, boxes: Value) -> Result<Value> {
    const FAR: f32 = 1e12;
    let boxes = b.cast(boxes, DType::F32)?;
    let differences = b.constant(Tensor::from_vec(
        &[2, 4],
        vec![-1f32, 0.0, 1.0, 0.0, 0.0, -1.0, 0.0, 1.0],
    ));
    let sides = b.emit(
        Code::BatchMatmul,
        &[boxes, differences],
        attrs![ADJ_Y = true],
    )?;
    let areas = b.reduce(Code::ReduceProd, sides, &[1], true)?;
    let is_flat = b.equal(areas, 0.0)?;

    let count = b.dim(boxes, 0)?;
    let bounds = [
        b.scalar(DType::F32, 0.0),
        b.cast(count, DType::F32)?,
        b.scalar(DType::F32, 1.0),
    ];
    let numbers = b.apply(Code::Range, &bounds)?;
    let numbers = b.expand_dims(numbers, 1)?;
    let [step, first] = [[0.0, 1.0, 0.0, 1.0], [FAR, 0.0, 2.0 * FAR, 1.0]]
        .map(|row| b.constant(Tensor::vector(row.to_vec())));
    let shifts = b.mul(numbers, step)?;
    let stand_ins = b.add(shifts, first)?;
    b.select(is_flat, stand_ins, boxes)
}

/// TFLite drops a box whose overlap reaches the limit. TensorFlow drops one that exceeds it, and none in soft mode.
///
/// The limit cannot pass 1: only its overlap with itself keeps the kernel from choosing a box again.
fn overlap_limit(b: &mut Builder, threshold: Value, sigma: Option<Value>) -> Result<Value> {
    let threshold = b.cast(threshold, DType::F32)?;
    // This is from 0.75 to 1.5 units in the last place, so the sum rounds to the next float.
    let step = b.mul(threshold, 0.75 * f64::from(f32::EPSILON))?;
    let next = b.add(threshold, step)?;
    let limit = b.maximum(next, f64::from(f32::MIN_POSITIVE))?;
    let limit = b.minimum(limit, 1.0)?;
    let Some(sigma) = sigma else { return Ok(limit) };
    let is_soft = b.greater(sigma, 0.0)?;
    b.select(is_soft, 1.0, limit)
}
