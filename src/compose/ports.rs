//! The inputs of a model with one entry, as a front end declares them and the options change them.

use crate::ir::Type;
use crate::tensor::{DType, checked_len};
use anyhow::Result;

#[derive(Clone)]
pub struct InputPort {
    pub name: String,
    pub dtype: DType,
    /// -1 is an open size.
    pub sizes: Vec<i64>,
}

impl InputPort {
    pub fn ty(&self) -> Result<Type> {
        let least_shape: Vec<_> = self
            .sizes
            .iter()
            .map(|&size| usize::try_from(size).unwrap_or(1))
            .collect();
        checked_len(&least_shape)?;
        Ok(Type::declared(self.dtype, Some(&self.sizes)))
    }
}

/// The key of the signature of a source that has only one.
pub const SIGNATURE_KEY: &str = "serving_default";
