//! Runs two models on the same inputs, and measures how their outputs and inner tensors agree.

use super::interface::{entry_pairs, port_pairs};
use super::layers::{Layers, Trace};
use super::{Agreement, Comparison};
use crate::data::{self, Batch};
use crate::error::suggestion;
use crate::eval::{Evaluator, Noise, Random, Session};
use crate::ir::{Entry, Graph, Module, Value};
use crate::ops::concat;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, ensure};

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
    [first, second]: [&Module; 2],
    data: &Data,
    comparison: &mut Comparison,
) -> Result<()> {
    let mut entries = entry_pairs(first, second);
    ensure!(
        !entries.is_empty(),
        "the models have no signature in common"
    );
    comparison
        .outputs
        .extend(missing_signatures(first, &entries));
    // Data that is meant for some signatures leaves the others out.
    let is_covered =
        |&(own, _): &(&Entry, &Entry)| data.batches.iter().all(|batch| batch.has_inputs_of(own));
    if entries.iter().any(is_covered) {
        entries.retain(is_covered);
    }
    if data.uses_expected_outputs {
        check_expected_names(&entries, data.batches)?;
    }

    let first_evaluator = Evaluator::new(first);
    let second_evaluator = Evaluator::new(second);
    let mut sessions = Sessions {
        first: first_evaluator.session(),
        second: second_evaluator.session(),
    };
    for &(own, other) in &entries {
        let mut pair = Pair::new(
            Side::new("first", first, own),
            Side::new("second", second, other),
        )?;
        pair.run_all(&mut sessions, data)?;
        let scope = match &own.key {
            Some(key) if entries.len() > 1 => format!("{key}: "),
            _ => String::new(),
        };
        let outputs = pair
            .outputs
            .iter()
            .map(|(name, noise)| Agreement::new(&format!("{scope}{name}"), *noise));
        comparison.outputs.extend(outputs);
        comparison
            .layers
            .extend(pair.layers.agreements(pair.second.graph));
    }
    comparison.expected_snr_db = expected_snr_db(first).min(expected_snr_db(second));
    comparison.first_divergence = first_divergence(comparison);
    Ok(())
}

fn missing_signatures(first: &Module, pairs: &[(&Entry, &Entry)]) -> Vec<Agreement> {
    let unpaired = first
        .entries
        .iter()
        .filter(|entry| pairs.iter().all(|(own, _)| own.key != entry.key));
    let keys = unpaired.filter_map(|entry| entry.key.as_ref());
    keys.map(|key| Agreement::new(&format!("signature {key} (missing)"), Noise::APART))
        .collect()
}

/// Where the models part, or if they agree as well as their types let them, where rounding first shows.
fn first_divergence(comparison: &Comparison) -> Option<String> {
    let worst_db = comparison.worst_snr_db();
    let least_db = [comparison.expected_snr_db, FLOAT_SNR_DB]
        .into_iter()
        .find(|&least_db| worst_db < least_db)?;
    let layer = comparison
        .layers
        .iter()
        .find(|layer| layer.snr_db < least_db)?;
    Some(layer.name.clone())
}

/// The ratio that the rounding of the module's coarsest type stays above.
fn expected_snr_db(module: &Module) -> f64 {
    let mut least_db = FLOAT_SNR_DB;
    for graph in &module.graphs {
        for ty in graph
            .ops()
            .flat_map(|op| &op.inputs)
            .map(|&input| graph.ty(input))
        {
            if ty.is_quantized() {
                return QUANTIZED_SNR_DB;
            }
            if matches!(ty.dtype, DType::F16 | DType::BF16) {
                least_db = HALF_SNR_DB;
            }
        }
    }
    least_db
}

/// A misspelt name would otherwise pass without being compared.
fn check_expected_names(entries: &[(&Entry, &Entry)], batches: &[Batch]) -> Result<()> {
    let outputs = entries
        .iter()
        .flat_map(|(own, other)| own.outputs.iter().chain(&other.outputs));
    let known: Vec<_> = outputs.map(String::as_str).collect();
    for name in batches.iter().flat_map(expected_names) {
        ensure!(
            known.contains(&name),
            "the data has results for '{name}', which is no output{}",
            suggestion(name, known)
        );
    }
    Ok(())
}

/// The names of the arrays that are marked as results.
fn expected_names(batch: &Batch) -> impl Iterator<Item = &str> {
    batch
        .0
        .iter()
        .filter_map(|(name, _)| name.strip_prefix("out:"))
}

/// An array with an input's bare name is that input, even if an output has the name too.
fn expected_output<'a>(batch: &'a Batch, entry: &Entry, position: usize) -> Option<&'a Tensor> {
    let name = &entry.outputs[position];
    let is_result =
        expected_names(batch).any(|marked| marked == name) || !entry.inputs.contains(name);
    batch.find("out", name).filter(|_| is_result)
}

/// The state of each model, which lasts from run to run.
struct Sessions<'a> {
    first: Session<'a>,
    second: Session<'a>,
}

/// An entry of one of the models.
struct Side<'a> {
    ordinal: &'static str,
    entry: &'a Entry,
    graph: &'a Graph,
}

impl<'a> Side<'a> {
    fn new(ordinal: &'static str, module: &'a Module, entry: &'a Entry) -> Self {
        Side {
            ordinal,
            entry,
            graph: &module.graphs[entry.graph],
        }
    }

    /// Returns the outputs, and all else that was computed.
    fn run(&self, session: &mut Session, inputs: Vec<Tensor>) -> Result<(Vec<Tensor>, Trace<'a>)> {
        let mut trace = Trace {
            graph: self.graph,
            tensors: Vec::new(),
        };
        let mut keep = |graph, value, tensor: &Tensor| {
            if graph == self.entry.graph && tensor.dtype().size() > 0 {
                trace.tensors.push((value, tensor.clone()));
            }
        };
        let outputs = session
            .run(self.entry.graph, inputs, &mut keep)
            .with_context(|| format!("the {} model fails", self.ordinal))?;
        Ok((outputs, trace))
    }
}

/// One entry of each model, and how they have agreed so far.
struct Pair<'a> {
    first: Side<'a>,
    second: Side<'a>,
    /// The positions of the inputs that correspond, in the first model's order.
    input_pairs: Vec<(usize, usize)>,
    output_pairs: Vec<(usize, usize)>,
    outputs: Vec<(String, Noise)>,
    layers: Layers,
}

impl<'a> Pair<'a> {
    fn new(first: Side<'a>, second: Side<'a>) -> Result<Self> {
        ensure!(
            first.entry.inputs.len() == second.entry.inputs.len(),
            "the models take different numbers of inputs"
        );
        Ok(Pair {
            input_pairs: port_pairs(&first.entry.inputs, &second.entry.inputs),
            output_pairs: port_pairs(&first.entry.outputs, &second.entry.outputs),
            first,
            second,
            outputs: Vec::new(),
            layers: Layers::default(),
        })
    }

    fn run_all(&mut self, sessions: &mut Sessions, data: &Data) -> Result<()> {
        if data.batches.is_empty() {
            self.run_invented(sessions)?;
        }
        for batch in data.batches {
            let samples = batch
                .samples(self.first.graph, self.first.entry, true)
                .context("the data")?;
            let runs = samples
                .into_iter()
                .map(|inputs| self.run(sessions, inputs))
                .collect::<Result<Vec<_>>>()?;
            if data.uses_expected_outputs {
                self.compare_with_expected(batch, &runs);
            }
        }
        for (position, name) in self.first.entry.outputs.iter().enumerate() {
            if !self.output_pairs.iter().any(|&(own, _)| own == position) {
                self.add(format!("{name} (missing)"), Noise::APART);
            }
        }
        Ok(())
    }

    fn input_values(&self) -> Vec<(Value, Value)> {
        let values = |&(own, other): &(usize, usize)| {
            (
                self.first.graph.inputs[own],
                self.second.graph.inputs[other],
            )
        };
        self.input_pairs.iter().map(values).collect()
    }

    fn run_invented(&mut self, sessions: &mut Sessions) -> Result<()> {
        let mut random = Random::new(1);
        for _ in 0..INVENTED_RUNS {
            let invent = |(own, other)| {
                data::invented(
                    [(self.first.graph, own), (self.second.graph, other)],
                    &mut random,
                )
            };
            let inputs = self
                .input_values()
                .into_iter()
                .map(invent)
                .collect::<Result<_>>()?;
            self.run(sessions, inputs)
                .context("on invented inputs; --data gives real ones")?;
        }
        Ok(())
    }

    /// `inputs` is in the first model's order. Returns the second model's outputs.
    fn run(&mut self, sessions: &mut Sessions, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut reordered = inputs.clone();
        for &(own, other) in &self.input_pairs {
            reordered[other] = inputs[own].clone();
        }
        let (references, first_trace) = self.first.run(&mut sessions.first, inputs)?;
        let (outputs, second_trace) = self.second.run(&mut sessions.second, reordered)?;

        for (own, other) in self.output_pairs.clone() {
            self.add(
                self.first.entry.outputs[own].clone(),
                Noise::between(&references[own], &outputs[other]),
            );
        }
        self.layers
            .add_run(&first_trace, &second_trace, &self.input_values());
        Ok(outputs)
    }

    /// `runs` has the second model's outputs for each sample of the batch.
    fn compare_with_expected(&mut self, batch: &Batch, runs: &[Vec<Tensor>]) {
        let flat = |tensor: &Tensor| tensor.reshaped(&[tensor.len()]);
        for (own, other) in self.output_pairs.clone() {
            let expected = expected_output(batch, self.first.entry, own)
                .or_else(|| expected_output(batch, self.second.entry, other));
            let Some(expected) = expected else { continue };
            let found: Vec<_> = runs.iter().map(|outputs| flat(&outputs[other])).collect();
            let name = format!("{} (expected)", self.first.entry.outputs[own]);
            self.add(name, Noise::between(&flat(expected), &concat(&found, 0)));
        }
    }

    fn add(&mut self, name: String, noise: Noise) {
        match self.outputs.iter_mut().find(|(own, _)| *own == name) {
            Some((_, total)) => *total = total.plus(noise),
            None => self.outputs.push((name, noise)),
        }
    }
}
