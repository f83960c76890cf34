//! Runs two models on the same inputs, and measures how their outputs and inner tensors agree.

use super::interface::{entry_pairs, port_pairs};
use super::matching::Matching;
use super::{Agreement, Comparison, label};
use crate::data::{self, Batch};
use crate::error::suggestion;
use crate::eval::{Evaluator, Noise, Random, Session};
use crate::ir::{Entry, Graph, Module, Value};
use crate::ops::concat;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// Two runs, so that a model's state shows too.
const INVENTED_RUNS: usize = 2;
const FLOAT_SNR_DB: f64 = 60.0;
const HALF_SNR_DB: f64 = 35.0;
pub const QUANTIZED_SNR_DB: f64 = 15.0;

pub struct Data<'a> {
    /// Inputs, and perhaps the outputs expected of the second model. Without any, inputs are invented.
    pub batches: &'a [Batch],
    pub uses_expected_outputs: bool,
}

/// Fills in the numeric part of `comparison`.
pub fn compare_results(
    modules: [&Module; 2],
    data: &Data,
    comparison: &mut Comparison,
) -> Result<()> {
    let evaluators = modules.map(Evaluator::new);
    let mut sessions = [evaluators[0].session(), evaluators[1].session()];
    let mut entries = entry_pairs(modules[0], modules[1]);
    ensure!(
        !entries.is_empty(),
        "the models have no signature in common"
    );
    let unpaired = modules[0]
        .entries
        .iter()
        .filter(|own| entries.iter().all(|pair| pair.0.key != own.key));
    for key in unpaired.filter_map(|own| own.key.as_ref()) {
        comparison.outputs.push(Agreement::new(
            &format!("signature {key} (missing)"),
            Noise::APART,
        ));
    }
    let is_covered = |entry: &Entry| data.batches.iter().all(|batch| batch.has_inputs_of(entry));
    if entries.iter().any(|pair| is_covered(pair.0)) {
        entries.retain(|pair| is_covered(pair.0));
    }
    if data.uses_expected_outputs {
        check_expected_names(&entries, data.batches)?;
    }
    for &(own, other) in &entries {
        let scope = own
            .key
            .as_ref()
            .filter(|_| entries.len() > 1)
            .map_or(String::new(), |key| format!("{key}: "));
        let mut pair = Pair::new(
            [own, other],
            [
                &modules[0].graphs[own.graph],
                &modules[1].graphs[other.graph],
            ],
        )?;
        pair.run_all(&mut sessions, data)?;
        pair.note_missing_outputs();
        comparison.outputs.extend(
            pair.outputs
                .iter()
                .map(|(name, noise)| Agreement::new(&format!("{scope}{name}"), *noise)),
        );
        let graph = pair.graphs[1];
        let layer = |op: &std::sync::Arc<crate::ir::Op>| {
            Some(Agreement::new(
                &label(graph, op),
                pair.layers.get(op.outputs.first()?)?.1,
            ))
        };
        comparison.layers.extend(graph.ops().filter_map(layer));
    }
    comparison.expected_snr_db = expected_snr_db(modules[0]).min(expected_snr_db(modules[1]));
    if comparison.worst_snr_db() < FLOAT_SNR_DB {
        let threshold = if comparison.worst_snr_db() < comparison.expected_snr_db {
            comparison.expected_snr_db
        } else {
            FLOAT_SNR_DB
        };
        comparison.first_divergence = comparison
            .layers
            .iter()
            .find(|layer| layer.snr_db < threshold)
            .map(|layer| layer.name.clone());
    }
    Ok(())
}

/// The ratio that the rounding of the module's coarsest type stays above.
fn expected_snr_db(module: &Module) -> f64 {
    let of = |graph: &Graph, value: Value| match graph.dtype(value) {
        _ if graph.quantization(value).is_some() => QUANTIZED_SNR_DB,
        DType::F16 | DType::BF16 => HALF_SNR_DB,
        _ => FLOAT_SNR_DB,
    };
    let operands = module.graphs.iter().flat_map(|graph| {
        graph
            .ops()
            .flat_map(|op| &op.inputs)
            .map(move |&input| (graph, input))
    });
    operands
        .map(|(graph, input)| of(graph, input))
        .fold(FLOAT_SNR_DB, f64::min)
}

/// A misspelt name would otherwise pass without being compared.
fn check_expected_names(entries: &[(&Entry, &Entry)], batches: &[Batch]) -> Result<()> {
    let known = || {
        entries
            .iter()
            .flat_map(|(own, other)| own.outputs.iter().chain(&other.outputs))
            .map(String::as_str)
    };
    for name in batches
        .iter()
        .flat_map(|batch| &batch.0)
        .filter_map(|(name, _)| name.strip_prefix("out:"))
    {
        ensure!(
            known().any(|known| known == name),
            "the data has results for '{name}', which is no output{}",
            suggestion(name, known())
        );
    }
    Ok(())
}

/// An array with an input's bare name is that input, even if an output has the name too.
fn expected_output<'a>(batch: &'a Batch, entry: &Entry, position: usize) -> Option<&'a Tensor> {
    let name = &entry.outputs[position];
    let is_prefixed = batch
        .0
        .iter()
        .any(|(own, _)| own.strip_prefix("out:") == Some(name));
    batch
        .find("out", name)
        .filter(|_| is_prefixed || !entry.inputs.contains(name))
}

/// One entry of each model.
struct Pair<'a> {
    entries: [&'a Entry; 2],
    graphs: [&'a Graph; 2],
    input_pairs: Vec<(usize, usize)>,
    outputs: Vec<(String, Noise)>,
    /// For a tensor of the second graph, its counterpart and their difference so far.
    layers: FxHashMap<Value, (Value, Noise)>,
}

impl<'a> Pair<'a> {
    fn new(entries: [&'a Entry; 2], graphs: [&'a Graph; 2]) -> Result<Self> {
        ensure!(
            entries[0].inputs.len() == entries[1].inputs.len(),
            "the models take different numbers of inputs"
        );
        let mut input_pairs = port_pairs(&entries[0].inputs, &entries[1].inputs);
        input_pairs.sort_by_key(|pair| pair.1);
        Ok(Pair {
            entries,
            graphs,
            input_pairs,
            outputs: Vec::new(),
            layers: FxHashMap::default(),
        })
    }

    fn add(&mut self, name: String, noise: Noise) {
        match self.outputs.iter_mut().find(|output| output.0 == name) {
            Some(output) => output.1 = output.1.plus(noise),
            None => self.outputs.push((name, noise)),
        }
    }

    fn note_missing_outputs(&mut self) {
        let [first, second] = self.entries;
        let pairs = port_pairs(&first.outputs, &second.outputs);
        for own in (0..first.outputs.len()).filter(|own| pairs.iter().all(|pair| pair.0 != *own)) {
            self.add(format!("{} (missing)", first.outputs[own]), Noise::APART);
        }
    }

    fn run_all(&mut self, sessions: &mut [Session; 2], data: &Data) -> Result<()> {
        let (graphs, mut random) = (self.graphs, Random::new(1));
        for _ in 0..if data.batches.is_empty() {
            INVENTED_RUNS
        } else {
            0
        } {
            let mut by_own = self.input_pairs.clone();
            by_own.sort_unstable();
            let invent = |(own, other): (usize, usize)| {
                data::invented(
                    [
                        (graphs[0], graphs[0].inputs[own]),
                        (graphs[1], graphs[1].inputs[other]),
                    ],
                    &mut random,
                )
            };
            let inputs = by_own.into_iter().map(invent).collect::<Result<_>>()?;
            self.run(sessions, inputs)
                .context("on invented inputs; --data gives real ones")?;
        }
        for batch in data.batches {
            let samples = batch
                .samples(graphs[0], self.entries[0], true)
                .context("the data")?;
            let runs = samples
                .into_iter()
                .map(|inputs| self.run(sessions, inputs))
                .collect::<Result<Vec<_>>>()?;
            let [first, second] = self.entries;
            for (own, position) in port_pairs(&first.outputs, &second.outputs) {
                let expected = expected_output(batch, first, own)
                    .or_else(|| expected_output(batch, second, position));
                if let Some(expected) = expected.filter(|_| data.uses_expected_outputs) {
                    let name = &first.outputs[own];
                    let flat = |tensor: &Tensor| tensor.reshaped(&[tensor.len()]);
                    let found: Vec<_> = runs
                        .iter()
                        .map(|outputs| flat(&outputs[position]))
                        .collect();
                    self.add(
                        format!("{name} (expected)"),
                        Noise::between(&flat(expected), &concat(&found, 0)),
                    );
                }
            }
        }
        Ok(())
    }

    /// Returns the second model's outputs.
    fn run(&mut self, sessions: &mut [Session; 2], inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let fed = [
            inputs.clone(),
            self.input_pairs
                .iter()
                .map(|pair| inputs[pair.0].clone())
                .collect(),
        ];
        let (mut results, mut seen) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (side, inputs) in fed.into_iter().enumerate() {
            let graph = self.entries[side].graph;
            let mut keep = |index, value, tensor: &Tensor| {
                seen[side].extend(
                    (index == graph && tensor.dtype().size() > 0).then(|| (value, tensor.clone())),
                )
            };
            results.push(
                sessions[side]
                    .run(graph, inputs, &mut keep)
                    .with_context(|| format!("the {} model fails", ["first", "second"][side]))?,
            );
        }
        for (own, other) in port_pairs(&self.entries[0].outputs, &self.entries[1].outputs) {
            self.add(
                self.entries[0].outputs[own].clone(),
                Noise::between(&results[0][own], &results[1][other]),
            );
        }
        if self.layers.is_empty() {
            self.pair_layers(&seen);
        }
        let references: FxHashMap<_, _> = seen[0].iter().cloned().collect();
        let compare = |(value, tensor): &(Value, Tensor)| {
            Some((
                *value,
                Noise::between(references.get(&self.layers.get(value)?.0)?, tensor),
            ))
        };
        for (value, noise) in seen[1].par_iter().filter_map(compare).collect::<Vec<_>>() {
            self.layers
                .entry(value)
                .and_modify(|layer| layer.1 = layer.1.plus(noise));
        }
        Ok(results.swap_remove(1))
    }

    /// Where the graphs are built alike, structure tells the counterparts. Otherwise the values have to: a tensor pairs
    /// with the one most like it among those of its shape at about the same depth.
    fn pair_layers(&mut self, seen: &[Vec<(Value, Tensor)>; 2]) {
        const NEARBY: usize = 100;
        const LEAST_LIKENESS_DB: f64 = 3.0;
        let [first, second] = self.graphs;
        let inputs: Vec<_> = self
            .input_pairs
            .iter()
            .map(|&(own, other)| (first.inputs[own], second.inputs[other]))
            .collect();
        let matching = Matching::new(first, second, &inputs);
        if matching.removed.is_empty() {
            let outputs = matching.pairs.iter().flat_map(|&(own, other)| {
                second.op(other).outputs.iter().zip(&first.op(own).outputs)
            });
            return self
                .layers
                .extend(outputs.map(|(&other, &own)| (other, (own, Noise::default()))));
        }
        let glimpse = |tensor: &Tensor| {
            let (count, step) = (tensor.len().min(256), (tensor.len() / 256) | 1);
            tensor.take(
                &[count],
                1,
                (0..count).map(|index| index * step % tensor.len()),
            )
        };
        let mut by_shape = FxHashMap::<_, Vec<_>>::default();
        seen[0]
            .iter()
            .enumerate()
            .for_each(|(place, (value, tensor))| {
                by_shape
                    .entry(tensor.shape())
                    .or_default()
                    .push((place, *value, glimpse(tensor)))
            });
        for (place, (value, tensor)) in seen[1].iter().enumerate() {
            let (candidates, own) = (
                by_shape.get(tensor.shape()).map_or(&[][..], Vec::as_slice),
                glimpse(tensor),
            );
            let middle = candidates
                .partition_point(|candidate| candidate.0 * seen[1].len() < place * seen[0].len());
            let nearby = candidates
                .iter()
                .skip(middle.saturating_sub(NEARBY))
                .take(2 * NEARBY);
            let best = nearby
                .map(|(_, counterpart, other)| (Noise::between(other, &own).snr_db(), *counterpart))
                .max_by(|a, b| a.0.total_cmp(&b.0));
            self.layers.extend(
                best.filter(|best| best.0 > LEAST_LIKENESS_DB)
                    .map(|best| (*value, (best.1, Noise::default()))),
            );
        }
    }
}
