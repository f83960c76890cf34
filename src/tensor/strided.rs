//! Permuting, slicing and broadcasting as strided views, and reading such a view quickly.

use super::transpose::transpose;
use super::{DType, Data, Tensor};
use bytes::Bytes;
use std::sync::OnceLock;

/// The indices `start`, `start + step`, ... of one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: usize,
    pub step: isize,
    pub len: usize,
}

impl Span {
    pub fn run(start: usize, len: usize) -> Span {
        Span {
            start,
            step: 1,
            len,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Layout {
    offset: usize,
    /// Extent and stride, in elements.
    axes: Vec<(usize, isize)>,
}

#[derive(Debug)]
pub(super) struct Strided {
    pub base: Tensor,
    pub layout: Layout,
    /// A base that is itself a recipe runs once, not once per chunk.
    base_bytes: OnceLock<Bytes>,
}

pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().product())
        .collect()
}

impl Tensor {
    pub fn permuted(&self, permutation: &[usize]) -> Tensor {
        self.view(|layout| {
            layout.axes = permutation.iter().map(|&axis| layout.axes[axis]).collect()
        })
    }

    /// One span per axis, each within bounds.
    pub fn sliced(&self, spans: &[Span]) -> Tensor {
        self.view(|layout| {
            for ((extent, stride), span) in layout.axes.iter_mut().zip(spans) {
                layout.offset = layout
                    .offset
                    .wrapping_add_signed(span.start as isize * *stride);
                (*extent, *stride) = (span.len, if span.len > 1 { *stride * span.step } else { 0 });
            }
        })
    }

    /// A slice of one axis.
    pub fn narrowed(&self, axis: usize, span: Span) -> Tensor {
        let mut spans: Vec<_> = self
            .shape
            .iter()
            .map(|&extent| Span::run(0, extent))
            .collect();
        spans[axis] = span;
        self.sliced(&spans)
    }

    /// `shape` must be one that the tensor broadcasts to.
    pub fn broadcast(&self, shape: &[usize]) -> Tensor {
        self.view(|layout| {
            let mut own = layout.axes.iter().rev();
            let stride = |&extent| {
                (
                    extent,
                    own.next()
                        .filter(|axis| axis.0 == extent)
                        .map_or(0, |axis| axis.1),
                )
            };
            let reversed: Vec<_> = shape.iter().rev().map(stride).collect();
            layout.axes = reversed.into_iter().rev().collect();
        })
    }

    fn view(&self, change: impl FnOnce(&mut Layout)) -> Tensor {
        let (base, mut layout) = match &self.content.data {
            Data::Strided(view) if view.layout.shape() == self.shape() => {
                (&view.base, view.layout.clone())
            }
            _ => (self, Layout::dense(&self.shape)),
        };
        change(&mut layout);
        let (dtype, shape) = (self.dtype, layout.shape());
        let len = shape.iter().product::<usize>();
        if dtype == DType::String {
            return base.take(&shape, 1, (0..len).map(|index| layout.position(index)));
        }
        if len == 0 {
            return Tensor::new(dtype, &shape, Data::Stored(Bytes::new()));
        }
        if let Some(element) = self.splat_element() {
            return Tensor::recipe(dtype, &shape, Data::Splat(element.bytes()));
        }
        match (layout.merged().axes.as_slice(), base.stored()) {
            ([(_, 1)], _) if len == base.len() => base.reshaped(&shape),
            ([(_, 1)], Some(bytes)) => {
                let start = layout.offset * dtype.size();
                Tensor::new(
                    dtype,
                    &shape,
                    Data::Stored(bytes.slice(start..start + len * dtype.size())),
                )
            }
            _ => {
                let view = Strided {
                    base: base.clone(),
                    layout,
                    base_bytes: OnceLock::new(),
                };
                Tensor::recipe(dtype, &shape, Data::Strided(view))
            }
        }
    }
}

impl Layout {
    fn dense(shape: &[usize]) -> Layout {
        let strides = row_major_strides(shape)
            .into_iter()
            .map(|stride| stride as isize);
        Layout {
            offset: 0,
            axes: shape.iter().copied().zip(strides).collect(),
        }
    }

    fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    /// The same order of elements with as few axes as possible, and at least one.
    fn merged(&self) -> Layout {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for &(extent, stride) in self.axes.iter().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * extent as isize => {
                    *outer = (outer.0 * extent, stride)
                }
                _ => axes.push((extent, stride)),
            }
        }
        Layout {
            offset: self.offset,
            axes: if axes.is_empty() { vec![(1, 1)] } else { axes },
        }
    }

    /// Where element `index` of the view lies in the base.
    fn position(&self, mut index: usize) -> usize {
        self.axes
            .iter()
            .rev()
            .fold(self.offset, |position, &(extent, stride)| {
                let along = index % extent;
                index /= extent;
                position.wrapping_add_signed(along as isize * stride)
            })
    }

    fn copy<const SIZE: usize>(
        &self,
        source: &[[u8; SIZE]],
        mut index: usize,
        mut out: &mut [[u8; SIZE]],
    ) {
        let (row_len, stride) = self.axes[self.axes.len() - 1];
        let transposed_rows = match self.axes[..] {
            [.., (rows, 1), _] if stride > 1 => rows,
            _ => 0,
        };
        while !out.is_empty() {
            let from = self.position(index);
            let whole_rows = match transposed_rows {
                rows if rows > 0 && index.is_multiple_of(row_len) => {
                    (rows - index / row_len % rows).min(out.len() / row_len)
                }
                _ => 0,
            };
            let len = if whole_rows > 0 {
                whole_rows * row_len
            } else {
                (row_len - index % row_len).min(out.len())
            };
            let (part, rest) = out.split_at_mut(len);
            if whole_rows > 0 {
                transpose(&source[from..], stride as usize, part, row_len);
            } else if stride == 1 {
                part.copy_from_slice(&source[from..][..len]);
            } else {
                (0..)
                    .zip(part)
                    .for_each(|(i, slot)| *slot = source[from.wrapping_add_signed(i * stride)]);
            }
            (index, out) = (index + len, rest);
        }
    }
}

impl Strided {
    pub fn read(&self, start: usize, out: &mut [u8]) {
        match self.base.dtype.size() {
            1 => self.read_sized::<1>(start, out),
            2 => self.read_sized::<2>(start, out),
            4 => self.read_sized::<4>(start, out),
            8 => self.read_sized::<8>(start, out),
            _ => self.read_sized::<16>(start, out),
        }
    }

    fn read_sized<const SIZE: usize>(&self, start: usize, out: &mut [u8]) {
        let source = self.base_bytes.get_or_init(|| self.base.bytes());
        self.layout
            .merged()
            .copy(source.as_chunks::<SIZE>().0, start, out.as_chunks_mut().0);
    }
}
