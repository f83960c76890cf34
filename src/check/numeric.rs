//! Runs two models on the same inputs, and measures how their outputs and inner tensors agree.
//!
//! `given` turns the user's data into calls, and `seeded` invents calls for the signatures that the data leaves out. `bench`
//! runs a sequence of calls on both models, and each signature's `pair` sums up what they gave.

mod bench;
mod given;
mod pair;
mod seeded;

pub use bench::{InputSizes, Reference};

use super::interface::entry_pairs;
use super::{Agreement, Comparison};
use crate::data::{Batch, Feedback};
use crate::diagnostic::diagnostic;
use crate::eval::{Noise, Runtime};
use crate::ir::{Entry, Graph, Module};
use crate::tensor::DType;
use anyhow::{Result, ensure};
use bench::Bench;
use pair::Pair;

const FLOAT_SNR_DB: f64 = 60.0;
const HALF_SNR_DB: f64 = 35.0;
pub const QUANTIZED_SNR_DB: f64 = 15.0;

pub struct Data<'a> {
    /// Inputs, and perhaps the outputs expected of the second model. Without any, inputs are invented.
    pub batches: &'a [Batch],
    pub uses_expected_outputs: bool,
    /// These two are as in `Options`. The shapes only fill in sizes that the models leave open.
    pub shapes: &'a [(String, Vec<i64>)],
    pub feedback: &'a [(String, String)],
    pub runtime: Runtime,
    /// Whether to measure each layer's effect on the outputs, on the first call of each signature.
    pub ranks_layers: bool,
}

/// Fills in the numeric part of `comparison`.
pub fn compare_results(
    reference: &Reference,
    second: &Module,
    data: &Data,
    comparison: &mut Comparison,
) -> Result<()> {
    let first = reference.module;
    let entries = entry_pairs(first, second);
    ensure!(
        !entries.is_empty(),
        "the models have no signature in common"
    );
    let mut pairs = Vec::new();
    for &(own, other) in &entries {
        pairs.push(Pair::new([first, second], [own, other])?);
    }
    pair::fill_in_shapes(&mut pairs, data.shapes)?;

    let feedback = Feedback::new(first, data.feedback)?;
    let mut bench = Bench::new(reference, second, pairs, &feedback, data.runtime);
    bench.ranks_layers = data.ranks_layers;
    let examples = given::run(&mut bench, data)?;
    for (pair, examples) in bench.pairs.iter().zip(&examples) {
        if examples.is_empty() && !data.batches.is_empty() {
            let key = pair.first.entry.key.as_deref().unwrap_or_default();
            let warning = diagnostic!(
                NeedsSamples,
                "the data has no inputs for signature '{key}', so it runs on seeded ones"
            );
            bench.warnings.push(warning.about(key));
        }
    }
    seeded::run(&mut bench, examples)?;

    comparison
        .outputs
        .extend(missing_signatures(first, &entries));
    for pair in &bench.pairs {
        let scope = match &pair.first.entry.key {
            Some(key) if entries.len() > 1 => format!("{key}: "),
            _ => String::new(),
        };
        comparison.outputs.extend(pair.output_agreements(&scope));
        comparison.layers.extend(pair.layer_agreements());
    }
    for warning in bench.warnings.iter().map(|warning| warning.printable()) {
        if !comparison.warnings.contains(&warning) {
            comparison.warnings.push(warning);
        }
    }
    comparison.expected_snr_db = expected_snr_db(first).min(expected_snr_db(second));
    comparison.has_four_bits = has_four_bits(first) || has_four_bits(second);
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

fn has_four_bits(module: &Module) -> bool {
    let has_any = |graph: &Graph| {
        let mut operands = graph.ops().flat_map(|op| &op.inputs);
        operands.any(|&operand| graph.dtype(operand).is_packed())
    };
    module.graphs.iter().any(has_any)
}
