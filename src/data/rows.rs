//! Tells whether the open first axis of a model's inputs is a batch.
//!
//! The types often prove it: the axis's symbol stays first in every tensor that it reaches. Where they do not, a few rows
//! are run one by one and then together, and the results compared.

use super::{Columns, fed_types};
use crate::eval::{Evaluator, Noise};
use crate::ir::{Dim, Entry, Graph, Op, Value};
use crate::ops::concat;
use crate::schema::Code;
use crate::schema::keys::TIME_MAJOR;
use crate::tensor::Tensor;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// Whether the only open first axes are those of vectors. Such an input is a signal as often as a batch of numbers.
pub fn takes_vectors(graph: &Graph) -> bool {
    open_inputs(graph).all(|input| graph.ty(input).rank() == Some(1))
}

/// Whether the types show that no row of the inputs meets another: each tensor that they reach has the same first axis.
pub fn keeps_rows_apart(graph: &Graph) -> bool {
    let mut reached: FxHashSet<_> = open_inputs(graph).collect();
    let mut batches: Vec<_> = reached
        .iter()
        .filter_map(|&input| first_symbol(graph, input))
        .collect();

    for op in graph.ops() {
        let operands: Vec<_> = op
            .inputs
            .iter()
            .filter(|input| reached.contains(input))
            .collect();
        if operands.is_empty() || matches!(op.code, Code::Shape | Code::Rank) {
            continue;
        }
        let symbols = operands
            .iter()
            .map(|&&operand| first_symbol(graph, operand));
        let Some(symbols) = symbols.collect::<Option<Vec<_>>>() else {
            return false;
        };
        // Inputs have a symbol each, and where they meet they broadcast.
        batches.extend(
            symbols
                .into_iter()
                .reduce(|a, b| a.broadcast(b).unwrap_or(a)),
        );

        let keeps_batch = op
            .outputs
            .iter()
            .all(|&output| has_batch_first(graph, output, &batches));
        if !keeps_batch || may_mix_rows(op, &reached) {
            return false;
        }
        reached.extend(op.outputs.iter().copied());
    }
    !computes_with_sizes(graph)
}

/// Whether the first axis of `value`, and no other, is one of the `batches`.
fn has_batch_first(graph: &Graph, value: Value, batches: &[Dim]) -> bool {
    let is_batch = |symbol: Dim| batches.contains(&symbol);
    let mut others = graph.ty(value).dims.iter().flatten().skip(1);
    first_symbol(graph, value).is_some_and(is_batch)
        && !others.any(|dim| is_batch(dim.factored().1))
}

/// These ops can move values between rows, and yet keep the shape.
fn may_mix_rows(op: &Op, reached: &FxHashSet<Value>) -> bool {
    match op.code {
        Code::Cumsum | Code::ReverseV2 | Code::ReverseSequence => true,
        Code::Gather | Code::GatherNd => reached.contains(&op.inputs[0]),
        Code::UnidirectionalSequenceLstm => op.attrs.get(TIME_MAJOR),
        _ => op.is_caller(),
    }
}

/// What the rows of an array are to a model whose first axis is open.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// Each is a sample.
    Samples,
    /// Together they are one sample, and the model cannot take one alone.
    Sequence,
    /// The model mixes them, but takes any number. An app may give it one or all.
    Either,
}

/// Tries the first few rows of `columns` one by one and together. This settles what the types leave in doubt.
pub fn try_rows(evaluator: &Evaluator, entry: &Entry, columns: &Columns) -> Rows {
    const TRIED_ROWS: usize = 4;
    let graph = &evaluator.module().graphs[entry.graph];
    let run = |inputs| {
        evaluator
            .session()
            .run(entry.graph, inputs, &mut |_, _, _| {})
    };

    let types = fed_types(graph);
    let Ok(mut whole) = columns.runs(&types, entry, true) else {
        return Rows::Samples;
    };
    let rows = columns
        .runs(&types, entry, false)
        .and_then(|rows| rows.take(TRIED_ROWS).collect());
    let rows: Vec<Vec<Tensor>> = rows.unwrap_or_default();
    if whole.len() != 1 || rows.len() < 2 {
        return Rows::Samples;
    }

    let Ok(apart) = rows.iter().cloned().map(run).collect::<Result<Vec<_>>>() else {
        return Rows::Sequence;
    };
    let together = run(joined_inputs(graph, &rows));
    if together.is_ok_and(|together| are_same_results(&apart, &together)) {
        return Rows::Samples;
    }

    match whole.next().map(|inputs| run(inputs?)) {
        Some(Ok(_)) => Rows::Either,
        _ => Rows::Samples,
    }
}

/// The inputs of one run on all the `rows`.
fn joined_inputs(graph: &Graph, rows: &[Vec<Tensor>]) -> Vec<Tensor> {
    let joined = |(position, &input): (usize, &Value)| match stacked(rows, position) {
        Some(all) if is_open(graph, input) => all,
        _ => rows[0][position].clone(),
    };
    graph.inputs.iter().enumerate().map(joined).collect()
}

fn are_same_results(apart: &[Vec<Tensor>], together: &[Tensor]) -> bool {
    /// Sums in another order agree at least this well.
    const SAME_SNR_DB: f64 = 60.0;
    together.iter().enumerate().all(|(position, whole)| {
        let is_same = |other: &Tensor| Noise::between(whole, other).snr_db() >= SAME_SNR_DB;
        stacked(apart, position).is_some_and(|all| is_same(&all))
            || apart.iter().all(|own| is_same(&own[position]))
    })
}

/// The tensors at one position of several runs, joined along their first axis if they can be.
fn stacked(runs: &[Vec<Tensor>], position: usize) -> Option<Tensor> {
    let parts: Vec<_> = runs.iter().map(|run| run[position].clone()).collect();
    let row_shape = parts[0].shape().get(1..)?;
    parts
        .iter()
        .all(|part| part.shape().get(1..) == Some(row_shape))
        .then(|| concat(&parts, 0))
}

/// Whether a size that is read as the model runs becomes a real number, whose range then depends on the count of rows.
fn computes_with_sizes(graph: &Graph) -> bool {
    let mut sizes = FxHashSet::default();
    for op in graph.ops() {
        let reads_size =
            op.code == Code::Shape || op.inputs.iter().any(|input| sizes.contains(input));
        if !reads_size {
            continue;
        }
        for &output in &op.outputs {
            if graph.dtype(output).is_integer() {
                sizes.insert(output);
            } else if op.code == Code::Cast && graph.dtype(output).is_float() {
                return true;
            }
        }
    }
    false
}

fn is_open(graph: &Graph, input: Value) -> bool {
    graph.ty(input).rank().is_none() || first_symbol(graph, input).is_some()
}

fn open_inputs(graph: &Graph) -> impl Iterator<Item = Value> {
    graph
        .inputs
        .iter()
        .copied()
        .filter(|&input| is_open(graph, input))
}

fn first_symbol(graph: &Graph, value: Value) -> Option<Dim> {
    let first = graph.ty(value).dims.as_ref()?.first()?;
    first.value().is_none().then(|| first.factored().1)
}
