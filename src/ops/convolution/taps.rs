//! Which input pixels a window covers at each of its positions.
//!
//! A *tap* is one place in the window. The taps that fall on padding are cut off axis by axis, so no padded copy of the
//! image is made, and the inner loop tests no bounds.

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
    #[inline(always)]
    fn taps(&self, position: usize) -> Range<usize> {
        let start = position * self.stride;
        let last = start + (self.size - 1) * self.dilation;
        if start >= self.margin && last < self.margin + self.input {
            // Most windows are whole, and need no division.
            return 0..self.size;
        }

        let first_tap_from = |edge: usize| edge.saturating_sub(start).div_ceil(self.dilation);
        first_tap_from(self.margin)..first_tap_from(self.margin + self.input).min(self.size)
    }

    /// The input position under a tap.
    fn source(&self, position: usize, tap: usize) -> usize {
        position * self.stride + tap * self.dilation - self.margin
    }
}

/// Depth, height and width; a flat image has a depth of one. Pixels and taps are numbered in row-major order.
pub struct Taps([Axis; 3]);

impl Taps {
    /// `input` and `output` are whole shapes, and `size` has the spatial axes only.
    pub fn new(attrs: &Attrs, input: &[usize], output: &[usize], size: &[usize]) -> Taps {
        let mut axes = [Axis::UNIT; 3];
        let unused = axes.len() - size.len();

        for (axis, window) in Window::per_axis(attrs, &dims_of(size))
            .into_iter()
            .enumerate()
        {
            let extent = input[axis + 1];
            let margin = match window.same_padding(Dim::from(extent)) {
                Some([before, _]) if window.padding == Padding::Same => before as usize,
                _ => 0,
            };
            axes[unused + axis] = Axis {
                input: extent,
                output: output[axis + 1],
                size: size[axis],
                stride: window.stride as usize,
                dilation: window.dilation as usize,
                margin,
            };
        }
        Taps(axes)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// Whether each output pixel sees just the input pixel at its own place.
    pub fn is_pointwise(&self) -> bool {
        self.0.iter().all(|axis| axis.size == 1 && axis.stride == 1)
    }

    /// How many input pixels lie from one tap to the next in its row.
    pub fn spacing(&self) -> usize {
        self.0[2].dilation
    }

    /// Splits `pixels` into stretches of neighbours whose windows have the same taps, each [`Taps::stride`] further on.
    pub fn stretches(&self, mut pixels: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let width = self.0[2];
        let reach = (width.size - 1) * width.dilation;
        let whole_end = (width.margin + width.input)
            .saturating_sub(reach)
            .div_ceil(width.stride)
            .min(width.output);
        std::iter::from_fn(move || {
            let first = pixels.next()?;
            let x = first % width.output;
            if x * width.stride >= width.margin && x < whole_end {
                pixels.start = pixels.end.min(first + whole_end - x);
            }
            Some(first..pixels.start)
        })
    }

    /// How many input pixels lie from one window to the next in its row.
    pub fn stride(&self) -> usize {
        self.0[2].stride
    }

    /// Calls `visit` with each tap of the window of an output pixel, and the input pixel under it. Padding is skipped.
    #[inline(always)] // into each instruction set's copy of the caller
    pub fn for_taps(&self, pixel: usize, mut visit: impl FnMut(usize, usize)) {
        self.for_runs(
            pixel,
            #[inline(always)]
            |tap, source, run| {
                for step in 0..run {
                    visit(tap + step, source + step * self.spacing());
                }
            },
        );
    }

    /// The same for each row of the window: its first tap, the pixel under that, and the number of its taps.
    #[inline(always)]
    pub fn for_runs(&self, pixel: usize, mut visit: impl FnMut(usize, usize, usize)) {
        let [depth, height, width] = &self.0;

        let x = pixel % width.output;
        let row = pixel / width.output;
        let y = row % height.output;
        let plane = row / height.output;
        let z = plane % depth.output;
        let image = plane / depth.output;

        let taps_y = height.taps(y);
        let taps_x = width.taps(x);
        if taps_x.is_empty() {
            return;
        }
        for tap_z in depth.taps(z) {
            let source_plane = image * depth.input + depth.source(z, tap_z);
            for tap_y in taps_y.clone() {
                let tap_row = tap_z * height.size + tap_y;
                let source_row = source_plane * height.input + height.source(y, tap_y);
                let source = source_row * width.input + width.source(x, taps_x.start);
                visit(tap_row * width.size + taps_x.start, source, taps_x.len());
            }
        }
    }
}
