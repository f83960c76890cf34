//! Transposed convolutions, which TensorFlow spells as the gradient of a convolution's input.
//!
//! TFLite's kernels know neither groups nor explicit padding. So each group gets an op of its own, and explicit padding is
//! computed as part of a larger output and then cut off.

use super::{dilate, group_count, known_dim, options, per_group};
use crate::legalize::lower::layout::{Border, Layout};
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::{Sliding, image_dims};
use crate::schema::Padding;

/// The operands of one kernel.
#[derive(Clone, Copy)]
struct Operands {
    output_shape: Value,
    /// In TensorFlow's order.
    filter: Value,
    x: Value,
}

pub fn lower<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let [sizes, filter, x] = n.inputs()?;
    let layout = Layout::<N>::of(n)?;
    let x = layout.enter(b, x)?;
    let sliding = Sliding::of(n, layout, "dilations")?;

    let mut output_shape = output_shape(b, layout, sizes, x, filter)?;
    let groups = group_count(known_channels(b, output_shape), known_dim(b, filter, N));
    if groups != 1 {
        let divisors = b.ints(&image_dims(1, &[1; N], groups));
        output_shape = b.floor_div(output_shape, divisors)?;
    }

    let y = per_group(b, groups, x, filter, |b, x, filter| {
        let operands = Operands {
            output_shape,
            filter,
            x,
        };
        match sliding.border {
            Border::Implied(padding) => emit(b, operands, sliding, padding),
            Border::Explicit(amounts) => emit_cropped(b, operands, sliding, amounts),
        }
    })?;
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

/// The last entry of a shape, if it is known.
fn known_channels(b: &Builder, shape: Value) -> Option<i64> {
    let entries = b.fact(shape).elements()?;
    let channels = entries.last().copied().flatten()?;
    channels.value()
}

/// Computes the padded output, and cuts the padding off.
fn emit_cropped<const N: usize>(
    b: &mut Builder,
    operands: Operands,
    sliding: Sliding<N>,
    amounts: [[i64; 2]; N],
) -> Result<Value> {
    let before = amounts.map(|[before, _]| before);
    let growth = amounts.map(|[before, after]| before.saturating_add(after));
    let begin = b.ints(&image_dims(0, &before, 0));
    let growth = b.ints(&image_dims(0, &growth, 0));

    let enlarged = Operands {
        output_shape: b.add(operands.output_shape, growth)?,
        ..operands
    };
    let padded = emit(b, enlarged, sliding, Padding::Valid)?;
    b.apply(Code::Slice, &[padded, begin, operands.output_shape])
}

fn emit<const N: usize>(
    b: &mut Builder,
    operands: Operands,
    sliding: Sliding<N>,
    padding: Padding,
) -> Result<Value> {
    let Operands {
        output_shape,
        mut filter,
        x,
    } = operands;
    if N == 3 {
        let options = options(sliding, padding);
        return b.emit(Code::Conv3dTranspose, &[output_shape, filter, x], options);
    }

    // The 2-D kernel has no dilation, so the filter gets the gaps.
    for (axis, dilation) in sliding.dilations.into_iter().enumerate() {
        filter = dilate(b, filter, axis, dilation)?;
    }
    // It has its output channels first, which are the inputs of TensorFlow's filter.
    let filter = b.transpose(filter, &[2, 0, 1, 3])?;
    let options = options(Sliding::undilated(sliding.strides, sliding.border), padding);
    b.emit(Code::TransposeConv, &[output_shape, filter, x], options)
}
