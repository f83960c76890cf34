//! Ops that move elements, in terms of RESHAPE, SLICE, CONCATENATION and TRANSPOSE.

use super::indexing::pick;
use super::{joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::Replacement;
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Limit, Site, Step, axis_index, slice_steps};
use crate::schema::keys::{AXIS, BLOCK_SIZE, MODE, OFFSET};
use crate::schema::{Code, MirrorPadMode};
use crate::target::Lack;
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};

/// Every platform joins this many tensors at once.
const MOST_JOINED: usize = 10;

pub fn expand(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Squeeze | Code::ExpandDims => reshape_like(b, x, op.output())?,
        Code::Transpose => transpose(b, op)?,
        Code::StridedSlice if op.attrs.get(OFFSET) => return Ok(None),
        Code::StridedSlice if b.as_constant(op.inputs[1]).is_none() => {
            slice_from_computed_start(b, op)?
        }
        Code::StridedSlice => strided_slice(b, op)?,
        Code::Slice if let Some(result) = whole_slice(b, op) => result,
        Code::Split | Code::SplitV | Code::Unpack => return split(b, op).map(Some),
        Code::Pack => pack(b, op)?,
        Code::Concatenation => concatenate(b, op, lack)?,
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
            return crate::conform::expand::expand(b, op, Limit::Other(""));
        }
        _ => return Ok(None),
    })
}

/// The costlier forms, for where neither the first nor another dtype or rank will do.
pub fn spell_out(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    let Some(&x) = op.inputs.first() else {
        return Ok(None);
    };
    one(match op.code {
        Code::Pad | Code::Padv2 => pad_by_joining(b, op)?,
        Code::DepthToSpace => interleave_rows(b, op)?,
        Code::StridedSlice if !op.attrs.get(OFFSET) => slice_by_picking(b, op)?,
        Code::BroadcastTo if matches!(b.dtype(x), DType::F32 | DType::I32) => {
            let one = b.scalar_like(x, 1.0);
            let shape = sizes(b, op.output()).map(|sizes| b.ints(&sizes))?;
            let ones = b.broadcast_to(one, shape)?;
            b.mul(x, ones)?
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
    let (own, order) = (
        sizes(b, op.inputs[0])?,
        b.known_ints(op.inputs[1], "the permutation")?,
    );
    let order: Vec<_> = order
        .into_iter()
        .map(|axis| axis_index(axis, own.len()))
        .collect::<Result<_>>()?;
    let kept: Vec<_> = (0..own.len()).filter(|&axis| own[axis] != 1).collect();
    let x = reshaped(
        b,
        op.inputs[0],
        &kept.iter().map(|&axis| own[axis]).collect::<Vec<_>>(),
    )?;
    let order: Vec<_> = order
        .iter()
        .filter_map(|axis| kept.binary_search(axis).ok())
        .collect();
    let moved = b.transpose(x, &order)?;
    shaped_as(b, moved, op.output())
}

fn whole_slice(b: &Builder, op: &Op) -> Option<Value> {
    b.ty(op.inputs[0])
        .same_shape(b.ty(op.output()))
        .then_some(op.inputs[0])
}

/// The elements that a strided slice takes along one axis.
struct Run {
    first: i64,
    stride: i64,
    len: i64,
}

fn runs(b: &Builder, op: &Op) -> Result<Vec<Run>> {
    let steps = slice_steps(&Site::of(b, op))?.context("the rank is unknown")?;
    let (own, mut lens) = (sizes(b, op.inputs[0])?, sizes(b, op.output())?.into_iter());
    let (begins, strides) = (
        b.known_ints(op.inputs[1], "the starts")?,
        b.known_ints(op.inputs[3], "the strides")?,
    );
    let from_front = |place: i64, axis: usize| if place < 0 { place + own[axis] } else { place };
    let run = |step| match step {
        Step::NewAxis => lens.next().and(None),
        Step::Index { axis, entry } => Some(Run {
            first: from_front(begins[entry], axis),
            stride: 1,
            len: 1,
        }),
        Step::Range {
            axis,
            begin,
            stride,
            ..
        } => {
            let (stride, last) = (
                stride.map_or(1, |entry| strides[entry]),
                (own[axis] - 1).max(0),
            );
            let edge = if stride > 0 { 0 } else { last };
            let (first, len) = (
                begin.map_or(edge, |entry| from_front(begins[entry], axis)),
                lens.next()?,
            );
            Some(Run {
                first: first.clamp(0, last),
                stride: if len == 1 { 1 } else { stride },
                len,
            })
        }
    };
    Ok(steps.into_iter().filter_map(run).collect())
}

/// A plain slice, or one with a forward range for each axis, followed by the reversals.
fn strided_slice(b: &mut Builder, op: &Op) -> Result<Value> {
    let runs = runs(b, op)?;
    let list = |entry: fn(&Run) -> i64| runs.iter().map(entry).collect::<Vec<_>>();
    let begins = list(|run| run.first.min(run.first + (run.len - 1) * run.stride));
    let mut x = if runs.iter().all(|run| run.stride.abs() == 1) {
        let is_whole = sizes(b, op.inputs[0])? == list(|run| run.len);
        if is_whole {
            op.inputs[0]
        } else {
            b.slice(op.inputs[0], &begins, &list(|run| run.len))?
        }
    } else {
        let ends = list(|run| run.first.max(run.first + (run.len - 1) * run.stride) + 1);
        let operands = [
            op.inputs[0],
            b.ints(&begins),
            b.ints(&ends),
            b.ints(&list(|run| run.stride.abs())),
        ];
        b.emit(Code::StridedSlice, &operands, attrs![])?
    };
    for axis in (0..runs.len()).filter(|&axis| runs[axis].stride < 0) {
        let axis = b.ints(&[axis as i64]);
        x = b.apply(Code::ReverseV2, &[x, axis])?;
    }
    shaped_as(b, x, op.output())
}

/// The result's sizes are known, so only the starts matter.
fn slice_from_computed_start(b: &mut Builder, op: &Op) -> Result<Value> {
    let steps = slice_steps(&Site::of(b, op))?.context("the rank is unknown")?;
    let (own, mut lens) = (sizes(b, op.inputs[0])?, sizes(b, op.output())?.into_iter());
    ensure!(
        b.known_ints(op.inputs[3], "the strides")?
            .iter()
            .all(|&stride| stride == 1),
        "it skips elements"
    );
    let (mut starts, mut extents) = (Vec::new(), Vec::new());
    for step in steps {
        let len = if matches!(step, Step::Index { .. }) {
            1
        } else {
            lens.next().unwrap_or(1)
        };
        let (axis, entry) = match step {
            Step::NewAxis => continue,
            Step::Index { axis, entry } => (axis, Some(entry)),
            Step::Range { axis, begin, .. } => (axis, begin.filter(|_| len < own[axis])),
        };
        starts.push(match entry {
            Some(entry) => {
                let start = part(b, op.inputs[1], 0, entry as i64, 1)?;
                let wrapped = b
                    .clamp(start, -1, 0)
                    .and_then(|sign| b.mul(sign, own[axis]))
                    .and_then(|by| b.sub(start, by))?;
                b.clamp(wrapped, 0, own[axis] - len)?
            }
            None => b.ints(&[0]),
        });
        extents.push(len);
    }
    let operands = [op.inputs[0], joined(b, &starts, 0)?, b.ints(&extents)];
    let piece = b.apply(Code::Slice, &operands)?;
    shaped_as(b, piece, op.output())
}

fn slice_by_picking(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    for (axis, Run { first, stride, len }) in runs(b, op)?.into_iter().enumerate() {
        x = pick(
            b,
            x,
            axis,
            &(0..len)
                .map(|step| first + step * stride)
                .collect::<Vec<_>>(),
        )?;
    }
    shaped_as(b, x, op.output())
}

fn split(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    let (x, axis) = match op.code {
        Code::Split => (op.inputs[1], b.known_int(op.inputs[0], "the axis")?),
        Code::SplitV => (op.inputs[0], b.known_int(op.inputs[2], "the axis")?),
        _ => (op.inputs[0], op.attrs.get(AXIS)),
    };
    let (axis, mut start) = (axis_index(axis, b.rank(x)?)?, 0);
    let piece = |&output: &Value| {
        let len = if op.code == Code::Unpack {
            1
        } else {
            sizes(b, output)?[axis]
        };
        let piece = part(b, x, axis, start, len)?;
        start += len;
        shaped_as(b, piece, output)
    };
    op.outputs.iter().map(piece).collect()
}

/// The axes around `axis` are merged, so the rank is no obstacle.
fn join_as_rows(b: &mut Builder, op: &Op, axis: usize) -> Result<Value> {
    let rows = sizes(b, op.output())?[..axis].iter().product();
    let parts: Vec<_> = op
        .inputs
        .iter()
        .map(|&x| b.reshape_to(x, &[1, rows, -1]))
        .collect::<Result<_>>()?;
    let whole = joined(b, &parts, 2)?;
    shaped_as(b, whole, op.output())
}

fn pack(b: &mut Builder, op: &Op) -> Result<Value> {
    join_as_rows(b, op, axis_index(op.attrs.get(AXIS), b.rank(op.output())?)?)
}

fn concatenate(b: &mut Builder, op: &Op, lack: Lack) -> Result<Value> {
    let axis = axis_index(op.attrs.get(AXIS), b.rank(op.output())?)?;
    if matches!(lack, Lack::Rank(_)) {
        return join_as_rows(b, op, axis);
    }
    let mut parts: Vec<_> = op
        .inputs
        .iter()
        .copied()
        .filter(|&part| b.ty(part).count() != Some(0))
        .collect();
    while parts.len() > MOST_JOINED {
        parts = parts
            .chunks(MOST_JOINED)
            .map(|some| joined(b, some, axis))
            .collect::<Result<_>>()?;
    }
    joined(b, &parts, axis)
}

fn broadcast_by_tiling(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, wanted) = (sizes(b, op.inputs[0])?, sizes(b, op.output())?);
    let own = [vec![1; wanted.len() - own.len()], own].concat();
    let multiples: Vec<_> = own
        .iter()
        .zip(wanted)
        .map(|(&own, wanted)| if own == 1 { wanted } else { 1 })
        .collect();
    let operands = [reshaped(b, op.inputs[0], &own)?, b.ints(&multiples)];
    b.apply(Code::Tile, &operands)
}

/// Doubles until the copies that are left fit into one op.
fn tile_by_joining(b: &mut Builder, mut x: Value, multiples: &[i64]) -> Result<Value> {
    for (axis, &multiple) in multiples.iter().enumerate() {
        let (mut times, mut odd) = (multiple as usize, Vec::new());
        while times > MOST_JOINED {
            odd.extend((times % 2 == 1).then_some(x));
            (x, times) = (b.concat(&[x, x], axis as i64)?, times / 2);
        }
        x = joined(b, &[vec![x; times], odd].concat(), axis)?;
    }
    Ok(x)
}

/// One axis at a time, and a single one by gathering.
fn reverse(b: &mut Builder, op: &Op) -> Result<Value> {
    let (x, axes) = (op.inputs[0], b.known_ints(op.inputs[1], "the axes")?);
    if let [axis] = axes[..] {
        let own = sizes(b, x)?;
        let axis = axis_index(axis, own.len())?;
        return gather(b, x, axis, (0..own[axis]).rev().collect());
    }
    axes.into_iter().try_fold(x, |x, axis| {
        let axis = b.ints(&[axis]);
        b.apply(Code::ReverseV2, &[x, axis])
    })
}

fn gather(b: &mut Builder, x: Value, axis: usize, places: Vec<i64>) -> Result<Value> {
    let places = b.ints(&places);
    b.gather(x, places, axis as i64)
}

fn mirror(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, amounts) = (
        sizes(b, op.inputs[0])?,
        b.known_ints(op.inputs[1], "the paddings")?,
    );
    let repeats_edge = i64::from(op.attrs.get(MODE) == MirrorPadMode::Symmetric);
    let mut padded = amounts
        .chunks(2)
        .enumerate()
        .filter(|(_, amounts)| amounts != &[0, 0]);
    padded.try_fold(op.inputs[0], |x, (axis, amounts)| {
        let source = |place: i64| match place {
            ..0 => -place - repeats_edge,
            _ => place.min(2 * (own[axis] - 1) + repeats_edge - place),
        };
        gather(
            b,
            x,
            axis,
            (-amounts[0]..own[axis] + amounts[1]).map(source).collect(),
        )
    })
}

fn pad_by_joining(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut x = op.inputs[0];
    let filler = op.inputs.get(2).copied().unwrap_or_else(|| b.zero_like(x));
    let filler = reshaped(b, filler, &[])?;
    for (axis, amounts) in b
        .known_ints(op.inputs[1], "the paddings")?
        .chunks(2)
        .enumerate()
    {
        let mut parts = vec![x];
        for (side, &amount) in amounts
            .iter()
            .enumerate()
            .filter(|(_, amount)| **amount > 0)
        {
            let mut shape = sizes(b, x)?;
            shape[axis] = amount;
            let shape = b.ints(&shape);
            parts.insert(side * parts.len(), b.broadcast_to(filler, shape)?);
        }
        x = joined(b, &parts, axis)?;
    }
    Ok(x)
}

/// Both ops swap the two middle axes of a view with four.
fn swap_blocks(b: &mut Builder, op: &Op) -> Result<Value> {
    let (block, is_split) = (op.attrs.get(BLOCK_SIZE), op.code == Code::SpaceToDepth);
    let coarse = sizes(b, if is_split { op.output() } else { op.inputs[0] })?;
    let middle = if is_split {
        [block, coarse[2]]
    } else {
        [coarse[2], block]
    };
    let view = b.reshape_to(
        op.inputs[0],
        &[
            coarse[0] * coarse[1],
            middle[0],
            middle[1],
            coarse[3] / block,
        ],
    )?;
    let swapped = b.transpose(view, &[0, 2, 1, 3])?;
    shaped_as(b, swapped, op.output())
}

/// DEPTH_TO_SPACE on three axes: each part of the depth holds one row of every block.
fn interleave_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, block) = (sizes(b, op.inputs[0])?, op.attrs.get(BLOCK_SIZE));
    let depth = own[3] / block;
    let row = |index| {
        b.narrow(op.inputs[0], 3, index * depth, depth)
            .and_then(|row| b.reshape_to(row, &[own[0] * own[1], -1]))
    };
    let rows: Vec<_> = (0..block).map(row).collect::<Result<_>>()?;
    let whole = joined(b, &rows, 1)?;
    shaped_as(b, whole, op.output())
}
