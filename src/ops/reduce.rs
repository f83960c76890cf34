//! Ops that reduce axes.

use super::dtypes::ARITHMETIC;
use super::row::{Elements, Row};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{EXCLUSIVE, KEEP_DIMS, REVERSE};
use crate::tensor::{DType, Element, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let reducer = |code| {
        Row::new(code, 2..=2, infer_reduce)
            .int32_operands(&[1])
            .dtypes(ARITHMETIC)
            .max_rank(8)
    };
    vec![
        reducer(Code::Sum).eval(|s| reduce(s, |run| run.iter().sum(), wrapping_sum)),
        reducer(Code::Mean).eval(|s| {
            reduce(
                s,
                |run| run.iter().sum::<f64>() / run.len() as f64,
                |run| wrapping_sum(run) / run.len().max(1) as i64,
            )
        }),
        reducer(Code::ReduceProd)
            .partial(product_of_extents)
            .eval(|s| {
                reduce(
                    s,
                    |run| run.iter().product(),
                    |run| run.iter().fold(1, |product, &x| product.wrapping_mul(x)),
                )
            }),
        reducer(Code::ReduceMax).eval(|s| {
            let lowest = Tensor::scalar(f64::NEG_INFINITY).cast(s.dtype(0)).values()[0];
            reduce(
                s,
                |run| extreme(run, f64::NEG_INFINITY, f64::max),
                |run| run.iter().copied().fold(lowest, i64::max),
            )
        }),
        reducer(Code::ReduceMin).eval(|s| {
            let highest = Tensor::scalar(f64::INFINITY).cast(s.dtype(0)).values()[0];
            reduce(
                s,
                |run| extreme(run, f64::INFINITY, f64::min),
                |run| run.iter().copied().fold(highest, i64::min),
            )
        }),
        reducer(Code::ReduceAny)
            .dtypes(&[DType::Bool])
            .eval(|s| per_run(s, |run: &[u8]| u8::from(run.contains(&1)))),
        reducer(Code::ReduceAll)
            .dtypes(&[DType::Bool])
            .eval(|s| per_run(s, |run: &[u8]| u8::from(!run.contains(&0)))),
        Row::new(Code::Cumsum, 2..=2, infer_cumsum)
            .int32_operands(&[1])
            .dtypes(ARITHMETIC)
            .eval(|s| match s.dtype(0) {
                dtype if dtype.is_float() => cumsum(s, |sum: f64, x| sum + x),
                dtype if dtype.is_integer() => cumsum(s, i64::wrapping_add),
                dtype => unsupported!("it cannot be evaluated for {dtype}"),
            }),
    ]
}

/// As in TensorFlow, one NaN makes the result NaN.
fn extreme(run: &[f64], of_none: f64, pick: fn(f64, f64) -> f64) -> f64 {
    if run.iter().any(|x| x.is_nan()) {
        return f64::NAN;
    }
    run.iter().copied().fold(of_none, pick)
}

fn wrapping_sum(run: &[i64]) -> i64 {
    run.iter().fold(0, |sum, &x| sum.wrapping_add(x))
}

/// For each axis, whether it is reduced.
fn reduced_axes(s: &Site) -> Result<Option<Vec<bool>>> {
    let (Some(rank), Some(axes)) = (s.rank(0), s.ints(1)?) else {
        return Ok(None);
    };
    let axes: Vec<_> = axes
        .into_iter()
        .map(|axis| axis_index(axis, rank))
        .collect::<Result<_>>()?;
    Ok(Some((0..rank).map(|axis| axes.contains(&axis)).collect()))
}

fn infer_reduce(s: &Site) -> Result<Type> {
    let keep = s.attr(KEEP_DIMS);
    let (Some(dims), Some(reduced)) = (s.dims(0), reduced_axes(s)?) else {
        let removed = if keep {
            Some(0)
        } else {
            s.ty(1).count().filter(|&count| count <= 1)
        };
        return Ok(Type::of_rank(
            s.dtype(0),
            s.rank(0)
                .zip(removed)
                .and_then(|(rank, removed)| rank.checked_sub(removed)),
        ));
    };
    let kept = dims.iter().zip(reduced).filter_map(|(&dim, reduced)| {
        if reduced {
            keep.then_some(Dim::ONE)
        } else {
            Some(dim)
        }
    });
    Ok(Type::new(s.dtype(0), kept.collect::<Vec<_>>()))
}

fn product_of_extents(s: &Site) -> Option<Elements> {
    let extents: Vec<_> = s.input(0).elements()?.into_iter().collect::<Option<_>>()?;
    let are_extents = extents
        .iter()
        .all(|dim| dim.value().is_none_or(|size| size >= 0));
    (are_extents && s.outputs[0].count() == Some(1)).then(|| vec![Some(Dim::product(&extents))])
}

fn reduce(
    s: &Site,
    float: impl Fn(&[f64]) -> f64,
    integer: impl Fn(&[i64]) -> i64,
) -> Result<Tensor> {
    match s.dtype(0) {
        dtype if dtype.is_float() => per_run(s, float),
        dtype if dtype.is_integer() && dtype != DType::U64 => per_run(s, integer),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    }
}

/// Moves the reduced axes last, and applies `f` to each run of elements that becomes one result.
fn per_run<T: Element>(s: &Site, f: impl Fn(&[T]) -> T) -> Result<Tensor> {
    if s.dtype(0).size() == 0 {
        unsupported!("it cannot be evaluated for {}", s.dtype(0));
    }
    let reduced = reduced_axes(s)?.unwrap_or_default();
    let mut order: Vec<_> = (0..reduced.len()).collect();
    order.sort_by_key(|&axis| reduced[axis]);
    let (moved, shape) = (s.tensor(0).permuted(&order), s.output_shape()?);
    let (values, count) = (moved.values::<T>(), shape.iter().product::<usize>());
    let run = values.len() / count.max(1);
    Ok(Tensor::from_vec(
        &shape,
        (0..count)
            .map(|index| f(&values[index * run..][..run]))
            .collect(),
    )
    .cast(s.dtype(0)))
}

fn infer_cumsum(s: &Site) -> Result<Type> {
    s.integer_input(1)?;
    if let Some(rank) = s.rank(0) {
        ensure!(rank > 0, "it needs at least one axis");
        s.axis(1, rank)?;
    }
    Ok(s.ty(0).clone())
}

fn cumsum<T: Element>(s: &Site, add: impl Fn(T, T) -> T) -> Result<Tensor> {
    let x = s.tensor(0);
    let (outer, len, inner) = around_axis(x.shape(), s.axis(1, x.rank())?.unwrap_or_default());
    let (exclusive, reverse) = (s.attr(EXCLUSIVE), s.attr(REVERSE));
    let mut values = x.values::<T>().into_owned();
    for lane in 0..outer * inner {
        let (first, mut sum) = (lane / inner * len * inner + lane % inner, T::zeroed());
        for step in 0..len {
            let slot = &mut values[first + inner * if reverse { len - 1 - step } else { step }];
            let next = add(sum, *slot);
            *slot = if exclusive { sum } else { next };
            sum = next;
        }
    }
    Ok(Tensor::from_vec(x.shape(), values).cast(x.dtype()))
}
