//! Convolutions that no kernel computes, composed of those that exist.
//!
//! A convolution is a sum over the taps of its filter, so it can be cut into smaller ones whose results are added: a 2-D
//! convolution for each plane of a 3-D filter, or a matrix product for each single tap.

use super::{Planes, conv_2d, group_count, known_dim, per_group};
use crate::compose::prelude::*;
use crate::compose::windows::{Border, Sliding, TAP_AXIS, Windows, filter_size};

/// Each term of a sum over a filter's taps costs a few ops.
const MOST_TERMS: i64 = 4096;

/// `term(0) + term(1) + ...`, of `count` terms.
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

    let mut sum = term(b, 0)?;
    for index in 1..count {
        let next = term(b, index)?;
        sum = b.add(sum, next)?;
    }
    Ok(sum)
}

/// A 2-D convolution per plane of the filter, since only those kernels know groups.
pub fn by_planes(b: &mut Builder, x: Value, filter: Value, sliding: Sliding<3>) -> Result<Value> {
    let [filter_depth] = filter_size(b, filter)?;
    let planes = Planes::new(b, x, &sliding, filter_depth)?;
    let y = sum_of(b, filter_depth, |b, plane| {
        let filter_plane = b.element(filter, plane)?;
        let images = planes.met_by(b, plane)?;
        conv_2d(b, images, filter_plane, within_plane(sliding))
    })?;
    planes.as_volumes(b, y)
}

/// Leaves out the depth.
fn within_plane(sliding: Sliding<3>) -> Sliding<2> {
    let [_, strides @ ..] = sliding.strides;
    let [_, dilations @ ..] = sliding.dilations;
    let border = match sliding.border {
        Border::Implied(padding) => Border::Implied(padding),
        Border::Explicit([_, amounts @ ..]) => Border::Explicit(amounts),
    };
    Sliding {
        strides,
        dilations,
        border,
    }
}

/// A matrix product per tap, which is exact for integers.
pub fn by_taps<const N: usize>(
    b: &mut Builder,
    x: Value,
    filter: Value,
    sliding: Sliding<N>,
) -> Result<Value> {
    let size = filter_size::<N>(b, filter)?;
    let channels = known_dim(b, x, N + 1);
    let groups = group_count(channels, known_dim(b, filter, N));
    per_group(b, groups, x, filter, |b, x, filter| {
        group_by_taps(b, x, filter, size, sliding)
    })
}

fn group_by_taps<const N: usize>(
    b: &mut Builder,
    x: Value,
    filter: Value,
    size: [i64; N],
    sliding: Sliding<N>,
) -> Result<Value> {
    let tap_count = size.into_iter().fold(1, i64::saturating_mul);
    let windows = Windows::over(b, x, size, sliding)?;
    let outputs = b.dim(filter, -1)?;
    let inputs = b.dim(filter, -2)?;
    let matrix_count = b.int(tap_count);
    let taps = windows.read(b, x, 0.0)?;
    let matrices = b.reshape_by(filter, &[matrix_count, inputs, outputs])?;

    let y = sum_of(b, tap_count, |b, tap| {
        let tap = b.int(tap);
        let pixels = b.gather(taps, tap, TAP_AXIS)?;
        let matrix = b.gather(matrices, tap, 0)?;
        b.apply(Code::BatchMatmul, &[pixels, matrix])
    })?;
    windows.image(b, y, outputs)
}
