//! Gathering along one axis, which may be known only at run time.

use crate::ir::Type;
use crate::legalize::lower::prelude::*;

/// Gathers along the first axis after the batch axes.
pub fn after_batch(b: &mut Builder, n: &Node) -> Result<Value> {
    let batch_dims = n.attr_or("batch_dims", 0)?;
    let [x, indices] = n.inputs()?;
    gather(b, x, indices, batch_dims, batch_dims)
}

pub fn along_axis(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, indices, axis] = n.inputs()?;
    let batch_dims = n.attr_or("batch_dims", 0)?;
    match b.fact(axis).int() {
        Some(axis) => gather(b, x, indices, axis, batch_dims),
        None => along_computed_axis(b, x, indices, axis, batch_dims),
    }
}

fn gather(b: &mut Builder, x: Value, indices: Value, axis: i64, batch_dims: i64) -> Result<Value> {
    let options = attrs![AXIS = axis, BATCH_DIMS = batch_dims];
    b.emit(Code::Gather, &[x, indices], options)
}

/// GATHER's axis is an option, not an operand. So the axes before the computed one are merged into
/// one, as are those after it, which leaves it at a fixed place.
fn along_computed_axis(
    b: &mut Builder,
    x: Value,
    indices: Value,
    axis: Value,
    mut batch_dims: i64,
) -> Result<Value> {
    let rank = b.rank(x)?;
    let index_rank = b.rank(indices)?;
    if batch_dims < 0 {
        batch_dims += index_rank as i64;
    }
    let batch_rank = axis_index(batch_dims, index_rank.min(rank) + 1)?;
    ensure!(batch_rank < rank, "{} has no axis to gather along", b.ty(x));
    let batch_dims = batch_rank as i64;

    let shape = SplitShape::of(b, x, axis, batch_dims)?;
    let merged_shape = shape.merged(b)?;
    let merged = b.reshape(x, merged_shape)?;
    let gathered = gather(b, merged, indices, batch_dims + 1, batch_dims)?;

    let index_shape = b.shape_part(indices, batch_dims, None)?;
    let result_shape = b.concat(&[shape.batch, shape.before, index_shape, shape.after], 0)?;

    // The parts have unknown lengths, so the rank cannot be inferred.
    let result_rank = rank - 1 + index_rank - batch_rank;
    let ty = Type::of_rank(b.dtype(x), Some(result_rank));
    let results = b.emit_declared(Code::Reshape, &[gathered, result_shape], attrs![], vec![ty])?;
    Ok(results[0])
}

/// A shape as four vectors, cut after the batch axes and on both sides of one axis.
struct SplitShape {
    batch: Value,
    before: Value,
    along: Value,
    after: Value,
}

impl SplitShape {
    fn of(b: &mut Builder, x: Value, axis: Value, batch_dims: i64) -> Result<SplitShape> {
        let rank = b.rank(x)? as i64;
        let axis = b.narrow_indices(axis)?;
        let axis = b.floor_mod(axis, rank)?;
        let shape = b.shape(x)?;

        let axis = b.reshape_to(axis, &[1])?;
        let next_axis = b.add(axis, 1)?;
        let batch_end = b.ints(&[batch_dims]);
        let end = b.ints(&[rank]);
        let stride = b.ints(&[1]);

        let before = b.apply(Code::StridedSlice, &[shape, batch_end, axis, stride])?;
        let along = b.apply(Code::StridedSlice, &[shape, axis, next_axis, stride])?;
        let after = b.apply(Code::StridedSlice, &[shape, next_axis, end, stride])?;
        let batch = b.shape_part(x, 0, Some(batch_dims))?;
        Ok(SplitShape {
            batch,
            before,
            along,
            after,
        })
    }

    /// The batch axes, and one axis for each other part.
    fn merged(&self, b: &mut Builder) -> Result<Value> {
        let mut parts = vec![self.batch];
        for part in [self.before, self.along, self.after] {
            parts.push(b.reduce(Code::ReduceProd, part, &[0], true)?);
        }
        b.concat(&parts, 0)
    }
}
