//! Ops that find elements: extremes, non-zeros and distinct values.

use super::row::{Limit, Row, version_if};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{BOUNDARIES, IDX_OUT_TYPE, OUT_TYPE, OUTPUT_TYPE};
use crate::tensor::{DType::*, Tensor, row_major_strides};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

pub fn rows() -> Vec<Row> {
    let extreme = |code| {
        Row::new(code, 2..=2, infer_extreme)
            .dtypes(&[F32, I32, I8, U8, Bool])
            .dtype_versions(&[(Bool, 3), (I8, 2)])
    };
    vec![
        extreme(Code::ArgMax).eval(|s| eval_extreme(s, |key| !key)),
        extreme(Code::ArgMin).eval(|s| eval_extreme(s, |key| key)),
        Row::several(Code::TopkV2, 2..=2, infer_top_k)
            .eval_several(eval_top_k)
            .limit(|s| (!matches!(s.dtype(1), I16 | I32)).then_some(Limit::IndexType(1)))
            .version(|s| version_if(s.dtype(1) == I16 || s.attr(OUT_TYPE) == I16, 3))
            .dtypes(&[F32, I32, I64, I16, I8, U8])
            .dtype_versions(&[(I16, 3), (I8, 2)]),
        Row::new(Code::Where, 1..=1, infer_where)
            .eval(eval_where)
            .dtypes(&[Bool, F32, I32, I64, I8, U8, U32])
            .version(|s| version_if(s.dtype(0) != Bool, 2)),
        Row::several(Code::Unique, 1..=1, infer_unique)
            .eval_several(eval_unique)
            .dtypes(&[F32, I32, I64, I16, I8, U8]),
        Row::new(Code::Bucketize, 1..=1, infer_bucketize)
            .eval(eval_bucketize)
            .dtypes(&[F32, F64, I32, I64]),
    ]
}

/// Integers that compare as the elements do.
fn sort_keys(x: &Tensor) -> Result<Vec<i64>> {
    // Read as a sign and a magnitude, the bits of floats are in order, and the two zeros are equal.
    let float_key = |x: &f64| {
        if *x < 0.0 {
            -(x.abs().to_bits() as i64)
        } else {
            x.abs().to_bits() as i64
        }
    };
    Ok(match x.dtype() {
        dtype if dtype.is_float() => x.values::<f64>().iter().map(float_key).collect(),
        U64 => x
            .values::<i64>()
            .iter()
            .map(|bits| bits ^ i64::MIN)
            .collect(),
        dtype if dtype.is_integer() || dtype == Bool => x.values().into_owned(),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    })
}

fn infer_extreme(s: &Site) -> Result<Type> {
    let dtype = s.attr(OUTPUT_TYPE);
    ensure!(
        matches!(dtype, I32 | I64),
        "the result must be int32 or int64"
    );
    let Some(dims) = s.dims(0) else {
        return Ok(Type::unranked(dtype));
    };
    let Some(axis) = s.axis(1, dims.len())? else {
        return Ok(Type::of_rank(dtype, dims.len().checked_sub(1)));
    };
    ensure!(!dims[axis].is(0), "axis {axis} of {} is empty", s.ty(0));
    Ok(Type::new(
        dtype,
        [&dims[..axis], &dims[axis + 1..]].concat(),
    ))
}

/// The first place along the axis where `order` of the key is least.
fn eval_extreme(s: &Site, order: fn(i64) -> i64) -> Result<Tensor> {
    let (x, keys) = (s.tensor(0), sort_keys(s.tensor(0))?);
    let (outer, extent, inner) =
        around_axis(x.shape(), axis_index(s.tensor(1).values()[0], x.rank())?);
    let best = |line: usize| {
        let first = line / inner * extent * inner + line % inner;
        (0..extent)
            .min_by_key(|place| order(keys[first + place * inner]))
            .unwrap_or(0) as i64
    };
    Ok(
        Tensor::from_vec(&s.output_shape()?, (0..outer * inner).map(best).collect())
            .cast(s.attr(OUTPUT_TYPE)),
    )
}

fn infer_top_k(s: &Site) -> Result<Vec<Type>> {
    ensure!(
        s.ty(1).count().is_none_or(|count| count == 1),
        "k must be one number, but is {}",
        s.ty(1)
    );
    let (k, mut values) = (
        s.extents(1)?.map_or_else(Dim::fresh, |k| k[0]),
        s.ty(0).clone(),
    );
    if let Some(dims) = &mut values.dims {
        let last = dims.last_mut().context("it takes no scalar")?;
        ensure!(
            k.value().zip(last.value()).is_none_or(|(k, len)| k <= len),
            "{} has no top {k:?}",
            s.ty(0)
        );
        *last = k;
    }
    let indices = values.with_dtype(if s.attr(OUT_TYPE) == I16 { I16 } else { I32 });
    Ok(vec![values, indices])
}

fn eval_top_k(s: &Site) -> Result<Vec<Tensor>> {
    let (x, shape) = (s.tensor(0), s.output_shape()?);
    let (keys, len, k) = (
        sort_keys(x)?,
        x.shape()[x.rank() - 1].max(1),
        shape[x.rank() - 1],
    );
    let mut order: Vec<_> = (0..x.len()).collect();
    order
        .chunks_mut(len)
        .for_each(|row| row.sort_by_key(|&place| Reverse(keys[place])));
    let top = || order.chunks(len).flat_map(|row| &row[..k]).copied();
    let indices = Tensor::from_vec(&shape, top().map(|place| (place % len) as i32).collect());
    Ok(vec![
        x.take(&shape, 1, top()),
        indices.cast(s.outputs[1].dtype),
    ])
}

fn infer_where(s: &Site) -> Result<Type> {
    ensure!(s.rank(0) != Some(0), "it takes no scalar");
    Ok(Type::new(
        I64,
        [Dim::fresh(), s.rank(0).map_or_else(Dim::fresh, Dim::from)],
    ))
}

fn eval_where(s: &Site) -> Result<Tensor> {
    let (x, strides) = (s.tensor(0), row_major_strides(s.tensor(0).shape()));
    let places: Vec<_> = sort_keys(x)?
        .into_iter()
        .enumerate()
        .filter(|(_, key)| *key != 0)
        .collect();
    let coordinates = places.iter().flat_map(|(place, _)| {
        strides
            .iter()
            .zip(x.shape())
            .map(move |(stride, extent)| (place / stride % extent) as i64)
    });
    Ok(Tensor::from_vec(
        &[places.len(), x.rank()],
        coordinates.collect(),
    ))
}

fn infer_unique(s: &Site) -> Result<Vec<Type>> {
    ensure!(
        matches!(s.attr(IDX_OUT_TYPE), I32 | I64),
        "the indices must be int32 or int64"
    );
    Ok(vec![
        Type::of_rank(s.dtype(0), Some(1)),
        Type::new(s.attr(IDX_OUT_TYPE), s.dims_of_rank::<1>(0)?),
    ])
}

fn eval_unique(s: &Site) -> Result<Vec<Tensor>> {
    let x = s.tensor(0);
    let (firsts, numbers) = match x.dtype() {
        String => number_distinct(x.strings()),
        _ => number_distinct(&sort_keys(x)?),
    };
    Ok(vec![
        x.take(&[firsts.len()], 1, firsts),
        Tensor::vector(numbers).cast(s.attr(IDX_OUT_TYPE)),
    ])
}

/// Where each distinct item first occurs, and for every item which of those it equals.
fn number_distinct<T: Eq + std::hash::Hash>(items: &[T]) -> (Vec<usize>, Vec<i64>) {
    let (mut seen, mut firsts) = (FxHashMap::default(), Vec::new());
    let number = |(place, item)| {
        *seen.entry(item).or_insert_with(|| {
            firsts.push(place);
            firsts.len() as i64 - 1
        })
    };
    let numbers = items.iter().enumerate().map(number).collect();
    (firsts, numbers)
}

fn infer_bucketize(s: &Site) -> Result<Type> {
    ensure!(
        s.dtype(0).is_float() || s.dtype(0).is_integer(),
        "{} has no order",
        s.dtype(0)
    );
    ensure!(
        s.attr(BOUNDARIES).is_sorted(),
        "the boundaries must be sorted"
    );
    Ok(s.ty(0).with_dtype(I32))
}

fn eval_bucketize(s: &Site) -> Result<Tensor> {
    // An integer is rounded to float32 before it is compared.
    let x = s.tensor(0).cast(if s.dtype(0) == F64 { F64 } else { F32 });
    let boundaries = s.attr(BOUNDARIES);
    let bucket = |x: &f64| {
        boundaries.partition_point(|&boundary| *x >= boundary.into() || x.is_nan()) as i32
    };
    Ok(Tensor::from_vec(
        x.shape(),
        x.values().iter().map(bucket).collect(),
    ))
}
