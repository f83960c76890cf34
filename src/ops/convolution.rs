//! Convolutions and pools: ops that slide a window over an image with its channels last.

mod eval;
mod taps;
mod window;

pub use eval::prepared_filter;
pub use taps::Taps;
pub use window::Window;

use super::Site;
use super::operands::listed_type;
use super::roles::{Roles, WeightAxes};
use super::row::{Limit, Row, version_if};
use super::shapes::{may_equal, shapes_may_equal};
use crate::ir::{Dim, Type};
use crate::schema::keys::{
    DEPTH_MULTIPLIER, DILATION_H_FACTOR, DILATION_W_FACTOR, FILTER_HEIGHT, FILTER_WIDTH,
    FUSED_ACTIVATION_FUNCTION, STRIDE_H, STRIDE_W,
};
use crate::schema::{Activation, Code};
use crate::tensor::DType::*;
use anyhow::{Result, anyhow, ensure};
use std::ops::RangeInclusive;

// The operands of a convolution. A pool has only the first.
const INPUT: usize = 0;
const FILTER: usize = 1;
const BIAS: usize = 2;

// A transposed convolution has its filter in the same place, between these.
const OUTPUT_SHAPE: usize = 0;
const TRANSPOSED_INPUT: usize = 2;
const TRANSPOSED_BIAS: usize = 3;

pub fn rows() -> Vec<Row> {
    vec![
        layer(Code::Conv2d, 3..=3, infer_conv)
            .roles(Roles::layer(WeightAxes {
                input: 3,
                channel: 0,
            }))
            .data(0..3)
            .activating_eval(eval::conv_2d)
            .version(|s| version_if(is_grouped(s), 6)),
        layer(Code::DepthwiseConv2d, 3..=3, infer_depthwise)
            .roles(Roles::layer(WeightAxes {
                input: 3,
                channel: 3,
            }))
            .data(0..3)
            .activating_eval(eval::depthwise)
            .version(|s| version_if(is_dilated(s), 2)),
        layer(Code::Conv3d, 2..=3, infer_conv_3d)
            .roles(Roles::layer(WeightAxes {
                input: 3,
                channel: 4,
            }))
            .data(0..3)
            .activating_eval(eval::conv_3d),
        layer(Code::TransposeConv, 3..=4, infer_transposed_2d)
            .roles(Roles::transposed_layer(WeightAxes {
                input: 3,
                channel: 0,
            }))
            .data(1..4)
            .int32_operands(&[OUTPUT_SHAPE])
            .eval(eval::transposed_2d)
            .version(transposed_version),
        layer(Code::Conv3dTranspose, 3..=4, infer_transposed_3d)
            .roles(Roles::transposed_layer(WeightAxes {
                input: 4,
                channel: 3,
            }))
            .data(1..4)
            .int32_operands(&[OUTPUT_SHAPE])
            .eval(eval::transposed_3d),
        layer(Code::AveragePool2d, 1..=1, infer_pool).activating_eval(eval::average_pool),
        layer(Code::MaxPool2d, 1..=1, infer_pool).activating_eval(eval::max_pool),
        layer(Code::L2Pool2d, 1..=1, infer_pool).activating_eval(eval::l2_pool),
    ]
}

fn layer(code: Code, arity: RangeInclusive<usize>, infer: fn(&Site) -> Result<Type>) -> Row {
    Row::new(code, arity, infer)
        .fuses_activation()
        .dtypes(&[F32])
        .limit(step_limit)
}

/// The kernels keep strides and dilations in 16 bits.
fn step_limit(s: &Site) -> Option<Limit> {
    let keys = [STRIDE_H, STRIDE_W, DILATION_H_FACTOR, DILATION_W_FACTOR];
    let overflows = keys.into_iter().any(|key| s.attr(key) > i16::MAX.into());
    overflows.then_some(Limit::Other("takes strides and dilations up to 32767"))
}

fn is_grouped(s: &Site) -> bool {
    let depth = |operand| s.dims(operand)?.last()?.value();
    match (depth(INPUT), depth(FILTER)) {
        (Some(input), Some(filter)) => input != filter,
        _ => false,
    }
}

fn is_dilated(s: &Site) -> bool {
    s.attr(DILATION_H_FACTOR) > 1 || s.attr(DILATION_W_FACTOR) > 1
}

fn transposed_version(s: &Site) -> u32 {
    if s.attr(FUSED_ACTIVATION_FUNCTION) != Activation::None {
        return 4;
    }
    version_if(s.has(TRANSPOSED_BIAS), 3)
}

/// The dims that a window of `size` makes of `image`.
fn slide(s: &Site, image: &[Dim], size: &[Dim], channels: Dim) -> Result<Vec<Dim>> {
    let mut dims = vec![image[0]];
    for (window, &extent) in Window::per_axis(s.attrs, size).iter().zip(&image[1..]) {
        dims.push(window.output(extent)?);
    }
    dims.push(channels);
    Ok(dims)
}

fn check_bias(s: &Site, operand: usize, channels: Dim) -> Result<()> {
    if !s.has(operand) {
        return Ok(());
    }
    let [len] = s.dims_of_rank(operand)?;
    ensure!(
        may_equal(len, channels),
        "the bias {} does not match {channels:?} channels",
        s.ty(operand)
    );
    Ok(())
}

fn infer_conv(s: &Site) -> Result<Type> {
    let input = s.dims_of_rank::<4>(INPUT)?;
    let [outputs, height, width, depth] = s.dims_of_rank(FILTER)?;

    if let Some(channels) = input[3].value()
        && let Some(depth) = depth.value()
        && let Some(outputs) = outputs.value()
    {
        // Each group reads `depth` channels, and the groups share the outputs evenly.
        let has_whole_groups = depth > 0 && channels > 0 && channels % depth == 0;
        ensure!(
            has_whole_groups && outputs % (channels / depth) == 0,
            "the input {} does not match a filter from {depth} to {outputs} channels",
            s.ty(INPUT)
        );
    }
    check_bias(s, BIAS, outputs)?;

    let dims = slide(s, &input, &[height, width], outputs)?;
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn infer_depthwise(s: &Site) -> Result<Type> {
    let input = s.dims_of_rank::<4>(INPUT)?;
    let [one, height, width, outputs] = s.dims_of_rank(FILTER)?;

    let multiplied = input[3].times(Dim::known(s.attr(DEPTH_MULTIPLIER)));
    ensure!(
        may_equal(multiplied, outputs) && may_equal(one, Dim::ONE),
        "the input {} does not match a filter with {outputs:?} output channels",
        s.ty(INPUT)
    );
    check_bias(s, BIAS, outputs)?;

    let dims = slide(s, &input, &[height, width], outputs)?;
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn infer_conv_3d(s: &Site) -> Result<Type> {
    let input = s.dims_of_rank::<5>(INPUT)?;
    let [size @ .., depth, outputs] = s.dims_of_rank::<5>(FILTER)?;

    ensure!(
        may_equal(input[4], depth),
        "the input {} does not match the filter {}",
        s.ty(INPUT),
        s.ty(FILTER)
    );
    check_bias(s, BIAS, outputs)?;

    let dims = slide(s, &input, &size, outputs)?;
    Ok(Type::new(s.dtype(INPUT), dims))
}

fn infer_transposed_2d(s: &Site) -> Result<Type> {
    let [outputs, height, width, depth] = s.dims_of_rank(FILTER)?;
    infer_transposed::<4>(s, &[height, width], depth, outputs)
}

fn infer_transposed_3d(s: &Site) -> Result<Type> {
    let [size @ .., outputs, depth] = s.dims_of_rank::<5>(FILTER)?;
    infer_transposed::<5>(s, &size, depth, outputs)
}

fn infer_transposed<const RANK: usize>(
    s: &Site,
    size: &[Dim],
    depth: Dim,
    outputs: Dim,
) -> Result<Type> {
    let dtype = s.dtype(TRANSPOSED_INPUT);
    let input = s.dims_of_rank::<RANK>(TRANSPOSED_INPUT)?;
    check_bias(s, TRANSPOSED_BIAS, outputs)?;

    let declared = listed_type(s, OUTPUT_SHAPE, dtype)?;
    let mismatch = || {
        anyhow!(
            "the output {declared} does not match the input {} and the filter {}",
            s.ty(TRANSPOSED_INPUT),
            s.ty(FILTER)
        )
    };

    // The other operands give the batch and the channels, but not the spatial extents.
    let mut implied = vec![input[0]];
    implied.extend(size.iter().map(|_| Dim::fresh()));
    implied.push(outputs);
    let merged = declared.merge(&Type::new(dtype, implied));
    let dims = merged.and_then(|ty| ty.dims).ok_or_else(mismatch)?;

    // The convolution that is transposed must turn the output into the input.
    let convolved = slide(s, &dims, size, depth)?;
    ensure!(shapes_may_equal(&convolved, &input), mismatch());
    Ok(Type::new(dtype, dims))
}

fn infer_pool(s: &Site) -> Result<Type> {
    let input = s.dims_of_rank::<4>(INPUT)?;
    let size = [s.attr(FILTER_HEIGHT), s.attr(FILTER_WIDTH)].map(Dim::known);
    let dims = slide(s, &input, &size, input[3])?;
    Ok(Type::new(s.dtype(INPUT), dims))
}
