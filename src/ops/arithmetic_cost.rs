//! The multiply-adds of a layer.

use super::Roles;
use crate::ir::{Graph, Op, Value};
use crate::schema::Code;
use crate::schema::keys::ADJ_X;

/// `None` for an op that is no layer or product.
pub fn multiply_adds(graph: &Graph, op: &Op) -> Option<u64> {
    let roles = Roles::of(op);
    let operand = |index: usize| sizes(graph, *op.inputs.get(index)?);
    let input = || operand(roles.input?);
    let output = sizes(graph, *op.outputs.first()?)?;
    if op.code == Code::BatchMatmul {
        let from_last = usize::from(op.attrs.get(ADJ_X));
        let depth = *input()?.iter().rev().nth(from_last)?;
        return Some(product(&output).saturating_mul(depth));
    }

    // A layer applies all of its weights once at each position: of its result, or if it is transposed, of its input.
    roles.input?;
    let is_transposed = matches!(op.code, Code::TransposeConv | Code::Conv3dTranspose);
    let grid = if is_transposed { input()? } else { output };
    let (_channels, positions) = grid.split_last()?;
    let weights = roles
        .weights
        .clone()
        .filter_map(operand)
        .map(|sizes| product(&sizes));
    Some(product(positions).saturating_mul(weights.fold(0, u64::saturating_add)))
}

/// An open size counts as 1.
fn sizes(graph: &Graph, value: Value) -> Option<Vec<u64>> {
    Some(
        graph
            .ty(value)
            .sizes()?
            .into_iter()
            .map(i64::unsigned_abs)
            .collect(),
    )
}

fn product(sizes: &[u64]) -> u64 {
    sizes
        .iter()
        .fold(1, |product, &size| size.saturating_mul(product))
}
