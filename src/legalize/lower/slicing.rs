//! Ops that cut regular pieces out of tensors, join them or pad them.

mod concat;
mod strided;

use super::prelude::*;
use crate::schema::MirrorPadMode;
use strided::clamp_bounds;
pub(super) use strided::strided_slice;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Slice", Code::Slice),
        one("XlaDynamicSlice", clamped_slice),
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

/// XLA moves a slice that would stick out back inside.
fn clamped_slice(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, start, size] = n.inputs()?;
    let size = b.narrow_indices(size)?;
    let shape = b.shape(x)?;

    let start = clamp_bounds(b, start)?;
    let last_start = b.sub(shape, size)?;
    let start = b.clamp(start, 0, last_start)?;
    b.apply(Code::Slice, &[x, start, size])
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
