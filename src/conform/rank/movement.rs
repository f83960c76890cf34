//! Slices, pads, broadcasts and transposes a tensor of any rank, a few axes at a time.

use crate::ir::{Dim, Op, Value};
use crate::ops::{Builder, Site, Step, axis_index, slice_steps};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

/// A tensor's elements in their order, and the extents that it is meant to have, whatever its shape is for now.
struct Unshaped {
    elements: Value,
    extents: Vec<Value>,
}

/// For each axis of a view: the original axis that is to change, or `None` for merged ones that stay.
type Layout = [Option<usize>];

impl Unshaped {
    fn of(b: &mut Builder, x: Value) -> Result<Unshaped> {
        Ok(Unshaped {
            elements: x,
            extents: b.dim_values(x)?,
        })
    }

    fn shaped(self, b: &mut Builder) -> Result<Value> {
        b.reshape_by(self.elements, &self.extents)
    }

    /// Merges each group of neighbouring axes into one.
    fn view(&self, b: &mut Builder, groups: &[&[usize]]) -> Result<Value> {
        let merged = |group: &&[usize]| {
            b.product(
                &group
                    .iter()
                    .map(|&axis| self.extents[axis])
                    .collect::<Vec<_>>(),
            )
        };
        let extents: Vec<_> = groups.iter().map(merged).collect::<Result<_>>()?;
        b.reshape_by(self.elements, &extents)
    }

    /// Applies `change`, which keeps the rank, to views of at most `most` axes, until it has seen all of `axes`.
    fn change(
        mut self,
        b: &mut Builder,
        mut axes: &[usize],
        most: usize,
        mut change: impl FnMut(&mut Builder, Value, &Layout) -> Result<Value>,
    ) -> Result<Unshaped> {
        let all: Vec<_> = (0..self.extents.len()).collect();
        let groups = |now: &[usize]| {
            all.chunk_by(|a, b| !now.contains(a) && !now.contains(b))
                .collect::<Vec<_>>()
        };
        while !axes.is_empty() {
            let count = (1..=axes.len())
                .rfind(|&count| groups(&axes[..count]).len() <= most)
                .unwrap_or(1);
            let (now, later) = axes.split_at(count);
            let layout: Vec<_> = groups(now)
                .iter()
                .map(|group| now.contains(&group[0]).then_some(group[0]))
                .collect();
            let view = self.view(b, &groups(now))?;
            (self.elements, axes) = (change(b, view, &layout)?, later);
            for (place, axis) in layout.into_iter().enumerate() {
                if let Some(axis) = axis {
                    self.extents[axis] = b.dim(self.elements, place as i64)?;
                }
            }
        }
        Ok(self)
    }
}

/// The axes along which an op's result may differ in extent from its first operand.
fn resized_axes(b: &Builder, op: &Op) -> Result<Vec<usize>> {
    let (old, new) = (b.dims(op.inputs[0])?, b.dims(op.output())?);
    Ok((0..old.len())
        .filter(|&axis| old[axis] != new[axis])
        .collect())
}

/// Rearranges an operand that has an entry per axis for a view. Merged axes get `default`.
fn per_axis(b: &mut Builder, operand: Value, layout: &Layout, default: Value) -> Result<Value> {
    let operand = b.narrow_indices(operand)?;
    let picks: Vec<_> = layout
        .iter()
        .map(|axis| axis.map_or(0, |axis| axis as i64 + 1))
        .collect();
    let (pool, picks) = (b.concat(&[default, operand], 0)?, b.ints(&picks));
    b.gather(pool, picks, 0)
}

pub fn slice(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let (axes, first, rest) = (resized_axes(b, op)?, b.ints(&[0]), b.ints(&[-1]));
    let sliced = Unshaped::of(b, op.inputs[0])?.change(b, &axes, most, |b, x, layout| {
        let operands = [
            x,
            per_axis(b, op.inputs[1], layout, first)?,
            per_axis(b, op.inputs[2], layout, rest)?,
        ];
        b.apply(Code::Slice, &operands)
    });
    sliced?.shaped(b)
}

pub fn pad(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let (axes, nothing) = (resized_axes(b, op)?, b.indices(&[1, 2], &[0, 0]));
    let padded = Unshaped::of(b, op.inputs[0])?.change(b, &axes, most, |b, x, layout| {
        let amounts = per_axis(b, op.inputs[1], layout, nothing)?;
        b.apply(op.code, &[&[x, amounts], &op.inputs[2..]].concat())
    });
    padded?.shaped(b)
}

pub fn strided_slice(b: &mut Builder, op: &Op, most: usize) -> Result<Option<Value>> {
    let Some(steps) = slice_steps(&Site::of(b, op))? else {
        return Ok(None);
    };
    let own: Vec<_> = steps
        .iter()
        .copied()
        .filter(|step| step.axis().is_some())
        .collect();
    let strides = b.fact(op.inputs[3]).ints();
    let is_whole = |step: Step| match step {
        Step::Range {
            begin: None,
            end: None,
            stride,
            ..
        } => stride.is_none_or(|entry| strides.as_ref().is_some_and(|strides| strides[entry] == 1)),
        _ => false,
    };
    let axes: Vec<_> = (0..own.len())
        .filter(|&axis| !is_whole(own[axis]))
        .collect();
    let sliced = Unshaped::of(b, op.inputs[0])?.change(b, &axes, most, |b, x, layout| {
        let steps: Vec<_> = (0..layout.len())
            .map(|place| layout[place].map_or(Step::whole(place), |axis| own[axis]))
            .collect();
        let part = b.slice_by_steps(x, &steps, [op.inputs[1], op.inputs[2], op.inputs[3]])?;
        let mut dropped =
            (0..steps.len()).filter(|&place| matches!(steps[place], Step::Index { .. }));
        dropped.try_fold(part, |part, place| b.expand_dims(part, place as i64))
    })?;
    let extent = |step: &Step| match *step {
        Step::NewAxis => Some(b.int(1)),
        Step::Index { .. } => None,
        Step::Range { axis, .. } => Some(sliced.extents[axis]),
    };
    Unshaped {
        extents: steps.iter().filter_map(extent).collect(),
        elements: sliced.elements,
    }
    .shaped(b)
    .map(Some)
}

pub fn broadcast(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let (own, target, shape) = (
        b.dims(op.inputs[0])?,
        b.dims(op.output())?,
        b.narrow_indices(op.inputs[1])?,
    );
    let (added, mut x) = (target.len() - own.len(), Unshaped::of(b, op.inputs[0])?);
    x.extents.splice(..0, vec![b.int(1); added]);
    let own = [vec![Dim::ONE; added], own].concat();
    let axes: Vec<_> = (0..own.len())
        .filter(|&axis| own[axis] != target[axis])
        .collect();
    let spread = x.change(b, &axes, most, |b, x, layout| {
        let extent = |place: usize| match layout[place] {
            Some(axis) => b.element(shape, axis as i64),
            None => b.dim(x, place as i64),
        };
        let extents: Vec<_> = (0..layout.len()).map(extent).collect::<Result<_>>()?;
        let shape = b.vector(&extents)?;
        b.broadcast_to(x, shape)
    });
    spread?.shaped(b)
}

/// The axes that an operand names, none negative.
pub fn constant_axes(b: &Builder, axes: Value, rank: usize) -> Result<Vec<usize>> {
    let axes = b.known_ints(axes, &format!("with a rank of {rank}, the axes"))?;
    axes.into_iter()
        .map(|axis| axis_index(axis, rank))
        .collect()
}

/// Axes that stay neighbours are merged. If there are still too many, one group after another is moved into place.
pub fn transpose(b: &mut Builder, op: &Op, most: usize) -> Result<Value> {
    let wanted = constant_axes(b, op.inputs[1], b.rank(op.inputs[0])?)?;
    let mut x = Unshaped::of(b, op.inputs[0])?;
    let groups: Vec<_> = wanted.chunk_by(|a, b| a + 1 == *b).collect();
    let mut order = groups.clone();
    order.sort_unstable();
    if groups.len() <= most {
        let permutation: Vec<_> = groups
            .iter()
            .map(|group| order.partition_point(|other| other < group))
            .collect();
        let view = x.view(b, &order)?;
        x.elements = b.transpose(view, &permutation)?;
    } else {
        for (to, group) in groups.iter().enumerate() {
            let from = to
                + order[to..]
                    .iter()
                    .take_while(|other| *other != group)
                    .count();
            if from > to {
                let parts = [
                    &order[..to],
                    &order[to..from],
                    &order[from..=from],
                    &order[from + 1..],
                ]
                .map(<[_]>::concat);
                let view = x.view(b, &parts.each_ref().map(Vec::as_slice))?;
                x.elements = b.transpose(view, &[0, 2, 1, 3])?;
                order[to..=from].rotate_right(1);
            }
        }
    }
    Unshaped {
        extents: wanted.iter().map(|&axis| x.extents[axis]).collect(),
        ..x
    }
    .shaped(b)
}

/// Writes into a vector, at places worked out from the coordinates.
pub fn sparse_to_dense(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = b.cast(op.inputs[1], DType::I32)?;
    let extents: Vec<_> = (0..b.rank(op.output())? as i64)
        .map(|axis| b.element(shape, axis))
        .collect::<Result<_>>()?;
    let (places, count) = (
        b.flat_indices(op.inputs[0], &extents)?,
        b.product(&extents)?,
    );
    let len = b.vector(&[count])?;
    let flat = b.apply(
        Code::SparseToDense,
        &[places, len, op.inputs[2], op.inputs[3]],
    )?;
    b.reshape(flat, shape)
}
