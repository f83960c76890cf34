//! CombinedNonMaxSuppression: a suppression per image and class, and then the best of each image.

use super::{overlap_limit, with_area};
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::repeat::RowMap;
use crate::legalize::lower::windows::pad_spatial;
use crate::legalize::{Item, Scope};

const MOST_UNROLLED_IMAGES: i64 = 4;
const MOST_UNROLLED_CLASSES: i64 = 256;

pub fn lower(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [
        mut boxes,
        mut scores,
        per_class,
        mut total,
        overlap,
        least_score,
    ] = s.tensors(n.items()?)?;
    let b = &mut s.b;
    ensure!(
        b.rank(boxes)? == 4 && b.rank(scores)? == 3,
        "the boxes must have four axes, and the scores three"
    );
    let is_positive = |size| b.fact(size).int().is_none_or(|size| size > 0);
    ensure!(
        is_positive(per_class) && is_positive(total),
        "the numbers of results must be positive"
    );
    if n.flag("pad_per_class")? {
        let (classes, per_class) = (b.dim(scores, 2)?, b.minimum(per_class, total)?);
        let all = b.mul(per_class, classes)?;
        total = b.minimum(total, all)?;
    }
    if b.dims(scores)?[1].value().is_none_or(|count| count == 0) {
        // Several kernels fail on empty tensors, so there is one more box, which is never chosen.
        let margins = [[b.int(0), b.int(1)]];
        (boxes, scores) = (
            pad_spatial(b, boxes, &margins, 0.0)?,
            pad_spatial(b, scores, &margins, f64::NEG_INFINITY)?,
        );
    }
    let candidates = b.dim(scores, 1)?;
    let limits = [
        b.minimum(per_class, candidates)?,
        overlap_limit(b, overlap)?,
        least_score,
    ];
    let chosen = suppress_each(s, boxes, scores, overlap, limits)?;
    let mut results = best(&mut s.b, boxes, [chosen[0], chosen[1], chosen[2]], total)?;
    if n.attr_or("clip_boxes", true)? {
        results[0] = s.b.clamp(results[0], 0, 1)?;
    }
    Ok(results.map(Item::Tensor).to_vec())
}

/// By image and class: the chosen boxes' indices, their scores, and their number.
fn suppress_each(
    s: &mut Scope,
    boxes: Value,
    scores: Value,
    overlap: Value,
    limits: [Value; 3],
) -> Result<Vec<Value>> {
    let b = &mut s.b;
    let (boxes, scores) = (
        b.transpose(boxes, &[0, 2, 1, 3])?,
        b.transpose(scores, &[0, 2, 1])?,
    );
    let (shape, list, classes) = (
        b.shape(boxes)?,
        b.reshape_to(boxes, &[-1, 4])?,
        b.dim(scores, 1)?,
    );
    let list = with_area(b, list, Some(overlap))?;
    let boxes = b.reshape(list, shape)?;
    let results = |extents: &[Value]| {
        let lists = extents.to_vec();
        [
            (DType::I32, lists.clone()),
            (DType::F32, lists),
            (DType::I32, extents[..extents.len() - 1].to_vec()),
        ]
    };
    let images = RowMap {
        rows: &[boxes, scores],
        fixed: &limits,
        results: &results(&[classes, limits[0]]),
        most_unrolled: MOST_UNROLLED_IMAGES,
    };
    images.run(s, &|s, limits, image| {
        let (rows, fixed) = if s.b.dims(image[0])?[0].is(1) {
            (
                vec![image[1]],
                [limits, &[s.b.squeeze(image[0], &[0])?]].concat(),
            )
        } else {
            (
                vec![image[1], for_each_class(&mut s.b, image[0], image[1])?],
                limits.to_vec(),
            )
        };
        let classes = RowMap {
            rows: &rows,
            fixed: &fixed,
            results: &results(&limits[..1]),
            most_unrolled: MOST_UNROLLED_CLASSES,
        };
        classes.run(s, &|s, fixed, class| {
            let (boxes, hard) = (
                *class.get(1).unwrap_or_else(|| &fixed[3]),
                s.b.scalar(DType::F32, 0.0),
            );
            s.b.emit_several(
                Code::NonMaxSuppressionV5,
                &[boxes, class[0], fixed[0], fixed[1], fixed[2], hard],
                attrs![],
            )
        })
    })
}

/// An unknown number of box sets may turn out to be one, which all classes share.
fn for_each_class(b: &mut Builder, boxes: Value, scores: Value) -> Result<Value> {
    if b.dims(boxes)?[0] == b.dims(scores)?[0] {
        return Ok(boxes);
    }
    let extents = [b.dim(scores, 0)?, b.dim(scores, 1)?, b.int(4)];
    let shape = b.vector(&extents)?;
    b.broadcast_to(boxes, shape)
}

/// Whether each of `len` slots is among the first `counts`.
fn is_filled(b: &mut Builder, counts: Value, len: Value) -> Result<Value> {
    let (slots, counts) = (b.iota(len)?, b.expand_dims(counts, -1)?);
    b.less(slots, counts)
}

/// The boxes, scores and classes of each image's best `total`, padded with zeros, and their number.
fn best(
    b: &mut Builder,
    boxes: Value,
    [indices, scores, counts]: [Value; 3],
    total: Value,
) -> Result<[Value; 4]> {
    let (batch, classes, per_class) = (b.dim(scores, 0)?, b.dim(scores, 1)?, b.dim(scores, 2)?);
    let (is_chosen, slots) = (is_filled(b, counts, per_class)?, b.mul(classes, per_class)?);
    let (scores, kept) = (
        b.select(is_chosen, scores, f64::NEG_INFINITY)?,
        b.minimum(total, slots)?,
    );
    let (scores, indices) = (
        b.reshape_by(scores, &[batch, slots])?,
        b.reshape_by(indices, &[batch, slots])?,
    );
    let top = b.emit_several(Code::TopkV2, &[scores, kept], attrs![])?;
    let class = b.floor_div(top[1], per_class)?;
    let indices = b.emit(
        Code::Gather,
        &[indices, top[1]],
        attrs![AXIS = 1, BATCH_DIMS = 1],
    )?;
    let boxes = pick_boxes(b, boxes, indices, class)?;

    let found = b.reduce(Code::Sum, counts, &[1], false)?;
    let found = b.minimum(found, total)?;
    let (is_found, margins) = (is_filled(b, found, kept)?, [b.int(0), b.sub(total, kept)?]);
    let (has_box, class) = (b.expand_dims(is_found, 2)?, b.cast(class, DType::F32)?);
    let mut padded = |mask, x| {
        b.select(mask, x, 0)
            .and_then(|x| pad_spatial(b, x, &[margins], 0.0))
    };
    Ok([
        padded(has_box, boxes)?,
        padded(is_found, top[0])?,
        padded(is_found, class)?,
        found,
    ])
}

fn pick_boxes(b: &mut Builder, boxes: Value, mut indices: Value, class: Value) -> Result<Value> {
    let (batch, candidates, sets) = (b.dim(boxes, 0)?, b.dim(boxes, 1)?, b.dim(boxes, 2)?);
    if b.fact(sets).int() != Some(1) {
        let (starts, set) = (b.mul(indices, sets)?, b.floor_mod(class, sets)?);
        indices = b.add(starts, set)?;
    }
    let extents = [batch, b.mul(candidates, sets)?, b.int(4)];
    let lists = b.reshape_by(boxes, &extents)?;
    b.emit(
        Code::Gather,
        &[lists, indices],
        attrs![AXIS = 1, BATCH_DIMS = 1],
    )
}
