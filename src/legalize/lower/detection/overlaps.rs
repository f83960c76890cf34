//! NonMaxSuppressionWithOverlaps: a loop that takes the best box left, and strikes out those that overlap it.

use crate::legalize::lower::prelude::*;
use crate::legalize::lower::repeat::repeat;
use crate::legalize::{Item, Scope};

pub fn lower(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [overlaps, scores, most, threshold, least_score] = s.tensors(n.items()?)?;
    let is_close = s.b.greater(overlaps, threshold)?;
    let is_left = s.b.greater(scores, least_score)?;
    let box_count = s.b.dim(scores, 0)?;
    let numbers = s.b.iota(box_count)?;

    let fixed = Fixed {
        most,
        is_close,
        scores,
        numbers,
    };
    let first = State {
        count: s.b.int(0),
        is_left,
        chosen: numbers,
    };
    let last = repeat(s, &fixed.values(), &first.values(), &goes_on, &choose)?;
    let last = State::of(&last)?;

    let begin = s.b.ints(&[0]);
    let size = s.b.vector(&[last.count])?;
    let chosen = s.b.apply(Code::Slice, &[last.chosen, begin, size])?;
    Ok(vec![Item::Tensor(chosen)])
}

/// What the loop only reads.
struct Fixed {
    most: Value,
    /// For each pair of boxes, whether their overlap exceeds the threshold.
    is_close: Value,
    scores: Value,
    /// 0, 1, ... for the boxes, and for the places in the result.
    numbers: Value,
}

impl Fixed {
    fn values(&self) -> [Value; 4] {
        [self.most, self.is_close, self.scores, self.numbers]
    }

    fn of(values: &[Value]) -> Result<Fixed> {
        let [most, is_close, scores, numbers] = values.try_into()?;
        Ok(Fixed {
            most,
            is_close,
            scores,
            numbers,
        })
    }
}

/// What each round changes.
struct State {
    count: Value,
    is_left: Value,
    /// The indices of the boxes chosen, in its first `count` places.
    chosen: Value,
}

impl State {
    fn values(&self) -> [Value; 3] {
        [self.count, self.is_left, self.chosen]
    }

    fn of(values: &[Value]) -> Result<State> {
        let [count, is_left, chosen] = values.try_into()?;
        Ok(State {
            count,
            is_left,
            chosen,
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

    let scores_left = b.select(state.is_left, fixed.scores, f64::NEG_INFINITY)?;
    let axis = b.int(0);
    let best = b.emit(
        Code::ArgMax,
        &[scores_left, axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;

    let is_struck = b.gather(fixed.is_close, best, 1)?;
    let is_other = b.not_equal(fixed.numbers, best)?;
    let is_apart = b.not(is_struck)?;
    let is_left = b.and(state.is_left, is_other)?;

    let is_next = b.equal(fixed.numbers, state.count)?;
    let next = State {
        count: b.add(state.count, 1)?,
        is_left: b.and(is_left, is_apart)?,
        chosen: b.select(is_next, best, state.chosen)?,
    };
    Ok(next.values().to_vec())
}
