//! Soft suppression (Bodla et al., "Soft-NMS"), as a loop that takes the best box left and lowers the others' scores.
//!
//! TFLite's kernel cannot do it: it drops a box that coincides with a chosen one, where TensorFlow only lowers its score.
//!
//! TensorFlow updates a score only when the box reaches the head of its queue. That shows with a negative score, which the
//! decay raises: the box waits its turn by its first score. So a box's place is the lesser of its first and its current score.

use super::{Chosen, Request};
use crate::legalize::Scope;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::repeat::repeat;

/// The results are padded with zeros to `request.most`, and all shapes follow from the operands'.
pub fn suppress(s: &mut Scope, request: &Request, sigma: Value) -> Result<Chosen> {
    let fixed = Fixed::new(&mut s.b, request, sigma)?;
    let first = State::first(&mut s.b, &fixed)?;
    let last = repeat(s, &fixed.values(), &first.values(), &goes_on, &choose)?;
    let last = State::of(&last)?;
    Ok(Chosen {
        indices: last.indices,
        scores: last.chosen_scores,
        count: last.count,
    })
}

/// The results are not padded, and the loop gets only the boxes that score high enough.
pub fn suppress_among_candidates(s: &mut Scope, request: &Request, sigma: Value) -> Result<Chosen> {
    let candidates = request.candidates(&mut s.b)?;
    let request = Request {
        boxes: s.b.gather(request.boxes, candidates, 0)?,
        scores: s.b.gather(request.scores, candidates, 0)?,
        ..*request
    };
    let chosen = suppress(s, &request, sigma)?.without_padding(&mut s.b)?;
    Ok(Chosen {
        indices: s.b.gather(candidates, chosen.indices, 0)?,
        ..chosen
    })
}

/// What the loop only reads.
struct Fixed {
    /// The boxes' least and greatest coordinates, with a row for each of the two axes.
    lows: Value,
    highs: Value,
    areas: Value,
    first_scores: Value,
    /// 0, 1, ... for the boxes, and for the places in the results.
    numbers: Value,
    slots: Value,
    most: Value,
    least_score: Value,
    /// A greater overlap strikes a box out. That happens only if sigma turns out to be zero.
    overlap_limit: Value,
    /// A score is multiplied by `exp(rate * overlap²)`.
    rate: Value,
}

impl Fixed {
    fn new(b: &mut Builder, request: &Request, sigma: Value) -> Result<Fixed> {
        let request = request.with_a_spare_box(b)?;
        let coordinates = b.transpose(request.boxes, &[1, 0])?;
        let corners = b.narrow(coordinates, 0, 0, 2)?;
        let opposites = b.narrow(coordinates, 0, 2, 2)?;
        let lows = b.minimum(corners, opposites)?;
        let highs = b.maximum(corners, opposites)?;
        let sides = b.sub(highs, lows)?;
        let count = b.dim(request.scores, 0)?;

        let is_soft = b.greater(sigma, 0.0)?;
        let divisor = b.select(is_soft, sigma, 1.0)?;
        let rate = b.div(-0.5, divisor)?;
        Ok(Fixed {
            lows,
            highs,
            areas: b.reduce(Code::ReduceProd, sides, &[0], false)?,
            first_scores: request.scores,
            numbers: b.iota(count)?,
            slots: b.iota(request.most)?,
            most: request.most,
            least_score: request.least_score,
            overlap_limit: b.select(is_soft, f64::from(f32::MAX), request.overlap)?,
            rate: b.select(is_soft, rate, 0.0)?,
        })
    }

    fn values(&self) -> [Value; 10] {
        [
            self.lows,
            self.highs,
            self.areas,
            self.first_scores,
            self.numbers,
            self.slots,
            self.most,
            self.least_score,
            self.overlap_limit,
            self.rate,
        ]
    }

    fn of(values: &[Value]) -> Result<Fixed> {
        let [
            lows,
            highs,
            areas,
            first_scores,
            numbers,
            slots,
            most,
            least_score,
            overlap_limit,
            rate,
        ] = values.try_into()?;
        Ok(Fixed {
            lows,
            highs,
            areas,
            first_scores,
            numbers,
            slots,
            most,
            least_score,
            overlap_limit,
            rate,
        })
    }

    /// The intersection over union of every box with box `chosen`. It is zero where either has no area.
    fn overlaps(&self, b: &mut Builder, chosen: Value) -> Result<Value> {
        let column = b.vector(&[chosen])?;
        let own_lows = b.gather(self.lows, column, 1)?;
        let own_highs = b.gather(self.highs, column, 1)?;
        let lows = b.maximum(self.lows, own_lows)?;
        let highs = b.minimum(self.highs, own_highs)?;
        let sides = b.sub(highs, lows)?;
        let sides = b.maximum(sides, 0.0)?;
        let shared = b.reduce(Code::ReduceProd, sides, &[0], false)?;

        let own_area = b.gather(self.areas, chosen, 0)?;
        let both = b.add(self.areas, own_area)?;
        let union = b.sub(both, shared)?;
        let union = b.maximum(union, f64::from(f32::MIN_POSITIVE))?;
        b.div(shared, union)
    }
}

/// What each round changes.
struct State {
    count: Value,
    indices: Value,
    chosen_scores: Value,
    /// These two have an element for each box.
    scores: Value,
    is_left: Value,
}

impl State {
    fn first(b: &mut Builder, fixed: &Fixed) -> Result<State> {
        let indices = b.fill_like(fixed.slots, 0.0)?;
        Ok(State {
            count: b.int(0),
            indices,
            chosen_scores: b.cast(indices, DType::F32)?,
            scores: fixed.first_scores,
            is_left: b.greater(fixed.first_scores, fixed.least_score)?,
        })
    }

    fn values(&self) -> [Value; 5] {
        [
            self.count,
            self.indices,
            self.chosen_scores,
            self.scores,
            self.is_left,
        ]
    }

    fn of(values: &[Value]) -> Result<State> {
        let [count, indices, chosen_scores, scores, is_left] = values.try_into()?;
        Ok(State {
            count,
            indices,
            chosen_scores,
            scores,
            is_left,
        })
    }
}

fn goes_on(s: &mut Scope, fixed: &[Value], state: &[Value]) -> Result<Vec<Value>> {
    let fixed = Fixed::of(fixed)?;
    let state = State::of(state)?;
    let has_room = s.b.less(state.count, fixed.most)?;
    let has_more = s.b.reduce(Code::ReduceAny, state.is_left, &[0], false)?;
    Ok(vec![s.b.and(has_room, has_more)?])
}

fn choose(s: &mut Scope, fixed: &[Value], state: &[Value]) -> Result<Vec<Value>> {
    let fixed = Fixed::of(fixed)?;
    let state = State::of(state)?;
    let b = &mut s.b;

    let places = b.minimum(fixed.first_scores, state.scores)?;
    let places = b.select(state.is_left, places, f64::NEG_INFINITY)?;
    let operands = [places, b.int(0)];
    let best = b.emit(Code::ArgMax, &operands, attrs![OUTPUT_TYPE = DType::I32])?;
    let best_score = b.gather(state.scores, best, 0)?;

    let overlaps = fixed.overlaps(b, best)?;
    let exponents = b.mul(overlaps, fixed.rate)?;
    let exponents = b.mul(exponents, overlaps)?;
    let decays = b.exp(exponents)?;
    let scores = b.mul(state.scores, decays)?;

    let is_other = b.not_equal(fixed.numbers, best)?;
    let is_high = b.greater(scores, fixed.least_score)?;
    let mut is_left = b.and(state.is_left, is_other)?;
    is_left = b.and(is_left, is_high)?;
    if b.uniform_value(fixed.overlap_limit) != Some(f32::MAX.into()) {
        let is_apart = b.less_equal(overlaps, fixed.overlap_limit)?;
        is_left = b.and(is_left, is_apart)?;
    }

    let is_next = b.equal(fixed.slots, state.count)?;
    let next = State {
        count: b.add(state.count, 1)?,
        indices: b.select(is_next, best, state.indices)?,
        chosen_scores: b.select(is_next, best_score, state.chosen_scores)?,
        scores,
        is_left,
    };
    Ok(next.values().to_vec())
}
