//! Ragged tensors: flat values, and for each ragged axis the places where its rows start, followed by the end.

use crate::legalize::lower::prelude::*;
use crate::legalize::lower::scatter::{counts, rows_of_values};

pub fn rows() -> Vec<Lowering> {
    vec![
        one("RaggedTensorToTensor", to_dense).ignoring(&["num_row_partition_tensors"]),
        several("RaggedRange", range),
        several("RaggedGather", gather).ignoring(&["PARAMS_RAGGED_RANK", "OUTPUT_RAGGED_RANK"]),
    ]
}

fn splits_of(b: &mut Builder, lengths: Value) -> Result<Value> {
    let operands = [b.pad(lengths, &[[1, 0]])?, b.int(0)];
    b.apply(Code::Cumsum, &operands)
}

/// Where each of `rows` starts, and how long it is. The row after the last is empty.
fn spans(b: &mut Builder, splits: Value, rows: Value) -> Result<[Value; 2]> {
    let (len, next) = (b.dim(splits, 0)?, b.add(rows, 1)?);
    let last = b.sub(len, 1)?;
    let next = b.minimum(next, last)?;
    let (starts, ends) = (b.gather(splits, rows, 0)?, b.gather(splits, next, 0)?);
    Ok([starts, b.sub(ends, starts)?])
}

/// For rows of the given lengths: their splits, then the row of each value and its place in that row.
fn enumerate(b: &mut Builder, lengths: Value) -> Result<[Value; 3]> {
    let splits = splits_of(b, lengths)?;
    let total = b.element(splits, -1)?;
    let rows = rows_of_values(b, splits, total)?;
    let (places, starts) = (b.iota(total)?, b.gather(splits, rows, 0)?);
    Ok([splits, rows, b.sub(places, starts)?])
}

/// The int32 splits of each ragged axis, however the node describes its rows.
fn partitions(b: &mut Builder, n: &Node, tensors: &[Value]) -> Result<Vec<Value>> {
    let (mut splits, mut rows) = (Vec::new(), None);
    for (kind, &tensor) in n
        .attr::<Vec<String>>("row_partition_types")?
        .iter()
        .zip(tensors)
    {
        let tensor = b.narrow_indices(tensor)?;
        match (kind.as_str(), rows) {
            ("FIRST_DIM_SIZE", None) => rows = Some(tensor),
            ("ROW_SPLITS", _) => splits.push(tensor),
            ("VALUE_ROWIDS", Some(count)) => {
                let lengths = counts(b, tensor, count)?;
                splits.push(splits_of(b, lengths)?);
            }
            _ => unsupported!("tf2lite does not implement rows that are given as {kind} here"),
        }
        rows = splits
            .last()
            .map_or(Ok(rows), |&latest| b.element(latest, -1).map(Some))?;
    }
    ensure!(!splits.is_empty(), "it has no row partition");
    Ok(splits)
}

/// Works out which value each place takes, an axis at a time. Padding takes the one after the last: the default.
fn to_dense(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, values, default, ref tensors @ ..] = *n.all_inputs() else {
        bail!("it needs at least 4 inputs")
    };
    let (splits, shape) = (partitions(b, n, tensors)?, b.narrow_indices(shape)?);
    let rank = splits.len() + b.rank(values)?;
    // A scalar -1 leaves every extent open.
    let axes = b.ints(&[rank as i64]);
    let shape = b.broadcast_to(shape, axes)?;
    let extent = |b: &mut Builder, axis: usize, natural: Value| {
        let wanted = b.element(shape, axis as i64)?;
        let is_open = b.less(wanted, 0)?;
        match b.uniform_value(is_open) {
            Some(open) => Ok(if open == 0.0 { wanted } else { natural }),
            None => b.select(is_open, natural, wanted),
        }
    };
    let len = b.dim(splits[0], 0)?;
    let rows = b.sub(len, 1)?;
    let height = extent(b, 0, rows)?;
    let mut sources = b.iota(height).and_then(|places| b.minimum(places, rows))?;
    for (level, &splits) in splits.iter().enumerate() {
        let every_row = b.dim(splits, 0).and_then(|len| b.iota(len))?;
        let [_, lengths] = spans(b, splits, every_row)?;
        let longest = b.reduce(Code::ReduceMax, lengths, &[0], false)?;
        let (width, rows) = (extent(b, level + 1, longest)?, b.expand_dims(sources, -1)?);
        let ([starts, lengths], places, end) = (
            spans(b, splits, rows)?,
            b.iota(width)?,
            b.element(splits, -1)?,
        );
        let (is_inside, inside) = (b.less(places, lengths)?, b.add(starts, places)?);
        sources = b.select(is_inside, inside, end)?;
    }
    let mut row_shape = b.dim_values(values)?;
    for (axis, &own) in row_shape.iter().enumerate().skip(1) {
        let wanted = extent(b, splits.len() + axis, own)?;
        if wanted != own
            && b.fact(wanted)
                .int()
                .is_none_or(|size| b.fact(own).int() != Some(size))
        {
            unsupported!("tf2lite pads and cuts only the ragged axes and the first");
        }
    }
    row_shape[0] = b.int(1);
    let row_shape = b.vector(&row_shape)?;
    let filler = b.broadcast_to(default, row_shape)?;
    let pool = b.concat(&[values, filler], 0)?;
    b.gather(pool, sources, 0)
}

fn range(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [start, limit, step] = n.inputs::<3>()?.map(|x| b.flatten(x));
    let (start, limit, step) = (start?, limit?, step?);
    let shortfall = b.sub(start, limit)?;
    let negated = b.floor_div(shortfall, step)?;
    let lengths = b.neg(negated).and_then(|lengths| b.maximum(lengths, 0))?;
    let lengths = b.cast(lengths, DType::I32)?;
    let ([splits, rows, places], shape) = (enumerate(b, lengths)?, b.shape(lengths)?);
    let [start, step] = [start, step].map(|x| {
        b.broadcast_to(x, shape)
            .and_then(|all| b.gather(all, rows, 0))
    });
    let places = b.cast(places, b.dtype(limit))?;
    let advance = b.mul(places, step?)?;
    Ok(vec![
        b.cast(splits, n.attr_or("Tsplits", DType::I64)?)?,
        b.add(start?, advance)?,
    ])
}

fn gather(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [ref nested @ .., values, indices] = *n.all_inputs() else {
        bail!("it needs at least 3 inputs")
    };
    let (extents, mut results) = (b.dim_values(indices)?, Vec::new());
    for axis in 1..extents.len() {
        let starts = b
            .product(&extents[..axis])
            .and_then(|rows| b.add(rows, 1))?;
        results.push(b.iota(starts).and_then(|rows| b.mul(rows, extents[axis]))?);
    }
    let mut wanted = b
        .narrow_indices(indices)
        .and_then(|indices| b.flatten(indices))?;
    for &splits in nested {
        let [starts, lengths] = b
            .narrow_indices(splits)
            .and_then(|splits| spans(b, splits, wanted))?;
        let [splits, rows, places] = enumerate(b, lengths)?;
        wanted = b
            .gather(starts, rows, 0)
            .and_then(|starts| b.add(starts, places))?;
        results.push(splits);
    }
    let dtype = n.attr_or("Tsplits", DType::I64)?;
    let mut results: Vec<_> = results
        .into_iter()
        .map(|splits| b.cast(splits, dtype))
        .collect::<Result<_>>()?;
    results.push(b.gather(values, wanted, 0)?);
    Ok(results)
}
