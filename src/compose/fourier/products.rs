//! The spectrum of a real signal by dense layers alone, with small matrices.
//!
//! A long signal is a grid, read row by row. One product transforms its columns. What is left for each of their
//! frequencies, the twiddle factors and a transform of the rows, is a second product (Cooley and Tukey, 1965).

use super::axis::{Parts, apply_matrix, dft_matrix, map_parts};
use crate::compose::prelude::*;

/// The two matrices of a longer transform would pass 17 kB of flash.
const LONGEST_BY_MATRIX: usize = 64;

/// `signals` has a row of `len` numbers for each, and `len` is a power of two.
pub fn half_spectrum_by_products(b: &mut Builder, signals: Value, len: usize) -> Result<Parts> {
    let dtype = b.dtype(signals);
    let bin_count = len / 2 + 1;
    if len <= LONGEST_BY_MATRIX {
        let matrix = dft_matrix(b, dtype, [bin_count, len], len)?;
        return map_parts(matrix, |part| apply_matrix(b, signals, part));
    }

    let rows = 1 << (len.ilog2() / 2);
    let columns = len / rows;
    let grid = b.reshape_to(signals, &[-1, rows as i64, columns as i64])?;
    let by_column = b.transpose(grid, &[0, 2, 1])?;
    let matrix = dft_matrix(b, dtype, [rows, rows], rows)?;
    let transformed = map_parts(matrix, |part| apply_matrix(b, by_column, part))?;
    let by_frequency = map_parts(transformed, |part| b.transpose(part, &[0, 2, 1]))?;
    let twiddles = dft_matrix(b, dtype, [rows, columns], len)?;
    let turned = b.multiply_parts(by_frequency, twiddles, |b, x, y| b.mul(x, y))?;

    // The frequencies count down the columns, so only half of those are needed.
    let kept = columns / 2 + 1;
    let matrix = dft_matrix(b, dtype, [kept, columns], columns)?;
    let spectrum = b.multiply_parts(turned, matrix, apply_matrix)?;
    map_parts(spectrum, |part| {
        let in_order = b.transpose(part, &[0, 2, 1])?;
        let flat = b.reshape_to(in_order, &[-1, (kept * rows) as i64])?;
        b.narrow(flat, 1, 0, bin_count as i64)
    })
}
