//! Ops that cut a tensor into several pieces along one axis.

use crate::ir::{Dim, Type};
use crate::ops::operands::same_rank_type;
use crate::ops::shapes::{may_equal, without_axis};
use crate::ops::{Class, Limit, Row, Site, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, NUM, NUM_SPLITS};
use crate::tensor::DType::*;
use crate::tensor::{Span, Tensor};
use anyhow::{Result, ensure};

/// More results than any real op has.
const MAX_PIECES: i64 = 1 << 16;

/// The places of the two operands that both splits have.
#[derive(Clone, Copy)]
struct Operands {
    input: usize,
    axis: usize,
}

const SPLIT: Operands = Operands { input: 1, axis: 0 };
const SPLIT_V: Operands = Operands { input: 0, axis: 2 };
/// Of SPLIT_V.
const SIZES: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        Row::several(Code::Split, 2..=2, |s| {
            infer_pieces(s, SPLIT, equal_extents)
        })
        .class(Class::View)
        .data(1..2)
        .eval_several(|s| eval_pieces(s, SPLIT))
        .int32_operands(&[SPLIT.axis])
        .dtypes(&[F32, I32, I64, I16, I8, U8])
        .dtype_versions(&[(I16, 4), (I32, 3), (I8, 2)]),
        Row::several(Code::SplitV, 3..=3, |s| {
            infer_pieces(s, SPLIT_V, |dim, count| listed_extents(s, dim, count))
        })
        .class(Class::View)
        .eval_several(|s| eval_pieces(s, SPLIT_V))
        .int32_operands(&[SPLIT_V.axis])
        .dtypes(&[F32, I32, I64, I16, I8, U8])
        .dtype_versions(&[(I8, 2)]),
        Row::several(Code::Unpack, 1..=1, infer_unpack)
            .class(Class::View)
            .eval_several(eval_unpack)
            .dtypes(&[F32, I32, I16, I8, U8, Bool])
            .limit(unpack_limit)
            .dtype_versions(&[(I16, 4), (Bool, 3), (I8, 2), (U8, 2)]),
    ]
}

/// Checks a number of results that a model asks for.
pub fn piece_count(count: i64) -> Result<usize> {
    ensure!(
        (1..=MAX_PIECES).contains(&count),
        "the number of pieces must be from 1 to {MAX_PIECES}, not {count}"
    );
    Ok(count as usize)
}

/// `divide` gets the extent of the split axis and the number of pieces, and gives the extent of each piece.
fn infer_pieces(
    s: &Site,
    operands: Operands,
    divide: impl FnOnce(Dim, usize) -> Result<Vec<Dim>>,
) -> Result<Vec<Type>> {
    let count = piece_count(s.attr(NUM_SPLITS))?;
    let mut pieces = Vec::new();

    if let Some(dims) = s.dims(operands.input)
        && let Some(axis) = s.axis(operands.axis, dims.len())?
    {
        for extent in divide(dims[axis], count)? {
            let mut dims = dims.to_vec();
            dims[axis] = extent;
            pieces.push(Type::new(s.dtype(operands.input), dims));
        }
    } else {
        // Each piece gets symbols of its own.
        pieces.resize_with(count, || same_rank_type(s, operands.input));
    }
    Ok(pieces)
}

fn equal_extents(dim: Dim, count: usize) -> Result<Vec<Dim>> {
    ensure!(
        dim.value().is_none_or(|extent| extent % count as i64 == 0),
        "{dim:?} does not split into {count} equal pieces"
    );
    Ok(vec![dim.exact_div(count.into()); count])
}

/// One size may be negative, and takes what the others leave.
fn listed_extents(s: &Site, dim: Dim, count: usize) -> Result<Vec<Dim>> {
    let Some(sizes) = s.ints(SIZES)? else {
        return Ok((0..count).map(|_| Dim::fresh()).collect());
    };

    let open = sizes.iter().filter(|&&size| size < 0).count();
    let taken = sizes
        .iter()
        .map(|&size| size.max(0))
        .fold(0, i64::saturating_add);
    let rest = dim.plus(Dim::known(-taken));
    let adds_up = rest
        .value()
        .is_none_or(|rest| rest == 0 || (rest > 0 && open == 1));
    ensure!(
        sizes.len() == count && open <= 1 && adds_up,
        "{dim:?} does not split into {count} pieces of {sizes:?}"
    );

    let extent = |size: i64| if size < 0 { rest } else { Dim::known(size) };
    Ok(sizes.into_iter().map(extent).collect())
}

fn eval_pieces(s: &Site, operands: Operands) -> Result<Vec<Tensor>> {
    let x = s.tensor(operands.input);
    let axis = axis_index(s.tensor(operands.axis).values()[0], x.rank())?;

    let mut pieces = Vec::new();
    let mut start = 0;
    for shape in s.outputs.iter().filter_map(|ty| ty.shape()) {
        pieces.push(x.narrowed(axis, Span::run(start, shape[axis])));
        start += shape[axis];
    }
    Ok(pieces)
}

fn infer_unpack(s: &Site) -> Result<Vec<Type>> {
    let count = piece_count(s.attr(NUM))?;
    let Some(dims) = s.dims(0) else {
        return Ok(vec![s.ty(0).clone(); count]);
    };

    let axis = axis_index(s.attr(AXIS), dims.len())?;
    ensure!(
        may_equal(dims[axis], count.into()),
        "axis {axis} of {} does not have {count} elements",
        s.ty(0)
    );
    Ok(vec![Type::new(s.dtype(0), without_axis(dims, axis)); count])
}

/// An open extent may be zero at run time, and so may any extent of an unknown rank.
fn unpack_limit(s: &Site) -> Option<Limit> {
    let may_be_empty = s.ty(0).count().is_none_or(|count| count == 0);
    may_be_empty.then_some(Limit::Other("takes no empty tensor"))
}

fn eval_unpack(s: &Site) -> Result<Vec<Tensor>> {
    let x = s.tensor(0);
    let axis = axis_index(s.attr(AXIS), x.rank())?;
    let shape = s.output_shape()?;

    let piece = |index| x.narrowed(axis, Span::run(index, 1)).reshaped(&shape);
    Ok((0..s.outputs.len()).map(piece).collect())
}
