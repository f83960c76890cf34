//! Measures a quantized module against the float one.

use super::calibrate::Sample;
use super::integer::Quantized;
use super::{Measurement, label};
use crate::eval::{Evaluator, Noise, Observer};
use crate::ir::{Module, Value};
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

pub struct Judge<'a> {
    float: &'a Module,
    evaluator: Evaluator<'a>,
    /// Each sample with the float module's outputs.
    cases: Vec<(Sample, Vec<Tensor>)>,
}

fn run(module: &Module, evaluator: &Evaluator, sample: &Sample, observer: Observer) -> Result<Vec<Tensor>> {
    evaluator.session().run(module.entries[sample.entry].graph, sample.inputs.clone(), observer)
}

impl<'a> Judge<'a> {
    pub fn new(float: &'a Module, samples: Vec<Sample>) -> Result<Self> {
        let evaluator = Evaluator::new(float);
        let case = |sample: Sample| run(float, &evaluator, &sample, &mut |_, _, _| {}).map(|outputs| (sample, outputs));
        Ok(Judge { float, cases: samples.into_par_iter().map(case).collect::<Result<_>>()?, evaluator })
    }

    pub fn worst_db(&self, quantized: &Quantized) -> Result<f64> {
        Ok(Measurement {
            outputs: self.outputs(quantized, &Evaluator::new(&quantized.module))?,
            ..Measurement::default()
        }
        .worst_db())
    }

    pub fn measure(&self, quantized: &Quantized) -> Result<Measurement> {
        let evaluator = Evaluator::new(&quantized.module);
        Ok(Measurement {
            outputs: self.outputs(quantized, &evaluator)?,
            layers: self.layers(quantized, &evaluator)?,
            kept_float: Vec::new(),
        })
    }

    /// Only real numbers are judged: a class index or a detection's rank flips on the smallest error. Where a custom op
    /// gives the outputs, what it reads is what quantization decides, and the layers show that.
    fn outputs(&self, quantized: &Quantized, evaluator: &Evaluator) -> Result<Vec<(String, Noise)>> {
        let found = self
            .cases
            .par_iter()
            .map(|(sample, _)| run(&quantized.module, evaluator, sample, &mut |_, _, _| {}))
            .collect::<Result<Vec<_>>>()?;
        let mut outputs = Vec::new();
        for (index, entry) in self.float.entries.iter().enumerate() {
            let graph = &self.float.graphs[entry.graph];
            let scope = entry
                .key
                .as_ref()
                .filter(|_| self.float.entries.len() > 1)
                .map_or(String::new(), |key| format!("{key}: "));
            let is_judged = |output: Value| {
                graph.dtype(output).is_float()
                    && graph.producer(output).is_none_or(|id| graph.op(id).code != crate::schema::Code::Custom)
            };
            for (position, name) in
                entry.outputs.iter().enumerate().filter(|(position, _)| is_judged(graph.outputs()[*position]))
            {
                let pairs = self
                    .cases
                    .iter()
                    .zip(&found)
                    .filter(|((sample, _), _)| sample.entry == index)
                    .map(|((_, wanted), found)| (&wanted[position], &found[position]));
                let noises = pairs
                    .filter(|(wanted, found)| wanted.shape() == found.shape())
                    .map(|(wanted, found)| Noise::between(wanted, found));
                outputs.extend(noises.reduce(Noise::plus).map(|noise| (format!("{scope}{name}"), noise)));
            }
        }
        Ok(outputs)
    }

    /// On the first sample, since all of its float tensors are held at once.
    fn layers(&self, quantized: &Quantized, evaluator: &Evaluator) -> Result<Vec<(String, Noise)>> {
        let (sample, mut wanted, mut layers) = (&self.cases[0].0, FxHashMap::default(), Vec::new());
        run(self.float, &self.evaluator, sample, &mut |graph, value, tensor| {
            drop(wanted.entry((graph, value)).or_insert_with(|| tensor.clone()))
        })?;
        run(&quantized.module, evaluator, sample, &mut |index, value, tensor| {
            let (source, graph) = (quantized.sources[index].get(&value), &quantized.module.graphs[index]);
            let reference = source
                .and_then(|&source| wanted.remove(&(index, source)))
                .filter(|reference| reference.dtype().is_float());
            layers.extend(
                reference
                    .zip(graph.producer(value))
                    .map(|(reference, id)| (label(graph.op(id)), Noise::between(&reference, tensor))),
            );
        })?;
        Ok(layers)
    }
}
