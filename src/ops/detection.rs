//! Non-maximum suppression. The results are always padded with zeros to the requested number.
//!
//! Boxes wait in a queue, best score first. The box in front is compared with those that were chosen since its last
//! turn, and is dropped if any overlaps it too much. Under Soft-NMS (Bodla et al., 2017) a smaller overlap lowers the box's
//! score, and sends it back into the queue. A box whose score has not changed is chosen.

use super::Site;
use super::operands::{check_numbers, check_scalars, single_extent};
use super::row::Row;
use super::shapes::may_equal;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub const BOXES: usize = 0;
const SCORES: usize = 1;
pub const MAX_OUTPUT_SIZE: usize = 2;
const IOU_THRESHOLD: usize = 3;
const SCORE_THRESHOLD: usize = 4;
/// Only V5 has this operand, and only V5 returns scores.
const SOFT_NMS_SIGMA: usize = 5;

pub fn rows() -> Vec<Row> {
    vec![
        suppression(Code::NonMaxSuppressionV4, SCORE_THRESHOLD + 1),
        suppression(Code::NonMaxSuppressionV5, SOFT_NMS_SIGMA + 1),
    ]
}

fn suppression(code: Code, arity: usize) -> Row {
    Row::several(code, arity..=arity, infer)
        .eval_several(eval)
        .data(0..2)
        .int32_operands(&[MAX_OUTPUT_SIZE])
        .dtypes(&[F32])
}

/// The results are the chosen indices, for V5 their scores, and their number.
fn infer(s: &Site) -> Result<Vec<Type>> {
    check_numbers(s)?;
    let [boxes, coordinates] = s.dims_of_rank(BOXES)?;
    let [scores] = s.dims_of_rank(SCORES)?;
    ensure!(
        may_equal(boxes, scores) && may_equal(coordinates, Dim::known(4)),
        "the boxes {} and scores {} must have the shapes [n, 4] and [n]",
        s.ty(BOXES),
        s.ty(SCORES)
    );
    check_scalars(s, MAX_OUTPUT_SIZE..s.arity())?;
    ensure!(
        (IOU_THRESHOLD..s.arity()).all(|operand| s.dtype(operand) == F32),
        "the thresholds must be float32"
    );

    let len = single_extent(s, MAX_OUTPUT_SIZE)?;
    let mut types = vec![Type::new(I32, [len])];
    if s.has(SOFT_NMS_SIGMA) {
        types.push(Type::new(s.dtype(SCORES), [len]));
    }
    types.push(Type::scalar(I32));
    Ok(types)
}

fn eval(s: &Site) -> Result<Vec<Tensor>> {
    let len = s.output_shape()?[0];
    let chosen = select(s, len);

    let mut indices = vec![0; len];
    let mut scores = vec![0.0; len];
    for (place, choice) in chosen.iter().enumerate() {
        indices[place] = choice.index as i32;
        scores[place] = choice.score;
    }

    let mut results = vec![Tensor::vector(indices)];
    if s.has(SOFT_NMS_SIGMA) {
        results.push(Tensor::vector(scores).cast(s.dtype(SCORES)));
    }
    results.push(Tensor::scalar(chosen.len() as i32));
    Ok(results)
}

struct Choice {
    index: usize,
    score: f32,
}

/// A box in the queue. The order of the fields is that of priority: the best score, then the lowest index.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// An integer that sorts as the score does. Unlike `total_cmp`, it takes -0 for 0.
    sort_key: i64,
    index: Reverse<usize>,
    /// How many of the chosen boxes it has already been compared with.
    compared: usize,
}

impl Candidate {
    fn new(index: usize, score: f32, compared: usize) -> Candidate {
        let magnitude = i64::from(score.abs().to_bits());
        Candidate {
            sort_key: if score < 0.0 { -magnitude } else { magnitude },
            index: Reverse(index),
            compared,
        }
    }
}

/// At most `limit` boxes, best first.
fn select(s: &Site, limit: usize) -> Vec<Choice> {
    let number = |operand| s.tensor(operand).values::<f32>()[0];
    let iou_threshold = number(IOU_THRESHOLD);
    let score_threshold = number(SCORE_THRESHOLD);
    let sigma = if s.has(SOFT_NMS_SIGMA) {
        number(SOFT_NMS_SIGMA)
    } else {
        0.0
    };

    let coordinates = s.tensor(BOXES).values::<f32>();
    let (boxes, _) = coordinates.as_chunks::<4>();
    let mut scores = s.tensor(SCORES).values::<f32>().into_owned();
    let mut queue: BinaryHeap<_> = (0..scores.len())
        .filter(|&index| scores[index] > score_threshold)
        .map(|index| Candidate::new(index, scores[index], 0))
        .collect();

    let mut chosen: Vec<Choice> = Vec::new();
    while chosen.len() < limit
        && let Some(candidate) = queue.pop()
    {
        let Reverse(index) = candidate.index;
        // The latest first, as in the kernel, since the order of the factors shows in a soft score.
        let rivals = chosen[candidate.compared..].iter().rev();
        let overlaps =
            rivals.map(|rival| intersection_over_union(boxes[index], boxes[rival.index]));
        let Some(score) = suppress(scores[index], overlaps, iou_threshold, sigma) else {
            continue;
        };

        if score == scores[index] {
            // As in the kernel, a chosen box stays a candidate until it is compared with itself.
            // So one that does not overlap itself, for lack of an area, is chosen again.
            queue.push(Candidate::new(index, score, chosen.len()));
            chosen.push(Choice { index, score });
        } else if score > score_threshold {
            scores[index] = score;
            queue.push(Candidate::new(index, score, chosen.len()));
        }
    }
    chosen
}

/// What a box's overlaps with chosen boxes leave of its score. `None` if one of them drops it.
fn suppress(
    mut score: f32,
    overlaps: impl Iterator<Item = f32>,
    iou_threshold: f32,
    sigma: f32,
) -> Option<f32> {
    for overlap in overlaps {
        let survives = overlap < iou_threshold;
        if !survives {
            return None;
        }
        if sigma > 0.0 {
            score *= libm::expf(-0.5 / sigma * overlap * overlap);
        }
    }
    Some(score)
}

fn intersection_over_union(a: [f32; 4], b: [f32; 4]) -> f32 {
    let a = Rectangle::from_corners(a);
    let b = Rectangle::from_corners(b);
    let shared = a.intersection(b).area();
    if shared > 0.0 {
        shared / (a.area() + b.area() - shared)
    } else {
        0.0
    }
}

#[derive(Clone, Copy)]
struct Rectangle {
    top: f32,
    left: f32,
    bottom: f32,
    right: f32,
}

impl Rectangle {
    /// Either pair of opposite corners may describe a box.
    fn from_corners([y1, x1, y2, x2]: [f32; 4]) -> Rectangle {
        Rectangle {
            top: y1.min(y2),
            left: x1.min(x2),
            bottom: y1.max(y2),
            right: x1.max(x2),
        }
    }

    fn intersection(self, other: Rectangle) -> Rectangle {
        Rectangle {
            top: self.top.max(other.top),
            left: self.left.max(other.left),
            bottom: self.bottom.min(other.bottom),
            right: self.right.min(other.right),
        }
    }

    fn area(self) -> f32 {
        (self.bottom - self.top).max(0.0) * (self.right - self.left).max(0.0)
    }
}
