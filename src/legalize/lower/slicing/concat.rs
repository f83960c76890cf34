//! Concatenation, along an axis that may be known only at run time.

use crate::legalize::lower::prelude::*;

pub fn with_axis_first(b: &mut Builder, n: &Node) -> Result<Value> {
    let (&axis, parts) = n.all_inputs().split_first().context("it has no inputs")?;
    concat(b, parts, axis)
}

pub fn with_axis_last(b: &mut Builder, n: &Node) -> Result<Value> {
    let (&axis, parts) = n.all_inputs().split_last().context("it has no inputs")?;
    concat(b, parts, axis)
}

fn concat(b: &mut Builder, parts: &[Value], axis: Value) -> Result<Value> {
    if let Some(axis) = b.fact(axis).int() {
        return b.concat(parts, axis);
    }

    let (&first, rest) = parts.split_first().context("it has nothing to join")?;
    let mask = axis_mask(b, axis, b.rank(first)?)?;
    let mut joined = first;
    for &part in rest {
        joined = append(b, joined, part, mask)?;
    }
    Ok(joined)
}

/// An int32 vector with an entry per axis: 1 for `axis`, and 0 for the others.
fn axis_mask(b: &mut Builder, axis: Value, rank: usize) -> Result<Value> {
    ensure!(rank > 0, "scalars have no axis");
    let axis = b.narrow_indices(axis)?;
    let axis = b.reshape_to(axis, &[])?;
    let axis = b.floor_mod(axis, rank as i64)?;

    let depth = b.int(rank as i64);
    let on = b.int(1);
    let off = b.int(0);
    b.apply(Code::OneHot, &[axis, depth, on, off])
}

/// CONCATENATION's axis is an option, not an operand. So this makes room with a pad, and writes
/// `part` there.
fn append(b: &mut Builder, x: Value, part: Value, axis_mask: Value) -> Result<Value> {
    let shape = b.shape(x)?;
    let part_shape = b.shape(part)?;
    let start = b.mul(shape, axis_mask)?;

    let after = b.mul(part_shape, axis_mask)?;
    let before = b.fill_like(after, 0.0)?;
    let amounts = b.pack(&[before, after], 1)?;
    let padded = b.apply(Code::Pad, &[x, amounts])?;

    b.apply(Code::DynamicUpdateSlice, &[padded, part, start])
}

/// Where tensors of the given shapes would start in their concatenation.
pub fn offsets(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [axis, first, ..] = *n.all_inputs() else {
        bail!("it needs an axis and shapes");
    };
    let shapes = &n.all_inputs()[1..];
    let rank = *b.dims(first)?.first().context("a shape must be a vector")?;
    let rank = b.known(rank, "the length of the shapes")?;

    let mask = axis_mask(b, axis, rank as usize)?;
    let mask = b.cast(mask, b.dtype(first))?;

    let mut offsets = Vec::new();
    let mut offset = b.fill_like(first, 0.0)?;
    for &shape in shapes {
        offsets.push(offset);
        let step = b.mul(shape, mask)?;
        offset = b.add(offset, step)?;
    }
    Ok(offsets)
}
