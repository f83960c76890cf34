//! Ops that read at computed indices, or reorder elements.

mod xla;

use super::prelude::*;
use crate::ir::Type;
use crate::ops::piece_count;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Gather ResourceGather", |b, n| {
            let batch_dims = n.attr_or("batch_dims", 0)?;
            b.emit(
                Code::Gather,
                &n.inputs::<2>()?,
                attrs![AXIS = batch_dims, BATCH_DIMS = batch_dims],
            )
        })
        .ignoring(&["validate_indices"]),
        one("GatherV2", gather),
        direct("GatherNd ResourceGatherNd", Code::GatherNd),
        one("UnravelIndex", unravel),
        one("DataFormatVecPermute", permute_by_format),
        one("XlaGather", xla::gather).ignoring(&["indices_are_sorted"]),
        direct("ReverseV2", Code::ReverseV2),
        one("ReverseSequence", |b, n| {
            let options = attrs![
                SEQ_DIM = n.attr("seq_dim")?,
                BATCH_DIM = n.attr_or("batch_dim", 0)?
            ];
            b.emit(Code::ReverseSequence, n.all_inputs(), options)
        }),
        one("Roll", roll),
        one("OneHot", |b, n| {
            one_hot(b, n.inputs()?, n.attr_or("axis", -1)?)
        }),
        several("DynamicPartition", partition),
    ]
}

/// The kernel reads only the low 32 bits of an index, which could make a class of one that is out of range.
pub(super) fn one_hot(
    b: &mut Builder,
    [mut indices, depth, on, off]: [Value; 4],
    axis: i64,
) -> Result<Value> {
    if b.dtype(indices) == DType::I64 {
        indices = b.clamp(indices, i64::from(i32::MIN), i64::from(i32::MAX))?;
    }
    b.emit(
        Code::OneHot,
        &[indices, depth, on, off],
        attrs![AXIS = axis],
    )
}

fn gather(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, indices, axis], batch) = (n.inputs()?, n.attr_or("batch_dims", 0)?);
    match b.fact(axis).int() {
        Some(axis) => b.emit(
            Code::Gather,
            &[x, indices],
            attrs![AXIS = axis, BATCH_DIMS = batch],
        ),
        None => gather_along_computed(b, x, indices, axis, batch),
    }
}

/// The kernel's axis is an option, so `x` is reshaped until the computed axis is at a fixed place.
fn gather_along_computed(
    b: &mut Builder,
    x: Value,
    indices: Value,
    axis: Value,
    batch: i64,
) -> Result<Value> {
    let (rank, index_rank) = (b.rank(x)?, b.rank(indices)?);
    let batch = axis_index(
        if batch < 0 {
            batch + index_rank as i64
        } else {
            batch
        },
        index_rank.min(rank) + 1,
    )?;
    ensure!(batch < rank, "{} has no axis to gather along", b.ty(x));
    let axis = b.narrow_indices(axis)?;
    let (axis, shape) = (b.floor_mod(axis, rank as i64)?, b.shape(x)?);
    let axis = b.reshape_to(axis, &[1])?;
    let (next, first, end, step) = (
        b.add(axis, 1)?,
        b.ints(&[batch as i64]),
        b.ints(&[rank as i64]),
        b.ints(&[1]),
    );
    let mut part = |from, to| b.apply(Code::StridedSlice, &[shape, from, to, step]);
    let (before, along, after) = (part(first, axis)?, part(axis, next)?, part(next, end)?);

    let batch_shape = b.shape_part(x, 0, Some(batch as i64))?;
    let mut merged = vec![batch_shape];
    for part in [before, along, after] {
        merged.push(b.reduce(Code::ReduceProd, part, &[0], true)?);
    }
    let merged = b.concat(&merged, 0)?;
    let x = b.reshape(x, merged)?;
    let picked = b.emit(
        Code::Gather,
        &[x, indices],
        attrs![AXIS = batch as i64 + 1, BATCH_DIMS = batch as i64],
    )?;
    let index_shape = b.shape_part(indices, batch as i64, None)?;
    let shape = b.concat(&[batch_shape, before, index_shape, after], 0)?;
    let ty = Type::of_rank(b.dtype(x), Some(rank - 1 + index_rank - batch));
    Ok(b.emit_declared(Code::Reshape, &[picked, shape], attrs![], vec![ty])?[0])
}

fn roll(b: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, shifts, axes] = n.inputs()?;
    let (rank, shifts, axes) = (b.rank(x)?, b.flatten(shifts)?, b.flatten(axes)?);
    ensure!(rank > 0, "it takes no scalar");
    b.fact(axes)
        .ints()
        .into_iter()
        .flatten()
        .try_for_each(|axis| axis_index(axis, rank).map(drop))?;
    let axes = b.floor_mod(axes, rank as i64)?;
    for axis in 0..rank {
        let applies = b.equal(axes, axis as i64)?;
        if b.uniform_value(applies) != Some(0.0) {
            let own = b.select(applies, shifts, 0)?;
            let shift = b.reduce(Code::Sum, own, &[0], false)?;
            x = roll_axis(b, x, axis, shift)?;
        }
    }
    Ok(x)
}

fn roll_axis(b: &mut Builder, x: Value, axis: usize, shift: Value) -> Result<Value> {
    let len = b.dim(x, axis as i64)?;
    let period = b.maximum(len, 1)?;
    let wide_period = b.cast(period, b.dtype(shift))?;
    let shift = b.floor_mod(shift, wide_period)?;
    match (b.fact(len).int(), b.fact(shift).int()) {
        (_, Some(0)) => Ok(x),
        // Delegates run these, and no gather. But strings cannot be joined.
        (Some(len), Some(shift)) if b.dtype(x) != DType::String => {
            let parts = [
                b.narrow(x, axis, len - shift, shift)?,
                b.narrow(x, axis, 0, len - shift)?,
            ];
            b.concat(&parts, axis as i64)
        }
        _ => {
            let (places, shift) = (b.iota(len)?, b.cast(shift, DType::I32)?);
            let sources = b.sub(places, shift)?;
            let sources = b.floor_mod(sources, period)?;
            b.gather(x, sources, axis as i64)
        }
    }
}

fn partition(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let ([mut x, mut labels], count) = (n.inputs()?, piece_count(n.attr("num_partitions")?)?);
    if b.ty(labels).rank() == Some(0) {
        (x, labels) = (b.expand_dims(x, 0)?, b.expand_dims(labels, 0)?);
    }
    let part = |label| {
        let belongs = b.equal(labels, label as i64)?;
        let places = b.apply(Code::Where, &[belongs])?;
        b.apply(Code::GatherNd, &[x, places])
    };
    (0..count).map(part).collect()
}

/// A row for each axis, with the coordinates of row-major places.
fn unravel(b: &mut Builder, n: &Node) -> Result<Value> {
    let [places, shape] = n.inputs()?;
    let coordinates = super::sparse::coordinates(b, places, shape)?;
    b.pack(&coordinates, 0)
}

/// A vector that is two shorter than the formats has only their spatial axes.
fn permute_by_format(b: &mut Builder, n: &Node) -> Result<Value> {
    let (x, mut from, mut to) = (
        n.input()?,
        n.text_or("src_format", "NHWC")?,
        n.text_or("dst_format", "NCHW")?,
    );
    let len = b
        .dim(x, 0)
        .and_then(|len| b.known_int(len, "the length of the vector"))?;
    if len + 2 == from.len() as i64 {
        [&mut from, &mut to]
            .into_iter()
            .for_each(|format| format.retain(|axis| !"NC".contains(axis)));
    }
    let order: Vec<_> = to
        .chars()
        .filter_map(|axis| Some(from.find(axis)? as i64))
        .collect();
    ensure!(
        order.len() as i64 == len && from.len() == order.len(),
        "its formats do not fit {}",
        b.ty(x)
    );
    let order = b.ints(&order);
    b.gather(x, order, 0)
}
