//! Transposed convolutions, which TensorFlow spells as the gradient of a convolution's input.

use crate::compose::convolution::{dilate, emit_depthwise, known_dim, transposed};
use crate::compose::windows::{Border, Sliding, crop_spatial, filter_size, pad_spatial};
use crate::legalize::lower::layout::{Layout, image_extents_in};
use crate::legalize::lower::prelude::*;
use crate::schema::Padding;

pub fn lower<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let [sizes, filter, x] = n.inputs()?;
    let layout = Layout::<N>::of(n)?;
    let x = layout.enter(b, x)?;
    let sliding = Sliding::of(n, layout, "dilations")?;

    let output_shape = output_shape(b, layout, sizes, x, filter)?;
    let y = transposed(b, x, filter, output_shape, sliding)?;
    layout.leave(b, y)
}

/// In int32, with the channels last. `sizes` may have the spatial axes only.
fn output_shape<const N: usize>(
    b: &mut Builder,
    layout: Layout<N>,
    sizes: Value,
    x: Value,
    filter: Value,
) -> Result<Value> {
    let sizes = match b.fact(sizes).ints() {
        Some(sizes) => b.ints(&sizes),
        None => b.cast(sizes, DType::I32)?,
    };
    if b.ty(sizes).count() == Some(N) {
        let batch = b.dim(x, 0)?;
        let channels = b.dim(filter, N as i64)?;
        let parts = [b.pack(&[batch], 0)?, sizes, b.pack(&[channels], 0)?];
        return b.concat(&parts, 0);
    }

    let order: Vec<_> = layout.order().iter().map(|&axis| axis as i64).collect();
    if order.is_sorted() {
        return Ok(sizes);
    }
    let order = b.ints(&order);
    b.gather(sizes, order, 0)
}

/// Dilates the input by the strides, runs the mirrored filter over it, and crops what the forward convolution padded.
pub fn depthwise(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, filter, x] = n.inputs()?;
    let layout = Layout::<2>::of(n)?;
    let mut x = layout.enter(b, x)?;
    let sliding = Sliding::of(n, layout, "dilations")?;
    let extents = image_extents_in(b, shape, layout)?;
    if sliding.dilations != [1, 1] {
        unsupported!("TensorFlow's own kernels disagree on what its dilations mean");
    }

    let mut crop_before = Vec::new();
    let mut padding = Vec::new();
    for (axis, size) in filter_size::<2>(b, filter)?.into_iter().enumerate() {
        let stride = sliding.strides[axis];
        let forward = sliding.geometry(b, axis, extents[axis + 1], size)?;
        crop_before.push(forward.padding[0]);
        // The end also has room for the pixels, fewer than a stride, that no forward window reached.
        padding.push([b.int(size - 1), b.int(size + stride - 2)]);
        x = dilate(b, x, axis + 1, stride)?;
    }
    let padded = pad_spatial(b, x, &padding, 0.0)?;

    let spatial_axes = b.ints(&[0, 1]);
    let mirrored = b.apply(Code::ReverseV2, &[filter, spatial_axes])?;
    let dense = Sliding::undilated([1, 1], Border::Implied(Padding::Valid));
    let y = emit_depthwise(b, padded, mirrored, dense, 1)?;

    let y = sum_over_multiplier(b, y, filter)?;
    let y = crop_spatial(b, y, &crop_before, &extents)?;
    layout.leave(b, y)
}

/// Adds up the channels of `y` that the forward convolution made of one input channel.
fn sum_over_multiplier(b: &mut Builder, y: Value, filter: Value) -> Result<Value> {
    if known_dim(b, filter, 3) == Some(1) {
        return Ok(y);
    }

    let mut extents = b.dim_values(y)?[..3].to_vec();
    let channels = b.dim(filter, 2)?;
    let multiplier = b.dim(filter, 3)?;
    extents.extend([channels, multiplier]);
    let copies = b.reshape_by(y, &extents)?;
    b.reduce(Code::Sum, copies, &[4], false)
}
