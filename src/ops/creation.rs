//! Ops that make a tensor from a shape or from bounds.

use super::dtypes::ARITHMETIC;
use super::row::{Class, Limit, Row};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::AXIS;
use crate::tensor::{DType::*, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Fill, 2..=2, infer_fill)
            .class(Class::View)
            .data(1..2)
            .eval(|s| Ok(s.tensor(1).broadcast(&s.output_shape()?)))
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
            .int32_operands(&[1])
            .dtypes(&[F32, I32, I64, I8, U8, Bool])
            .limit(|s| (!matches!(s.dtype(0), I32 | I64)).then_some(Limit::IndexType(0))),
    ]
}

fn infer_fill(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(0)?;
    s.dims_of_rank::<0>(1)?;
    Ok(Type {
        dtype: s.dtype(1),
        dims: s.extents(0)?,
    })
}

fn infer_range(s: &Site) -> Result<Type> {
    ensure!(
        s.dtype(0).is_float() || s.dtype(0).is_integer(),
        "a range cannot hold {}",
        s.dtype(0)
    );
    (0..3).try_for_each(|operand| s.dims_of_rank::<0>(operand).map(drop))?;
    let len = match [0, 1, 2].map(|operand| s.input(operand).constant.as_ref()) {
        [Some(start), Some(limit), Some(delta)] => Dim::known(range_len(start, limit, delta)?),
        _ => match [0, 1, 2]
            .map(|operand| s.input(operand).elements().and_then(|elements| elements[0]))
        {
            [Some(start), Some(limit), Some(delta)]
                if start.is(0) && delta.is(1) && limit.value().is_none() =>
            {
                limit
            }
            [Some(start), Some(limit), Some(delta)] => {
                Dim::derived("range", &[start, limit, delta])
            }
            _ => Dim::fresh(),
        },
    };
    Ok(Type::new(s.dtype(0), [len]))
}

fn range_len(start: &Tensor, limit: &Tensor, delta: &Tensor) -> Result<i64> {
    let [first, last, step] = [start, limit, delta].map(|bound| bound.values::<f64>()[0]);
    ensure!(
        step != 0.0 && (last - first) * step >= 0.0,
        "a step of {step} does not lead from {first} to {last}"
    );
    Ok(match start.dtype() {
        // TensorFlow counts in the range's own precision.
        F32 => ((last as f32 - first as f32) / step as f32).abs().ceil() as i64,
        dtype if dtype.is_float() => ((last - first) / step).abs().ceil() as i64,
        _ => {
            let [first, last, step] = [start, limit, delta].map(|bound| bound.values::<i64>()[0]);
            last.abs_diff(first)
                .div_ceil(step.unsigned_abs())
                .try_into()?
        }
    })
}

fn eval_range(s: &Site) -> Result<Tensor> {
    let steps = 0..s.output_shape()?[0] as i64;
    Ok(if s.dtype(0).is_float() {
        let [start, delta] = [0, 2].map(|operand| s.tensor(operand).values::<f64>()[0]);
        Tensor::vector(steps.map(|step| start + step as f64 * delta).collect())
    } else {
        let [start, delta] = [0, 2].map(|operand| s.tensor(operand).values::<i64>()[0]);
        Tensor::vector(
            steps
                .map(|step| start.wrapping_add(step.wrapping_mul(delta)))
                .collect(),
        )
    }
    .cast(s.dtype(0)))
}

fn infer_one_hot(s: &Site) -> Result<Type> {
    let are_single = (1..4).all(|operand| s.ty(operand).count().is_none_or(|count| count == 1));
    ensure!(are_single, "the depth and the two values must be scalars");
    ensure!(s.attr(AXIS) >= -1, "the axis must be -1 or more");
    let mut ty = s.integer_input(0)?.ty.with_dtype(s.dtype(2));
    if let Some(dims) = &mut ty.dims {
        dims.insert(
            axis_index(s.attr(AXIS), dims.len() + 1)?,
            s.extents(1)?.map_or_else(Dim::fresh, |depth| depth[0]),
        );
    }
    Ok(ty)
}

fn eval_one_hot(s: &Site) -> Result<Tensor> {
    let (indices, shape) = (s.tensor(0).values::<i64>(), s.output_shape()?);
    let (outer, depth, inner) = around_axis(&shape, axis_index(s.attr(AXIS), shape.len())?);
    let is_off = |place: usize| {
        indices[place / inner / depth * inner + place % inner] != (place / inner % depth) as i64
    };
    let runs = (0..outer * depth * inner).map(|place| (usize::from(is_off(place)), 0, 1));
    Ok(Tensor::join(&s.tensors()[2..], &shape, runs))
}
