//! Measures a plan: runs the module that it gives beside the float one, and compares their results.

use super::apply::{Quantized, apply};
use super::observe::{Sample, TestSamples};
use super::plan::Plan;
use super::sites::label;
use crate::eval::{Evaluator, Noise, Observer, Session};
use crate::ir::{Entry, Graph, Module, Value};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// How a calibrated model compares with the float one.
#[derive(Default)]
pub struct Accuracy {
    pub outputs: Vec<(String, Noise)>,
    /// Every op's result, on the first sample.
    pub layers: Vec<(String, Noise)>,
    /// The ops that stay in float to restore accuracy.
    pub kept_float: Vec<String>,
    /// How many samples were calibrated on.
    pub samples: usize,
}

impl Accuracy {
    /// The name and the ratio of the output with the lowest ratio.
    pub(super) fn worst(&self) -> (&str, f64) {
        let ratios = self
            .outputs
            .iter()
            .map(|(name, noise)| (name.as_str(), noise.snr_db()));
        ratios
            .reduce(|worst, other| if other.1 < worst.1 { other } else { worst })
            .unwrap_or(("", f64::INFINITY))
    }
}

/// A tensor of the float module whose accuracy counts.
struct Probe {
    name: String,
    value: Value,
}

/// What one run gives for each probe of its entry, if it computes it.
type Readings = Vec<Option<Tensor>>;

pub struct Meter<'a> {
    float: &'a Module,
    evaluator: Evaluator<'a>,
    /// By entry.
    probes: Vec<Vec<Probe>>,
    samples: TestSamples<'a>,
    /// What the float module gives for each held sample.
    references: Vec<Readings>,
}

impl<'a> Meter<'a> {
    pub fn new(float: &'a Module, samples: TestSamples<'a>) -> Result<Self> {
        let probes = float
            .entries
            .iter()
            .map(|entry| probes(float, entry))
            .collect();
        let mut meter = Meter {
            float,
            evaluator: Evaluator::new(float),
            probes,
            samples,
            references: Vec::new(),
        };
        meter.references = meter.read_held(&meter.evaluator, None)?;
        Ok(meter)
    }

    /// The lowest ratio of any output, on the held samples.
    pub fn worst_db(&self, plan: &Plan) -> Result<f64> {
        let quantized = apply(self.float, plan)?;
        let outputs = self.compare_held(&quantized, &Evaluator::new(&quantized.module))?;
        Ok(Accuracy {
            outputs,
            ..Accuracy::default()
        }
        .worst()
        .1)
    }

    pub fn measure(&self, plan: &Plan) -> Result<Accuracy> {
        let quantized = apply(self.float, plan)?;
        let evaluator = Evaluator::new(&quantized.module);
        let outputs = match self.samples.whole_sequence(&self.evaluator) {
            Some(sequence) => self.compare_sequence(sequence, &quantized, &evaluator)?,
            None => self.compare_held(&quantized, &evaluator)?,
        };
        Ok(Accuracy {
            outputs,
            layers: self.compare_layers(&quantized, &evaluator)?,
            kept_float: Vec::new(),
            samples: self.samples.count,
        })
    }

    /// A model with state sees its samples in order, as it would in an app. Any other takes them on all cores.
    fn read_held(
        &self,
        evaluator: &Evaluator,
        quantized: Option<&Quantized>,
    ) -> Result<Vec<Readings>> {
        let held = &self.samples.held;
        if evaluator.has_state() {
            let mut session = evaluator.session();
            return held
                .iter()
                .map(|sample| self.read(&mut session, sample, quantized))
                .collect();
        }
        held.par_iter()
            .map(|sample| self.read(&mut evaluator.session(), sample, quantized))
            .collect()
    }

    /// Runs the quantized module, or the float one if there is none.
    fn read(
        &self,
        session: &mut Session,
        sample: &Sample,
        quantized: Option<&Quantized>,
    ) -> Result<Readings> {
        let entry_graph = self.float.entries[sample.entry].graph;
        let probes = &self.probes[sample.entry];
        let mut found = FxHashMap::default();
        let outputs = self.run(session, sample, &mut |index, value, tensor| {
            let source = match quantized {
                Some(quantized) => quantized.sources[index].get(&value).copied(),
                None => Some(value),
            };
            if let Some(source) = source
                && index == entry_graph
                && probes.iter().any(|probe| probe.value == source)
            {
                found.insert(source, tensor.clone());
            }
        })?;
        // An output counts as the app gets it, after any conversion.
        found.extend(
            self.float.graphs[entry_graph]
                .outputs()
                .iter()
                .copied()
                .zip(outputs),
        );
        Ok(probes
            .iter()
            .map(|probe| found.get(&probe.value).cloned())
            .collect())
    }

    fn run(
        &self,
        session: &mut Session,
        sample: &Sample,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        session.run(
            self.float.entries[sample.entry].graph,
            sample.inputs.clone(),
            observer,
        )
    }

    fn compare_held(
        &self,
        quantized: &Quantized,
        evaluator: &Evaluator,
    ) -> Result<Vec<(String, Noise)>> {
        let readings = self.read_held(evaluator, Some(quantized))?;
        let mut sums = NoiseSums::new(&self.probes);
        for ((sample, wanted), found) in self
            .samples
            .held
            .iter()
            .zip(&self.references)
            .zip(&readings)
        {
            sums.add(sample.entry, wanted, found);
        }
        Ok(sums.named(&self.probes))
    }

    fn compare_sequence(
        &self,
        sequence: impl Iterator<Item = Result<Sample>>,
        quantized: &Quantized,
        evaluator: &Evaluator,
    ) -> Result<Vec<(String, Noise)>> {
        let mut float_session = self.evaluator.session();
        let mut session = evaluator.session();
        let mut sums = NoiseSums::new(&self.probes);
        for sample in sequence {
            let sample = sample?;
            let wanted = self.read(&mut float_session, &sample, None)?;
            let found = self.read(&mut session, &sample, Some(quantized))?;
            sums.add(sample.entry, &wanted, &found);
        }
        Ok(sums.named(&self.probes))
    }

    /// On the first sample, since all of its float tensors are held at once.
    fn compare_layers(
        &self,
        quantized: &Quantized,
        evaluator: &Evaluator,
    ) -> Result<Vec<(String, Noise)>> {
        let sample = &self.samples.held[0];
        let mut references = FxHashMap::default();
        self.run(
            &mut self.evaluator.session(),
            sample,
            &mut |index, value, tensor| {
                references
                    .entry((index, value))
                    .or_insert_with(|| tensor.clone());
            },
        )?;

        let mut layers = Vec::new();
        self.run(
            &mut evaluator.session(),
            sample,
            &mut |index, value, tensor| {
                let graph = &quantized.module.graphs[index];
                if let Some(&source) = quantized.sources[index].get(&value)
                    && let Some(reference) = references.remove(&(index, source))
                    && let Some(id) = graph.producer(value)
                    && reference.dtype().is_float()
                {
                    layers.push((label(graph.op(id)), Noise::between(&reference, tensor)));
                }
            },
        )?;
        Ok(layers)
    }
}

/// By entry and probe; `None` until a sample has given both tensors.
struct NoiseSums(Vec<Vec<Option<Noise>>>);

impl NoiseSums {
    fn new(probes: &[Vec<Probe>]) -> NoiseSums {
        NoiseSums(probes.iter().map(|own| vec![None; own.len()]).collect())
    }

    fn add(&mut self, entry: usize, wanted: &Readings, found: &Readings) {
        for (sum, pair) in self.0[entry].iter_mut().zip(wanted.iter().zip(found)) {
            // A size that depends on the data may differ, and then no element has a counterpart.
            if let (Some(wanted), Some(found)) = pair
                && wanted.shape() == found.shape()
            {
                *sum = Some(sum.unwrap_or_default().plus(Noise::between(wanted, found)));
            }
        }
    }

    fn named(self, probes: &[Vec<Probe>]) -> Vec<(String, Noise)> {
        let pairs = probes.iter().flatten().zip(self.0.into_iter().flatten());
        pairs
            .filter_map(|(probe, sum)| Some((probe.name.clone(), sum?)))
            .collect()
    }
}

/// An entry's real outputs. A class index or a detection's rank flips on the smallest error, so the real numbers that decide
/// it stand in for it.
fn probes(module: &Module, entry: &Entry) -> Vec<Probe> {
    let graph = &module.graphs[entry.graph];
    let scope = match &entry.key {
        Some(key) if module.entries.len() > 1 => format!("{key}: "),
        _ => String::new(),
    };
    let probe = |name: &str, value| Probe {
        name: format!("{scope}{name}"),
        value,
    };
    let real_outputs = entry
        .outputs
        .iter()
        .zip(graph.outputs())
        .filter(|&(_, &output)| is_real(graph, output));
    let mut probes: Vec<_> = real_outputs
        .map(|(name, &output)| probe(name, output))
        .collect();

    let mut seen: FxHashSet<_> = probes.iter().map(|probe| probe.value).collect();
    let mut pending = graph.outputs().to_vec();
    while let Some(value) = pending.pop() {
        let Some(id) = graph.producer(value).filter(|_| seen.insert(value)) else {
            continue;
        };
        let op = graph.op(id);
        if is_real(graph, value) {
            probes.push(probe(&label(op), value));
        } else if !matches!(op.code, Code::Shape | Code::Rank) {
            pending.extend(&op.inputs);
        }
    }
    probes
}

/// A custom op's floats may be classes and counts.
fn is_real(graph: &Graph, value: Value) -> bool {
    graph.dtype(value).is_float()
        && graph
            .producer(value)
            .is_none_or(|id| graph.op(id).code != Code::Custom)
}
