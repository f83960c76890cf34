//! CONV_3D has no integer kernel, so it becomes one CONV_2D. The planes that its filter meets are stacked as channels, and
//! each plane of the result is an image of the batch.

use crate::compose::windows::{Border, Sliding, pad_spatial};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{DILATION_D_FACTOR, PADDING, STRIDE_D};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, bail};

/// The stack takes this many times the input's memory.
const MOST_PLANES: usize = 16;

pub fn flat_convolution(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let [x, filter, ..] = op.inputs[..] else {
        return Ok(None);
    };
    let Some(&[planes @ ..=MOST_PLANES, rows, columns, _, outputs]) =
        b.as_constant(filter).map(Tensor::shape)
    else {
        return Ok(None);
    };
    let (images, mut extents) = stacked_planes(b, op, x, planes as i64)?;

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

    extents.extend(&b.dim_values(flat)?[1..]);
    b.reshape_by(flat, &extents).map(Some)
}

/// The images, and the batch and depth of the result.
fn stacked_planes(b: &mut Builder, op: &Op, x: Value, planes: i64) -> Result<(Value, Vec<Value>)> {
    let [batch, depth, height, width, channels] = b.dim_values(x)?[..] else {
        bail!("the input must have five axes")
    };
    let stride = op.attrs.get(STRIDE_D);
    let dilation = op.attrs.get(DILATION_D_FACTOR);
    let sliding = Sliding {
        strides: [stride],
        dilations: [dilation],
        border: Border::Implied(op.attrs.get(PADDING)),
    };
    let geometry = sliding.geometry(b, 0, depth, planes)?;
    let padded = pad_spatial(b, x, &[geometry.padding], 0.0)?;

    let steps = b.iota(geometry.window_count)?;
    let starts = b.mul(steps, stride)?;
    let image_count = b.mul(batch, geometry.window_count)?;
    let mut parts = Vec::new();
    for plane in 0..planes {
        let places = b.add(starts, plane * dilation)?;
        let picked = b.gather(padded, places, 1)?;
        parts.push(b.reshape_by(picked, &[image_count, height, width, channels])?);
    }
    Ok((b.concat(&parts, 3)?, vec![batch, geometry.window_count]))
}
