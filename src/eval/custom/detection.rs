//! SSD post-processing: decodes boxes against their anchors, and suppresses overlaps.
//!
//! Non-maximum suppression goes through the boxes from the best score down, and keeps each that does not overlap a kept
//! one too much. The *regular* form does that for each class, and then takes the best of all classes. The *fast* form
//! does it once, by each box's best score, and reports the best few classes of every box that it keeps.

use super::{Meter, float_shape, number};
use crate::flexbuffer::Flex;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

/// How many numbers describe a box or an anchor.
const COORDINATES: usize = 4;

/// The runtime's default for `detections_per_class`.
const DEFAULT_DETECTIONS_PER_CLASS: f64 = 100.0;

/// Top, left, bottom, right.
type Corners = [f32; COORDINATES];

struct Options {
    max_detections: usize,
    max_classes_per_detection: usize,
    detections_per_class: usize,
    classes: usize,
    is_regular: bool,
    score_threshold: f32,
    iou_threshold: f32,
    /// What an encoding's y, x, height and width are divided by.
    scales: [f32; COORDINATES],
}

impl Options {
    fn read(options: &Flex) -> Options {
        let per_class = options.get("detections_per_class").number();
        let scale_keys = ["y_scale", "x_scale", "h_scale", "w_scale"];
        Options {
            max_detections: number(options, "max_detections") as usize,
            max_classes_per_detection: number(options, "max_classes_per_detection") as usize,
            detections_per_class: per_class.unwrap_or(DEFAULT_DETECTIONS_PER_CLASS) as usize,
            classes: number(options, "num_classes") as usize,
            is_regular: number(options, "use_regular_nms") != 0.0,
            score_threshold: number(options, "nms_score_threshold") as f32,
            iou_threshold: number(options, "nms_iou_threshold") as f32,
            scales: scale_keys.map(|key| number(options, key) as f32),
        }
    }
}

#[derive(Clone, Copy)]
struct Detection {
    anchor: usize,
    class: usize,
    score: f32,
}

/// What one box that survives suppression reports, best first.
type Report = Vec<Detection>;

/// Gives boxes, classes, scores and the number of detections.
pub fn post_process(
    options: &Flex,
    encodings: &Tensor,
    scores: &Tensor,
    anchors: &Tensor,
    meter: &mut Meter,
) -> Result<Vec<Tensor>> {
    let options = Options::read(options);
    let [batch, count, encoding_len] = float_shape(encodings)?;
    let [_, _, columns] = float_shape(scores)?;
    let shapes_fit = scores.shape() == [1, count, columns]
        && batch == 1
        && float_shape(anchors)? == [count, COORDINATES]
        && encoding_len >= COORDINATES;
    let counts_fit = options.classes > 0
        && options.max_classes_per_detection > 0
        && matches!(columns.checked_sub(options.classes), Some(0 | 1));
    ensure!(
        shapes_fit && counts_fit,
        "its operands do not match its options"
    );

    let slots = meter.admit::<Corners>(
        &[options.max_detections, options.max_classes_per_detection],
        0,
    )?;
    // Each candidate is compared with those that are kept.
    if options.is_regular {
        meter.admit::<Detection>(
            &[count, options.classes],
            options.detections_per_class.min(count),
        )?;
    } else {
        meter.admit::<Detection>(&[count], options.max_detections.min(count))?;
    }

    let boxes = encodings
        .values::<f32>()
        .chunks(encoding_len)
        .zip(anchors.values::<f32>().chunks(COORDINATES))
        .map(|(encoding, anchor)| decode(encoding, anchor, options.scales))
        .collect();
    let candidates = Candidates {
        options: &options,
        boxes,
        scores: &scores.values(),
        columns,
    };

    let reports = if options.is_regular {
        candidates.regular_suppression()
    } else {
        candidates.fast_suppression()
    };
    Ok(to_results(&options, slots, &candidates.boxes, &reports))
}

/// An anchor is a centre and a size. The encoding shifts the one by a share of the size, and scales the other.
fn decode(encoding: &[f32], anchor: &[f32], scales: [f32; COORDINATES]) -> Corners {
    let anchor_height = anchor[2];
    let anchor_width = anchor[3];
    let y = encoding[0] / scales[0] * anchor_height + anchor[0];
    let x = encoding[1] / scales[1] * anchor_width + anchor[1];
    let height = (encoding[2] / scales[2]).exp() * anchor_height;
    let width = (encoding[3] / scales[3]).exp() * anchor_width;
    [
        y - height / 2.0,
        x - width / 2.0,
        y + height / 2.0,
        x + width / 2.0,
    ]
}

/// A box for each anchor, with a score for each class.
struct Candidates<'a> {
    options: &'a Options,
    boxes: Vec<Corners>,
    /// A row of `columns` for each anchor. It may start with a score for the background, which is no class.
    scores: &'a [f32],
    columns: usize,
}

impl Candidates<'_> {
    fn detection(&self, anchor: usize, class: usize) -> Detection {
        let background_columns = self.columns - self.options.classes;
        Detection {
            anchor,
            class,
            score: self.scores[anchor * self.columns + background_columns + class],
        }
    }

    fn ranked_classes(&self, anchor: usize) -> Vec<Detection> {
        best_first((0..self.options.classes).map(|class| self.detection(anchor, class)))
    }

    fn regular_suppression(&self) -> Vec<Report> {
        let mut kept = Vec::new();
        for class in 0..self.options.classes {
            let of_class = (0..self.boxes.len()).map(|anchor| self.detection(anchor, class));
            kept.extend(self.suppress(of_class, self.options.detections_per_class));
        }

        let mut best = best_first(kept);
        best.truncate(self.options.max_detections);
        best.into_iter().map(|detection| vec![detection]).collect()
    }

    fn fast_suppression(&self) -> Vec<Report> {
        let best_classes = (0..self.boxes.len()).map(|anchor| self.ranked_classes(anchor)[0]);

        let mut reports = Vec::new();
        for kept in self.suppress(best_classes, self.options.max_detections) {
            let mut report = self.ranked_classes(kept.anchor);
            report.truncate(self.options.max_classes_per_detection);
            reports.push(report);
        }
        reports
    }

    /// Keeps at most `limit` of `detections`, best first.
    fn suppress(
        &self,
        detections: impl Iterator<Item = Detection>,
        limit: usize,
    ) -> Vec<Detection> {
        let likely = detections.filter(|detection| detection.score >= self.options.score_threshold);

        let mut kept: Vec<Detection> = Vec::new();
        for candidate in best_first(likely) {
            if kept.len() == limit {
                break;
            }
            let own = self.boxes[candidate.anchor];
            let is_apart = |earlier: &Detection| {
                intersection_over_union(self.boxes[earlier.anchor], own)
                    <= self.options.iou_threshold
            };
            if kept.iter().all(is_apart) {
                kept.push(candidate);
            }
        }
        kept
    }
}

fn best_first(detections: impl IntoIterator<Item = Detection>) -> Vec<Detection> {
    let mut sorted: Vec<_> = detections.into_iter().collect();
    sorted.sort_by(|a, b| b.score.total_cmp(&a.score));
    sorted
}

fn intersection_over_union(a: Corners, b: Corners) -> f32 {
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

fn area([top, left, bottom, right]: Corners) -> f32 {
    (bottom - top).max(0.0) * (right - left).max(0.0)
}

/// The results have a fixed number of slots, and those that no report fills are zero.
fn to_results(
    options: &Options,
    slots: usize,
    boxes: &[Corners],
    reports: &[Report],
) -> Vec<Tensor> {
    let per_box = options.max_classes_per_detection;
    let slots_per_report = if options.is_regular { 1 } else { per_box };

    let mut corners = vec![[0f32; COORDINATES]; slots];
    let mut classes = vec![0f32; slots];
    let mut scores = vec![0f32; slots];
    for (rank, report) in reports.iter().enumerate() {
        for (offset, detection) in report.iter().enumerate() {
            let slot = rank * slots_per_report + offset;
            corners[slot] = boxes[detection.anchor];
            classes[slot] = detection.class as f32;
            scores[slot] = detection.score;
        }
    }

    vec![
        Tensor::from_vec(&[1, slots, COORDINATES], corners.concat()),
        Tensor::from_vec(&[1, slots], classes),
        Tensor::from_vec(&[1, slots], scores),
        Tensor::vector(vec![reports.len() as f32]),
    ]
}
