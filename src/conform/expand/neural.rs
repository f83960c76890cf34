//! Expansions of layers: convolutions, pools, products and normalizations.

use crate::conform::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{Builder, Limit};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};
use crate::tensor::DType;
use anyhow::Result;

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
    let working = if dtype.size() < 4 { DType::I32 } else { dtype };
    let (mut x, mut y) = (
        b.cast(op.inputs[0], working)?,
        b.cast(op.inputs[1], working)?,
    );
    for (factor, is_flipped) in [(&mut x, op.attrs.get(ADJ_X)), (&mut y, op.attrs.get(ADJ_Y))] {
        if is_flipped {
            let rank = b.rank(*factor)?;
            *factor = b.transpose(
                *factor,
                &(0..rank - 2)
                    .chain([rank - 1, rank - 2])
                    .collect::<Vec<_>>(),
            )?;
        }
    }
    let (x, y) = (b.expand_dims(x, -1)?, b.expand_dims(y, -3)?);
    let products = b.mul(x, y)?;
    let sums = b.reduce(Code::Sum, products, &[-2], false)?;
    b.cast(sums, dtype)
}

fn product(b: &mut Builder, factors: &[Value]) -> Result<Value> {
    factors
        .iter()
        .try_fold(b.int(1), |product, &factor| b.mul(product, factor))
}

/// Merges the leading axes into one. An operand that broadcasts along only some of them is spread first.
fn with_merged_batch(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let dims = b.dims(op.output())?;
    let merged = dims.len() - most + 1;
    let (mut shapes, mut heads) = (Vec::new(), Vec::new());
    for &x in &op.inputs {
        let extents = [vec![b.int(1); dims.len() - b.rank(x)?], b.dim_values(x)?].concat();
        heads.push(b.pack(&extents[..merged], 0)?);
        shapes.push(extents);
    }
    let head = b.apply(Code::BroadcastArgs, &heads)?;
    let head: Vec<_> = (0..merged as i64)
        .map(|axis| b.element(head, axis))
        .collect::<Result<_>>()?;
    let mut factors = Vec::new();
    for (&(mut x), extents) in op.inputs.iter().zip(shapes) {
        let (own, rest) = extents.split_at(merged);
        let is_shared = own.iter().all(|&extent| b.fact(extent).int() == Some(1));
        if !is_shared && (b.rank(x)? < dims.len() || b.dims(x)?[..merged] != dims[..merged]) {
            let shape = b.pack(&[&head, rest].concat(), 0)?;
            x = b.broadcast_to(x, shape)?;
        }
        let count = product(b, if is_shared { own } else { &head })?;
        factors.push(b.reshape_by(x, &[&[count], rest].concat())?);
    }
    let result = b.emit(op.code, &factors, op.attrs.clone())?;
    let extents = [&head, &b.dim_values(result)?[1..]].concat();
    b.reshape_by(result, &extents)
}

/// Resizing the numbers of an axis's pixels tells which ones to pick.
fn resize_by_gathers(b: &mut Builder, op: &Op) -> Result<Value> {
    let (mut x, zero, one) = (op.inputs[0], b.int(0), b.int(1));
    for axis in [1, 2] {
        let (input, output) = (b.dim(x, axis)?, b.element(op.inputs[1], axis - 1)?);
        let numbers = b.apply(Code::Range, &[zero, input, one])?;
        let numbers = b.cast(numbers, DType::F32)?;
        let (column, size) = (
            b.reshape_to(numbers, &[1, -1, 1, 1])?,
            b.pack(&[output, one], 0)?,
        );
        let picked = b.emit(op.code, &[column, size], op.attrs.clone())?;
        let picked = b.reshape_to(picked, &[-1])?;
        let picked = b.cast(picked, DType::I32)?;
        x = b.gather(x, picked, axis)?;
    }
    Ok(x)
}

/// The block's extents as scalars.
fn block_extents(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let count = b.known(b.dims(op.inputs[1])?[0], "the number of blocked axes")?;
    (0..count)
        .map(|axis| b.element(op.inputs[1], axis))
        .collect()
}

/// The paddings or crops with a row for every axis.
fn all_margins(b: &mut Builder, op: &Op, blocked: usize) -> Result<Value> {
    let trailing = b.rank(op.inputs[0])? - 1 - blocked;
    b.pad(op.inputs[2], &[[1, trailing as i64], [0, 0]])
}

fn space_to_batch(b: &mut Builder, op: &Op) -> Result<Value> {
    let block = block_extents(b, op)?;
    let (count, paddings) = (block.len(), all_margins(b, op, block.len())?);
    let padded = b.apply(Code::Pad, &[op.inputs[0], paddings])?;
    let mut extents = b.dim_values(padded)?;
    let mut split = vec![extents[0]];
    for (axis, &size) in (1..).zip(&block) {
        (extents[0], extents[axis]) = (b.mul(extents[0], size)?, b.floor_div(extents[axis], size)?);
        split.extend([extents[axis], size]);
    }
    split.push(product(b, &extents[count + 1..])?);
    let blocks = b.reshape_by(padded, &split)?;
    let order = (1..=count)
        .map(|axis| 2 * axis)
        .chain([0])
        .chain((0..=count).map(|axis| 2 * axis + 1));
    let moved = b.transpose(blocks, &order.collect::<Vec<_>>())?;
    b.reshape_by(moved, &extents)
}

fn batch_to_space(b: &mut Builder, op: &Op) -> Result<Value> {
    let block = block_extents(b, op)?;
    let (count, mut extents, volume) = (
        block.len(),
        b.dim_values(op.inputs[0])?,
        product(b, &block)?,
    );
    extents[0] = b.floor_div(extents[0], volume)?;
    let split = [
        &block,
        &extents[..=count],
        &[product(b, &extents[count + 1..])?],
    ]
    .concat();
    let blocks = b.reshape_by(op.inputs[0], &split)?;
    let order = [count]
        .into_iter()
        .chain((0..count).flat_map(|axis| [count + 1 + axis, axis]))
        .chain([2 * count + 1]);
    let moved = b.transpose(blocks, &order.collect::<Vec<_>>())?;
    for (axis, &size) in (1..).zip(&block) {
        extents[axis] = b.mul(extents[axis], size)?;
    }
    let (shape, crops, first) = (b.pack(&extents, 0)?, all_margins(b, op, count)?, b.int(0));
    let (begin, cut) = (
        b.gather(crops, first, 1)?,
        b.reduce(Code::Sum, crops, &[1], false)?,
    );
    let (whole, size) = (b.reshape(moved, shape)?, b.sub(shape, cut)?);
    b.apply(Code::Slice, &[whole, begin, size])
}
