//! Writing at computed indices.
//!
//! TFLite's SCATTER_ND only adds into zeros. To replace instead, a segment maximum over the updates' numbers tells which
//! update each slice ends up with, and that one is gathered.

use super::prelude::*;

/// Adds updates to `x`, or with `Code::Sub` subtracts them. The last axis of `indices` holds
/// coordinates.
pub fn scatter_sum(
    b: &mut Builder,
    code: Code,
    [x, indices, updates]: [Value; 3],
) -> Result<Value> {
    let shape = b.shape(x)?;
    let sums = b.apply(Code::ScatterNd, &[indices, updates, shape])?;
    b.apply(code, &[x, sums])
}

/// Replaces slices of `x`. The last axis of `indices` holds coordinates. Where they repeat, the last
/// update stays.
pub fn scatter_update(b: &mut Builder, [x, indices, updates]: [Value; 3]) -> Result<Value> {
    let slices = Slices::of(b, x, indices)?;
    let old_rows = as_rows(b, x, slices.count, slices.shape)?;
    let new_rows = as_rows(b, updates, slices.update_count, slices.shape)?;
    let result = replace_rows(b, old_rows, new_rows, slices.targets)?;
    reshape_like(b, result, x)
}

/// `targets` has the number of the old row that each new one replaces, or a negative number for none.
pub fn replace_rows(
    b: &mut Builder,
    old_rows: Value,
    new_rows: Value,
    targets: Value,
) -> Result<Value> {
    let count = b.dim(old_rows, 0)?;
    let update_count = b.dim(targets, 0)?;
    let all_rows = b.concat(&[old_rows, new_rows], 0)?;

    // The updates follow the old rows, so the highest number that a slice gets is the row to keep.
    let old_numbers = b.iota(count)?;
    let new_numbers = b.iota(update_count)?;
    let new_numbers = b.add(new_numbers, count)?;
    let latest = b.apply(Code::UnsortedSegmentMax, &[new_numbers, targets, count])?;
    let kept = b.maximum(latest, old_numbers)?;
    b.gather(all_rows, kept, 0)
}

/// The slices of a tensor that a scatter's indices can name, numbered in row-major order.
pub struct Slices {
    pub count: Value,
    /// Of one slice.
    pub shape: Value,
    /// The slice that each update goes to, as an int32 vector.
    pub targets: Value,
    pub update_count: Value,
}

impl Slices {
    pub fn of(b: &mut Builder, x: Value, indices: Value) -> Result<Slices> {
        let depth = *b
            .dims(indices)?
            .last()
            .context("the indices must not be a scalar")?;
        let depth = b.known(depth, "the number of coordinates in an index")?;
        let indexed_extents: Vec<_> = (0..depth)
            .map(|axis| b.dim(x, axis))
            .collect::<Result<_>>()?;

        let count = b.product(&indexed_extents)?;
        let targets = b.flat_indices(indices, &indexed_extents)?;
        let shape = b.shape_part(x, depth, None)?;
        let update_count = b.dim(targets, 0)?;
        Ok(Slices {
            count,
            shape,
            targets,
            update_count,
        })
    }
}

/// Reshapes `x` to `count` rows of the shape `row_shape`.
pub fn as_rows(b: &mut Builder, x: Value, count: Value, row_shape: Value) -> Result<Value> {
    let count = b.vector(&[count])?;
    let shape = b.concat(&[count, row_shape], 0)?;
    b.reshape(x, shape)
}

pub fn reshape_like(b: &mut Builder, x: Value, like: Value) -> Result<Value> {
    let shape = b.shape(like)?;
    b.reshape(x, shape)
}
