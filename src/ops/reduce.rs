//! Ops that reduce axes, or accumulate along one.
//!
//! A reduction moves its axes last. Each result then comes from one *run* of neighbouring elements.

use super::Site;
use super::dtypes::ARITHMETIC;
use super::elementwise::extents;
use super::operands::check_numbers;
use super::row::Row;
use super::shapes::{AroundAxis, axis_indices};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{EXCLUSIVE, KEEP_DIMS, REVERSE};
use crate::tensor::{DType, Element, Tensor};
use anyhow::{Result, ensure};

const INPUT: usize = 0;
/// CUMSUM has just one.
const AXES: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        reduction(Code::Sum).eval(eval_sum),
        reduction(Code::Mean).eval(eval_mean),
        reduction(Code::ReduceProd)
            .partial(extents::product)
            .eval(eval_product),
        reduction(Code::ReduceMax).eval(|s| eval_extreme(s, f64::NEG_INFINITY, f64::max, i64::max)),
        reduction(Code::ReduceMin).eval(|s| eval_extreme(s, f64::INFINITY, f64::min, i64::min)),
        reduction(Code::ReduceAny)
            .dtypes(&[DType::Bool])
            .eval(|s| per_run(s, |run: &[u8]| u8::from(run.contains(&1)))),
        reduction(Code::ReduceAll)
            .dtypes(&[DType::Bool])
            .eval(|s| per_run(s, |run: &[u8]| u8::from(!run.contains(&0)))),
        Row::new(Code::Cumsum, 2..=2, infer_cumsum)
            .int32_operands(&[AXES])
            .dtypes(ARITHMETIC)
            .eval(eval_cumsum),
    ]
}

fn reduction(code: Code) -> Row {
    Row::new(code, 2..=2, infer_reduce)
        .int32_operands(&[AXES])
        .dtypes(ARITHMETIC)
        .max_rank(8)
}

/// For each axis, whether it is reduced.
fn reduced_axes(s: &Site) -> Result<Option<Vec<bool>>> {
    let (Some(rank), Some(axes)) = (s.rank(INPUT), s.ints(AXES)?) else {
        return Ok(None);
    };
    let axes = axis_indices(&axes, rank)?;
    Ok(Some((0..rank).map(|axis| axes.contains(&axis)).collect()))
}

fn infer_reduce(s: &Site) -> Result<Type> {
    check_numbers(s)?;
    let (Some(input), Some(reduced)) = (s.dims(INPUT), reduced_axes(s)?) else {
        return Ok(Type::of_rank(s.dtype(INPUT), rank_for_unknown_axes(s)));
    };

    let mut dims = Vec::new();
    for (&dim, is_reduced) in input.iter().zip(reduced) {
        if !is_reduced {
            dims.push(dim);
        } else if s.attr(KEEP_DIMS) {
            dims.push(Dim::ONE);
        }
    }
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn rank_for_unknown_axes(s: &Site) -> Option<usize> {
    let rank = s.rank(INPUT)?;
    if s.attr(KEEP_DIMS) {
        return Some(rank);
    }

    // Several axes may repeat, so their number does not tell how many are removed.
    let removed = s.ty(AXES).count().filter(|&count| count <= 1)?;
    rank.checked_sub(removed)
}

fn eval_sum(s: &Site) -> Result<Tensor> {
    reduce(s, |run| run.iter().sum(), wrapping_sum)
}

fn wrapping_sum(run: &[i64]) -> i64 {
    run.iter().copied().fold(0, i64::wrapping_add)
}

fn eval_mean(s: &Site) -> Result<Tensor> {
    let float = |run: &[f64]| run.iter().sum::<f64>() / run.len() as f64;
    let integer = |run: &[i64]| wrapping_sum(run) / run.len().max(1) as i64;
    reduce(s, float, integer)
}

fn eval_product(s: &Site) -> Result<Tensor> {
    let float = |run: &[f64]| run.iter().product();
    let integer = |run: &[i64]| run.iter().copied().fold(1, i64::wrapping_mul);
    reduce(s, float, integer)
}

/// A maximum or a minimum. An empty run gives `initial`, which saturates to the range of an integer dtype.
fn eval_extreme(
    s: &Site,
    initial: f64,
    pick_float: impl Fn(f64, f64) -> f64,
    pick_integer: impl Fn(i64, i64) -> i64,
) -> Result<Tensor> {
    let float = |run: &[f64]| {
        // As in TensorFlow, one NaN makes the result NaN.
        if run.iter().any(|x| x.is_nan()) {
            return f64::NAN;
        }
        run.iter().copied().fold(initial, &pick_float)
    };

    let saturated = Tensor::scalar(initial).cast(s.dtype(INPUT)).values()[0];
    let integer = |run: &[i64]| run.iter().copied().fold(saturated, &pick_integer);
    reduce(s, float, integer)
}

fn reduce(
    s: &Site,
    float: impl Fn(&[f64]) -> f64,
    integer: impl Fn(&[i64]) -> i64,
) -> Result<Tensor> {
    match s.dtype(INPUT) {
        dtype if dtype.is_float() => per_run(s, float),
        dtype if dtype.is_integer() && dtype != DType::U64 => per_run(s, integer),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    }
}

/// Applies `f` to each run of elements that becomes one result.
fn per_run<T: Element>(s: &Site, f: impl Fn(&[T]) -> T) -> Result<Tensor> {
    let dtype = s.dtype(INPUT);

    let reduced = reduced_axes(s)?.unwrap_or_default();
    let mut order: Vec<_> = (0..reduced.len()).collect();
    order.sort_by_key(|&axis| reduced[axis]);
    let moved = s.tensor(INPUT).permuted(&order);

    let shape = s.output_shape()?;
    let values = moved.values::<T>();
    let count: usize = shape.iter().product();
    let run_len = values.len() / count.max(1);
    let results = (0..count).map(|index| f(&values[index * run_len..][..run_len]));
    Ok(Tensor::from_vec(&shape, results.collect()).cast(dtype))
}

fn infer_cumsum(s: &Site) -> Result<Type> {
    s.integer_input(AXES)?;
    if let Some(rank) = s.rank(INPUT) {
        ensure!(rank > 0, "it needs at least one axis");
        s.axis(AXES, rank)?;
    }
    Ok(s.ty(INPUT).clone())
}

fn eval_cumsum(s: &Site) -> Result<Tensor> {
    match s.dtype(INPUT) {
        dtype if dtype.is_float() => cumsum(s, |sum: f64, x| sum + x),
        dtype if dtype.is_integer() => cumsum(s, i64::wrapping_add),
        dtype => unsupported!("it cannot be evaluated for {dtype}"),
    }
}

fn cumsum<T: Element>(s: &Site, add: impl Fn(T, T) -> T) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let axis = s.axis(AXES, x.rank())?.unwrap_or_default();
    let view = AroundAxis::new(x.shape(), axis);
    let exclusive = s.attr(EXCLUSIVE);
    let reverse = s.attr(REVERSE);

    let mut values = x.values::<T>().into_owned();
    for start in view.lane_starts() {
        let mut sum = T::zeroed();
        for step in 0..view.extent {
            let index = if reverse {
                view.extent - 1 - step
            } else {
                step
            };
            let value = &mut values[start + index * view.inner];
            let next = add(sum, *value);
            *value = if exclusive { sum } else { next };
            sum = next;
        }
    }
    Ok(Tensor::from_vec(x.shape(), values).cast(x.dtype()))
}
