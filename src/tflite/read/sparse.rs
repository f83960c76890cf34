//! Expands a sparse tensor.
//!
//! The format is that of the tensor algebra compiler (Chou, Kjolstad and Amarasinghe, 2018). The stored elements are the
//! leaves of a tree with one level for each axis, and one more for each axis that is cut into blocks. At a dense level a
//! node has every child. At a compressed one, a table lists the children of each node. Walking the levels in order gives
//! the position of each leaf in the dense tensor.

use crate::schema::slot::dimension_metadata::{ARRAY_INDICES, ARRAY_SEGMENTS, DENSE_SIZE, FORMAT};
use crate::schema::slot::int32_vector::VALUES;
use crate::schema::slot::sparsity_parameters::{BLOCK_MAP, DIM_METADATA, TRAVERSAL_ORDER};
use crate::tensor::{DType, Tensor, row_major_strides};
use crate::tflite::table::Table;
use crate::tflite::union_kind;

/// `None` if the description contradicts itself or the shape.
pub fn densify(sparsity: Table, shape: &[usize], dtype: DType, data: &[u8]) -> Option<Tensor> {
    let order = numbers(sparsity, TRAVERSAL_ORDER)?;
    let levels = sparsity.tables(DIM_METADATA).ok()?;
    let steps = steps(shape, &numbers(sparsity, BLOCK_MAP)?, &order, &levels)?;

    let mut dense = vec![0; shape.iter().product::<usize>() * dtype.size()];
    let mut positions = vec![0];
    for (&level, &axis) in levels.iter().zip(&order) {
        positions = descend(level, &positions, *steps.get(axis)?, dense.len())?;
    }
    for (position, element) in positions.into_iter().zip(data.chunks_exact(dtype.size())) {
        let start = position.checked_mul(element.len())?;
        dense
            .get_mut(start..)?
            .get_mut(..element.len())?
            .copy_from_slice(element);
    }
    Tensor::from_bytes(dtype, shape, dense.into()).ok()
}

/// How far one step moves in the dense tensor: along each axis of whole blocks, then along each axis within a block.
fn steps(
    shape: &[usize],
    blocked_axes: &[usize],
    order: &[usize],
    levels: &[Table],
) -> Option<Vec<usize>> {
    let mut steps = row_major_strides(shape);
    for (index, &axis) in blocked_axes.iter().enumerate() {
        let level = order.iter().position(|&own| own == shape.len() + index)?;
        let block_size = dense_size(*levels.get(level)?)?;
        steps.push(*steps.get(axis)?);
        steps[axis] = steps[axis].checked_mul(block_size)?;
    }
    Some(steps)
}

/// The positions of the children of the nodes at `parents`. There may be no more than `most`.
fn descend(level: Table, parents: &[usize], step: usize, most: usize) -> Option<Vec<usize>> {
    let is_dense = level.scalar(FORMAT, 0u8).ok()? == 0;
    let segments = index_vector(level, ARRAY_SEGMENTS).unwrap_or_default();
    let indices = index_vector(level, ARRAY_INDICES).unwrap_or_default();

    let mut positions = Vec::new();
    for (parent, position) in parents.iter().enumerate() {
        let children = if is_dense {
            0..dense_size(level)?
        } else {
            *segments.get(parent)?..*segments.get(parent + 1)?
        };
        if positions.len() + children.len() > most {
            return None;
        }
        for child in children {
            let index = if is_dense {
                child
            } else {
                *indices.get(child)?
            };
            positions.push(position.checked_add(index.checked_mul(step)?)?);
        }
    }
    Some(positions)
}

fn dense_size(level: Table) -> Option<usize> {
    usize::try_from(level.scalar(DENSE_SIZE, 0i32).ok()?).ok()
}

fn numbers(table: Table, slot: u16) -> Option<Vec<usize>> {
    Some(
        table
            .ints(slot)
            .ok()?
            .into_iter()
            .map(|number| number as usize)
            .collect(),
    )
}

fn index_vector(level: Table, slot: u16) -> Option<Vec<usize>> {
    const INT32: u8 = 1;
    const UINT16: u8 = 2;
    let vector = level.table(slot).ok()??;
    Some(match level.scalar(union_kind(slot), 0u8).ok()? {
        INT32 => vector
            .vector::<u32>(VALUES)
            .ok()?
            .into_iter()
            .map(|index| index as usize)
            .collect(),
        UINT16 => vector
            .vector::<u16>(VALUES)
            .ok()?
            .into_iter()
            .map(usize::from)
            .collect(),
        _ => vector
            .vector::<u8>(VALUES)
            .ok()?
            .into_iter()
            .map(usize::from)
            .collect(),
    })
}
