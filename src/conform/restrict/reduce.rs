//! Reductions, scans and normalizations.

use super::axes::{around_axis, numbers_along, volume};
use super::{MOST_PAIRS, one, part, reshaped, shaped_as, sizes};
use crate::conform::rank::axis_indices;
use crate::conform::{Replacement, expand};
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Limit, axis_index};
use crate::schema::Code;
use crate::schema::keys::{BETA, EXCLUSIVE, REVERSE};
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// What L2_NORMALIZATION raises a smaller sum of squares to.
const LEAST_SQUARED_NORM: f64 = 1e-12;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Softmax | Code::LogSoftmax | Code::L2Normalization
            if matches!(limit, Limit::Rank(_)) =>
        {
            normalize_as_matrix(b, op)?
        }
        Code::Softmax if op.attrs.get(BETA) != 1.0 => {
            let scaled = b.mul(x, f64::from(op.attrs.get(BETA)))?;
            b.emit(op.code, &[scaled], attrs![BETA = 1.0])?
        }
        Code::LogSoftmax => log_softmax(b, x)?,
        Code::L2Normalization => l2_normalize(b, x)?,
        Code::ReduceAny => by_de_morgan(b, op, Code::ReduceAll)?,
        Code::ReduceAll => by_de_morgan(b, op, Code::ReduceAny)?,
        Code::ArgMax | Code::ArgMin if b.dtype(x) == DType::I32 => {
            // The expansion for int64 serves any dtype that can be reduced and compared.
            return expand::expand(b, op, Limit::DType(DType::I64));
        }
        Code::Mean => mean(b, op)?,
        Code::Cumsum => running_sum(b, op)?,
        Code::TopkV2 if b.fact(op.inputs[1]).int() == Some(1) => return top_one(b, op).map(Some),
        Code::TopkV2 => return top_k_by_ranking(b, op).map(Some),
        _ => return Ok(None),
    })
}

/// For an op that works along the last axis.
fn normalize_as_matrix(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let width = sizes(b, x)?.pop().unwrap_or(1);
    let rows = b.reshape_to(x, &[-1, width])?;
    let normalized = b.emit(op.code, &[rows], op.attrs.clone())?;
    shaped_as(b, normalized, x)
}

fn log_softmax(b: &mut Builder, x: Value) -> Result<Value> {
    // With the largest element subtracted, no exponential overflows.
    let largest = b.reduce(Code::ReduceMax, x, &[-1], true)?;
    let shifted = b.sub(x, largest)?;

    let terms = b.exp(shifted)?;
    let total = b.reduce(Code::Sum, terms, &[-1], true)?;
    let log_total = b.log(total)?;
    b.sub(shifted, log_total)
}

fn l2_normalize(b: &mut Builder, x: Value) -> Result<Value> {
    let squares = b.square(x)?;
    let sum = b.reduce(Code::Sum, squares, &[-1], true)?;
    let sum = b.maximum(sum, LEAST_SQUARED_NORM)?;
    let scale = b.rsqrt(sum)?;
    b.mul(x, scale)
}

/// `any(x) = not all(not x)`, and the reverse.
fn by_de_morgan(b: &mut Builder, op: &Op, dual: Code) -> Result<Value> {
    let negated = b.not(op.inputs[0])?;
    let reduced = b.emit(dual, &[negated, op.inputs[1]], op.attrs.clone())?;
    b.not(reduced)
}

/// In ascending order, each once.
fn reduced_axes(b: &Builder, op: &Op) -> Result<Vec<usize>> {
    let rank = b.rank(op.inputs[0])?;
    let mut axes = axis_indices(&b.known_ints(op.inputs[1], "the axes")?, rank)?;
    axes.sort_unstable();
    axes.dedup();
    Ok(axes)
}

fn mean(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.inputs[0])?;
    let axes = reduced_axes(b, op)?;
    let count: i64 = axes.iter().map(|&axis| shape[axis]).product();
    ensure!(count > 0, "there is nothing to average");

    let sum = b.emit(Code::Sum, &op.inputs, op.attrs.clone())?;
    if b.dtype(sum).is_float() {
        b.mul(sum, 1.0 / count as f64)
    } else {
        b.div(sum, count)
    }
}

/// A reduction as elementwise ops, one axis after another.
pub fn by_halving(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    let combine = match op.code {
        Code::Sum => Code::Add,
        Code::ReduceProd => Code::Mul,
        Code::ReduceMax => Code::Maximum,
        Code::ReduceMin => Code::Minimum,
        Code::ReduceAll => Code::LogicalAnd,
        Code::ReduceAny => Code::LogicalOr,
        _ => return Ok(None),
    };
    let mut x = op.inputs[0];
    let mut shape = sizes(b, x)?;
    ensure!(!shape.contains(&0), "there is nothing to reduce");

    for axis in reduced_axes(b, op)? {
        let view = reshaped(b, x, &around_axis(&shape, axis))?;
        x = halve_middle_axis(b, view, shape[axis], combine)?;
        shape[axis] = 1;
    }
    one(shaped_as(b, x, op.output())?)
}

/// Combines one half of the axis with the other until one element is left. An odd one out joins at the end.
fn halve_middle_axis(b: &mut Builder, mut x: Value, mut len: i64, combine: Code) -> Result<Value> {
    let mut left_over = Vec::new();
    while len > 1 {
        if len % 2 == 1 {
            left_over.push(part(b, x, 1, len - 1, 1)?);
        }
        len /= 2;
        let halves = [part(b, x, 1, 0, len)?, part(b, x, 1, len, len)?];
        x = b.apply(combine, &halves)?;
    }

    for rest in left_over {
        x = b.apply(combine, &[x, rest])?;
    }
    Ok(x)
}

/// Hillis and Steele's scan: adds ever more distant copies, each step doubling the span that an element covers.
fn running_sum(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.inputs[0])?;
    let axis = axis_index(b.known_int(op.inputs[1], "the axis")?, shape.len())?;
    let len = shape[axis];
    let shift = if op.attrs.get(REVERSE) {
        shift_to_start
    } else {
        shift_to_end
    };

    let mut x = reshaped(b, op.inputs[0], &around_axis(&shape, axis))?;
    if op.attrs.get(EXCLUSIVE) {
        x = shift(b, x, len, 1)?;
    }

    let mut span = 1;
    while span < len {
        let earlier = shift(b, x, len, span)?;
        x = b.add(x, earlier)?;
        span *= 2;
    }
    shaped_as(b, x, op.output())
}

/// Along the middle one of three axes, which is `len` long. Zeros move in.
fn shift_to_end(b: &mut Builder, x: Value, len: i64, distance: i64) -> Result<Value> {
    let kept = part(b, x, 1, 0, len - distance)?;
    b.pad(kept, &[[0, 0], [distance, 0], [0, 0]])
}

fn shift_to_start(b: &mut Builder, x: Value, len: i64, distance: i64) -> Result<Value> {
    let kept = part(b, x, 1, distance, len - distance)?;
    b.pad(kept, &[[0, 0], [0, distance], [0, 0]])
}

fn top_one(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let x = op.inputs[0];
    let old_indices = op.outputs[1];

    let last_axis = b.int(-1);
    let indices = b.emit(
        Code::ArgMax,
        &[x, last_axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;
    let indices = shaped_as(b, indices, old_indices)?;
    let values = b.reduce(Code::ReduceMax, x, &[-1], true)?;
    let indices = b.cast(indices, b.dtype(old_indices))?;
    Ok(vec![values, indices])
}

/// An element's rank is the number of elements that beat it. Result `i` is the one element of rank `i`, found by
/// masking the others and summing.
fn top_k_by_ranking(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let shape = sizes(b, op.inputs[0])?;
    let k = b.known_int(op.inputs[1], "k")?;
    let len = shape[shape.len() - 1];
    ensure!(
        volume(&shape).saturating_mul(len) <= MOST_PAIRS,
        "it would take too much memory"
    );

    let x = b.reshape_to(op.inputs[0], &[-1, 1, len])?;
    let rival = b.reshape_to(op.inputs[0], &[-1, len, 1])?;
    let place = numbers_along(b, 2, len)?;
    let rival_place = numbers_along(b, 1, len)?;

    let is_earlier = b.less(rival_place, place)?;
    let is_tie = b.equal(rival, x)?;
    let is_greater = b.greater(rival, x)?;
    let wins_tie = b.and(is_earlier, is_tie)?;
    let beats = b.or(is_greater, wins_tie)?;
    let defeats = b.cast(beats, DType::F32)?;
    let ranks = b.reduce(Code::Sum, defeats, &[1], true)?;

    let is_wanted = match_ranks(b, ranks, k)?;
    let place = b.cast(place, DType::F32)?;
    let values = pick_by_mask(b, is_wanted, x, op.outputs[0])?;
    let indices = pick_by_mask(b, is_wanted, place, op.outputs[1])?;
    Ok(vec![values, indices])
}

/// A mask of `[rows, k, len]`, whose row `i` marks the element of rank `i`.
fn match_ranks(b: &mut Builder, ranks: Value, k: i64) -> Result<Value> {
    let wanted = numbers_along(b, 1, k)?;
    let wanted = b.cast(wanted, DType::F32)?;

    // Not an equality: a quantized sum may be a step off.
    let low = b.sub(wanted, 0.5)?;
    let high = b.add(wanted, 0.5)?;
    let is_above_low = b.greater(ranks, low)?;
    let is_below_high = b.less(ranks, high)?;
    b.and(is_above_low, is_below_high)
}

/// The one choice that the mask marks along its last axis, in the shape and dtype of `like`.
fn pick_by_mask(b: &mut Builder, mask: Value, choices: Value, like: Value) -> Result<Value> {
    let alone = b.select(mask, choices, 0.0)?;
    let picked = b.reduce(Code::Sum, alone, &[2], false)?;
    let picked = shaped_as(b, picked, like)?;
    b.cast(picked, b.dtype(like))
}
