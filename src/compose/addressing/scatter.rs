//! Writing windows. One that would stick out is dropped whole, as XLA's kernels do.

use super::gather::merge_axes;
use super::{Addressing, Axis, are_equal, arrange};
use crate::compose::indexing::places_along;
use crate::compose::prelude::*;

/// A scatter as updates of whole rows.
pub struct Targets {
    /// The operand, with its addressed axes as one in front.
    pub rows: Value,
    pub count: Value,
    pub updates: Value,
    /// The row of each update, or -1 for one that is dropped.
    pub ids: Value,
    /// The operand's axes as `rows` has them, and their extents.
    order: Vec<usize>,
    extents: Vec<Value>,
}

impl Addressing {
    /// The starts are int32. Where windows overlap, the last stays.
    pub fn overwrite(&self, b: &mut Builder, [x, starts, updates]: [Value; 3]) -> Result<Value> {
        let start = self.coordinates_last(b, x, starts)?;
        if b.rank(start)? > 1 {
            let targets = self.targets(b, [x, starts, updates])?;
            let rows = targets.overwritten(b, targets.updates)?;
            return targets.restore(b, rows);
        }
        let extents = b.dim_values(x)?;
        let layout = self.layout(0, extents.len())?;
        let sizes = window_sizes(b, updates, &layout, extents.len())?;
        let operands = [
            x,
            b.reshape_by(updates, &sizes)?,
            self.whole_start(b, start, extents.len())?,
        ];
        let updated = b.apply(Code::DynamicUpdateSlice, &operands)?;
        let fits = self.fits(b, start, &extents, &sizes)?;
        b.select(fits, updated, x)
    }

    /// The starts are int32.
    pub fn targets(&self, b: &mut Builder, [x, starts, updates]: [Value; 3]) -> Result<Targets> {
        let starts = self.coordinates_last(b, x, starts)?;
        let start_rank = b.rank(starts)? - 1;
        let extents = b.dim_values(x)?;
        let layout = self.layout(start_rank, extents.len())?;
        let sizes = window_sizes(b, updates, &layout, extents.len())?;
        let is_addressed =
            |&axis: &usize| self.is_left_out(axis) || !are_equal(b, extents[axis], sizes[axis]);
        let (addressed, whole): (Vec<_>, Vec<_>) = (0..extents.len()).partition(is_addressed);

        let order = [&addressed[..], &whole].concat();
        let rows = b.transpose(x, &order)?;
        let rows = merge_axes(b, rows, 0, addressed.len())?;
        let kept = order
            .iter()
            .copied()
            .filter(|&axis| !self.is_left_out(axis))
            .map(Axis::Operand);
        let update_axes: Vec<_> = (0..start_rank).map(Axis::Start).chain(kept).collect();
        let updates = arrange(b, updates, &layout, &update_axes)?;
        let updates = merge_axes(b, updates, 0, update_axes.len() - whole.len())?;

        let ids = self.row_ids(b, starts, &addressed, &extents, &sizes)?;
        let extents = order.iter().map(|&axis| extents[axis]).collect();
        Ok(Targets {
            rows,
            count: b.dim(rows, 0)?,
            updates,
            ids,
            order,
            extents,
        })
    }

    fn row_ids(
        &self,
        b: &mut Builder,
        starts: Value,
        addressed: &[usize],
        extents: &[Value],
        sizes: &[Value],
    ) -> Result<Value> {
        let mut ids = self.flat_indices(b, starts, addressed, extents, sizes)?;
        for (operand_axis, start_axis) in
            self.operand_batch_axes.iter().zip(self.paired_start_axes())
        {
            let later: Vec<_> = addressed
                .iter()
                .filter(|&axis| axis > operand_axis)
                .map(|&axis| extents[axis])
                .collect();
            let stride = b.product(&later)?;
            let places = places_along(b, ids, start_axis)?;
            let offsets = b.mul(places, stride)?;
            ids = b.add(ids, offsets)?;
        }
        let mut fits = self.fits(b, starts, extents, sizes)?;
        while b.rank(fits)? < b.rank(ids)? {
            fits = b.expand_dims(fits, -1)?;
        }
        let ids = b.select(fits, ids, -1)?;
        b.flatten(ids)
    }

    /// For each start, whether its window lies within the operand.
    fn fits(
        &self,
        b: &mut Builder,
        starts: Value,
        extents: &[Value],
        sizes: &[Value],
    ) -> Result<Value> {
        let last_start = self.last_start(b, extents, sizes)?;
        let moved_in = b.clamp(starts, 0, last_start)?;
        let is_unmoved = b.equal(moved_in, starts)?;
        b.reduce(Code::ReduceAll, is_unmoved, &[-1], false)
    }
}

/// A window's extent along each axis of the operand.
fn window_sizes(
    b: &mut Builder,
    updates: Value,
    layout: &[Axis],
    rank: usize,
) -> Result<Vec<Value>> {
    ensure!(
        b.rank(updates)? == layout.len(),
        "its updates must have {} axes",
        layout.len()
    );
    let place_of = |axis| layout.iter().position(|&own| own == Axis::Operand(axis));
    (0..rank)
        .map(|axis| match place_of(axis) {
            Some(place) => b.dim(updates, place as i64),
            None => Ok(b.int(1)),
        })
        .collect()
}

impl Targets {
    /// The row that each update goes to, and any row for one that is dropped.
    pub fn old_rows(&self, b: &mut Builder) -> Result<Value> {
        let ids = b.maximum(self.ids, 0)?;
        b.gather(self.rows, ids, 0)
    }

    pub fn overwritten(&self, b: &mut Builder, new_rows: Value) -> Result<Value> {
        crate::compose::scatter::replace_rows(b, self.rows, new_rows, self.ids)
    }

    /// Gives rows the operand's shape again.
    pub fn restore(&self, b: &mut Builder, rows: Value) -> Result<Value> {
        let x = b.reshape_by(rows, &self.extents)?;
        arrange(
            b,
            x,
            &self.order,
            &(0..self.order.len()).collect::<Vec<_>>(),
        )
    }
}
