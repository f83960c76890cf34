//! Normalizations, and ops that rearrange an image.

use super::Site;
use super::row::{Class, Row};
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ALPHA, BETA, BIAS, BLOCK_SIZE, RADIUS};
use crate::tensor::{DType::*, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let along_last = |code| Row::new(code, 1..=1, infer_along_last).dtypes(&[F32]);
    let blocks = |row: Row| {
        row.class(Class::View)
            .dtypes(&[F32, I32, I64, I8, U8])
            .dtype_versions(&[(I8, 2)])
    };
    vec![
        along_last(Code::Softmax).eval(|s| {
            let beta = f64::from(s.attr(BETA));
            map_rows(s, |row| {
                let offset = log_sum_exp(row, beta);
                row.iter_mut()
                    .for_each(|x| *x = libm::exp(*x * beta - offset));
            })
        }),
        along_last(Code::LogSoftmax).eval(|s| {
            map_rows(s, |row| {
                let offset = log_sum_exp(row, 1.0);
                row.iter_mut().for_each(|x| *x -= offset);
            })
        }),
        along_last(Code::L2Normalization).max_rank(4).eval(|s| {
            map_rows(s, |row| {
                let norm = row.iter().map(|x| x * x).sum::<f64>().sqrt().max(1e-6);
                row.iter_mut().for_each(|x| *x /= norm);
            })
        }),
        Row::new(
            Code::LocalResponseNormalization,
            1..=1,
            infer_local_response,
        )
        .dtypes(&[F32])
        .eval(eval_local_response),
        blocks(Row::new(Code::DepthToSpace, 1..=1, infer_depth_to_space)).eval(|s| {
            let (block, out) = (s.attr(BLOCK_SIZE) as usize, s.output_shape()?);
            swap_blocks(
                s,
                [out[0], out[1] / block, out[2] / block, block, block, out[3]],
            )
        }),
        blocks(Row::new(Code::SpaceToDepth, 1..=1, infer_space_to_depth)).eval(|s| {
            let (block, out) = (s.attr(BLOCK_SIZE) as usize, s.output_shape()?);
            swap_blocks(
                s,
                [
                    out[0],
                    out[1],
                    block,
                    out[2],
                    block,
                    out[3] / (block * block),
                ],
            )
        }),
    ]
}

fn infer_along_last(s: &Site) -> Result<Type> {
    ensure!(s.rank(0) != Some(0), "it needs at least one axis");
    Ok(s.ty(0).clone())
}

fn map_rows(s: &Site, f: impl Fn(&mut [f64])) -> Result<Tensor> {
    let x = s.tensor(0);
    if !x.dtype().is_float() {
        unsupported!("it cannot be evaluated for {}", x.dtype());
    }
    let mut values = x.values::<f64>().into_owned();
    values
        .chunks_mut(x.shape()[x.rank() - 1].max(1))
        .for_each(f);
    Ok(Tensor::from_vec(x.shape(), values).cast(x.dtype()))
}

fn log_sum_exp(row: &[f64], beta: f64) -> f64 {
    let most = row
        .iter()
        .fold(f64::NEG_INFINITY, |most, &x| most.max(x * beta));
    most + libm::log(row.iter().map(|&x| libm::exp(x * beta - most)).sum())
}

fn infer_local_response(s: &Site) -> Result<Type> {
    ensure!(s.attr(RADIUS) >= 0, "the radius must not be negative");
    Ok(Type::new(s.dtype(0), s.dims_of_rank::<4>(0)?))
}

fn eval_local_response(s: &Site) -> Result<Tensor> {
    let (radius, [bias, alpha, beta]) = (
        s.attr(RADIUS) as usize,
        [BIAS, ALPHA, BETA].map(|key| f64::from(s.attr(key))),
    );
    map_rows(s, |row| {
        let squares: Vec<_> = row.iter().map(|x| x * x).collect();
        for (index, x) in row.iter_mut().enumerate() {
            let near =
                &squares[index.saturating_sub(radius)..squares.len().min(index + radius + 1)];
            *x *= libm::pow(bias + alpha * near.iter().sum::<f64>(), -beta);
        }
    })
}

fn block_size(s: &Site) -> Result<Dim> {
    ensure!(s.attr(BLOCK_SIZE) > 0, "the block size must be positive");
    Ok(Dim::known(s.attr(BLOCK_SIZE)))
}

pub(super) fn split_evenly(dim: Dim, parts: Dim) -> Result<Dim> {
    let quotient = dim.exact_div(parts);
    ensure!(
        dim.value().and(parts.value()).is_none() || quotient.value().is_some(),
        "{dim:?} is not a multiple of {parts:?}"
    );
    // An unknown divisor may share factors with `dim`, which the symbols cannot express.
    Ok(if parts.value().is_some() {
        quotient
    } else {
        Dim::derived("quotient", &[dim, parts])
    })
}

fn infer_depth_to_space(s: &Site) -> Result<Type> {
    let ([batch, height, width, depth], block) = (s.dims_of_rank(0)?, block_size(s)?);
    Ok(Type::new(
        s.dtype(0),
        [
            batch,
            height.times(block),
            width.times(block),
            split_evenly(depth, block.times(block))?,
        ],
    ))
}

fn infer_space_to_depth(s: &Site) -> Result<Type> {
    let ([batch, height, width, depth], block) = (s.dims_of_rank(0)?, block_size(s)?);
    Ok(Type::new(
        s.dtype(0),
        [
            batch,
            split_evenly(height, block)?,
            split_evenly(width, block)?,
            depth.times(block).times(block),
        ],
    ))
}

/// Both directions exchange the two middle axes of a six-axis view.
fn swap_blocks(s: &Site, view: [usize; 6]) -> Result<Tensor> {
    Ok(s.tensor(0)
        .reshaped(&view)
        .permuted(&[0, 1, 3, 2, 4, 5])
        .reshaped(&s.output_shape()?))
}
