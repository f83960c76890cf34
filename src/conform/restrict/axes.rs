//! Arithmetic on known shapes. Many remedies view a tensor on three axes, which every platform takes.

use super::sizes;
use crate::ir::Value;
use crate::ops::Builder;
use anyhow::{Context, Result};

/// The sizes of a value of rank `N`.
pub fn sizes_of_rank<const N: usize>(b: &Builder, value: Value) -> Result<[i64; N]> {
    let sizes = sizes(b, value)?.try_into();
    sizes.ok().context("an operand has another rank")
}

/// The number of elements in a shape.
pub fn volume(shape: &[i64]) -> i64 {
    shape.iter().product()
}

/// The shape with the axes before `axis` merged into one, and likewise those after it.
pub fn around_axis(shape: &[i64], axis: usize) -> [i64; 3] {
    [
        volume(&shape[..axis]),
        shape[axis],
        volume(&shape[axis + 1..]),
    ]
}

/// The constant 0, 1, ... of length `len`, along one of three axes.
pub fn numbers_along(b: &mut Builder, axis: usize, len: i64) -> Result<Value> {
    let mut shape = [1; 3];
    shape[axis] = len;
    b.listed_indices(&shape, |number| number)
}
