//! Fits each layer's rounded weights and its bias to samples.
//!
//! The samples run twice over, all in step: in float, and with the plan's rounding. At each layer, the rounded runs show
//! what the layer will really get, and the float runs what it ought to give. `dense` then rounds the weights so that the
//! errors of this layer and of all earlier ones cancel as far as they can. Some samples take no part in that, and decide
//! whether the result is kept. Only one layer's weights and the tensors that pass it are in memory at a time.

mod compensation;
mod dense;
mod depthwise;
mod lanes;
mod rows;
mod simulation;

use super::observe::{Held, Notes};
use super::plan::{Form, OpPlan, Operand, Plan};
use super::sites::{ExclusiveWeights, OpSite, Place, sites_in};
use super::{Context, Effort};
use crate::eval::Evaluator;
use crate::ir::Module;
use crate::ops::Roles;
use crate::progress::Phase;
use crate::schema::Code;
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::Result;
use lanes::Lanes;
use rustc_hash::FxHashMap;

/// Within this work, all samples take part. Beyond it, 8-bit weights take at least so many.
const CHEAP_WORK: usize = 5_000_000_000;
const LEAST_SAMPLES: usize = 16;
const MOST_SAMPLES: usize = 1024;

/// For each fitted layer: the share of its weights' rounding error that is left.
pub type ErrorShares = FxHashMap<Place, f64>;

/// A layer whose weights are rounded for it alone.
struct Layer<'a> {
    site: OpSite<'a>,
    weights: &'a Tensor,
    dtype: DType,
    scales: std::sync::Arc<Quantization>,
    /// The lookups that have its weights as their table.
    lookups: Vec<OpSite<'a>>,
    effort: Effort,
}

/// What fitting makes of a layer. `None` keeps a constant as it is.
#[derive(Default)]
struct Fitted {
    /// The real numbers that the stored weights stand for.
    weights: Option<Tensor>,
    /// What each channel's bias gains.
    bias_changes: Vec<f32>,
    error_share: Option<f64>,
}

pub fn fit(
    module: &Module,
    plan: &mut Plan,
    held: &[Held],
    notes: &Notes,
    cx: &Context,
) -> Result<ErrorShares> {
    let exclusive = ExclusiveWeights::of(module);
    let evaluator = Evaluator::new(module);
    let mut shares = ErrorShares::default();
    for (entry, held) in module.entries.iter().zip(held) {
        let layer =
            |site: OpSite<'_>| Layer::of(OpSite::at(module, site.place()), plan, &exclusive, cx);
        let layers: Vec<_> = sites_in(module, entry.graph).filter_map(layer).collect();
        let count = sample_count(&layers, held, notes, cx);
        let mut lanes = Lanes::new(&evaluator, entry.graph, held, count, notes);

        for (done, layer) in layers.iter().enumerate() {
            cx.monitor
                .report(Phase::Fitting, done, Some(layers.len()))?;
            lanes.advance_to(layer.site.id, plan)?;
            let rows = rows::gather(layer, &lanes, plan)?;
            let fitted = match layer.site.op.code {
                Code::DepthwiseConv2d => depthwise::fit(layer, &rows),
                _ => dense::fit(layer, &rows),
            };
            shares.extend(fitted.error_share.map(|share| (layer.site.place(), share)));
            layer.enter(fitted, plan);
        }
    }
    Ok(shares)
}

/// Enough for each layer to get a row for each input that is fitted together. Four bits gain from all there are.
fn sample_count(layers: &[Layer], held: &Held, notes: &Notes, cx: &Context) -> usize {
    let needed = |layer: &Layer| {
        let OpSite {
            index, graph, op, ..
        } = layer.site;
        let rows = notes.size(index, graph, op.output()) / layer.channels();
        match rows {
            _ if layer.dtype == DType::I4 || cx.settings.effort == Effort::Best => MOST_SAMPLES,
            // A classifier's last layer would need thousands of samples.
            0 | 1 => 0,
            rows => layer.depth().min(layer.block_len()) / rows,
        }
    };
    let most_needed = layers.iter().map(needed).max().unwrap_or(0);
    let count = held.count_within(CHEAP_WORK, most_needed.max(LEAST_SAMPLES));
    match cx.settings.effort {
        Effort::Fast => count.min(2 * LEAST_SAMPLES),
        _ => count.min(MOST_SAMPLES),
    }
}

impl<'a> Layer<'a> {
    fn of(
        site: OpSite<'a>,
        plan: &Plan,
        exclusive: &ExclusiveWeights,
        cx: &Context,
    ) -> Option<Layer<'a>> {
        let own = plan.op(site.place())?;
        let weights = site.layer_weights()?;
        let input_depth = site
            .graph
            .ty(site.layer_input()?)
            .sizes()?
            .last()
            .copied()?;
        let takes_whole_pixels = weights.shape().last() == Some(&(input_depth as usize));
        let is_known_kind = match site.op.code {
            Code::FullyConnected => true,
            Code::Conv2d | Code::DepthwiseConv2d => takes_whole_pixels,
            _ => false,
        };
        let Operand::Own(storage) = &own.operands[Roles::of(site.op).weights.start] else {
            return None;
        };
        if !is_known_kind || !matches!(own.form, Form::Same | Form::SeparateActivation) {
            return None;
        }
        Some(Layer {
            site,
            weights,
            dtype: storage.dtype,
            scales: storage.quantization.clone()?,
            lookups: exclusive.tied_lookups(site)?,
            effort: cx.settings.effort,
        })
    }

    fn channels(&self) -> usize {
        let axes = Roles::of(self.site.op).axes;
        self.weights.shape()[axes.map_or(0, |axes| axes.channel)]
    }

    /// How many weights each output channel has.
    fn depth(&self) -> usize {
        self.weights.len() / self.channels()
    }

    /// How many of them are fitted together. The time grows with its square.
    fn block_len(&self) -> usize {
        match (self.dtype, self.effort) {
            (DType::I4, Effort::Default | Effort::Best) | (_, Effort::Best) => 4608,
            _ => 1536,
        }
    }

    fn enter(&self, fitted: Fitted, plan: &mut Plan) {
        let ops = &mut plan.graphs[self.site.index].ops;
        let roles = Roles::of(self.site.op);
        let stored = ops[&self.site.id].stored_as(roles.weights.start).cloned();
        let mut enter = |site: OpSite, position: usize, real: &Tensor| {
            if let Some(own) = ops.get_mut(&site.id) {
                own.fitted.push((position, real.clone()));
            }
        };

        if let Some(bias) = self.site.layer_bias() {
            let changed = bias.values::<f32>();
            let changed = changed
                .iter()
                .zip(&fitted.bias_changes)
                .map(|(old, change)| old + change);
            if fitted.bias_changes.iter().any(|&change| change != 0.0) {
                enter(
                    self.site,
                    roles.biases.start,
                    &Tensor::vector(changed.collect()),
                );
            }
        }
        let Some(weights) = &fitted.weights else {
            return;
        };
        enter(self.site, roles.weights.start, weights);
        let shares_table = |own: &&mut OpPlan| own.stored_as(0) == stored.as_ref();
        for lookup in &self.lookups {
            if let Some(own) = ops.get_mut(&lookup.id).filter(shares_table) {
                own.fitted.push((0, weights.clone()));
            }
        }
    }
}
