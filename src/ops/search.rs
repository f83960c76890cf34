//! Ops that find elements: extremes, non-zeros and distinct values.

use super::operands::{may_be_single, single_extent};
use super::row::{Limit, Row, version_if};
use super::shapes::{AroundAxis, may_fit_into, without_axis};
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{BOUNDARIES, IDX_OUT_TYPE, OUT_TYPE, OUTPUT_TYPE};
use crate::tensor::DType::*;
use crate::tensor::{Tensor, row_major_strides};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::hash::Hash;

const INPUT: usize = 0;
/// Of ARG_MAX and ARG_MIN.
const AXIS: usize = 1;
/// Of TOPK_V2.
const K: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        // Unlike a negation, `!` reverses the order of all integers without overflow.
        extreme(Code::ArgMax).eval(|s| eval_extreme(s, |key| !key)),
        extreme(Code::ArgMin).eval(|s| eval_extreme(s, |key| key)),
        Row::several(Code::TopkV2, 2..=2, infer_top_k)
            .eval_several(eval_top_k)
            .limit(top_k_limit)
            .version(|s| version_if(s.dtype(K) == I16 || s.attr(OUT_TYPE) == I16, 3))
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I16, 3), (I8, 2)]),
        Row::new(Code::Where, 1..=1, infer_where)
            .eval(eval_where)
            .dtypes(&[Bool, F32, I32, I64, I8, U8, U32])
            .version(|s| version_if(s.dtype(INPUT) != Bool, 2)),
        Row::several(Code::Unique, 1..=1, infer_unique)
            .eval_several(eval_unique)
            .dtypes(&[F32, I32, I64, I16, I8, U8]),
        Row::new(Code::Bucketize, 1..=1, infer_bucketize)
            .eval(eval_bucketize)
            .dtypes(&[F32, F64, I32, I64]),
    ]
}

fn extreme(code: Code) -> Row {
    Row::new(code, 2..=2, infer_extreme)
        .dtypes(&[F32, I32, I8, U8, Bool])
        .dtype_versions(&[(Bool, 3), (I8, 2)])
}

/// Integers that compare as the elements do.
fn sort_keys(x: &Tensor) -> Result<Vec<i64>> {
    Ok(match x.dtype() {
        dtype if dtype.is_float() => x.values().iter().copied().map(float_key).collect(),
        // Flipping the top bit gives unsigned numbers the order of signed ones.
        U64 => x
            .values::<i64>()
            .iter()
            .map(|bits| bits ^ i64::MIN)
            .collect(),
        dtype if dtype.is_integer() || dtype == Bool => x.values().into_owned(),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    })
}

/// Read as a sign and a magnitude, the bits of floats are in order, and the two zeros are equal.
fn float_key(x: f64) -> i64 {
    let magnitude = x.abs().to_bits() as i64;
    if x < 0.0 { -magnitude } else { magnitude }
}

fn infer_extreme(s: &Site) -> Result<Type> {
    let dtype = s.attr(OUTPUT_TYPE);
    ensure!(
        matches!(dtype, I32 | I64),
        "the result must be int32 or int64"
    );
    let Some(dims) = s.dims(INPUT) else {
        return Ok(Type::unranked(dtype));
    };
    let Some(axis) = s.axis(AXIS, dims.len())? else {
        return Ok(Type::of_rank(dtype, dims.len().checked_sub(1)));
    };

    ensure!(!dims[axis].is(0), "axis {axis} of {} is empty", s.ty(INPUT));
    Ok(Type::new(dtype, without_axis(dims, axis)))
}

/// The first index along the axis where `order` of the key is least.
fn eval_extreme(s: &Site, order: fn(i64) -> i64) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let keys = sort_keys(x)?;
    let axis = axis_index(s.tensor(AXIS).values()[0], x.rank())?;
    let view = AroundAxis::new(x.shape(), axis);

    let indices = view.lane_starts().map(|start| {
        let best = (0..view.extent).min_by_key(|index| order(keys[start + index * view.inner]));
        best.unwrap_or(0) as i64
    });
    let indices = Tensor::from_vec(&s.output_shape()?, indices.collect());
    Ok(indices.cast(s.attr(OUTPUT_TYPE)))
}

fn infer_top_k(s: &Site) -> Result<Vec<Type>> {
    ensure!(
        may_be_single(s, K),
        "k must be one number, but is {}",
        s.ty(K)
    );
    let k = single_extent(s, K)?;

    let mut values = s.ty(INPUT).clone();
    if let Some(dims) = &mut values.dims {
        let last = dims.last_mut().context("it takes no scalar")?;
        ensure!(may_fit_into(k, *last), "{} has no top {k:?}", s.ty(INPUT));
        *last = k;
    }

    let indices = values.with_dtype(if s.attr(OUT_TYPE) == I16 { I16 } else { I32 });
    Ok(vec![values, indices])
}

fn top_k_limit(s: &Site) -> Option<Limit> {
    match s.dtype(K) {
        I16 | I32 => None,
        _ => Some(Limit::IndexType(K)),
    }
}

fn eval_top_k(s: &Site) -> Result<Vec<Tensor>> {
    let x = s.tensor(INPUT);
    let shape = s.output_shape()?;
    let keys = sort_keys(x)?;
    let row_len = x.shape()[x.rank() - 1].max(1);
    let k = shape[x.rank() - 1];

    let mut places: Vec<_> = (0..x.len()).collect();
    let mut top = Vec::new();
    for row in places.chunks_mut(row_len) {
        // The sort is stable, so the first of equal elements wins.
        row.sort_by_key(|&place| Reverse(keys[place]));
        top.extend_from_slice(&row[..k]);
    }

    let indices = top.iter().map(|place| (place % row_len) as i32).collect();
    let indices = Tensor::from_vec(&shape, indices).cast(s.outputs[1].dtype);
    let values = x.take(&shape, 1, top);
    Ok(vec![values, indices])
}

fn infer_where(s: &Site) -> Result<Type> {
    ensure!(s.rank(INPUT) != Some(0), "it takes no scalar");
    let rank = s.rank(INPUT).map_or_else(Dim::fresh, Dim::from);
    Ok(Type::new(I64, [Dim::fresh(), rank]))
}

fn eval_where(s: &Site) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let strides = row_major_strides(x.shape());

    let mut count = 0;
    let mut coordinates = Vec::new();
    for (place, key) in sort_keys(x)?.into_iter().enumerate() {
        if key == 0 {
            continue;
        }
        count += 1;
        for (stride, extent) in strides.iter().zip(x.shape()) {
            coordinates.push((place / stride % extent) as i64);
        }
    }
    Ok(Tensor::from_vec(&[count, x.rank()], coordinates))
}

fn infer_unique(s: &Site) -> Result<Vec<Type>> {
    let index_dtype = s.attr(IDX_OUT_TYPE);
    ensure!(
        matches!(index_dtype, I32 | I64),
        "the indices must be int32 or int64"
    );

    let values = Type::of_rank(s.dtype(INPUT), Some(1));
    let indices = Type::new(index_dtype, s.dims_of_rank::<1>(INPUT)?);
    Ok(vec![values, indices])
}

fn eval_unique(s: &Site) -> Result<Vec<Tensor>> {
    let x = s.tensor(INPUT);
    let Distinct { firsts, numbers } = match x.dtype() {
        String => Distinct::of(x.strings()),
        _ => Distinct::of(&sort_keys(x)?),
    };

    let values = x.take(&[firsts.len()], 1, firsts);
    let indices = Tensor::vector(numbers).cast(s.attr(IDX_OUT_TYPE));
    Ok(vec![values, indices])
}

/// The distinct items of a list, numbered in the order in which they first occur.
struct Distinct {
    /// Where each first occurs.
    firsts: Vec<usize>,
    /// For every item of the list, the number of the one that it equals.
    numbers: Vec<i64>,
}

impl Distinct {
    fn of<T: Eq + Hash>(items: &[T]) -> Distinct {
        let mut seen = FxHashMap::default();
        let mut firsts = Vec::new();
        let mut numbers = Vec::with_capacity(items.len());

        for (place, item) in items.iter().enumerate() {
            let number = *seen.entry(item).or_insert(firsts.len());
            if number == firsts.len() {
                firsts.push(place);
            }
            numbers.push(number as i64);
        }
        Distinct { firsts, numbers }
    }
}

fn infer_bucketize(s: &Site) -> Result<Type> {
    let dtype = s.dtype(INPUT);
    ensure!(
        dtype.is_float() || dtype.is_integer(),
        "{dtype} has no order"
    );
    ensure!(
        s.attr(BOUNDARIES).is_sorted(),
        "the boundaries must be sorted"
    );
    Ok(s.ty(INPUT).with_dtype(I32))
}

fn eval_bucketize(s: &Site) -> Result<Tensor> {
    // An integer is rounded to float32 before it is compared.
    let precision = if s.dtype(INPUT) == F64 { F64 } else { F32 };
    let x = s.tensor(INPUT).cast(precision);

    // A NaN goes into the last bucket.
    let boundaries = s.attr(BOUNDARIES);
    let bucket =
        |&x: &f64| boundaries.partition_point(|&boundary| x >= boundary.into() || x.is_nan());
    let buckets = x.values().iter().map(|x| bucket(x) as i32).collect();
    Ok(Tensor::from_vec(x.shape(), buckets))
}
