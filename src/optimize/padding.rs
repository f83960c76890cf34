//! Padding that a cheaper op, or the convolution after it, can do.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::{Builder, Window};
use crate::schema::keys::PADDING;
use crate::schema::{Code, Padding};

pub const RULES: &[Rule] = rules![pad_with_zeros: Padv2, pad_as_same: Conv2d | DepthwiseConv2d];

// The spatial axes of both an image and a filter.
const HEIGHT: usize = 1;
const WIDTH: usize = 2;

/// `PADV2(x, paddings, 0)` → `PAD(x, paddings)`
fn pad_with_zeros(b: &mut Builder, op: &Op) -> Option<Value> {
    require(b.uniform_value(op.inputs[2])? == 0.0)?;
    b.apply(Code::Pad, &op.inputs[..2]).ok()
}

/// `conv(pad(x), VALID)` → `conv(x, SAME)`, where SAME pads by just as much
fn pad_as_same(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.attrs.get(PADDING) == Padding::Valid)?;
    let pad = b.made_by(op.inputs[0], Code::Pad)?;
    let x = pad.inputs[0];

    let image = b.dims(x).ok()?;
    let filter = b.dims(op.inputs[1]).ok()?;
    let windows = Window::per_axis(&op.attrs, filter.get(HEIGHT..=WIDTH)?);
    let rows = windows[0].same_padding(*image.get(HEIGHT)?)?;
    let columns = windows[1].same_padding(*image.get(WIDTH)?)?;
    let same = [[0, 0], rows, columns, [0, 0]];
    require(b.fact(pad.inputs[1]).ints()? == same.as_flattened())?;

    b.emit_variant(op, x, op.attrs.clone().with(PADDING, Padding::Same))
}
