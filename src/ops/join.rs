//! Ops that put tensors together.

mod pad;

use super::row::{Class, MANY, Row};
use super::shapes::AroundAxis;
use super::{Site, axis_index};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::AXIS;
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Context, Result};

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        Row::new(Code::Concatenation, 1..=MANY, infer_concat)
            .class(Class::Move)
            .data(0..MANY)
            .eval(eval_concat)
            .dtypes(&[F32, I32, I64, I16, I8, U8, U32, Bool])
            .dtype_versions(&[(U32, 4), (I16, 3), (I8, 2)]),
        Row::new(Code::Pack, 1..=MANY, infer_pack)
            .class(Class::Move)
            .data(0..MANY)
            .eval(eval_pack)
            .dtypes(&[F32, I32, I64, I16, I8, U8, U32])
            .dtype_versions(&[(U32, 4), (I16, 3), (I8, 2)]),
    ];
    rows.extend(pad::rows());
    rows
}

fn infer_concat(s: &Site) -> Result<Type> {
    let Some(first) = s.types().find(|ty| ty.dims.is_some()) else {
        return Ok(s.ty(0).clone());
    };
    let axis = axis_index(s.attr(AXIS), first.rank().unwrap_or(0))?;

    let mut common = first.clone();
    let mut total = Dim::known(0);
    for ty in s.types() {
        // The joined axis may differ, so it takes no part in the comparison.
        set_extent(&mut common, axis, Dim::fresh());
        common = common
            .merge(ty)
            .with_context(|| format!("{first} and {ty} cannot be joined along axis {axis}"))?;

        let extent = ty.dims.as_ref().map_or_else(Dim::fresh, |dims| dims[axis]);
        total = total.plus(extent);
    }
    set_extent(&mut common, axis, total);
    Ok(common)
}

fn set_extent(ty: &mut Type, axis: usize, extent: Dim) {
    if let Some(dims) = &mut ty.dims {
        dims[axis] = extent;
    }
}

fn eval_concat(s: &Site) -> Result<Tensor> {
    let axis = axis_index(s.attr(AXIS), s.tensor(0).rank())?;
    Ok(concat(&s.tensors(), axis))
}

/// Joins at least one tensor. All have one dtype, and one shape but for `axis`.
pub fn concat(parts: &[Tensor], axis: usize) -> Tensor {
    let mut shape = parts[0].shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let AroundAxis { outer, inner, .. } = AroundAxis::new(&shape, axis);

    // Each row of the result is one run of elements from each part.
    let run_lengths: Vec<_> = parts
        .iter()
        .map(|part| part.shape()[axis] * inner)
        .collect();
    let runs = (0..outer).flat_map(|row| {
        let lengths = run_lengths.iter().enumerate();
        lengths.map(move |(part, &len)| (part, row * len, len))
    });
    Tensor::join(parts, &shape, runs)
}

fn infer_pack(s: &Site) -> Result<Type> {
    let mut common = s.ty(0).clone();
    for ty in s.types() {
        common = common
            .merge(ty)
            .with_context(|| format!("{common} and {ty} cannot be stacked"))?;
    }

    if let Some(dims) = &mut common.dims {
        let axis = axis_index(s.attr(AXIS), dims.len() + 1)?;
        dims.insert(axis, s.arity().into());
    }
    Ok(common)
}

fn eval_pack(s: &Site) -> Result<Tensor> {
    let mut part_shape = s.output_shape()?;
    let axis = axis_index(s.attr(AXIS), part_shape.len())?;
    part_shape[axis] = 1;

    let parts: Vec<_> = s
        .tensors()
        .iter()
        .map(|part| part.reshaped(&part_shape))
        .collect();
    Ok(concat(&parts, axis))
}
