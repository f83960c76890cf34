//! MaxPoolWithArgmax in builtins.

use super::layout::{Border, Layout};
use super::prelude::*;
use crate::ir::Dim;
use crate::ops::Window;
use crate::schema::Padding;

/// Each place in the window costs an op.
const MOST_TAPS: i64 = 1024;

pub struct ArgmaxPool {
    pub size: [i64; 2],
    pub strides: [i64; 2],
    pub padding: Padding,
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
        let ([height, width], [stride_h, stride_w]) = (self.size, self.strides);
        if height * width > MOST_TAPS {
            unsupported!(
                "a window of more than {MOST_TAPS} pixels needs the custom op\npass --allow-custom-ops"
            );
        }
        let options = attrs![
            PADDING = self.padding,
            FILTER_HEIGHT = height,
            FILTER_WIDTH = width,
            STRIDE_H = stride_h,
            STRIDE_W = stride_w
        ];
        let maxima = b.emit(Code::MaxPool2d, &[x], options)?;
        let (down, across) = (self.axis(b, x, maxima, 0)?, self.axis(b, x, maxima, 1)?);
        let (zero, lowest) = (b.int(0), b.scalar_like(x, f64::NEG_INFINITY));
        let amounts = b.pack(
            &[
                zero,
                zero,
                down.before,
                down.after,
                across.before,
                across.after,
                zero,
                zero,
            ],
            0,
        )?;
        let amounts = b.reshape_to(amounts, &[4, 2])?;
        let padded = b.apply(Code::Padv2, &[x, amounts, lowest])?;

        let places = || (0..height).flat_map(|row| (0..width).map(move |column| [row, column]));
        let taps: Vec<_> = places()
            .map(|place| self.tap(b, padded, place))
            .collect::<Result<_>>()?;
        let (stacked, last_axis) = (b.pack(&taps, 4)?, b.int(4));
        let winner = b.emit(
            Code::ArgMax,
            &[stacked, last_axis],
            attrs![OUTPUT_TYPE = DType::I32],
        )?;

        let (row, column) = (b.floor_div(winner, width)?, b.floor_mod(winner, width)?);
        let coordinates = [
            None,
            Some(b.add(row, down.starts)?),
            Some(b.add(column, across.starts)?),
            None,
        ];
        let mut position = zero;
        for (axis, coordinate) in coordinates
            .into_iter()
            .enumerate()
            .skip(usize::from(!self.counts_batch))
        {
            let extent = b.dim(x, axis as i64)?;
            let coordinate = coordinate.map_or_else(|| count_along(b, extent, axis), Ok)?;
            position = b.mul(position, extent)?;
            position = b.add(position, coordinate)?;
        }
        Ok(vec![maxima, position])
    }

    fn axis(&self, b: &mut Builder, x: Value, maxima: Value, axis: usize) -> Result<Axis> {
        let (input, output) = (b.dim(x, axis as i64 + 1)?, b.dim(maxima, axis as i64 + 1)?);
        let covered = b.mul(output, self.strides[axis])?;
        let covered = b.add(covered, self.size[axis] - self.strides[axis])?;
        let missing = b.sub(covered, input)?;
        let total = b.maximum(missing, 0.0)?;
        let before = b.floor_div(total, 2.0)?;
        let steps = count_along(b, output, axis + 1)?;
        let starts = b.mul(steps, self.strides[axis])?;
        Ok(Axis {
            before,
            after: b.sub(total, before)?,
            starts: b.sub(starts, before)?,
        })
    }

    /// The pixel at one place of every window.
    fn tap(&self, b: &mut Builder, padded: Value, [row, column]: [i64; 2]) -> Result<Value> {
        let ends = [0, row + 1 - self.size[0], column + 1 - self.size[1], 0];
        let to_the_end = (0..4)
            .filter(|&axis| ends[axis] == 0)
            .map(|axis| 1 << axis)
            .sum();
        let bounds = [
            [0, row, column, 0],
            ends,
            [1, self.strides[0], self.strides[1], 1],
        ]
        .map(|bound| b.ints(&bound));
        b.emit(
            Code::StridedSlice,
            &[padded, bounds[0], bounds[1], bounds[2]],
            attrs![END_MASK = to_the_end],
        )
    }
}

struct Axis {
    before: Value,
    after: Value,
    /// Where each window starts in the unpadded image, shaped to broadcast.
    starts: Value,
}

/// 0, 1, ... along one axis of an image.
fn count_along(b: &mut Builder, extent: Value, axis: usize) -> Result<Value> {
    let (zero, one) = (b.int(0), b.int(1));
    let range = b.apply(Code::Range, &[zero, extent, one])?;
    b.reshape_to(range, &[vec![-1], vec![1; 3 - axis]].concat())
}
