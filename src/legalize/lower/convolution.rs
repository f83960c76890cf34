//! Convolutions.

use super::layout::{Border, Layout};
use super::prelude::*;
use crate::ir::{Attrs, Dim};
use crate::schema::keys::{DEPTH_MULTIPLIER, PADDING};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Conv2D", conv_2d).ignoring(&["use_cudnn_on_gpu"]),
        one("DepthwiseConv2dNative", depthwise),
        one("Conv2DBackpropInput", transpose_conv_2d).ignoring(&["use_cudnn_on_gpu"]),
    ]
}

fn window_options(n: &Node, layout: Layout<2>) -> Result<Attrs> {
    let ([stride_h, stride_w], [dilation_h, dilation_w]) = (layout.steps(n, "strides")?, layout.steps(n, "dilations")?);
    Ok(attrs![STRIDE_H = stride_h, STRIDE_W = stride_w, DILATION_H_FACTOR = dilation_h, DILATION_W_FACTOR = dilation_w])
}

/// Emits a convolution whose filter is in TFLite's order, with its output channels along `channel_axis`.
fn convolve(
    b: &mut Builder,
    n: &Node,
    code: Code,
    [x, filter]: [Value; 2],
    channel_axis: i64,
    options: impl Fn(Attrs) -> Attrs,
) -> Result<Value> {
    let layout = Layout::of(n)?;
    let x = layout.enter(b, x)?;
    let (x, padding) = layout.border(n)?.apply(b, x, 0.0)?;
    // The kernels insist on a bias.
    let (channels, zero) = (b.dim(filter, channel_axis)?, b.scalar_like(filter, 0.0));
    let bias_shape = b.pack(&[channels], 0)?;
    let bias = b.apply(Code::Fill, &[bias_shape, zero])?;
    let y = b.emit(code, &[x, filter, bias], options(window_options(n, layout)?.with(PADDING, padding)))?;
    layout.leave(b, y)
}

fn conv_2d(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, filter] = n.inputs()?;
    let filter = b.transpose(filter, &[3, 0, 1, 2])?;
    convolve(b, n, Code::Conv2d, [x, filter], 0, |options| options)
}

fn depthwise(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, filter] = n.inputs()?;
    let dims: [Dim; 4] = b.dims(filter)?.try_into().ok().context("the filter must have four axes")?;
    let multiplier = b.known(dims[3], "the channel multiplier")?;
    let extents = [b.int(1), b.dim(filter, 0)?, b.dim(filter, 1)?, b.int(-1)];
    let filter = b.reshape_by(filter, &extents)?;
    convolve(b, n, Code::DepthwiseConv2d, [x, filter], 3, |options| options.with(DEPTH_MULTIPLIER, multiplier))
}

fn transpose_conv_2d(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([shape, filter, x], layout) = (n.inputs()?, Layout::<2>::of(n)?);
    let ([stride_h, stride_w], [1, 1], Border::Implied(padding)) =
        (layout.steps(n, "strides")?, layout.steps(n, "dilations")?, layout.border(n)?)
    else {
        unsupported!("TFLite's transposed convolution has neither dilation nor explicit padding");
    };
    let (x, filter) = (layout.enter(b, x)?, b.transpose(filter, &[2, 0, 1, 3])?);
    let order = b.ints(&layout.order().into_iter().map(|axis| axis as i64).collect::<Vec<_>>());
    let shape = b.gather(shape, order, 0)?;
    let y = b.emit(
        Code::TransposeConv,
        &[shape, filter, x],
        attrs![PADDING = padding, STRIDE_H = stride_h, STRIDE_W = stride_w],
    )?;
    layout.leave(b, y)
}
