//! CONV_3D has no integer kernel, so it becomes one CONV_2D. The planes that its filter meets are stacked as channels, and
//! each plane of the result is an image of the batch.

use crate::compose::convolution::Planes;
use crate::compose::windows::{Border, Sliding};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{DILATION_D_FACTOR, PADDING, STRIDE_D};
use crate::tensor::{DType, Tensor};
use anyhow::Result;

/// The stack takes this many times the input's memory.
const MOST_PLANES: usize = 16;

pub fn flat_convolution(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let [x, filter, ..] = op.inputs[..] else {
        return Ok(None);
    };
    let Some(&[depth @ ..=MOST_PLANES, rows, columns, _, outputs]) =
        b.as_constant(filter).map(Tensor::shape)
    else {
        return Ok(None);
    };
    let sliding = Sliding {
        strides: [op.attrs.get(STRIDE_D)],
        dilations: [op.attrs.get(DILATION_D_FACTOR)],
        border: Border::Implied(op.attrs.get(PADDING)),
    };
    let planes = Planes::new(b, x, &sliding, depth as i64)?;
    let mut parts = Vec::new();
    for plane in 0..depth as i64 {
        parts.push(planes.met_by(b, plane)?);
    }
    let images = b.concat(&parts, 3)?;

    let filter = b.transpose(filter, &[4, 1, 2, 0, 3])?;
    let filter = b.reshape_to(filter, &[outputs as i64, rows as i64, columns as i64, -1])?;
    let bias = match op.inputs.get(2) {
        Some(&bias) if bias != Value::ABSENT => bias,
        _ => b.constant(Tensor::zeros(DType::F32, &[outputs])),
    };
    let options = op
        .attrs
        .clone()
        .without(STRIDE_D)
        .without(DILATION_D_FACTOR);
    let flat = b.emit(Code::Conv2d, &[images, filter, bias], options)?;

    planes.as_volumes(b, flat).map(Some)
}
