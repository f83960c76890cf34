//! Ragged tensors.
//!
//! A ragged tensor is flat values, and row splits for each ragged axis: the index at which each row
//! starts, followed by the end of the last. The splits of an outer axis index the rows of the next.
//! The lowerings follow the splits inwards to compute indices, and gather the values once.

use crate::legalize::lower::prelude::*;
use crate::legalize::lower::scatter::{counts, value_row_ids};

pub fn rows() -> Vec<Lowering> {
    vec![
        one("RaggedTensorToTensor", to_dense).ignoring(&["num_row_partition_tensors"]),
        several("RaggedTensorToSparse", to_sparse).ignoring(&["RAGGED_RANK"]),
        several("RaggedRange", range),
        several("RaggedGather", gather).ignoring(&["PARAMS_RAGGED_RANK", "OUTPUT_RAGGED_RANK"]),
    ]
}

pub(in crate::legalize) fn splits_from_lengths(b: &mut Builder, lengths: Value) -> Result<Value> {
    let from_zero = b.pad(lengths, &[[1, 0]])?;
    let axis = b.int(0);
    b.apply(Code::Cumsum, &[from_zero, axis])
}

/// Where some rows lie among the values.
struct Spans {
    starts: Value,
    lengths: Value,
}

impl Spans {
    /// `rows` may name the row after the last, which is empty.
    fn of(b: &mut Builder, splits: Value, rows: Value) -> Result<Spans> {
        let split_count = b.dim(splits, 0)?;
        let next_rows = b.add(rows, 1)?;
        let last_split = b.sub(split_count, 1)?;
        let next_rows = b.minimum(next_rows, last_split)?;

        let starts = b.gather(splits, rows, 0)?;
        let ends = b.gather(splits, next_rows, 0)?;
        let lengths = b.sub(ends, starts)?;
        Ok(Spans { starts, lengths })
    }
}

/// How a new ragged axis divides its values into rows.
struct Partition {
    splits: Value,
    /// The row of each value.
    row_ids: Value,
    /// The index of each value within its row.
    columns: Value,
}

impl Partition {
    fn from_lengths(b: &mut Builder, lengths: Value) -> Result<Partition> {
        let splits = splits_from_lengths(b, lengths)?;
        let value_count = b.element(splits, -1)?;
        let row_ids = value_row_ids(b, splits, value_count)?;

        let indices = b.iota(value_count)?;
        let row_starts = b.gather(splits, row_ids, 0)?;
        let columns = b.sub(indices, row_starts)?;
        Ok(Partition {
            splits,
            row_ids,
            columns,
        })
    }
}

/// Works out which value each element takes, an axis at a time. Padding takes the one after the last,
/// where the default is put.
fn to_dense(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, values, default, ref partitions @ ..] = *n.all_inputs() else {
        bail!("it needs at least 4 inputs");
    };
    let nested_splits = nested_splits(b, n, partitions)?;
    let shape = b.narrow_indices(shape)?;
    let rank = nested_splits.len() + b.rank(values)?;
    let requested = RequestedShape::new(b, shape, rank)?;

    let mut indices = outermost_rows(b, nested_splits[0], requested)?;
    for (level, &splits) in nested_splits.iter().enumerate() {
        let longest = longest_row(b, splits)?;
        let width = requested.extent(b, level + 1, longest)?;
        indices = expand_rows(b, splits, indices, width)?;
    }

    let mut values = values;
    let mut value_extents = b.dim_values(values)?;
    for (axis, extent) in value_extents.iter_mut().enumerate().skip(1) {
        let natural = *extent;
        *extent = requested.extent(b, nested_splits.len() + axis, natural)?;
        let known = b.fact(*extent).int();
        let is_natural = *extent == natural || known.is_some() && known == b.fact(natural).int();
        if !is_natural {
            values = resized(b, values, axis, *extent, default)?;
        }
    }
    let values = append_default(b, values, value_extents, default)?;
    b.gather(values, indices, 0)
}

/// The int32 splits of each ragged axis, however the node describes its rows.
fn nested_splits(b: &mut Builder, n: &Node, partitions: &[Value]) -> Result<Vec<Value>> {
    let kinds: Vec<String> = n.attr("row_partition_types")?;
    let mut nested = Vec::new();
    // Of the next axis. Row ids do not tell it, since the last rows may be empty.
    let mut row_count = None;

    for (kind, &partition) in kinds.iter().zip(partitions) {
        let partition = b.narrow_indices(partition)?;
        let splits = match (kind.as_str(), row_count) {
            ("FIRST_DIM_SIZE", None) => {
                row_count = Some(partition);
                continue;
            }
            ("ROW_SPLITS", _) => partition,
            ("VALUE_ROWIDS", Some(row_count)) => {
                let lengths = counts(b, partition, row_count)?;
                splits_from_lengths(b, lengths)?
            }
            _ => unsupported!("tf2lite does not implement rows that are given as {kind} here"),
        };
        nested.push(splits);
        row_count = Some(b.element(splits, -1)?);
    }

    ensure!(!nested.is_empty(), "it has no row partition");
    Ok(nested)
}

/// The shape of the dense result, in which a negative extent asks for the natural one.
#[derive(Clone, Copy)]
struct RequestedShape(Value);

impl RequestedShape {
    /// A scalar -1 stands for that on every axis.
    fn new(b: &mut Builder, shape: Value, rank: usize) -> Result<Self> {
        let len = b.ints(&[rank as i64]);
        Ok(RequestedShape(b.broadcast_to(shape, len)?))
    }

    fn extent(self, b: &mut Builder, axis: usize, natural: Value) -> Result<Value> {
        let requested = b.element(self.0, axis as i64)?;
        let is_natural = b.less(requested, 0)?;
        match b.uniform_value(is_natural) {
            Some(0.0) => Ok(requested),
            Some(_) => Ok(natural),
            None => b.select(is_natural, natural, requested),
        }
    }
}

/// Cuts one axis of the values to `extent`, or pads it with the default.
fn resized(
    b: &mut Builder,
    values: Value,
    axis: usize,
    extent: Value,
    default: Value,
) -> Result<Value> {
    if b.ty(default).count() != Some(1) {
        unsupported!(
            "with a default that is no scalar, tf2lite pads and cuts only the ragged axes and the first"
        );
    }
    let mut extents = b.dim_values(values)?;
    let natural = std::mem::replace(&mut extents[axis], b.int(1));
    let shape = b.vector(&extents)?;
    let default = b.reshape_to(default, &[])?;
    let filler = b.broadcast_to(default, shape)?;
    let extended = b.concat(&[values, filler], axis as i64)?;
    let places = b.iota(extent)?;
    let places = b.minimum(places, natural)?;
    b.gather(extended, places, axis as i64)
}

/// Gives the coordinates of each element, the elements, and the shape that holds the longest rows.
fn to_sparse(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [ref ragged @ .., values] = *n.all_inputs() else {
        bail!("it needs at least 2 inputs")
    };
    ensure!(!ragged.is_empty(), "it has no row partition");
    ensure!(b.rank(values)? > 0, "its values must have an axis");
    let mut nested_splits: Vec<_> = ragged
        .iter()
        .map(|&splits| b.narrow_indices(splits))
        .collect::<Result<_>>()?;
    let split_count = b.dim(nested_splits[0], 0)?;
    let mut shape = vec![b.sub(split_count, 1)?];
    for &splits in &nested_splits {
        shape.push(longest_row(b, splits)?);
    }
    shape.extend(&b.dim_values(values)?[1..]);
    nested_splits.extend(uniform_splits(b, values)?);

    // From the elements outwards: each one's place in its row, that row's place in its own, and so on.
    let flat = b.flatten(values)?;
    let count = b.dim(flat, 0)?;
    let mut rows = b.iota(count)?;
    let mut coordinates = Vec::new();
    for splits in nested_splits.into_iter().rev() {
        let inner_count = b.element(splits, -1)?;
        let row_ids = value_row_ids(b, splits, inner_count)?;
        let outer_rows = b.gather(row_ids, rows, 0)?;
        let starts = b.gather(splits, outer_rows, 0)?;
        coordinates.insert(0, b.sub(rows, starts)?);
        rows = outer_rows;
    }
    coordinates.insert(0, rows);
    let indices = b.pack(&coordinates, 1)?;
    let shape = b.vector(&shape)?;
    Ok(vec![
        b.cast(indices, DType::I64)?,
        flat,
        b.cast(shape, DType::I64)?,
    ])
}

/// The row for each index along the result's first axis. Padding takes the row after the last.
fn outermost_rows(b: &mut Builder, splits: Value, requested: RequestedShape) -> Result<Value> {
    let split_count = b.dim(splits, 0)?;
    let row_count = b.sub(split_count, 1)?;
    let height = requested.extent(b, 0, row_count)?;
    let rows = b.iota(height)?;
    b.minimum(rows, row_count)
}

fn longest_row(b: &mut Builder, splits: Value) -> Result<Value> {
    // With the empty row after the last, there is always one to take the maximum of.
    let split_count = b.dim(splits, 0)?;
    let rows = b.iota(split_count)?;
    let spans = Spans::of(b, splits, rows)?;
    b.reduce(Code::ReduceMax, spans.lengths, &[0], false)
}

/// Replaces each of `rows` by the indices of its first `width` elements, along a new last axis.
/// Padding takes the index after the last.
fn expand_rows(b: &mut Builder, splits: Value, rows: Value, width: Value) -> Result<Value> {
    let rows = b.expand_dims(rows, -1)?;
    let spans = Spans::of(b, splits, rows)?;
    let columns = b.iota(width)?;
    let end = b.element(splits, -1)?;

    let is_inside = b.less(columns, spans.lengths)?;
    let indices = b.add(spans.starts, columns)?;
    b.select(is_inside, indices, end)
}

/// `extents` are those of `values`.
fn append_default(
    b: &mut Builder,
    values: Value,
    mut extents: Vec<Value>,
    default: Value,
) -> Result<Value> {
    extents[0] = b.int(1);
    let shape = b.vector(&extents)?;
    let default = b.broadcast_to(default, shape)?;
    b.concat(&[values, default], 0)
}

/// A row for each start, limit and step, any of which may be one scalar for all rows.
fn range(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [start, limit, step] = n.inputs()?;
    let start = b.flatten(start)?;
    let limit = b.flatten(limit)?;
    let step = b.flatten(step)?;

    let lengths = range_lengths(b, start, limit, step)?;
    let partition = Partition::from_lengths(b, lengths)?;

    let shape = b.shape(lengths)?;
    let start_by_row = b.broadcast_to(start, shape)?;
    let start_by_value = b.gather(start_by_row, partition.row_ids, 0)?;
    let step_by_row = b.broadcast_to(step, shape)?;
    let step_by_value = b.gather(step_by_row, partition.row_ids, 0)?;

    let columns = b.cast(partition.columns, b.dtype(limit))?;
    let distances = b.mul(columns, step_by_value)?;
    let splits = b.cast(partition.splits, n.attr_or("Tsplits", DType::I64)?)?;
    let values = b.add(start_by_value, distances)?;
    Ok(vec![splits, values])
}

/// `ceil((limit - start) / step)` in int32, or zero where that is negative.
fn range_lengths(b: &mut Builder, start: Value, limit: Value, step: Value) -> Result<Value> {
    // There is no division that rounds up, so the negated quotient is rounded down.
    let negated_span = b.sub(start, limit)?;
    let negated_lengths = b.floor_div(negated_span, step)?;
    let lengths = b.neg(negated_lengths)?;
    let lengths = b.maximum(lengths, 0)?;
    b.cast(lengths, DType::I32)
}

/// Gives the splits of each ragged axis of the result, and then its values.
fn gather(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [ref nested_splits @ .., values, indices] = *n.all_inputs() else {
        bail!("it needs at least 3 inputs");
    };
    let mut result_splits = uniform_splits(b, indices)?;

    // The rows that are gathered at one level name those to gather at the next.
    let indices = b.narrow_indices(indices)?;
    let mut indices = b.flatten(indices)?;
    for &splits in nested_splits {
        let splits = b.narrow_indices(splits)?;
        let spans = Spans::of(b, splits, indices)?;
        let partition = Partition::from_lengths(b, spans.lengths)?;
        let row_starts = b.gather(spans.starts, partition.row_ids, 0)?;
        indices = b.add(row_starts, partition.columns)?;
        result_splits.push(partition.splits);
    }

    let splits_dtype = n.attr_or("Tsplits", DType::I64)?;
    let mut results = Vec::new();
    for splits in result_splits {
        results.push(b.cast(splits, splits_dtype)?);
    }
    results.push(b.gather(values, indices, 0)?);
    Ok(results)
}

/// The splits that a dense tensor has if every axis but its first is taken as ragged.
fn uniform_splits(b: &mut Builder, x: Value) -> Result<Vec<Value>> {
    let extents = b.dim_values(x)?;
    let mut nested = Vec::new();
    for axis in 1..extents.len() {
        let row_count = b.product(&extents[..axis])?;
        let split_count = b.add(row_count, 1)?;
        let rows = b.iota(split_count)?;
        nested.push(b.mul(rows, extents[axis])?);
    }
    Ok(nested)
}
