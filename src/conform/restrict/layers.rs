//! Layers in the older or narrower forms that more platforms have.

use super::axes::{sizes_of_rank, volume};
use super::{joined, one, part, reshaped, shaped_as, sizes};
use crate::conform::Replacement;
use crate::conform::expand::{add_in_turn, transpose_matrices};
use crate::ir::{Op, Value, attrs};
use crate::kernels::Usage;
use crate::ops::{Builder, Limit, Window};
use crate::schema::keys::*;
use crate::schema::{Code, Padding};
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};

/// A layer is not cut into more pieces than this.
const MOST_PIECES: i64 = 64;
// The operands of a dense or convolution layer after its input.
const WEIGHTS: usize = 1;
const BIASES: usize = 2;
/// TRANSPOSE_CONV takes the result's shape too, so its biases come later.
const TRANSPOSE_CONV_BIASES: usize = 3;

// The axes of an image, and of a filter, whose first axis is that of the output channels.
const HEIGHT: usize = 1;
const WIDTH: usize = 2;
const CHANNELS: usize = 3;
const IMAGE_RANK: usize = 4;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let usage = Usage::of(b, op);
    let has_activation = usage.has_activation();
    let dilates_evenly = usage.attr(DILATION_H_FACTOR) == usage.attr(DILATION_W_FACTOR);

    one(match op.code {
        Code::FullyConnected if matches!(limit, Limit::Other(_)) => dense_as_convolution(b, op)?,
        Code::FullyConnected => plain_dense(b, op)?,
        Code::Conv2d | Code::DepthwiseConv2d if limit == Limit::SkippingWindow => {
            pad_explicitly(b, op)?
        }
        Code::Conv2d if usage.sizes(0).last() != usage.sizes(WEIGHTS).last() => {
            group_by_group(b, op)?
        }
        Code::Conv2d | Code::DepthwiseConv2d
            if !dilates_evenly || matches!(limit, Limit::TooNew(..)) =>
        {
            even_out_dilations(b, op)?
        }
        Code::TransposeConv
            if !has_activation && let Some(biases) = usage.operand(TRANSPOSE_CONV_BIASES) =>
        {
            let unbiased = b.emit(
                op.code,
                &op.inputs[..TRANSPOSE_CONV_BIASES],
                op.attrs.clone(),
            )?;
            b.add(unbiased, biases)?
        }
        Code::Conv3d if !has_activation => plane_by_plane(b, op)?,
        Code::BatchMatmul if usage.attr(ADJ_X) || usage.attr(ADJ_Y) => {
            let x = transposed_if(b, op.inputs[0], op.attrs.get(ADJ_X))?;
            let y = transposed_if(b, op.inputs[1], op.attrs.get(ADJ_Y))?;
            b.apply(op.code, &[x, y])?
        }
        Code::L2Pool2d if !has_activation => {
            let squares = b.square(op.inputs[0])?;
            let mean = b.emit(Code::AveragePool2d, &[squares], op.attrs.clone())?;
            b.sqrt(mean)?
        }
        Code::LocalResponseNormalization => local_response(b, op)?,
        _ => return Ok(None),
    })
}

/// The costlier form, for where neither the first nor another dtype or rank will do.
pub fn spell_out(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if op.code != Code::BatchMatmul {
        return Ok(None);
    }
    one(matrix_by_matrix(b, op)?)
}

fn zero_biases(b: &mut Builder, op: &Op, outputs: i64) -> Value {
    b.constant(Tensor::zeros(b.dtype(op.output()), &[outputs as usize]))
}

fn biases_or_zeros(b: &mut Builder, op: &Op, outputs: i64) -> Value {
    let biases = Usage::of(b, op).operand(BIASES);
    biases.unwrap_or_else(|| zero_biases(b, op, outputs))
}

/// With a bias, and from a matrix to a matrix.
fn plain_dense(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let weights = op.inputs[WEIGHTS];
    let [outputs, depth] = sizes_of_rank(b, weights)?;

    let rows = b.reshape_to(x, &[-1, depth])?;
    let biases = biases_or_zeros(b, op, outputs);
    let options = op.attrs.clone().without(KEEP_NUM_DIMS);
    let result = b.emit(op.code, &[rows, weights, biases], options)?;
    if !op.attrs.get(KEEP_NUM_DIMS) {
        return Ok(result);
    }

    let mut extents = b.dim_values(x)?;
    extents.pop();
    extents.push(b.int(outputs));
    b.reshape_by(result, &extents)
}

/// Each row becomes a pixel under a 1×1 filter.
fn dense_as_convolution(b: &mut Builder, op: &Op) -> Result<Value> {
    let [outputs, depth] = sizes_of_rank(b, op.inputs[WEIGHTS])?;
    let image = b.reshape_to(op.inputs[0], &[1, 1, -1, depth])?;
    let filter = b.reshape_to(op.inputs[WEIGHTS], &[outputs, 1, 1, depth])?;
    let biases = biases_or_zeros(b, op, outputs);

    let activation = op.attrs.get(FUSED_ACTIVATION_FUNCTION);
    let options = attrs![
        PADDING = Padding::Valid,
        STRIDE_H = 1,
        STRIDE_W = 1,
        FUSED_ACTIVATION_FUNCTION = activation
    ];
    let result = b.emit(Code::Conv2d, &[image, filter, biases], options)?;
    shaped_as(b, result, op.output())
}

/// Replaces SAME padding with a PAD.
fn pad_explicitly(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let mut amounts = [[b.int(0); 2]; IMAGE_RANK];
    let filter_dims = b.dims(op.inputs[WEIGHTS])?;
    let windows = Window::per_axis(&op.attrs, &filter_dims[HEIGHT..=WIDTH]);
    for (axis, window) in (HEIGHT..).zip(windows) {
        amounts[axis] = same_padding(b, x, axis, &window)?;
    }
    let amounts = b.vector(amounts.as_flattened())?;
    let amounts = b.reshape_to(amounts, &[IMAGE_RANK as i64, 2])?;

    let mut inputs = op.inputs.clone();
    if b.uniform_value(amounts) != Some(0.0) {
        inputs[0] = b.apply(Code::Pad, &[x, amounts])?;
    }
    let options = op.attrs.clone().with(PADDING, Padding::Valid);
    b.emit(op.code, &inputs, options)
}

/// What SAME adds before and after one axis.
fn same_padding(b: &mut Builder, x: Value, axis: usize, window: &Window) -> Result<[Value; 2]> {
    let reach = window.reach().context("the filter's size is open")?;
    let extent = b.dim(x, axis as i64)?;
    let last = b.sub(extent, 1)?;
    // The last window starts this far before the last pixel.
    let overhang = b.floor_mod(last, window.stride)?;
    let total = b.sub(reach - 1, overhang)?;
    let total = b.maximum(total, 0)?;

    let before = b.floor_div(total, 2)?;
    let after = b.sub(total, before)?;
    Ok([before, after])
}

/// A grouped convolution, as a plain one for each group of channels.
fn group_by_group(b: &mut Builder, op: &Op) -> Result<Value> {
    let [all_outputs, _, _, depth] = sizes_of_rank(b, op.inputs[WEIGHTS])?;
    let channels = b.known(b.dims(op.inputs[0])?[CHANNELS], "the depth")?;
    let groups = channels / depth.max(1);
    ensure!(
        (1..=MOST_PIECES).contains(&groups),
        "there are too many groups"
    );
    let outputs = all_outputs / groups;

    let mut parts = Vec::new();
    for group in 0..groups {
        let x = b.narrow(op.inputs[0], CHANNELS, group * depth, depth)?;
        let filter = b.narrow(op.inputs[WEIGHTS], 0, group * outputs, outputs)?;
        let biases = b.narrow(op.inputs[BIASES], 0, group * outputs, outputs)?;
        parts.push(b.emit(op.code, &[x, filter, biases], op.attrs.clone())?);
    }
    joined(b, &parts, CHANNELS)
}

/// An axis with one tap takes any dilation. Otherwise the dilations go into the filter.
fn even_out_dilations(b: &mut Builder, op: &Op) -> Result<Value> {
    let taps = sizes(b, op.inputs[WEIGHTS])?;
    let vertical = op.attrs.get(DILATION_H_FACTOR);
    let horizontal = op.attrs.get(DILATION_W_FACTOR);
    let common = match taps[HEIGHT..=WIDTH] {
        [1, _] if vertical != horizontal => horizontal,
        [_, 1] if vertical != horizontal => vertical,
        _ => 1,
    };

    let mut inputs = op.inputs.clone();
    for (axis, dilation) in [(HEIGHT, vertical), (WIDTH, horizontal)] {
        if taps[axis] > 1 && dilation != common {
            inputs[WEIGHTS] = dilate_filter(b, inputs[WEIGHTS], axis, taps[axis], dilation)?;
        }
    }

    let options = op
        .attrs
        .clone()
        .with(DILATION_H_FACTOR, common)
        .with(DILATION_W_FACTOR, common);
    b.emit(op.code, &inputs, options)
}

/// Puts zeros between the taps of one axis, by gathering from a filter that has one tap of zeros appended.
fn dilate_filter(
    b: &mut Builder,
    filter: Value,
    axis: usize,
    taps: i64,
    dilation: i64,
) -> Result<Value> {
    ensure!(dilation <= MOST_PIECES, "the dilation is too large");

    let zero_tap = taps;
    let source_of = |place| match place % dilation {
        0 => place / dilation,
        _ => zero_tap,
    };
    let sources = b.listed_indices(&[(taps - 1) * dilation + 1], source_of)?;

    let mut amounts = [[0, 0]; IMAGE_RANK];
    amounts[axis] = [0, 1];
    let padded = b.pad(filter, &amounts)?;
    b.gather(padded, sources, axis as i64)
}

/// CONV_3D as a sum of flat convolutions, one for each plane of the filter.
fn plane_by_plane(b: &mut Builder, op: &Op) -> Result<Value> {
    let [batch, depth, height, width, channels] = sizes_of_rank(b, op.inputs[0])?;
    let [taps, plane_shape @ ..] = sizes_of_rank::<5>(b, op.inputs[WEIGHTS])?;
    let [_, result_depth, _, _, outputs] = sizes_of_rank(b, op.output())?;
    ensure!(taps <= MOST_PIECES, "the filter is too deep");

    let stride = op.attrs.get(STRIDE_D);
    let dilation = op.attrs.get(DILATION_D_FACTOR);
    let margin = (result_depth - 1) * stride + (taps - 1) * dilation + 1 - depth;
    let mut planes = b.reshape_to(op.inputs[0], &[batch, depth, height * width * channels])?;
    if margin > 0 {
        planes = b.pad(planes, &[[0, 0], [margin / 2, margin - margin / 2], [0, 0]])?;
    }

    let options = op
        .attrs
        .clone()
        .without(STRIDE_D)
        .without(DILATION_D_FACTOR);
    let zeros = zero_biases(b, op, outputs);
    let mut terms = Vec::new();
    for tap in 0..taps {
        // The planes that this tap meets become a batch of images.
        let place_at = |step| step * stride + tap * dilation;
        let places = b.listed_indices(&[result_depth], place_at)?;
        let picked = b.gather(planes, places, 1)?;
        let images = b.reshape_to(picked, &[-1, height, width, channels])?;

        let plane = part(b, op.inputs[WEIGHTS], 0, tap, 1)?;
        let plane = b.reshape_to(plane, &plane_shape)?;
        let biases = if tap == 0 {
            biases_or_zeros(b, op, outputs)
        } else {
            zeros
        };
        let filter = b.transpose(plane, &[3, 0, 1, 2])?;
        terms.push(b.emit(Code::Conv2d, &[images, filter, biases], options.clone())?);
    }

    let sum = add_in_turn(b, &terms)?;
    shaped_as(b, sum, op.output())
}

fn transposed_if(b: &mut Builder, x: Value, is_transposed: bool) -> Result<Value> {
    // An unknown rank is refused either way.
    b.rank(x)?;
    if is_transposed {
        transpose_matrices(b, x)
    } else {
        Ok(x)
    }
}

/// Matrices of one size, one below the other in a single matrix.
struct Stack {
    matrices: Value,
    rows_each: i64,
}

impl Stack {
    /// Broadcasts a factor of BATCH_MATMUL to the result's batch axes.
    fn of(b: &mut Builder, mut factor: Value, batch: &[i64]) -> Result<Stack> {
        let shape = sizes(b, factor)?;
        let rows = shape[shape.len() - 2];
        let columns = shape[shape.len() - 1];

        let full_shape = [batch, &[rows, columns]].concat();
        if shape != full_shape {
            let full_shape = b.ints(&full_shape);
            factor = b.broadcast_to(factor, full_shape)?;
        }
        Ok(Stack {
            matrices: reshaped(b, factor, &[volume(batch) * rows, columns])?,
            rows_each: rows,
        })
    }

    fn matrix(&self, b: &mut Builder, index: i64) -> Result<Value> {
        part(b, self.matrices, 0, index * self.rows_each, self.rows_each)
    }
}

/// One dense layer for each matrix of the result.
fn matrix_by_matrix(b: &mut Builder, op: &Op) -> Result<Value> {
    let shape = sizes(b, op.output())?;
    let batch = &shape[..shape.len() - 2];
    let count = volume(batch);
    ensure!(
        (1..=MOST_PIECES).contains(&count),
        "there are too many matrices"
    );

    // FULLY_CONNECTED takes its second factor transposed.
    let x = transposed_if(b, op.inputs[0], op.attrs.get(ADJ_X))?;
    let y = transposed_if(b, op.inputs[1], !op.attrs.get(ADJ_Y))?;
    let x = Stack::of(b, x, batch)?;
    let y = Stack::of(b, y, batch)?;

    let mut products = Vec::new();
    for index in 0..count {
        let factors = [x.matrix(b, index)?, y.matrix(b, index)?];
        products.push(b.apply(Code::FullyConnected, &factors)?);
    }
    let rows = joined(b, &products, 0)?;
    shaped_as(b, rows, op.output())
}

/// `x (bias + alpha Σ x²)^-beta`. With the channels as a row of pixels, the sum over neighbours is a convolution.
fn local_response(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let channels = sizes(b, x)?[CHANNELS];
    let taps = 2 * op.attrs.get(RADIUS).clamp(0, channels) as usize + 1;
    let filter = b.constant(Tensor::scalar(op.attrs.get(ALPHA)).broadcast(&[1, 1, taps, 1]));
    let bias = b.constant(Tensor::vector(vec![op.attrs.get(BIAS)]));

    let squares = b.square(x)?;
    let image = b.reshape_to(squares, &[1, -1, channels, 1])?;
    let options = attrs![PADDING = Padding::Same, STRIDE_H = 1, STRIDE_W = 1];
    let sums = b.emit(Code::Conv2d, &[image, filter, bias], options)?;
    let sums = shaped_as(b, sums, x)?;

    let exponent = b.scalar_like(x, -f64::from(op.attrs.get(BETA)));
    let factor = b.apply(Code::Pow, &[sums, exponent])?;
    b.mul(x, factor)
}
