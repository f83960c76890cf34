//! Chooses int8 ranges by their error, not by the extremes.
//!
//! A narrower range has finer steps for all values, and cuts off a few. A histogram of each tensor shows where the sum of
//! both errors is least. This is done only where layers follow and average the error out: an output, a softmax or a
//! normalization may depend on just the largest values.

use crate::eval::Evaluator;
use crate::ir::{Graph, Module, Value};
use crate::ops;
use crate::progress::Phase;
use crate::quantize::Context;
use crate::quantize::draft::Draft;
use crate::quantize::observe::{Held, Range, Watcher, play_apart, samples_together};
use crate::quantize::sites::{Located, OpSite, floats, sites_in};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

const BINS: usize = 1024;
/// The work of the samples that fill the histograms, and how many there are at least.
const HISTOGRAM_WORK: usize = 4_000_000_000;
const LEAST_SAMPLES: usize = 12;
/// Of a larger tensor, only some elements are counted. Each stride is a prime, so that all channels get their turn.
const COUNTED_ELEMENTS: usize = 1 << 15;
const STRIDES: [usize; 10] = [1, 7, 13, 29, 61, 127, 251, 509, 1021, 2039];
/// Fewer values than this do not show how rare the extremes are.
const LEAST_VALUES: u64 = 8192;
/// Values that are cut off err alike and come in clusters, so they harm more than rounding does.
const CUT_WEIGHT: f64 = 4.0;
/// Each end is tried at this many places, each this share of the one before.
const TRIED_ENDS: i32 = 40;
const SHRINKING: f64 = 0.94;

pub fn narrow(draft: &mut Draft, held: &[Held], cx: &Context) -> Result<()> {
    let ranges = clippable(draft);
    if ranges.is_empty() {
        return Ok(());
    }
    let budget = cx.settings.effort.scaled(HISTOGRAM_WORK);
    let least = cx.settings.effort.scaled(LEAST_SAMPLES);
    let samples = held
        .iter()
        .flat_map(|own| own.fitted().iter().take(own.count_within(budget, least)));
    let samples: Vec<_> = samples.collect();

    let evaluator = Evaluator::new(&draft.module);
    let counter = || Counter {
        ranges: &ranges,
        histograms: FxHashMap::default(),
    };
    let mut counters: Vec<_> = (0..samples_together()).map(|_| counter()).collect();
    for group in samples.chunks(counters.len()) {
        cx.monitor.report(Phase::Fitting, 0, None)?;
        play_apart(&evaluator, group, &mut counters[..group.len()])?;
    }

    let mut histograms = FxHashMap::<_, Histogram>::default();
    for (value, histogram) in counters.into_iter().flat_map(|counter| counter.histograms) {
        let total = histograms
            .entry(value)
            .or_insert_with(|| Histogram::new(histogram.range));
        total.add_all(&histogram);
    }
    for (value, histogram) in histograms {
        draft.ranges.set(value, histogram.best_range());
    }
    Ok(())
}

/// The tensors that are rounded to int8 and lead only to layers, with their ranges.
fn clippable(draft: &Draft) -> FxHashMap<Located, Range> {
    let is_int8 = |site: OpSite| draft.precisions.activations(site.place()) == Some(DType::I8);
    let mut ranges = FxHashMap::default();
    for index in 0..draft.module.graphs.len() {
        for (site, value) in leading_to_layers(&draft.module, index) {
            if site.readers(value).chain([site]).any(is_int8)
                && !is_gate(site.graph, value)
                && let Some(range) = draft.ranges.get(index, site.graph, value)
                && (range.high - range.low).is_normal()
            {
                ranges.insert((index, value), range);
            }
        }
    }
    ranges
}

/// The results of one graph's ops that reach nothing but layers, through ops that are tolerant.
fn leading_to_layers(module: &Module, index: usize) -> Vec<(OpSite<'_>, Value)> {
    let mut found = Vec::new();
    let mut values = FxHashSet::default();
    for site in sites_in(module, index)
        .collect::<Vec<_>>()
        .into_iter()
        .rev()
    {
        for value in floats(site.graph, &site.op.outputs) {
            let leads_there = |reader: OpSite| {
                let mut results = reader.op.outputs.iter();
                reader.layer_input() == Some(value)
                    || (is_tolerant(reader.op.code) && results.all(|own| values.contains(own)))
            };
            if site.readers(value).all(leads_there) {
                values.insert(value);
                found.push((site, value));
            }
        }
    }
    found
}

/// Whether cutting an operand off changes the result by no more than that.
fn is_tolerant(code: Code) -> bool {
    use Code::*;
    ops::only_moves(code)
        || matches!(
            code,
            Add | Sub | Mul | Mean | AveragePool2d | MaxPool2d | ResizeBilinear
        )
        || matches!(
            code,
            Relu | Relu6 | LeakyRelu | Prelu | HardSwish | Gelu | Logistic | Tanh
        )
}

/// The two tensors of a hard swish's gate have a range on which its constants lie exactly.
fn is_gate(graph: &Graph, value: Value) -> bool {
    let adds_three = |id| {
        let op = graph.op(id);
        let term = op.inputs.get(1).and_then(|&term| graph.as_constant(term));
        op.code == Code::Add && term.is_some_and(|term| term.uniform_value() == Some(3.0))
    };
    graph
        .producer(value)
        .into_iter()
        .chain(graph.users(value))
        .any(adds_three)
}

struct Counter<'a> {
    ranges: &'a FxHashMap<Located, Range>,
    histograms: FxHashMap<Located, Histogram>,
}

impl Watcher for Counter<'_> {
    fn see(&mut self, index: usize, value: Value, tensor: &Tensor) {
        if let Some(&range) = self.ranges.get(&(index, value)) {
            let histogram = self.histograms.entry((index, value));
            histogram
                .or_insert_with(|| Histogram::new(range))
                .count(tensor);
        }
    }
}

/// An element that is counted stands for those that are skipped. Zeros are left out, since every range holds them exactly.
struct Histogram {
    range: Range,
    counts: Vec<u64>,
}

impl Histogram {
    fn new(range: Range) -> Histogram {
        Histogram {
            range,
            counts: vec![0; BINS],
        }
    }

    fn count(&mut self, tensor: &Tensor) {
        let channels = tensor.shape().last().copied().unwrap_or(1);
        let suits = |&stride: &usize| {
            tensor.len() <= stride * COUNTED_ELEMENTS
                && (stride == 1 || !channels.is_multiple_of(stride))
        };
        let stride = STRIDES
            .into_iter()
            .find(suits)
            .unwrap_or(STRIDES[STRIDES.len() - 1]);
        let Range { low, high } = self.range;
        let bins_per_unit = BINS as f32 / (high - low);
        for &value in tensor.values::<f32>().iter().step_by(stride) {
            let bin = ((value - low) * bins_per_unit) as usize;
            self.counts[bin.min(BINS - 1)] += if value == 0.0 { 0 } else { stride as u64 };
        }
    }

    fn add_all(&mut self, other: &Histogram) {
        for (count, other) in self.counts.iter_mut().zip(&other.counts) {
            *count += other;
        }
    }

    fn best_range(mut self) -> Range {
        if self.counts.iter().sum::<u64>() < LEAST_VALUES {
            return self.range;
        }
        // The extremes may have been in samples or elements that were not counted.
        self.counts[0] += 1;
        self.counts[BINS - 1] += 1;

        let mut ends = [self.range.low, self.range.high].map(f64::from);
        for end in [1, 0, 1] {
            let extreme = f64::from([self.range.low, self.range.high][end]);
            // A range always reaches zero, so an end on its other side has nothing to gain.
            let shares = (0..TRIED_ENDS).map(|step| SHRINKING.powi(step));
            let shares = shares.take(if (extreme > 0.0) == (end == 1) {
                usize::MAX
            } else {
                1
            });
            let tried = shares.map(|share| {
                let mut own = ends;
                own[end] = share * extreme;
                (self.error(own), own)
            });
            ends = tried
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map_or(ends, |best| best.1);
        }
        let [low, high] = ends.map(|end| end as f32);
        Range::between([low.min(high), high.max(low)])
    }

    /// The sum of the squared errors.
    fn error(&self, [low, high]: [f64; 2]) -> f64 {
        let step = (high.max(0.0) - low.min(0.0)) / 255.0;

        let first = f64::from(self.range.low);
        let width = (f64::from(self.range.high) - first) / BINS as f64;
        let of_bin = |(bin, &count): (usize, &u64)| {
            let value = first + (bin as f64 + 0.5) * width;
            let cut = (value - high).max(low - value).max(0.0);
            count as f64 * (step * step / 12.0 + CUT_WEIGHT * cut * cut)
        };
        self.counts.iter().enumerate().map(of_bin).sum()
    }
}
