//! Runs the user's data, and compares the second model's results with any that it holds.

use super::Data;
use super::bench::{Bench, Call, Ending};
use super::pair::Pair;
use crate::data::{self, Batch, Columns};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::{error, listed, nearest, printable, suggestion};
use crate::eval::OutputPair;
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};
use std::ops::Range;

/// The second model's outputs in one call, in the first model's order.
type Found = Vec<Option<Tensor>>;

/// The calls that one batch holds for one signature.
struct Part {
    pair: usize,
    /// Among all calls.
    calls: Range<usize>,
}

/// Returns for each pair one call of each shape that it has run.
pub fn run(bench: &mut Bench, data: &Data) -> Result<Vec<Vec<Call>>> {
    let mut calls = Vec::new();
    let mut parts = Vec::new();
    for batch in data.batches {
        parts.push(deal(bench, batch, &mut calls).context("the data")?);
    }

    let has_other_arrays = |batch: &Batch| !other_arrays(&bench.pairs, batch).is_empty();
    let keeps_results = data.uses_expected_outputs && data.batches.iter().any(has_other_arrays);
    let mut results = Vec::new();
    let mut keep = |found: Found| results.extend(keeps_results.then_some(found));
    match bench.run(&calls, &mut keep)? {
        Ending::Rejected(cause) => return Err(cause),
        Ending::Compared if keeps_results => {
            for (batch, parts) in data.batches.iter().zip(&parts) {
                compare_with_expected(bench, batch, parts, &results)?;
            }
        }
        Ending::Compared | Ending::Failed => {}
    }

    let examples = one_of_each_shape(calls, bench.pairs.len());
    // The sizes that changed within the sequence were left open for a model with variables, so each also runs alone.
    for examples in examples.iter().filter(|examples| examples.len() > 1) {
        if bench.has_variables {
            for call in examples.chunks(1) {
                bench.run(call, &mut drop)?;
            }
        }
    }
    Ok(examples)
}

/// Adds the calls of every signature whose inputs the batch has and fits. There must be one.
fn deal(bench: &Bench, batch: &Batch, calls: &mut Vec<Call>) -> Result<Vec<Part>> {
    let columns = Columns::from(batch.clone());
    let mut parts = Vec::new();
    let mut misfits = Vec::new();
    for position in 0..bench.pairs.len() {
        let start = calls.len();
        match calls_for(bench, position, &columns) {
            Ok(own) => {
                calls.extend(own);
                parts.push(Part {
                    pair: position,
                    calls: start..calls.len(),
                });
            }
            Err(misfit) => misfits.push(misfit),
        }
    }
    if parts.is_empty() {
        return Err(misfits.swap_remove(0));
    }
    Ok(parts)
}

fn calls_for(bench: &Bench, position: usize, columns: &Columns) -> Result<Vec<Call>> {
    let pair = &bench.pairs[position];
    let types = &pair.input_types;
    let columns = bench.feedback.completed(columns, pair.first.entry, types)?;
    // The rows of a stream are its steps.
    let keeps_whole = bench.feedback.is_empty() || data::takes_vectors(pair.first.graph);
    let runs = columns.runs(types, pair.first.entry, keeps_whole)?;
    let mut labels = columns.labels(pair.first.entry, runs.len())?;
    let call = |inputs: Result<Vec<Tensor>>| {
        Ok(Call {
            pair: position,
            inputs: inputs?,
            is_given: true,
            labels: labels.next(),
        })
    };
    runs.map(call).collect()
}

fn one_of_each_shape(calls: Vec<Call>, pair_count: usize) -> Vec<Vec<Call>> {
    let mut seen = rustc_hash::FxHashSet::default();
    let mut examples = vec![Vec::new(); pair_count];
    for call in calls {
        if seen.insert((call.pair, call.shapes())) {
            examples[call.pair].push(call);
        }
    }
    examples
}

/// The positions of the arrays that are neither inputs nor labels.
fn other_arrays(pairs: &[Pair], batch: &Batch) -> Vec<usize> {
    let is_input = |&array: &usize| {
        let name = &batch.0[array].0;
        let takes_it = |pair: &Pair| {
            data::is_for_input(name, pair.first.entry) || data::is_labels(name, pair.first.entry)
        };
        let gives_it = |pair: &Pair| {
            let mut outputs = 0..pair.second_outputs.len();
            outputs.any(|output| result_arrays(pair, batch, output).contains(&array))
        };
        pairs.iter().any(takes_it) && !pairs.iter().any(gives_it)
    };
    (0..batch.0.len())
        .filter(|array| !is_input(array))
        .collect()
}

/// The positions of the arrays that are named for an output, in either model.
fn result_arrays(pair: &Pair, batch: &Batch, output: usize) -> Vec<usize> {
    let first = pair.first.entry;
    let second = pair.second.entry;
    let mut arrays = data::result_arrays(&batch.0, first, &first.outputs[output]);
    if let Some(other) = pair.second_outputs[output] {
        arrays.extend(data::result_arrays(
            &batch.0,
            second,
            &second.outputs[other],
        ));
    }
    arrays
}

/// `results` is by call.
fn compare_with_expected(
    bench: &mut Bench,
    batch: &Batch,
    parts: &[Part],
    results: &[Found],
) -> Result<()> {
    let mut unused = other_arrays(&bench.pairs, batch);
    let mut result_lens = Vec::new();
    for part in parts {
        let pair = &mut bench.pairs[part.pair];
        let runs = &results[part.calls.clone()];
        let mut by_run = vec![vec![None; pair.second_outputs.len()]; runs.len()];
        for output in 0..pair.second_outputs.len() {
            let found: Vec<_> = runs.iter().flat_map(|run| &run[output]).collect();
            result_lens.push(found.iter().map(|tensor| tensor.len()).sum());

            let arrays = result_arrays(pair, batch, output);
            unused.retain(|array| !arrays.contains(array));
            if let Some(&array) = arrays.first() {
                for (run, compared) in by_run.iter_mut().zip(cut_like(&batch.0[array].1, &found)) {
                    run[output] = Some(compared);
                }
            }
        }
        for run in by_run {
            pair.expected.add(run, None);
        }
    }

    for array in unused {
        let warning = check_unused(&bench.pairs, &batch.0[array], &result_lens)?;
        bench.warnings.push(warning);
    }
    Ok(())
}

/// Pairs each run's result with its part of `expected`. An array of another size is paired whole with every run.
fn cut_like(expected: &Tensor, found: &[&Tensor]) -> Vec<OutputPair> {
    let fits = expected.len() == found.iter().map(|tensor| tensor.len()).sum::<usize>();
    let mut start = 0;
    let mut pairs = Vec::new();
    for &result in found {
        let wanted = match found {
            _ if fits => expected.take(result.shape(), result.len(), [start]),
            // It may be a longer or a shorter list of detections.
            [_] => expected.clone(),
            // An extra axis keeps it from passing for the result of one run.
            _ => expected.reshaped(&[vec![1; result.rank()], vec![expected.len()]].concat()),
        };
        start += result.len();
        pairs.push(OutputPair {
            wanted,
            found: result.clone(),
        });
    }
    pairs
}

/// Results under a wrong name would pass without being compared, so an unused array that looks like any is an error. Others
/// get a warning. `result_lens` has the number of elements that each output gave for the batch.
fn check_unused(
    pairs: &[Pair],
    (name, array): &(String, Tensor),
    result_lens: &[usize],
) -> Result<Diagnostic> {
    let outputs = || {
        let names = pairs.iter().flat_map(|pair| &pair.first.entry.outputs);
        names.map(String::as_str)
    };
    let bare_name = name.rsplit('/').next().unwrap_or(name);
    let bare_name = bare_name.trim_start_matches("out:");
    let looks_like_results = data::is_marked_as_result(name)
        || nearest(bare_name, outputs()).is_some()
        || (array.dtype().is_float() && result_lens.contains(&array.len()));
    ensure!(
        !looks_like_results,
        error!(
            InvalidOptions,
            "the data has results for '{}', which is no output that its inputs give; the outputs are {}{}",
            printable(name),
            listed(outputs()),
            suggestion(bare_name, outputs().filter(|&output| output != bare_name))
        )
    );
    let unused = diagnostic!(
        NoEffect,
        "the data's array '{name}' is no input and no output, so it is not compared"
    );
    Ok(unused.about(name))
}
