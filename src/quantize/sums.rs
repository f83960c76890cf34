//! Whether the sums of an integer kernel fit its accumulator. None of the kernels checks, and a sum that does not wraps around.

use crate::ir::{Dim, Graph, Op};
use crate::ops::Roles;
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, FILTER_HEIGHT, FILTER_WIDTH};
use crate::tensor::{DType, Span, Tensor};

const INT32_ROOM: i64 = i32::MAX as i64;
/// A sum in int64 must leave room for a multiplier of 16 bits.
const INT64_ROOM: i64 = 1 << 47;
/// A layer's bias may take the other half.
const LAYER_ROOM: i64 = INT32_ROOM / 2;

const INT8_STEPS: i64 = 255;
const INT16_STEPS: i64 = 1 << 15;
const WEIGHT_STEPS: i64 = 127;

/// For an op that is no layer, with activations of `dtype`.
pub fn sums_fit(graph: &Graph, op: &Op, dtype: DType) -> bool {
    let Some(most) = most_terms(op.code, dtype) else {
        return true;
    };
    match terms(graph, op) {
        Some(terms) => terms <= most,
        // An open size may well pass the limit of a sum over the pixels of an int16 image, and hardly any other.
        None => dtype == DType::I8 || !matches!(op.code, Code::Mean | Code::Sum),
    }
}

/// How many terms surely fit, whatever they are. `None` for an op that sums nothing.
fn most_terms(code: Code, dtype: DType) -> Option<i64> {
    let steps = if dtype == DType::I16 {
        INT16_STEPS
    } else {
        INT8_STEPS
    };
    Some(match (code, dtype) {
        (Code::Mean | Code::Sum | Code::AveragePool2d, _) | (Code::Softmax, DType::I16) => {
            INT32_ROOM / steps
        }
        (Code::BatchMatmul, DType::I16) => INT64_ROOM / (steps * steps),
        (Code::BatchMatmul | Code::L2Normalization, _) => INT32_ROOM / (steps * steps),
        _ => return None,
    })
}

/// How many elements of its operand the op takes for each result. `None` if that depends on an open size.
pub fn terms(graph: &Graph, op: &Op) -> Option<i64> {
    let dims = graph.ty(op.inputs[0]).dims.as_deref()?;
    let from_end = |place: usize| dims.iter().rev().nth(place)?.value();
    match op.code {
        Code::AveragePool2d => op
            .attrs
            .get(FILTER_HEIGHT)
            .checked_mul(op.attrs.get(FILTER_WIDTH)),
        Code::BatchMatmul => from_end(op.attrs.get(ADJ_X).into()),
        Code::Softmax | Code::L2Normalization => from_end(0),
        _ => {
            let axes = graph.fact(op.inputs[1]).ints()?;
            let is_reduced = |&axis: &usize| {
                axes.iter()
                    .any(|own| own.rem_euclid(dims.len() as i64) == axis as i64)
            };
            let reduced: Vec<_> = (0..dims.len())
                .filter(is_reduced)
                .map(|axis| dims[axis])
                .collect();
            Dim::product(&reduced).value()
        }
    }
}

/// For a layer whose kernel multiplies its constant weights with int8 activations, its own or rounded as it runs.
///
/// Only the whole sum has to fit, and over tens of thousands of inputs, weights of both signs cancel. So a layer that deep
/// is judged on an input that is at its largest everywhere.
pub fn layer_sums_fit(graph: &Graph, op: &Op) -> bool {
    let roles = Roles::of(op);
    let Some(weights) = roles
        .weights_of(op)
        .and_then(|weights| graph.as_constant(weights))
    else {
        return true;
    };
    let Some(axes) = roles.axes else {
        return sums_fit(graph, op, DType::I8);
    };

    let channels = weights.shape()[axes.channel];
    let terms = (weights.len() / channels.max(1)) as i64;
    let fits = |channel| {
        steps_in_sum(&weights.narrowed(axes.channel, Span::run(channel, 1)))
            <= (LAYER_ROOM / INT8_STEPS) as f64
    };
    terms <= LAYER_ROOM / (INT8_STEPS * WEIGHT_STEPS) || (0..channels).all(fits)
}

/// The magnitude of the sum of one channel's weights, once they are int8.
fn steps_in_sum(weights: &Tensor) -> f64 {
    let values = weights.values::<f64>();
    let largest = values
        .iter()
        .fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
    values.iter().sum::<f64>().abs() / largest * WEIGHT_STEPS as f64
}

/// Whether a dense layer with int16 inputs of this depth needs sums of 64 bits.
pub fn needs_wide_sums(depth: usize) -> bool {
    depth as i64 > INT32_ROOM / (INT16_STEPS * WEIGHT_STEPS)
}
