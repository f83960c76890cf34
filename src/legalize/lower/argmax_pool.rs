//! MaxPoolWithArgmax in builtins.
//!
//! MAX_POOL_2D gives the maxima. For their positions, a strided slice takes the same place (a tap) from every window, and
//! ARG_MAX over the stacked taps tells which place won. Adding where the window starts gives a row and a column, which are
//! then flattened to one index.

use super::layout::Layout;
use super::prelude::*;
use crate::compose::pooling::pool_options;
use crate::compose::windows::Border;
use crate::ir::Dim;
use crate::ops::Window;
use crate::schema::Padding;

/// Each place in the window costs an op.
const MOST_TAPS: i64 = 1024;

/// Batch, height, width and channels.
const IMAGE_RANK: usize = 4;

pub struct ArgmaxPool {
    pub size: [i64; 2],
    pub strides: [i64; 2],
    pub padding: Padding,
    /// Whether positions count from the start of the batch, rather than of each image.
    pub counts_batch: bool,
}

impl ArgmaxPool {
    pub fn of(n: &Node) -> Result<ArgmaxPool> {
        let layout = Layout::<2>::of(n)?;
        let Border::Implied(padding) = layout.border(n)? else {
            bail!("its padding must be SAME or VALID")
        };
        Ok(ArgmaxPool {
            size: layout.steps(n, "ksize")?,
            strides: layout.steps(n, "strides")?,
            padding,
            counts_batch: n.flag("include_batch_in_index")?,
        })
    }

    pub fn windows(&self) -> [Window; 2] {
        [0, 1].map(|axis| Window {
            size: Dim::known(self.size[axis]),
            stride: self.strides[axis],
            dilation: 1,
            padding: self.padding,
        })
    }

    /// The maxima, and their flat positions as int32.
    pub fn emit(&self, b: &mut Builder, x: Value) -> Result<Vec<Value>> {
        let [height, width] = self.size;
        if height * width > MOST_TAPS {
            unsupported!(
                "a window of more than {MOST_TAPS} pixels needs the custom op\npass --allow-custom-ops"
            );
        }

        let options = pool_options(self.size, self.strides, self.padding);
        let maxima = b.emit(Code::MaxPool2d, &[x], options)?;

        let vertical = self.placement(b, x, maxima, 0)?;
        let horizontal = self.placement(b, x, maxima, 1)?;
        let padded = pad_with_lowest(b, x, &vertical, &horizontal)?;
        let winner = self.greatest_tap(b, padded)?;

        let row_in_window = b.floor_div(winner, width)?;
        let column_in_window = b.floor_mod(winner, width)?;
        let row = b.add(row_in_window, vertical.starts)?;
        let column = b.add(column_in_window, horizontal.starts)?;
        let position = self.flat_position(b, x, row, column)?;
        Ok(vec![maxima, position])
    }

    /// `axis` is zero for the height, and one for the width.
    fn placement(
        &self,
        b: &mut Builder,
        x: Value,
        maxima: Value,
        axis: usize,
    ) -> Result<Placement> {
        let stride = self.strides[axis];
        let image_axis = axis + 1;
        let extent = b.dim(x, image_axis as i64)?;
        let window_count = b.dim(maxima, image_axis as i64)?;

        let covered = b.mul(window_count, stride)?;
        let covered = b.add(covered, self.size[axis] - stride)?;
        let missing = b.sub(covered, extent)?;
        let padding = b.maximum(missing, 0.0)?;
        let before = b.floor_div(padding, 2.0)?;

        let windows = count_along(b, window_count, image_axis)?;
        let padded_starts = b.mul(windows, stride)?;
        Ok(Placement {
            before,
            after: b.sub(padding, before)?,
            starts: b.sub(padded_starts, before)?,
        })
    }

    /// The place of the maximum within each window, in row-major order.
    fn greatest_tap(&self, b: &mut Builder, padded: Value) -> Result<Value> {
        let [height, width] = self.size;
        let mut taps = Vec::new();
        for row in 0..height {
            for column in 0..width {
                taps.push(self.tap(b, padded, row, column)?);
            }
        }

        let stacked = b.pack(&taps, IMAGE_RANK as i64)?;
        let tap_axis = b.int(IMAGE_RANK as i64);
        b.emit(
            Code::ArgMax,
            &[stacked, tap_axis],
            attrs![OUTPUT_TYPE = DType::I32],
        )
    }

    /// The pixel at one place of every window.
    fn tap(&self, b: &mut Builder, padded: Value, row: i64, column: i64) -> Result<Value> {
        let [height, width] = self.size;
        let [stride_h, stride_w] = self.strides;
        // These count back from the end of each axis, so a zero has to be masked.
        let ends = [0, row + 1 - height, column + 1 - width, 0];
        let end_mask = (0..IMAGE_RANK)
            .filter(|&axis| ends[axis] == 0)
            .map(|axis| 1 << axis)
            .sum();

        let begin = b.ints(&[0, row, column, 0]);
        let end = b.ints(&ends);
        let strides = b.ints(&[1, stride_h, stride_w, 1]);
        b.emit(
            Code::StridedSlice,
            &[padded, begin, end, strides],
            attrs![END_MASK = end_mask],
        )
    }

    /// The row-major index in `x` of each maximum, whose image and channel are those of its own place in the result.
    fn flat_position(&self, b: &mut Builder, x: Value, row: Value, column: Value) -> Result<Value> {
        let first_axis = if self.counts_batch { 0 } else { 1 };
        let mut position = b.int(0);
        for axis in first_axis..IMAGE_RANK {
            let extent = b.dim(x, axis as i64)?;
            let coordinate = match axis {
                1 => row,
                2 => column,
                _ => count_along(b, extent, axis)?,
            };
            position = b.mul(position, extent)?;
            position = b.add(position, coordinate)?;
        }
        Ok(position)
    }
}

/// Where the windows lie along one spatial axis.
struct Placement {
    /// The padding at each end.
    before: Value,
    after: Value,
    /// Where each window starts in the unpadded image, shaped to broadcast.
    starts: Value,
}

fn pad_with_lowest(
    b: &mut Builder,
    x: Value,
    vertical: &Placement,
    horizontal: &Placement,
) -> Result<Value> {
    let zero = b.int(0);
    let lowest = b.scalar_like(x, f64::NEG_INFINITY);
    let amounts = [
        [zero, zero],
        [vertical.before, vertical.after],
        [horizontal.before, horizontal.after],
        [zero, zero],
    ];
    let amounts = b.pack(amounts.as_flattened(), 0)?;
    let amounts = b.reshape_to(amounts, &[IMAGE_RANK as i64, 2])?;
    b.apply(Code::Padv2, &[x, amounts, lowest])
}

/// 0, 1, ... along one axis of an image, shaped to broadcast along the others.
fn count_along(b: &mut Builder, extent: Value, axis: usize) -> Result<Value> {
    let numbers = b.iota(extent)?;
    let mut shape = vec![1; IMAGE_RANK - axis];
    shape[0] = -1;
    b.reshape_to(numbers, &shape)
}
