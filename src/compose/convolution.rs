//! Convolutions.
//!
//! Each picks a kernel and rearranges the filter for it. What no kernel computes, such as integers and groups in three
//! dimensions, is put together in `composed`.

mod composed;
mod general;
mod planes;
mod transposed;

pub use general::General;
pub use planes::Planes;
pub use transposed::{transposed, transposed_in_any_rank};

use super::prelude::*;
use super::windows::{AnySliding, Sliding};
use crate::ir::Attrs;
use crate::schema::Padding;
use crate::schema::keys::*;

/// Over up to three spatial axes. The number of groups follows from the shapes.
pub fn convolve(b: &mut Builder, x: Value, filter: Value, sliding: &AnySliding) -> Result<Value> {
    if sliding.rank() > 2 {
        return sliding.run(b, x, |b, x, sliding| conv_3d(b, x, filter, sliding));
    }
    let filter = with_two_spatial_axes(b, filter, sliding)?;
    sliding.run(b, x, |b, x, sliding| conv_2d(b, x, filter, sliding))
}

/// The filter's last axes are the input channels, and the outputs for each.
pub fn convolve_depthwise(
    b: &mut Builder,
    x: Value,
    filter: Value,
    sliding: &AnySliding,
) -> Result<Value> {
    let filter = with_two_spatial_axes(b, filter, sliding)?;
    sliding.run(b, x, |b, x, sliding| depthwise(b, x, filter, sliding))
}

fn with_two_spatial_axes(
    b: &mut Builder,
    mut filter: Value,
    sliding: &AnySliding,
) -> Result<Value> {
    for _ in sliding.rank()..2 {
        filter = b.expand_dims(filter, 0)?;
    }
    Ok(filter)
}

pub fn conv_2d(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<2>) -> Result<Value> {
    if b.dtype(x).is_integer() {
        return composed::by_taps(b, x, filter, sliding);
    }
    // The depthwise kernel is far faster, and runs on older runtimes.
    if let Some(multiplier) = depthwise_multiplier(b, x, filter) {
        return emit_depthwise(b, x, filter, sliding, multiplier);
    }

    let (x, padding) = sliding.border.apply(b, x, 0.0)?;
    // The kernel has the output channels first.
    let filter = b.transpose(filter, &[3, 0, 1, 2])?;
    let bias = zero_bias(b, filter, 0)?;
    b.emit(Code::Conv2d, &[x, filter, bias], options(sliding, padding))
}

/// The outputs per input channel of a 2-D convolution that has several channels, and a group for each.
fn depthwise_multiplier(b: &Builder, x: Value, filter: Value) -> Option<i64> {
    let channels = known_dim(b, x, 3)?;
    let filter_inputs = known_dim(b, filter, 2)?;
    let filter_outputs = known_dim(b, filter, 3)?;
    if channels < 2 || filter_inputs != 1 {
        return None;
    }
    Some(filter_outputs / channels)
}

pub fn depthwise(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<2>) -> Result<Value> {
    let [_, _, _, multiplier] = b.dims(filter)?[..] else {
        bail!("the filter must have four axes")
    };
    let multiplier = b.known(multiplier, "the channel multiplier")?;
    emit_depthwise(b, x, filter, sliding, multiplier)
}

pub fn emit_depthwise(
    b: &mut Builder,
    x: Value,
    filter: Value,
    sliding: Sliding<2>,
    multiplier: i64,
) -> Result<Value> {
    let (x, padding) = sliding.border.apply(b, x, 0.0)?;

    // The kernel's filter is [1, height, width, output channels].
    let extents = [b.int(1), b.dim(filter, 0)?, b.dim(filter, 1)?, b.int(-1)];
    let filter = b.reshape_by(filter, &extents)?;
    let bias = zero_bias(b, filter, 3)?;

    let options = options(sliding, padding).with(DEPTH_MULTIPLIER, multiplier);
    b.emit(Code::DepthwiseConv2d, &[x, filter, bias], options)
}

pub fn conv_3d(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<3>) -> Result<Value> {
    if b.dtype(x).is_integer() {
        return composed::by_taps(b, x, filter, sliding);
    }
    let channels = known_dim(b, x, 4);
    let filter_inputs = known_dim(b, filter, 3);
    if group_count(channels, filter_inputs) > 1 {
        return composed::by_planes(b, x, filter, sliding);
    }

    let (x, padding) = sliding.border.apply(b, x, 0.0)?;
    let bias = Value::ABSENT;
    b.emit(Code::Conv3d, &[x, filter, bias], options(sliding, padding))
}

/// The options of a kernel over two or three spatial axes.
fn options<const N: usize>(sliding: Sliding<N>, padding: Padding) -> Attrs {
    let keys = [
        (STRIDE_D, DILATION_D_FACTOR),
        (STRIDE_H, DILATION_H_FACTOR),
        (STRIDE_W, DILATION_W_FACTOR),
    ];
    let unused_keys = keys.len() - N;

    let mut options = attrs![PADDING = padding];
    for (axis, (stride, dilation)) in keys.into_iter().skip(unused_keys).enumerate() {
        options = options.with(stride, sliding.strides[axis]);
        // Not every op has this option.
        if sliding.dilations[axis] != 1 {
            options = options.with(dilation, sliding.dilations[axis]);
        }
    }
    options
}

/// The 2-D kernels insist on a bias.
fn zero_bias(b: &mut Builder, filter: Value, channel_axis: i64) -> Result<Value> {
    let channels = b.dim(filter, channel_axis)?;
    let zero = b.scalar_like(filter, 0.0);
    let shape = b.pack(&[channels], 0)?;
    b.apply(Code::Fill, &[shape, zero])
}

pub fn known_dim(b: &Builder, x: Value, axis: usize) -> Option<i64> {
    let dims = b.ty(x).dims.as_ref()?;
    dims.get(axis)?.value()
}

/// The number of groups in which a filter covers an image's channels; one if either extent is unknown.
fn group_count(channels: Option<i64>, filter_inputs: Option<i64>) -> i64 {
    match (channels, filter_inputs) {
        (Some(channels), Some(inputs)) if inputs > 0 && channels % inputs == 0 => {
            (channels / inputs).max(1)
        }
        _ => 1,
    }
}

/// Applies `convolve` to equal parts of the last axes of an image and a filter, for kernels that know no groups.
fn per_group(
    b: &mut Builder,
    groups: i64,
    x: Value,
    filter: Value,
    convolve: impl Fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    if groups == 1 {
        return convolve(b, x, filter);
    }

    let last_axis = b.int(-1);
    let images = b.emit_several(Code::Split, &[last_axis, x], attrs![NUM_SPLITS = groups])?;
    let filters = b.emit_several(
        Code::Split,
        &[last_axis, filter],
        attrs![NUM_SPLITS = groups],
    )?;

    let mut parts = Vec::new();
    for (image, filter) in images.into_iter().zip(filters) {
        parts.push(convolve(b, image, filter)?);
    }
    b.concat(&parts, -1)
}

/// Puts `step - 1` zeros between the neighbours along `axis`.
pub fn dilate(b: &mut Builder, x: Value, axis: usize, step: i64) -> Result<Value> {
    if step == 1 {
        return Ok(x);
    }
    let mut extents = b.dim_values(x)?;
    let rank = extents.len();
    let extent = *extents.get(axis).context("an operand has too few axes")?;

    // The zeros follow each element along a new axis, which is then merged into `axis`.
    let mut gaps = vec![[0, 0]; rank + 1];
    gaps[axis + 1] = [0, step - 1];
    let column = b.expand_dims(x, axis as i64 + 1)?;
    let padded = b.pad(column, &gaps)?;
    extents[axis] = b.mul(extent, step)?;
    let merged = b.reshape_by(padded, &extents)?;

    // Those after the last element are cut off.
    extents[axis] = b.sub(extents[axis], step - 1)?;
    let begin = b.ints(&vec![0; rank]);
    let size = b.pack(&extents, 0)?;
    b.apply(Code::Slice, &[merged, begin, size])
}
