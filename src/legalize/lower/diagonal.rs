//! Ops on the diagonals of matrices.

mod band;

use super::prelude::*;
use band::{Band, MatrixSize, Position};

/// The number of rows or columns with which MatrixDiagV2 asks for as few as hold the diagonals.
const INFERRED: i64 = -1;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("MatrixDiag", Code::MatrixDiag),
        one("MatrixDiagV2 MatrixDiagV3", matrix_diag),
        direct("MatrixSetDiag", Code::MatrixSetDiag),
        one("MatrixSetDiagV2 MatrixSetDiagV3", matrix_set_diag),
        one("MatrixDiagPart", |b, n| {
            Band::MAIN.read(b, n.input()?, None)
        }),
        one("MatrixDiagPartV2 MatrixDiagPartV3", matrix_diag_part),
        one("MatrixBandPart", band_part),
        one("Diag", diag),
        one("DiagPart", diag_part),
    ]
}

fn matrix_diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let [diagonals, k, rows, columns, padding] = n.inputs()?;
    let band = Band::of(b, n, k)?;
    let width = b.dim(diagonals, -1)?;
    let rows = b.known_int(rows, "the number of rows")?;
    let columns = b.known_int(columns, "the number of columns")?;

    let is_tight = |extent| extent == INFERRED || Some(extent) == b.fact(width).int();
    let is_zero_padded = b.uniform_value(padding) == Some(0.0);
    if band.is_main() && is_tight(rows) && is_tight(columns) && is_zero_padded {
        return b.apply(Code::MatrixDiag, &[diagonals]);
    }

    let smallest = band.smallest_matrix(b, width)?;
    let size = requested_size(b, rows, columns, smallest)?;
    band.write(b, diagonals, padding, size)
}

/// If both extents are to be inferred, the matrix is square.
fn requested_size(
    b: &mut Builder,
    rows: i64,
    columns: i64,
    smallest: MatrixSize,
) -> Result<MatrixSize> {
    if rows == INFERRED && columns == INFERRED {
        let side = b.maximum(smallest.rows, smallest.columns)?;
        return Ok(MatrixSize {
            rows: side,
            columns: side,
        });
    }

    let mut size = smallest;
    if rows != INFERRED {
        size.rows = b.int(rows);
    }
    if columns != INFERRED {
        size.columns = b.int(columns);
    }
    Ok(size)
}

fn matrix_set_diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, diagonals, k] = n.inputs()?;
    let band = Band::of(b, n, k)?;
    let size = MatrixSize::of(b, x)?;
    if band.is_main() {
        return b.apply(Code::MatrixSetDiag, &[x, diagonals]);
    }
    band.write(b, diagonals, x, size)
}

fn matrix_diag_part(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, k, padding] = n.inputs()?;
    Band::of(b, n, k)?.read(b, x, Some(padding))
}

/// Keeps the given numbers of diagonals below and above the main one, and zeroes the rest.
fn band_part(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, below, above] = n.inputs()?;
    let size = MatrixSize::of(b, x)?;
    let Position { row, column } = size.positions(b)?;
    let row = b.cast(row, b.dtype(below))?;
    let column = b.cast(column, b.dtype(below))?;

    let within_below = is_within(b, row, column, below)?;
    let within_above = is_within(b, column, row, above)?;
    let is_kept = match (within_below, within_above) {
        (Some(first), Some(second)) => Some(b.and(first, second)?),
        _ => within_below.or(within_above),
    };

    let zero = b.zero_like(x);
    match is_kept {
        Some(is_kept) => b.select(is_kept, x, zero),
        None => Ok(x),
    }
}

/// Whether `from - to <= limit`, where a negative `limit` sets no bound.
/// `None` if that is known to hold everywhere.
fn is_within(b: &mut Builder, from: Value, to: Value, limit: Value) -> Result<Option<Value>> {
    let limit = match b.fact(limit).int() {
        Some(..0) => return Ok(None),
        Some(_) => limit,
        None => {
            let is_unbounded = b.less(limit, 0)?;
            b.select(is_unbounded, i64::from(i32::MAX), limit)?
        }
    };
    let least = b.sub(from, limit)?;
    Ok(Some(b.less_equal(least, to)?))
}

/// The result has the shape of the operand twice over.
fn diag(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let flat = b.flatten(x)?;
    let shape = b.shape(x)?;
    let matrix = b.apply(Code::MatrixDiag, &[flat])?;
    let doubled_shape = b.concat(&[shape, shape], 0)?;
    b.reshape(matrix, doubled_shape)
}

/// The operand has the shape of the result twice over.
fn diag_part(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let extents = b.dim_values(x)?;
    let result_extents = &extents[..extents.len() / 2];

    let side = b.product(result_extents)?;
    let matrix = b.reshape_by(x, &[side, side])?;
    let diagonal = Band::MAIN.read(b, matrix, None)?;
    b.reshape_by(diagonal, result_extents)
}
