//! Ops that read at computed indices, or reorder elements.

mod gather;
mod xla;

use super::prelude::*;
use super::sparse::unravel;
use crate::compose::indexing::{one_hot, roll_axis};
use crate::ops::piece_count;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Gather ResourceGather", gather::after_batch).ignoring(&["validate_indices"]),
        one("GatherV2", gather::along_axis),
        direct("GatherNd ResourceGatherNd", Code::GatherNd),
        one("UnravelIndex", unravel_index),
        one("DataFormatVecPermute", permute_by_format),
        one("XlaGather", xla::gather).ignoring(&["indices_are_sorted"]),
        direct("ReverseV2", Code::ReverseV2),
        one("ReverseSequence", reverse_sequence),
        one("Roll", roll),
        one("OneHot", |b, n| {
            one_hot(b, n.inputs()?, n.attr_or("axis", -1)?)
        }),
        several("DynamicPartition", partition),
    ]
}

/// A row for each axis, with the coordinates of row-major indices.
fn unravel_index(b: &mut Builder, n: &Node) -> Result<Value> {
    let [indices, shape] = n.inputs()?;
    let coordinates = unravel(b, indices, shape)?;
    b.pack(&coordinates, 0)
}

/// Reorders a vector with an entry per axis, from one data format to another.
fn permute_by_format(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let mut from = n.text_or("src_format", "NHWC")?;
    let mut to = n.text_or("dst_format", "NCHW")?;
    let len = b.dim(x, 0)?;
    let len = b.known_int(len, "the length of the vector")?;

    // A vector that is two shorter than the formats has only their spatial axes.
    if len + 2 == from.len() as i64 {
        let is_spatial = |axis| !matches!(axis, 'N' | 'C');
        from.retain(is_spatial);
        to.retain(is_spatial);
    }

    let order: Vec<_> = to
        .chars()
        .filter_map(|axis| from.find(axis))
        .map(|index| index as i64)
        .collect();
    ensure!(
        order.len() as i64 == len && from.len() == order.len(),
        "its formats do not fit {}",
        b.ty(x)
    );
    let order = b.ints(&order);
    b.gather(x, order, 0)
}

fn reverse_sequence(b: &mut Builder, n: &Node) -> Result<Value> {
    let options = attrs![
        SEQ_DIM = n.attr("seq_dim")?,
        BATCH_DIM = n.attr_or("batch_dim", 0)?
    ];
    b.emit(Code::ReverseSequence, n.all_inputs(), options)
}

/// The axes may repeat, and need not be constant. So each axis of `x` is rolled by the sum of the
/// shifts that name it.
fn roll(b: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, shifts, axes] = n.inputs()?;
    let rank = b.rank(x)?;
    let shifts = b.flatten(shifts)?;
    let axes = b.flatten(axes)?;
    ensure!(rank > 0, "it takes no scalar");
    // Refuses a constant axis that is out of range.
    for axis in b.fact(axes).ints().unwrap_or_default() {
        axis_index(axis, rank)?;
    }

    let axes = b.floor_mod(axes, rank as i64)?;
    for axis in 0..rank {
        let names_axis = b.equal(axes, axis as i64)?;
        let is_never_named = b.uniform_value(names_axis) == Some(0.0);
        if is_never_named {
            continue;
        }
        let own_shifts = b.select(names_axis, shifts, 0)?;
        let shift = b.reduce(Code::Sum, own_shifts, &[0], false)?;
        x = roll_axis(b, x, axis, shift)?;
    }
    Ok(x)
}

/// A result for each label, with the slices of `x` that have it.
fn partition(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [mut x, mut labels] = n.inputs()?;
    let count = piece_count(n.attr("num_partitions")?)?;
    if b.ty(labels).rank() == Some(0) {
        x = b.expand_dims(x, 0)?;
        labels = b.expand_dims(labels, 0)?;
    }

    let mut parts = Vec::new();
    for label in 0..count {
        let has_label = b.equal(labels, label as i64)?;
        let indices = b.apply(Code::Where, &[has_label])?;
        parts.push(b.apply(Code::GatherNd, &[x, indices])?);
    }
    Ok(parts)
}
