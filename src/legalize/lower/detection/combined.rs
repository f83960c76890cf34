//! CombinedNonMaxSuppression: a suppression per image and class, and then the best of each image.
//!
//! TFLite's kernel takes one list of boxes, so it is mapped over the images and, within each, over the classes. Its results
//! are padded to one length. TOPK_V2 over all of an image's results then picks the best, and a result's place tells its class.
//!
//! An image has either a set of boxes for each class, or one set that all classes share.

use super::operands::{overlap_limit, with_area};
use crate::compose::windows::pad_spatial;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::repeat::RowMap;
use crate::legalize::{Item, Scope};

const MOST_UNROLLED_IMAGES: i64 = 4;
const MOST_UNROLLED_CLASSES: i64 = 256;

/// The numbers that describe a box.
const COORDINATES: i64 = 4;

pub fn lower(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [boxes, scores, per_class, mut total, overlap, least_score] = s.tensors(n.items()?)?;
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
        let classes = b.dim(scores, 2)?;
        let per_class = b.minimum(per_class, total)?;
        let of_all_classes = b.mul(per_class, classes)?;
        total = b.minimum(total, of_all_classes)?;
    }

    let candidates = Candidates { boxes, scores }.with_a_spare_box(b)?;
    let box_count = b.dim(candidates.scores, 1)?;
    let limits = Limits {
        per_class: b.minimum(per_class, box_count)?,
        overlap: overlap_limit(b, overlap)?,
        least_score,
    };
    let chosen = suppress_batch(s, &candidates, overlap, &limits)?;

    let best = best_of_each_image(&mut s.b, candidates.boxes, &chosen, total)?;
    let [mut boxes, scores, classes, found] =
        padded_results(&mut s.b, &best, chosen.counts, total)?;
    if n.attr_or("clip_boxes", true)? {
        boxes = s.b.clamp(boxes, 0, 1)?;
    }
    Ok([boxes, scores, classes, found].map(Item::Tensor).to_vec())
}

struct Candidates {
    /// By image, box, set and coordinate.
    boxes: Value,
    /// By image, box and class.
    scores: Value,
}

impl Candidates {
    /// Several kernels fail on empty tensors. So where there may be no box, there is one more, which is never chosen.
    fn with_a_spare_box(self, b: &mut Builder) -> Result<Candidates> {
        if b.dims(self.scores)?[1]
            .value()
            .is_some_and(|count| count != 0)
        {
            return Ok(self);
        }
        let one_after = [[b.int(0), b.int(1)]];
        Ok(Candidates {
            boxes: pad_spatial(b, self.boxes, &one_after, 0.0)?,
            scores: pad_spatial(b, self.scores, &one_after, f64::NEG_INFINITY)?,
        })
    }
}

/// The operands that all runs of the kernel share.
struct Limits {
    per_class: Value,
    overlap: Value,
    least_score: Value,
}

impl Limits {
    fn values(&self) -> [Value; 3] {
        [self.per_class, self.overlap, self.least_score]
    }

    fn of(values: &[Value]) -> Result<Limits> {
        let [per_class, overlap, least_score] = values.try_into()?;
        Ok(Limits {
            per_class,
            overlap,
            least_score,
        })
    }
}

/// What the kernel chose, by image and class. The indices and scores have a last axis of slots, not all of them filled.
struct ChosenByClass {
    indices: Value,
    scores: Value,
    counts: Value,
}

fn suppress_batch(
    s: &mut Scope,
    candidates: &Candidates,
    overlap_threshold: Value,
    limits: &Limits,
) -> Result<ChosenByClass> {
    let b = &mut s.b;
    // The sets and classes go before the boxes, to be mapped over.
    let boxes = b.transpose(candidates.boxes, &[0, 2, 1, 3])?;
    let scores = b.transpose(candidates.scores, &[0, 2, 1])?;

    let shape = b.shape(boxes)?;
    let list = b.reshape_to(boxes, &[-1, COORDINATES])?;
    let classes = b.dim(scores, 1)?;
    let list = with_area(b, list, Some(overlap_threshold))?;
    let boxes = b.reshape(list, shape)?;

    let images = RowMap {
        rows: &[boxes, scores],
        fixed: &limits.values(),
        results: &kernel_results(&[classes], limits.per_class),
        most_unrolled: MOST_UNROLLED_IMAGES,
    };
    let results = images.run(s, &suppress_image)?;
    let [indices, scores, counts] = results[..].try_into()?;
    Ok(ChosenByClass {
        indices,
        scores,
        counts,
    })
}

/// The dtypes and extents of the kernel's indices, scores and count, once they are stacked along `leading` axes.
fn kernel_results(leading: &[Value], slots: Value) -> [(DType, Vec<Value>); 3] {
    let list = [leading, &[slots]].concat();
    [
        (DType::I32, list.clone()),
        (DType::F32, list),
        (DType::I32, leading.to_vec()),
    ]
}

fn suppress_image(s: &mut Scope, limits: &[Value], image: &[Value]) -> Result<Vec<Value>> {
    let [boxes, scores] = image.try_into()?;
    let results = kernel_results(&[], Limits::of(limits)?.per_class);

    let shares_boxes = s.b.dims(boxes)?[0].is(1);
    if shares_boxes {
        let boxes = s.b.squeeze(boxes, &[0])?;
        let classes = RowMap {
            rows: &[scores],
            fixed: &[limits, &[boxes]].concat(),
            results: &results,
            most_unrolled: MOST_UNROLLED_CLASSES,
        };
        return classes.run(s, &suppress_shared_boxes);
    }

    let boxes = set_for_each_class(&mut s.b, boxes, scores)?;
    let classes = RowMap {
        rows: &[scores, boxes],
        fixed: limits,
        results: &results,
        most_unrolled: MOST_UNROLLED_CLASSES,
    };
    classes.run(s, &suppress_own_boxes)
}

/// An unknown number of box sets may turn out to be one, which all classes share.
fn set_for_each_class(b: &mut Builder, boxes: Value, scores: Value) -> Result<Value> {
    if b.dims(boxes)?[0] == b.dims(scores)?[0] {
        return Ok(boxes);
    }
    let extents = [b.dim(scores, 0)?, b.dim(scores, 1)?, b.int(COORDINATES)];
    let shape = b.vector(&extents)?;
    b.broadcast_to(boxes, shape)
}

fn suppress_shared_boxes(s: &mut Scope, fixed: &[Value], class: &[Value]) -> Result<Vec<Value>> {
    let [limits @ .., boxes]: [Value; 4] = fixed.try_into()?;
    let [scores] = class.try_into()?;
    emit_kernel(&mut s.b, boxes, scores, &Limits::of(&limits)?)
}

fn suppress_own_boxes(s: &mut Scope, limits: &[Value], class: &[Value]) -> Result<Vec<Value>> {
    let [scores, boxes] = class.try_into()?;
    emit_kernel(&mut s.b, boxes, scores, &Limits::of(limits)?)
}

/// With a sigma of zero, the kernel does hard suppression and also gives the scores.
fn emit_kernel(
    b: &mut Builder,
    boxes: Value,
    scores: Value,
    limits: &Limits,
) -> Result<Vec<Value>> {
    let sigma = b.scalar(DType::F32, 0.0);
    let operands = [
        boxes,
        scores,
        limits.per_class,
        limits.overlap,
        limits.least_score,
        sigma,
    ];
    b.emit_several(Code::NonMaxSuppressionV5, &operands, attrs![])
}

/// A list for each image, best first.
struct Detections {
    boxes: Value,
    scores: Value,
    classes: Value,
    /// The length of the lists.
    len: Value,
}

/// Keeps up to `total` slots of each image, whatever their class. Those that are not filled come last.
fn best_of_each_image(
    b: &mut Builder,
    boxes: Value,
    chosen: &ChosenByClass,
    total: Value,
) -> Result<Detections> {
    let batch = b.dim(chosen.scores, 0)?;
    let class_count = b.dim(chosen.scores, 1)?;
    let per_class = b.dim(chosen.scores, 2)?;

    let is_chosen = is_filled(b, chosen.counts, per_class)?;
    let slots = b.mul(class_count, per_class)?;
    let scores = b.select(is_chosen, chosen.scores, f64::NEG_INFINITY)?;
    let len = b.minimum(total, slots)?;
    let scores = b.reshape_by(scores, &[batch, slots])?;
    let indices = b.reshape_by(chosen.indices, &[batch, slots])?;

    let top = b.emit_several(Code::TopkV2, &[scores, len], attrs![])?;
    let [scores, best_slots] = top[..].try_into()?;
    let classes = b.floor_div(best_slots, per_class)?;
    let indices = gather_per_image(b, indices, best_slots)?;
    Ok(Detections {
        boxes: pick_boxes(b, boxes, indices, classes)?,
        scores,
        classes,
        len,
    })
}

/// Gives the op's results: the boxes, scores and classes of `total` detections per image, of which those that were not
/// found are zeros, and the number found.
fn padded_results(
    b: &mut Builder,
    best: &Detections,
    counts_by_class: Value,
    total: Value,
) -> Result<[Value; 4]> {
    let found = b.reduce(Code::Sum, counts_by_class, &[1], false)?;
    let found = b.minimum(found, total)?;
    let is_found = is_filled(b, found, best.len)?;
    let padding = [b.int(0), b.sub(total, best.len)?];
    let has_box = b.expand_dims(is_found, 2)?;
    let classes = b.cast(best.classes, DType::F32)?;

    let boxes = mask_and_pad(b, best.boxes, has_box, padding)?;
    let scores = mask_and_pad(b, best.scores, is_found, padding)?;
    let classes = mask_and_pad(b, classes, is_found, padding)?;
    Ok([boxes, scores, classes, found])
}

fn mask_and_pad(b: &mut Builder, lists: Value, mask: Value, padding: [Value; 2]) -> Result<Value> {
    let masked = b.select(mask, lists, 0)?;
    pad_spatial(b, masked, &[padding], 0.0)
}

/// Whether each of `len` slots is among the first `counts`.
fn is_filled(b: &mut Builder, counts: Value, len: Value) -> Result<Value> {
    let slots = b.iota(len)?;
    let counts = b.expand_dims(counts, -1)?;
    b.less(slots, counts)
}

/// The box at each of `indices`, from the set of its class.
fn pick_boxes(b: &mut Builder, boxes: Value, mut indices: Value, classes: Value) -> Result<Value> {
    let batch = b.dim(boxes, 0)?;
    let box_count = b.dim(boxes, 1)?;
    let set_count = b.dim(boxes, 2)?;
    if b.fact(set_count).int() != Some(1) {
        let starts = b.mul(indices, set_count)?;
        // The number of sets may still turn out to be one.
        let sets = b.floor_mod(classes, set_count)?;
        indices = b.add(starts, sets)?;
    }

    let extents = [batch, b.mul(box_count, set_count)?, b.int(COORDINATES)];
    let lists = b.reshape_by(boxes, &extents)?;
    gather_per_image(b, lists, indices)
}

fn gather_per_image(b: &mut Builder, lists: Value, indices: Value) -> Result<Value> {
    b.emit(
        Code::Gather,
        &[lists, indices],
        attrs![AXIS = 1, BATCH_DIMS = 1],
    )
}
