//! Ops that cut regular pieces out of tensors, join them or pad them.

use super::prelude::*;
use crate::schema::MirrorPadMode;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Slice", Code::Slice),
        one("StridedSlice", strided_slice),
        several("Split", |b, n| b.emit_several(Code::Split, n.all_inputs(), attrs![NUM_SPLITS = n.attr("num_split")?])),
        several("SplitV", |b, n| {
            b.emit_several(Code::SplitV, n.all_inputs(), attrs![NUM_SPLITS = n.attr("num_split")?])
        }),
        several("Unpack", |b, n| {
            b.emit_several(Code::Unpack, n.all_inputs(), attrs![NUM = n.attr("num")?, AXIS = n.attr_or("axis", 0)?])
        }),
        one("Pack", |b, n| b.pack(n.all_inputs(), n.attr_or("axis", 0)?)),
        one("Concat", |b, n| concat(b, n.all_inputs().split_first())),
        one("ConcatV2", |b, n| concat(b, n.all_inputs().split_last())),
        direct("Pad", Code::Pad),
        direct("PadV2", Code::Padv2),
        one("MirrorPad", mirror_pad),
    ]
}

fn strided_slice(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, begin, end, strides] = n.inputs()?;
    let mask = |name| n.attr_or(name, 0);
    let options = attrs![
        BEGIN_MASK = mask("begin_mask")?,
        END_MASK = mask("end_mask")?,
        ELLIPSIS_MASK = mask("ellipsis_mask")?,
        NEW_AXIS_MASK = mask("new_axis_mask")?,
        SHRINK_AXIS_MASK = mask("shrink_axis_mask")?,
    ];
    let (begin, end) = (clamp_bounds(b, begin), clamp_bounds(b, end));
    b.emit(Code::StridedSlice, &[x, begin, end, strides], options)
}

/// Exporters write the largest int64 for "to the end". No axis is longer than the largest int32, so that means the same.
fn clamp_bounds(b: &mut Builder, bounds: Value) -> Value {
    let (Some(values), Some(shape)) = (b.fact(bounds).ints(), b.ty(bounds).shape()) else { return bounds };
    let most = i64::from(i32::MAX);
    b.indices(&shape, &values.into_iter().map(|value| value.clamp(-most, most)).collect::<Vec<_>>())
}

fn concat(b: &mut Builder, axis_and_parts: Option<(&Value, &[Value])>) -> Result<Value> {
    let (&axis, parts) = axis_and_parts.context("it has no inputs")?;
    b.concat(parts, b.known_int(axis, "the axis")?)
}

fn mirror_pad(b: &mut Builder, n: &Node) -> Result<Value> {
    let mode = match n.attr::<String>("mode")?.as_str() {
        "REFLECT" => MirrorPadMode::Reflect,
        "SYMMETRIC" => MirrorPadMode::Symmetric,
        other => bail!("'{other}' is not a mode of mirroring"),
    };
    b.emit(Code::MirrorPad, n.all_inputs(), attrs![MODE = mode])
}
