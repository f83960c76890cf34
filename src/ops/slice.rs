//! Ops that cut regular pieces out of a tensor.

mod split;
mod steps;
mod strided;

pub use split::piece_count;
pub(super) use steps::MASK_BITS;
pub use steps::{Step, slice_steps};

use super::Site;
use super::dtypes::MOVABLE_AND_STRING;
use super::operands::same_rank_type;
use super::row::{Class, Limit, Row, version_if};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType::*;
use crate::tensor::{Span, Tensor};
use anyhow::{Result, ensure};

/// In all but the newest runtimes. A strided slice's new axes count too.
const MAX_SLICE_RANK: usize = 5;

// The operands of SLICE.
const INPUT: usize = 0;
const BEGIN: usize = 1;
const SIZE: usize = 2;

// STRIDED_SLICE has these in place of the size.
const END: usize = 2;
const STRIDES: usize = 3;

/// The size that takes the rest of an axis.
const REST: i64 = -1;

pub fn rows() -> Vec<Row> {
    let slice = Row::new(Code::Slice, 3..=3, infer_slice)
        .class(Class::View)
        .eval(eval_slice)
        .limit(slice_limit)
        .dtypes(MOVABLE_AND_STRING)
        .max_rank(MAX_SLICE_RANK)
        .dtype_versions(&[(I16, 4), (String, 3), (I8, 2)])
        .version(|s| version_if(s.rank(INPUT) > Some(4), 5));

    let mut rows = vec![slice, strided::row()];
    rows.extend(split::rows());
    rows
}

fn slice_limit(s: &Site) -> Option<Limit> {
    let bounds = [BEGIN, SIZE];

    // The kernel also takes both bounds in int64, which saves casts where they are computed.
    let are_int64 = bounds.iter().all(|&operand| s.dtype(operand) == I64);
    let are_constant = bounds
        .iter()
        .all(|&operand| s.input(operand).constant.is_some());
    if are_int64 && !are_constant {
        return None;
    }

    let operand = bounds
        .into_iter()
        .find(|&operand| s.dtype(operand) != I32)?;
    Some(Limit::IndexType(operand))
}

fn infer_slice(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(BEGIN)?;
    s.dims_of_rank::<1>(SIZE)?;
    let begins = s.axis_entries(BEGIN)?;
    let sizes = s.axis_entries(SIZE)?;
    let (Some(begins), Some(sizes)) = (begins, sizes) else {
        return Ok(same_rank_type(s, INPUT));
    };

    let input = match s.dims(INPUT) {
        Some(dims) => dims.to_vec(),
        None => sizes.iter().map(|_| Dim::fresh()).collect(),
    };
    ensure!(
        begins.len() == input.len() && sizes.len() == input.len(),
        "begin and size must have one entry per axis of {}",
        s.ty(INPUT)
    );

    let mut dims = Vec::new();
    for (axis, &dim) in input.iter().enumerate() {
        let begin = begins[axis].and_then(Dim::value);
        check_within_axis(s, axis, dim, begin, sizes[axis].and_then(Dim::value))?;
        dims.push(match (begin, sizes[axis]) {
            (_, Some(size)) if !size.is(REST) => size,
            (Some(begin), Some(_)) => dim.plus(Dim::known(-begin)),
            _ => Dim::fresh(),
        });
    }
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn check_within_axis(
    s: &Site,
    axis: usize,
    dim: Dim,
    begin: Option<i64>,
    size: Option<i64>,
) -> Result<()> {
    // What is unknown counts as zero, which fits wherever anything does.
    let begin = begin.unwrap_or(0);
    let size = size.unwrap_or(0);
    let end = begin.saturating_add(size.max(0));
    ensure!(
        begin >= 0 && size >= REST && dim.value().is_none_or(|extent| end <= extent),
        "{size} elements from {begin} on are outside axis {axis} of {}",
        s.ty(INPUT)
    );
    Ok(())
}

fn eval_slice(s: &Site) -> Result<Tensor> {
    let begins = s.tensor(BEGIN).values::<i64>();
    let spans: Vec<_> = begins
        .iter()
        .zip(s.output_shape()?)
        .map(|(&begin, len)| Span::run(begin as usize, len))
        .collect();
    Ok(s.tensor(INPUT).sliced(&spans))
}
