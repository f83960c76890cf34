//! Ops that put a border around a tensor. They are evaluated axis by axis, as concatenations.

use super::concat;
use crate::ir::{Dim, Type};
use crate::ops::dtypes::MOVABLE;
use crate::ops::operands::may_be_single;
use crate::ops::row::version_if;
use crate::ops::{Class, Row, Site};
use crate::schema::keys::MODE;
use crate::schema::{Code, MirrorPadMode};
use crate::tensor::DType::*;
use crate::tensor::{Span, Tensor};
use anyhow::{Result, ensure};

const INPUT: usize = 0;
/// For each axis, the amounts before and after it.
const PADDINGS: usize = 1;
/// Only PADV2 has this operand.
const CONSTANT_VALUE: usize = 2;

pub fn rows() -> Vec<Row> {
    vec![
        constant_pad(Code::Pad, 2),
        constant_pad(Code::Padv2, 3),
        Row::new(Code::MirrorPad, 2..=2, infer_mirror_pad)
            .class(Class::Move)
            .eval(eval_mirror_pad)
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I16, 3), (I8, 2)]),
    ]
}

fn constant_pad(code: Code, arity: usize) -> Row {
    Row::new(code, arity..=arity, infer_pad)
        .eval(eval_pad)
        .dtypes(MOVABLE)
        .max_rank(5)
        .dtype_versions(&[(Bool, 5), (I16, 3), (I8, 2)])
        .version(|s| version_if(s.rank(INPUT) > Some(4), 4))
}

fn infer_pad(s: &Site) -> Result<Type> {
    let dtype = s.dtype(INPUT);
    if s.has(CONSTANT_VALUE) {
        ensure!(
            s.dtype(CONSTANT_VALUE) == dtype && may_be_single(s, CONSTANT_VALUE),
            "it cannot pad with {}",
            s.ty(CONSTANT_VALUE)
        );
    }

    if let (Some(count), Some(rank)) = (s.ty(PADDINGS).count(), s.rank(INPUT)) {
        ensure!(
            count == 2 * rank,
            "the paddings {} do not match {}",
            s.ty(PADDINGS),
            s.ty(INPUT)
        );
    }

    let Some(amounts) = s.extents(PADDINGS)? else {
        return Ok(Type::of_rank(dtype, s.rank(INPUT)));
    };
    let Some(dims) = s.dims(INPUT) else {
        return Ok(Type::of_rank(dtype, Some(amounts.len() / 2)));
    };

    let (pairs, _) = amounts.as_chunks();
    let mut padded = Vec::new();
    for (dim, &[before, after]) in dims.iter().zip(pairs) {
        padded.push(dim.plus(before.plus(after)));
    }
    Ok(Type::new(dtype, padded))
}

/// The constant amounts before and after each axis.
fn paddings(s: &Site) -> Vec<[i64; 2]> {
    let amounts = s.tensor(PADDINGS).values::<i64>();
    let (pairs, _) = amounts.as_chunks();
    pairs.to_vec()
}

fn eval_pad(s: &Site) -> Result<Tensor> {
    let filler = if s.has(CONSTANT_VALUE) {
        s.tensor(CONSTANT_VALUE).reshaped(&[])
    } else {
        Tensor::zeros(s.dtype(INPUT), &[])
    };

    let mut x = s.tensor(INPUT).clone();
    for (axis, [before, after]) in paddings(s).into_iter().enumerate() {
        if before == 0 && after == 0 {
            continue;
        }
        let border = |len: i64| {
            let mut shape = x.shape().to_vec();
            shape[axis] = len as usize;
            filler.broadcast(&shape)
        };
        x = concat(&[border(before), x.clone(), border(after)], axis);
    }
    Ok(x)
}

/// How many elements at each edge are not repeated.
fn mirror_offset(s: &Site) -> i64 {
    i64::from(s.attr(MODE) == MirrorPadMode::Reflect)
}

fn infer_mirror_pad(s: &Site) -> Result<Type> {
    if let (Some(dims), Some(amounts)) = (s.dims(INPUT), s.ints(PADDINGS)?) {
        for (&dim, pair) in dims.iter().zip(amounts.chunks(2)) {
            ensure!(
                pair.iter().all(|&amount| can_mirror(s, dim, amount)),
                "the paddings {amounts:?} are wider than what {} can mirror",
                s.ty(INPUT)
            );
        }
    }
    infer_pad(s)
}

fn can_mirror(s: &Site, dim: Dim, amount: i64) -> bool {
    match dim.value() {
        Some(extent) => amount == 0 || amount <= extent - mirror_offset(s),
        None => true,
    }
}

fn eval_mirror_pad(s: &Site) -> Result<Tensor> {
    let offset = mirror_offset(s);

    let mut x = s.tensor(INPUT).clone();
    for (axis, [before, after]) in paddings(s).into_iter().enumerate() {
        let last = x.shape()[axis] as i64 - 1;
        let head = x.narrowed(axis, backwards(before - 1 + offset, before));
        let tail = x.narrowed(axis, backwards(last - offset, after));
        x = concat(&[head, x, tail], axis);
    }
    Ok(x)
}

/// `start` is negative only for an empty span.
fn backwards(start: i64, len: i64) -> Span {
    Span {
        start: start.max(0) as usize,
        step: -1,
        len: len as usize,
    }
}
