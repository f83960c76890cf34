//! Expansions of layers: matrix products, resizing, and moves between space and batch.

use crate::conform::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{Builder, Limit};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};
use crate::tensor::DType;
use anyhow::Result;

// The operands of SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND after the data.
const BLOCK_SHAPE: usize = 1;
const MARGINS: usize = 2;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let result = match (op.code, limit) {
        (Code::BatchMatmul, Limit::DType(dtype)) if dtype.is_integer() => sum_of_products(b, op)?,
        (Code::BatchMatmul, Limit::Rank(most)) => with_merged_batch(b, op, most)?,
        (Code::ResizeNearestNeighbor, Limit::DType(DType::I32 | DType::I64 | DType::F64)) => {
            resize_by_gathers(b, op)?
        }
        (Code::SpaceToBatchNd, Limit::Other(_)) => space_to_batch(b, op)?,
        (Code::BatchToSpaceNd, Limit::Other(_)) => batch_to_space(b, op)?,
        _ => return Ok(None),
    };
    Ok(Some(vec![result]))
}

/// Floats would round where integers are exact or wrap around.
fn sum_of_products(b: &mut Builder, op: &Op) -> Result<Value> {
    let dtype = b.dtype(op.output());
    let is_narrow = dtype.size() < DType::I32.size();
    let accumulator = if is_narrow { DType::I32 } else { dtype };

    let mut x = b.cast(op.inputs[0], accumulator)?;
    let mut y = b.cast(op.inputs[1], accumulator)?;
    if op.attrs.get(ADJ_X) {
        x = transpose_matrices(b, x)?;
    }
    if op.attrs.get(ADJ_Y) {
        y = transpose_matrices(b, y)?;
    }

    // [rows, depth, 1] times [1, depth, columns], summed over the depth.
    let x = b.expand_dims(x, -1)?;
    let y = b.expand_dims(y, -3)?;
    let products = b.mul(x, y)?;
    let sums = b.reduce(Code::Sum, products, &[-2], false)?;
    b.cast(sums, dtype)
}

/// Swaps the last two axes.
pub fn transpose_matrices(b: &mut Builder, x: Value) -> Result<Value> {
    let mut order: Vec<_> = (0..b.rank(x)?).collect();
    if let [.., rows, columns] = &mut order[..] {
        std::mem::swap(rows, columns);
    }
    b.transpose(x, &order)
}

/// Of int32 scalars.
fn product(b: &mut Builder, factors: &[Value]) -> Result<Value> {
    let mut product = b.int(1);
    for &factor in factors {
        product = b.mul(product, factor)?;
    }
    Ok(product)
}

/// Merges the leading axes into one, so that `most` are left.
fn with_merged_batch(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let rank = b.rank(op.output())?;
    let merged = rank - most + 1;

    let mut operand_extents = Vec::new();
    let mut batch_shapes = Vec::new();
    for &x in &op.inputs {
        let ones = vec![b.int(1); rank - b.rank(x)?];
        let extents = [ones, b.dim_values(x)?].concat();
        batch_shapes.push(b.pack(&extents[..merged], 0)?);
        operand_extents.push(extents);
    }
    let batch_shape = b.apply(Code::BroadcastArgs, &batch_shapes)?;
    let batch = elements(b, batch_shape, merged as i64)?;

    let mut factors = Vec::new();
    for (&x, extents) in op.inputs.iter().zip(&operand_extents) {
        factors.push(merge_batch(b, x, extents, &batch, op.output())?);
    }
    let result = b.emit(op.code, &factors, op.attrs.clone())?;
    let extents = [&batch, &b.dim_values(result)?[1..]].concat();
    b.reshape_by(result, &extents)
}

/// Merges the axes of one factor that `batch` covers. If it broadcasts along only some of them, it is spread first.
fn merge_batch(
    b: &mut Builder,
    mut x: Value,
    extents: &[Value],
    batch: &[Value],
    result: Value,
) -> Result<Value> {
    let merged = batch.len();
    let (own_batch, rest) = extents.split_at(merged);
    let is_shared = own_batch
        .iter()
        .all(|&extent| b.fact(extent).int() == Some(1));

    let dims = b.dims(x)?;
    let result_dims = b.dims(result)?;
    let is_full = dims.len() >= result_dims.len() && dims[..merged] == result_dims[..merged];
    if !is_shared && !is_full {
        let shape = b.pack(&[batch, rest].concat(), 0)?;
        x = b.broadcast_to(x, shape)?;
    }

    let count = product(b, if is_shared { own_batch } else { batch })?;
    b.reshape_by(x, &[&[count], rest].concat())
}

/// The first `count` elements of a vector, as scalars.
fn elements(b: &mut Builder, vector: Value, count: i64) -> Result<Vec<Value>> {
    (0..count).map(|index| b.element(vector, index)).collect()
}

/// Resizing the numbers of an axis's pixels tells which ones to pick.
fn resize_by_gathers(b: &mut Builder, op: &Op) -> Result<Value> {
    let zero = b.int(0);
    let one = b.int(1);

    let mut x = op.inputs[0];
    for axis in [1, 2] {
        let old_extent = b.dim(x, axis)?;
        let new_extent = b.element(op.inputs[1], axis - 1)?;
        let numbers = b.apply(Code::Range, &[zero, old_extent, one])?;
        let numbers = b.cast(numbers, DType::F32)?;

        let column = b.reshape_to(numbers, &[1, -1, 1, 1])?;
        let size = b.pack(&[new_extent, one], 0)?;
        let resized = b.emit(op.code, &[column, size], op.attrs.clone())?;

        let picks = b.reshape_to(resized, &[-1])?;
        let picks = b.cast(picks, DType::I32)?;
        x = b.gather(x, picks, axis)?;
    }
    Ok(x)
}

/// The block's extents as scalars.
fn block_extents(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let block_shape = op.inputs[BLOCK_SHAPE];
    let count = b.known(b.dims(block_shape)?[0], "the number of blocked axes")?;
    elements(b, block_shape, count)
}

/// The paddings or crops with a row for every axis.
fn all_margins(b: &mut Builder, op: &Op, blocked: usize) -> Result<Value> {
    let trailing = b.rank(op.inputs[0])? - 1 - blocked;
    b.pad(op.inputs[MARGINS], &[[1, trailing as i64], [0, 0]])
}

/// Pads, and transposes `[batch, grid 1, block 1, grid 2, block 2, .., rest]` to `[blocks.., batch, grids.., rest]`.
fn space_to_batch(b: &mut Builder, op: &Op) -> Result<Value> {
    let block = block_extents(b, op)?;
    let blocked = block.len();
    let paddings = all_margins(b, op, blocked)?;
    let padded = b.apply(Code::Pad, &[op.inputs[0], paddings])?;

    let mut extents = b.dim_values(padded)?;
    let mut split = vec![extents[0]];
    for (axis, &size) in (1..).zip(&block) {
        extents[0] = b.mul(extents[0], size)?;
        extents[axis] = b.floor_div(extents[axis], size)?;
        split.extend([extents[axis], size]);
    }
    split.push(product(b, &extents[blocked + 1..])?);
    let blocks = b.reshape_by(padded, &split)?;

    let mut order: Vec<_> = (1..=blocked).map(|axis| 2 * axis).collect();
    order.push(0);
    order.extend((0..=blocked).map(|axis| 2 * axis + 1));
    let moved = b.transpose(blocks, &order)?;
    b.reshape_by(moved, &extents)
}

/// Transposes `[blocks.., batch, grids.., rest]` to `[batch, grid 1, block 1, grid 2, block 2, .., rest]`, and crops.
fn batch_to_space(b: &mut Builder, op: &Op) -> Result<Value> {
    let block = block_extents(b, op)?;
    let blocked = block.len();

    let mut extents = b.dim_values(op.inputs[0])?;
    let volume = product(b, &block)?;
    extents[0] = b.floor_div(extents[0], volume)?;
    let rest = product(b, &extents[blocked + 1..])?;
    let split = [&block, &extents[..=blocked], &[rest]].concat();
    let blocks = b.reshape_by(op.inputs[0], &split)?;

    let mut order = vec![blocked];
    for axis in 0..blocked {
        order.extend([blocked + 1 + axis, axis]);
    }
    order.push(2 * blocked + 1);
    let moved = b.transpose(blocks, &order)?;

    for (axis, &size) in (1..).zip(&block) {
        extents[axis] = b.mul(extents[axis], size)?;
    }
    let shape = b.pack(&extents, 0)?;
    let crops = all_margins(b, op, blocked)?;
    reshape_and_crop(b, moved, shape, crops)
}

fn reshape_and_crop(b: &mut Builder, x: Value, shape: Value, crops: Value) -> Result<Value> {
    let first_column = b.int(0);
    let begin = b.gather(crops, first_column, 1)?;
    let cropped = b.reduce(Code::Sum, crops, &[1], false)?;
    let whole = b.reshape(x, shape)?;
    let size = b.sub(shape, cropped)?;
    b.apply(Code::Slice, &[whole, begin, size])
}
