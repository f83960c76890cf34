//! Convolutions.
//!
//! A lowering reads the attributes, moves the channels last, and calls `compose`.

mod filter_gradient;
mod transposed;
mod xla;

use super::layout::Layout;
use super::prelude::*;
use super::slicing::mirror_pad;
use crate::compose::convolution::{conv_2d, conv_3d, depthwise};
use crate::compose::windows::Sliding;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Conv2D", |b, n| in_layout(b, n, conv_2d)).ignoring(&["use_cudnn_on_gpu"]),
        one("Conv3D", |b, n| in_layout(b, n, conv_3d)),
        one("DepthwiseConv2dNative", |b, n| in_layout(b, n, depthwise)),
        one("Conv2DBackpropInput", transposed::lower::<2>).ignoring(&["use_cudnn_on_gpu"]),
        one("Conv3DBackpropInputV2", transposed::lower::<3>),
        one("DepthwiseConv2dNativeBackpropInput", transposed::depthwise),
        one("Conv2DBackpropFilter", filter_gradient::lower::<2>).ignoring(&["use_cudnn_on_gpu"]),
        one("Conv3DBackpropFilterV2", filter_gradient::lower::<3>),
        one(
            "DepthwiseConv2dNativeBackpropFilter",
            filter_gradient::depthwise,
        ),
        one("FusedPadConv2D", fused_pad_conv),
        one("FusedResizeAndPadConv2D", fused_resize_and_pad_conv),
        one("XlaConv XlaConvV2", xla::lower).ignoring(&["precision_config", "LhsT", "RhsT"]),
    ]
}

/// Takes an image with its channels last, and a filter.
type Convolve<const N: usize> = fn(&mut Builder, Value, Value, Sliding<N>) -> Result<Value>;

fn in_layout<const N: usize>(b: &mut Builder, n: &Node, convolve: Convolve<N>) -> Result<Value> {
    let [x, filter] = n.inputs()?;
    let layout = Layout::of(n)?;
    let x = layout.enter(b, x)?;
    let sliding = Sliding::of(n, layout, "dilations")?;
    let y = convolve(b, x, filter, sliding)?;
    layout.leave(b, y)
}

fn fused_pad_conv(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, amounts, filter] = n.inputs()?;
    mirror_pad_and_convolve(b, n, x, amounts, filter)
}

fn fused_resize_and_pad_conv(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size, amounts, filter] = n.inputs()?;
    let options = attrs![ALIGN_CORNERS = n.flag("resize_align_corners")?];
    let resized = b.emit(Code::ResizeBilinear, &[x, size], options)?;
    mirror_pad_and_convolve(b, n, resized, amounts, filter)
}

fn mirror_pad_and_convolve(
    b: &mut Builder,
    n: &Node,
    x: Value,
    amounts: Value,
    filter: Value,
) -> Result<Value> {
    let padded = mirror_pad(b, n, [x, amounts])?;
    let sliding = Sliding::of(n, Layout::of(n)?, "dilations")?;
    conv_2d(b, padded, filter, sliding)
}
