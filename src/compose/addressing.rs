//! XLA's gather and scatter, which read or write a window of a tensor at each of several starts.
//!
//! A start has coordinates for only some of the operand's axes. Those *addressed* axes are merged into one, so that a
//! start and an offset in its window make a single index. The windows then have the batch axes of the starts, the offsets
//! along the addressed axes, and the operand's other axes; a transpose gives them XLA's order, or takes them from it.

mod gather;
mod scatter;

pub use scatter::Targets;

use super::prelude::*;

pub struct Addressing {
    /// The axes of the windows that run along a window. The others run over the starts.
    pub window_axes: Vec<usize>,
    /// The operand's axes that a window is one element wide in, and that the windows leave out.
    pub collapsed_axes: Vec<usize>,
    /// The operand's axis for each coordinate of a start.
    pub indexed_axes: Vec<usize>,
    /// Each of these goes in step with one of `starts_batch_axes`. The windows leave them out too.
    pub operand_batch_axes: Vec<usize>,
    pub starts_batch_axes: Vec<usize>,
    /// The axis of the starts along which the coordinates run. One just past the last means a single coordinate.
    pub coordinate_axis: usize,
}

/// What an axis of the windows runs over.
#[derive(Clone, Copy, PartialEq)]
enum Axis {
    /// An axis of the starts, not counting that of the coordinates.
    Start(usize),
    Operand(usize),
}

impl Addressing {
    /// The starts with their coordinates last. Also checks the axes against the tensors.
    fn coordinates_last(&self, b: &mut Builder, x: Value, starts: Value) -> Result<Value> {
        let rank = b.rank(starts)?;
        let mut operand_axes = self
            .collapsed_axes
            .iter()
            .chain(&self.indexed_axes)
            .chain(&self.operand_batch_axes);
        let operand_rank = b.rank(x)?;
        let is_valid = operand_axes.all(|&axis| axis < operand_rank)
            && self.coordinate_axis <= rank
            && self.operand_batch_axes.len() == self.starts_batch_axes.len()
            && self
                .operand_batch_axes
                .iter()
                .all(|axis| !self.indexed_axes.contains(axis))
            && self
                .starts_batch_axes
                .iter()
                .all(|&axis| axis < rank && axis != self.coordinate_axis);
        ensure!(is_valid, "its dimension numbers do not fit its operands");
        let starts = if self.coordinate_axis == rank {
            b.expand_dims(starts, -1)?
        } else {
            b.move_axis(starts, self.coordinate_axis, rank - 1)?
        };
        let has_all = b
            .dims(starts)?
            .last()
            .is_some_and(|dim| dim.is(self.indexed_axes.len() as i64));
        ensure!(
            has_all,
            "each start needs {} coordinates",
            self.indexed_axes.len()
        );
        Ok(starts)
    }

    /// `starts_batch_axes`, once the coordinates are last.
    fn paired_start_axes(&self) -> Vec<usize> {
        self.starts_batch_axes
            .iter()
            .map(|&axis| axis - usize::from(axis > self.coordinate_axis))
            .collect()
    }

    fn is_left_out(&self, operand_axis: usize) -> bool {
        self.collapsed_axes.contains(&operand_axis)
            || self.operand_batch_axes.contains(&operand_axis)
    }

    /// The axes of the windows, in XLA's order.
    fn layout(&self, start_rank: usize, operand_rank: usize) -> Result<Vec<Axis>> {
        let kept: Vec<_> = (0..operand_rank)
            .filter(|&axis| !self.is_left_out(axis))
            .collect();
        let rank = start_rank + kept.len();
        let mut kept = kept.into_iter().map(Axis::Operand);
        let mut start_axes = (0..start_rank).map(Axis::Start);
        let axes = (0..rank).map(|place| {
            if self.window_axes.contains(&place) {
                kept.next()
            } else {
                start_axes.next()
            }
        });
        axes.collect::<Option<_>>()
            .context("its window axes do not match its operand")
    }

    /// For each start, the index of each element of its window within the merged `axes`. The result has an axis for each
    /// of those that is not left out.
    fn flat_indices(
        &self,
        b: &mut Builder,
        coordinates: Value,
        axes: &[usize],
        extents: &[Value],
        sizes: &[Value],
    ) -> Result<Value> {
        let axis_extents: Vec<_> = axes.iter().map(|&axis| extents[axis]).collect();
        let strides: Vec<_> = (1..=axes.len())
            .map(|next| b.product(&axis_extents[next..]))
            .collect::<Result<_>>()?;
        let stride_of = |axis| {
            axes.iter()
                .position(|own| own == axis)
                .map(|place| strides[place])
        };

        let zero = b.int(0);
        let weights: Vec<_> = self
            .indexed_axes
            .iter()
            .map(|axis| stride_of(axis).unwrap_or(zero))
            .collect();
        let weights = b.vector(&weights)?;
        let terms = b.mul(coordinates, weights)?;
        let mut indices = b.reduce(Code::Sum, terms, &[-1], false)?;

        let mut offsets = zero;
        for (&axis, &stride) in axes
            .iter()
            .zip(&strides)
            .filter(|&(&axis, _)| !self.is_left_out(axis))
        {
            let steps = b.iota(sizes[axis])?;
            let steps = b.mul(steps, stride)?;
            offsets = b.expand_dims(offsets, -1)?;
            offsets = b.add(offsets, steps)?;
            indices = b.expand_dims(indices, -1)?;
        }
        b.add(indices, offsets)
    }

    /// The highest coordinates at which a window lies within the operand.
    fn last_start(&self, b: &mut Builder, extents: &[Value], sizes: &[Value]) -> Result<Value> {
        let highest: Vec<_> = self
            .indexed_axes
            .iter()
            .map(|&axis| b.sub(extents[axis], sizes[axis]))
            .collect::<Result<_>>()?;
        b.vector(&highest)
    }

    /// A single start, with a coordinate for every axis of the operand.
    fn whole_start(&self, b: &mut Builder, start: Value, rank: usize) -> Result<Value> {
        let mut coordinates = vec![b.int(0); rank];
        for (position, &axis) in self.indexed_axes.iter().enumerate() {
            coordinates[axis] = b.element(start, position as i64)?;
        }
        b.vector(&coordinates)
    }
}

/// Transposes `x`, whose axes are `from`, so that they are `to`.
fn arrange<T: PartialEq>(b: &mut Builder, x: Value, from: &[T], to: &[T]) -> Result<Value> {
    let order: Option<Vec<_>> = to
        .iter()
        .map(|axis| from.iter().position(|own| own == axis))
        .collect();
    b.transpose(
        x,
        &order
            .filter(|order| order.len() == from.len())
            .context("its dimension numbers do not fit its operands")?,
    )
}

/// Whether two int32 scalars are certain to be equal.
fn are_equal(b: &Builder, first: Value, second: Value) -> bool {
    let known = |value| *b.fact(value).elements()?.first()?;
    known(first).is_some() && known(first) == known(second)
}
