//! Shape arithmetic that several families share.

use crate::ir::Dim;
use anyhow::{Context, Result, ensure};

/// Resolves an axis that may count from the end.
pub fn axis_index(axis: i64, rank: usize) -> Result<usize> {
    let index = if axis < 0 {
        axis.saturating_add(rank as i64)
    } else {
        axis
    };
    ensure!(
        (0..rank as i64).contains(&index),
        "axis {axis} is out of range for rank {rank}"
    );
    Ok(index as usize)
}

pub fn broadcast_dims(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    let at = |dims: &[Dim], axis: usize| {
        (axis + dims.len())
            .checked_sub(rank)
            .map_or(Dim::ONE, |index| dims[index])
    };
    let dims: Option<_> = (0..rank)
        .map(|axis| at(a, axis).broadcast(at(b, axis)))
        .collect();
    dims.with_context(|| format!("the shapes {a:?} and {b:?} do not broadcast"))
}

/// A shape as (elements before `axis`, its extent, elements after it).
pub fn around_axis(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (
        shape[..axis].iter().product(),
        shape[axis],
        shape[axis + 1..].iter().product(),
    )
}
