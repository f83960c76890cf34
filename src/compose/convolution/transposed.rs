//! Transposed convolutions. The filter is that of the forward convolution, so its inputs are the result's channels.
//!
//! TFLite's kernels know neither groups nor explicit padding. So each group gets an op of its own, and explicit padding is
//! computed as part of a larger output and then cut off.

use super::{dilate, group_count, known_dim, options, per_group, with_two_spatial_axes};
use crate::compose::prelude::*;
use crate::compose::windows::{AnySliding, Border, Sliding, image_dims};
use crate::schema::Padding;

/// `extents` are the result's spatial ones, as int32 scalars.
pub fn transposed_in_any_rank(
    b: &mut Builder,
    x: Value,
    filter: Value,
    extents: &[Value],
    sliding: &AnySliding,
) -> Result<Value> {
    let mut spatial = vec![b.int(1); 2usize.saturating_sub(extents.len())];
    spatial.extend(extents);
    let batch = b.dim(x, 0)?;
    let channels = b.dim(filter, -2)?;
    let shape = b.vector(&image_dims(batch, &spatial, channels))?;

    if sliding.rank() > 2 {
        return sliding.run::<3>(b, x, |b, x, sliding| {
            transposed(b, x, filter, shape, sliding)
        });
    }
    let filter = with_two_spatial_axes(b, filter, sliding)?;
    sliding.run::<2>(b, x, |b, x, sliding| {
        transposed(b, x, filter, shape, sliding)
    })
}

pub fn transposed<const N: usize>(
    b: &mut Builder,
    x: Value,
    filter: Value,
    mut output_shape: Value,
    sliding: Sliding<N>,
) -> Result<Value> {
    let groups = group_count(known_channels(b, output_shape), known_dim(b, filter, N));
    if groups != 1 {
        let divisors = b.ints(&image_dims(1, &[1; N], groups));
        output_shape = b.floor_div(output_shape, divisors)?;
    }

    per_group(b, groups, x, filter, |b, x, filter| {
        let operands = Operands {
            output_shape,
            filter,
            x,
        };
        match sliding.border {
            Border::Implied(padding) => emit(b, operands, sliding, padding),
            Border::Explicit(amounts) => emit_cropped(b, operands, sliding, amounts),
        }
    })
}

/// The operands of one kernel.
#[derive(Clone, Copy)]
struct Operands {
    output_shape: Value,
    filter: Value,
    x: Value,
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
    // It has its output channels first, which are the inputs of the forward filter.
    let filter = b.transpose(filter, &[2, 0, 1, 3])?;
    let options = options(Sliding::undilated(sliding.strides, sliding.border), padding);
    b.emit(Code::TransposeConv, &[output_shape, filter, x], options)
}
