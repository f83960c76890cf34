//! Ops that read or write by index.
//!
//! Reads become a GATHER of rows, or slices where the indices are known. Writes compare every index with every place
//! and SELECT by the outcome, so they need known shapes and are bounded in size.

use super::axes::{around_axis, numbers_along, volume};
use super::{MOST_PAIRS, joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::{Replacement, expand};
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Limit, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

/// More slices than this are no fair price for one gather.
pub const MOST_RUNS: usize = 64;

pub fn expand(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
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
            // The expansion into gathers is exact for any dtype.
            return expand::expand(b, op, Limit::DType(DType::I32));
        }
        _ => return Ok(None),
    })
}

/// A gather of known indices, as slices.
pub fn spell_out(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if op.code != Code::Gather || op.attrs.get(BATCH_DIMS) != 0 {
        return Ok(None);
    }
    let x = op.inputs[0];
    let axis = axis_index(op.attrs.get(AXIS), b.rank(x)?)?;
    let places = b.known_ints(op.inputs[1], "the indices")?;

    let picked = pick(b, x, axis, &places)?;
    one(shaped_as(b, picked, op.output())?)
}

/// A gather from a constant table, as the product of one-hot rows with it. Zero times an infinity would be NaN.
pub fn gather_by_product(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if op.code != Code::Gather || op.attrs.get(BATCH_DIMS) != 0 {
        return Ok(None);
    }
    let table = op.inputs[0];
    let is_finite = |tensor: &Tensor| tensor.values::<f32>().iter().all(|value| value.is_finite());
    if b.dtype(table) != DType::F32 || !b.as_constant(table).is_some_and(is_finite) {
        return Ok(None);
    }
    let shape = sizes(b, table)?;
    let [outer, len, inner] = around_axis(&shape, axis_index(op.attrs.get(AXIS), shape.len())?);
    let count = volume(&sizes(b, op.inputs[1])?);
    if outer != 1 || count.saturating_mul(len) > MOST_PAIRS {
        return Ok(None);
    }

    let ids = reshaped(b, op.inputs[1], &[count])?;
    let operands = [
        ids,
        b.int(len),
        b.scalar(DType::F32, 1.0),
        b.scalar(DType::F32, 0.0),
    ];
    let one_hot = b.emit(Code::OneHot, &operands, attrs![AXIS = -1])?;
    let table = reshaped(b, table, &[len, inner])?;
    let weights = b.transpose(table, &[1, 0])?;
    let picked = b.apply(Code::FullyConnected, &[one_hot, weights, Value::ABSENT])?;
    one(shaped_as(b, picked, op.output())?)
}

/// One slice for each run of neighbouring places.
pub fn pick(b: &mut Builder, x: Value, axis: usize, places: &[i64]) -> Result<Value> {
    let runs = places.chunk_by(|place, next| place.checked_add(1) == Some(*next));
    let runs: Vec<_> = runs.take(MOST_RUNS + 1).collect();
    ensure!(runs.len() <= MOST_RUNS, "the indices are too scattered");

    let mut parts = Vec::new();
    for run in runs {
        parts.push(part(b, x, axis, run[0], run.len() as i64)?);
    }
    joined(b, &parts, axis)
}

/// With a vector of indices, at most three axes, and no batch.
fn gather_rows(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let indices = op.inputs[1];
    let shape = sizes(b, x)?;
    let axis = axis_index(op.attrs.get(AXIS), shape.len())?;
    let batch_rank = batch_rank(b, op)?;

    let batch = volume(&shape[..batch_rank]);
    let [outer, len, inner] = around_axis(&shape[batch_rank..], axis - batch_rank);
    if batch == 1 {
        let x = reshaped(b, x, &[outer, len, inner])?;
        let indices = b.flatten(indices)?;
        let picked = b.gather(x, indices, 1)?;
        return shaped_as(b, picked, op.output());
    }

    // All items go into one table, and each index is offset to its item's rows.
    let offsets = b.listed_indices(&[batch, outer, 1], |block| block * len)?;
    let indices = b.reshape_to(indices, &[batch, 1, -1])?;
    let places = b.add(indices, offsets)?;

    let table = b.reshape_to(x, &[-1, inner])?;
    let places = b.flatten(places)?;
    let picked = b.gather(table, places, 0)?;
    shaped_as(b, picked, op.output())
}

/// A negative number of batch axes counts from the rank of the indices.
fn batch_rank(b: &Builder, gather: &Op) -> Result<usize> {
    let batch_dims = gather.attrs.get(BATCH_DIMS);
    if batch_dims >= 0 {
        return Ok(batch_dims as usize);
    }
    let indices_rank = b.rank(gather.inputs[1])? as i64;
    Ok((indices_rank + batch_dims) as usize)
}

/// How many axes the coordinates, which run along the last axis, address.
fn index_depth(b: &Builder, coordinates: Value) -> Result<usize> {
    Ok(sizes(b, coordinates)?.pop().unwrap_or(0) as usize)
}

fn scalars(b: &mut Builder, values: &[i64]) -> Vec<Value> {
    values.iter().map(|&value| b.int(value)).collect()
}

fn gather_by_coordinates(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let coordinates = op.inputs[1];
    let shape = sizes(b, x)?;
    let (indexed, slice) = shape.split_at(index_depth(b, coordinates)?);

    let extents = scalars(b, indexed);
    let places = b.flat_indices(coordinates, &extents)?;
    let table = reshaped(b, x, &[volume(indexed), volume(slice)])?;
    let picked = b.gather(table, places, 0)?;
    shaped_as(b, picked, op.output())
}

fn one_hot(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.output())?;
    let indices = b.narrow_indices(op.inputs[0])?;
    let axis = axis_index(op.attrs.get(AXIS), shape.len())?;
    let [outer, depth, inner] = around_axis(&shape, axis);

    let indices = b.reshape_to(indices, &[outer, 1, inner])?;
    let classes = numbers_along(b, 1, depth)?;
    let is_on = b.equal(indices, classes)?;

    let on_value = reshaped(b, op.inputs[2], &[])?;
    let off_value = reshaped(b, op.inputs[3], &[])?;
    let result = b.select(is_on, on_value, off_value)?;
    shaped_as(b, result, op.output())
}

/// As a sum by segment, with a segment for each slice of the result.
fn scatter(b: &mut Builder, op: &Op) -> Result<Value> {
    let coordinates = op.inputs[0];
    let shape = sizes(b, op.output())?;
    let (indexed, slice) = shape.split_at(index_depth(b, coordinates)?);

    let extents = scalars(b, indexed);
    let updates = b.reshape_to(op.inputs[1], &[-1, volume(slice)])?;
    let ids = b.flat_indices(coordinates, &extents)?;
    let segments = b.product(&extents)?;
    let sums = b.apply(Code::UnsortedSegmentSum, &[updates, ids, segments])?;
    shaped_as(b, sums, op.output())
}

/// Every segment reduces all slices, with `neutral` in place of those of the others.
fn by_segment(b: &mut Builder, op: &Op, reduction: Code, neutral: f32) -> Result<Value> {
    let shape = sizes(b, op.output())?;
    let slices = volume(&sizes(b, op.inputs[1])?);
    let segments = shape[0];
    let width = volume(&shape[1..]);
    ensure!(
        segments.saturating_mul(slices).saturating_mul(width) <= MOST_PAIRS,
        "it would take too much memory"
    );

    let x = b.reshape_to(op.inputs[0], &[1, slices, width])?;
    let ids = b.reshape_to(op.inputs[1], &[1, slices, 1])?;
    let numbers = numbers_along(b, 0, segments)?;
    let is_member = b.equal(ids, numbers)?;
    let members = b.select(is_member, x, f64::from(neutral))?;
    let result = b.reduce(reduction, members, &[1], false)?;
    shaped_as(b, result, op.output())
}

/// Broadcasts the diagonal over the matrix, and keeps it where the row and the column are equal.
fn set_diagonal(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.output())?;
    let rows = shape[shape.len() - 2];
    let columns = shape[shape.len() - 1];
    let diagonal = op.inputs[op.inputs.len() - 1];

    let background = match op.code {
        Code::MatrixDiag => b.zero_like(diagonal),
        _ => b.reshape_to(op.inputs[0], &[-1, rows, columns])?,
    };
    // The diagonal is as long as the shorter side.
    let diagonal = if rows <= columns {
        b.reshape_to(diagonal, &[-1, rows, 1])?
    } else {
        b.reshape_to(diagonal, &[-1, 1, columns])?
    };

    let row = numbers_along(b, 1, rows)?;
    let column = numbers_along(b, 2, columns)?;
    let is_diagonal = b.equal(row, column)?;
    let result = b.select(is_diagonal, diagonal, background)?;
    shaped_as(b, result, op.output())
}

/// Joins the update with what lies before and after it, one axis after another.
pub fn overwrite(b: &mut Builder, x: Value, update: Value, starts: &[i64]) -> Result<Value> {
    let shape = sizes(b, x)?;
    let update_shape = sizes(b, update)?;
    let fits = update_shape
        .iter()
        .zip(&shape)
        .all(|(part, whole)| part <= whole);
    ensure!(
        fits && update_shape.len() == shape.len() && starts.len() == shape.len(),
        "the update does not fit"
    );
    let Some(axis) = (0..shape.len()).find(|&axis| shape[axis] != update_shape[axis]) else {
        return Ok(update);
    };

    // Like the kernel, this moves an update that sticks out back inside.
    let len = update_shape[axis];
    let start = starts[axis].clamp(0, shape[axis] - len);
    let middle = if shape[axis + 1..] == update_shape[axis + 1..] {
        update
    } else {
        let old = part(b, x, axis, start, len)?;
        overwrite(b, old, update, starts)?
    };

    let mut parts = pieces(b, x, axis, 0, start)?;
    parts.push(middle);
    parts.extend(pieces(b, x, axis, start + len, shape[axis])?);
    joined(b, &parts, axis)
}

/// What lies between two places of an axis. Where `x` is joined from parts they are used, so that a chain of updates
/// ends as one concatenation.
fn pieces(b: &mut Builder, x: Value, axis: usize, start: i64, end: i64) -> Result<Vec<Value>> {
    let mut pieces = Vec::new();
    let mut offset = 0;
    for source in concatenated_parts(b, x, axis) {
        let len = sizes(b, source)?[axis];
        let from = (start - offset).max(0);
        let to = (end - offset).min(len);
        if from < to {
            pieces.push(part(b, source, axis, from, to - from)?);
        }
        offset += len;
    }
    Ok(pieces)
}

/// What `x` is joined from along `axis`, which may be only itself.
fn concatenated_parts(b: &Builder, x: Value, axis: usize) -> Vec<Value> {
    let Some(id) = b.producer(x) else {
        return vec![x];
    };
    let op = b.op(id);
    if op.code != Code::Concatenation || !b.is_ordinary(op) || op.attrs.get(AXIS) != axis as i64 {
        return vec![x];
    }
    op.inputs.to_vec()
}
