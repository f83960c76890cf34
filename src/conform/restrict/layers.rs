//! Layers in the older or narrower forms that more platforms have.

use super::{joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::Replacement;
use crate::ir::{Op, Value, attrs};
use crate::ops::{Builder, Window};
use crate::schema::keys::*;
use crate::schema::{Code, Padding};
use crate::target::{Lack, Usage};
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};

/// A layer is not cut into more pieces than this.
const MOST_PIECES: i64 = 64;

pub fn expand(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let usage = Usage::of(b, op);
    let (has_activation, is_even) = (
        usage.has_activation(),
        usage.attr(DILATION_H_FACTOR) == usage.attr(DILATION_W_FACTOR),
    );
    one(match op.code {
        Code::FullyConnected if matches!(lack, Lack::Other(_)) => dense_as_convolution(b, op)?,
        Code::FullyConnected => plain_dense(b, op)?,
        Code::Conv2d | Code::DepthwiseConv2d if lack == Lack::SkippingWindow => {
            pad_explicitly(b, op)?
        }
        Code::Conv2d if usage.sizes(0).last() != usage.sizes(1).last() => group_by_group(b, op)?,
        Code::Conv2d | Code::DepthwiseConv2d if !is_even || matches!(lack, Lack::TooNew(..)) => {
            spread_filter(b, op)?
        }
        Code::TransposeConv if !has_activation && let Some(bias) = usage.operand(3) => {
            let unbiased = b.emit(op.code, &op.inputs[..3], op.attrs.clone())?;
            b.add(unbiased, bias)?
        }
        Code::Conv3d if !has_activation => plane_by_plane(b, op)?,
        Code::BatchMatmul if usage.attr(ADJ_X) || usage.attr(ADJ_Y) => {
            let x = flipped_if(b, op.inputs[0], op.attrs.get(ADJ_X))?;
            let y = flipped_if(b, op.inputs[1], op.attrs.get(ADJ_Y))?;
            b.apply(op.code, &[x, y])?
        }

        Code::L2Pool2d if !has_activation => {
            let squares = b.square(op.inputs[0])?;
            b.emit(Code::AveragePool2d, &[squares], op.attrs.clone())
                .and_then(|mean| b.sqrt(mean))?
        }
        Code::LocalResponseNormalization => local_response(b, op)?,
        _ => return Ok(None),
    })
}

pub fn spell_out(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    if op.code == Code::BatchMatmul {
        one(matrix_by_matrix(b, op)?)
    } else {
        Ok(None)
    }
}

fn bias_or_zeros(b: &mut Builder, op: &Op, outputs: i64) -> Value {
    let dtype = b.dtype(op.output());
    Usage::of(b, op)
        .operand(2)
        .unwrap_or_else(|| b.constant(Tensor::zeros(dtype, &[outputs as usize])))
}

/// With a bias, and from a matrix to a matrix.
fn plain_dense(b: &mut Builder, op: &Op) -> Result<Value> {
    let weights = sizes(b, op.inputs[1])?;
    let operands = [
        b.reshape_to(op.inputs[0], &[-1, weights[1]])?,
        op.inputs[1],
        bias_or_zeros(b, op, weights[0]),
    ];
    let rows = b.emit(op.code, &operands, op.attrs.clone().without(KEEP_NUM_DIMS))?;
    if !op.attrs.get(KEEP_NUM_DIMS) {
        return Ok(rows);
    }
    let mut extents = b.dim_values(op.inputs[0])?;
    extents.pop();
    extents.push(b.int(weights[0]));
    b.reshape_by(rows, &extents)
}

fn dense_as_convolution(b: &mut Builder, op: &Op) -> Result<Value> {
    let weights = sizes(b, op.inputs[1])?;
    let operands = [
        b.reshape_to(op.inputs[0], &[1, 1, -1, weights[1]])?,
        b.reshape_to(op.inputs[1], &[weights[0], 1, 1, weights[1]])?,
        bias_or_zeros(b, op, weights[0]),
    ];
    let activation = op.attrs.get(FUSED_ACTIVATION_FUNCTION);
    let options = attrs![
        PADDING = Padding::Valid,
        STRIDE_H = 1,
        STRIDE_W = 1,
        FUSED_ACTIVATION_FUNCTION = activation
    ];
    let image = b.emit(Code::Conv2d, &operands, options)?;
    shaped_as(b, image, op.output())
}

fn pad_explicitly(b: &mut Builder, op: &Op) -> Result<Value> {
    let (mut inputs, zero) = (op.inputs.clone(), b.int(0));
    let mut amounts = vec![zero; 8];
    for (axis, window) in (1..).zip(Window::per_axis(&op.attrs, &b.dims(op.inputs[1])?[1..3])) {
        let reach = window.reach().context("the filter's size is open")?;
        // The last window starts this far before the last pixel.
        let overhang = b
            .dim(inputs[0], axis as i64)
            .and_then(|size| b.sub(size, 1))
            .and_then(|last| b.floor_mod(last, window.stride))?;
        let total = b
            .sub(reach - 1, overhang)
            .and_then(|total| b.maximum(total, 0))?;
        amounts[2 * axis] = b.floor_div(total, 2)?;
        amounts[2 * axis + 1] = b.sub(total, amounts[2 * axis])?;
    }
    let amounts = b
        .vector(&amounts)
        .and_then(|amounts| b.reshape_to(amounts, &[4, 2]))?;
    if b.uniform_value(amounts) != Some(0.0) {
        inputs[0] = b.apply(Code::Pad, &[inputs[0], amounts])?;
    }
    b.emit(
        op.code,
        &inputs,
        op.attrs.clone().with(PADDING, Padding::Valid),
    )
}

fn group_by_group(b: &mut Builder, op: &Op) -> Result<Value> {
    let (filter, channels) = (
        sizes(b, op.inputs[1])?,
        b.known(b.dims(op.inputs[0])?[3], "the depth")?,
    );
    let groups = channels / filter[3].max(1);
    ensure!(
        (1..=MOST_PIECES).contains(&groups),
        "there are too many groups"
    );
    let outputs = filter[0] / groups;
    let convolve = |group| {
        let operands = [
            b.narrow(op.inputs[0], 3, group * filter[3], filter[3])?,
            b.narrow(op.inputs[1], 0, group * outputs, outputs)?,
            b.narrow(op.inputs[2], 0, group * outputs, outputs)?,
        ];
        b.emit(op.code, &operands, op.attrs.clone())
    };
    let parts: Vec<_> = (0..groups).map(convolve).collect::<Result<_>>()?;
    joined(b, &parts, 3)
}

/// Evens out the dilations. An axis with one tap takes any; otherwise zeros between the taps stand for them.
fn spread_filter(b: &mut Builder, op: &Op) -> Result<Value> {
    let (mut inputs, taps) = (op.inputs.clone(), sizes(b, op.inputs[1])?);
    let own = [
        op.attrs.get(DILATION_H_FACTOR),
        op.attrs.get(DILATION_W_FACTOR),
    ];
    let common = match taps[1..3] {
        [1, _] if own[0] != own[1] => own[1],
        [_, 1] if own[0] != own[1] => own[0],
        _ => 1,
    };
    for axis in (1..3).filter(|&axis| taps[axis] > 1 && own[axis - 1] != common) {
        let dilation = own[axis - 1];
        ensure!(dilation <= MOST_PIECES, "the dilation is too large");
        let mut amounts = [[0, 0]; 4];
        amounts[axis][1] = 1;
        let source = |place: i64| {
            if place % dilation == 0 {
                place / dilation
            } else {
                taps[axis]
            }
        };
        let places = b.ints(
            &(0..=(taps[axis] - 1) * dilation)
                .map(source)
                .collect::<Vec<_>>(),
        );
        inputs[1] = b
            .pad(inputs[1], &amounts)
            .and_then(|padded| b.gather(padded, places, axis as i64))?;
    }
    b.emit(
        op.code,
        &inputs,
        op.attrs
            .clone()
            .with(DILATION_H_FACTOR, common)
            .with(DILATION_W_FACTOR, common),
    )
}

/// A sum of flat convolutions, one for each plane of the filter.
fn plane_by_plane(b: &mut Builder, op: &Op) -> Result<Value> {
    let (own, filter, result) = (
        sizes(b, op.inputs[0])?,
        sizes(b, op.inputs[1])?,
        sizes(b, op.output())?,
    );
    ensure!(filter[0] <= MOST_PIECES, "the filter is too deep");
    let (stride, dilation) = (op.attrs.get(STRIDE_D), op.attrs.get(DILATION_D_FACTOR));
    let margin = ((result[1] - 1) * stride + (filter[0] - 1) * dilation + 1 - own[1]).max(0);
    let mut planes = b.reshape_to(op.inputs[0], &[own[0], own[1], own[2] * own[3] * own[4]])?;
    if margin > 0 {
        planes = b.pad(planes, &[[0, 0], [margin / 2, margin - margin / 2], [0, 0]])?;
    }
    let options = op
        .attrs
        .clone()
        .without(STRIDE_D)
        .without(DILATION_D_FACTOR);
    let (mut terms, zeros) = (
        Vec::new(),
        b.constant(Tensor::zeros(b.dtype(op.output()), &[filter[4] as usize])),
    );
    for tap in 0..filter[0] {
        let places = b.ints(
            &(0..result[1])
                .map(|step| step * stride + tap * dilation)
                .collect::<Vec<_>>(),
        );
        let images = b
            .gather(planes, places, 1)
            .and_then(|picked| b.reshape_to(picked, &[-1, own[2], own[3], own[4]]))?;
        let weights =
            part(b, op.inputs[1], 0, tap, 1).and_then(|plane| b.reshape_to(plane, &filter[1..]))?;
        let bias = if tap == 0 {
            bias_or_zeros(b, op, filter[4])
        } else {
            zeros
        };
        let operands = [images, b.transpose(weights, &[3, 0, 1, 2])?, bias];
        terms.push(b.emit(Code::Conv2d, &operands, options.clone())?);
    }
    let sum = terms[1..]
        .iter()
        .try_fold(terms[0], |sum, &term| b.add(sum, term))?;
    shaped_as(b, sum, op.output())
}

fn flipped_if(b: &mut Builder, x: Value, is_flipped: bool) -> Result<Value> {
    let mut order: Vec<_> = (0..b.rank(x)?).collect();
    if let (true, [.., rows, columns]) = (is_flipped, &mut order[..]) {
        std::mem::swap(rows, columns);
    }
    b.transpose(x, &order)
}

/// One dense layer for each matrix of the result.
fn matrix_by_matrix(b: &mut Builder, op: &Op) -> Result<Value> {
    let result = sizes(b, op.output())?;
    let stack = &result[..result.len() - 2];
    let count = stack.iter().product();
    ensure!(
        (1..=MOST_PIECES).contains(&count),
        "there are too many matrices"
    );
    let mut stacks = Vec::new();
    for factor in [
        flipped_if(b, op.inputs[0], op.attrs.get(ADJ_X))?,
        flipped_if(b, op.inputs[1], !op.attrs.get(ADJ_Y))?,
    ] {
        let matrix = sizes(b, factor)?.split_off(b.rank(factor)? - 2);
        let whole = [stack, &matrix].concat();
        let shape = b.ints(&whole);
        let spread = if sizes(b, factor)? == whole {
            factor
        } else {
            b.broadcast_to(factor, shape)?
        };
        stacks.push((
            reshaped(b, spread, &[count * matrix[0], matrix[1]])?,
            matrix[0],
        ));
    }
    let multiply = |index| {
        let factors = stacks
            .iter()
            .map(|&(stack, rows)| part(b, stack, 0, index * rows, rows));
        let factors: Vec<_> = factors.collect::<Result<_>>()?;
        b.apply(Code::FullyConnected, &factors)
    };
    let products: Vec<_> = (0..count).map(multiply).collect::<Result<_>>()?;
    let rows = joined(b, &products, 0)?;
    shaped_as(b, rows, op.output())
}

/// With the channels as a row of pixels, the sum over neighbours is a convolution with ones.
fn local_response(b: &mut Builder, op: &Op) -> Result<Value> {
    let (x, channels) = (op.inputs[0], sizes(b, op.inputs[0])?[3]);
    let taps = 2 * op.attrs.get(RADIUS).clamp(0, channels) as usize + 1;
    let weights = b.constant(Tensor::scalar(op.attrs.get(ALPHA)).broadcast(&[1, 1, taps, 1]));
    let bias = b.constant(Tensor::vector(vec![op.attrs.get(BIAS)]));
    let squares = b
        .square(x)
        .and_then(|squares| b.reshape_to(squares, &[1, -1, channels, 1]))?;
    let sums = b.emit(
        Code::Conv2d,
        &[squares, weights, bias],
        attrs![PADDING = Padding::Same, STRIDE_H = 1, STRIDE_W = 1],
    )?;
    let operands = [
        shaped_as(b, sums, x)?,
        b.scalar_like(x, -f64::from(op.attrs.get(BETA))),
    ];
    b.apply(Code::Pow, &operands)
        .and_then(|factor| b.mul(x, factor))
}
