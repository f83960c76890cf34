//! Ops that reverse whole axes, or the start of each sequence in a batch.

use crate::ir::Type;
use crate::ops::dtypes::MOVABLE;
use crate::ops::shapes::{axis_indices, may_equal};
use crate::ops::{Class, Limit, Row, Site, axis_index};
use crate::schema::Code;
use crate::schema::keys::{BATCH_DIM, SEQ_DIM};
use crate::tensor::DType::*;
use crate::tensor::{Span, Tensor, row_major_strides};
use anyhow::{Result, ensure};

const INPUT: usize = 0;
/// Of REVERSE_V2.
const AXES: usize = 1;
/// Of REVERSE_SEQUENCE.
const LENGTHS: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::ReverseV2, 2..=2, infer_reverse)
            .class(Class::View)
            .eval(eval_reverse)
            .int32_operands(&[AXES])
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

/// In ascending order, if they are known.
fn reversed_axes(s: &Site) -> Result<Option<Vec<usize>>> {
    s.dims_of_rank::<1>(AXES)?;
    let (Some(rank), Some(axes)) = (s.rank(INPUT), s.ints(AXES)?) else {
        return Ok(None);
    };

    let mut axes = axis_indices(&axes, rank)?;
    axes.sort_unstable();
    let are_distinct = axes.is_sorted_by(|a, b| a < b);
    ensure!(are_distinct, "the axes {axes:?} repeat");
    Ok(Some(axes))
}

fn infer_reverse(s: &Site) -> Result<Type> {
    reversed_axes(s)?;
    Ok(s.ty(INPUT).clone())
}

fn reverse_limit(s: &Site) -> Option<Limit> {
    if s.ty(AXES).count() == Some(1) {
        return None;
    }
    let axes = reversed_axes(s).ok().flatten().unwrap_or_default();
    let are_consecutive = !axes.is_empty() && axes.is_sorted_by(|a, b| a + 1 == *b);
    (!are_consecutive).then_some(Limit::Other(
        "reverses only one axis, or several that are known to be neighbours",
    ))
}

fn eval_reverse(s: &Site) -> Result<Tensor> {
    let mut x = s.tensor(INPUT).clone();
    for axis in reversed_axes(s)?.unwrap_or_default() {
        let len = x.shape()[axis];
        let backwards = Span {
            start: len.saturating_sub(1),
            step: -1,
            len,
        };
        x = x.narrowed(axis, backwards);
    }
    Ok(x)
}

fn infer_reverse_sequence(s: &Site) -> Result<Type> {
    let sequence_axis = s.attr(SEQ_DIM);
    let batch_axis = s.attr(BATCH_DIM);
    let [count] = s.dims_of_rank(LENGTHS)?;
    ensure!(
        matches!(s.dtype(LENGTHS), I32 | I64),
        "the lengths must be int32 or int64"
    );
    ensure!(
        sequence_axis >= 0 && batch_axis >= 0 && sequence_axis != batch_axis,
        "seq_dim and batch_dim must differ, and not be negative"
    );

    if let Some(dims) = s.dims(INPUT) {
        let steps = dims[axis_index(sequence_axis, dims.len())?];
        let batch = dims[axis_index(batch_axis, dims.len())?];
        let allowed = 0..=steps.value().unwrap_or(i64::MAX);
        let lengths = s.ints(LENGTHS)?.unwrap_or_default();
        ensure!(
            may_equal(batch, count) && lengths.iter().all(|len| allowed.contains(len)),
            "the lengths do not fit {}",
            s.ty(INPUT)
        );
    }
    Ok(s.ty(INPUT).clone())
}

fn eval_reverse_sequence(s: &Site) -> Result<Tensor> {
    let x = s.tensor(INPUT);
    let lengths = s.tensor(LENGTHS).values::<i64>();
    let sequence_axis = s.attr(SEQ_DIM) as usize;
    let batch_axis = s.attr(BATCH_DIM) as usize;
    let strides = row_major_strides(x.shape());

    let coordinate = |place: usize, axis: usize| place / strides[axis] % x.shape()[axis];
    let source = |place: usize| {
        let step = coordinate(place, sequence_axis);
        let len = lengths[coordinate(place, batch_axis)] as usize;
        let mirrored = if step < len { len - 1 - step } else { step };
        place - step * strides[sequence_axis] + mirrored * strides[sequence_axis]
    };
    let run_len = 1;
    Ok(x.materialized()
        .take(x.shape(), run_len, (0..x.len()).map(source)))
}
