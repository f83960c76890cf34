//! Non-maximum suppression.
//!
//! TFLite's kernel does the hard kind, with operands that are changed where it would differ from TensorFlow's: for equal
//! scores, for boxes without area, and for an overlap that equals the threshold. The soft kind is a loop.

mod combined;
mod overlaps;
mod soft;

use super::prelude::*;
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};

/// The kernel allocates as many results as are asked for, and models say "all" with a huge number.
const MOST_PADDING: i64 = 1 << 16;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("NonMaxSuppression", |b, n| {
            let [boxes, scores, most] = n.inputs()?;
            let overlap = b.scalar(DType::F32, n.attr_or("iou_threshold", 0.5f32)?.into());
            let any_score = b.scalar(DType::F32, f32::MIN.into());
            Ok(suppress(b, [boxes, scores, most, overlap, any_score], false)?[0])
        }),
        one("NonMaxSuppressionV2", |b, n| {
            let [boxes, scores, most, overlap] = n.inputs()?;
            let any_score = b.scalar(DType::F32, f32::MIN.into());
            Ok(suppress(b, [boxes, scores, most, overlap, any_score], false)?[0])
        }),
        one("NonMaxSuppressionV3", |b, n| {
            Ok(suppress(b, n.inputs()?, false)?[0])
        }),
        several("NonMaxSuppressionV4", |b, n| {
            Ok(suppress(b, n.inputs()?, n.flag("pad_to_max_output_size")?)?.to_vec())
        }),
        structural("NonMaxSuppressionV5", suppress_with_scores),
        structural("CombinedNonMaxSuppression", combined::lower),
        structural("NonMaxSuppressionWithOverlaps", overlaps::lower),
    ]
}

/// The operands of a suppression, with its floats in float32.
#[derive(Clone, Copy)]
struct Request {
    boxes: Value,
    scores: Value,
    /// The length of the padded results.
    most: Value,
    overlap: Value,
    least_score: Value,
    is_padded: bool,
}

impl Request {
    fn new(b: &mut Builder, operands: [Value; 5], is_padded: bool) -> Result<Request> {
        let [boxes, scores, mut most, overlap, least_score] = operands;
        if !is_padded {
            most = at_most_all(b, most, scores)?;
        }
        Ok(Request {
            boxes: b.cast(boxes, DType::F32)?,
            scores: b.cast(scores, DType::F32)?,
            most,
            overlap: b.cast(overlap, DType::F32)?,
            least_score: b.cast(least_score, DType::F32)?,
            is_padded,
        })
    }

    /// Several kernels fail on empty tensors. So where there may be no box, there is one more, which is never chosen.
    fn with_a_spare_box(&self, b: &mut Builder) -> Result<Request> {
        if b.ty(self.scores).count().is_some_and(|count| count > 0) {
            return Ok(*self);
        }
        let lowest = b.constant(Tensor::vector(vec![f32::NEG_INFINITY]));
        Ok(Request {
            boxes: b.pad(self.boxes, &[[0, 1], [0, 0]])?,
            scores: b.concat(&[self.scores, lowest], 0)?,
            ..*self
        })
    }

    /// The indices of the boxes that score high enough, which are usually few. Their number depends on data, so they are
    /// used only where the shapes of the results do too.
    fn candidates(&self, b: &mut Builder) -> Result<Value> {
        let is_candidate = b.greater(self.scores, self.least_score)?;
        b.true_places(is_candidate, DType::I32)
    }

    /// The chosen indices, padded with zeros, and their number.
    fn suppress_hard(&self, b: &mut Builder) -> Result<[Value; 2]> {
        let ranks = if self.is_padded {
            ranks(b, self.scores, self.least_score)?
        } else {
            let candidates = self.candidates(b)?;
            ranks_among(b, self.scores, candidates)?
        };
        let operands = [
            with_area(b, self.boxes, Some(self.overlap))?,
            ranks,
            self.most,
            overlap_limit(b, self.overlap)?,
            b.scalar(DType::F32, 0.0),
        ];
        let results = b.emit_several(Code::NonMaxSuppressionV4, &operands, attrs![])?;
        Ok([results[0], results[1]])
    }
}

/// The chosen indices, and their number.
fn suppress(b: &mut Builder, operands: [Value; 5], is_padded: bool) -> Result<[Value; 2]> {
    let [indices, count] = Request::new(b, operands, is_padded)?.suppress_hard(b)?;
    if is_padded {
        return Ok([indices, count]);
    }
    Ok([without_padding(b, indices, count)?, count])
}

fn suppress_with_scores(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [operands @ .., sigma] = s.tensors::<6>(n.items()?)?;
    let is_padded = n.flag("pad_to_max_output_size")?;
    let request = Request::new(&mut s.b, operands, is_padded)?;
    let sigma = s.b.cast(sigma, DType::F32)?;
    let is_hard = s.b.uniform_value(sigma) == Some(0.0);
    let chosen = match (is_hard, is_padded) {
        (true, true) => hard_with_scores(&mut s.b, &request)?,
        (true, false) => hard_with_scores(&mut s.b, &request)?.without_padding(&mut s.b)?,
        (false, true) => soft::suppress(s, &request, sigma)?,
        (false, false) => soft::suppress_among_candidates(s, &request, sigma)?,
    };

    let scores = s.b.cast(chosen.scores, s.b.dtype(operands[1]))?;
    Ok([chosen.indices, scores, chosen.count]
        .map(Item::Tensor)
        .to_vec())
}

/// The boxes that a suppression keeps, best first.
struct Chosen {
    indices: Value,
    scores: Value,
    count: Value,
}

impl Chosen {
    fn without_padding(&self, b: &mut Builder) -> Result<Chosen> {
        Ok(Chosen {
            indices: without_padding(b, self.indices, self.count)?,
            scores: without_padding(b, self.scores, self.count)?,
            count: self.count,
        })
    }
}

fn hard_with_scores(b: &mut Builder, request: &Request) -> Result<Chosen> {
    let request = request.with_a_spare_box(b)?;
    let [indices, count] = request.suppress_hard(b)?;
    let scores = b.gather(request.scores, indices, 0)?;
    let slots = b.iota(request.most)?;
    let is_filled = b.less(slots, count)?;
    let scores = b.select(is_filled, scores, 0.0)?;
    Ok(Chosen {
        indices,
        scores,
        count,
    })
}

fn without_padding(b: &mut Builder, list: Value, count: Value) -> Result<Value> {
    let operands = [list, b.ints(&[0]), b.reshape_to(count, &[1])?];
    b.apply(Code::Slice, &operands)
}

fn at_most_all(b: &mut Builder, most: Value, scores: Value) -> Result<Value> {
    if b.fact(most).int().is_some_and(|most| most <= MOST_PADDING) {
        return Ok(most);
    }
    let all = b.dim(scores, 0)?;
    b.minimum(most, all)
}

/// Scores in the same order, of which no two are equal: positive for those above `least_score`, and zero for the others.
///
/// Of equal scores TensorFlow takes the first, and so does TOPK_V2. The suppression kernel takes any.
pub(in crate::legalize) fn ranks(
    b: &mut Builder,
    scores: Value,
    least_score: Value,
) -> Result<Value> {
    let is_candidate = b.greater(scores, least_score)?;
    // A NaN would upset the sorting.
    let comparable = b.select(is_candidate, scores, least_score)?;
    let order = best_first(b, comparable)?;
    let ranks = count_down_along(b, order, scores)?;
    let ranks = b.select(is_candidate, ranks, 0)?;
    b.cast(ranks, DType::F32)
}

/// The same as [`ranks`], but only the `candidates` are sorted.
fn ranks_among(b: &mut Builder, scores: Value, candidates: Value) -> Result<Value> {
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
pub(in crate::legalize) fn with_area(
    b: &mut Builder,
    boxes: Value,
    threshold: Option<Value>,
) -> Result<Value> {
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
    let mut is_swapped = b.equal(areas, 0.0)?;
    if let Some(threshold) = threshold {
        let keeps_all = b.greater_equal(threshold, 1.0)?;
        if b.uniform_value(keeps_all) != Some(0.0) {
            is_swapped = b.or(is_swapped, keeps_all)?;
        }
    }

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
    b.select(is_swapped, stand_ins, boxes)
}

/// TFLite drops a box whose overlap reaches the limit. TensorFlow drops one that exceeds it.
///
/// The limit cannot pass 1: only its overlap with itself keeps the kernel from choosing a box again.
fn overlap_limit(b: &mut Builder, threshold: Value) -> Result<Value> {
    let threshold = b.cast(threshold, DType::F32)?;
    // This is from 0.75 to 1.5 units in the last place, so the sum rounds to the next float.
    let step = b.mul(threshold, 0.75 * f64::from(f32::EPSILON))?;
    let next = b.add(threshold, step)?;
    let limit = b.maximum(next, f64::from(f32::MIN_POSITIVE))?;
    b.minimum(limit, 1.0)
}
