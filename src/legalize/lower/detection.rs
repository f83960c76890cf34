//! Non-maximum suppression.
//!
//! TFLite's kernel does the hard kind, with `operands` that are changed where it would differ from TensorFlow's. The soft
//! kind is a loop.

mod combined;
mod operands;
mod overlaps;
mod soft;

pub(in crate::legalize) use operands::{ranks, with_area};

use super::prelude::*;
use crate::legalize::registry::structural;
use crate::legalize::{Item, Scope};
use operands::{overlap_limit, ranks_among};

/// The kernel allocates as many results as are asked for, and models say "all" with a huge number.
const MOST_PADDING: i64 = 1 << 16;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("NonMaxSuppression", suppress_v1),
        one("NonMaxSuppressionV2", suppress_v2),
        one("NonMaxSuppressionV3", suppress_v3),
        several("NonMaxSuppressionV4", suppress_v4),
        structural("NonMaxSuppressionV5", suppress_v5),
        structural("CombinedNonMaxSuppression", combined::lower),
        structural("NonMaxSuppressionWithOverlaps", overlaps::lower),
    ]
}

fn suppress_v1(b: &mut Builder, n: &Node) -> Result<Value> {
    let [boxes, scores, most] = n.inputs()?;
    let overlap = n.attr_or("iou_threshold", 0.5f32)?;
    let overlap = b.scalar(DType::F32, overlap.into());
    let any_score = b.scalar(DType::F32, f32::MIN.into());
    chosen_indices(b, [boxes, scores, most, overlap, any_score])
}

fn suppress_v2(b: &mut Builder, n: &Node) -> Result<Value> {
    let [boxes, scores, most, overlap] = n.inputs()?;
    let any_score = b.scalar(DType::F32, f32::MIN.into());
    chosen_indices(b, [boxes, scores, most, overlap, any_score])
}

fn suppress_v3(b: &mut Builder, n: &Node) -> Result<Value> {
    chosen_indices(b, n.inputs()?)
}

/// The one result of the versions before V4, which do not pad it.
fn chosen_indices(b: &mut Builder, operands: [Value; 5]) -> Result<Value> {
    let request = Request::new(b, operands, false)?;
    let [indices, count] = request.suppress_hard(b)?;
    without_padding(b, indices, count)
}

fn suppress_v4(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let operands = n.inputs()?;
    let is_padded = n.flag("pad_to_max_output_size")?;
    let request = Request::new(b, operands, is_padded)?;

    let [mut indices, count] = request.suppress_hard(b)?;
    if !is_padded {
        indices = without_padding(b, indices, count)?;
    }
    Ok(vec![indices, count])
}

/// Also gives the scores, and is soft unless its sigma is zero.
fn suppress_v5(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [boxes, scores, most, overlap, least_score, sigma] = s.tensors(n.items()?)?;
    let is_padded = n.flag("pad_to_max_output_size")?;
    let operands = [boxes, scores, most, overlap, least_score];
    let request = Request::new(&mut s.b, operands, is_padded)?;

    let sigma = s.b.cast(sigma, DType::F32)?;
    let is_hard = s.b.uniform_value(sigma) == Some(0.0);
    let chosen = match (is_hard, is_padded) {
        (true, true) => hard_with_scores(&mut s.b, &request)?,
        (true, false) => hard_with_scores(&mut s.b, &request)?.without_padding(&mut s.b)?,
        (false, true) => soft::suppress(s, &request, sigma)?,
        (false, false) => soft::suppress_among_candidates(s, &request, sigma)?,
    };

    let chosen_scores = s.b.cast(chosen.scores, s.b.dtype(scores))?;
    let results = [chosen.indices, chosen_scores, chosen.count];
    Ok(results.map(Item::Tensor).to_vec())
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
