//! Normalizations, and ops that move an image's pixels into its channels or back.

use super::Site;
use super::row::{Class, Row};
use super::shapes::split_evenly;
use crate::error::unsupported;
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::schema::keys::{ALPHA, BETA, BIAS, BLOCK_SIZE, RADIUS};
use crate::tensor::DType::*;
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

/// The least norm that L2_NORMALIZATION divides by.
const L2_EPSILON: f64 = 1e-6;

pub fn rows() -> Vec<Row> {
    vec![
        along_last_axis(Code::Softmax).eval(eval_softmax),
        along_last_axis(Code::LogSoftmax).eval(eval_log_softmax),
        along_last_axis(Code::L2Normalization)
            .max_rank(4)
            .eval(eval_l2_normalization),
        Row::new(
            Code::LocalResponseNormalization,
            1..=1,
            infer_local_response,
        )
        .dtypes(&[F32])
        .eval(eval_local_response),
        block_move(Code::DepthToSpace, infer_depth_to_space).eval(eval_depth_to_space),
        block_move(Code::SpaceToDepth, infer_space_to_depth).eval(eval_space_to_depth),
    ]
}

fn along_last_axis(code: Code) -> Row {
    Row::new(code, 1..=1, infer_along_last_axis).dtypes(&[F32])
}

fn block_move(code: Code, infer: fn(&Site) -> Result<Type>) -> Row {
    Row::new(code, 1..=1, infer)
        .class(Class::View)
        .dtypes(&[F32, I32, I64, I8, U8])
        .dtype_versions(&[(I8, 2)])
}

fn infer_along_last_axis(s: &Site) -> Result<Type> {
    ensure!(s.rank(0) != Some(0), "it needs at least one axis");
    Ok(s.ty(0).clone())
}

/// Lets `f` change each row along the last axis, in float64.
fn map_rows(s: &Site, f: impl Fn(&mut [f64])) -> Result<Tensor> {
    let x = s.tensor(0);
    if !x.dtype().is_float() {
        unsupported!("it cannot be evaluated for {}", x.dtype());
    }

    let row_len = x.shape()[x.rank() - 1];
    let mut values = x.values::<f64>().into_owned();
    for row in values.chunks_mut(row_len.max(1)) {
        f(row);
    }
    Ok(Tensor::from_vec(x.shape(), values).cast(x.dtype()))
}

fn eval_softmax(s: &Site) -> Result<Tensor> {
    let beta = f64::from(s.attr(BETA));
    map_rows(s, |row| {
        let offset = log_sum_exp(row, beta);
        for x in row {
            *x = libm::exp(*x * beta - offset);
        }
    })
}

fn eval_log_softmax(s: &Site) -> Result<Tensor> {
    map_rows(s, |row| {
        let offset = log_sum_exp(row, 1.0);
        for x in row {
            *x -= offset;
        }
    })
}

/// Of the row times `beta`. The largest term is taken out first, so that no `exp` overflows.
fn log_sum_exp(row: &[f64], beta: f64) -> f64 {
    let largest = row
        .iter()
        .fold(f64::NEG_INFINITY, |largest, &x| largest.max(x * beta));
    let sum = row.iter().map(|&x| libm::exp(x * beta - largest)).sum();
    largest + libm::log(sum)
}

fn eval_l2_normalization(s: &Site) -> Result<Tensor> {
    map_rows(s, |row| {
        let sum_of_squares: f64 = row.iter().map(|x| x * x).sum();
        let norm = sum_of_squares.sqrt().max(L2_EPSILON);
        for x in row {
            *x /= norm;
        }
    })
}

fn infer_local_response(s: &Site) -> Result<Type> {
    ensure!(s.attr(RADIUS) >= 0, "the radius must not be negative");
    Ok(Type::new(s.dtype(0), s.dims_of_rank::<4>(0)?))
}

fn eval_local_response(s: &Site) -> Result<Tensor> {
    let radius = s.attr(RADIUS) as usize;
    let bias = f64::from(s.attr(BIAS));
    let alpha = f64::from(s.attr(ALPHA));
    let beta = f64::from(s.attr(BETA));

    map_rows(s, |row| {
        let squares: Vec<_> = row.iter().map(|x| x * x).collect();
        for (channel, x) in row.iter_mut().enumerate() {
            let start = channel.saturating_sub(radius);
            let end = squares.len().min(channel + radius + 1);
            let sum: f64 = squares[start..end].iter().sum();
            *x *= libm::pow(bias + alpha * sum, -beta);
        }
    })
}

fn block_size(s: &Site) -> Result<Dim> {
    ensure!(s.attr(BLOCK_SIZE) > 0, "the block size must be positive");
    Ok(Dim::known(s.attr(BLOCK_SIZE)))
}

fn infer_depth_to_space(s: &Site) -> Result<Type> {
    let [batch, height, width, depth] = s.dims_of_rank(0)?;
    let block = block_size(s)?;

    let depth = split_evenly(depth, block.times(block))?;
    let dims = [batch, height.times(block), width.times(block), depth];
    Ok(Type::new(s.dtype(0), dims))
}

fn infer_space_to_depth(s: &Site) -> Result<Type> {
    let [batch, height, width, depth] = s.dims_of_rank(0)?;
    let block = block_size(s)?;

    let height = split_evenly(height, block)?;
    let width = split_evenly(width, block)?;
    let dims = [batch, height, width, depth.times(block).times(block)];
    Ok(Type::new(s.dtype(0), dims))
}

fn eval_depth_to_space(s: &Site) -> Result<Tensor> {
    let block = s.attr(BLOCK_SIZE) as usize;
    let [batch, height, width, depth] = image_shape(s);
    swap_middle_axes(
        s,
        [batch, height, width, block, block, depth / (block * block)],
    )
}

fn eval_space_to_depth(s: &Site) -> Result<Tensor> {
    let block = s.attr(BLOCK_SIZE) as usize;
    let [batch, height, width, depth] = image_shape(s);
    swap_middle_axes(
        s,
        [batch, height / block, block, width / block, block, depth],
    )
}

fn image_shape(s: &Site) -> [usize; 4] {
    s.tensor(0)
        .shape()
        .try_into()
        .expect("the rank is checked first")
}

/// Both directions exchange the two middle axes of a six-axis view of the input.
fn swap_middle_axes(s: &Site, view: [usize; 6]) -> Result<Tensor> {
    let swapped = s.tensor(0).reshaped(&view).permuted(&[0, 1, 3, 2, 4, 5]);
    Ok(swapped.reshaped(&s.output_shape()?))
}
