//! Matrix products.

mod product;

pub use product::{Matrix, add_product, floats, multiply, repeated_bias};

use super::roles::{Roles, WeightAxes};
use super::row::{Row, version_if};
use super::shapes::may_equal;
use super::{Site, broadcast_dims};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y, KEEP_NUM_DIMS};
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

// The operands of FULLY_CONNECTED.
const INPUT: usize = 0;
const WEIGHTS: usize = 1;
const BIAS: usize = 2;

// The operands of BATCH_MATMUL.
const LEFT: usize = 0;
const RIGHT: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::FullyConnected, 2..=3, infer_fully_connected)
            .roles(Roles::layer(WeightAxes {
                input: 1,
                channel: 0,
            }))
            .data(0..3)
            .eval(eval_fully_connected)
            .fuses_activation()
            .dtypes(&[F32])
            .version(fully_connected_version),
        Row::new(Code::BatchMatmul, 2..=2, infer_batch_matmul)
            .roles(Roles::product())
            .data(0..2)
            .eval(eval_batch_matmul)
            .dtypes(&[F32])
            .max_rank(5),
    ]
}

fn fully_connected_version(s: &Site) -> u32 {
    if s.arity() == 2 {
        return 6;
    }
    version_if(s.attr(KEEP_NUM_DIMS), 5)
}

fn infer_fully_connected(s: &Site) -> Result<Type> {
    let [units, depth] = s.dims_of_rank(WEIGHTS)?;
    if s.has(BIAS) {
        let [len] = s.dims_of_rank(BIAS)?;
        ensure!(
            may_equal(len, units),
            "the bias does not match {units:?} units"
        );
    }

    let keeps_rank = s.attr(KEEP_NUM_DIMS);
    let leading_dims = match s.dims(INPUT) {
        None if keeps_rank => return Ok(s.ty(INPUT).clone()),
        None => Some(vec![Dim::fresh()]),
        Some(input) if keeps_rank => dims_before(input, depth),
        Some(input) => flattened_rows(input, depth).map(|rows| vec![rows]),
    };
    let Some(mut dims) = leading_dims else {
        bail!(
            "the input {} does not match the weights {}",
            s.ty(INPUT),
            s.ty(WEIGHTS)
        );
    };

    dims.push(units);
    Ok(Type::new(s.dtype(INPUT), dims))
}

/// All dims but the last, if that one can be `depth`.
fn dims_before(input: &[Dim], depth: Dim) -> Option<Vec<Dim>> {
    let (&last, leading) = input.split_last()?;
    may_equal(last, depth).then(|| leading.to_vec())
}

/// How many rows of `depth` elements the input has, if it can be cut into such rows.
fn flattened_rows(input: &[Dim], depth: Dim) -> Option<Dim> {
    if let &[rows, last] = input
        && may_equal(last, depth)
    {
        return Some(rows);
    }

    let total = Dim::product(input);
    if let Some(total) = total.value()
        && let Some(depth) = depth.value()
        && total.checked_rem(depth) != Some(0)
    {
        return None;
    }
    Some(Dim::exact_quotient(input, &[depth]))
}

fn eval_fully_connected(s: &Site) -> Result<Tensor> {
    let x = floats(s.tensor(INPUT))?;
    let weights = floats(s.tensor(WEIGHTS))?;
    let shape = s.output_shape()?;
    let units = s.tensor(WEIGHTS).shape()[0];
    let depth = s.tensor(WEIGHTS).shape()[1];

    let mut out = repeated_bias(s, BIAS)?;
    let x = Matrix::new(&x, out.len() / units.max(1), depth);
    let weights = Matrix::new(&weights, units, depth).transposed();
    multiply(x, weights, &mut out, units);
    Ok(Tensor::from_vec(&shape, out))
}

/// The dims of an operand of BATCH_MATMUL, after the transposition that the op may ask for.
struct Factor<'a> {
    batch: &'a [Dim],
    rows: Dim,
    columns: Dim,
}

impl<'a> Factor<'a> {
    fn new(dims: &'a [Dim], is_transposed: bool) -> Option<Self> {
        let (batch, &[mut rows, mut columns]) = dims.split_last_chunk()?;
        if is_transposed {
            std::mem::swap(&mut rows, &mut columns);
        }
        Some(Factor {
            batch,
            rows,
            columns,
        })
    }
}

fn infer_batch_matmul(s: &Site) -> Result<Type> {
    let mismatch = || format!("{} and {} cannot be multiplied", s.ty(LEFT), s.ty(RIGHT));
    for operand in [LEFT, RIGHT] {
        ensure!(s.rank(operand).is_none_or(|rank| rank >= 2), mismatch());
    }

    let left = s
        .dims(LEFT)
        .and_then(|dims| Factor::new(dims, s.attr(ADJ_X)));
    let right = s
        .dims(RIGHT)
        .and_then(|dims| Factor::new(dims, s.attr(ADJ_Y)));
    let (Some(left), Some(right)) = (left, right) else {
        return Ok(Type::unranked(s.dtype(LEFT)));
    };
    ensure!(may_equal(left.columns, right.rows), mismatch());

    let mut dims = broadcast_dims(left.batch, right.batch)?;
    dims.extend([left.rows, right.columns]);
    Ok(Type::new(s.dtype(LEFT), dims))
}

fn eval_batch_matmul(s: &Site) -> Result<Tensor> {
    let left = floats(s.tensor(LEFT))?;
    let right = floats(s.tensor(RIGHT))?;
    let shape = s.output_shape()?;
    let (batch, &[rows, columns]) = shape.split_last_chunk().expect("a product has two axes");

    let left = broadcast_matrices(&left, s.tensor(LEFT).shape(), batch, s.attr(ADJ_X));
    let right = broadcast_matrices(&right, s.tensor(RIGHT).shape(), batch, s.attr(ADJ_Y));

    let mut out = vec![0.0; shape.iter().product()];
    out.par_chunks_mut((rows * columns).max(1))
        .zip(&left)
        .zip(&right)
        .for_each(|((out, &left), &right)| multiply(left, right, out, columns));
    Ok(Tensor::from_vec(&shape, out))
}

/// The matrix that an operand of `shape` gives to each product of the `batch`.
fn broadcast_matrices<'a>(
    values: &'a [f32],
    shape: &[usize],
    batch: &[usize],
    is_transposed: bool,
) -> Vec<Matrix<'a>> {
    let (own_batch, &[rows, columns]) = shape.split_last_chunk().expect("a factor has two axes");

    // Broadcasting the matrices' numbers copies none of their values.
    let count: usize = own_batch.iter().product();
    let numbers = Tensor::from_vec(own_batch, (0..count as i64).collect()).broadcast(batch);

    let matrix = |&number: &i64| {
        let matrix = Matrix::new(&values[number as usize * rows * columns..], rows, columns);
        if is_transposed {
            matrix.transposed()
        } else {
            matrix
        }
    };
    numbers.values().iter().map(matrix).collect()
}
