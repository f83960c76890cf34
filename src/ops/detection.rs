//! Non-maximum suppression.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
