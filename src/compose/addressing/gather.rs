//! Reading windows. One that would stick out is moved in.

use super::{Addressing, Axis, are_equal, arrange};
use crate::compose::prelude::*;
use crate::compose::slicing::clamped_slice;

impl Addressing {
    /// `starts` are int32, and `sizes` are a window's extents as int32 scalars.
    pub fn gather(
        &self,
        b: &mut Builder,
        x: Value,
        starts: Value,
        sizes: &[Value],
    ) -> Result<Value> {
        let starts = self.coordinates_last(b, x, starts)?;
        let start_rank = b.rank(starts)? - 1;
        if start_rank == 0 {
            return self.gather_one(b, x, starts, sizes);
        }
        let wanted = self.layout(start_rank, sizes.len())?;
        let x = self.cut_to_windows(b, x, sizes)?;
        let extents = b.dim_values(x)?;
        let last_start = self.last_start(b, &extents, sizes)?;
        let starts = b.clamp(starts, 0, last_start)?;

        // GATHER wants the axes that go in step first, in the operand and in the indices.
        let mut start_order = self.paired_start_axes();
        start_order
            .extend((0..=start_rank).filter(|axis| !self.paired_start_axes().contains(axis)));
        let starts = b.transpose(starts, &start_order)?;
        let start_axes: Vec<_> = start_order[..start_rank]
            .iter()
            .copied()
            .map(Axis::Start)
            .collect();
        let (paired, own) = start_axes.split_at(self.operand_batch_axes.len());

        let [before, addressed, after] = self.around_addressed(b, &extents, sizes);
        let order = [&self.operand_batch_axes[..], &before, &addressed, &after].concat();
        let x = b.transpose(x, &order)?;
        let axis = paired.len() + before.len();
        let merged = merge_axes(b, x, axis, addressed.len())?;
        let indices = self.flat_indices(b, starts, &addressed, &extents, sizes)?;
        let windows = b.emit(
            Code::Gather,
            &[merged, indices],
            attrs![AXIS = axis as i64, BATCH_DIMS = paired.len() as i64],
        )?;

        let before = self.kept_axes(&before);
        let addressed = self.kept_axes(&addressed);
        let after = self.kept_axes(&after);
        let found = [paired, &before, own, &addressed, &after].concat();
        arrange(b, windows, &found, &wanted)
    }

    /// Those of these axes of the operand that the result has.
    fn kept_axes(&self, axes: &[usize]) -> Vec<Axis> {
        let kept = axes.iter().filter(|&&axis| !self.is_left_out(axis));
        kept.copied().map(Axis::Operand).collect()
    }

    fn gather_one(
        &self,
        b: &mut Builder,
        x: Value,
        start: Value,
        sizes: &[Value],
    ) -> Result<Value> {
        let operands = [
            x,
            self.whole_start(b, start, sizes.len())?,
            b.vector(sizes)?,
        ];
        let window = clamped_slice(b, operands)?;
        b.squeeze(
            window,
            &self
                .collapsed_axes
                .iter()
                .map(|&axis| axis as i64)
                .collect::<Vec<_>>(),
        )
    }

    /// Along an axis that has no coordinate, every window starts at zero.
    fn cut_to_windows(&self, b: &mut Builder, x: Value, sizes: &[Value]) -> Result<Value> {
        let mut kept = Vec::new();
        for (axis, extent) in b.dim_values(x)?.into_iter().enumerate() {
            let stays = self.indexed_axes.contains(&axis)
                || self.operand_batch_axes.contains(&axis)
                || are_equal(b, extent, sizes[axis]);
            kept.push(if stays { b.int(-1) } else { sizes[axis] });
        }
        let operands = [x, b.ints(&vec![0; sizes.len()]), b.vector(&kept)?];
        if b.uniform_value(operands[2]) == Some(-1.0) {
            Ok(x)
        } else {
            b.apply(Code::Slice, &operands)
        }
    }

    /// The operand's axes but for its batch: those before the first addressed one, the addressed ones, and the others.
    /// An axis that the windows cover whole needs no address.
    fn around_addressed(&self, b: &Builder, extents: &[Value], sizes: &[Value]) -> [Vec<usize>; 3] {
        let is_addressed = |axis: &usize| {
            self.collapsed_axes.contains(axis)
                || self.indexed_axes.contains(axis) && !are_equal(b, extents[*axis], sizes[*axis])
        };
        let axes = (0..sizes.len()).filter(|axis| !self.operand_batch_axes.contains(axis));
        let (addressed, others): (Vec<_>, Vec<_>) = axes.partition(is_addressed);
        let (before, after) = others
            .into_iter()
            .partition(|axis| Some(axis) < addressed.first());
        [before, addressed, after]
    }
}

/// Makes one axis of `count`, which may be none.
pub(super) fn merge_axes(b: &mut Builder, x: Value, first: usize, count: usize) -> Result<Value> {
    if count == 1 {
        return Ok(x);
    }
    let mut extents = b.dim_values(x)?;
    let merged = b.product(&extents[first..first + count])?;
    extents.splice(first..first + count, [merged]);
    b.reshape_by(x, &extents)
}
