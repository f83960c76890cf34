//! Pooling. TFLite's kernels pool over the height and width, so a 3-D pool is two of those.

use super::prelude::*;
use super::windows::{AnySliding, Border, Sliding, TAP_AXIS, Windows, padded_in_front};
use crate::ir::Attrs;
use crate::schema::Padding;

/// Over up to three spatial axes, without dilation.
pub fn pool_in_any_rank(
    b: &mut Builder,
    code: Code,
    x: Value,
    size: &[i64],
    sliding: &AnySliding,
) -> Result<Value> {
    if sliding.rank() > 2 {
        sliding.run(b, x, |b, x, sliding| {
            pool_volume(b, code, x, padded_in_front(size, 1)?, sliding)
        })
    } else {
        sliding.run(b, x, |b, x, sliding| {
            pool(b, code, x, padded_in_front(size, 1)?, sliding)
        })
    }
}

/// Pools each plane, and then across the planes. That holds for averages too, since a clipped window is still a box.
pub fn pool_volume(
    b: &mut Builder,
    code: Code,
    x: Value,
    size: [i64; 3],
    sliding: Sliding<3>,
) -> Result<Value> {
    let [size_d, size_h, size_w] = size;
    let [stride_d, stride_h, stride_w] = sliding.strides;
    let (x, padding) = sliding.border.apply(b, x, f64::NEG_INFINITY)?;
    let batch = b.dim(x, 0)?;
    let depth = b.dim(x, 1)?;
    let channels = b.dim(x, 4)?;

    // Each plane is an image of its own.
    let extents = [b.mul(batch, depth)?, b.dim(x, 2)?, b.dim(x, 3)?, channels];
    let planes = b.reshape_by(x, &extents)?;
    let sliding = Sliding::undilated([stride_h, stride_w], Border::Implied(padding));
    let planes = pool(b, code, planes, [size_h, size_w], sliding)?;

    // Each pooled plane is one row of an image.
    let height = b.dim(planes, 1)?;
    let width = b.dim(planes, 2)?;
    let area = b.mul(height, width)?;
    let stacks = b.reshape_by(planes, &[batch, depth, area, channels])?;
    let sliding = Sliding::undilated([stride_d, 1], Border::Implied(padding));
    let stacks = pool(b, code, stacks, [size_d, 1], sliding)?;

    let depth = b.dim(stacks, 1)?;
    b.reshape_by(stacks, &[batch, depth, height, width, channels])
}

/// For an image with its channels last, and a window without dilation.
pub fn pool(
    b: &mut Builder,
    code: Code,
    x: Value,
    size: [i64; 2],
    sliding: Sliding<2>,
) -> Result<Value> {
    if code == Code::MaxPool2d && matches!(b.dtype(x), DType::I32 | DType::I64) {
        return exact_max_pool(b, x, size, sliding);
    }

    // Only a maximum has explicit padding.
    let (x, padding) = sliding.border.apply(b, x, f64::NEG_INFINITY)?;
    if size == [1, 1] && sliding.strides == [1, 1] {
        return Ok(x);
    }
    b.emit(code, &[x], pool_options(size, sliding.strides, padding))
}

pub fn pool_options(size: [i64; 2], strides: [i64; 2], padding: Padding) -> Attrs {
    attrs![
        PADDING = padding,
        FILTER_HEIGHT = size[0],
        FILTER_WIDTH = size[1],
        STRIDE_H = strides[0],
        STRIDE_W = strides[1]
    ]
}

/// For integers that the pooling kernel's floats would round.
fn exact_max_pool(b: &mut Builder, x: Value, size: [i64; 2], sliding: Sliding<2>) -> Result<Value> {
    let windows = Windows::over(b, x, size, sliding)?;
    let channels = b.dim(x, 3)?;
    let taps = windows.read(b, x, f64::NEG_INFINITY)?;
    let maxima = b.reduce(Code::ReduceMax, taps, &[TAP_AXIS], false)?;
    windows.image(b, maxima, channels)
}
