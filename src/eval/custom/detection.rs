//! SSD post-processing: decodes boxes against their anchors, and suppresses overlaps.

use super::float_shape;
use crate::flexbuffer::Flex;
use crate::tensor::{Tensor, checked_len};
use anyhow::{Result, ensure};

/// Top, left, bottom, right.
type Corners = [f32; 4];

#[derive(Clone, Copy)]
struct Detection {
    anchor: usize,
    class: usize,
    score: f32,
}

pub fn post_process(
    options: &Flex,
    encodings: &Tensor,
    scores: &Tensor,
    anchors: &Tensor,
) -> Result<Vec<Tensor>> {
    let number = |key| options.get(key).number().unwrap_or(0.0);
    let (most, per_box, classes) = (
        number("max_detections") as usize,
        number("max_classes_per_detection") as usize,
        number("num_classes") as usize,
    );
    let ([_, count, coordinates], [_, _, columns]) =
        (float_shape(encodings)?, float_shape(scores)?);
    let shapes_fit = scores.shape() == [1, count, columns]
        && encodings.shape()[0] == 1
        && float_shape(anchors)? == [count, 4]
        && coordinates >= 4;
    ensure!(
        shapes_fit && classes.min(per_box) > 0 && (columns == classes || columns - 1 == classes),
        "its operands do not match its options"
    );

    let scales = ["y_scale", "x_scale", "h_scale", "w_scale"].map(|key| number(key) as f32);
    let (encodings, anchors, scores) = (
        encodings.values::<f32>(),
        anchors.values::<f32>(),
        scores.values::<f32>(),
    );
    let boxes: Vec<_> = encodings
        .chunks(coordinates)
        .zip(anchors.chunks(4))
        .map(|(encoding, anchor)| decode(encoding, anchor, scales))
        .collect();
    let scored = |anchor: usize, class: usize| Detection {
        anchor,
        class,
        score: scores[(anchor + 1) * columns - classes + class],
    };
    let thresholds = [
        number("nms_score_threshold") as f32,
        number("nms_iou_threshold") as f32,
    ];

    // Each inner list is what one surviving box reports.
    let survivors: Vec<Vec<Detection>> = if number("use_regular_nms") != 0.0 {
        let per_class = options
            .get("detections_per_class")
            .number()
            .unwrap_or(100.0) as usize;
        let of_class = |class| {
            suppress(
                (0..count).map(|anchor| scored(anchor, class)),
                &boxes,
                thresholds,
                per_class,
            )
        };
        best_first((0..classes).flat_map(of_class))
            .into_iter()
            .take(most)
            .map(|detection| vec![detection])
            .collect()
    } else {
        let ranked = |anchor| best_first((0..classes).map(|class| scored(anchor, class)));
        let kept = suppress(
            (0..count).map(|anchor| ranked(anchor)[0]),
            &boxes,
            thresholds,
            most,
        );
        kept.into_iter()
            .map(|detection| ranked(detection.anchor).into_iter().take(per_box).collect())
            .collect()
    };
    let slots = checked_len(&[most, per_box, 4])? / 4;
    let (mut corners, mut labels, mut confidences) =
        (vec![[0f32; 4]; slots], vec![0f32; slots], vec![0f32; slots]);
    let stride = if number("use_regular_nms") != 0.0 {
        1
    } else {
        per_box
    };
    for (slot, detection) in survivors
        .iter()
        .enumerate()
        .flat_map(|(rank, reported)| (rank * stride..).zip(reported))
    {
        (corners[slot], labels[slot], confidences[slot]) = (
            boxes[detection.anchor],
            detection.class as f32,
            detection.score,
        );
    }
    Ok(vec![
        Tensor::from_vec(&[1, slots, 4], corners.concat()),
        Tensor::from_vec(&[1, slots], labels),
        Tensor::from_vec(&[1, slots], confidences),
        Tensor::vector(vec![survivors.len() as f32]),
    ])
}

fn decode(encoding: &[f32], anchor: &[f32], scales: [f32; 4]) -> Corners {
    let [y, x] = [0, 1].map(|axis| encoding[axis] / scales[axis] * anchor[axis + 2] + anchor[axis]);
    let [height, width] = [2, 3].map(|axis| (encoding[axis] / scales[axis]).exp() * anchor[axis]);
    [
        y - height / 2.0,
        x - width / 2.0,
        y + height / 2.0,
        x + width / 2.0,
    ]
}

fn best_first(detections: impl Iterator<Item = Detection>) -> Vec<Detection> {
    let mut sorted: Vec<_> = detections.collect();
    sorted.sort_by(|a, b| b.score.total_cmp(&a.score));
    sorted
}

fn suppress(
    candidates: impl Iterator<Item = Detection>,
    boxes: &[Corners],
    [least_score, most_overlap]: [f32; 2],
    most: usize,
) -> Vec<Detection> {
    let mut kept: Vec<Detection> = Vec::new();
    for candidate in best_first(candidates.filter(|candidate| candidate.score >= least_score)) {
        if kept.len() < most
            && kept.iter().all(|earlier| {
                overlap(boxes[earlier.anchor], boxes[candidate.anchor]) <= most_overlap
            })
        {
            kept.push(candidate);
        }
    }
    kept
}

/// Intersection over union.
fn overlap(a: Corners, b: Corners) -> f32 {
    let area =
        |[top, left, bottom, right]: Corners| (bottom - top).max(0.0) * (right - left).max(0.0);
    let shared = area([
        a[0].max(b[0]),
        a[1].max(b[1]),
        a[2].min(b[2]),
        a[3].min(b[3]),
    ]);
    if shared > 0.0 {
        shared / (area(a) + area(b) - shared)
    } else {
        0.0
    }
}
