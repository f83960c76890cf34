//! StridedSlice, which is Python's `x[...]`.
//!
//! `begin`, `end` and `strides` have an entry for each index between the brackets, and each mask has
//! a bit for each entry. TFLite's kernel takes the same, but reads some bits that TensorFlow ignores,
//! and gives an ellipsis at least one axis. So where it is needed or free, the slice is put in a plain
//! form: one entry per axis, and EXPAND_DIMS for the new axes.

use crate::ir::{Attrs, Dim};
use crate::legalize::lower::prelude::*;
use crate::ops::{Site, Step, slice_steps};
use crate::schema::keys::{ELLIPSIS_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};

/// How many bits of a mask can be set: the kernel's masks are int32.
const MASK_BITS: usize = 31;
/// No axis is longer than this.
const MAX_BOUND: i64 = i32::MAX as i64;

/// `x[begin:end:strides]`, with the node's masks.
pub(in crate::legalize) fn strided_slice(
    b: &mut Builder,
    n: &Node,
    [x, begin, end, strides]: [Value; 4],
) -> Result<Value> {
    let entry_count = b.ty(begin).count();
    let begin = clamp_bounds(b, begin)?;
    let end = clamp_bounds(b, end)?;
    let strides = clamp_bounds(b, strides)?;
    let operands = [x, begin, end, strides];
    let masks = masks(n, entry_count)?;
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

/// Clears the bits that TensorFlow ignores and the kernel does not: those past the last entry, and
/// those that another mask overrides.
fn masks(n: &Node, entry_count: Option<usize>) -> Result<Attrs> {
    let used_bits = (1 << entry_count.unwrap_or(MASK_BITS).min(MASK_BITS)) - 1;
    let mask = |name| n.attr_or::<i64>(name, 0).map(|mask| mask & used_bits);

    let ellipsis = mask("ellipsis_mask")?;
    let shrink = mask("shrink_axis_mask")?;
    let new_axes = mask("new_axis_mask")? & !ellipsis;
    Ok(attrs![
        BEGIN_MASK = mask("begin_mask")? & !shrink,
        END_MASK = mask("end_mask")? & !shrink,
        ELLIPSIS_MASK = ellipsis,
        NEW_AXIS_MASK = new_axes,
        SHRINK_AXIS_MASK = shrink & !new_axes,
    ])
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
pub(super) fn clamp_bounds(b: &mut Builder, bounds: Value) -> Result<Value> {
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
