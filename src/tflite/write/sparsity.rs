//! Describes a sparse tensor: a level for each axis, and one more for the elements of a block.

use super::{Table, Writer, table};
use crate::schema::slot::dimension_metadata::{ARRAY_INDICES, ARRAY_SEGMENTS, DENSE_SIZE, FORMAT};
use crate::schema::slot::int32_vector::VALUES;
use crate::schema::slot::sparsity_parameters::{BLOCK_MAP, DIM_METADATA, TRAVERSAL_ORDER};
use crate::tflite::sparse::{Sparse, index_size};
use crate::tflite::union_kind;

const COMPRESSED: u8 = 1;
/// The kinds of a vector of indices.
const INT32: u8 = 1;
const UINT16: u8 = 2;
const UINT8: u8 = 3;

impl Writer {
    pub(super) fn sparsity(&mut self, sparse: &Sparse, shape: &[usize], block_len: usize) -> Table {
        let last_axis = shape.len() - 1;
        let mut levels: Vec<_> = shape[..last_axis]
            .iter()
            .map(|&size| self.dense_level(size))
            .collect();
        levels.push(self.compressed_level(sparse));
        let mut blocked_axes = Vec::new();
        if block_len > 1 {
            levels.push(self.dense_level(block_len));
            blocked_axes.push(last_axis as i32);
        }

        let order = self.out.create_vector_from_iter(0..levels.len() as i32);
        let blocked_axes = self.out.create_vector(&blocked_axes);
        let levels = self.out.create_vector(&levels);
        table(&mut self.out, |out| {
            out.push_slot_always(TRAVERSAL_ORDER, order);
            out.push_slot_always(BLOCK_MAP, blocked_axes);
            out.push_slot_always(DIM_METADATA, levels);
        })
    }

    fn dense_level(&mut self, size: usize) -> Table {
        table(&mut self.out, |out| {
            out.push_slot_always(DENSE_SIZE, size as i32)
        })
    }

    fn compressed_level(&mut self, sparse: &Sparse) -> Table {
        let vectors = [
            (ARRAY_SEGMENTS, self.index_vector(&sparse.row_starts)),
            (ARRAY_INDICES, self.index_vector(&sparse.places)),
        ];
        table(&mut self.out, |out| {
            for (slot, (kind, vector)) in vectors {
                out.push_slot_always(slot, vector);
                out.push_slot_always(union_kind(slot), kind);
            }
            out.push_slot_always(FORMAT, COMPRESSED);
        })
    }

    /// In the narrowest type that holds the numbers.
    fn index_vector(&mut self, numbers: &[u32]) -> (u8, Table) {
        let out = &mut self.out;
        let each = numbers.iter();
        let (kind, values) = match index_size(numbers) {
            1 => (
                UINT8,
                out.create_vector_from_iter(each.map(|&own| own as u8))
                    .as_union_value(),
            ),
            2 => (
                UINT16,
                out.create_vector_from_iter(each.map(|&own| own as u16))
                    .as_union_value(),
            ),
            _ => (INT32, out.create_vector(numbers).as_union_value()),
        };
        (kind, table(out, |out| out.push_slot_always(VALUES, values)))
    }
}
