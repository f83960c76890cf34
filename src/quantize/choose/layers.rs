//! The weights and the bias of an integer layer.

use super::activations::Activations;
use super::parameters::{Parameters, least_clamped_scale, least_product_scale};
use crate::ops::Roles;
use crate::quantize::plan::{Form, OpPlan, Operand, Storage};
use crate::quantize::scales;
use crate::quantize::sites::OpSite;
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Context, Result};

/// Leaves the accumulator room for the products that are added to the bias.
const MOST_BIAS_STEPS: f32 = (1 << 30) as f32;

impl Activations<'_> {
    pub fn plan_layer(&mut self, site: OpSite) -> Result<OpPlan> {
        let OpSite { graph, op, .. } = site;
        let roles = Roles::of(op).as_layer().context("the op is no layer")?;
        let mut operands = vec![Operand::Plain; op.inputs.len()];
        let input = self.present_parameters(op.inputs[roles.input])?;
        operands[roles.input] = self.read(op.inputs[roles.input], input);

        let real = graph
            .as_constant(op.inputs[roles.weights])
            .context("the weights are not constant")?;
        let axis = Some(roles.axes.channel).filter(|_| !self.chooser.settings.is_per_tensor(op));
        let is_trained = self.chooser.module.is_quantization_aware;
        let mut weights = scales::for_kernel(real, axis, DType::I8, is_trained)
            .context("the weights are not finite")?;
        if let Some(bias) = op
            .inputs
            .get(roles.bias)
            .and_then(|&bias| graph.as_constant(bias))
        {
            operands[roles.bias] = self.plan_bias(bias, &mut weights, input);
        }

        let largest_scale = weights.scales.iter().copied().fold(0.0, f32::max);
        let result = self
            .own_parameters(op.output())?
            .with_least_scale(least_product_scale(input.scale * largest_scale))
            .with_least_scale(least_clamped_scale(op));
        operands[roles.weights] = Operand::Own(Storage::new(DType::I8, weights));
        Ok(self.finish(site, Form::Same, operands, &[Some(result)]))
    }

    /// A bias is stored at the product of two scales. Beside near-zero weights it would overflow, so theirs may grow.
    pub fn plan_bias(
        &self,
        bias: &Tensor,
        weights: &mut Quantization,
        input: Parameters,
    ) -> Operand {
        let scale_count = weights.scales.len();
        for (channel, value) in bias.values::<f32>().iter().enumerate() {
            let scale = &mut weights.scales[channel % scale_count];
            *scale = scale.max(value.abs() / MOST_BIAS_STEPS / input.scale);
        }

        let scales = weights
            .scales
            .iter()
            .map(|scale| scale * input.scale)
            .collect();
        let dtype = if self.chooser.dtype == DType::I16 {
            DType::I64
        } else {
            DType::I32
        };
        Operand::Own(Storage::new(dtype, Quantization::symmetric(scales, 0)))
    }
}
