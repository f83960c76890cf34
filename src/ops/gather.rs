//! Ops that read a tensor at computed indices.

use super::dtypes::{MOVABLE, MOVABLE_AND_STRING};
use super::row::{Class, Limit, Row, version_if};
use super::shapes::around_axis;
use super::{Site, axis_index};
use crate::error::unsupported;
use crate::ir::Type;
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIM, BATCH_DIMS, SEQ_DIM};
use crate::tensor::{DType::*, Span, Tensor, row_major_strides};
use anyhow::{Context, Result, ensure};

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Gather, 2..=2, infer_gather)
            .class(Class::Move)
            .eval(eval_gather)
            .dtypes(MOVABLE_AND_STRING)
            .limit(gather_limit)
            .dtype_versions(&[(I16, 4), (Bool, 3), (I8, 2)])
            .version(|s| {
                version_if(s.dtype(1) == I16, 6).max(version_if(s.attr(BATCH_DIMS) != 0, 5))
            }),
        Row::new(Code::EmbeddingLookup, 2..=2, infer_embedding_lookup)
            .class(Class::Move)
            .data(1..2)
            .eval(|s| take_along(s.tensor(1), s.tensor(0), 0, 0, &s.output_shape()?))
            .int32_operands(&[0])
            .dtypes(&[F32]),
        Row::new(Code::GatherNd, 2..=2, infer_gather_nd)
            .class(Class::Move)
            .eval(eval_gather_nd)
            .dtypes(MOVABLE_AND_STRING)
            .limit(index_limit)
            .dtype_versions(&[(Bool, 5), (I16, 3), (String, 2)])
            .version(|s| version_if(s.dtype(1) == I16, 4)),
        Row::new(Code::ReverseV2, 2..=2, |s| {
            reversed_axes(s).map(|_| s.ty(0).clone())
        })
        .class(Class::View)
        .eval(eval_reverse)
        .int32_operands(&[1])
        .dtypes(MOVABLE)
        .max_rank(8)
        .limit(reverse_limit)
        .dtype_versions(&[(I8, 3), (Bool, 2)]),
        Row::new(Code::ReverseSequence, 2..=2, infer_reverse_sequence)
            .class(Class::Move)
            .eval(eval_reverse_sequence)
            .dtypes(&[F32, I32, I64, I16, U8]),
    ]
}

/// The axis and the number of batch axes, neither negative.
fn gather_axes(s: &Site, rank: usize, index_rank: usize) -> Result<(usize, usize)> {
    let (axis, batch) = (axis_index(s.attr(AXIS), rank)?, s.attr(BATCH_DIMS));
    let batch = if batch < 0 {
        batch + index_rank as i64
    } else {
        batch
    };
    ensure!(
        (0..=axis.min(index_rank) as i64).contains(&batch),
        "batch_dims is out of range"
    );
    Ok((axis, batch as usize))
}

fn infer_gather(s: &Site) -> Result<Type> {
    let (Some(dims), Some(indices)) = (s.dims(0), &s.integer_input(1)?.ty.dims) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let (axis, batch) = gather_axes(s, dims.len(), indices.len())?;
    let shared: Option<Vec<_>> = (0..batch)
        .map(|axis| dims[axis].merge(indices[axis]))
        .collect();
    let shared =
        shared.with_context(|| format!("the batch axes of {} and {} differ", s.ty(0), s.ty(1)))?;
    Ok(Type::new(
        s.dtype(0),
        [
            &shared,
            &dims[batch..axis],
            &indices[batch..],
            &dims[axis + 1..],
        ]
        .concat(),
    ))
}

fn index_limit(s: &Site) -> Option<Limit> {
    (!matches!(s.dtype(1), I16 | I32 | I64)).then_some(Limit::IndexType(1))
}

fn gather_limit(s: &Site) -> Option<Limit> {
    let has_string_rows = s.dtype(0) == String && s.rank(0) != Some(1);
    index_limit(s).or(has_string_rows.then_some(Limit::Other("takes strings only from a vector")))
}

fn eval_gather(s: &Site) -> Result<Tensor> {
    let (axis, batch) = gather_axes(s, s.tensor(0).rank(), s.tensor(1).rank())?;
    take_along(s.tensor(0), s.tensor(1), axis, batch, &s.output_shape()?)
}

fn take_along(
    x: &Tensor,
    indices: &Tensor,
    axis: usize,
    batch: usize,
    shape: &[usize],
) -> Result<Tensor> {
    let (outer, extent, inner) = around_axis(x.shape(), axis);
    let (rows_per_batch, per_batch): (usize, usize) = (
        x.shape()[batch..axis].iter().product(),
        indices.shape()[batch..].iter().product(),
    );
    let indices = indices.values::<i64>();
    if let Some(index) = indices
        .iter()
        .find(|index| !(0..extent as i64).contains(index))
    {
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
    let Some(table) = s.dims(1) else {
        return Ok(s.ty(1).clone());
    };
    ensure!(
        table.len() >= 2,
        "the table must have at least two axes, but is {}",
        s.ty(1)
    );
    Ok(Type::new(s.dtype(1), [&[count], &table[1..]].concat()))
}

fn infer_gather_nd(s: &Site) -> Result<Type> {
    let (Some(dims), Some(indices)) = (s.dims(0), &s.integer_input(1)?.ty.dims) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let (depth, outer) = indices
        .split_last()
        .context("the indices must not be a scalar")?;
    let Some(depth) = depth.value() else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let slice = dims
        .get(depth as usize..)
        .with_context(|| format!("{} does not have {depth} axes", s.ty(0)))?;
    Ok(Type::new(s.dtype(0), [outer, slice].concat()))
}

/// The first element of each slice of `shape` that a row of `indices` names.
pub(super) fn slice_starts(indices: &Tensor, shape: &[usize]) -> Result<Vec<usize>> {
    let (&depth, outer) = indices
        .shape()
        .split_last()
        .context("the indices must not be a scalar")?;
    let (values, strides) = (indices.values::<i64>(), row_major_strides(shape));
    let start = |row: usize| {
        let index = &values[row * depth..][..depth];
        if index
            .iter()
            .zip(shape)
            .any(|(index, &extent)| !(0..extent as i64).contains(index))
        {
            unsupported!("the index {index:?} is outside {shape:?}");
        }
        Ok(index
            .iter()
            .zip(&strides)
            .map(|(&index, stride)| index as usize * stride)
            .sum())
    };
    (0..outer.iter().product()).map(start).collect()
}

fn eval_gather_nd(s: &Site) -> Result<Tensor> {
    let (starts, shape) = (
        slice_starts(s.tensor(1), s.tensor(0).shape())?,
        s.output_shape()?,
    );
    Ok(s.tensor(0).take(
        &shape,
        shape[s.tensor(1).rank() - 1..].iter().product(),
        starts,
    ))
}

/// In ascending order.
fn reversed_axes(s: &Site) -> Result<Option<Vec<usize>>> {
    s.dims_of_rank::<1>(1)?;
    let (Some(rank), Some(axes)) = (s.rank(0), s.ints(1)?) else {
        return Ok(None);
    };
    let mut axes: Vec<_> = axes
        .into_iter()
        .map(|axis| axis_index(axis, rank))
        .collect::<Result<_>>()?;
    axes.sort_unstable();
    ensure!(axes.is_sorted_by(|a, b| a < b), "the axes {axes:?} repeat");
    Ok(Some(axes))
}

fn reverse_limit(s: &Site) -> Option<Limit> {
    let are_adjacent = |axes: Vec<usize>| !axes.is_empty() && axes.is_sorted_by(|a, b| a + 1 == *b);
    let runs =
        s.ty(1).count() == Some(1) || reversed_axes(s).ok().flatten().is_some_and(are_adjacent);
    (!runs).then_some(Limit::Other(
        "reverses only neighbouring axes, and it is unknown how many there are",
    ))
}

fn eval_reverse(s: &Site) -> Result<Tensor> {
    let reverse = |x: Tensor, axis: usize| {
        let len = x.shape()[axis];
        x.narrowed(
            axis,
            Span {
                start: len.saturating_sub(1),
                step: -1,
                len,
            },
        )
    };
    Ok(reversed_axes(s)?
        .into_iter()
        .flatten()
        .fold(s.tensor(0).clone(), reverse))
}

fn infer_reverse_sequence(s: &Site) -> Result<Type> {
    let (sequence, batch, [count]) = (s.attr(SEQ_DIM), s.attr(BATCH_DIM), s.dims_of_rank(1)?);
    ensure!(
        matches!(s.dtype(1), I32 | I64),
        "the lengths must be int32 or int64"
    );
    ensure!(
        sequence >= 0 && batch >= 0 && sequence != batch,
        "seq_dim and batch_dim must differ, and not be negative"
    );
    if let Some(dims) = s.dims(0) {
        let (longest, batch) = (
            dims[axis_index(sequence, dims.len())?],
            dims[axis_index(batch, dims.len())?],
        );
        let fits = |len: &i64| (0..=longest.value().unwrap_or(i64::MAX)).contains(len);
        let all_fit = batch.merge(count).is_some() && s.ints(1)?.iter().flatten().all(fits);
        ensure!(all_fit, "the lengths do not fit {}", s.ty(0));
    }
    Ok(s.ty(0).clone())
}

fn eval_reverse_sequence(s: &Site) -> Result<Tensor> {
    let (x, lengths) = (s.tensor(0), s.tensor(1).values::<i64>());
    let (strides, [sequence, batch]) = (
        row_major_strides(x.shape()),
        [SEQ_DIM, BATCH_DIM].map(|key| s.attr(key) as usize),
    );
    let source = |place: usize| {
        let [step, row] = [sequence, batch].map(|axis| place / strides[axis] % x.shape()[axis]);
        let mirrored = (lengths[row] as usize)
            .checked_sub(step + 1)
            .unwrap_or(step);
        place - step * strides[sequence] + mirrored * strides[sequence]
    };
    Ok(x.materialized()
        .take(x.shape(), 1, (0..x.len()).map(source)))
}
