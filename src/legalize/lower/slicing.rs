//! Ops that cut regular pieces out of tensors, join them or pad them.

use super::prelude::*;
use crate::ir::{Attrs, Dim};
use crate::ops::{Site, Step, slice_steps};
use crate::schema::MirrorPadMode;
use crate::schema::keys::{ELLIPSIS_MASK, NEW_AXIS_MASK, SHRINK_AXIS_MASK};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Slice", Code::Slice),
        one("XlaDynamicSlice", clamped_slice),
        one("StridedSlice", |b, n| strided_slice(b, n, n.inputs()?)),
        several("Split", |b, n| {
            b.emit_several(
                Code::Split,
                n.all_inputs(),
                attrs![NUM_SPLITS = n.attr("num_split")?],
            )
        }),
        several("SplitV", |b, n| {
            b.emit_several(
                Code::SplitV,
                n.all_inputs(),
                attrs![NUM_SPLITS = n.attr("num_split")?],
            )
        }),
        several("Unpack", |b, n| {
            b.emit_several(
                Code::Unpack,
                n.all_inputs(),
                attrs![NUM = n.attr("num")?, AXIS = n.attr_or("axis", 0)?],
            )
        }),
        one("Pack", |b, n| b.pack(n.all_inputs(), n.attr_or("axis", 0)?)),
        one("Concat", |b, n| concat(b, n.all_inputs().split_first())),
        one("ConcatV2", |b, n| concat(b, n.all_inputs().split_last())),
        several("ConcatOffset", concat_offsets),
        direct("Pad", Code::Pad),
        direct("PadV2", Code::Padv2),
        one("MirrorPad", |b, n| mirror_pad(b, n, n.inputs()?)),
    ]
}

/// XLA moves a slice that would stick out back inside.
fn clamped_slice(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, start, size] = n.inputs()?;
    let (size, shape) = (b.narrow_indices(size)?, b.shape(x)?);
    let (start, last) = (clamp_bounds(b, start)?, b.sub(shape, size)?);
    let start = b.clamp(start, 0, last)?;
    b.apply(Code::Slice, &[x, start, size])
}

pub(super) fn strided_slice(
    b: &mut Builder,
    n: &Node,
    [x, begin, end, strides]: [Value; 4],
) -> Result<Value> {
    let bounds = [
        clamp_bounds(b, begin)?,
        clamp_bounds(b, end)?,
        clamp_bounds(b, strides)?,
    ];
    let (operands, masks) = (
        [x, bounds[0], bounds[1], bounds[2]],
        masks(n, b.ty(begin).count())?,
    );
    let has_ellipsis = masks.get(ELLIPSIS_MASK) != 0;
    let Some(steps) = slice_steps(&Site::new(b, &operands, &masks))? else {
        return if has_ellipsis {
            slice_unranked(b, operands, masks)
        } else {
            b.emit(Code::StridedSlice, &operands, masks)
        };
    };
    // The kernel gives an ellipsis at least one axis. Otherwise the plain form is only better where it costs no ops.
    let has_empty_ellipsis = has_ellipsis && b.ty(begin).count() > Some(steps.len());
    let is_free = bounds.iter().all(|&bound| b.as_constant(bound).is_some());
    if !has_empty_ellipsis && !is_free {
        return b.emit(Code::StridedSlice, &operands, masks);
    }
    let own: Vec<_> = steps
        .iter()
        .copied()
        .filter(|step| step.axis().is_some())
        .collect();
    let part = if own.is_empty() {
        x
    } else {
        b.slice_by_steps(x, &own, bounds)?
    };
    let result_axes = steps
        .iter()
        .filter(|step| !matches!(step, Step::Index { .. }));
    let mut new_axes = (0..)
        .zip(result_axes)
        .filter(|(_, step)| **step == Step::NewAxis);
    new_axes.try_fold(part, |part, (axis, _)| b.expand_dims(part, axis))
}

/// Clears the bits that TensorFlow ignores and the kernel does not: past the last entry, and on an index's bounds.
fn masks(n: &Node, entries: Option<usize>) -> Result<Attrs> {
    let used = (1 << entries.unwrap_or(31).min(31)) - 1;
    let mask = |name| n.attr_or::<i64>(name, 0).map(|mask| mask & used);
    let (ellipsis, shrink) = (mask("ellipsis_mask")?, mask("shrink_axis_mask")?);
    let new_axes = mask("new_axis_mask")? & !ellipsis;
    Ok(attrs![
        BEGIN_MASK = mask("begin_mask")? & !shrink,
        END_MASK = mask("end_mask")? & !shrink,
        ELLIPSIS_MASK = ellipsis,
        NEW_AXIS_MASK = new_axes,
        SHRINK_AXIS_MASK = shrink & !new_axes,
    ])
}

/// An ellipsis may turn out to stand for no axes, so it is lent one.
fn slice_unranked(b: &mut Builder, mut operands: [Value; 4], masks: Attrs) -> Result<Value> {
    let before = (1 << masks.get(ELLIPSIS_MASK).trailing_zeros()) - 1;
    let place_without = |mask| i64::from((before & !masks.get::<i64>(mask)).count_ones());
    let (in_operand, in_result) = (
        place_without(NEW_AXIS_MASK),
        place_without(SHRINK_AXIS_MASK),
    );
    operands[0] = b.expand_dims(operands[0], in_operand)?;
    let part = b.emit(Code::StridedSlice, &operands, masks)?;
    b.squeeze(part, &[in_result])
}

/// Exporters write the largest int64 for "to the end". No axis is longer than the largest int32, so that means the same.
fn clamp_bounds(b: &mut Builder, bounds: Value) -> Result<Value> {
    let most = i64::from(i32::MAX);
    let fits = |element: &Option<Dim>| {
        element.is_some_and(|dim| (-most..=most).contains(&dim.factored().0))
    };
    let is_small = b.dtype(bounds) != DType::I64
        || b.fact(bounds)
            .elements()
            .is_some_and(|all| all.iter().all(fits));
    if is_small && b.as_constant(bounds).is_none() {
        return b.cast(bounds, DType::I32);
    }
    let wide = b.cast(bounds, DType::I64)?;
    let capped = b.minimum(wide, most)?;
    let clamped = b.maximum(capped, -most)?;
    b.cast(clamped, DType::I32)
}

fn concat(b: &mut Builder, axis_and_parts: Option<(&Value, &[Value])>) -> Result<Value> {
    let (&axis, parts) = axis_and_parts.context("it has no inputs")?;
    if let Some(axis) = b.fact(axis).int() {
        return b.concat(parts, axis);
    }
    let (&first, rest) = parts.split_first().context("it has nothing to join")?;
    let is_axis = axis_mask(b, axis, b.rank(first)?)?;
    rest.iter().try_fold(first, |joined, &part| {
        append_along(b, joined, part, is_axis)
    })
}

/// An int32 vector with an entry per axis: 1 for `axis`, and 0 for the others.
fn axis_mask(b: &mut Builder, axis: Value, rank: usize) -> Result<Value> {
    ensure!(rank > 0, "scalars have no axis");
    let axis = b.narrow_indices(axis)?;
    let axis = b.reshape_to(axis, &[])?;
    let operands = [
        b.floor_mod(axis, rank as i64)?,
        b.int(rank as i64),
        b.int(1),
        b.int(0),
    ];
    b.apply(Code::OneHot, &operands)
}

/// The concatenation kernel's axis is an option, so this makes room with a pad and writes `part` there.
fn append_along(b: &mut Builder, x: Value, part: Value, is_axis: Value) -> Result<Value> {
    let (shape, part_shape) = (b.shape(x)?, b.shape(part)?);
    let (start, room) = (b.mul(shape, is_axis)?, b.mul(part_shape, is_axis)?);
    let nothing = b.fill_like(room, 0.0)?;
    let amounts = b.pack(&[nothing, room], 1)?;
    let padded = b.apply(Code::Pad, &[x, amounts])?;
    b.apply(Code::DynamicUpdateSlice, &[padded, part, start])
}

fn concat_offsets(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [axis, first, ..] = *n.all_inputs() else {
        bail!("it needs an axis and shapes")
    };
    let rank = b.known(
        *b.dims(first)?.first().context("a shape must be a vector")?,
        "the length of the shapes",
    )?;
    let is_axis = axis_mask(b, axis, rank as usize)?;
    let (is_axis, mut offset) = (b.cast(is_axis, b.dtype(first))?, b.fill_like(first, 0.0)?);
    let advance = |&shape: &Value| {
        let step = b.mul(shape, is_axis)?;
        let next = b.add(offset, step)?;
        Ok(std::mem::replace(&mut offset, next))
    };
    n.all_inputs()[1..].iter().map(advance).collect()
}

pub(super) fn mirror_pad(b: &mut Builder, n: &Node, operands: [Value; 2]) -> Result<Value> {
    let mode = match n.attr::<String>("mode")?.as_str() {
        "REFLECT" => MirrorPadMode::Reflect,
        "SYMMETRIC" => MirrorPadMode::Symmetric,
        other => bail!("'{other}' is not a mode of mirroring"),
    };
    b.emit(Code::MirrorPad, &operands, attrs![MODE = mode])
}
