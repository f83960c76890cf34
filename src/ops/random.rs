//! Random numbers.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
