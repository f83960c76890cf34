//! Ops that read a tensor at computed indices.

use super::dtypes::MOVABLE_AND_STRING;
use super::row::{Class, Limit, Row, version_if};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::Type;
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::tensor::{DType::*, Tensor};
use anyhow::{Context, Result, ensure};

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Gather, 2..=2, infer_gather)
            .class(Class::Move)
            .eval(eval_gather)
            .dtypes(MOVABLE_AND_STRING)
            .limit(gather_limit)
            .dtype_versions(&[(I16, 4), (Bool, 3), (I8, 2)])
            .version(|s| version_if(s.dtype(1) == I16, 6).max(version_if(s.attr(BATCH_DIMS) != 0, 5))),
        Row::new(Code::EmbeddingLookup, 2..=2, infer_embedding_lookup)
            .class(Class::Move)
            .data(1..2)
            .eval(|s| take_along(s.tensor(1), s.tensor(0), 0, 0, &s.output_shape()))
            .int32_operands(&[0])
            .dtypes(&[F32]),
    ]
}

/// The axis and the number of batch axes, neither negative.
fn gather_axes(s: &Site, rank: usize, index_rank: usize) -> Result<(usize, usize)> {
    let (axis, batch) = (axis_index(s.attr(AXIS), rank)?, s.attr(BATCH_DIMS));
    let batch = if batch < 0 { batch + index_rank as i64 } else { batch };
    ensure!((0..=axis.min(index_rank) as i64).contains(&batch), "batch_dims is out of range");
    Ok((axis, batch as usize))
}

fn infer_gather(s: &Site) -> Result<Type> {
    let (Some(dims), Some(indices)) = (s.dims(0), &s.integer_input(1)?.ty.dims) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let (axis, batch) = gather_axes(s, dims.len(), indices.len())?;
    let shared: Option<Vec<_>> = (0..batch).map(|axis| dims[axis].merge(indices[axis])).collect();
    let shared = shared.with_context(|| format!("the batch axes of {} and {} differ", s.ty(0), s.ty(1)))?;
    Ok(Type::new(s.dtype(0), [&shared, &dims[batch..axis], &indices[batch..], &dims[axis + 1..]].concat()))
}

fn gather_limit(s: &Site) -> Option<Limit> {
    if !matches!(s.dtype(1), I16 | I32 | I64) {
        return Some(Limit::IndexType(1));
    }
    (s.dtype(0) == String && s.rank(0) != Some(1)).then_some(Limit::Other("takes strings only from a vector"))
}

fn eval_gather(s: &Site) -> Result<Tensor> {
    let (axis, batch) = gather_axes(s, s.tensor(0).rank(), s.tensor(1).rank())?;
    take_along(s.tensor(0), s.tensor(1), axis, batch, &s.output_shape())
}

fn take_along(x: &Tensor, indices: &Tensor, axis: usize, batch: usize, shape: &[usize]) -> Result<Tensor> {
    let (outer, extent, inner) = around_axis(x.shape(), axis);
    let (rows_per_batch, per_batch): (usize, usize) =
        (x.shape()[batch..axis].iter().product(), indices.shape()[batch..].iter().product());
    let indices = indices.values::<i64>();
    if let Some(index) = indices.iter().find(|index| !(0..extent as i64).contains(index)) {
        unsupported!("index {index} is outside 0..{extent}");
    }
    let row = |row: usize| {
        indices[row / rows_per_batch * per_batch..][..per_batch]
            .iter()
            .map(move |&index| (row * extent + index as usize) * inner)
    };
    Ok(x.take(shape, inner, (0..outer).flat_map(row)))
}

fn infer_embedding_lookup(s: &Site) -> Result<Type> {
    s.integer_input(0)?;
    let [count] = s.dims_of_rank(0)?;
    let Some(table) = s.dims(1) else { return Ok(s.ty(1).clone()) };
    ensure!(table.len() >= 2, "the table must have at least two axes, but is {}", s.ty(1));
    Ok(Type::new(s.dtype(1), [&[count], &table[1..]].concat()))
}
