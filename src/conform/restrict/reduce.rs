//! Reductions, scans and normalizations.

use super::{MOST_PAIRS, one, part, reshaped, shaped_as, sizes};
use crate::conform::Replacement;
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Limit, axis_index};
use crate::schema::Code;
use crate::schema::keys::{BETA, EXCLUSIVE, REVERSE};
use crate::target::Lack;
use crate::tensor::DType;
use anyhow::{Result, ensure};

pub fn expand(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Softmax | Code::LogSoftmax | Code::L2Normalization
            if matches!(lack, Lack::Rank(_)) =>
        {
            let width = sizes(b, x)?.pop().unwrap_or(1);
            let rows = b
                .reshape_to(x, &[-1, width])
                .and_then(|rows| b.emit(op.code, &[rows], op.attrs.clone()))?;
            shaped_as(b, rows, x)?
        }
        Code::Softmax if op.attrs.get(BETA) != 1.0 => {
            let scaled = b.mul(x, f64::from(op.attrs.get(BETA)))?;
            b.emit(op.code, &[scaled], attrs![BETA = 1.0])?
        }
        Code::LogSoftmax => log_softmax(b, x)?,
        Code::L2Normalization => {
            let sum = b
                .square(x)
                .and_then(|squares| b.reduce(Code::Sum, squares, &[-1], true))?;
            b.maximum(sum, 1e-12)
                .and_then(|sum| b.rsqrt(sum))
                .and_then(|scale| b.mul(x, scale))?
        }
        Code::ReduceAny | Code::ReduceAll => {
            let other = if op.code == Code::ReduceAny {
                Code::ReduceAll
            } else {
                Code::ReduceAny
            };
            b.not(x)
                .and_then(|x| b.emit(other, &[x, op.inputs[1]], op.attrs.clone()))
                .and_then(|x| b.not(x))?
        }
        Code::ArgMax | Code::ArgMin if b.dtype(x) == DType::I32 => {
            return crate::conform::expand::expand(b, op, Limit::DType(DType::I64));
        }
        Code::Mean => mean(b, op)?,
        Code::Cumsum => running_sum(b, op)?,
        Code::TopkV2 if b.fact(op.inputs[1]).int() == Some(1) => return largest(b, op).map(Some),
        Code::TopkV2 => return by_ranking(b, op).map(Some),
        _ => return Ok(None),
    })
}

fn log_softmax(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b
        .reduce(Code::ReduceMax, x, &[-1], true)
        .and_then(|most| b.sub(x, most))?;
    let total = b
        .exp(shifted)
        .and_then(|terms| b.reduce(Code::Sum, terms, &[-1], true))?;
    b.log(total).and_then(|offset| b.sub(shifted, offset))
}

fn reduced_axes(b: &Builder, op: &Op) -> Result<Vec<usize>> {
    let (rank, axes) = (
        b.rank(op.inputs[0])?,
        b.known_ints(op.inputs[1], "the axes")?,
    );
    let mut axes: Vec<_> = axes
        .into_iter()
        .map(|axis| axis_index(axis, rank))
        .collect::<Result<_>>()?;
    axes.sort_unstable();
    axes.dedup();
    Ok(axes)
}

fn mean(b: &mut Builder, op: &Op) -> Result<Value> {
    let own = sizes(b, op.inputs[0])?;
    let count: i64 = reduced_axes(b, op)?
        .into_iter()
        .map(|axis| own[axis])
        .product();
    ensure!(count > 0, "there is nothing to average");
    let sum = b.emit(Code::Sum, &op.inputs, op.attrs.clone())?;
    if b.dtype(sum).is_float() {
        b.mul(sum, 1.0 / count as f64)
    } else {
        b.div(sum, count)
    }
}

/// Combines one half of an axis with the other until one element is left.
pub fn by_halving(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    let combine = match op.code {
        Code::Sum => Code::Add,
        Code::ReduceProd => Code::Mul,
        Code::ReduceMax => Code::Maximum,
        Code::ReduceMin => Code::Minimum,
        Code::ReduceAll => Code::LogicalAnd,
        Code::ReduceAny => Code::LogicalOr,
        _ => return Ok(None),
    };
    let (mut x, mut own) = (op.inputs[0], sizes(b, op.inputs[0])?);
    ensure!(!own.contains(&0), "there is nothing to reduce");
    for axis in reduced_axes(b, op)? {
        let mut len = std::mem::replace(&mut own[axis], 1);
        x = reshaped(
            b,
            x,
            &[
                own[..axis].iter().product(),
                len,
                own[axis + 1..].iter().product(),
            ],
        )?;
        let mut left_over = Vec::new();
        while len > 1 {
            if len % 2 == 1 {
                left_over.push(part(b, x, 1, len - 1, 1)?);
            }
            len /= 2;
            let halves = [part(b, x, 1, 0, len)?, part(b, x, 1, len, len)?];
            x = b.apply(combine, &halves)?;
        }
        x = left_over
            .into_iter()
            .try_fold(x, |x, rest| b.apply(combine, &[x, rest]))?;
    }
    one(shaped_as(b, x, op.output())?)
}

/// Adds ever more distant copies, each step doubling the span that an element covers.
fn running_sum(b: &mut Builder, op: &Op) -> Result<Value> {
    let own = sizes(b, op.inputs[0])?;
    let axis = axis_index(b.known_int(op.inputs[1], "the axis")?, own.len())?;
    let (len, is_reversed) = (own[axis], op.attrs.get(REVERSE));
    let mut x = reshaped(
        b,
        op.inputs[0],
        &[
            own[..axis].iter().product(),
            len,
            own[axis + 1..].iter().product(),
        ],
    )?;
    let shifted = |b: &mut Builder, x, by: i64| {
        let kept = part(b, x, 1, if is_reversed { by } else { 0 }, len - by)?;
        b.pad(
            kept,
            &[[0, 0], if is_reversed { [0, by] } else { [by, 0] }, [0, 0]],
        )
    };
    if op.attrs.get(EXCLUSIVE) {
        x = shifted(b, x, 1)?;
    }
    for by in std::iter::successors(Some(1), |by| Some(by * 2)).take_while(|&by| by < len) {
        x = shifted(b, x, by).and_then(|earlier| b.add(x, earlier))?;
    }
    shaped_as(b, x, op.output())
}

fn largest(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let (x, last) = (op.inputs[0], b.int(-1));
    let place = b.emit(Code::ArgMax, &[x, last], attrs![OUTPUT_TYPE = DType::I32])?;
    let place = shaped_as(b, place, op.outputs[1])?;
    Ok(vec![
        b.reduce(Code::ReduceMax, x, &[-1], true)?,
        b.cast(place, b.dtype(op.outputs[1]))?,
    ])
}

/// An element's place in the order is the number of elements that beat it.
fn by_ranking(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let (own, k) = (sizes(b, op.inputs[0])?, b.known_int(op.inputs[1], "k")?);
    let (len, count) = (own[own.len() - 1], own.iter().product::<i64>());
    ensure!(
        count.saturating_mul(len) <= MOST_PAIRS,
        "it would take too much memory"
    );
    let (x, rival) = (
        b.reshape_to(op.inputs[0], &[-1, 1, len])?,
        b.reshape_to(op.inputs[0], &[-1, len, 1])?,
    );
    let numbers: Vec<_> = (0..len).collect();
    let (place, rival_place) = (
        b.indices(&[1, 1, len as usize], &numbers),
        b.indices(&[1, len as usize, 1], &numbers),
    );
    let (is_earlier, is_level) = (b.less(rival_place, place)?, b.equal(rival, x)?);
    let (is_above, wins_tie) = (b.greater(rival, x)?, b.and(is_earlier, is_level)?);
    let defeats = b
        .or(is_above, wins_tie)
        .and_then(|beats| b.cast(beats, DType::F32))?;
    let (ranks, wanted) = (
        b.reduce(Code::Sum, defeats, &[1], true)?,
        b.indices(&[1, k as usize, 1], &numbers[..k as usize]),
    );
    // Not an equality: a quantized sum may be a step off.
    let wanted = b.cast(wanted, DType::F32)?;
    let (below, above) = (b.sub(wanted, 0.5)?, b.add(wanted, 0.5)?);
    let (is_past, is_short) = (b.greater(ranks, below)?, b.less(ranks, above)?);
    let is_wanted = b.and(is_past, is_short)?;
    let picked = [x, b.cast(place, DType::F32)?]
        .into_iter()
        .zip(&op.outputs)
        .map(|(choices, &output)| {
            let chosen = b
                .select(is_wanted, choices, 0.0)
                .and_then(|alone| b.reduce(Code::Sum, alone, &[2], false))?;
            shaped_as(b, chosen, output).and_then(|chosen| b.cast(chosen, b.dtype(output)))
        });
    picked.collect()
}
