//! Ops that find elements: extremes, non-zeros and distinct values.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
