//! Dilated convolutions that TensorFlow spells as three ops.
//!
//! SPACE_TO_BATCH_ND pads an image and deals its pixels out to smaller images, each of which takes
//! every `block`th one. A plain convolution runs on those, and BATCH_TO_SPACE_ND interleaves and
//! crops the results. That is a VALID convolution dilated by `block`, on the image padded by the
//! paddings less the crops.

mod margins;

use super::operands::is_reshape;
use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Attrs, Dim, Op, Value};
use crate::ops::{Builder, Window};
use crate::schema::keys::{DILATION_D_FACTOR, DILATION_H_FACTOR, DILATION_W_FACTOR};
use crate::schema::{Code, Padding};
use margins::margins;

pub const RULES: &[Rule] = rules![dilate_convolution: BatchToSpaceNd];

/// The operand of SPACE_TO_BATCH_ND and of BATCH_TO_SPACE_ND that gives the block's shape.
const BLOCK: usize = 1;
/// The operand of SPACE_TO_BATCH_ND.
const PADDINGS: usize = 2;
/// The operand of BATCH_TO_SPACE_ND.
const CROPS: usize = 2;

/// ```text
/// batch_to_space(conv(space_to_batch(x, block, paddings)), block, crops)
///     →  conv(pad(x, paddings - crops), dilation = block)
/// ```
fn dilate_convolution(b: &mut Builder, op: &Op) -> Option<Value> {
    let conv = b.sole_source(before_reshapes(b, op.inputs[0]))?;
    let windows = Window::per_axis(&conv.attrs, &filter_size(b, &conv)?);
    require(windows.iter().all(is_plain))?;

    let split = b.made_by(before_reshapes(b, conv.inputs[0]), Code::SpaceToBatchNd)?;
    let mut block = b.fact(op.inputs[BLOCK]).ints()?;
    require(b.fact(split.inputs[BLOCK]).ints()? == block)?;
    // The block covers every axis but the batch and the channels.
    require(b.rank(op.output()).ok()? == block.len() + 2)?;

    let mut margins = margins(b, split.inputs[PADDINGS], op.inputs[CROPS], block.len())?;
    let reshaping = Reshaping::around(b, &split, &conv, op)?;

    let mut x = split.inputs[0];
    if let Some(axis) = reshaping.added_axis {
        let spatial_axis = axis - 1;
        block.insert(spatial_axis, 1);
        margins.insert(spatial_axis, [0, 0]);
        x = b.expand_dims(x, axis as i64).ok()?;
    }
    require(block.len() == windows.len())?;
    let padded = pad_spatial_axes(b, x, &margins)?;

    b.origin = conv.origin.clone();
    let y = b.emit_variant(&conv, padded, with_dilation(conv.attrs.clone(), &block))?;
    match reshaping.added_axis {
        Some(axis) => b.squeeze(y, &[axis as i64]).ok(),
        None => Some(y),
    }
}

fn is_plain(window: &Window) -> bool {
    window.stride == 1 && window.dilation == 1 && window.padding == Padding::Valid
}

/// The spatial extents of a convolution's filter.
fn filter_size(b: &Builder, conv: &Op) -> Option<Vec<Dim>> {
    let axes = match conv.code {
        Code::Conv2d | Code::DepthwiseConv2d => 1..3,
        Code::Conv3d => 0..3,
        _ => return None,
    };
    let dims = b.dims(conv.inputs[1]).ok()?;
    Some(dims.get(axes)?.to_vec())
}

fn before_reshapes(b: &Builder, mut value: Value) -> Value {
    while let Some(op) = b.source(value)
        && is_reshape(op.code)
    {
        value = op.inputs[0];
    }
    value
}

fn pad_spatial_axes(b: &mut Builder, x: Value, margins: &[[i64; 2]]) -> Option<Value> {
    if margins.iter().all(|&margin| margin == [0, 0]) {
        return Some(x);
    }
    let amounts = [&[[0, 0]], margins, &[[0, 0]]].concat();
    b.pad(x, &amounts).ok()
}

/// Sets a dilation for each spatial axis, of which the last is the width.
fn with_dilation(mut attrs: Attrs, factors: &[i64]) -> Attrs {
    let keys = [DILATION_W_FACTOR, DILATION_H_FACTOR, DILATION_D_FACTOR];
    for (key, &factor) in keys.into_iter().zip(factors.iter().rev()) {
        attrs = attrs.with(key, factor);
    }
    attrs
}

/// What the reshapes on both sides of the convolution amount to.
#[derive(Clone, Copy)]
struct Reshaping {
    /// An axis of size one that only the convolution sees, as where a 1-D one runs as CONV_2D.
    added_axis: Option<usize>,
}

impl Reshaping {
    /// `None` if the reshapes do more than add an axis and remove it again.
    fn around(b: &Builder, split: &Op, conv: &Op, join: &Op) -> Option<Reshaping> {
        let rank = b.rank(split.output()).ok()?;
        std::iter::once(None)
            .chain((1..rank).map(Some))
            .map(|added_axis| Reshaping { added_axis })
            .find(|candidate| {
                candidate.explains(b, split.output(), conv.inputs[0])
                    && candidate.explains(b, join.inputs[0], conv.output())
            })
    }

    /// Whether this turns the shape of `outer` into that of `inner`.
    fn explains(self, b: &Builder, outer: Value, inner: Value) -> bool {
        let Ok(mut dims) = b.dims(outer) else {
            return false;
        };
        if let Some(axis) = self.added_axis {
            dims.insert(axis, Dim::ONE);
        }
        b.ty(inner).dims.as_deref() == Some(&dims)
    }
}
