//! Ops that resize an image, or move its blocks to the batch.

use super::Site;
use super::matmul::floats;
use super::neural::split_evenly;
use super::row::{Class, Limit, Row, version_if};
use super::shapes::around_axis;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ALIGN_CORNERS, HALF_PIXEL_CENTERS};
use crate::tensor::{DType::*, Span, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let resize = |code| {
        Row::new(code, 2..=2, infer_resize)
            .int32_operands(&[1])
            .dtype_versions(&[(I16, 4), (I8, 2)])
    };
    let blocks = |row: Row| {
        row.int32_operands(&[1, 2])
            .dtypes(&[F32, I32, I64, I8, U8])
            .limit(block_limit)
            .dtype_versions(&[(I8, 2)])
            .version(|s| version_if(s.rank(0) != Some(4), 3))
    };
    vec![
        resize(Code::ResizeBilinear)
            .eval(eval_bilinear)
            .dtypes(&[F32])
            .version(|s| version_if(s.attr(HALF_PIXEL_CENTERS), 3)),
        resize(Code::ResizeNearestNeighbor)
            .class(Class::Move)
            .eval(eval_nearest)
            .dtypes(&[F32, U8, I8, I16])
            .limit(fixed_point_limit)
            .version(|s| version_if(is_shifted(s), 3)),
        blocks(Row::new(Code::SpaceToBatchNd, 3..=3, infer_space_to_batch))
            .eval(eval_space_to_batch),
        blocks(Row::new(Code::BatchToSpaceNd, 3..=3, infer_batch_to_space))
            .class(Class::Move)
            .eval(eval_batch_to_space),
    ]
}

fn is_shifted(s: &Site) -> bool {
    s.attr(ALIGN_CORNERS) || s.attr(HALF_PIXEL_CENTERS)
}

fn infer_resize(s: &Site) -> Result<Type> {
    ensure!(
        !(s.attr(ALIGN_CORNERS) && s.attr(HALF_PIXEL_CENTERS)),
        "it cannot align both corners and pixel centres"
    );
    let ([batch, height, width, channels], [count]) = (s.dims_of_rank(0)?, s.dims_of_rank(1)?);
    ensure!(
        count.merge(Dim::known(2)).is_some(),
        "the size must be a height and a width, but is {}",
        s.ty(1)
    );
    let size = s
        .extents(1)?
        .unwrap_or_else(|| vec![Dim::fresh(), Dim::fresh()]);
    ensure!(
        ![height, width, size[0], size[1]]
            .iter()
            .any(|dim| dim.is(0)),
        "an image must have pixels"
    );
    Ok(Type::new(s.dtype(0), [batch, size[0], size[1], channels]))
}

/// Where each output pixel of an axis lies in the input. The rounding of float32 decides between neighbours.
fn positions(s: &Site, input: usize, output: usize) -> impl Iterator<Item = f32> + use<> {
    let ends = usize::from(s.attr(ALIGN_CORNERS) && output > 1);
    let scale = (input - ends) as f32 / (output - ends) as f32;
    let centre = if s.attr(HALF_PIXEL_CENTERS) { 0.5 } else { 0.0 };
    (0..output).map(move |index| (index as f32 + centre) * scale)
}

fn nearest(s: &Site, input: usize, output: usize) -> Vec<usize> {
    let snap = if s.attr(ALIGN_CORNERS) {
        f32::round
    } else {
        f32::floor
    };
    positions(s, input, output)
        .map(|position| (snap(position) as usize).min(input - 1))
        .collect()
}

/// The plain uint8 kernel steps in 16.16 fixed point, and so picks other pixels for some sizes.
fn fixed_point_limit(s: &Site) -> Option<Limit> {
    let agrees = |axis: usize| {
        let (input, output) = (
            s.dims(0)?[axis].value()? as usize,
            s.outputs[0].dims.as_ref()?[axis].value()? as usize,
        );
        let step = (input << 16) / output + 1;
        Some(
            (0..output)
                .map(|index| ((index * step) >> 16).min(input - 1))
                .eq(nearest(s, input, output)),
        )
    };
    (s.dtype(0) == U8 && !is_shifted(s) && [1, 2].map(agrees) != [Some(true); 2])
        .then_some(Limit::DType(U8))
}

fn eval_nearest(s: &Site) -> Result<Tensor> {
    let (input, output) = (s.tensor(0).shape(), s.output_shape()?);
    let [rows, columns] = [1, 2].map(|axis| nearest(s, input[axis], output[axis]));
    let rows = (0..input[0]).flat_map(|image| rows.iter().map(move |row| image * input[1] + row));
    let starts = rows.flat_map(|row| {
        columns
            .iter()
            .map(move |column| (row * input[2] + column) * input[3])
    });
    Ok(s.tensor(0).take(&output, input[3], starts))
}

fn eval_bilinear(s: &Site) -> Result<Tensor> {
    let (x, input, output) = (floats(s.tensor(0))?, s.tensor(0).shape(), s.output_shape()?);
    let centre = if s.attr(HALF_PIXEL_CENTERS) { 0.5 } else { 0.0 };
    let [rows, columns] = [1, 2].map(|axis| {
        let pixel = |position: f32| (position as usize).min(input[axis] - 1);
        let between = |position: f32| {
            (
                pixel(position.floor()),
                pixel(position.ceil()),
                position - position.floor(),
            )
        };
        positions(s, input[axis], output[axis])
            .map(|position| between(position - centre))
            .collect::<Vec<_>>()
    });
    let mix = |a: f32, b: f32, share: f32| a + (b - a) * share;
    let mut out = Vec::with_capacity(output.iter().product());
    for image in x.chunks(input[1..].iter().product::<usize>().max(1)) {
        let pixel =
            |row: usize, column: usize| &image[(row * input[2] + column) * input[3]..][..input[3]];
        for &(top, bottom, down) in &rows {
            for &(left, right, across) in &columns {
                let line = |row| {
                    pixel(row, left)
                        .iter()
                        .zip(pixel(row, right))
                        .map(|(&a, &b)| mix(a, b, across))
                };
                out.extend(line(top).zip(line(bottom)).map(|(a, b)| mix(a, b, down)));
            }
        }
    }
    Ok(Tensor::from_vec(&output, out))
}

fn block_limit(s: &Site) -> Option<Limit> {
    let fits = match (s.rank(0), s.ty(1).count()) {
        (Some(rank), count) => {
            (3..=4).contains(&rank) && count.is_none_or(|count| count + 2 == rank)
        }
        (None, _) => false,
    };
    (!fits).then_some(Limit::Other(
        "needs one or two blocked axes between the batch and the channels",
    ))
}

/// The extent of a block, and the sum of the two paddings or crops, for each blocked axis.
fn blocks(s: &Site) -> Result<Option<Vec<(Dim, Dim)>>> {
    let ([count], [pairs, two]) = (s.dims_of_rank(1)?, s.dims_of_rank(2)?);
    let fits = count.merge(pairs).and(two.merge(Dim::known(2))).is_some();
    ensure!(
        fits,
        "the margins {} do not match the block {}",
        s.ty(2),
        s.ty(1)
    );
    let Some(block) = s.extents(1)? else {
        return Ok(None);
    };
    ensure!(
        !block.iter().any(|dim| dim.is(0)),
        "a block must not be empty"
    );
    ensure!(
        s.rank(0).is_none_or(|rank| rank > block.len()),
        "the block {block:?} does not match {}",
        s.ty(0)
    );
    let margins = s.extents(2)?;
    let margin = |axis: usize| {
        margins
            .as_ref()
            .map_or_else(Dim::fresh, |ends| ends[2 * axis].plus(ends[2 * axis + 1]))
    };
    Ok(Some(
        block
            .into_iter()
            .enumerate()
            .map(|(axis, extent)| (extent, margin(axis)))
            .collect(),
    ))
}

fn infer_space_to_batch(s: &Site) -> Result<Type> {
    let (Some(blocks), Some(dims)) = (blocks(s)?, s.dims(0)) else {
        return Ok(Type::of_rank(s.dtype(0), s.rank(0)));
    };
    let mut dims = dims.to_vec();
    for (axis, (block, padding)) in (1..).zip(blocks) {
        (dims[0], dims[axis]) = (
            dims[0].times(block),
            split_evenly(dims[axis].plus(padding), block)?,
        );
    }
    Ok(Type::new(s.dtype(0), dims))
}

fn infer_batch_to_space(s: &Site) -> Result<Type> {
    let (Some(blocks), Some(dims)) = (blocks(s)?, s.dims(0)) else {
        return Ok(Type::of_rank(s.dtype(0), s.rank(0)));
    };
    let mut dims = dims.to_vec();
    for (axis, (block, crop)) in (1..).zip(blocks) {
        let whole = dims[axis].times(block);
        dims[0] = split_evenly(dims[0], block)?;
        dims[axis] = crop
            .value()
            .map_or_else(Dim::fresh, |crop| whole.plus(Dim::known(-crop)));
        ensure!(
            dims[axis].value().is_none_or(|rest| rest >= 0),
            "{crop:?} cannot be cropped from {whole:?}"
        );
    }
    Ok(Type::new(s.dtype(0), dims))
}

fn sizes(s: &Site, operand: usize) -> Vec<usize> {
    s.tensor(operand)
        .values::<i64>()
        .iter()
        .map(|&size| size as usize)
        .collect()
}

/// Moves one axis at a time, the last first, so that the first ends up outermost in the batch.
fn eval_space_to_batch(s: &Site) -> Result<Tensor> {
    let (mut x, paddings) = (s.tensor(0).clone(), sizes(s, 2));
    for (index, block) in sizes(s, 1).into_iter().enumerate().rev() {
        let mut shape = x.shape().to_vec();
        let (outer, extent, inner) = around_axis(&shape, index + 1);
        let [before, own, after] =
            [paddings[2 * index], extent, paddings[2 * index + 1]].map(|len| len * inner);
        let runs = (0..outer).flat_map(|row| [(1, 0, before), (0, row * own, own), (1, 0, after)]);
        let count = (extent + paddings[2 * index] + paddings[2 * index + 1]) / block;
        let zeros = Tensor::zeros(x.dtype(), &[before.max(after)]);
        (shape[0], shape[index + 1]) = (shape[0] * block, count);
        x = Tensor::join(&[x, zeros], &[outer * count, block, inner], runs)
            .permuted(&[1, 0, 2])
            .reshaped(&shape);
    }
    Ok(x)
}

fn eval_batch_to_space(s: &Site) -> Result<Tensor> {
    let (mut x, crops, output) = (s.tensor(0).clone(), sizes(s, 2), s.output_shape()?);
    for (index, block) in sizes(s, 1).into_iter().enumerate() {
        let (mut shape, axis) = (x.shape().to_vec(), index + 1);
        let (outer, extent, inner) = around_axis(&shape, axis);
        (shape[0], shape[axis]) = (shape[0] / block, extent * block);
        let whole = x
            .reshaped(&[block, outer / block * extent, inner])
            .permuted(&[1, 0, 2])
            .reshaped(&shape);
        x = whole.narrowed(axis, Span::run(crops[2 * index], output[axis]));
    }
    Ok(x)
}
