//! Transposed convolutions, which TensorFlow spells as the gradient of a convolution's input.

use super::{Sliding, group_count, known_dim, per_group, spread};
use crate::legalize::lower::layout::{Border, Layout};
use crate::legalize::lower::prelude::*;
use crate::schema::Padding;

pub fn lower<const N: usize>(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([sizes, filter, x], layout) = (n.inputs()?, Layout::<N>::of(n)?);
    let (x, sliding) = (layout.enter(b, x)?, Sliding::of(n, layout)?);
    let shape = output_shape(b, layout, sizes, x, filter)?;
    let channels = b
        .fact(shape)
        .elements()
        .and_then(|dims| (*dims.last()?)?.value());
    let groups = group_count(channels, known_dim(b, filter, N));
    let shape = if groups == 1 {
        shape
    } else {
        let divisors = b.ints(&[vec![1; N + 1], vec![groups]].concat());
        b.floor_div(shape, divisors)?
    };
    let y = per_group(b, groups, [x, filter], |b, x, filter| {
        match sliding.border {
            Border::Implied(padding) => emit(b, [shape, filter, x], sliding, padding),
            Border::Explicit(amounts) => cropped(b, [shape, filter, x], sliding, amounts),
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
        let (batch, channels) = (b.dim(x, 0)?, b.dim(filter, N as i64)?);
        let parts = [b.pack(&[batch], 0)?, sizes, b.pack(&[channels], 0)?];
        return b.concat(&parts, 0);
    }
    if layout.order().is_sorted() {
        return Ok(sizes);
    }
    let order = b.ints(
        &layout
            .order()
            .into_iter()
            .map(|axis| axis as i64)
            .collect::<Vec<_>>(),
    );
    b.gather(sizes, order, 0)
}

/// Computes the padded output, and cuts the padding off.
fn cropped<const N: usize>(
    b: &mut Builder,
    [shape, filter, x]: [Value; 3],
    sliding: Sliding<N>,
    amounts: [[i64; 2]; N],
) -> Result<Value> {
    let mut per_axis = |spatial: [i64; N]| b.ints(&[&[0], &spatial[..], &[0]].concat());
    let begin = per_axis(amounts.map(|[before, _]| before));
    let growth = per_axis(amounts.map(|[before, after]| before.saturating_add(after)));
    let padded_shape = b.add(shape, growth)?;
    let padded = emit(b, [padded_shape, filter, x], sliding, Padding::Valid)?;
    b.apply(Code::Slice, &[padded, begin, shape])
}

fn emit<const N: usize>(
    b: &mut Builder,
    [shape, filter, x]: [Value; 3],
    sliding: Sliding<N>,
    padding: Padding,
) -> Result<Value> {
    if N == 3 {
        return b.emit(
            Code::Conv3dTranspose,
            &[shape, filter, x],
            sliding.options(padding),
        );
    }
    // The 2-D kernel has no dilation, so the filter gets the gaps.
    let filter = (0..N).try_fold(filter, |filter, axis| {
        spread(b, filter, axis, sliding.dilations[axis])
    })?;
    let filter = b.transpose(filter, &[2, 0, 1, 3])?;
    b.emit(
        Code::TransposeConv,
        &[shape, filter, x],
        Sliding {
            dilations: [1; N],
            ..sliding
        }
        .options(padding),
    )
}
