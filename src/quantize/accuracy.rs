//! Measures a quantized module against the float one.

use super::integer::Quantized;
use super::samples::Sample;
use super::{Measurement, label};
use crate::eval::{Evaluator, Noise, Observer, Session};
use crate::ir::{Graph, Module, Value};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// Tensors of an entry's graph, under the float module's values.
type Readings = FxHashMap<Value, Tensor>;

pub struct Judge<'a> {
    float: &'a Module,
    evaluator: Evaluator<'a>,
    /// For each entry, the tensors that are judged, with their names.
    judged: Vec<Vec<(String, Value)>>,
    samples: Vec<Sample>,
    /// What the float module gives for each.
    wanted: Vec<Readings>,
}

fn run(
    module: &Module,
    session: &mut Session,
    sample: &Sample,
    observer: Observer,
) -> Result<Vec<Tensor>> {
    session.run(
        module.entries[sample.entry].graph,
        sample.inputs.clone(),
        observer,
    )
}

/// A model with state sees its samples in order, as it would in an app. Any other takes them on all cores.
fn for_each_sample<T: Send>(
    evaluator: &Evaluator,
    samples: &[Sample],
    work: impl Fn(&mut Session, &Sample) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    if evaluator.has_state() {
        let mut session = evaluator.session();
        return samples
            .iter()
            .map(|sample| work(&mut session, sample))
            .collect();
    }
    samples
        .par_iter()
        .map(|sample| work(&mut evaluator.session(), sample))
        .collect()
}

/// A class index or a detection's rank flips on the smallest error, so the real numbers that decide it stand in for it.
fn judged_tensors(graph: &Graph, names: &[String]) -> Vec<(String, Value)> {
    let is_real = |value: Value| {
        graph.dtype(value).is_float()
            && graph
                .producer(value)
                .is_none_or(|id| graph.op(id).code != Code::Custom)
    };
    let outputs = names.iter().cloned().zip(graph.outputs().iter().copied());
    let mut judged: Vec<_> = outputs.filter(|output| is_real(output.1)).collect();
    let mut seen: FxHashSet<_> = judged
        .iter()
        .map(|output| output.1)
        .chain([Value::ABSENT])
        .collect();
    let mut pending = graph.outputs().to_vec();
    while let Some(value) = pending.pop() {
        match seen
            .insert(value)
            .then(|| graph.producer(value))
            .flatten()
            .map(|id| graph.op(id))
        {
            Some(op) if is_real(value) => judged.push((label(op), value)),
            Some(op) if !matches!(op.code, Code::Shape | Code::Rank) => pending.extend(&op.inputs),
            _ => {}
        }
    }
    judged
}

impl<'a> Judge<'a> {
    pub fn new(float: &'a Module, samples: Vec<Sample>) -> Result<Self> {
        let judged = float
            .entries
            .iter()
            .map(|entry| judged_tensors(&float.graphs[entry.graph], &entry.outputs));
        let mut judge = Judge {
            float,
            evaluator: Evaluator::new(float),
            judged: judged.collect(),
            samples,
            wanted: Vec::new(),
        };
        judge.wanted = for_each_sample(&judge.evaluator, &judge.samples, |session, sample| {
            judge.read(float, session, sample, Some)
        })?;
        Ok(judge)
    }

    pub fn worst_db(&self, quantized: &Quantized) -> Result<f64> {
        let outputs = self.outputs(quantized, &Evaluator::new(&quantized.module))?;
        Ok(Measurement {
            outputs,
            ..Measurement::default()
        }
        .worst_db())
    }

    pub fn measure(&self, quantized: &Quantized) -> Result<Measurement> {
        let evaluator = Evaluator::new(&quantized.module);
        Ok(Measurement {
            samples: 0,
            outputs: self.outputs(quantized, &evaluator)?,
            layers: self.layers(quantized, &evaluator)?,
            kept_float: Vec::new(),
        })
    }

    /// `source` gives the float module's value for one of `module`'s.
    fn read(
        &self,
        module: &Module,
        session: &mut Session,
        sample: &Sample,
        source: impl Fn(Value) -> Option<Value>,
    ) -> Result<Readings> {
        let (entry_graph, mut readings) = (module.entries[sample.entry].graph, Readings::default());
        let is_judged = |value: &Value| {
            self.judged[sample.entry]
                .iter()
                .any(|judged| judged.1 == *value)
        };
        let outputs = run(module, session, sample, &mut |graph, value, tensor| {
            let judged = source(value).filter(|value| graph == entry_graph && is_judged(value));
            readings.extend(judged.map(|value| (value, tensor.clone())));
        })?;
        readings.extend(
            self.float.graphs[entry_graph]
                .outputs()
                .iter()
                .copied()
                .zip(outputs),
        );
        Ok(readings)
    }

    fn outputs(
        &self,
        quantized: &Quantized,
        evaluator: &Evaluator,
    ) -> Result<Vec<(String, Noise)>> {
        let found = for_each_sample(evaluator, &self.samples, |session, sample| {
            let sources = &quantized.sources[self.float.entries[sample.entry].graph];
            self.read(&quantized.module, session, sample, |value| {
                sources.get(&value).copied()
            })
        })?;
        let mut outputs = Vec::new();
        for (index, entry) in self.float.entries.iter().enumerate() {
            let key = entry.key.as_ref().filter(|_| self.float.entries.len() > 1);
            let scope = key.map_or(String::new(), |key| format!("{key}: "));
            for (name, value) in &self.judged[index] {
                let noises = (0..self.samples.len())
                    .filter(|&number| self.samples[number].entry == index)
                    .filter_map(|number| {
                        self.wanted[number].get(value).zip(found[number].get(value))
                    })
                    .filter(|(wanted, found)| wanted.shape() == found.shape())
                    .map(|(wanted, found)| Noise::between(wanted, found));
                outputs.extend(
                    noises
                        .reduce(Noise::plus)
                        .map(|noise| (format!("{scope}{name}"), noise)),
                );
            }
        }
        Ok(outputs)
    }

    /// On the first sample, since all of its float tensors are held at once.
    fn layers(&self, quantized: &Quantized, evaluator: &Evaluator) -> Result<Vec<(String, Noise)>> {
        let (sample, mut wanted, mut layers) = (&self.samples[0], FxHashMap::default(), Vec::new());
        run(
            self.float,
            &mut self.evaluator.session(),
            sample,
            &mut |graph, value, tensor| {
                wanted
                    .entry((graph, value))
                    .or_insert_with(|| tensor.clone());
            },
        )?;
        run(
            &quantized.module,
            &mut evaluator.session(),
            sample,
            &mut |index, value, tensor| {
                let (source, graph) = (
                    quantized.sources[index].get(&value),
                    &quantized.module.graphs[index],
                );
                let reference = source
                    .and_then(|&source| wanted.remove(&(index, source)))
                    .filter(|reference| reference.dtype().is_float());
                layers.extend(reference.zip(graph.producer(value)).map(|(reference, id)| {
                    (label(graph.op(id)), Noise::between(&reference, tensor))
                }));
            },
        )?;
        Ok(layers)
    }
}
