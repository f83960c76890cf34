//! Ops that write a tensor at computed indices.

mod accumulate;
mod overwrite;

use super::row::Row;

pub fn rows() -> Vec<Row> {
    let mut rows = accumulate::rows();
    rows.extend(overwrite::rows());
    rows
}

pub use overwrite::updated_slice;
