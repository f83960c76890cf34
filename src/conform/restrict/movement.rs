//! Ops that move elements, in terms of RESHAPE, SLICE, CONCATENATION and TRANSPOSE.

mod strided_slice;

use super::axes::{sizes_of_rank, volume};
use super::{joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::rank::axis_indices;
use crate::conform::{Replacement, expand};
use crate::ir::{Op, Value};
use crate::ops::{Builder, Limit, axis_index};
use crate::schema::keys::{AXIS, BLOCK_SIZE, MODE, OFFSET};
use crate::schema::{Code, MirrorPadMode};
use crate::tensor::DType;
use anyhow::{Context, Result};

/// Every platform joins this many tensors at once.
const MOST_JOINED: usize = 10;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Squeeze | Code::ExpandDims => reshape_like(b, x, op.output())?,
        Code::Transpose => transpose(b, op)?,
        Code::StridedSlice if op.attrs.get(OFFSET) => return Ok(None),
        Code::StridedSlice if b.as_constant(op.inputs[1]).is_none() => {
            strided_slice::from_computed_start(b, op)?
        }
        Code::StridedSlice => strided_slice::in_plain_form(b, op)?,
        Code::Slice if b.ty(x).same_shape(b.ty(op.output())) => x,
        Code::Split | Code::SplitV | Code::Unpack => return split(b, op).map(Some),
        Code::Pack => pack(b, op)?,
        Code::Concatenation => concatenate(b, op, limit)?,
        Code::Fill => b.broadcast_to(op.inputs[1], x)?,
        Code::BroadcastTo => broadcast_by_tiling(b, op)?,
        Code::Tile => tile_by_joining(b, x, &b.known_ints(op.inputs[1], "the multiples")?)?,
        Code::ReverseV2 => reverse(b, op)?,
        Code::MirrorPad => mirror(b, op)?,
        Code::Padv2 if b.uniform_value(op.inputs[2]) == Some(0.0) => {
            b.apply(Code::Pad, &op.inputs[..2])?
        }
        Code::SpaceToDepth | Code::DepthToSpace => swap_blocks(b, op)?,
        Code::SpaceToBatchNd | Code::BatchToSpaceNd => {
            return expand::expand(b, op, Limit::Other(""));
        }
        _ => return Ok(None),
    })
}

/// The costlier forms, for where neither the first nor another dtype or rank will do.
pub fn spell_out(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Pad | Code::Padv2 => pad_by_joining(b, op)?,
        Code::DepthToSpace => interleave_rows(b, op)?,
        Code::StridedSlice if !op.attrs.get(OFFSET) => strided_slice::by_picking(b, op)?,
        Code::BroadcastTo if matches!(b.dtype(x), DType::F32 | DType::I32) => {
            broadcast_by_multiplying(b, op)?
        }
        _ => return Ok(None),
    })
}

fn reshape_like(b: &mut Builder, x: Value, like: Value) -> Result<Value> {
    let dims = b.dims(like)?;
    let shape = b.constant_shape(&dims).context("several sizes are open")?;
    b.reshape(x, shape)
}

/// With axes counted from the front, and without those of size 1.
fn transpose(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.inputs[0])?;
    let permutation = b.known_ints(op.inputs[1], "the permutation")?;
    let permutation = axis_indices(&permutation, shape.len())?;

    let kept: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] != 1).collect();
    let squeezed_shape: Vec<_> = kept.iter().map(|&axis| shape[axis]).collect();
    let squeezed = reshaped(b, op.inputs[0], &squeezed_shape)?;

    let place_among_kept = |axis| kept.binary_search(axis).ok();
    let order: Vec<_> = permutation.iter().filter_map(place_among_kept).collect();
    let moved = b.transpose(squeezed, &order)?;
    shaped_as(b, moved, op.output())
}

/// A slice for each result.
fn split(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let (x, axis) = match op.code {
        Code::Split => (op.inputs[1], b.known_int(op.inputs[0], "the axis")?),
        Code::SplitV => (op.inputs[0], b.known_int(op.inputs[2], "the axis")?),
        _ => (op.inputs[0], op.attrs.get(AXIS)),
    };
    let axis = axis_index(axis, b.rank(x)?)?;

    let mut pieces = Vec::new();
    let mut start = 0;
    for &output in &op.outputs {
        let len = match op.code {
            Code::Unpack => 1,
            _ => sizes(b, output)?[axis],
        };
        let piece = part(b, x, axis, start, len)?;
        pieces.push(shaped_as(b, piece, output)?);
        start += len;
    }
    Ok(pieces)
}

/// The axes around `axis` are merged, so the rank is no obstacle.
fn join_as_rows(b: &mut Builder, op: &Op, axis: usize) -> Result<Value> {
    let rows = volume(&sizes(b, op.output())?[..axis]);
    let mut parts = Vec::new();
    for &x in &op.inputs {
        parts.push(b.reshape_to(x, &[1, rows, -1])?);
    }
    let whole = joined(b, &parts, 2)?;
    shaped_as(b, whole, op.output())
}

fn pack(b: &mut Builder, op: &Op) -> Result<Value> {
    let axis = axis_index(op.attrs.get(AXIS), b.rank(op.output())?)?;
    join_as_rows(b, op, axis)
}

/// On fewer axes, or else without the empty parts and as a tree of small concatenations.
fn concatenate(b: &mut Builder, op: &Op, limit: Limit) -> Result<Value> {
    let axis = axis_index(op.attrs.get(AXIS), b.rank(op.output())?)?;
    if matches!(limit, Limit::Rank(_)) {
        return join_as_rows(b, op, axis);
    }

    let mut parts = op.inputs.to_vec();
    parts.retain(|&part| b.ty(part).count() != Some(0));
    while parts.len() > MOST_JOINED {
        parts = parts
            .chunks(MOST_JOINED)
            .map(|chunk| joined(b, chunk, axis))
            .collect::<Result<_>>()?;
    }
    joined(b, &parts, axis)
}

fn broadcast_by_tiling(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.inputs[0])?;
    let wanted = sizes(b, op.output())?;
    let shape = [vec![1; wanted.len() - shape.len()], shape].concat();

    let multiple_of = |axis: usize| if shape[axis] == 1 { wanted[axis] } else { 1 };
    let multiples: Vec<_> = (0..shape.len()).map(multiple_of).collect();
    let x = reshaped(b, op.inputs[0], &shape)?;
    let multiples = b.ints(&multiples);
    b.apply(Code::Tile, &[x, multiples])
}

fn broadcast_by_multiplying(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let one = b.scalar_like(x, 1.0);
    let shape = b.ints(&sizes(b, op.output())?);
    let ones = b.broadcast_to(one, shape)?;
    b.mul(x, ones)
}

fn tile_by_joining(b: &mut Builder, mut x: Value, multiples: &[i64]) -> Result<Value> {
    for (axis, &multiple) in multiples.iter().enumerate() {
        x = repeat_along(b, x, axis, multiple as usize)?;
    }
    Ok(x)
}

/// Doubles until the copies that are left fit into one op.
fn repeat_along(b: &mut Builder, mut x: Value, axis: usize, mut times: usize) -> Result<Value> {
    let mut left_over = Vec::new();
    while times > MOST_JOINED {
        if times % 2 == 1 {
            left_over.push(x);
        }
        x = b.concat(&[x, x], axis as i64)?;
        times /= 2;
    }
    joined(b, &[vec![x; times], left_over].concat(), axis)
}

/// One axis at a time, and a single one by gathering.
fn reverse(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    let axes = b.known_ints(op.inputs[1], "the axes")?;
    if let [axis] = axes[..] {
        let shape = sizes(b, x)?;
        let axis = axis_index(axis, shape.len())?;
        let len = shape[axis];
        let places = b.listed_indices(&[len], |place| len - 1 - place)?;
        return b.gather(x, places, axis as i64);
    }

    for axis in axes {
        x = reverse_axis(b, x, axis)?;
    }
    Ok(x)
}

fn reverse_axis(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    let axes = b.ints(&[axis]);
    b.apply(Code::ReverseV2, &[x, axes])
}

/// The amounts that a pad adds before and after each axis.
fn paddings(b: &Builder, op: &Op) -> Result<Vec<[i64; 2]>> {
    let amounts = b.known_ints(op.inputs[1], "the paddings")?;
    let (pairs, _) = amounts.as_chunks();
    Ok(pairs.to_vec())
}

/// A gather for each padded axis.
fn mirror(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    let shape = sizes(b, x)?;
    let mode = op.attrs.get(MODE);

    for (axis, [before, after]) in paddings(b, op)?.into_iter().enumerate() {
        if before == 0 && after == 0 {
            continue;
        }
        let len = shape[axis];
        let source_of = |place| mirrored_place(place - before, len, mode);
        let sources = b.listed_indices(&[before + len + after], source_of)?;
        x = b.gather(x, sources, axis as i64)?;
    }
    Ok(x)
}

/// The place within an axis of length `len` that a place outside of it mirrors.
fn mirrored_place(place: i64, len: i64, mode: MirrorPadMode) -> i64 {
    let repeats_edge = i64::from(mode == MirrorPadMode::Symmetric);
    if place < 0 {
        return -place - repeats_edge;
    }
    place.min(2 * (len - 1) + repeats_edge - place)
}

fn pad_by_joining(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    let filler = op.inputs.get(2).copied().unwrap_or_else(|| b.zero_like(x));
    let filler = reshaped(b, filler, &[])?;

    for (axis, [before, after]) in paddings(b, op)?.into_iter().enumerate() {
        let mut parts = Vec::new();
        if before > 0 {
            parts.push(margin(b, x, axis, before, filler)?);
        }
        parts.push(x);
        if after > 0 {
            parts.push(margin(b, x, axis, after, filler)?);
        }
        x = joined(b, &parts, axis)?;
    }
    Ok(x)
}

/// A block of `filler` that joins `x` along `axis`.
fn margin(b: &mut Builder, x: Value, axis: usize, len: i64, filler: Value) -> Result<Value> {
    let mut shape = sizes(b, x)?;
    shape[axis] = len;
    let shape = b.ints(&shape);
    b.broadcast_to(filler, shape)
}

/// SPACE_TO_DEPTH and DEPTH_TO_SPACE both swap the two middle axes of a view with four.
fn swap_blocks(b: &mut Builder, op: &Op) -> Result<Value> {
    let block = op.attrs.get(BLOCK_SIZE);
    let is_to_depth = op.code == Code::SpaceToDepth;
    let deep_image = if is_to_depth {
        op.output()
    } else {
        op.inputs[0]
    };
    let [batch, height, width, depth] = sizes_of_rank(b, deep_image)?;

    let view = if is_to_depth {
        [batch * height, block, width, depth / block]
    } else {
        [batch * height, width, block, depth / block]
    };
    let view = b.reshape_to(op.inputs[0], &view)?;
    let swapped = b.transpose(view, &[0, 2, 1, 3])?;
    shaped_as(b, swapped, op.output())
}

/// DEPTH_TO_SPACE with no transposition: each part of the depth holds one row of every block.
fn interleave_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    const DEPTH_AXIS: usize = 3;
    let x = op.inputs[0];
    let [batch, height, _, depth] = sizes_of_rank(b, x)?;
    let block = op.attrs.get(BLOCK_SIZE);
    let row_depth = depth / block;

    let mut rows = Vec::new();
    for index in 0..block {
        let row = b.narrow(x, DEPTH_AXIS, index * row_depth, row_depth)?;
        rows.push(b.reshape_to(row, &[batch * height, -1])?);
    }
    let whole = joined(b, &rows, 1)?;
    shaped_as(b, whole, op.output())
}
