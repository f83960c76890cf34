//! The weights and the bias of an integer layer.

use super::activations::Activations;
use super::parameters::{Parameters, least_clamped_scale, least_product_scale};
use super::weights::{is_trained_in_four_bits, rounds_to_four_bits};
use super::{Chooser, proposal};
use crate::ops::{LayerRoles, Roles};
use crate::quantize::plan::{Form, OpPlan, Operand, Storage};
use crate::quantize::sites::OpSite;
use crate::quantize::{Quantize, scales};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Context, Result};
use std::sync::Arc;

/// Leaves the accumulator room for the products that are added to the bias.
const MOST_BIAS_STEPS: f32 = (1 << 30) as f32;

impl Activations<'_> {
    pub fn plan_layer(&mut self, site: OpSite) -> Result<OpPlan> {
        let OpSite { graph, op, .. } = site;
        let roles = Roles::of(op).as_layer().context("the op is no layer")?;
        let mut operands = vec![Operand::Plain; op.inputs.len()];
        let input = self.present_parameters(op.inputs[roles.input])?;
        operands[roles.input] = self.read(op.inputs[roles.input], input);

        let bias = op.inputs.get(roles.bias);
        let bias = bias.and_then(|&bias| graph.as_constant(bias));
        let (dtype, mut weights) = self.weight_scales(site, roles, input)?;
        if let Some(bias) = bias {
            operands[roles.bias] = self.plan_bias(bias, &mut weights, input);
        }

        let largest_scale = weights.scales.iter().copied().fold(0.0, f32::max);
        let result = self
            .own_parameters(op.output())?
            .with_least_scale(least_product_scale(input.scale * largest_scale))
            .with_least_scale(least_clamped_scale(op));
        operands[roles.weights] = Operand::Own(Storage::new(dtype, weights));
        Ok(self.finish(site, Form::Same, operands, &[Some(result)]))
    }

    /// Four bits if the mode asks for them or training has left the weights on such a grid, and a kernel takes them.
    fn weight_scales(
        &self,
        site: OpSite,
        roles: LayerRoles,
        input: Parameters,
    ) -> Result<(DType, Quantization)> {
        let Chooser {
            module, settings, ..
        } = self.chooser;
        let real = site.graph.as_constant(site.op.inputs[roles.weights]);
        let real = real.context("the weights are not constant")?;
        let axis = Some(roles.axes.channel).filter(|_| !settings.is_per_tensor(site.op));
        let scales_for = |dtype| {
            scales::for_kernel(real, axis, dtype, module.is_quantization_aware)
                .context("the weights are not finite")
        };

        let is_asked = self.chooser.mode_of(site) == Some(Quantize::Int8x4)
            && rounds_to_four_bits(module, site);
        if self.dtype == DType::I8 && (is_asked || is_trained_in_four_bits(module, site)) {
            let weights = Storage::new(DType::I4, scales_for(DType::I4)?);
            if self.has_kernel(site, roles, input, &weights)
                && let Some(scales) = weights.quantization
            {
                return Ok((DType::I4, Arc::unwrap_or_clone(scales)));
            }
        }
        Ok((DType::I8, scales_for(DType::I8)?))
    }

    fn has_kernel(
        &self,
        site: OpSite,
        roles: LayerRoles,
        input: Parameters,
        weights: &Storage,
    ) -> bool {
        let activation = input.storage(self.dtype);
        let mut plan = OpPlan::integer(self.dtype, Form::Same);
        let bias = Storage::new(DType::I32, Quantization::per_tensor(1.0, 0));
        plan.operands = vec![Operand::Plain; roles.bias + 1];
        plan.operands[roles.input] = Operand::Stored(activation.clone());
        plan.operands[roles.weights] = Operand::Own(weights.clone());
        plan.operands[roles.bias] = Operand::Own(bias);
        plan.results = vec![Some(activation)];
        proposal(site, &plan).kernel(self.chooser.platform).is_ok()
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
        let dtype = if self.dtype == DType::I16 {
            DType::I64
        } else {
            DType::I32
        };
        Operand::Own(Storage::new(dtype, Quantization::symmetric(scales, 0)))
    }
}
