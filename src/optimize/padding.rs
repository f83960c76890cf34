//! Padding that a cheaper op, or the convolution after it, can do.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::{Builder, Window};
use crate::schema::keys::PADDING;
use crate::schema::{Code, Padding};

pub const RULES: &[Rule] = rules![pad_with_zeros: Padv2, pad_as_same: Conv2d | DepthwiseConv2d];

fn pad_with_zeros(b: &mut Builder, op: &Op) -> Option<Value> {
    require(b.uniform_value(op.inputs[2]) == Some(0.0))?;
    b.apply(Code::Pad, &op.inputs[..2]).ok()
}

fn pad_as_same(b: &mut Builder, op: &Op) -> Option<Value> {
    let pad = b
        .made_by(op.inputs[0], Code::Pad)
        .filter(|_| op.attrs.get(PADDING) == Padding::Valid)?;
    let (image, filter) = (b.dims(pad.inputs[0]).ok()?, b.dims(op.inputs[1]).ok()?);
    let windows = Window::per_axis(&op.attrs, filter.get(1..3)?);
    let same = [
        [0, 0],
        windows[0].same_padding(*image.get(1)?)?,
        windows[1].same_padding(*image.get(2)?)?,
        [0, 0],
    ];
    require(b.fact(pad.inputs[1]).ints()? == same.as_flattened())?;
    b.emit(
        op.code,
        &[&[pad.inputs[0]], &op.inputs[1..]].concat(),
        op.attrs.clone().with(PADDING, Padding::Same),
    )
    .ok()
}
