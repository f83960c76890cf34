//! Ops that cut regular pieces out of tensors, join them or pad them.

mod concat;

use super::prelude::*;
use crate::compose::slicing;
use crate::schema::MirrorPadMode;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Slice", Code::Slice),
        one("XlaDynamicSlice", |b, n| {
            slicing::clamped_slice(b, n.inputs()?)
        }),
        one("StridedSlice", |b, n| strided_slice(b, n, n.inputs()?)),
        several("Split", |b, n| split(b, n, Code::Split)),
        several("SplitV", |b, n| split(b, n, Code::SplitV)),
        several("Unpack", unpack),
        one("Pack", |b, n| b.pack(n.all_inputs(), n.attr_or("axis", 0)?)),
        one("Concat", concat::with_axis_first),
        one("ConcatV2", concat::with_axis_last),
        several("ConcatOffset", concat::offsets),
        direct("Pad", Code::Pad),
        direct("PadV2", Code::Padv2),
        one("MirrorPad", |b, n| mirror_pad(b, n, n.inputs()?)),
    ]
}

/// `x[begin:end:strides]`, with the node's masks.
pub(super) fn strided_slice(b: &mut Builder, n: &Node, operands: [Value; 4]) -> Result<Value> {
    let masks = attrs![
        BEGIN_MASK = n.attr_or("begin_mask", 0)?,
        END_MASK = n.attr_or("end_mask", 0)?,
        ELLIPSIS_MASK = n.attr_or("ellipsis_mask", 0)?,
        NEW_AXIS_MASK = n.attr_or("new_axis_mask", 0)?,
        SHRINK_AXIS_MASK = n.attr_or("shrink_axis_mask", 0)?
    ];
    slicing::strided_slice(b, &masks, operands)
}

fn split(b: &mut Builder, n: &Node, code: Code) -> Result<Vec<Value>> {
    let options = attrs![NUM_SPLITS = n.attr("num_split")?];
    b.emit_several(code, n.all_inputs(), options)
}

fn unpack(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let options = attrs![NUM = n.attr("num")?, AXIS = n.attr_or("axis", 0)?];
    b.emit_several(Code::Unpack, n.all_inputs(), options)
}

/// Pads `x` in the node's mode.
pub(super) fn mirror_pad(b: &mut Builder, n: &Node, [x, amounts]: [Value; 2]) -> Result<Value> {
    let mode = match n.attr::<String>("mode")?.as_str() {
        "REFLECT" => MirrorPadMode::Reflect,
        "SYMMETRIC" => MirrorPadMode::Symmetric,
        other => bail!("'{other}' is not a mode of mirroring"),
    };
    b.emit(Code::MirrorPad, &[x, amounts], attrs![MODE = mode])
}
