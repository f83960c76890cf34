//! Tells whether the open first axis of a model's inputs is a batch.

use crate::ir::{Dim, Graph, Value};
use crate::schema::Code;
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
        let may_mix = op.code == Code::Cumsum || op.callees().next().is_some();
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

fn open_inputs(graph: &Graph) -> impl Iterator<Item = Value> {
    let is_open =
        |&input: &Value| graph.ty(input).rank().is_none() || first_symbol(graph, input).is_some();
    graph.inputs.iter().copied().filter(is_open)
}

fn first_symbol(graph: &Graph, value: Value) -> Option<Dim> {
    let first = graph.ty(value).dims.as_ref()?.first()?;
    first.value().is_none().then(|| first.factored().1)
}
