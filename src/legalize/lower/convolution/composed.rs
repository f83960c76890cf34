//! Convolutions that no kernel computes, composed of those that exist.

use super::{conv_2d, group_count, known_dim, per_channel, per_group, spread};
use crate::legalize::lower::layout::{Border, Layout};
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::{
    Sliding, Windows, crop_spatial, extents_in, filter_size, pad_spatial,
};
use crate::schema::Padding;

/// Each term of a sum over a filter's taps costs a few ops.
const MOST_TERMS: i64 = 4096;

fn sum_of(
    b: &mut Builder,
    count: i64,
    term: impl Fn(&mut Builder, i64) -> Result<Value>,
) -> Result<Value> {
    if count > MOST_TERMS {
        unsupported!(
            "TFLite has no kernel for it, and more than {MOST_TERMS} filter taps are too many to spell out"
        );
    }
    (1..count).try_fold(term(b, 0)?, |sum, index| {
        term(b, index).and_then(|term| b.add(sum, term))
    })
}

/// A 2-D convolution per plane of the filter, since only those kernels know groups.
pub fn by_planes(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<3>) -> Result<Value> {
    let [batch, depth, height, width, channels] = b.dim_values(x)?[..] else {
        bail!("the input must have five axes")
    };
    let [planes] = filter_size(b, filter)?;
    let course = sliding.course(b, 0, depth, planes)?;
    let (x, stops) = (
        pad_spatial(b, x, &[course.margins], 0.0)?,
        b.iota(course.stops)?,
    );
    let (starts, count) = (
        b.mul(stops, sliding.strides[0])?,
        b.mul(batch, course.stops)?,
    );
    let Sliding {
        strides: [_, strides @ ..],
        dilations: [_, dilations @ ..],
        border,
    } = sliding;
    let border = match border {
        Border::Implied(padding) => Border::Implied(padding),
        Border::Explicit([_, amounts @ ..]) => Border::Explicit(amounts),
    };
    let y = sum_of(b, planes, |b, plane| {
        let (places, filter) = (
            b.add(starts, plane * sliding.dilations[0])?,
            b.element(filter, plane)?,
        );
        let images = b.gather(x, places, 1)?;
        let images = b.reshape_by(images, &[count, height, width, channels])?;
        conv_2d(
            b,
            images,
            filter,
            Sliding {
                strides,
                dilations,
                border,
            },
        )
    })?;
    let extents = [&[batch, course.stops], &b.dim_values(y)?[1..]].concat();
    b.reshape_by(y, &extents)
}

/// A matrix product per tap, which is exact for integers.
pub fn by_taps<const N: usize>(
    b: &mut Builder,
    x: Value,
    filter: Value,
    sliding: Sliding<N>,
) -> Result<Value> {
    let (size, groups) = (
        filter_size::<N>(b, filter)?,
        group_count(known_dim(b, x, N + 1), known_dim(b, filter, N)),
    );
    let count = size.into_iter().fold(1, i64::saturating_mul);
    per_group(b, groups, [x, filter], |b, x, filter| {
        let (windows, outputs) = (Windows::over(b, x, size, sliding)?, b.dim(filter, -1)?);
        let extents = [b.int(count), b.dim(filter, -2)?, outputs];
        let (taps, matrices) = (windows.read(b, x, 0.0)?, b.reshape_by(filter, &extents)?);
        let y = sum_of(b, count, |b, tap| {
            let tap = b.int(tap);
            let factors = [b.gather(taps, tap, 2)?, b.gather(matrices, tap, 0)?];
            b.apply(Code::BatchMatmul, &factors)
        })?;
        windows.image(b, y, outputs)
    })
}

/// Spreads the input by the strides, and runs the mirrored filter over it.
pub fn transposed_depthwise(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([shape, filter, x], layout) = (n.inputs()?, Layout::<2>::of(n)?);
    let (mut x, sliding, extents) = (
        layout.enter(b, x)?,
        Sliding::of(n, layout)?,
        extents_in(b, shape, 4)?,
    );
    if sliding.dilations != [1, 1] {
        unsupported!("TensorFlow's own kernels disagree on what its dilations mean");
    }
    let extents: Vec<_> = layout
        .order()
        .into_iter()
        .map(|axis| extents[axis])
        .collect();
    let ([height, width], mut margins, mut before) =
        (filter_size(b, filter)?, Vec::new(), Vec::new());
    for (axis, size) in [height, width].into_iter().enumerate() {
        before.push(sliding.course(b, axis, extents[axis + 1], size)?.margins[0]);
        margins.push([b.int(size - 1), b.int(size + sliding.strides[axis] - 2)]);
        x = spread(b, x, axis + 1, sliding.strides[axis])?;
    }
    let (x, spatial) = (pad_spatial(b, x, &margins, 0.0)?, b.ints(&[0, 1]));
    let mirrored = b.apply(Code::ReverseV2, &[filter, spatial])?;
    let dense = Sliding {
        strides: [1; 2],
        dilations: [1; 2],
        border: Border::Implied(Padding::Valid),
    };
    let mut y = per_channel(b, x, mirrored, dense, 1)?;
    if known_dim(b, filter, 3) != Some(1) {
        let split = [
            &b.dim_values(y)?[..3],
            &[b.dim(filter, 2)?, b.dim(filter, 3)?],
        ]
        .concat();
        let copies = b.reshape_by(y, &split)?;
        y = b.reduce(Code::Sum, copies, &[4], false)?;
    }
    let y = crop_spatial(b, y, &before, &extents)?;
    layout.leave(b, y)
}
