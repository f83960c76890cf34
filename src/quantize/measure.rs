//! Measures a plan: runs the module that it gives beside the float one, and compares their results.

use super::apply::{Quantized, apply};
use super::observe::{AllSamples, Player, Sample, Samples, TestSamples};
use super::plan::Plan;
use super::sites::label;
use crate::eval::{Evaluator, Figure, Noise, OutputPair, Outputs, Runtime, detection_outputs};
use crate::ir::{Entry, Graph, Module, Value};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::OnceCell;

/// How many samples' results each thread holds at a time.
const READINGS_PER_THREAD: usize = 4;

/// How a calibrated model compares with the float one.
#[derive(Default)]
pub struct Accuracy {
    pub outputs: Vec<(String, Figure)>,
    /// Every op's result, on the first sample.
    pub layers: Vec<(String, Figure)>,
    /// The ops that stay in float to restore accuracy.
    pub kept_float: Vec<String>,
    /// How many samples were calibrated on.
    pub samples: usize,
    /// How many of them the outputs were measured on.
    pub measured_samples: usize,
}

impl Accuracy {
    /// The output with the lowest ratio.
    pub(super) fn worst(&self) -> Option<&(String, Figure)> {
        let outputs = self.outputs.iter();
        outputs.min_by(|a, b| a.1.snr_db.total_cmp(&b.1.snr_db))
    }

    pub(super) fn worst_db(&self) -> f64 {
        self.worst()
            .map_or(f64::INFINITY, |(_, figure)| figure.snr_db)
    }
}

/// Which of the [`TestSamples`] are run.
#[derive(Clone, Copy)]
pub enum Extent {
    Few,
    All,
}

/// A tensor of the float module whose accuracy counts.
struct Probe {
    name: String,
    value: Value,
    is_detection: bool,
}

/// What one run gives for each probe of its entry, if it computes it.
type Readings = Vec<Option<Tensor>>;

pub struct Meter<'a> {
    float: Subject<'a>,
    runtime: Runtime,
    /// By entry.
    probes: Vec<Vec<Probe>>,
    samples: TestSamples<'a>,
    /// What the float module gives for the few samples, once a search has asked.
    few_references: OnceCell<Vec<Readings>>,
}

/// A module that is run.
struct Subject<'a> {
    evaluator: Evaluator<'a>,
    /// `None` for the float module.
    quantized: Option<&'a Quantized>,
}

impl<'a> Subject<'a> {
    fn of(quantized: &'a Quantized, runtime: Runtime) -> Self {
        Subject {
            evaluator: Evaluator::following(&quantized.module, runtime),
            quantized: Some(quantized),
        }
    }

    /// The float module's tensor that `value` stands for.
    fn source(&self, index: usize, value: Value) -> Option<Value> {
        match self.quantized {
            Some(quantized) => quantized.sources[index].get(&value).copied(),
            None => Some(value),
        }
    }
}

impl<'a> Meter<'a> {
    pub fn new(float: &'a Module, samples: TestSamples<'a>, runtime: Runtime) -> Self {
        let entries = float.entries.iter();
        Meter {
            float: Subject {
                evaluator: Evaluator::new(float),
                quantized: None,
            },
            runtime,
            probes: entries.map(|entry| probes(float, entry)).collect(),
            samples,
            few_references: OnceCell::new(),
        }
    }

    /// Whether [`Extent::All`] has more samples than [`Extent::Few`].
    pub fn has_more_than_few(&self) -> bool {
        self.measured_count() > self.samples.few.len()
    }

    /// The lowest ratio of any output.
    pub fn worst_db(&self, plan: &Plan, extent: Extent) -> Result<f64> {
        let quantized = apply(self.float.evaluator.module(), plan)?;
        let accuracy = Accuracy {
            outputs: self.compare(&Subject::of(&quantized, self.runtime), extent)?,
            ..Accuracy::default()
        };
        Ok(accuracy.worst_db())
    }

    pub fn measure(&self, plan: &Plan) -> Result<Accuracy> {
        let quantized = apply(self.float.evaluator.module(), plan)?;
        let subject = Subject::of(&quantized, self.runtime);
        Ok(Accuracy {
            outputs: self.compare(&subject, Extent::All)?,
            layers: self.compare_layers(&subject)?,
            kept_float: Vec::new(),
            samples: self.samples.count,
            measured_samples: self.measured_count(),
        })
    }

    fn measured_count(&self) -> usize {
        match &self.samples.all {
            AllSamples::Spread(samples) => samples.len(),
            AllSamples::Sequence(_) => self.samples.count,
        }
    }

    fn reader(&self) -> Reader<'_> {
        Reader {
            float: self.float.evaluator.module(),
            probes: &self.probes,
            samples: &self.samples,
        }
    }

    fn compare(&self, subject: &Subject, extent: Extent) -> Result<Vec<(String, Figure)>> {
        let reader = self.reader();
        let mut sums = Sums::new(&self.probes);
        match (extent, &self.samples.all) {
            (Extent::Few, _) => {
                let few = &self.samples.few;
                sums.add_all(few, self.few_references()?, &reader.read_all(subject, few)?);
            }
            (Extent::All, AllSamples::Spread(samples)) => {
                for group in samples.chunks(READINGS_PER_THREAD * rayon::current_num_threads()) {
                    let wanted = reader.read_all(&self.float, group)?;
                    sums.add_all(group, &wanted, &reader.read_all(subject, group)?);
                }
            }
            (Extent::All, AllSamples::Sequence(source)) => {
                let feedback = &self.samples.feedback;
                let mut float_player = reader.player(&self.float);
                let mut player = reader.player(subject);
                for sample in Samples::new(&self.float.evaluator, source.read(), feedback) {
                    let sample = sample?;
                    if !sample.is_part {
                        let wanted = reader.read(&self.float, &mut float_player, &sample)?;
                        let found = reader.read(subject, &mut player, &sample)?;
                        sums.add(sample.entry, &wanted, &found);
                    }
                }
            }
        }
        Ok(sums.named())
    }

    fn few_references(&self) -> Result<&[Readings]> {
        if let Some(references) = self.few_references.get() {
            return Ok(references);
        }
        let references = self.reader().read_all(&self.float, &self.samples.few)?;
        Ok(self.few_references.get_or_init(|| references))
    }

    /// On the first sample, since all of its float tensors are held at once.
    fn compare_layers(&self, subject: &Subject) -> Result<Vec<(String, Figure)>> {
        let reader = self.reader();
        let sample = &self.samples.few[0];
        let mut references = FxHashMap::default();
        let mut keep = |index: usize, value: Value, tensor: &Tensor| {
            references
                .entry((index, value))
                .or_insert_with(|| tensor.clone());
        };
        reader.player(&self.float).run(sample, &mut keep)?;

        let mut layers = Vec::new();
        let mut compare = |index: usize, value: Value, tensor: &Tensor| {
            let graph = &subject.evaluator.module().graphs[index];
            if let Some(source) = subject.source(index, value)
                && let Some(reference) = references.remove(&(index, source))
                && let Some(id) = graph.producer(value)
                && reference.dtype().is_float()
            {
                let noise = Noise::between(&reference, tensor);
                layers.push((label(graph.op(id)), noise.into()));
            }
        };
        reader.player(subject).run(sample, &mut compare)?;
        Ok(layers)
    }
}

/// Runs samples, and reads the probes.
struct Reader<'a> {
    float: &'a Module,
    probes: &'a [Vec<Probe>],
    samples: &'a TestSamples<'a>,
}

impl<'a> Reader<'a> {
    fn player(&self, subject: &'a Subject) -> Player<'a> {
        Player::new(&subject.evaluator, &self.samples.feedback)
    }

    /// A model with state sees the samples in order, as it would in an app. Any other takes them on all cores.
    fn read_all(&self, subject: &'a Subject, samples: &[Sample]) -> Result<Vec<Readings>> {
        if let AllSamples::Sequence(_) = self.samples.all {
            let mut player = self.player(subject);
            let read_next = |sample| self.read(subject, &mut player, sample);
            return samples.iter().map(read_next).collect();
        }
        let read_alone = |sample| self.read(subject, &mut self.player(subject), sample);
        samples.par_iter().map(read_alone).collect()
    }

    fn read(&self, subject: &Subject, player: &mut Player, sample: &Sample) -> Result<Readings> {
        let entry_graph = self.float.entries[sample.entry].graph;
        let probes = &self.probes[sample.entry];
        let mut found = FxHashMap::default();
        let outputs = player.run(sample, &mut |index, value, tensor| {
            if let Some(source) = subject.source(index, value)
                && index == entry_graph
                && probes.iter().any(|probe| probe.value == source)
            {
                found.insert(source, tensor.clone());
            }
        })?;

        // An output counts as the app gets it, after any conversion.
        let output_values = self.float.graphs[entry_graph].outputs();
        found.extend(output_values.iter().copied().zip(outputs));
        let reading = |probe: &Probe| found.get(&probe.value).cloned();
        Ok(probes.iter().map(reading).collect())
    }
}

/// Both fields are by entry.
struct Sums<'a> {
    probes: &'a [Vec<Probe>],
    outputs: Vec<Outputs>,
}

impl<'a> Sums<'a> {
    fn new(probes: &'a [Vec<Probe>]) -> Self {
        let of_entry = |probes: &Vec<Probe>| {
            let are_detections: Vec<_> = probes.iter().map(|probe| probe.is_detection).collect();
            Outputs::new(&are_detections)
        };
        Sums {
            probes,
            outputs: probes.iter().map(of_entry).collect(),
        }
    }

    fn add_all(&mut self, samples: &[Sample], wanted: &[Readings], found: &[Readings]) {
        for ((sample, wanted), found) in samples.iter().zip(wanted).zip(found) {
            self.add(sample.entry, wanted, found);
        }
    }

    fn add(&mut self, entry: usize, wanted: &Readings, found: &Readings) {
        let pair = |(position, probe): (usize, &Probe)| {
            let wanted = wanted[position].clone()?;
            let found = found[position].clone()?;
            // A size that depends on the data may differ, and then only detections have counterparts.
            let is_comparable = probe.is_detection || wanted.shape() == found.shape();
            is_comparable.then_some(OutputPair { wanted, found })
        };
        let pairs = self.probes[entry].iter().enumerate().map(pair);
        self.outputs[entry].add(pairs.collect());
    }

    fn named(&self) -> Vec<(String, Figure)> {
        let figures = self.outputs.iter().flat_map(Outputs::figures);
        let pairs = self.probes.iter().flatten().zip(figures);
        pairs
            .filter_map(|(probe, figure)| Some((probe.name.clone(), figure?)))
            .collect()
    }
}

/// An entry's real outputs and its detections. A class index flips on the smallest error, so the real numbers that decide
/// it stand in for it.
fn probes(module: &Module, entry: &Entry) -> Vec<Probe> {
    let graph = &module.graphs[entry.graph];
    let scope = match &entry.key {
        Some(key) if module.entries.len() > 1 => format!("{key}: "),
        _ => String::new(),
    };
    let probe = |name: &str, value, is_detection| Probe {
        name: format!("{scope}{name}"),
        value,
        is_detection,
    };

    let mut probes = Vec::new();
    let are_detections = detection_outputs(module, entry.graph);
    for (position, &output) in graph.outputs().iter().enumerate() {
        let is_detection = are_detections[position];
        if is_detection || is_real(graph, output) {
            probes.push(probe(&entry.outputs[position], output, is_detection));
        }
    }

    let mut seen: FxHashSet<_> = probes.iter().map(|probe| probe.value).collect();
    let mut pending = graph.outputs().to_vec();
    while let Some(value) = pending.pop() {
        let Some(id) = graph.producer(value).filter(|_| seen.insert(value)) else {
            continue;
        };
        let op = graph.op(id);
        if is_real(graph, value) {
            probes.push(probe(&label(op), value, false));
        } else if !matches!(op.code, Code::Shape | Code::Rank) {
            pending.extend(&op.inputs);
        }
    }
    probes
}

/// A custom op's floats may be indices and counts.
fn is_real(graph: &Graph, value: Value) -> bool {
    graph.dtype(value).is_float()
        && graph
            .producer(value)
            .is_none_or(|id| graph.op(id).code != Code::Custom)
}
