//! Complex numbers and Fourier transforms.

use super::row::Row;

pub fn rows() -> Vec<Row> {
    Vec::new()
}
