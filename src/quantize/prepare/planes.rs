//! CONV_3D has no integer kernel, so it becomes a sum of flat convolutions, one for each plane of its filter.

use crate::compose::convolution::by_planes;
use crate::compose::windows::{Border, Sliding};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::keys::{
    DILATION_D_FACTOR, DILATION_H_FACTOR, DILATION_W_FACTOR, FUSED_ACTIVATION_FUNCTION, PADDING,
    STRIDE_D, STRIDE_H, STRIDE_W,
};
use crate::schema::{Activation, Code};
use anyhow::Result;

/// Each plane rounds its own sum, so a deeper filter would lose too much.
const MOST_PLANES: usize = 16;

pub fn flat_convolutions(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let [x, filter, ..] = op.inputs[..] else {
        return Ok(None);
    };
    if b.as_constant(filter)
        .is_none_or(|filter| filter.shape()[0] > MOST_PLANES)
    {
        return Ok(None);
    }
    let sliding = Sliding {
        strides: [STRIDE_D, STRIDE_H, STRIDE_W].map(|key| op.attrs.get(key)),
        dilations: [DILATION_D_FACTOR, DILATION_H_FACTOR, DILATION_W_FACTOR]
            .map(|key| op.attrs.get(key)),
        border: Border::Implied(op.attrs.get(PADDING)),
    };
    let mut sum = by_planes(b, x, filter, sliding)?;
    if let Some(&bias) = op.inputs.get(2).filter(|&&bias| bias != Value::ABSENT) {
        sum = b.add(sum, bias)?;
    }
    let activation = match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
        Activation::None => return Ok(Some(sum)),
        Activation::Relu => Code::Relu,
        Activation::Relu6 => Code::Relu6,
        _ => return Ok(None),
    };
    b.apply(activation, &[sum]).map(Some)
}
