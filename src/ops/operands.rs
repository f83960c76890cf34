//! Checks and readings of operands that the type inference of several families shares.

use super::Site;
use crate::ir::{Dim, Type};
use crate::tensor::DType;
use anyhow::{Result, ensure};
use std::ops::Range;

/// Whether an operand can have exactly one element, at whatever rank.
pub fn may_be_single(s: &Site, operand: usize) -> bool {
    s.ty(operand).count().is_none_or(|count| count == 1)
}

/// Strings and handles cannot be computed with.
pub fn check_numbers(s: &Site) -> Result<()> {
    for ty in s.types() {
        ensure!(ty.dtype.size() > 0, "it needs numbers, but gets {ty}");
    }
    Ok(())
}

pub fn check_scalars(s: &Site, operands: Range<usize>) -> Result<()> {
    for operand in operands {
        s.dims_of_rank::<0>(operand)?;
    }
    Ok(())
}

/// The extent that an operand with one element gives.
pub fn single_extent(s: &Site, operand: usize) -> Result<Dim> {
    Ok(match s.extents(operand)? {
        Some(extents) => extents[0],
        None => Dim::fresh(),
    })
}

/// The type whose shape an operand lists.
pub fn listed_type(s: &Site, operand: usize, dtype: DType) -> Result<Type> {
    Ok(match s.extents(operand)? {
        Some(dims) => Type::new(dtype, dims),
        None => Type::unranked(dtype),
    })
}

/// The dims of an operand that must hold integers, if its rank is known.
pub fn index_dims<'a>(s: &Site<'a>, operand: usize) -> Result<Option<&'a [Dim]>> {
    Ok(s.integer_input(operand)?.ty.dims.as_deref())
}

/// The dtype and the rank of an operand, with every extent unknown.
pub fn same_rank_type(s: &Site, operand: usize) -> Type {
    Type::of_rank(s.dtype(operand), s.rank(operand))
}
