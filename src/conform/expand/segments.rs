//! Reductions by segment in int64, for which there are no kernels. All are exact.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{I32, I64};
use anyhow::Result;

/// One unit of the high half of an int64.
const HIGH_UNIT: i64 = 1 << 32;
/// Subtracting this moves the low half, which has no sign, into int32 and keeps its order.
const LOW_BIAS: i64 = 1 << 31;
/// A product pairs each segment with each element, which may make a tensor of this many.
const MOST_PAIRS: usize = 1 << 22;

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    match op.code {
        Code::UnsortedSegmentSum => sum_by_scattering(b, op).map(Some),
        Code::UnsortedSegmentMax => extreme_by_halves(b, op, i32::MIN).map(Some),
        Code::UnsortedSegmentMin => extreme_by_halves(b, op, i32::MAX).map(Some),
        Code::UnsortedSegmentProd => product_by_selection(b, op),
        _ => Ok(None),
    }
}

/// Slices with a negative id go to an extra first segment, which is then cut off.
fn sum_by_scattering(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = b.expand_dims(op.inputs[0], 0)?;
    let ids = b.maximum(op.inputs[1], -1)?;
    let ids = b.add(ids, 1)?;
    let count = b.add(op.inputs[2], 1)?;
    let ids = b.expand_dims(ids, 0)?;

    let count = b.reshape_to(count, &[1])?;
    let slice_shape = b.shape_part(x, b.rank(ids)? as i64, None)?;
    let coordinates = b.expand_dims(ids, -1)?;
    let shape = b.concat(&[count, slice_shape], 0)?;
    let sums = b.apply(Code::ScatterNd, &[coordinates, x, shape])?;
    b.narrow(sums, 0, 1, -1)
}

/// Finds the extreme of the high halves, and then that of the low halves among the elements that reach it.
fn extreme_by_halves(b: &mut Builder, op: &Op, neutral: i32) -> Result<Value> {
    let x = op.inputs[0];
    let ids = op.inputs[1];
    let count = op.inputs[2];

    let halves = b.bitcast(x, I32)?;
    let high_place = b.int(1);
    let high = b.gather(halves, high_place, -1)?;
    let biased = b.sub(x, LOW_BIAS)?;
    let low = b.cast(biased, I32)?;

    // One segment more keeps the lookup valid where there are none. The kernel drops the slices with a negative id.
    let padded_count = b.add(count, 1)?;
    let padded_highs = b.apply(op.code, &[high, ids, padded_count])?;
    let valid_ids = b.maximum(ids, 0)?;
    let high_of_segment = b.gather(padded_highs, valid_ids, 0)?;
    let is_contender = b.equal(high, high_of_segment)?;
    let contenders = b.select(is_contender, low, i64::from(neutral))?;

    let highs = b.apply(op.code, &[high, ids, count])?;
    let lows = b.apply(op.code, &[contenders, ids, count])?;
    let highs = b.cast(highs, I64)?;
    let lows = b.cast(lows, I64)?;
    let upper = b.mul(highs, HIGH_UNIT)?;
    let lower = b.add(lows, LOW_BIAS)?;
    b.add(upper, lower)
}

/// Gives each segment a copy of the data, with ones in place of the other segments' slices.
fn product_by_selection(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let x = op.inputs[0];
    let ids = op.inputs[1];
    let Some(shape) = b.ty(op.output()).shape() else {
        return Ok(None);
    };
    let (Some(elements), Some(slices)) = (b.ty(x).count(), b.ty(ids).count()) else {
        return Ok(None);
    };
    if slices == 0 || shape[0].saturating_mul(elements) > MOST_PAIRS {
        return Ok(None);
    }

    let segments = shape[0] as i64;
    let numbers = b.indices(&[shape[0], 1, 1], &(0..segments).collect::<Vec<_>>());
    let x = b.reshape_to(x, &[1, slices as i64, -1])?;
    let ids = b.reshape_to(ids, &[1, -1, 1])?;
    let is_member = b.equal(ids, numbers)?;
    let factors = b.select(is_member, x, 1)?;
    let products = b.reduce(Code::ReduceProd, factors, &[1], false)?;
    let sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
    b.reshape_to(products, &sizes).map(Some)
}
