//! Which input pixels a window covers at each of its positions.

use super::Window;
use crate::ir::{Attrs, Dim, dims_of};
use crate::schema::Padding;
use std::ops::Range;

#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    /// The padding before the first pixel.
    margin: usize,
}

impl Axis {
    const UNIT: Axis = Axis {
        input: 1,
        output: 1,
        size: 1,
        stride: 1,
        dilation: 1,
        margin: 0,
    };

    /// The taps that fall within the input.
    fn taps(&self, position: usize) -> Range<usize> {
        let first_from = |edge: usize| {
            edge.saturating_sub(position * self.stride)
                .div_ceil(self.dilation)
        };
        first_from(self.margin)..first_from(self.margin + self.input).min(self.size)
    }

    fn source(&self, position: usize, tap: usize) -> usize {
        position * self.stride + tap * self.dilation - self.margin
    }
}

/// Depth, height and width; a flat image has a depth of one. Pixels and taps are numbered in row-major order.
pub struct Grid([Axis; 3]);

impl Grid {
    /// `input` and `output` are whole shapes, and `size` has the spatial axes only.
    pub fn new(attrs: &Attrs, input: &[usize], output: &[usize], size: &[usize]) -> Grid {
        let mut axes = [Axis::UNIT; 3];
        for (axis, window) in Window::per_axis(attrs, &dims_of(size))
            .into_iter()
            .enumerate()
        {
            let same = window
                .same_padding(Dim::from(input[axis + 1]))
                .filter(|_| window.padding == Padding::Same);
            axes[3 - size.len() + axis] = Axis {
                input: input[axis + 1],
                output: output[axis + 1],
                size: size[axis],
                stride: window.stride as usize,
                dilation: window.dilation as usize,
                margin: same.map_or(0, |[before, _]| before as usize),
            };
        }
        Grid(axes)
    }

    pub fn taps(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// Whether each output pixel sees just the input pixel at its own place.
    pub fn is_pointwise(&self) -> bool {
        self.0.iter().all(|axis| axis.size == 1 && axis.stride == 1)
    }

    /// Calls `visit` with each tap of the window of an output pixel, and the input pixel under it. Padding is skipped.
    #[inline(always)] // into each instruction set's copy of the caller
    pub fn for_taps(&self, pixel: usize, mut visit: impl FnMut(usize, usize)) {
        let [deep, down, across] = &self.0;
        let (row, x) = (pixel / across.output, pixel % across.output);
        let (plane, y) = (row / down.output, row % down.output);
        let (image, z) = (plane / deep.output, plane % deep.output);
        let (rows, columns) = (down.taps(y), across.taps(x));
        for i in deep.taps(z) {
            for j in rows.clone() {
                let source_row =
                    (image * deep.input + deep.source(z, i)) * down.input + down.source(y, j);
                for k in columns.clone() {
                    visit(
                        (i * down.size + j) * across.size + k,
                        source_row * across.input + across.source(x, k),
                    );
                }
            }
        }
    }
}
