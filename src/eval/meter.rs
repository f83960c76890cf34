//! Counts what one run of a model has taken of its budget.

use crate::budget;
use crate::tensor::{Tensor, checked_len};
use anyhow::Result;

/// A step is about a microsecond, and a kernel that is not vectorized takes some nanoseconds for each operation.
const OPERATIONS_PER_STEP: u64 = 128;

#[derive(Clone, Default)]
pub struct Meter {
    steps: u64,
}

impl Meter {
    pub fn spend(&mut self, steps: u64) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        budget::admit_run_steps(self.steps)
    }

    /// Comes before a kernel without a row makes a tensor of `T`, with that many operations for each element. Returns the
    /// number of elements.
    pub fn admit<T>(&mut self, shape: &[usize], operations: usize) -> Result<usize> {
        let len = checked_len(shape)?;
        budget::admit_run_bytes(0, len as u64 * size_of::<T>() as u64)?;
        self.spend((len as u64).saturating_mul(operations as u64) / OPERATIONS_PER_STEP)?;
        Ok(len)
    }
}

/// Comes before a kernel without a row reads its operands, since a few bytes may describe a huge constant.
pub fn admit_operands(operands: &[Option<Tensor>]) -> Result<()> {
    let recipes = operands
        .iter()
        .flatten()
        .filter(|own| own.stored().is_none());
    budget::admit_run_bytes(0, recipes.map(|recipe| recipe.byte_len() as u64).sum())
}
