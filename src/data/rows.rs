//! Tells whether the open first axis of a model's inputs is a batch.

use super::Columns;
use crate::eval::{Evaluator, Noise};
use crate::ir::{Dim, Entry, Graph, Value};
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
    // Inputs have a symbol each, and where they meet they broadcast.
    let mut has_batch = |value: Value, operands: &[Dim]| {
        let Some(own) = first_symbol(graph, value) else {
            return false;
        };
        batches.extend(
            operands
                .iter()
                .copied()
                .reduce(|a, b| a.broadcast(b).unwrap_or(a)),
        );
        let others = graph.ty(value).dims.iter().flatten().skip(1);
        batches.contains(&own)
            && others
                .map(|dim| dim.factored().1)
                .all(|other| !batches.contains(&other))
    };
    for op in graph
        .ops()
        .filter(|op| !matches!(op.code, Code::Shape | Code::Rank))
    {
        let operands = op.inputs.iter().filter(|input| reached.contains(input));
        let operands: Option<Vec<_>> = operands.map(|&input| first_symbol(graph, input)).collect();
        let Some(operands) = operands else {
            return false;
        };
        if operands.is_empty() {
            continue;
        }
        let may_mix = matches!(
            op.code,
            Code::Cumsum | Code::ReverseV2 | Code::ReverseSequence
        ) || (matches!(op.code, Code::Gather | Code::GatherNd)
            && reached.contains(&op.inputs[0]))
            || (op.code == Code::UnidirectionalSequenceLstm && op.attrs.get(TIME_MAJOR))
            || op.callees().next().is_some();
        if may_mix
            || !op
                .outputs
                .iter()
                .all(|&output| has_batch(output, &operands))
        {
            return false;
        }
        reached.extend(op.outputs.iter().copied());
    }
    !computes_with_sizes(graph)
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
    let first_runs = |keep_whole| {
        columns
            .runs(graph, entry, keep_whole)?
            .take(TRIED_ROWS)
            .collect::<Result<Vec<_>>>()
    };
    let fits_whole = columns
        .runs(graph, entry, true)
        .is_ok_and(|runs| runs.len() == 1);
    let Some(rows) = first_runs(false)
        .ok()
        .filter(|rows| fits_whole && rows.len() > 1)
    else {
        return Rows::Samples;
    };

    let run = |inputs| {
        evaluator
            .session()
            .run(entry.graph, inputs, &mut |_, _, _| {})
    };
    let Ok(apart) = rows.iter().cloned().map(run).collect::<Result<Vec<_>>>() else {
        return Rows::Sequence;
    };
    let joined = |position: usize| {
        let all = stacked(&rows, position).filter(|_| is_open(graph, graph.inputs[position]));
        all.unwrap_or_else(|| rows[0][position].clone())
    };
    let together = run((0..graph.inputs.len()).map(joined).collect());
    if together.is_ok_and(|together| are_same_results(&apart, &together)) {
        return Rows::Samples;
    }

    let runs_whole = first_runs(true).is_ok_and(|mut whole| run(whole.remove(0)).is_ok());
    if runs_whole {
        Rows::Either
    } else {
        Rows::Samples
    }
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
    graph.ops().any(|op| {
        let reads_size =
            op.code == Code::Shape || op.inputs.iter().any(|input| sizes.contains(input));
        sizes.extend(
            op.outputs
                .iter()
                .copied()
                .filter(|&output| reads_size && graph.dtype(output).is_integer()),
        );
        reads_size
            && op.code == Code::Cast
            && op
                .outputs
                .iter()
                .any(|&output| graph.dtype(output).is_float())
    })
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
