//! NonMaxSuppressionWithOverlaps: a loop that takes the best box left, and strikes out those that overlap it.

use crate::legalize::lower::prelude::*;
use crate::legalize::lower::repeat::repeat;
use crate::legalize::{Item, Scope};

pub fn lower(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [overlaps, scores, most, threshold, least_score] = s.tensors(n.items()?)?;
    let b = &mut s.b;
    let (is_close, is_left, len) = (
        b.greater(overlaps, threshold)?,
        b.greater(scores, least_score)?,
        b.dim(scores, 0)?,
    );
    let numbers = b.iota(len)?;
    let state = [b.int(0), is_left, numbers];
    let state = repeat(
        s,
        &[most, is_close, scores, numbers],
        &state,
        &goes_on,
        &choose,
    )?;
    let operands = [state[2], s.b.ints(&[0]), s.b.vector(&state[..1])?];
    Ok(vec![Item::Tensor(s.b.apply(Code::Slice, &operands)?)])
}

fn goes_on(s: &mut Scope, fixed: &[Value], state: &[Value]) -> Result<Vec<Value>> {
    let (has_room, has_more) = (
        s.b.less(state[0], fixed[0])?,
        s.b.reduce(Code::ReduceAny, state[1], &[0], false)?,
    );
    Ok(vec![s.b.and(has_room, has_more)?])
}

fn choose(s: &mut Scope, fixed: &[Value], state: &[Value]) -> Result<Vec<Value>> {
    let (b, [_, is_close, scores, numbers], [count, is_left, chosen]) =
        (&mut s.b, fixed.try_into()?, state.try_into()?);
    let operands = [b.select(is_left, scores, f64::NEG_INFINITY)?, b.int(0)];
    let best = b.emit(Code::ArgMax, &operands, attrs![OUTPUT_TYPE = DType::I32])?;
    let (is_struck, is_other) = (b.gather(is_close, best, 1)?, b.not_equal(numbers, best)?);
    let (is_clear, is_left, is_next) = (
        b.not(is_struck)?,
        b.and(is_left, is_other)?,
        b.equal(numbers, count)?,
    );
    Ok(vec![
        b.add(count, 1)?,
        b.and(is_left, is_clear)?,
        b.select(is_next, best, chosen)?,
    ])
}
