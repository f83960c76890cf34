//! Ops that move, pick or order elements. Their kernels work on the stored integers, and never look at a scale.

use super::Call;
use super::format::map_integers;
use crate::ops;
use crate::schema::Code::{self, *};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::{DType, Tensor};
use anyhow::Result;

pub fn takes(call: &Call) -> bool {
    let code = call.op.code;
    let picks = matches!(
        code,
        Maximum
            | Minimum
            | ReduceMax
            | ReduceMin
            | MaxPool2d
            | TopkV2
            | ArgMax
            | ArgMin
            | Select
            | SelectV2
            | Shape
            | Rank
    );
    let has_one_scale =
        |value| !call.graph.ty(value).is_quantized() || call.format_of(value).is_some();
    let result = call
        .op
        .outputs
        .first()
        .map(|&result| call.graph.dtype(result));
    // The uint8 CONCATENATION rescales its parts, and a lookup may give floats.
    let converts =
        (code == Concatenation && result == Some(DType::U8)) || result.is_none_or(DType::is_float);

    (picks || pads(code) || ops::only_moves(code))
        && !converts
        && call.op.tensors().all(has_one_scale)
}

/// These fill with the zero point.
fn pads(code: Code) -> bool {
    matches!(code, Pad | SpaceToBatchNd)
}

pub fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let code = call.op.code;
    if !pads(code) && code != MaxPool2d {
        return ops::evaluate(code, &call.op.attrs, call.operands);
    }

    // As steps in float32, zero is what they pad with, and the pool has an evaluator.
    let output = call.output()?;
    let input = call.stored(0)?.tensor;
    let steps = map_integers(&input, |stored| (stored - output.format.zero_point) as f32);
    let mut operands = call.operands.to_vec();
    operands[0] = Some(Tensor::from_vec(input.shape(), steps));

    let attrs = call.op.attrs.clone().without(FUSED_ACTIVATION_FUNCTION);
    let result = ops::evaluate(code, &attrs, &operands)?.remove(0);
    let steps = result.values::<f32>();
    Ok(vec![output.store(
        result.shape(),
        steps.iter().map(|&steps| steps as i32),
    )])
}
