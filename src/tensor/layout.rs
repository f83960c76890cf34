//! Where the elements of a view lie in its base, and copying them out quickly.
//!
//! The copy goes row by row along the last axis. Where the last two axes are a transposed matrix, as they are for most
//! weights, whole rows go together through [`transpose`].

use super::Span;
use super::transpose::transpose;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Layout {
    offset: usize,
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Axis {
    extent: usize,
    /// In elements.
    stride: isize,
}

pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().product())
        .collect()
}

impl Layout {
    pub fn dense(shape: &[usize]) -> Layout {
        let axis = |(&extent, stride): (&usize, usize)| Axis {
            extent,
            stride: stride as isize,
        };
        let axes = shape
            .iter()
            .zip(row_major_strides(shape))
            .map(axis)
            .collect();
        Layout { offset: 0, axes }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    pub fn permuted(&self, permutation: &[usize]) -> Layout {
        let axes = permutation.iter().map(|&axis| self.axes[axis]).collect();
        Layout {
            offset: self.offset,
            axes,
        }
    }

    pub fn sliced(&self, spans: &[Span]) -> Layout {
        let mut layout = self.clone();
        for (axis, span) in layout.axes.iter_mut().zip(spans) {
            layout.offset = layout
                .offset
                .wrapping_add_signed(span.start as isize * axis.stride);
            axis.extent = span.len;
            axis.stride = if span.len > 1 {
                axis.stride * span.step
            } else {
                0
            };
        }
        layout
    }

    /// An axis that is new, or that grows from 1, has a stride of zero.
    pub fn broadcast(&self, shape: &[usize]) -> Layout {
        let mut axes: Vec<_> = shape
            .iter()
            .map(|&extent| Axis { extent, stride: 0 })
            .collect();
        for (axis, own) in axes.iter_mut().rev().zip(self.axes.iter().rev()) {
            if axis.extent == own.extent {
                axis.stride = own.stride;
            }
        }
        Layout {
            offset: self.offset,
            axes,
        }
    }

    /// The same order of elements with as few axes as possible, and at least one.
    pub fn merged(&self) -> Layout {
        let mut axes: Vec<Axis> = Vec::new();
        for &axis in self.axes.iter().filter(|axis| axis.extent != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.extent as isize => {
                    outer.extent *= axis.extent;
                    outer.stride = axis.stride;
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis {
                extent: 1,
                stride: 1,
            });
        }
        Layout {
            offset: self.offset,
            axes,
        }
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.merged().axes[..], [Axis { stride: 1, .. }])
    }

    /// Where element `index` of the view lies in the base.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for axis in self.axes.iter().rev() {
            let along = index % axis.extent;
            position = position.wrapping_add_signed(along as isize * axis.stride);
            index /= axis.extent;
        }
        position
    }

    /// Fills `out` with the view's elements from `index` on. The layout must have an axis.
    pub fn copy<const SIZE: usize>(
        &self,
        source: &[[u8; SIZE]],
        mut index: usize,
        mut out: &mut [[u8; SIZE]],
    ) {
        let row = self.axes[self.axes.len() - 1];
        while !out.is_empty() {
            let from = self.position(index);
            let rows = self.transposed_rows(index).min(out.len() / row.extent);
            let len = if rows > 0 {
                rows * row.extent
            } else {
                (row.extent - index % row.extent).min(out.len())
            };

            let (part, rest) = out.split_at_mut(len);
            if rows > 0 {
                transpose(&source[from..], row.stride as usize, part, row.extent);
            } else if row.stride == 1 {
                part.copy_from_slice(&source[from..][..len]);
            } else {
                for (step, slot) in (0..).zip(part) {
                    *slot = source[from.wrapping_add_signed(step * row.stride)];
                }
            }
            index += len;
            out = rest;
        }
    }

    /// If element `index` starts a row of a transposed matrix, the number of rows from there to the matrix's end.
    fn transposed_rows(&self, index: usize) -> usize {
        let [.., column, row] = self.axes[..] else {
            return 0;
        };
        let is_transposed = column.stride == 1 && row.stride > 1;
        if !is_transposed || !index.is_multiple_of(row.extent) {
            return 0;
        }
        column.extent - index / row.extent % column.extent
    }
}
