//! Ops that make a tensor from a shape or from bounds.

use super::dtypes::ARITHMETIC;
use super::operands::{check_scalars, listed_type, may_be_single, single_extent};
use super::row::{Class, Limit, Row};
use super::shapes::AroundAxis;
use super::{Site, axis_index};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::AXIS;
use crate::tensor::DType::*;
use crate::tensor::{Element, Tensor};
use anyhow::{Result, ensure};

// The operands of FILL.
const SHAPE: usize = 0;
const VALUE: usize = 1;

// The operands of RANGE.
const START: usize = 0;
const LIMIT: usize = 1;
const DELTA: usize = 2;

// The operands of ONE_HOT.
const INDICES: usize = 0;
const DEPTH: usize = 1;
const ON_VALUE: usize = 2;
const OFF_VALUE: usize = 3;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Fill, 2..=2, infer_fill)
            .class(Class::View)
            .data(1..2)
            .eval(|s| Ok(s.tensor(VALUE).broadcast(&s.output_shape()?)))
            .dtypes(&[F32, F16, I8, I16, I32, I64, U8, Bool, String])
            .dtype_versions(&[(F16, 4), (I8, 3), (I16, 3), (Bool, 2), (String, 2)]),
        Row::new(Code::ZerosLike, 1..=1, |s| Ok(s.ty(0).clone()))
            .eval(|s| Ok(Tensor::zeros(s.dtype(0), &s.output_shape()?)))
            .dtypes(ARITHMETIC),
        Row::new(Code::Range, 3..=3, infer_range)
            .data(0..3)
            .eval(eval_range)
            .dtypes(ARITHMETIC)
            .dtype_versions(&[(I64, 2)]),
        Row::new(Code::OneHot, 4..=4, infer_one_hot)
            .class(Class::Move)
            .data(2..4)
            .eval(eval_one_hot)
            .int32_operands(&[DEPTH])
            .dtypes(&[F32, I32, I64, I8, U8, Bool])
            .limit(one_hot_limit),
    ]
}

fn infer_fill(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(SHAPE)?;
    s.dims_of_rank::<0>(VALUE)?;
    listed_type(s, SHAPE, s.dtype(VALUE))
}

fn infer_range(s: &Site) -> Result<Type> {
    let dtype = s.dtype(START);
    ensure!(
        dtype.is_float() || dtype.is_integer(),
        "a range cannot hold {dtype}"
    );
    check_scalars(s, 0..s.arity())?;

    let is_constant = (0..s.arity()).all(|operand| s.input(operand).constant.is_some());
    let len = if is_constant {
        Dim::known(constant_range_len(s)?)
    } else {
        symbolic_range_len(s).unwrap_or_else(Dim::fresh)
    };
    Ok(Type::new(dtype, [len]))
}

/// The value of a constant scalar operand.
fn scalar<T: Element>(s: &Site, operand: usize) -> T {
    s.tensor(operand).values()[0]
}

fn constant_range_len(s: &Site) -> Result<i64> {
    let start: f64 = scalar(s, START);
    let limit: f64 = scalar(s, LIMIT);
    let delta: f64 = scalar(s, DELTA);
    ensure!(
        delta != 0.0 && (limit - start) * delta >= 0.0,
        "a step of {delta} does not lead from {start} to {limit}"
    );

    // TensorFlow counts in the range's own precision.
    match s.dtype(START) {
        F32 => Ok(((limit as f32 - start as f32) / delta as f32).abs().ceil() as i64),
        dtype if dtype.is_float() => Ok(((limit - start) / delta).abs().ceil() as i64),
        _ => {
            let distance = scalar::<i64>(s, LIMIT).abs_diff(scalar(s, START));
            let step = scalar::<i64>(s, DELTA).unsigned_abs();
            Ok(distance.div_ceil(step).try_into()?)
        }
    }
}

/// For a range whose bounds are each a constant or an extent.
fn symbolic_range_len(s: &Site) -> Option<Dim> {
    let start = s.input(START).elements()?[0]?;
    let limit = s.input(LIMIT).elements()?[0]?;
    let delta = s.input(DELTA).elements()?[0]?;

    if start.is(0) && delta.is(1) && limit.value().is_none() {
        return Some(limit);
    }
    Some(Dim::derived("range", &[start, limit, delta]))
}

fn eval_range(s: &Site) -> Result<Tensor> {
    let dtype = s.dtype(START);
    let steps = 0..s.output_shape()?[0] as i64;

    let range = if dtype.is_float() {
        let start: f64 = scalar(s, START);
        let delta: f64 = scalar(s, DELTA);
        Tensor::vector(steps.map(|step| start + step as f64 * delta).collect())
    } else {
        let start: i64 = scalar(s, START);
        let delta: i64 = scalar(s, DELTA);
        let values = steps.map(|step| start.wrapping_add(step.wrapping_mul(delta)));
        Tensor::vector(values.collect())
    };
    Ok(range.cast(dtype))
}

fn infer_one_hot(s: &Site) -> Result<Type> {
    let are_single = (DEPTH..=OFF_VALUE).all(|operand| may_be_single(s, operand));
    ensure!(are_single, "the depth and the two values must be scalars");
    ensure!(s.attr(AXIS) >= -1, "the axis must be -1 or more");

    let mut ty = s.integer_input(INDICES)?.ty.with_dtype(s.dtype(ON_VALUE));
    if let Some(dims) = &mut ty.dims {
        let axis = axis_index(s.attr(AXIS), dims.len() + 1)?;
        dims.insert(axis, single_extent(s, DEPTH)?);
    }
    Ok(ty)
}

fn one_hot_limit(s: &Site) -> Option<Limit> {
    match s.dtype(INDICES) {
        I32 | I64 => None,
        _ => Some(Limit::IndexType(INDICES)),
    }
}

fn eval_one_hot(s: &Site) -> Result<Tensor> {
    let indices = s.tensor(INDICES).values::<i64>();
    let shape = s.output_shape()?;
    let axis = axis_index(s.attr(AXIS), shape.len())?;
    let AroundAxis {
        outer,
        extent,
        inner,
    } = AroundAxis::new(&shape, axis);

    let sources = [s.tensor(OFF_VALUE).clone(), s.tensor(ON_VALUE).clone()];
    let runs = (0..outer * extent * inner).map(|place| {
        let index = indices[place / inner / extent * inner + place % inner];
        let is_on = index == (place / inner % extent) as i64;
        (usize::from(is_on), 0, 1)
    });
    Ok(Tensor::join(&sources, &shape, runs))
}
