//! Slices and padding.

use crate::compose::convolution::dilate;
use crate::compose::slicing::{clamp_bounds, clamped_slice, strided_slice};
use crate::compose::windows::extents_in;
use crate::stablehlo::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        one("slice", slice),
        one("real_dynamic_slice", |b, call| {
            let operands = call.inputs(b)?;
            strided_slice(b, &attrs![], operands)
        }),
        one("dynamic_slice", |b, call| {
            let operands = call.all_inputs(b)?;
            let (&x, starts) = operands.split_first().context("it has no operands")?;
            let operands = [
                x,
                start_vector(b, starts)?,
                call.ints_value(b, "slice_sizes")?,
            ];
            clamped_slice(b, operands)
        }),
        one("dynamic_update_slice", |b, call| {
            let operands = call.all_inputs(b)?;
            let (&[x, update], starts) =
                operands.split_first_chunk().context("it needs an update")?;
            let start = start_vector(b, starts)?;
            b.apply(Code::DynamicUpdateSlice, &[x, update, start])
        }),
        one("pad", |b, call| {
            let [x, filler] = call.inputs(b)?;
            let [low, high, interior] =
                ["edge_padding_low", "edge_padding_high", "interior_padding"]
                    .map(|name| call.ints_value(b, name));
            pad_by_vectors(b, [x, filler, low?, high?, interior?])
        }),
        one("dynamic_pad", |b, call| {
            let operands = call.inputs(b)?;
            pad_by_vectors(b, operands)
        }),
    ]
}

fn slice(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let [start, limit, strides] =
        ["start_indices", "limit_indices", "strides"].map(|name| call.ints_value(b, name));
    if b.rank(x)? == 0 {
        return Ok(x);
    }
    strided_slice(b, &attrs![], [x, start?, limit?, strides?])
}

fn start_vector(b: &mut Builder, starts: &[Value]) -> Result<Value> {
    let start = b.vector(starts)?;
    narrow_starts(b, start)
}

/// As int32. One that does not fit is out of range either way.
pub(super) fn narrow_starts(b: &mut Builder, starts: Value) -> Result<Value> {
    let starts = match b.dtype(starts) {
        DType::U32 => b.cast(starts, DType::I64)?,
        DType::U64 => b.minimum(starts, i64::from(i32::MAX))?,
        _ => starts,
    };
    clamp_bounds(b, starts)
}

fn pad_by_vectors(b: &mut Builder, [x, filler, low, high, interior]: [Value; 5]) -> Result<Value> {
    let rank = b.rank(x)?;
    let gaps = b.known_ints(interior, "the interior padding")?;
    ensure!(
        gaps.len() == rank,
        "it needs padding for each of {rank} axes"
    );
    let ends: Vec<_> = extents_in(b, low, rank)?
        .into_iter()
        .zip(extents_in(b, high, rank)?)
        .map(Into::into)
        .collect();
    let steps: Vec<_> = gaps.iter().map(|gap| gap.saturating_add(1)).collect();
    let spread = spread(b, x, filler, &steps)?;
    pad_or_crop(b, spread, filler, &ends)
}

/// Moves the elements `steps` apart along each axis, with `filler` between them.
pub(super) fn spread(b: &mut Builder, x: Value, filler: Value, steps: &[i64]) -> Result<Value> {
    ensure!(
        steps.iter().all(|&step| step > 0),
        "its dilations must be positive"
    );
    if steps.iter().all(|&step| step == 1) {
        return Ok(x);
    }
    let with_zeros = |b: &mut Builder, x| {
        steps
            .iter()
            .enumerate()
            .try_fold(x, |x, (axis, &step)| dilate(b, x, axis, step))
    };
    let spread = with_zeros(b, x)?;
    if b.uniform_value(filler) == Some(0.0) {
        return Ok(spread);
    }
    let shape = b.shape(x)?;
    let one = b.int(1);
    let ones = b.apply(Code::Fill, &[shape, one])?;
    let marks = with_zeros(b, ones)?;
    let is_gap = b.equal(marks, 0)?;
    b.select(is_gap, filler, spread)
}

/// `ends` are int32 scalars: how much to add before and after each axis. A negative amount is cut off.
pub(super) fn pad_or_crop(
    b: &mut Builder,
    mut x: Value,
    filler: Value,
    ends: &[[Value; 2]],
) -> Result<Value> {
    let mut added = Vec::new();
    let mut removed = Vec::new();
    for &amount in ends.as_flattened() {
        let growth = b.maximum(amount, 0)?;
        added.push(growth);
        removed.push(b.sub(growth, amount)?);
    }
    let is_zero = |b: &Builder, amounts: &[Value]| {
        amounts
            .iter()
            .all(|&amount| b.fact(amount).int() == Some(0))
    };

    if !is_zero(b, &added) {
        let amounts = b.vector(&added)?;
        let amounts = b.reshape_to(amounts, &[ends.len() as i64, 2])?;
        x = b.apply(Code::Padv2, &[x, amounts, filler])?;
    }
    if is_zero(b, &removed) {
        return Ok(x);
    }
    let mut begin = Vec::new();
    let mut size = Vec::new();
    for (axis, &[before, after]) in removed.as_chunks().0.iter().enumerate() {
        begin.push(before);
        size.push(if is_zero(b, &[after]) {
            b.int(-1)
        } else {
            let extent = b.dim(x, axis as i64)?;
            let cut = b.add(before, after)?;
            b.sub(extent, cut)?
        });
    }
    let operands = [x, b.vector(&begin)?, b.vector(&size)?];
    b.apply(Code::Slice, &operands)
}

/// The rows of a `[count, 2]` operand, as int32 scalars.
pub(super) fn ends_in(b: &mut Builder, padding: Value, count: usize) -> Result<Vec<[Value; 2]>> {
    let flat = b.flatten(padding)?;
    Ok(extents_in(b, flat, 2 * count)?.as_chunks().0.to_vec())
}
