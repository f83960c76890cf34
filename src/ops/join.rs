//! Ops that put tensors together, or put a border around one.

use super::dtypes::MOVABLE;
use super::row::{Class, MANY, Row, version_if};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::ir::{Dim, Type};
use crate::schema::keys::{AXIS, MODE};
use crate::schema::{Code, MirrorPadMode};
use crate::tensor::{DType::*, Tensor};
use anyhow::{Context, Result, ensure};

pub fn rows() -> Vec<Row> {
    let pad = |row: Row| {
        let row = row
            .eval(eval_pad)
            .dtypes(MOVABLE)
            .max_rank(5)
            .dtype_versions(&[(Bool, 5), (I16, 3), (I8, 2)]);
        row.version(|s| version_if(s.rank(0) > Some(4), 4))
    };
    vec![
        Row::new(Code::Concatenation, 1..=MANY, infer_concat)
            .class(Class::Move)
            .data(0..MANY)
            .eval(|s| {
                Ok(concat(
                    &s.tensors(),
                    axis_index(s.attr(AXIS), s.tensor(0).rank())?,
                ))
            })
            .dtypes(&[F32, I32, I64, I16, I8, U8, U32, Bool])
            .dtype_versions(&[(U32, 4), (I16, 3), (I8, 2)]),
        Row::new(Code::Pack, 1..=MANY, infer_pack)
            .class(Class::Move)
            .data(0..MANY)
            .eval(eval_pack)
            .dtypes(&[F32, I32, I64, I16, I8, U8, U32])
            .dtype_versions(&[(U32, 4), (I16, 3), (I8, 2)]),
        pad(Row::new(Code::Pad, 2..=2, infer_pad)),
        pad(Row::new(Code::Padv2, 3..=3, infer_pad)),
        Row::new(Code::MirrorPad, 2..=2, infer_mirror_pad)
            .class(Class::Move)
            .eval(eval_mirror_pad)
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I16, 3), (I8, 2)]),
    ]
}

fn infer_concat(s: &Site) -> Result<Type> {
    let Some(first) = s.types().find(|ty| ty.dims.is_some()) else {
        return Ok(s.ty(0).clone());
    };
    let axis = axis_index(s.attr(AXIS), first.rank().unwrap_or(0))?;
    let (mut common, mut total) = (first.clone(), Dim::known(0));
    for ty in s.types() {
        // The joined axis may differ, so it takes no part in the comparison.
        common
            .dims
            .iter_mut()
            .for_each(|dims| dims[axis] = Dim::fresh());
        common = common
            .merge(ty)
            .with_context(|| format!("{first} and {ty} cannot be joined along axis {axis}"))?;
        total = total.plus(ty.dims.as_ref().map_or_else(Dim::fresh, |dims| dims[axis]));
    }
    common.dims.iter_mut().for_each(|dims| dims[axis] = total);
    Ok(common)
}

pub fn concat(parts: &[Tensor], axis: usize) -> Tensor {
    let mut shape = parts[0].shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let (outer, _, inner) = around_axis(&shape, axis);
    let lengths: Vec<_> = parts
        .iter()
        .map(|part| part.shape()[axis] * inner)
        .collect();
    let runs = (0..outer).flat_map(|row| {
        lengths
            .iter()
            .enumerate()
            .map(move |(part, &len)| (part, row * len, len))
    });
    Tensor::join(parts, &shape, runs)
}

fn infer_pack(s: &Site) -> Result<Type> {
    let merge = |common: Type, ty| {
        common
            .merge(ty)
            .with_context(|| format!("{common} and {ty} cannot be stacked"))
    };
    let mut ty = s.types().try_fold(s.ty(0).clone(), merge)?;
    if let Some(dims) = &mut ty.dims {
        dims.insert(axis_index(s.attr(AXIS), dims.len() + 1)?, s.arity().into());
    }
    Ok(ty)
}

fn eval_pack(s: &Site) -> Result<Tensor> {
    let mut shape = s.output_shape()?;
    let axis = axis_index(s.attr(AXIS), shape.len())?;
    shape[axis] = 1;
    Ok(concat(
        &s.tensors()
            .iter()
            .map(|part| part.reshaped(&shape))
            .collect::<Vec<_>>(),
        axis,
    ))
}

fn infer_pad(s: &Site) -> Result<Type> {
    ensure!(
        !s.has(2) || (s.dtype(2) == s.dtype(0) && s.ty(2).count().is_none_or(|count| count == 1)),
        "it cannot pad with {}",
        s.ty(2)
    );
    let (Some(dims), Some(amounts)) = (s.dims(0), s.extents(1)?) else {
        return Ok(Type::of_rank(
            s.dtype(0),
            s.rank(0).or(s.extents(1)?.map(|amounts| amounts.len() / 2)),
        ));
    };
    ensure!(
        amounts.len() == 2 * dims.len(),
        "the paddings {} do not match {}",
        s.ty(1),
        s.ty(0)
    );
    let padded = dims
        .iter()
        .zip(amounts.chunks(2))
        .map(|(dim, amounts)| dim.plus(amounts[0].plus(amounts[1])));
    Ok(Type::new(s.dtype(0), padded.collect::<Vec<_>>()))
}

fn eval_pad(s: &Site) -> Result<Tensor> {
    let filler = if s.has(2) {
        s.tensor(2).reshaped(&[])
    } else {
        Tensor::zeros(s.dtype(0), &[])
    };
    let mut x = s.tensor(0).clone();
    for (axis, amounts) in s
        .tensor(1)
        .values::<i64>()
        .chunks(2)
        .enumerate()
        .filter(|(_, amounts)| *amounts != [0, 0])
    {
        let border = |len: i64| {
            filler
                .broadcast(&[&x.shape()[..axis], &[len as usize], &x.shape()[axis + 1..]].concat())
        };
        x = concat(&[border(amounts[0]), x.clone(), border(amounts[1])], axis);
    }
    Ok(x)
}

/// How many elements at each edge are not repeated.
fn mirror_offset(s: &Site) -> i64 {
    i64::from(s.attr(MODE) == MirrorPadMode::Reflect)
}

fn infer_mirror_pad(s: &Site) -> Result<Type> {
    if let (Some(dims), Some(amounts)) = (s.dims(0), s.ints(1)?) {
        let fits = |dim: &Dim, amount: i64| {
            amount == 0
                || dim
                    .value()
                    .is_none_or(|extent| amount <= extent - mirror_offset(s))
        };
        let all_fit = dims
            .iter()
            .zip(amounts.chunks(2))
            .all(|(dim, pair)| pair.iter().all(|&amount| fits(dim, amount)));
        ensure!(
            all_fit,
            "the paddings {amounts:?} are wider than what {} can mirror",
            s.ty(0)
        );
    }
    infer_pad(s)
}

fn eval_mirror_pad(s: &Site) -> Result<Tensor> {
    let (mut x, offset) = (s.tensor(0).clone(), mirror_offset(s));
    for (axis, amounts) in s.tensor(1).values::<i64>().chunks(2).enumerate() {
        let mirrored = |start: i64, len: i64| {
            x.narrowed(
                axis,
                crate::tensor::Span {
                    start: start.max(0) as usize,
                    step: -1,
                    len: len as usize,
                },
            )
        };
        let last = x.shape()[axis] as i64 - 1;
        x = concat(
            &[
                mirrored(amounts[0] - 1 + offset, amounts[0]),
                x.clone(),
                mirrored(last - offset, amounts[1]),
            ],
            axis,
        );
    }
    Ok(x)
}
