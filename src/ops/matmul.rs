//! Matrix products.

mod product;

pub(super) use product::{Matrix, floats, multiply, repeated_bias};

use super::row::{Row, version_if};
use super::{Site, broadcast_dims};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y, KEEP_NUM_DIMS};
use crate::tensor::{DType::*, Tensor};
use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::FullyConnected, 2..=3, infer_fully_connected)
            .data(0..3)
            .eval(eval_fully_connected)
            .fuses_activation()
            .dtypes(&[F32])
            .version(|s| version_if(s.arity() == 2, 6).max(version_if(s.attr(KEEP_NUM_DIMS), 5))),
        Row::new(Code::BatchMatmul, 2..=2, infer_batch_matmul)
            .data(0..2)
            .eval(eval_batch_matmul)
            .dtypes(&[F32])
            .max_rank(5),
    ]
}

fn infer_fully_connected(s: &Site) -> Result<Type> {
    let [units, depth] = s.dims_of_rank(1)?;
    ensure!(
        !s.has(2) || s.dims_of_rank::<1>(2)?[0].merge(units).is_some(),
        "the bias does not match {units:?} units"
    );
    let rows = match (s.dims(0), s.attr(KEEP_NUM_DIMS)) {
        (None, true) => return Ok(s.ty(0).clone()),
        (None, false) => vec![Dim::fresh()],
        (Some([rows @ .., last]), true) if last.merge(depth).is_some() => rows.to_vec(),
        (Some(&[rows, last]), false) if last.value().is_none() || last.merge(depth).is_some() => {
            vec![rows]
        }
        (Some(dims), false) if divides(depth, Dim::product(dims)) => {
            vec![Dim::product(dims).exact_div(depth)]
        }
        _ => bail!(
            "the input {} does not match the weights {}",
            s.ty(0),
            s.ty(1)
        ),
    };
    Ok(Type::new(s.dtype(0), [rows, vec![units]].concat()))
}

fn divides(divisor: Dim, total: Dim) -> bool {
    total
        .value()
        .zip(divisor.value())
        .is_none_or(|(total, divisor)| total.checked_rem(divisor) == Some(0))
}

fn infer_batch_matmul(s: &Site) -> Result<Type> {
    let misfit = || format!("{} and {} cannot be multiplied", s.ty(0), s.ty(1));
    ensure!(
        (0..2).all(|operand| s.dims(operand).is_none_or(|dims| dims.len() >= 2)),
        misfit()
    );
    let (Some(x), Some(y)) = (s.dims(0), s.dims(1)) else {
        return Ok(Type::unranked(s.dtype(0)));
    };
    let ([x_batch @ .., a, b], [y_batch @ .., c, d]) = (x, y) else {
        bail!(misfit())
    };
    let (rows, x_depth) = if s.attr(ADJ_X) { (*b, *a) } else { (*a, *b) };
    let (y_depth, columns) = if s.attr(ADJ_Y) { (*d, *c) } else { (*c, *d) };
    ensure!(x_depth.merge(y_depth).is_some(), misfit());
    Ok(Type::new(
        s.dtype(0),
        [broadcast_dims(x_batch, y_batch)?, vec![rows, columns]].concat(),
    ))
}

fn eval_fully_connected(s: &Site) -> Result<Tensor> {
    let (x, weights, shape) = (
        floats(s.tensor(0))?,
        floats(s.tensor(1))?,
        s.output_shape()?,
    );
    let (units, depth) = (s.tensor(1).shape()[0], s.tensor(1).shape()[1]);
    let mut out = repeated_bias(s, 2)?;
    let rows = out.len() / units.max(1);
    multiply(
        Matrix::new(&x, rows, depth),
        Matrix::new(&weights, units, depth).transposed(),
        &mut out,
        units,
    );
    Ok(Tensor::from_vec(&shape, out))
}

fn eval_batch_matmul(s: &Site) -> Result<Tensor> {
    let (values, shape) = (
        [floats(s.tensor(0))?, floats(s.tensor(1))?],
        s.output_shape()?,
    );
    let (batch, [rows, columns]) = shape.split_last_chunk().expect("a product has two axes");
    let matrices = [(0, s.attr(ADJ_X)), (1, s.attr(ADJ_Y))].map(|(operand, is_transposed)| {
        let (own, &[rows, columns]) = s
            .tensor(operand)
            .shape()
            .split_last_chunk()
            .expect("a factor has two axes");
        let numbers = Tensor::from_vec(own, (0..own.iter().product::<usize>() as i64).collect())
            .broadcast(batch);
        let matrix = |&number: &i64| {
            let matrix = Matrix::new(
                &values[operand][number as usize * rows * columns..],
                rows,
                columns,
            );
            if is_transposed {
                matrix.transposed()
            } else {
                matrix
            }
        };
        numbers.values().iter().map(matrix).collect::<Vec<_>>()
    });
    let mut out = vec![0.0; shape.iter().product()];
    let products = out
        .par_chunks_mut((rows * columns).max(1))
        .zip(&matrices[0])
        .zip(&matrices[1]);
    products.for_each(|((out, &x), &y)| multiply(x, y, out, *columns));
    Ok(Tensor::from_vec(&shape, out))
}
