//! Convolutions.

mod composed;
mod transposed;
mod xla;

use super::layout::Layout;
use super::prelude::*;
use super::windows::Sliding;
use crate::ir::{Attrs, Dim};
use crate::schema::Padding;
use crate::schema::keys::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Conv2D", |b, n| in_layout(b, n, conv_2d)).ignoring(&["use_cudnn_on_gpu"]),
        one("Conv3D", |b, n| in_layout(b, n, conv_3d)),
        one("DepthwiseConv2dNative", |b, n| in_layout(b, n, depthwise)),
        one("Conv2DBackpropInput", transposed::lower::<2>).ignoring(&["use_cudnn_on_gpu"]),
        one("Conv3DBackpropInputV2", transposed::lower::<3>),
        one(
            "DepthwiseConv2dNativeBackpropInput",
            composed::transposed_depthwise,
        ),
        one("FusedPadConv2D", |b, n| mirrored_conv(b, n, n.inputs()?)),
        one("FusedResizeAndPadConv2D", |b, n| {
            let [x, size, amounts, filter] = n.inputs()?;
            let x = b.emit(
                Code::ResizeBilinear,
                &[x, size],
                attrs![ALIGN_CORNERS = n.flag("resize_align_corners")?],
            )?;
            mirrored_conv(b, n, [x, amounts, filter])
        }),
        one("XlaConv XlaConvV2", xla::lower).ignoring(&["precision_config", "LhsT", "RhsT"]),
    ]
}

impl<const N: usize> Sliding<N> {
    fn of(n: &Node, layout: Layout<N>) -> Result<Self> {
        let (strides, dilations) = (layout.steps(n, "strides")?, layout.steps(n, "dilations")?);
        Ok(Sliding {
            strides,
            dilations,
            border: layout.border(n)?,
        })
    }

    fn options(self, padding: Padding) -> Attrs {
        let keys = [
            (STRIDE_D, DILATION_D_FACTOR),
            (STRIDE_H, DILATION_H_FACTOR),
            (STRIDE_W, DILATION_W_FACTOR),
        ];
        let mut options = attrs![PADDING = padding];
        for (axis, (stride, dilation)) in keys.into_iter().skip(3 - N).enumerate() {
            options = options.with(stride, self.strides[axis]);
            // Not every op has this option.
            if self.dilations[axis] != 1 {
                options = options.with(dilation, self.dilations[axis]);
            }
        }
        options
    }
}

/// Takes an image with its channels last, and a filter in TensorFlow's order.
type Convolve<const N: usize> = fn(&mut Builder, Value, Value, Sliding<N>) -> Result<Value>;

fn in_layout<const N: usize>(b: &mut Builder, n: &Node, convolve: Convolve<N>) -> Result<Value> {
    let ([x, filter], layout) = (n.inputs()?, Layout::of(n)?);
    let x = layout.enter(b, x)?;
    let y = convolve(b, x, filter, Sliding::of(n, layout)?)?;
    layout.leave(b, y)
}

fn known_dim(b: &Builder, x: Value, axis: usize) -> Option<i64> {
    b.ty(x)
        .dims
        .as_ref()?
        .get(axis)
        .copied()
        .and_then(Dim::value)
}

/// The number of groups in which a filter with `depth` inputs covers `channels`; one if either is unknown.
fn group_count(channels: Option<i64>, depth: Option<i64>) -> i64 {
    channels
        .zip(depth)
        .filter(|&(all, own)| own > 0 && all % own == 0)
        .map_or(1, |(all, own)| (all / own).max(1))
}

/// Applies `layer` to equal parts of the last axes of an image and a filter, for kernels that know no groups.
fn per_group(
    b: &mut Builder,
    groups: i64,
    operands: [Value; 2],
    layer: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    if groups == 1 {
        return layer(b, operands[0], operands[1]);
    }
    let last = b.int(-1);
    let [images, filters] =
        operands.map(|x| b.emit_several(Code::Split, &[last, x], attrs![NUM_SPLITS = groups]));
    let parts: Vec<_> = images?
        .into_iter()
        .zip(filters?)
        .map(|(x, filter)| layer(b, x, filter))
        .collect::<Result<_>>()?;
    b.concat(&parts, -1)
}

/// The 2-D kernels insist on a bias.
fn zero_bias(b: &mut Builder, filter: Value, channel_axis: i64) -> Result<Value> {
    let (channels, zero) = (b.dim(filter, channel_axis)?, b.scalar_like(filter, 0.0));
    let shape = b.pack(&[channels], 0)?;
    b.apply(Code::Fill, &[shape, zero])
}

fn conv_2d(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<2>) -> Result<Value> {
    if b.dtype(x).is_integer() {
        return composed::by_taps(b, x, filter, sliding);
    }
    // With a group per channel, the depthwise kernel is far faster, and runs on older runtimes.
    if let [Some(channels @ 2..), Some(1), Some(outputs)] = [
        known_dim(b, x, 3),
        known_dim(b, filter, 2),
        known_dim(b, filter, 3),
    ] {
        return per_channel(b, x, filter, sliding, outputs / channels);
    }
    let (x, padding) = sliding.border.apply(b, x, 0.0)?;
    let filter = b.transpose(filter, &[3, 0, 1, 2])?;
    let bias = zero_bias(b, filter, 0)?;
    b.emit(Code::Conv2d, &[x, filter, bias], sliding.options(padding))
}

fn mirrored_conv(b: &mut Builder, n: &Node, [x, amounts, filter]: [Value; 3]) -> Result<Value> {
    let x = super::slicing::mirror_pad(b, n, [x, amounts])?;
    conv_2d(b, x, filter, Sliding::of(n, Layout::of(n)?)?)
}

fn depthwise(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<2>) -> Result<Value> {
    let [_, _, _, multiplier] = b.dims(filter)?[..] else {
        bail!("the filter must have four axes")
    };
    let multiplier = b.known(multiplier, "the channel multiplier")?;
    per_channel(b, x, filter, sliding, multiplier)
}

fn per_channel(
    b: &mut Builder,
    x: Value,
    filter: Value,
    sliding: Sliding<2>,
    multiplier: i64,
) -> Result<Value> {
    let (x, padding) = sliding.border.apply(b, x, 0.0)?;
    let extents = [b.int(1), b.dim(filter, 0)?, b.dim(filter, 1)?, b.int(-1)];
    let filter = b.reshape_by(filter, &extents)?;
    let bias = zero_bias(b, filter, 3)?;
    b.emit(
        Code::DepthwiseConv2d,
        &[x, filter, bias],
        sliding.options(padding).with(DEPTH_MULTIPLIER, multiplier),
    )
}

fn conv_3d(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<3>) -> Result<Value> {
    if b.dtype(x).is_integer() {
        return composed::by_taps(b, x, filter, sliding);
    }
    if group_count(known_dim(b, x, 4), known_dim(b, filter, 3)) > 1 {
        return composed::by_planes(b, x, filter, sliding);
    }
    let (x, padding) = sliding.border.apply(b, x, 0.0)?;
    b.emit(
        Code::Conv3d,
        &[x, filter, Value::ABSENT],
        sliding.options(padding),
    )
}

/// Puts `step - 1` zeros between the neighbours along `axis`.
fn spread(b: &mut Builder, x: Value, axis: usize, step: i64) -> Result<Value> {
    if step == 1 {
        return Ok(x);
    }
    let mut extents = b.dim_values(x)?;
    let (rank, extent) = (
        extents.len(),
        *extents.get(axis).context("an operand has too few axes")?,
    );
    let mut gaps = vec![[0, 0]; rank + 1];
    gaps[axis + 1][1] = step - 1;
    let column = b.expand_dims(x, axis as i64 + 1)?;
    let padded = b.pad(column, &gaps)?;
    extents[axis] = b.mul(extent, step)?;
    let merged = b.reshape_by(padded, &extents)?;
    extents[axis] = b.sub(extents[axis], step - 1)?;
    let (begin, size) = (b.ints(&vec![0; rank]), b.pack(&extents, 0)?);
    b.apply(Code::Slice, &[merged, begin, size])
}
