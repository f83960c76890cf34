//! Integer arithmetic that is done in floats. The cast back truncates, so any rounding would leave an index off by one.

use super::kernels::is_float;
use crate::ir::{Graph, Op, OpId, Value};
use crate::ops::{self, Class};
use crate::schema::Code::*;
use rustc_hash::FxHashSet;

/// The ops that compute the operand of a cast to integers from nothing but whole numbers.
pub fn exact_ops(graph: &Graph) -> FxHashSet<OpId> {
    let is_truncation = |op: &Op| {
        op.code == Cast
            && op.inputs.iter().any(|&input| is_float(graph, input))
            && op
                .outputs
                .iter()
                .any(|&output| graph.dtype(output).is_integer())
    };
    let mut pending: Vec<_> = graph
        .ops()
        .filter(|op| is_truncation(op))
        .map(|op| op.inputs[0])
        .collect();
    let mut found = FxHashSet::default();
    let exact = if pending.is_empty() {
        FxHashSet::default()
    } else {
        exact_values(graph)
    };
    while let Some(value) = pending.pop() {
        if let Some(id) = graph
            .producer(value)
            .filter(|&id| exact.contains(&value) && found.insert(id))
        {
            pending.extend(
                graph
                    .op(id)
                    .inputs
                    .iter()
                    .filter(|&&input| is_float(graph, input)),
            );
        }
    }
    found
}

fn exact_values(graph: &Graph) -> FxHashSet<Value> {
    let mut exact = FxHashSet::default();
    for op in graph.ops().filter(|op| is_arithmetic(op)) {
        let is_whole = |value| {
            graph
                .as_constant(value)
                .is_some_and(|own| own.values::<f32>().iter().all(|&x| x == x.trunc()))
        };
        let floats = || {
            op.inputs
                .iter()
                .copied()
                .filter(|&input| is_float(graph, input))
        };
        // The constants come last, since reading them is slow.
        let (constants, computed): (Vec<_>, Vec<_>) =
            floats().partition(|&input| graph.as_constant(input).is_some());
        // A division by a power of two arrives as a product with its reciprocal.
        let is_fit = |constant| op.code == Mul || is_whole(constant);
        if computed.iter().all(|input| exact.contains(input)) && constants.into_iter().all(is_fit) {
            exact.extend(
                op.outputs
                    .iter()
                    .copied()
                    .filter(|&output| is_float(graph, output)),
            );
        }
    }
    exact
}

fn is_arithmetic(op: &Op) -> bool {
    let moves = ops::row(op.code).is_ok_and(|row| matches!(row.class, Class::View | Class::Move));
    let computes = matches!(
        op.code,
        Add | AddN | Sub | Mul | Div | FloorDiv | FloorMod | Neg | Abs | Square | Relu
    ) || matches!(
        op.code,
        Sum | Cumsum | ReduceProd | BatchMatmul | FullyConnected | Floor | Ceil | Round | Cast
    );
    let picks = matches!(
        op.code,
        Maximum | Minimum | ReduceMax | ReduceMin | Select | SelectV2 | TopkV2
    );
    !op.is_pinned() && (moves || computes || picks)
}
