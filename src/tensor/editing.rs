//! Changes to a tensor that reuse its memory if nothing else holds it. A loop that fills a list is then linear.

use super::{Tensor, row_major_strides};
use crate::budget;
use anyhow::Result;
use bytes::{Bytes, BytesMut};
use std::sync::Arc;

impl Tensor {
    /// `patch` must lie within the tensor when its first element is at `corner`. The dtype must have a fixed size.
    pub fn patched(self, patch: &Tensor, corner: &[usize]) -> Tensor {
        let dtype = self.dtype;
        let shape = self.shape.clone();
        let mut bytes = self.into_editable();

        let patch_strides = row_major_strides(patch.shape());
        let strides = row_major_strides(&shape);
        let row_len = patch.shape().last().map_or(1, |&extent| extent.max(1));
        for first in (0..patch.len()).step_by(row_len) {
            let mut place = 0;
            for axis in 0..shape.len() {
                let index = first / patch_strides[axis] % patch.shape[axis];
                place += (corner[axis] + index) * strides[axis];
            }
            patch.read(
                first,
                &mut bytes[place * dtype.size()..][..row_len * dtype.size()],
            );
        }
        Tensor::computed(dtype, &shape, bytes.freeze())
    }

    /// The elements, followed by those of each of `parts`, as `shape`. The dtype must have a fixed size.
    pub fn extended(self, parts: &[Tensor], shape: &[usize]) -> Result<Tensor> {
        let dtype = self.dtype;
        let mut bytes = self.into_editable();

        // The room doubles when it runs out, so most calls allocate nothing.
        let byte_len = shape.iter().product::<usize>() * dtype.size();
        if bytes.capacity() < byte_len {
            budget::admit_run_bytes(0, byte_len as u64)?;
        }
        for part in parts {
            bytes.extend_from_slice(&part.bytes());
        }
        Ok(Tensor::computed(dtype, shape, bytes.freeze()))
    }

    /// Whether a change would need no copy.
    pub fn is_editable(&self) -> bool {
        Arc::strong_count(&self.content) == 1 && self.stored().is_some_and(Bytes::is_unique)
    }

    fn into_editable(self) -> BytesMut {
        let Some(bytes) = self.stored().cloned() else {
            return self.bytes().into();
        };
        // With the last other handle gone, the conversion takes the memory over. Otherwise it copies.
        drop(self);
        bytes.into()
    }
}
