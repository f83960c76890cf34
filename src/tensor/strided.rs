//! Permuting, slicing and broadcasting as strided views.

use super::layout::Layout;
use super::{DType, Data, Tensor};
use bytes::Bytes;
use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};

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

#[derive(Debug)]
pub(super) struct Strided {
    pub base: Tensor,
    pub layout: Layout,
    /// A base that is itself a recipe runs once, not once per chunk.
    base_bytes: Mutex<Option<Bytes>>,
}

impl Tensor {
    pub fn permuted(&self, permutation: &[usize]) -> Tensor {
        self.view(|layout| layout.permuted(permutation))
    }

    /// One span per axis, each within bounds.
    pub fn sliced(&self, spans: &[Span]) -> Tensor {
        self.view(|layout| layout.sliced(spans))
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
        self.view(|layout| layout.broadcast(shape))
    }

    /// A view of a view is a view of the same base.
    fn view(&self, change: impl FnOnce(&Layout) -> Layout) -> Tensor {
        match &self.content.data {
            Data::Strided(view) if view.layout.shape() == self.shape() => {
                view.base.laid_out(change(&view.layout))
            }
            _ => self.laid_out(change(&Layout::dense(&self.shape))),
        }
    }

    /// The elements that `layout` picks, in the simplest form that holds them.
    fn laid_out(&self, layout: Layout) -> Tensor {
        let dtype = self.dtype;
        let shape = layout.shape();
        let len = shape.iter().product::<usize>();
        if dtype == DType::String {
            return self.take(&shape, 1, (0..len).map(|index| layout.position(index)));
        }
        if len == 0 {
            return Tensor::new(dtype, &shape, Data::Stored(Bytes::new()));
        }
        if let Some(element) = self.splat_element() {
            return Tensor::recipe(dtype, &shape, Data::Splat(element.bytes()));
        }

        if layout.is_contiguous() {
            if len == self.len() {
                return self.reshaped(&shape);
            }
            if let Some(bytes) = self.stored() {
                let start = layout.position(0) * dtype.size();
                let part = bytes.slice(start..start + len * dtype.size());
                return Tensor::new(dtype, &shape, Data::Stored(part));
            }
        }

        let view = Strided {
            base: self.clone(),
            layout,
            base_bytes: Mutex::default(),
        };
        Tensor::recipe(dtype, &shape, Data::Strided(view))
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

    pub fn forget_base(&self) {
        self.base_bytes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
    }

    fn base_bytes(&self) -> Cow<'_, Bytes> {
        if let Some(bytes) = self.base.stored() {
            return Cow::Borrowed(bytes);
        }
        let mut kept = self
            .base_bytes
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        Cow::Owned(kept.get_or_insert_with(|| self.base.bytes()).clone())
    }

    fn read_sized<const SIZE: usize>(&self, start: usize, out: &mut [u8]) {
        let source = self.base_bytes();
        let (source, _) = source.as_chunks::<SIZE>();
        let (out, _) = out.as_chunks_mut();
        self.layout.merged().copy(source, start, out);
    }
}
