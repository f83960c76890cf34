//! Ops that write a tensor at computed indices.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
