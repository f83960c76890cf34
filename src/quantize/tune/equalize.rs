//! Moves the sizes of channels from one layer's results into the next layers' weights.

use super::View;
use super::groups::{Group, Source, group_around};
use super::noise::{Grid, NoiseModel, Rounded, rounding_mode};
use crate::ir::{OpId, Value, attrs};
use crate::ops::{Builder, Roles};
use crate::quantize::draft::Draft;
use crate::quantize::observe::{Channels, Range, quantile};
use crate::quantize::scales;
use crate::quantize::sites::{Located, OpSite, sites};
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

/// Factors must leave no more than this share of the noise.
const WORTHWHILE: f32 = 0.9;
/// Where they add ops, they must leave less, and remove at least this much.
const WORTH_OPS: f32 = 0.5;
const LEAST_NOISE_FOR_OPS: f32 = 1e-3;
/// ReLU6 cuts an enlarged channel off early. That must lie this far above all that the samples have shown.
const CAP_HEADROOM: f32 = 1.5;
const CAP: f32 = 6.0;
/// The int8 steps of a hard swish's gate, on which -3, 3 and 6 all lie.
const GATE_STEP: f32 = 3.0 / 127.0;

pub struct Equalization {
    index: usize,
    factors: Vec<f32>,
    /// With the ranges that they have afterwards.
    tensors: Vec<(Value, Range)>,
    sources: Vec<Scaled>,
    sinks: Vec<OpId>,
}

/// A source.
struct Scaled {
    layer: OpId,
    gate: Option<OpId>,
    /// That of its result, once that is divided by the factors.
    range: Range,
}

pub fn choose(view: &View) -> Vec<Equalization> {
    let mut visited = FxHashSet::default();
    let layers = sites(&view.draft.module);
    let groups: Vec<_> = layers
        .filter_map(|site| group_around(view, site, &mut visited))
        .collect();
    groups
        .par_iter()
        .filter_map(|group| equalization(view, group))
        .collect()
}

fn equalization(view: &View, group: &Group) -> Option<Equalization> {
    let index = group.sinks.first()?.index;
    let channels = |value| view.channels((index, value));
    let adds_ops = group.sources.iter().any(|source| source.gate.is_some());
    let layers = group.sources.iter().map(|source| &source.layer);
    let is_int8 =
        |site: &OpSite| view.draft.precisions.activations(site.place()) == Some(DType::I8);
    if adds_ops && !layers.chain(&group.sinks).any(is_int8) {
        return None;
    }

    let model = noise_model(view, group)?;
    let least_factors = least_factors(
        group
            .capped
            .iter()
            .map(|&value| channels(value))
            .collect::<Option<_>>()?,
    );
    let choice =
        model.best_factors(|wanted| allowed(wanted, least_factors.as_deref(), adds_ops))?;
    let before = model.plain_noise();
    let is_worthwhile = if adds_ops {
        choice.noise < WORTH_OPS * before && before - choice.noise > LEAST_NOISE_FOR_OPS
    } else {
        choice.noise < WORTHWHILE * before
    };
    if !is_worthwhile {
        return None;
    }

    let range_of = |value| Some(channels(value)?.range_over(&choice.factors));
    let with_range = |&value: &Value| Some((value, range_of(value)?));
    let scaled = |source: &Source| {
        Some(Scaled {
            layer: source.layer.id,
            gate: source.gate.map(|gate| gate.id),
            range: range_of(source.layer.op.output())?,
        })
    };
    Some(Equalization {
        index,
        tensors: group
            .tensors
            .iter()
            .map(with_range)
            .collect::<Option<_>>()?,
        sources: group.sources.iter().map(scaled).collect::<Option<_>>()?,
        sinks: group.sinks.iter().map(|sink| sink.id).collect(),
        factors: choice.factors,
    })
}

fn noise_model(view: &View, group: &Group) -> Option<NoiseModel> {
    let mut model = NoiseModel::default();
    for &sink in &group.sinks {
        model.add_layer(
            view,
            sink,
            view.channels((sink.index, sink.layer_input()?))?,
        )?;
    }

    for &Source { layer, .. } in &group.sources {
        let result = layer.op.output();
        let is_counted = group
            .sinks
            .iter()
            .any(|sink| sink.layer_input() == Some(result));
        if let Some(dtype) = view.draft.precisions.activations(layer.place())
            && !is_counted
        {
            let channels = view.channels((layer.index, result))?;
            model.tensors.push(Rounded {
                harm: harms(&model.shares, &channels.variances()),
                grid: Grid::of(dtype),
                channels,
            });
        }
        if rounding_mode(view, layer).is_some() && view.cx.settings.is_per_tensor(layer.op) {
            model
                .tensors
                .push(rows_with_one_scale(layer, &model.shares)?);
        }
    }
    Some(model)
}

/// Noise in a channel harms the outputs by the channel's share of them, over its own power.
fn harms(shares: &[f32], powers: &[f32]) -> Vec<f32> {
    let harm = |(share, power): (&f32, &f32)| if *power > 0.0 { share / power } else { 0.0 };
    shares.iter().zip(powers).map(harm).collect()
}

/// A source's weights with one scale are rounded like a tensor whose channels are their rows.
fn rows_with_one_scale(layer: OpSite, shares: &[f32]) -> Option<Rounded> {
    /// A row's largest weight has about this many times the power of a typical one.
    const PEAK_POWER: f32 = 9.0;
    let axis = Roles::of(layer.op).axes?.channel;
    let peaks = scales::magnitudes(layer.layer_weights()?, Some(axis))?;
    let powers: Vec<_> = peaks.iter().map(|peak| peak * peak / PEAK_POWER).collect();
    let mut channels = Channels::of(&peaks, peaks.len(), 0, false);
    // Weights are known exactly.
    channels.halves = [peaks.clone(), peaks];
    Some(Rounded {
        channels,
        grid: Grid::Fixed(127.0),
        harm: harms(shares, &powers),
    })
}

/// `None` if no tensor is capped.
fn least_factors(capped: Vec<Channels>) -> Option<Vec<f32>> {
    let highs = capped.into_iter().map(|channels| channels.highs);
    let highest = highs.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect())?;
    let least = |high: f32| (CAP_HEADROOM * high / CAP).min(1.0);
    Some(highest.into_iter().map(least).collect())
}

/// No factor is above 1, since a cap cannot be raised. A gate's constant must hold the factors exactly in int8.
fn allowed(wanted: Vec<f32>, least: Option<&[f32]>, has_gates: bool) -> Vec<f32> {
    /// Below a cap, the few channels with the largest factors give theirs up rather than move all others.
    const CAPPED_QUANTILE: f32 = 0.9;
    let share = if least.is_some() {
        CAPPED_QUANTILE
    } else {
        1.0
    };
    let largest = quantile(wanted.clone(), share).unwrap_or(1.0);

    let factor = |(channel, wanted): (usize, f32)| {
        let factor = (wanted / largest)
            .min(1.0)
            .max(least.map_or(0.0, |own| own[channel]));
        if has_gates {
            (factor * 255.0).ceil() / 255.0
        } else {
            factor
        }
    };
    wanted.into_iter().enumerate().map(factor).collect()
}

impl Equalization {
    pub fn tensors(&self) -> impl Iterator<Item = Located> {
        self.tensors.iter().map(|&(value, _)| (self.index, value))
    }

    pub fn apply(self, draft: &mut Draft) -> Result<()> {
        for &(value, range) in &self.tensors {
            draft.set_rescaled((self.index, value), range);
        }
        for &sink in &self.sinks {
            draft.multiply_inputs((self.index, sink), &self.factors);
        }
        for source in &self.sources {
            let gate = source
                .gate
                .map(|id| (id, draft.module.graphs[self.index].op(id).code));
            match gate {
                Some((id, Code::HardSwish)) => self.split_hard_swish(draft, source, id)?,
                Some((id, _)) => self.restore_for_logistic(draft, source, id)?,
                None => draft.divide_results((self.index, source.layer), &self.factors),
            }
        }
        Ok(())
    }

    /// `x * relu6(x + 3) / 6` becomes `y * relu6(6s * y + 3)`, where the layer gives `y = x / 6s`.
    fn split_hard_swish(&self, draft: &mut Draft, source: &Scaled, id: OpId) -> Result<()> {
        let index = self.index;
        let factors: Vec<_> = self.factors.iter().map(|factor| CAP * factor).collect();
        draft.divide_results((index, source.layer), &factors);

        let graph = &mut draft.module.graphs[index];
        let mark = graph.op_capacity();
        let op = graph.op(id).clone();
        let result_range = draft.ranges.get(index, graph, op.output());
        let scaled = op.inputs[0];
        let mut pieces = Vec::new();
        Builder::try_replace(graph, id, |b| {
            let factors = b.constant(Tensor::vector(factors));
            let restored = b.mul(scaled, factors)?;
            let operands = [restored, b.scalar_like(scaled, 3.0)];
            let capped = attrs![FUSED_ACTIVATION_FUNCTION = Activation::Relu6];
            let gate = b.emit(Code::Add, &operands, capped)?;
            pieces = vec![restored, gate, b.mul(scaled, gate)?];
            Ok(Some(vec![pieces[2]]))
        })?;
        draft.adopt_pieces((index, id), mark);

        let in_steps = |ends: [f32; 2]| Range::between(ends.map(|end| end * GATE_STEP));
        draft
            .ranges
            .set((index, pieces[0]), in_steps([-128.0, 127.0]));
        draft.ranges.set((index, pieces[1]), in_steps([0.0, 255.0]));
        draft.set_rescaled((index, pieces[2]), result_range.unwrap_or(Range::ALL));
        let Range { low, high } = source.range;
        draft.set_rescaled((index, scaled), Range::between([low / CAP, high / CAP]));
        Ok(())
    }

    fn restore_for_logistic(&self, draft: &mut Draft, source: &Scaled, id: OpId) -> Result<()> {
        let index = self.index;
        draft.divide_results((index, source.layer), &self.factors);

        let graph = &mut draft.module.graphs[index];
        let mark = graph.op_capacity();
        let scaled = graph.op(id).inputs[0];
        let true_range = draft.ranges.get(index, graph, scaled);
        let mut b = Builder::before(graph, id);
        let factors = b.constant(Tensor::vector(self.factors.clone()));
        let restored = b.mul(scaled, factors)?;
        b.set_inputs(id, &[restored]);

        draft.adopt_pieces((index, id), mark);
        draft
            .ranges
            .set((index, restored), true_range.unwrap_or(Range::ALL));
        draft.set_rescaled((index, scaled), source.range);
        Ok(())
    }
}
