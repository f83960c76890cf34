//! Centers and scales a layer's input by channel.
//!
//! That is free where a normalization ends in a product and a sum with constants. Elsewhere it takes a float op, which has
//! to earn its time.

use super::is_float;
use crate::ir::{OpId, Value};
use crate::quantize::choose::{is_lookup, tied_layer};
use crate::quantize::draft::Draft;
use crate::quantize::observe::{Channels, Range};
use crate::quantize::sites::{OpSite, float_constant};
use crate::quantize::tune::View;
use crate::quantize::tune::edit::reciprocals;
use crate::quantize::tune::factors::Choice;
use crate::quantize::tune::noise::{NoiseModel, rounding_mode};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::Result;

/// A change must leave no more than this share of the noise, and each op that it adds this share again.
const WORTHWHILE: f32 = 0.9;
const WORTH_AN_OP: f32 = 0.95;
/// Beside layers with so many weights for each channel, an op takes next to no time. Elsewhere it must remove this much noise.
const LEAST_WEIGHTS_PER_CHANNEL: usize = 256;
const LEAST_NOISE_FOR_OPS: f32 = 1e-3;

pub struct SmoothInput {
    index: usize,
    value: Value,
    layers: Vec<OpId>,
    /// The lookups whose table is a layer's weights, with that layer.
    tied: Vec<(OpId, OpId)>,
    ending: Ending,
    /// What is subtracted, before the division by the factors.
    shifts: Option<Vec<f32>>,
    factors: Option<Vec<f32>>,
    /// The ranges afterwards: of the layers' input, and of the product that precedes a shift.
    range: Range,
    product_range: Range,
}

/// The ops with constants that compute a tensor, and that nothing else depends on. A sum follows the product.
#[derive(Clone, Copy, Default)]
struct Ending {
    product: Option<WithConstant>,
    sum: Option<WithConstant>,
}

#[derive(Clone, Copy)]
struct WithConstant {
    id: OpId,
    /// The constant's position among the two operands.
    position: usize,
}

/// For the quantized layers that read what `site` does: all together, or each with an op of its own.
pub(super) fn for_inputs(view: &View, site: OpSite) -> Option<Vec<SmoothInput>> {
    let value = site.layer_input()?;
    let channels = view.channels((site.index, value))?;
    let takes_part = |reader: &OpSite| {
        reader.layer_input() == Some(value)
            && rounding_mode(view, *reader).is_some()
            && view.exclusive.tied_lookups(*reader).is_some()
    };
    let layers: Vec<_> = site.readers(value).filter(takes_part).collect();
    let mut offers = vec![offer(view, &layers, &channels)?];
    if layers.len() > 1 {
        let apart = layers.chunks(1).map(|layer| offer(view, layer, &channels));
        let apart: Vec<_> = apart.collect::<Option<_>>()?;
        if apart.iter().map(|own| own.score).sum::<f32>() < WORTH_AN_OP * offers[0].score {
            offers = apart;
        }
    }
    Some(
        offers
            .into_iter()
            .filter_map(|offer| offer.smoothing)
            .collect(),
    )
}

struct Offer {
    /// `None` if no change is worth it.
    smoothing: Option<SmoothInput>,
    /// The noise that is left, raised for each op that it takes.
    score: f32,
}

/// `layers` all read one tensor, which holds `channels`.
fn offer(view: &View, layers: &[OpSite], channels: &Channels) -> Option<Offer> {
    let site = *layers.first()?;
    let value = site.layer_input()?;
    let ending = match site.source_of(value) {
        Some(source) if layers.len() == site.readers(value).len() => Ending::of(source),
        _ => Ending::default(),
    };
    let options = Options::new(view, layers, value, ending);
    let plain = noise_model(view, layers, channels)?;
    let centered = options.can_shift.then(|| channels.centered());
    let shifted = centered
        .as_ref()
        .and_then(|own| noise_model(view, layers, own));
    let Some(Change {
        shifts,
        factors,
        score,
    }) = options.best(&plain, shifted.as_ref())
    else {
        return Some(Offer {
            smoothing: None,
            score: plain.plain_noise(),
        });
    };

    let ones = vec![1.0; channels.count()];
    let divisors = factors.as_ref().unwrap_or(&ones);
    let product = ending
        .product
        .map_or(value, |own| site.graph.op(own.id).output());
    let tied = options.tied.iter().filter(|_| factors.is_some());
    let smoothing = SmoothInput {
        index: site.index,
        value,
        layers: layers.iter().map(|layer| layer.id).collect(),
        tied: tied.copied().collect(),
        ending,
        range: centered
            .as_ref()
            .filter(|_| shifts)
            .unwrap_or(channels)
            .range_over(divisors),
        product_range: view.channels((site.index, product))?.range_over(divisors),
        shifts: shifts.then(|| channels.means()),
        factors,
    };
    Some(Offer {
        smoothing: Some(smoothing),
        score,
    })
}

fn noise_model(view: &View, layers: &[OpSite], channels: &Channels) -> Option<NoiseModel> {
    let mut model = NoiseModel::default();
    for &layer in layers {
        model.add_layer(view, layer, channels.clone())?;
    }
    Some(model)
}

/// What may be done to the input of some layers, and how many ops it adds.
struct Options {
    ending: Ending,
    tied: Vec<(OpId, OpId)>,
    can_scale: bool,
    can_shift: bool,
    can_add_ops: bool,
    are_ops_cheap: bool,
}

struct Change {
    shifts: bool,
    factors: Option<Vec<f32>>,
    score: f32,
}

impl Options {
    fn new(view: &View, layers: &[OpSite], input: Value, ending: Ending) -> Options {
        let settings = view.cx.settings;
        let mut tied = Vec::new();
        let mut can_scale = true;
        for &layer in layers {
            for lookup in view.exclusive.tied_lookups(layer).unwrap_or_default() {
                // Its rows must come out as floats, to be scaled back.
                can_scale &= is_lookup(lookup.graph, lookup.op)
                    && tied_layer(lookup, settings).is_some()
                    && !settings.integer_only
                    && view.draft.precisions.activations(lookup.place()) != Some(DType::I16);
                tied.push((lookup.id, layer.id));
            }
        }

        let weights = layers.iter().filter_map(OpSite::layer_weights);
        let per_channel = weights.map(|own| own.len() / own.shape()[own.rank() - 1]);
        let source = layers.first().and_then(|layer| layer.source_of(input));
        Options {
            ending,
            tied,
            can_scale,
            can_shift: layers.iter().all(|&layer| sees_no_padding(layer)),
            can_add_ops: layers.iter().all(|&layer| is_float(view, layer))
                || source.is_some_and(|source| is_float(view, source)),
            are_ops_cheap: per_channel.sum::<usize>() >= LEAST_WEIGHTS_PER_CHANNEL,
        }
    }

    fn added_ops(&self, shifts: bool, scales: bool) -> i32 {
        let adds_product = scales && self.ending.product.is_none();
        let adds_sum = shifts && (self.ending.sum.is_none() || adds_product);
        i32::from(adds_product) + i32::from(adds_sum)
    }

    /// `None` if no change is worth it.
    fn best(&self, plain: &NoiseModel, shifted: Option<&NoiseModel>) -> Option<Change> {
        let before = plain.plain_noise();
        let mut least_score = WORTHWHILE * before;
        let mut best = None;
        let mut offer = |shifts: bool, factors: Option<Vec<f32>>, noise: f32| {
            let ops = self.added_ops(shifts, factors.is_some());
            let pays = self.are_ops_cheap || before - noise > LEAST_NOISE_FOR_OPS;
            let score = noise / WORTH_AN_OP.powi(ops);
            if score < least_score && (ops == 0 || (self.can_add_ops && pays)) {
                least_score = score;
                best = Some(Change {
                    shifts,
                    factors,
                    score,
                });
            }
        };

        let may_scale = self.can_scale && (self.can_add_ops || self.ending.product.is_some());
        for (shifts, model) in [(false, Some(plain)), (true, shifted)] {
            let Some(model) = model else { continue };
            offer(shifts, None, model.plain_noise());
            if may_scale && let Some(Choice { factors, noise }) = model.best_factors(|own| own) {
                offer(shifts, Some(factors), noise);
            }
        }
        best
    }
}

/// Padding adds zeros, which a shift would not reach.
fn sees_no_padding(layer: OpSite) -> bool {
    let shape = layer.layer_weights().map_or(&[][..], Tensor::shape);
    matches!(
        (layer.op.code, shape),
        (Code::FullyConnected, _) | (Code::Conv2d, [_, 1, 1, _])
    )
}

impl Ending {
    /// `source` computes a tensor that only the layers read.
    fn of(source: OpSite) -> Ending {
        let Some(sum) = WithConstant::of(source, Code::Add) else {
            return Ending {
                product: WithConstant::of(source, Code::Mul),
                sum: None,
            };
        };
        let term = source.op.inputs[1 - sum.position];
        let before = source
            .source_of(term)
            .filter(|_| source.readers(term).len() == 1);
        Ending {
            product: before.and_then(|before| WithConstant::of(before, Code::Mul)),
            sum: Some(sum),
        }
    }
}

impl WithConstant {
    /// For an op of `code` with one number, or one for each channel.
    fn of(site: OpSite, code: Code) -> Option<WithConstant> {
        let is_linear = site.op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None;
        if site.op.code != code || site.rule().is_none() || !is_linear {
            return None;
        }
        let is_by_channel = |&operand: &Value| {
            let constant = float_constant(site.graph, operand);
            constant.is_some_and(|own| own.len() == own.shape().last().copied().unwrap_or(1))
        };
        let position = site.op.inputs.iter().position(is_by_channel)?;
        let other = site.graph.ty(site.op.inputs[1 - position]);
        let keeps_shape = other.same_shape(site.graph.ty(site.op.output()));
        keeps_shape.then_some(WithConstant {
            id: site.id,
            position,
        })
    }

    /// Replaces each channel's number.
    fn change(
        self,
        draft: &mut Draft,
        index: usize,
        count: usize,
        new: impl Fn(usize, f32) -> f32,
    ) {
        let graph = &draft.module.graphs[index];
        let Some(old) = graph.as_constant(graph.op(self.id).inputs[self.position]) else {
            return;
        };
        let old = old.values::<f32>();
        let numbers = (0..count).map(|channel| new(channel, old[channel % old.len()]));
        let constant = Tensor::vector(numbers.collect());
        draft.set_constant((index, self.id), self.position, constant);
    }
}

impl SmoothInput {
    pub fn apply(self, draft: &mut Draft) -> Result<()> {
        let index = self.index;
        let scaled = self.scaled(draft)?;
        let input = self.shifted(draft, scaled)?;
        draft.set_rescaled((index, input), self.range);

        for &layer in &self.layers {
            let place = (index, layer);
            let roles = crate::ops::Roles::of(OpSite::at(&draft.module, place).op);
            draft.set_operand(place, roles.input.unwrap_or(0), input);
            if let Some(shifts) = &self.shifts {
                draft.shift_inputs(place, shifts);
            }
            if let Some(factors) = &self.factors
                && let Some(weights) = draft.multiply_inputs(place, factors)
            {
                for &(lookup, _) in self.tied.iter().filter(|tied| tied.1 == layer) {
                    draft.set_operand((index, lookup), 0, weights);
                    let rows = draft.module.graphs[index].op(lookup).output();
                    draft.multiply_after((index, lookup), reciprocals(factors))?;
                    draft.set_rescaled((index, rows), Range::ALL);
                }
            }
        }
        Ok(())
    }

    /// The tensor, divided by the factors.
    fn scaled(&self, draft: &mut Draft) -> Result<Value> {
        let Some(factors) = &self.factors else {
            return Ok(self.value);
        };
        let Some(product) = self.ending.product else {
            let scaled = self.emit(draft, Code::Mul, self.value, reciprocals(factors))?;
            draft.set_rescaled((self.index, scaled), self.product_range);
            return Ok(scaled);
        };
        for op in [product].into_iter().chain(self.ending.sum) {
            op.change(draft, self.index, factors.len(), |channel, old| {
                old / factors[channel]
            });
        }
        let result = draft.module.graphs[self.index].op(product.id).output();
        draft.set_rescaled((self.index, result), self.product_range);
        Ok(self.value)
    }

    /// `scaled` less its means.
    fn shifted(&self, draft: &mut Draft, scaled: Value) -> Result<Value> {
        let Some(shifts) = &self.shifts else {
            return Ok(scaled);
        };
        let factor = |channel: usize| self.factors.as_ref().map_or(1.0, |own| own[channel]);
        let term = |channel: usize| -shifts[channel] / factor(channel);
        match self.ending.sum.filter(|_| scaled == self.value) {
            Some(sum) => {
                sum.change(draft, self.index, shifts.len(), |channel, old| {
                    old + term(channel)
                });
                Ok(scaled)
            }
            None => self.emit(
                draft,
                Code::Add,
                scaled,
                (0..shifts.len()).map(term).collect(),
            ),
        }
    }

    /// A float op, in front of the first of the layers.
    fn emit(&self, draft: &mut Draft, code: Code, x: Value, numbers: Vec<f32>) -> Result<Value> {
        let graph = &draft.module.graphs[self.index];
        let first = graph.op_ids().find(|id| self.layers.contains(id));
        draft.emit((self.index, first.unwrap_or(OpId::RETURN)), None, |b| {
            let operands = [x, b.constant(Tensor::vector(numbers))];
            b.apply(code, &operands)
        })
    }
}
