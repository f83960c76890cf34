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

/// Resolves each of several such axes.
pub fn axis_indices(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| axis_index(axis, rank)).collect()
}

/// NumPy's broadcasting: the shapes align at their last axes, and the shorter one is filled with ones.
pub fn broadcast_dims(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    let aligned = |dims: &[Dim], axis: usize| match axis.checked_sub(rank - dims.len()) {
        Some(index) => dims[index],
        None => Dim::ONE,
    };

    let dims: Option<_> = (0..rank)
        .map(|axis| aligned(a, axis).broadcast(aligned(b, axis)))
        .collect();
    dims.with_context(|| format!("the shapes {a:?} and {b:?} do not broadcast"))
}

/// Whether two extents can be equal at run time.
pub fn may_equal(a: Dim, b: Dim) -> bool {
    a.merge(b).is_some()
}

/// Whether two shapes can be equal at run time.
pub fn shapes_may_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(&a, &b)| may_equal(a, b))
}

/// Whether `part` can be at most `whole` at run time.
pub fn may_fit_into(part: Dim, whole: Dim) -> bool {
    match (part.value(), whole.value()) {
        (Some(part), Some(whole)) => part <= whole,
        _ => true,
    }
}

/// Whether an element of an integer tensor is a known negative number, and so is no extent.
pub fn is_negative(element: Dim) -> bool {
    element.value().is_some_and(|value| value < 0)
}

pub fn without_axis(dims: &[Dim], axis: usize) -> Vec<Dim> {
    [&dims[..axis], &dims[axis + 1..]].concat()
}

/// The extent of each of `parts` equal parts of `dim`.
pub fn split_evenly(dim: Dim, parts: Dim) -> Result<Dim> {
    let quotient = dim.exact_div(parts);
    let are_known = dim.value().is_some() && parts.value().is_some();
    let has_remainder = are_known && quotient.value().is_none();
    ensure!(!has_remainder, "{dim:?} is not a multiple of {parts:?}");
    Ok(quotient)
}

/// A row-major shape seen as `[outer, extent, inner]`, with one of its axes in the middle.
///
/// A *lane* is a line of elements along that axis. They lie `inner` apart.
#[derive(Clone, Copy)]
pub struct AroundAxis {
    pub outer: usize,
    pub extent: usize,
    pub inner: usize,
}

impl AroundAxis {
    pub fn new(shape: &[usize], axis: usize) -> AroundAxis {
        AroundAxis {
            outer: shape[..axis].iter().product(),
            extent: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The flat index of each lane's first element, in row-major order.
    pub fn lane_starts(self) -> impl Iterator<Item = usize> {
        let AroundAxis {
            outer,
            extent,
            inner,
        } = self;
        (0..outer * inner).map(move |lane| lane / inner * extent * inner + lane % inner)
    }
}
