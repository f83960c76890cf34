//! Ops that move the pixels of each block of an image to the batch, and back.

use crate::ir::{Dim, Type};
use crate::ops::operands::same_rank_type;
use crate::ops::row::version_if;
use crate::ops::shapes::{AroundAxis, is_negative, may_equal, split_evenly};
use crate::ops::{Class, Limit, Row, Site};
use crate::schema::Code;
use crate::tensor::DType::*;
use crate::tensor::{Span, Tensor};
use anyhow::{Result, ensure};

const INPUT: usize = 0;
/// An extent for each blocked axis. Those axes follow the batch.
const BLOCK_SHAPE: usize = 1;
/// The paddings or the crops, before and after each blocked axis.
const MARGINS: usize = 2;

pub fn rows() -> Vec<Row> {
    vec![
        block_move(Code::SpaceToBatchNd, infer_space_to_batch).eval(eval_space_to_batch),
        block_move(Code::BatchToSpaceNd, infer_batch_to_space)
            .class(Class::Move)
            .eval(eval_batch_to_space),
    ]
}

fn block_move(code: Code, infer: fn(&Site) -> Result<Type>) -> Row {
    Row::new(code, 3..=3, infer)
        .int32_operands(&[BLOCK_SHAPE, MARGINS])
        .dtypes(&[F32, I32, I64, I8, U8])
        .limit(block_limit)
        .dtype_versions(&[(I8, 2)])
        .version(|s| version_if(s.rank(INPUT) != Some(4), 3))
}

fn block_limit(s: &Site) -> Option<Limit> {
    let blocked_axes = s.ty(BLOCK_SHAPE).count();
    if let Some(rank @ 3..=4) = s.rank(INPUT)
        && blocked_axes.is_none_or(|count| count + 2 == rank)
    {
        return None;
    }
    Some(Limit::Other(
        "needs one or two blocked axes between the batch and the channels",
    ))
}

struct BlockedAxis {
    axis: usize,
    block: Dim,
    /// The sum of the two paddings or crops.
    margin: Dim,
}

/// `None` if their number is unknown.
fn blocked_axes(s: &Site) -> Result<Option<Vec<BlockedAxis>>> {
    let [count] = s.dims_of_rank(BLOCK_SHAPE)?;
    let [pairs, two] = s.dims_of_rank(MARGINS)?;
    ensure!(
        may_equal(count, pairs) && may_equal(two, Dim::known(2)),
        "the margins {} do not match the block {}",
        s.ty(MARGINS),
        s.ty(BLOCK_SHAPE)
    );

    let Some(shape) = s.extents(BLOCK_SHAPE)? else {
        return Ok(None);
    };
    ensure!(
        !shape.iter().any(|dim| dim.is(0)),
        "a block must not be empty"
    );
    ensure!(
        s.rank(INPUT).is_none_or(|rank| rank > shape.len()),
        "the block {shape:?} does not match {}",
        s.ty(INPUT)
    );

    let margins = s.extents(MARGINS)?;
    let mut axes = Vec::new();
    for (index, block) in shape.into_iter().enumerate() {
        let margin = match &margins {
            Some(margins) => margins[2 * index].plus(margins[2 * index + 1]),
            None => Dim::fresh(),
        };
        axes.push(BlockedAxis {
            axis: index + 1,
            block,
            margin,
        });
    }
    Ok(Some(axes))
}

fn infer_space_to_batch(s: &Site) -> Result<Type> {
    let (Some(axes), Some(dims)) = (blocked_axes(s)?, s.dims(INPUT)) else {
        return Ok(same_rank_type(s, INPUT));
    };

    let mut dims = dims.to_vec();
    for BlockedAxis {
        axis,
        block,
        margin,
    } in axes
    {
        dims[0] = dims[0].times(block);
        dims[axis] = split_evenly(dims[axis].plus(margin), block)?;
    }
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn infer_batch_to_space(s: &Site) -> Result<Type> {
    let (Some(axes), Some(dims)) = (blocked_axes(s)?, s.dims(INPUT)) else {
        return Ok(same_rank_type(s, INPUT));
    };

    let mut dims = dims.to_vec();
    for BlockedAxis {
        axis,
        block,
        margin,
    } in axes
    {
        dims[0] = split_evenly(dims[0], block)?;

        let whole = dims[axis].times(block);
        dims[axis] = match margin.value() {
            Some(crop) => whole.plus(Dim::known(-crop)),
            None => Dim::fresh(),
        };
        ensure!(
            !is_negative(dims[axis]),
            "{margin:?} cannot be cropped from {whole:?}"
        );
    }
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn sizes(s: &Site, operand: usize) -> Vec<usize> {
    let values = s.tensor(operand).values::<i64>();
    values.iter().map(|&size| size as usize).collect()
}

/// Moves one axis at a time, the last first, so that the first ends up outermost in the batch.
fn eval_space_to_batch(s: &Site) -> Result<Tensor> {
    let paddings = sizes(s, MARGINS);

    let mut x = s.tensor(INPUT).clone();
    for (index, block) in sizes(s, BLOCK_SHAPE).into_iter().enumerate().rev() {
        let axis = index + 1;
        let padded = pad_with_zeros(x, axis, paddings[2 * index], paddings[2 * index + 1]);
        x = move_to_batch(&padded, axis, block);
    }
    Ok(x)
}

fn pad_with_zeros(x: Tensor, axis: usize, before: usize, after: usize) -> Tensor {
    const DATA: usize = 0;
    const ZEROS: usize = 1;

    let AroundAxis {
        outer,
        extent,
        inner,
    } = AroundAxis::new(x.shape(), axis);
    let zeros = Tensor::zeros(x.dtype(), &[before.max(after) * inner]);
    let mut shape = x.shape().to_vec();
    shape[axis] = before + extent + after;

    let row_len = extent * inner;
    let runs = (0..outer).flat_map(|row| {
        [
            (ZEROS, 0, before * inner),
            (DATA, row * row_len, row_len),
            (ZEROS, 0, after * inner),
        ]
    });
    Tensor::join(&[x, zeros], &shape, runs)
}

/// Makes the place within a block of `axis` the outermost part of the batch.
fn move_to_batch(x: &Tensor, axis: usize, block: usize) -> Tensor {
    let AroundAxis {
        outer,
        extent,
        inner,
    } = AroundAxis::new(x.shape(), axis);
    let mut shape = x.shape().to_vec();
    shape[0] *= block;
    shape[axis] /= block;

    let blocks = x.reshaped(&[outer * (extent / block), block, inner]);
    blocks.permuted(&[1, 0, 2]).reshaped(&shape)
}

fn eval_batch_to_space(s: &Site) -> Result<Tensor> {
    let crops = sizes(s, MARGINS);
    let output = s.output_shape()?;

    let mut x = s.tensor(INPUT).clone();
    for (index, block) in sizes(s, BLOCK_SHAPE).into_iter().enumerate() {
        let axis = index + 1;
        let kept = Span::run(crops[2 * index], output[axis]);
        x = move_from_batch(&x, axis, block).narrowed(axis, kept);
    }
    Ok(x)
}

/// The inverse of [`move_to_batch`].
fn move_from_batch(x: &Tensor, axis: usize, block: usize) -> Tensor {
    let AroundAxis {
        outer,
        extent,
        inner,
    } = AroundAxis::new(x.shape(), axis);
    let mut shape = x.shape().to_vec();
    shape[0] /= block;
    shape[axis] *= block;

    let blocks = x.reshaped(&[block, outer / block * extent, inner]);
    blocks.permuted(&[1, 0, 2]).reshaped(&shape)
}
