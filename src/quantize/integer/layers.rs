//! The weights and the bias of an integer layer.

use super::Rebuild;
use crate::ir::{Op, Value};
use crate::quantize::kernels::Layout;
use crate::quantize::weight_only::{per_channel, stored_constant};
use crate::quantize::weights;
use crate::tensor::{DType, Quantization};
use anyhow::{Context, Result};

/// Leaves the accumulator room for the products that are added to the bias.
const MOST_BIAS_STEPS: f32 = (1 << 30) as f32;

impl Rebuild<'_> {
    /// Also appends the input's scale and the weights' largest to `scales`.
    pub(super) fn layer_operands(&mut self, op: &Op, layout: Layout, scales: &mut Vec<f32>) -> Result<Vec<Value>> {
        let (input, data) = self.stored(op.inputs[layout.data])?;
        let real = self.old.as_constant(op.inputs[1]).context("the weights are not constant")?;
        let axis = Some(layout.channel_axis).filter(|_| !self.plan.settings.is_per_tensor(op));
        let trained = self
            .plan
            .module
            .is_quantization_aware
            .then(|| weights::exact(real, axis, true))
            .flatten()
            .map(|grid| per_channel(grid, real, axis));
        let mut by =
            trained.or_else(|| weights::symmetric(real, axis, DType::I8)).context("the weights are not finite")?;

        let mut operands = op.inputs.clone();
        if let Some(bias) = op.inputs.get(layout.bias).and_then(|&bias| self.old.as_constant(bias)) {
            // A bias is stored at the product of two scales. Beside near-zero weights it would overflow.
            let count = by.scales.len();
            for (channel, value) in bias.values::<f32>().iter().enumerate() {
                by.scales[channel % count] =
                    by.scales[channel % count].max(value.abs() / MOST_BIAS_STEPS / input.scale);
            }
            let product = Quantization {
                scales: by.scales.iter().map(|scale| scale * input.scale).collect(),
                zero_points: vec![0; count],
                axis: 0,
            };
            operands[layout.bias] = stored_constant(
                &mut self.b,
                bias,
                product,
                if self.plan.dtype == DType::I16 { DType::I64 } else { DType::I32 },
            );
        }
        scales.extend([input.scale, by.scales.iter().copied().fold(0.0, f32::max)]);
        // A transposed convolution's first operand is its output shape.
        operands[0] = if layout.data == 0 { data } else { self.plain(op.inputs[0])? };
        (operands[layout.data], operands[1]) = (data, stored_constant(&mut self.b, real, by, DType::I8));
        Ok(operands)
    }
}
