//! The weights and the bias of an integer layer.

use super::Rebuild;
use crate::ir::{Op, Value};
use crate::quantize::kernels::Layout;
use crate::quantize::parameters::Parameters;
use crate::quantize::weight_only::{per_channel, stored_constant};
use crate::quantize::weights;
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Context, Result};

/// Leaves the accumulator room for the products that are added to the bias.
const MOST_BIAS_STEPS: f32 = (1 << 30) as f32;

impl Rebuild<'_> {
    /// Also appends the input's scale and the weights' largest to `scales`.
    pub(super) fn layer_operands(
        &mut self,
        op: &Op,
        layout: Layout,
        scales: &mut Vec<f32>,
    ) -> Result<Vec<Value>> {
        let (input, data) = self.stored(op.inputs[layout.data])?;
        let real = self
            .old
            .as_constant(op.inputs[1])
            .context("the weights are not constant")?;
        let axis = Some(layout.channel_axis).filter(|_| !self.plan.settings.is_per_tensor(op));
        let trained = self
            .plan
            .module
            .is_quantization_aware
            .then(|| weights::exact(real, axis, true))
            .flatten()
            .map(|grid| per_channel(grid, real, axis));
        let mut by = trained
            .or_else(|| weights::symmetric(real, axis, DType::I8))
            .context("the weights are not finite")?;

        let mut operands = op.inputs.to_vec();
        if let Some(bias) = op
            .inputs
            .get(layout.bias)
            .and_then(|&bias| self.old.as_constant(bias))
        {
            operands[layout.bias] = self.bias(bias, &mut by, input);
        }
        scales.extend([input.scale, by.scales.iter().copied().fold(0.0, f32::max)]);
        // A transposed convolution's first operand is its output shape.
        operands[0] = if layout.data == 0 {
            data
        } else {
            self.plain(op.inputs[0])?
        };
        (operands[layout.data], operands[1]) =
            (data, stored_constant(&mut self.b, real, by, DType::I8));
        Ok(operands)
    }

    /// A bias is stored at the product of two scales. Beside near-zero weights it would overflow, so theirs may grow.
    pub(super) fn bias(
        &mut self,
        real: &Tensor,
        weights: &mut Quantization,
        input: Parameters,
    ) -> Value {
        let count = weights.scales.len();
        for (channel, value) in real.values::<f32>().iter().enumerate() {
            let scale = &mut weights.scales[channel % count];
            *scale = scale.max(value.abs() / MOST_BIAS_STEPS / input.scale);
        }
        let product = Quantization::symmetric(
            weights
                .scales
                .iter()
                .map(|scale| scale * input.scale)
                .collect(),
            0,
        );
        stored_constant(
            &mut self.b,
            real,
            product,
            if self.plan.dtype == DType::I16 {
                DType::I64
            } else {
                DType::I32
            },
        )
    }
}
