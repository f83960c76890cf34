//! Slicing, above all Python's `x[...]`.
//!
//! `begin`, `end` and `strides` have an entry for each index between the brackets, and each mask has
//! a bit for each entry. TFLite's kernel takes the same, but reads some bits that TensorFlow ignores,
//! and gives an ellipsis at least one axis. So where it is needed or free, the slice is put in a plain
//! form: one entry per axis, and EXPAND_DIMS for the new axes.

use crate::compose::prelude::*;
use crate::ir::{Attrs, Dim};
use crate::ops::{Site, Step, slice_steps};
use crate::schema::keys::{BEGIN_MASK, ELLIPSIS_MASK, END_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};

/// How many bits of a mask can be set: the kernel's masks are int32.
pub const MASK_BITS: usize = 31;
/// No axis is longer than this.
const MAX_BOUND: i64 = i32::MAX as i64;

/// `x[begin:end:strides]`, with the masks of a STRIDED_SLICE.
pub fn strided_slice(
    b: &mut Builder,
    given: &Attrs,
    [x, begin, end, strides]: [Value; 4],
) -> Result<Value> {
    let entry_count = b.ty(begin).count();
    let begin = clamp_bounds(b, begin)?;
    let end = clamp_bounds(b, end)?;
    let strides = clamp_bounds(b, strides)?;
    let operands = [x, begin, end, strides];
    let masks = masks(given, entry_count);
    let has_ellipsis = masks.get(ELLIPSIS_MASK) != 0;

    let Some(steps) = slice_steps(&Site::new(b, &operands, &masks))? else {
        if has_ellipsis {
            return slice_with_spare_axis(b, operands, masks);
        }
        return b.emit(Code::StridedSlice, &operands, masks);
    };

    let bounds = [begin, end, strides];
    let has_empty_ellipsis = has_ellipsis && entry_count > Some(steps.len());
    let plain_form_is_free = bounds.iter().all(|&bound| b.as_constant(bound).is_some());
    if has_empty_ellipsis || plain_form_is_free {
        return slice_in_plain_form(b, x, &steps, bounds);
    }
    b.emit(Code::StridedSlice, &operands, masks)
}

/// Clears the bits that TensorFlow ignores and the kernel does not: those past the last entry, and those that another mask
/// overrides.
fn masks(given: &Attrs, entry_count: Option<usize>) -> Attrs {
    let used_bits = (1 << entry_count.unwrap_or(MASK_BITS).min(MASK_BITS)) - 1;
    let mask = |key| given.get::<i64>(key) & used_bits;
    let ellipsis = mask(ELLIPSIS_MASK);
    let shrink = mask(SHRINK_AXIS_MASK);
    let new_axes = mask(NEW_AXIS_MASK) & !ellipsis;
    attrs![
        BEGIN_MASK = mask(BEGIN_MASK) & !shrink,
        END_MASK = mask(END_MASK) & !shrink,
        ELLIPSIS_MASK = ellipsis,
        NEW_AXIS_MASK = new_axes,
        SHRINK_AXIS_MASK = shrink & !new_axes
    ]
}

fn slice_in_plain_form(
    b: &mut Builder,
    x: Value,
    steps: &[Step],
    bounds: [Value; 3],
) -> Result<Value> {
    let mut result = x;

    let on_old_axes: Vec<_> = steps
        .iter()
        .copied()
        .filter(|step| step.axis().is_some())
        .collect();
    if !on_old_axes.is_empty() {
        result = b.slice_by_steps(x, &on_old_axes, bounds)?;
    }

    let per_result_axis = steps
        .iter()
        .filter(|step| !matches!(step, Step::Index { .. }));
    for (axis, &step) in per_result_axis.enumerate() {
        if step == Step::NewAxis {
            result = b.expand_dims(result, axis as i64)?;
        }
    }
    Ok(result)
}

/// Under an unknown rank an ellipsis may turn out to stand for no axes, so it is lent one.
fn slice_with_spare_axis(
    b: &mut Builder,
    [x, begin, end, strides]: [Value; 4],
    masks: Attrs,
) -> Result<Value> {
    // Each earlier entry has an axis in the operand unless it adds one, and in the result unless it
    // removes one.
    let earlier_entries: i64 = (1 << masks.get(ELLIPSIS_MASK).trailing_zeros()) - 1;
    let operand_axis = (earlier_entries & !masks.get(NEW_AXIS_MASK)).count_ones();
    let result_axis = (earlier_entries & !masks.get(SHRINK_AXIS_MASK)).count_ones();

    let x = b.expand_dims(x, operand_axis.into())?;
    let result = b.emit(Code::StridedSlice, &[x, begin, end, strides], masks)?;
    b.squeeze(result, &[result_axis.into()])
}

/// Narrows to int32. Exporters write the largest int64 for "to the end", and the largest int32 means
/// the same.
pub fn clamp_bounds(b: &mut Builder, bounds: Value) -> Result<Value> {
    // A constant is clamped in any case, since that folds.
    if b.as_constant(bounds).is_none() && needs_no_clamp(b, bounds) {
        return b.cast(bounds, DType::I32);
    }

    let wide = b.cast(bounds, DType::I64)?;
    let capped = b.minimum(wide, MAX_BOUND)?;
    let clamped = b.maximum(capped, -MAX_BOUND)?;
    b.cast(clamped, DType::I32)
}

fn needs_no_clamp(b: &Builder, bounds: Value) -> bool {
    if b.dtype(bounds) != DType::I64 {
        return true;
    }
    let Some(elements) = b.fact(bounds).elements() else {
        return false;
    };

    let is_small = |dim: Dim| dim.is_below(MAX_BOUND + 1);
    elements.iter().all(|element| element.is_some_and(is_small))
}

/// XLA moves a slice that would stick out back inside.
pub fn clamped_slice(b: &mut Builder, [x, start, size]: [Value; 3]) -> Result<Value> {
    let size = b.narrow_indices(size)?;
    let shape = b.shape(x)?;

    let start = clamp_bounds(b, start)?;
    let last_start = b.sub(shape, size)?;
    let start = b.clamp(start, 0, last_start)?;
    b.apply(Code::Slice, &[x, start, size])
}

/// Cuts elements off both ends of an axis.
pub fn crop(b: &mut Builder, x: Value, axis: usize, ends: [i64; 2]) -> Result<Value> {
    let mut all_ends = vec![[0, 0]; axis + 1];
    all_ends[axis] = ends;
    crop_axes(b, x, &all_ends)
}

/// The same for each of the first axes.
pub fn crop_axes(b: &mut Builder, x: Value, ends: &[[i64; 2]]) -> Result<Value> {
    if ends.as_flattened().iter().all(|&amount| amount == 0) {
        return Ok(x);
    }
    ensure!(
        ends.len() <= MASK_BITS.min(b.rank(x)?),
        "{} has too few axes to crop",
        b.ty(x)
    );
    let mut end_mask = 0;
    for (axis, (&[before, after], dim)) in ends.iter().zip(b.dims(x)?).enumerate() {
        let fits = before.min(after) >= 0
            && before.saturating_add(after) <= dim.value().unwrap_or(MAX_BOUND);
        ensure!(
            fits,
            "{before} and {after} elements cannot be cut off axis {axis} of {}",
            b.ty(x)
        );
        end_mask |= i64::from(after == 0) << axis;
    }
    let begin = b.ints(&ends.iter().map(|[before, _]| *before).collect::<Vec<_>>());
    let end = b.ints(&ends.iter().map(|[_, after]| -after).collect::<Vec<_>>());
    let strides = b.ints(&vec![1; ends.len()]);
    strided_slice(b, &attrs![END_MASK = end_mask], [x, begin, end, strides])
}
