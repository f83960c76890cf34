//! Slices, pads, broadcasts and transposes a tensor of any rank, a few axes at a time.

use super::unshaped::{Layout, Unshaped};
use super::{constant_axes, extents_along};
use crate::ir::{Dim, Op, Value};
use crate::ops::{Builder, Site, Step, slice_steps};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

/// The axes along which two shapes of one rank may differ.
fn differing_axes(old: &[Dim], new: &[Dim]) -> Vec<usize> {
    (0..old.len())
        .filter(|&axis| old[axis] != new[axis])
        .collect()
}

/// The axes along which an op's result may differ in extent from its first operand.
fn resized_axes(b: &Builder, op: &Op) -> Result<Vec<usize>> {
    let old = b.dims(op.inputs[0])?;
    let new = b.dims(op.output())?;
    Ok(differing_axes(&old, &new))
}

/// Rearranges an operand that has an entry per axis for a view. Merged axes get `default`.
fn per_axis(b: &mut Builder, operand: Value, layout: &Layout, default: Value) -> Result<Value> {
    let operand = b.narrow_indices(operand)?;
    let pool = b.concat(&[default, operand], 0)?;

    let place_in_pool = |axis: &Option<usize>| axis.map_or(0, |axis| axis as i64 + 1);
    let picks: Vec<_> = layout.iter().map(place_in_pool).collect();
    let picks = b.ints(&picks);
    b.gather(pool, picks, 0)
}

pub fn slice(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let axes = resized_axes(b, op)?;
    let from_start = b.ints(&[0]);
    let to_end = b.ints(&[-1]);

    let mut x = Unshaped::of(b, op.inputs[0])?;
    x.change(b, &axes, most, |b, view, layout| {
        let begin = per_axis(b, op.inputs[1], layout, from_start)?;
        let size = per_axis(b, op.inputs[2], layout, to_end)?;
        b.apply(Code::Slice, &[view, begin, size])
    })?;
    x.shaped(b)
}

pub fn pad(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let axes = resized_axes(b, op)?;
    let no_padding = b.indices(&[1, 2], &[0, 0]);
    let filler = &op.inputs[2..];

    let mut x = Unshaped::of(b, op.inputs[0])?;
    x.change(b, &axes, most, |b, view, layout| {
        let amounts = per_axis(b, op.inputs[1], layout, no_padding)?;
        b.apply(op.code, &[&[view, amounts], filler].concat())
    })?;
    x.shaped(b)
}

pub fn strided_slice(b: &mut Builder, op: &Op, most: usize) -> Result<Option<Value>> {
    let Some(steps) = slice_steps(&Site::of(b, op))? else {
        return Ok(None);
    };
    let mut axis_steps = steps.clone();
    axis_steps.retain(|step| step.axis().is_some());
    let strides = b.fact(op.inputs[3]).ints();
    let axes: Vec<_> = (0..axis_steps.len())
        .filter(|&axis| !takes_whole_axis(axis_steps[axis], strides.as_deref()))
        .collect();

    let mut x = Unshaped::of(b, op.inputs[0])?;
    x.change(b, &axes, most, |b, view, layout| {
        slice_view(b, op, view, layout, &axis_steps)
    })?;

    // Axes are added and dropped only now, by the last reshape.
    let mut extents = Vec::new();
    for step in steps {
        match step {
            Step::NewAxis => extents.push(b.int(1)),
            Step::Index { .. } => {}
            Step::Range { axis, .. } => extents.push(x.extents[axis]),
        }
    }
    b.reshape_by(x.elements, &extents).map(Some)
}

fn takes_whole_axis(step: Step, strides: Option<&[i64]>) -> bool {
    let Step::Range {
        begin: None,
        end: None,
        stride,
        ..
    } = step
    else {
        return false;
    };
    match stride {
        Some(entry) => strides.is_some_and(|strides| strides[entry] == 1),
        None => true,
    }
}

/// Does the part of a strided slice that falls on the axes of a view. An indexed axis stays, with a size of 1.
fn slice_view(
    b: &mut Builder,
    op: &Op,
    view: Value,
    layout: &Layout,
    axis_steps: &[Step],
) -> Result<Value> {
    let step_at = |place: usize| layout[place].map_or(Step::whole(place), |axis| axis_steps[axis]);
    let steps: Vec<_> = (0..layout.len()).map(step_at).collect();
    let bounds = [op.inputs[1], op.inputs[2], op.inputs[3]];

    let mut part = b.slice_by_steps(view, &steps, bounds)?;
    for (place, step) in steps.iter().enumerate() {
        if matches!(step, Step::Index { .. }) {
            part = b.expand_dims(part, place as i64)?;
        }
    }
    Ok(part)
}

pub fn broadcast(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let dims = b.dims(op.inputs[0])?;
    let result_dims = b.dims(op.output())?;
    let shape = b.narrow_indices(op.inputs[1])?;

    let added = result_dims.len() - dims.len();
    let dims = [vec![Dim::ONE; added], dims].concat();
    let axes = differing_axes(&dims, &result_dims);

    let mut x = Unshaped::of(b, op.inputs[0])?;
    x.extents.splice(..0, vec![b.int(1); added]);
    x.change(b, &axes, most, |b, view, layout| {
        broadcast_view(b, view, layout, shape)
    })?;
    x.shaped(b)
}

fn broadcast_view(b: &mut Builder, view: Value, layout: &Layout, shape: Value) -> Result<Value> {
    let mut extents = Vec::new();
    for (place, &axis) in layout.iter().enumerate() {
        extents.push(match axis {
            Some(axis) => b.element(shape, axis as i64)?,
            None => b.dim(view, place as i64)?,
        });
    }
    let view_shape = b.vector(&extents)?;
    b.broadcast_to(view, view_shape)
}

/// Axes that stay neighbours are merged. If there are still too many, one group after another is moved into place.
pub fn transpose(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let permutation = constant_axes(b, op.inputs[1], b.rank(op.inputs[0])?)?;
    let wanted: Vec<_> = permutation
        .chunk_by(|axis, next| axis + 1 == *next)
        .map(<[usize]>::to_vec)
        .collect();
    let mut current = wanted.clone();
    current.sort_unstable();

    let mut x = Unshaped::of(b, op.inputs[0])?;
    if wanted.len() <= most {
        let place_of = |group| current.partition_point(|other| other < group);
        let order: Vec<_> = wanted.iter().map(place_of).collect();
        let view = x.view(b, &current)?;
        x.elements = b.transpose(view, &order)?;
    } else {
        move_groups_in_turn(b, &mut x, current, &wanted)?;
    }
    b.reshape_by(x.elements, &extents_along(&x.extents, &permutation))
}

/// Each move is a transposition of four axes: the groups in place, those jumped over, the one moved, and the rest.
fn move_groups_in_turn(
    b: &mut Builder,
    x: &mut Unshaped,
    mut current: Vec<Vec<usize>>,
    wanted: &[Vec<usize>],
) -> Result<()> {
    for (to, group) in wanted.iter().enumerate() {
        let jumped = current[to..]
            .iter()
            .take_while(|&other| other != group)
            .count();
        if jumped == 0 {
            continue;
        }

        let from = to + jumped;
        let parts = [
            current[..to].concat(),
            current[to..from].concat(),
            current[from].clone(),
            current[from + 1..].concat(),
        ];
        let view = x.view(b, &parts)?;
        x.elements = b.transpose(view, &[0, 2, 1, 3])?;
        current[to..=from].rotate_right(1);
    }
    Ok(())
}

/// Writes into a vector, at places worked out from the coordinates.
pub fn sparse_to_dense(b: &mut Builder, op: &Op) -> Result<Value> {
    let coordinates = op.inputs[0];
    let shape = b.cast(op.inputs[1], DType::I32)?;
    let values = op.inputs[2];
    let default = op.inputs[3];

    let mut extents = Vec::new();
    for axis in 0..b.rank(op.output())? {
        extents.push(b.element(shape, axis as i64)?);
    }
    let places = b.flat_indices(coordinates, &extents)?;
    let count = b.product(&extents)?;
    let flat_shape = b.vector(&[count])?;

    let flat = b.apply(Code::SparseToDense, &[places, flat_shape, values, default])?;
    b.reshape(flat, shape)
}
