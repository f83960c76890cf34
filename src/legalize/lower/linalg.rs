//! Linear algebra on batches of small matrices, unrolled into one step per column.
//!
//! Each algorithm is an elimination, whose step subtracts the outer product of a column and a row from the whole matrix.
//! That takes a few elementwise ops, however large the batch. Rows and columns keep both their axes, so that they broadcast.
//! Pivots depend on the data, so ARG_MAX finds them and GATHER swaps the rows.

use super::prelude::*;

/// A step takes up to 20 ops.
const MOST_COLUMNS: i64 = 128;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MatrixInverse BatchMatrixInverse", inverse),
        one("MatrixSolve BatchMatrixSolve", solve),
        one(
            "MatrixTriangularSolve BatchMatrixTriangularSolve",
            triangular_solve,
        ),
        one("MatrixDeterminant BatchMatrixDeterminant", determinant),
        several("LogMatrixDeterminant", log_determinant),
        one("Cholesky BatchCholesky", cholesky),
        one("Cross", cross),
    ]
}

/// The number of rows and of columns.
fn square_size(b: &Builder, matrix: Value) -> Result<i64> {
    let [.., rows, columns] = b.dims(matrix)?[..] else {
        bail!("it needs at least two axes")
    };
    let size = rows.merge(columns).context("the matrices must be square")?;
    let size = b.known(size, "the size of the matrices")?;
    if b.dtype(matrix).is_complex() || !(1..=MOST_COLUMNS).contains(&size) {
        unsupported!(
            "tf2lite converts it only for real matrices of 1 to {MOST_COLUMNS} rows, not {}",
            b.ty(matrix)
        );
    }
    Ok(size)
}

fn row(b: &mut Builder, matrix: Value, index: i64) -> Result<Value> {
    let axis = axis_index(-2, b.rank(matrix)?)?;
    b.narrow(matrix, axis, index, 1)
}

fn column(b: &mut Builder, matrix: Value, index: i64) -> Result<Value> {
    let axis = axis_index(-1, b.rank(matrix)?)?;
    b.narrow(matrix, axis, index, 1)
}

fn transposed(b: &mut Builder, matrix: Value) -> Result<Value> {
    let rank = b.rank(matrix)?;
    b.move_axis(matrix, axis_index(-2, rank)?, rank - 1)
}

fn without_first_row_and_column(b: &mut Builder, matrix: Value) -> Result<Value> {
    let rank = b.rank(matrix)?;
    let mut begin = vec![0; rank - 2];
    begin.extend([1, 1]);
    b.slice(matrix, &begin, &vec![-1; rank])
}

/// A column of the numbers of the rows.
fn row_numbers(b: &mut Builder, size: i64) -> Value {
    let numbers: Vec<_> = (0..size).collect();
    b.indices(&[size as usize, 1], &numbers)
}

fn identity(size: usize) -> Tensor {
    let mut entries = vec![0f64; size * size];
    for index in 0..size {
        entries[index * size + index] = 1.0;
    }
    Tensor::from_vec(&[size, size], entries)
}

/// `matrix - column * row`.
fn subtract_outer_product(
    b: &mut Builder,
    matrix: Value,
    column: Value,
    row: Value,
) -> Result<Value> {
    let product = b.mul(column, row)?;
    b.sub(matrix, product)
}

/// The row, at or below `step`, that has the largest entry in column `step`.
fn find_pivot_row(b: &mut Builder, matrix: Value, step: i64) -> Result<Value> {
    let row_axis = b.rank(matrix)? - 2;
    let entries = column(b, matrix, step)?;
    let candidates = b.narrow(entries, row_axis, step, -1)?;
    let magnitudes = b.abs(candidates)?;

    let axis = b.int(row_axis as i64);
    let offset = b.emit(
        Code::ArgMax,
        &[magnitudes, axis],
        attrs![OUTPUT_TYPE = DType::I32],
    )?;
    b.add(offset, step)
}

/// Swaps row `step` with `pivot_row`, which differs from one matrix of the batch to the next. Each has `size` rows.
fn swap_rows(
    b: &mut Builder,
    matrix: Value,
    step: i64,
    pivot_row: Value,
    size: i64,
) -> Result<Value> {
    let numbers: Vec<_> = (0..size).collect();
    let numbers = b.ints(&numbers);
    let is_pivot_row = b.equal(numbers, pivot_row)?;
    let is_step = b.equal(numbers, step)?;
    let sources = b.select(is_pivot_row, step, numbers)?;
    let sources = b.select(is_step, pivot_row, sources)?;

    let batch_rank = b.rank(matrix)? as i64 - 2;
    let options = attrs![AXIS = batch_rank, BATCH_DIMS = batch_rank];
    b.emit(Code::Gather, &[matrix, sources], options)
}

fn solve(b: &mut Builder, n: &Node) -> Result<Value> {
    let [matrix, right_sides] = n.inputs()?;
    gauss_jordan(b, n, matrix, right_sides)
}

fn inverse(b: &mut Builder, n: &Node) -> Result<Value> {
    let matrix = n.input()?;
    let size = square_size(b, matrix)? as usize;
    let identity = identity(size).cast(b.dtype(matrix));
    let identity = b.constant(identity);
    let shape = b.shape(matrix)?;
    let right_sides = b.broadcast_to(identity, shape)?;
    gauss_jordan(b, n, matrix, right_sides)
}

/// Gauss-Jordan elimination with partial pivoting, which turns `[A | B]` into `[I | A⁻¹ B]`.
fn gauss_jordan(b: &mut Builder, n: &Node, mut matrix: Value, right_sides: Value) -> Result<Value> {
    let size = square_size(b, matrix)?;
    if n.flag("adjoint")? {
        matrix = transposed(b, matrix)?;
    }

    let mut system = b.concat(&[matrix, right_sides], -1)?;
    let numbers = row_numbers(b, size);
    for step in 0..size {
        if step + 1 < size {
            let pivot_row = find_pivot_row(b, system, step)?;
            system = swap_rows(b, system, step, pivot_row, size)?;
        }
        system = clear_column(b, system, step, numbers)?;
    }

    let column_axis = b.rank(system)? - 1;
    b.narrow(system, column_axis, size, -1)
}

/// Makes a one of the diagonal entry in column `step`, and zeros of the others.
fn clear_column(b: &mut Builder, system: Value, step: i64, row_numbers: Value) -> Result<Value> {
    let own_row = row(b, system, step)?;
    let entries = column(b, system, step)?;
    let pivot = column(b, own_row, step)?;
    let scaled_row = b.div(own_row, pivot)?;

    let is_own_row = b.equal(row_numbers, step)?;
    let cleared = subtract_outer_product(b, system, entries, scaled_row)?;
    b.select(is_own_row, scaled_row, cleared)
}

fn determinant(b: &mut Builder, n: &Node) -> Result<Value> {
    let factors = determinant_factors(b, n.input()?)?;
    b.reduce(Code::ReduceProd, factors, &[-1], false)
}

fn log_determinant(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let factors = determinant_factors(b, n.input()?)?;
    let signs = b.sign(factors)?;
    let magnitudes = b.abs(factors)?;
    let logs = b.log(magnitudes)?;

    let sign = b.reduce(Code::ReduceProd, signs, &[-1], false)?;
    let log_magnitude = b.reduce(Code::Sum, logs, &[-1], false)?;
    Ok(vec![sign, log_magnitude])
}

/// The pivots of a Gaussian elimination along a last axis, each negated if it took a swap.
fn determinant_factors(b: &mut Builder, mut matrix: Value) -> Result<Value> {
    let mut factors = Vec::new();
    for size in (2..=square_size(b, matrix)?).rev() {
        let pivot_row = find_pivot_row(b, matrix, 0)?;
        let swapped = swap_rows(b, matrix, 0, pivot_row, size)?;
        let first_row = row(b, swapped, 0)?;
        let first_column = column(b, swapped, 0)?;
        let pivot = column(b, first_row, 0)?;
        factors.push(signed_pivot(b, pivot, pivot_row)?);

        // A singular matrix has a determinant too.
        let is_zero = b.equal(pivot, 0.0)?;
        let divisor = b.select(is_zero, 1.0, pivot)?;
        let ratios = b.div(first_column, divisor)?;
        let cleared = subtract_outer_product(b, swapped, ratios, first_row)?;
        matrix = without_first_row_and_column(b, cleared)?;
    }

    factors.push(b.squeeze(matrix, &[-1])?);
    b.concat(&factors, -1)
}

/// Negates a pivot that did not come from the first row.
fn signed_pivot(b: &mut Builder, pivot: Value, pivot_row: Value) -> Result<Value> {
    let pivot = b.squeeze(pivot, &[-1])?;
    let is_swapped = b.not_equal(pivot_row, 0)?;
    let negated = b.neg(pivot)?;
    b.select(is_swapped, negated, pivot)
}

/// Forward or back substitution. Whatever the other triangle holds reaches only rows that are already done.
fn triangular_solve(b: &mut Builder, n: &Node) -> Result<Value> {
    let [mut matrix, mut right_sides] = n.inputs()?;
    let is_adjoint = n.flag("adjoint")?;
    let size = square_size(b, matrix)?;
    let mut is_lower = n.attr_or("lower", true)?;
    if is_adjoint {
        matrix = transposed(b, matrix)?;
        is_lower = !is_lower;
    }

    let mut solution = Vec::new();
    for done in 0..size {
        let step = if is_lower { done } else { size - 1 - done };
        let right_side = row(b, right_sides, step)?;
        let entries = column(b, matrix, step)?;
        let pivot = row(b, entries, step)?;
        let solved = b.div(right_side, pivot)?;
        right_sides = subtract_outer_product(b, right_sides, entries, solved)?;
        solution.push(solved);
    }

    if !is_lower {
        solution.reverse();
    }
    b.concat(&solution, -2)
}

/// Reads only the lower triangle, as TensorFlow does.
fn cholesky(b: &mut Builder, n: &Node) -> Result<Value> {
    let mut rest = n.input()?;
    let size = square_size(b, rest)?;
    let numbers = row_numbers(b, size);

    let mut columns = Vec::new();
    for step in 0..size {
        let entries = column(b, rest, step)?;
        let pivot = row(b, entries, step)?;
        let root = b.sqrt(pivot)?;
        let is_lower = b.greater_equal(numbers, step)?;
        let scaled = b.div(entries, root)?;
        let factor = b.select(is_lower, scaled, 0.0)?;
        columns.push(factor);

        let as_row = transposed(b, factor)?;
        rest = subtract_outer_product(b, rest, factor, as_row)?;
    }
    b.concat(&columns, -1)
}

/// Component `i` is `x[i + 1] * y[i - 1] - x[i - 1] * y[i + 1]`, with indices that wrap around.
fn cross(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, y] = n.inputs()?;
    let next = b.ints(&[1, 2, 0]);
    let previous = b.ints(&[2, 0, 1]);

    let x_next = b.gather(x, next, -1)?;
    let y_previous = b.gather(y, previous, -1)?;
    let added = b.mul(x_next, y_previous)?;

    let x_previous = b.gather(x, previous, -1)?;
    let y_next = b.gather(y, next, -1)?;
    let subtracted = b.mul(x_previous, y_next)?;
    b.sub(added, subtracted)
}
