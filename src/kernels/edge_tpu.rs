//! The ops that Coral lists for the Edge TPU. Its compiler leaves the first other op, and all after it, to the CPU.
//!
//! The list's limits on the batch axis need no row: a tensor's fourth axis from the end must have size 1 anyway.

use super::table::{Entry, Table, when};
use super::{Device, Usage};
use crate::ir::DETECTION;
use crate::ops::{Limit, axis_index, lstm};
use crate::schema::Code::{self, *};
use crate::schema::Numbered;
use crate::schema::keys::*;
use crate::tensor::DType::*;

pub static DEVICE: Device = Device {
    flag: "edgetpu",
    title: "the Edge TPU",
    kernels: Table(KERNELS),
    // It runs on the CPU, after all that the accelerator does.
    custom_ops: &[DETECTION, "edgetpu-custom-op"],
    custom_limit: |_| None,
    limit,
    has_floats: false,
    has_int16: false,
    has_compressed_weights: false,
    has_loops: false,
    has_signatures: false,
    reads_stored_sizes: false,
};

const MOST_CLASSES: i64 = 16_000;

const fn kernel(codes: &'static [Code]) -> Entry {
    Entry::new(codes, &[], &[I8, U8])
}

const KERNELS: &[Entry] = &[
    kernel(&[
        Add,
        Sub,
        Mul,
        Maximum,
        Minimum,
        SquaredDifference,
        Rsqrt,
        L2Normalization,
    ]),
    kernel(&[Relu, Relu6, ReluN1To1, Logistic, Tanh, SpaceToDepth, Pack]),
    kernel(&[Conv2d, DepthwiseConv2d])
        .constants(&[1, 2])
        .limit(convolution),
    kernel(&[TransposeConv])
        .constants(&[0, 1, 3])
        .max_version(3),
    kernel(&[FullyConnected]).constants(&[1, 2]).limit(dense),
    kernel(&[AveragePool2d, MaxPool2d]).limit(no_activation),
    kernel(&[Concatenation]).limit(|u| no_activation(u).or_else(|| concatenation(u))),
    kernel(&[UnidirectionalSequenceLstm]).limit(recurrent),
    kernel(&[Mean]).constants(&[1]).limit(mean),
    kernel(&[
        Sum, ReduceMax, ReduceMin, Reshape, ExpandDims, Transpose, Pad,
    ])
    .constants(&[1]),
    kernel(&[ResizeBilinear, ResizeNearestNeighbor]).constants(&[1]),
    kernel(&[Prelu])
        .constants(&[1])
        .limit(|u| when(!is_vector(&u.sizes(1)), "takes one slope for each channel")),
    kernel(&[Softmax]).limit(softmax),
    kernel(&[Slice]).constants(&[1, 2]),
    kernel(&[StridedSlice]).constants(&[1, 2, 3]).limit(strided),
    kernel(&[Split]).constants(&[0]),
    kernel(&[Squeeze]).limit(squeeze),
    Entry::new(&[Quantize], &[F32], &[I8, U8]).neighbours(entrance),
    kernel(&[Dequantize]).neighbours(exit),
];

fn limit(u: &Usage) -> Option<Limit> {
    let has_outer_axes = |value| {
        u.sizes_of(value)
            .iter()
            .rev()
            .skip(3)
            .any(|&size| size != 1)
    };
    when(
        u.activations().any(has_outer_axes),
        "takes sizes above 1 only on the last three axes",
    )
}

fn is_vector(sizes: &[i64]) -> bool {
    sizes.iter().rev().skip(1).all(|&size| size == 1)
}

fn no_activation(u: &Usage) -> Option<Limit> {
    when(u.has_activation(), "has no fused activation")
}

fn convolution(u: &Usage) -> Option<Limit> {
    when(
        u.attr(DILATION_H_FACTOR) != u.attr(DILATION_W_FACTOR),
        "needs the same dilation on both axes",
    )
    .or(when(
        u.op.code == Conv2d && u.sizes(0).last() != u.sizes(1).last(),
        "has no groups",
    ))
}

fn dense(u: &Usage) -> Option<Limit> {
    when(!is_vector(&u.result_sizes()), "gives only one row").or(when(
        u.attr(WEIGHTS_FORMAT).number() != 0,
        "takes no shuffled weights",
    ))
}

fn concatenation(u: &Usage) -> Option<Limit> {
    let is_zero = |value| {
        let zero = u
            .graph
            .quantization(value)
            .and_then(|by| by.zero_points.first().copied())
            .unwrap_or(0);
        u.graph
            .as_constant(value)
            .is_none_or(|tensor| tensor.uniform_value() == Some(zero as f64))
    };
    let has_constant = u
        .operands()
        .any(|input| u.graph.as_constant(input).is_some());
    let is_padding = u.op.inputs.len() == 2 && u.operands().all(is_zero);
    when(
        has_constant && !is_padding,
        "takes a constant only as zeros beside one other tensor",
    )
}

fn recurrent(u: &Usage) -> Option<Limit> {
    let is_kept = |index| {
        u.operand(index)
            .is_some_and(|state| u.graph.is_state(state))
    };
    when(
        !lstm::STATES.into_iter().all(is_kept),
        "keeps its state between calls",
    )
}

fn mean(u: &Usage) -> Option<Limit> {
    let sizes = u.sizes(0);
    let spans_depth = u
        .ints(1)
        .into_iter()
        .any(|axis| axis_index(axis, sizes.len()).is_ok_and(|axis| axis + 1 == sizes.len()));
    when(
        spans_depth && sizes.last()? % 4 != 0,
        "reduces the last axis only if its size is a multiple of 4",
    )
}

fn softmax(u: &Usage) -> Option<Limit> {
    let sizes = u.sizes(0);
    when(
        !is_vector(&sizes) || *sizes.last()? > MOST_CLASSES,
        "takes only one row, of at most 16000 elements",
    )
}

fn strided(u: &Usage) -> Option<Limit> {
    when(
        u.ints(3).iter().any(|&stride| stride != 1),
        "takes only strides of 1",
    )
    .or(when(
        u.attr(ELLIPSIS_MASK) | u.attr(NEW_AXIS_MASK) != 0,
        "takes no ellipsis or new axis",
    ))
}

fn squeeze(u: &Usage) -> Option<Limit> {
    when(
        !u.sizes(0).ends_with(&u.result_sizes()),
        "removes only leading axes",
    )
}

/// Floats may come in and go out: those two conversions run on the CPU, and split nothing.
fn entrance(u: &Usage) -> Option<Limit> {
    let is_computed = u.graph.producer(u.operand(0)?).is_some();
    when(
        u.dtype(0)? == F32 && is_computed,
        "quantizes only the model's inputs",
    )
}

fn exit(u: &Usage) -> Option<Limit> {
    let goes_on = u
        .graph
        .users(u.result()?)
        .any(|user| !matches!(u.graph.op(user).code, Return | Custom));
    when(goes_on, "dequantizes only the model's outputs")
}
