//! Ops that read or write by index.

use super::{MOST_PAIRS, joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{Builder, Limit, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::target::Lack;
use crate::tensor::DType;
use anyhow::{Result, ensure};

/// More slices than this are no fair price for one gather.
const MOST_RUNS: usize = 64;

pub fn expand(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    one(match op.code {
        Code::Gather => gather_rows(b, op)?,
        Code::GatherNd => gather_by_coordinates(b, op)?,
        Code::EmbeddingLookup => b.gather(op.inputs[1], op.inputs[0], 0)?,
        Code::OneHot => one_hot(b, op)?,
        Code::ScatterNd => scatter(b, op)?,
        Code::UnsortedSegmentSum => by_segment(b, op, Code::Sum, 0.0)?,
        Code::UnsortedSegmentProd => by_segment(b, op, Code::ReduceProd, 1.0)?,
        Code::UnsortedSegmentMax => by_segment(b, op, Code::ReduceMax, f32::MIN)?,
        Code::UnsortedSegmentMin => by_segment(b, op, Code::ReduceMin, f32::MAX)?,
        Code::MatrixDiag | Code::MatrixSetDiag => set_diagonal(b, op)?,
        Code::DynamicUpdateSlice => {
            let starts = b.known_ints(op.inputs[2], "the start")?;
            overwrite(b, op.inputs[0], op.inputs[1], &starts)?
        }
        Code::ResizeNearestNeighbor => {
            return crate::conform::expand::expand(b, op, Limit::DType(DType::I32));
        }
        _ => return Ok(None),
    })
}

/// A gather of known indices, as slices.
pub fn spell_out(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    if op.code != Code::Gather || op.attrs.get(BATCH_DIMS) != 0 {
        return Ok(None);
    }
    let axis = axis_index(op.attrs.get(AXIS), b.rank(op.inputs[0])?)?;
    let picked = pick(
        b,
        op.inputs[0],
        axis,
        &b.known_ints(op.inputs[1], "the indices")?,
    )?;
    one(shaped_as(b, picked, op.output())?)
}

/// One slice for each run of neighbouring places.
pub fn pick(b: &mut Builder, x: Value, axis: usize, places: &[i64]) -> Result<Value> {
    let runs: Vec<_> = places.chunk_by(|a, b| a + 1 == *b).collect();
    ensure!(runs.len() <= MOST_RUNS, "the indices are too scattered");
    let parts: Vec<_> = runs
        .iter()
        .map(|run| part(b, x, axis, run[0], run.len() as i64))
        .collect::<Result<_>>()?;
    joined(b, &parts, axis)
}

/// With a vector of indices, at most three axes, and no batch.
fn gather_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, indices) = (sizes(b, op.inputs[0])?, op.inputs[1]);
    let (axis, batch) = (
        axis_index(op.attrs.get(AXIS), own.len())?,
        op.attrs.get(BATCH_DIMS),
    );
    let batch = if batch < 0 {
        batch + b.rank(indices)? as i64
    } else {
        batch
    } as usize;
    let [items, outer, inner] =
        [&own[..batch], &own[batch..axis], &own[axis + 1..]].map(|own| own.iter().product());
    let picked = if items == 1 {
        let (x, indices) = (
            reshaped(b, op.inputs[0], &[outer, own[axis], inner])?,
            b.flatten(indices)?,
        );
        b.gather(x, indices, 1)?
    } else {
        let starts: Vec<_> = (0..items * outer).map(|row| row * own[axis]).collect();
        let starts = b.indices(&[items as usize, outer as usize, 1], &starts);
        let places = b
            .reshape_to(indices, &[items, 1, -1])
            .and_then(|indices| b.add(indices, starts))?;
        let (x, places) = (
            b.reshape_to(op.inputs[0], &[-1, inner])?,
            b.flatten(places)?,
        );
        b.gather(x, places, 0)?
    };
    shaped_as(b, picked, op.output())
}

fn gather_by_coordinates(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, depth) = (
        sizes(b, op.inputs[0])?,
        sizes(b, op.inputs[1])?.pop().unwrap_or(0) as usize,
    );
    let extents: Vec<_> = own[..depth].iter().map(|&size| b.int(size)).collect();
    let places = b.flat_indices(op.inputs[1], &extents)?;
    let rows = reshaped(
        b,
        op.inputs[0],
        &[own[..depth].iter().product(), own[depth..].iter().product()],
    )?;
    let picked = b.gather(rows, places, 0)?;
    shaped_as(b, picked, op.output())
}

fn one_hot(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, indices) = (sizes(b, op.output())?, b.narrow_indices(op.inputs[0])?);
    let axis = axis_index(op.attrs.get(AXIS), own.len())?;
    let indices = b.reshape_to(
        indices,
        &[
            own[..axis].iter().product(),
            1,
            own[axis + 1..].iter().product(),
        ],
    )?;
    let classes = b.indices(
        &[1, own[axis] as usize, 1],
        &(0..own[axis]).collect::<Vec<_>>(),
    );
    let is_on = b.equal(indices, classes)?;
    let (on, off) = (
        reshaped(b, op.inputs[2], &[])?,
        reshaped(b, op.inputs[3], &[])?,
    );
    let result = b.select(is_on, on, off)?;
    shaped_as(b, result, op.output())
}

fn scatter(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, depth) = (
        sizes(b, op.output())?,
        sizes(b, op.inputs[0])?.pop().unwrap_or(0) as usize,
    );
    let extents: Vec<_> = own[..depth].iter().map(|&size| b.int(size)).collect();
    let updates = b.reshape_to(op.inputs[1], &[-1, own[depth..].iter().product()])?;
    let operands = [
        updates,
        b.flat_indices(op.inputs[0], &extents)?,
        b.product(&extents)?,
    ];
    let sums = b.apply(Code::UnsortedSegmentSum, &operands)?;
    shaped_as(b, sums, op.output())
}

/// Every segment reduces all slices, with `neutral` in place of those of the others.
fn by_segment(b: &mut Builder, op: &Op, reduction: Code, neutral: f32) -> Result<Value> {
    let (own, count) = (
        sizes(b, op.output())?,
        sizes(b, op.inputs[1])?.iter().product(),
    );
    let (segments, width) = (own[0], own[1..].iter().product());
    ensure!(
        segments.saturating_mul(count).saturating_mul(width) <= MOST_PAIRS,
        "it would take too much memory"
    );
    let (x, ids) = (
        b.reshape_to(op.inputs[0], &[1, count, width])?,
        b.reshape_to(op.inputs[1], &[1, count, 1])?,
    );
    let numbers = b.indices(
        &[segments as usize, 1, 1],
        &(0..segments).collect::<Vec<_>>(),
    );
    let members = b
        .equal(ids, numbers)
        .and_then(|is_member| b.select(is_member, x, f64::from(neutral)))?;
    let result = b.reduce(reduction, members, &[1], false)?;
    shaped_as(b, result, op.output())
}

fn set_diagonal(b: &mut Builder, op: &Op) -> Result<Value> {
    let own = sizes(b, op.output())?;
    let (diagonal, [rows, columns]) = (
        op.inputs[op.inputs.len() - 1],
        [own[own.len() - 2], own[own.len() - 1]],
    );
    let others = match op.code {
        Code::MatrixDiag => b.zero_like(diagonal),
        _ => b.reshape_to(op.inputs[0], &[-1, rows, columns])?,
    };
    let diagonal = b.reshape_to(
        diagonal,
        &if rows <= columns {
            [-1, rows, 1]
        } else {
            [-1, 1, columns]
        },
    )?;
    let row = b.indices(&[1, rows as usize, 1], &(0..rows).collect::<Vec<_>>());
    let column = b.indices(&[1, 1, columns as usize], &(0..columns).collect::<Vec<_>>());
    let result = b
        .equal(row, column)
        .and_then(|is_diagonal| b.select(is_diagonal, diagonal, others))?;
    shaped_as(b, result, op.output())
}

/// Joins the update with what lies before and after it, one axis after another.
pub fn overwrite(b: &mut Builder, x: Value, update: Value, starts: &[i64]) -> Result<Value> {
    let (own, extents) = (sizes(b, x)?, sizes(b, update)?);
    let Some(axis) = (0..own.len()).find(|&axis| own[axis] != extents[axis]) else {
        return Ok(update);
    };
    let start = starts[axis].clamp(0, own[axis] - extents[axis]);
    let end = start + extents[axis];
    let middle = match own[axis + 1..] == extents[axis + 1..] {
        true => update,
        false => part(b, x, axis, start, extents[axis])
            .and_then(|old| overwrite(b, old, update, starts))?,
    };
    let parts = [
        pieces(b, x, axis, 0, start)?,
        vec![middle],
        pieces(b, x, axis, end, own[axis])?,
    ]
    .concat();
    joined(b, &parts, axis)
}

/// What lies between two places of an axis. Where `x` is joined from parts they are used, so that a chain of updates
/// ends as one concatenation.
fn pieces(b: &mut Builder, x: Value, axis: usize, start: i64, end: i64) -> Result<Vec<Value>> {
    let source = b.producer(x).map(|id| b.op(id).clone());
    let source = source.filter(|op| {
        op.code == Code::Concatenation && !op.is_pinned() && op.attrs.get(AXIS) == axis as i64
    });
    let (mut pieces, mut offset) = (Vec::new(), 0);
    for own in source.map_or(vec![x], |op| op.inputs.to_vec()) {
        let len = sizes(b, own)?[axis];
        let (from, to) = ((start - offset).max(0), (end - offset).min(len));
        if from < to {
            pieces.push(part(b, own, axis, from, to - from)?);
        }
        offset += len;
    }
    Ok(pieces)
}
