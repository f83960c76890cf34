//! Linear algebra on batches of small matrices, unrolled into one step per column.

use super::prelude::*;

/// A step takes up to 20 ops.
const MOST_COLUMNS: i64 = 128;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MatrixInverse BatchMatrixInverse", inverse),
        one("MatrixSolve BatchMatrixSolve", |b, n| {
            let [matrix, sides] = n.inputs()?;
            solve(b, n, matrix, sides)
        }),
        one(
            "MatrixTriangularSolve BatchMatrixTriangularSolve",
            triangular_solve,
        ),
        one("MatrixDeterminant BatchMatrixDeterminant", |b, n| {
            let factors = determinant_factors(b, n.input()?)?;
            b.reduce(Code::ReduceProd, factors, &[-1], false)
        }),
        several("LogMatrixDeterminant", log_determinant),
        one("Cholesky BatchCholesky", cholesky),
        one("Cross", cross),
    ]
}

/// The number of rows and of columns.
fn order(b: &Builder, matrix: Value) -> Result<i64> {
    let [.., rows, columns] = b.dims(matrix)?[..] else {
        bail!("it needs at least two axes")
    };
    let size = b.known(
        rows.merge(columns).context("the matrices must be square")?,
        "the size of the matrices",
    )?;
    if b.dtype(matrix).is_complex() || !(1..=MOST_COLUMNS).contains(&size) {
        unsupported!(
            "tf2lite converts it only for real matrices of 1 to {MOST_COLUMNS} rows, not {}",
            b.ty(matrix)
        );
    }
    Ok(size)
}

fn row(b: &mut Builder, matrix: Value, index: i64) -> Result<Value> {
    b.narrow(matrix, axis_index(-2, b.rank(matrix)?)?, index, 1)
}

fn column(b: &mut Builder, matrix: Value, index: i64) -> Result<Value> {
    b.narrow(matrix, axis_index(-1, b.rank(matrix)?)?, index, 1)
}

fn transposed(b: &mut Builder, matrix: Value) -> Result<Value> {
    let rank = b.rank(matrix)?;
    b.move_axis(matrix, axis_index(-2, rank)?, rank - 1)
}

/// A column of the numbers of the rows.
fn row_numbers(b: &mut Builder, size: i64) -> Value {
    b.indices(&[size as usize, 1], &(0..size).collect::<Vec<_>>())
}

/// `matrix - column * row`.
fn less_outer_product(b: &mut Builder, matrix: Value, column: Value, row: Value) -> Result<Value> {
    let product = b.mul(column, row)?;
    b.sub(matrix, product)
}

/// Swaps row `step` with the one at or below it that has the largest entry in that column. Also tells which that was.
fn raise_pivot(b: &mut Builder, matrix: Value, step: i64, size: i64) -> Result<(Value, Value)> {
    let (rank, entries) = (b.rank(matrix)?, column(b, matrix, step)?);
    let candidates = b.narrow(entries, rank - 2, step, -1)?;
    let operands = [b.abs(candidates)?, b.int(rank as i64 - 2)];
    let offset = b.emit(Code::ArgMax, &operands, attrs![OUTPUT_TYPE = DType::I32])?;
    let (best, numbers) = (b.add(offset, step)?, b.ints(&(0..size).collect::<Vec<_>>()));
    let (is_best, is_step) = (b.equal(numbers, best)?, b.equal(numbers, step)?);
    let sources = b.select(is_best, step, numbers)?;
    let sources = b.select(is_step, best, sources)?;
    let batch = rank as i64 - 2;
    Ok((
        b.emit(
            Code::Gather,
            &[matrix, sources],
            attrs![AXIS = batch, BATCH_DIMS = batch],
        )?,
        best,
    ))
}

/// Gauss-Jordan elimination with partial pivoting, which turns `[A | B]` into `[I | A⁻¹ B]`.
fn solve(b: &mut Builder, n: &Node, matrix: Value, sides: Value) -> Result<Value> {
    let size = order(b, matrix)?;
    let matrix = if n.flag("adjoint")? {
        transposed(b, matrix)?
    } else {
        matrix
    };
    let (mut system, numbers) = (b.concat(&[matrix, sides], -1)?, row_numbers(b, size));
    for step in 0..size {
        if step + 1 < size {
            system = raise_pivot(b, system, step, size)?.0;
        }
        let (top, entries) = (row(b, system, step)?, column(b, system, step)?);
        let pivot = column(b, top, step)?;
        let (scaled, is_step) = (b.div(top, pivot)?, b.equal(numbers, step)?);
        let cleared = less_outer_product(b, system, entries, scaled)?;
        system = b.select(is_step, scaled, cleared)?;
    }
    b.narrow(system, b.rank(system)? - 1, size, -1)
}

fn inverse(b: &mut Builder, n: &Node) -> Result<Value> {
    let matrix = n.input()?;
    let size = order(b, matrix)? as usize;
    let entries = (0..size * size).map(|index| f64::from(index % (size + 1) == 0));
    let identity = Tensor::from_vec(&[size, size], entries.collect()).cast(b.dtype(matrix));
    let (identity, shape) = (b.constant(identity), b.shape(matrix)?);
    let sides = b.broadcast_to(identity, shape)?;
    solve(b, n, matrix, sides)
}

/// The pivots along a last axis, each negated if it took a swap.
fn determinant_factors(b: &mut Builder, mut matrix: Value) -> Result<Value> {
    let mut factors = Vec::new();
    for size in (2..=order(b, matrix)?).rev() {
        let (raised, best) = raise_pivot(b, matrix, 0, size)?;
        let (top, entries) = (row(b, raised, 0)?, column(b, raised, 0)?);
        let pivot = column(b, top, 0)?;
        let (factor, is_swapped) = (b.squeeze(pivot, &[-1])?, b.not_equal(best, 0)?);
        let negated = b.neg(factor)?;
        factors.push(b.select(is_swapped, negated, factor)?);
        // A singular matrix has a determinant too.
        let is_zero = b.equal(pivot, 0.0)?;
        let divisor = b.select(is_zero, 1.0, pivot)?;
        let ratios = b.div(entries, divisor)?;
        let (cleared, rank) = (less_outer_product(b, raised, ratios, top)?, b.rank(raised)?);
        matrix = b.slice(
            cleared,
            &[vec![0; rank - 2], vec![1, 1]].concat(),
            &vec![-1; rank],
        )?;
    }
    factors.push(b.squeeze(matrix, &[-1])?);
    b.concat(&factors, -1)
}

fn log_determinant(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let factors = determinant_factors(b, n.input()?)?;
    let (signs, sizes) = (b.sign(factors)?, b.abs(factors)?);
    let logs = b.log(sizes)?;
    Ok(vec![
        b.reduce(Code::ReduceProd, signs, &[-1], false)?,
        b.reduce(Code::Sum, logs, &[-1], false)?,
    ])
}

/// Substitution. Whatever the other triangle holds reaches only rows that are already done.
fn triangular_solve(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([matrix, mut sides], is_adjoint) = (n.inputs()?, n.flag("adjoint")?);
    let (size, is_lower) = (order(b, matrix)?, n.attr_or("lower", true)? != is_adjoint);
    let matrix = if is_adjoint {
        transposed(b, matrix)?
    } else {
        matrix
    };
    let mut solution = vec![sides; size as usize];
    for step in (0..size).map(|done| if is_lower { done } else { size - 1 - done }) {
        let (side, entries) = (row(b, sides, step)?, column(b, matrix, step)?);
        let pivot = row(b, entries, step)?;
        solution[step as usize] = b.div(side, pivot)?;
        sides = less_outer_product(b, sides, entries, solution[step as usize])?;
    }
    b.concat(&solution, -2)
}

/// Reads only the lower triangle, as TensorFlow does.
fn cholesky(b: &mut Builder, n: &Node) -> Result<Value> {
    let (mut rest, size) = (n.input()?, order(b, n.input()?)?);
    let (numbers, mut columns) = (row_numbers(b, size), Vec::new());
    for step in 0..size {
        let entries = column(b, rest, step)?;
        let pivot = row(b, entries, step)?;
        let (root, is_lower) = (b.sqrt(pivot)?, b.greater_equal(numbers, step)?);
        let scaled = b.div(entries, root)?;
        let factor = b.select(is_lower, scaled, 0.0)?;
        let as_row = transposed(b, factor)?;
        rest = less_outer_product(b, rest, factor, as_row)?;
        columns.push(factor);
    }
    b.concat(&columns, -1)
}

fn cross(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, y], next, previous) = (n.inputs()?, b.ints(&[1, 2, 0]), b.ints(&[2, 0, 1]));
    let mut term = |of_x, of_y| {
        let (x, y) = (b.gather(x, of_x, -1)?, b.gather(y, of_y, -1)?);
        b.mul(x, y)
    };
    let (added, subtracted) = (term(next, previous)?, term(previous, next)?);
    b.sub(added, subtracted)
}
