//! Ops that resize an image, or move its blocks to the batch.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
