//! Non-maximum suppression. The results are always padded with zeros to the requested number.

use super::Site;
use super::row::Row;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::{DType::*, Tensor};
use anyhow::{Result, ensure};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub fn rows() -> Vec<Row> {
    let row = |code, arity| {
        Row::several(code, arity..=arity, infer)
            .eval_several(eval)
            .data(0..2)
            .int32_operands(&[2])
            .dtypes(&[F32])
    };
    vec![
        row(Code::NonMaxSuppressionV4, 5),
        row(Code::NonMaxSuppressionV5, 6),
    ]
}

fn infer(s: &Site) -> Result<Vec<Type>> {
    let ([boxes, corners], [scores]) = (s.dims_of_rank(0)?, s.dims_of_rank(1)?);
    let fits = boxes.merge(scores).is_some() && corners.merge(Dim::known(4)).is_some();
    ensure!(
        fits,
        "the boxes {} and scores {} must have the shapes [n, 4] and [n]",
        s.ty(0),
        s.ty(1)
    );
    (2..s.arity()).try_for_each(|operand| s.dims_of_rank::<0>(operand).map(drop))?;
    ensure!(
        (3..s.arity()).all(|operand| s.dtype(operand) == F32),
        "the thresholds must be float32"
    );
    let most = s.extents(2)?.map_or_else(Dim::fresh, |extents| extents[0]);
    let scores = s.has(5).then(|| Type::new(s.dtype(1), [most]));
    Ok([Type::new(I32, [most])]
        .into_iter()
        .chain(scores)
        .chain([Type::scalar(I32)])
        .collect())
}

fn eval(s: &Site) -> Result<Vec<Tensor>> {
    let most = s.output_shape()?[0];
    let (mut indices, mut scores): (Vec<_>, Vec<_>) = select(s, most)
        .into_iter()
        .map(|(i, x)| (i as i32, x))
        .unzip();
    let count = Tensor::scalar(indices.len() as i32);
    indices.resize(most, 0);
    scores.resize(most, 0.0);
    let scores = s.has(5).then(|| Tensor::vector(scores).cast(s.dtype(1)));
    Ok([Tensor::vector(indices)]
        .into_iter()
        .chain(scores)
        .chain([count])
        .collect())
}

/// The chosen boxes' indices and scores, best first.
fn select(s: &Site, most: usize) -> Vec<(usize, f32)> {
    let number = |operand| {
        if s.has(operand) {
            s.tensor(operand).values::<f32>()[0]
        } else {
            0.0
        }
    };
    let (overlap_limit, least_score, sigma) = (number(3), number(4), number(5));
    let (boxes, mut scores) = (
        s.tensor(0).values::<f32>(),
        s.tensor(1).values::<f32>().into_owned(),
    );
    let boxes = boxes.as_chunks::<4>().0;
    let candidates = (0..scores.len()).filter(|&index| scores[index] > least_score);
    // The last field counts the chosen boxes that the candidate has already been compared with.
    let mut queue: BinaryHeap<_> = candidates
        .map(|index| (sort_key(scores[index]), Reverse(index), 0))
        .collect();
    let mut chosen: Vec<(usize, f32)> = Vec::new();
    while chosen.len() < most
        && let Some((_, Reverse(index), compared)) = queue.pop()
    {
        let mut overlaps = chosen[compared..]
            .iter()
            .rev()
            .map(|&(other, _)| overlap(boxes[index], boxes[other]));
        let decay = |shared: f32| {
            if sigma > 0.0 {
                libm::expf(-0.5 / sigma * shared * shared)
            } else {
                1.0
            }
        };
        match overlaps.try_fold(scores[index], |score, shared| {
            (shared < overlap_limit).then(|| score * decay(shared))
        }) {
            Some(score) if score == scores[index] => {
                // As in the kernel, a chosen box stays a candidate until it is compared with itself.
                queue.push((sort_key(score), Reverse(index), chosen.len()));
                chosen.push((index, score));
            }
            Some(score) if score > least_score => {
                scores[index] = score;
                queue.push((sort_key(score), Reverse(index), chosen.len()));
            }
            _ => {}
        }
    }
    chosen
}

/// An integer that sorts as `score` does.
fn sort_key(score: f32) -> i64 {
    i64::from(score.abs().to_bits()) * if score < 0.0 { -1 } else { 1 }
}

/// Intersection over union. Either pair of opposite corners may describe a box.
fn overlap(a: [f32; 4], b: [f32; 4]) -> f32 {
    let spans =
        |c: [f32; 4]| [0, 1].map(|axis| (c[axis].min(c[axis + 2]), c[axis].max(c[axis + 2])));
    let area = |spans: [(f32, f32); 2]| {
        spans
            .iter()
            .map(|(low, high)| (high - low).max(0.0))
            .product::<f32>()
    };
    let (a, b) = (spans(a), spans(b));
    let shared = area([0, 1].map(|axis| (a[axis].0.max(b[axis].0), a[axis].1.min(b[axis].1))));
    if shared > 0.0 {
        shared / (area(a) + area(b) - shared)
    } else {
        0.0
    }
}
