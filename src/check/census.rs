//! Where a model's bytes and arithmetic go.

use crate::ir::{Graph, Module, Op, Value};
use crate::schema::Code;
use crate::schema::keys::ADJ_X;

use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// What all the ops of one name cost together.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct OpCost {
    /// The builtin's or the custom op's name.
    pub name: String,
    /// How often it occurs.
    pub count: usize,
    /// The size of the constants that it reads. A shared one counts for its first reader.
    pub bytes: u64,
    /// Multiply-adds in one pass, taking open sizes as 1 and a loop as one iteration.
    pub multiply_adds: u64,
}

/// The costliest first.
pub fn op_costs(module: &Module) -> Vec<OpCost> {
    let (mut costs, mut counted) = (BTreeMap::<String, OpCost>::new(), FxHashSet::default());
    for graph in &module.graphs {
        for op in graph.ops() {
            let cost = costs.entry(op.name()).or_insert_with(|| OpCost {
                name: op.name(),
                ..OpCost::default()
            });
            cost.count += 1;
            cost.multiply_adds = cost
                .multiply_adds
                .saturating_add(multiply_adds(graph, op).unwrap_or(0));
            for tensor in op
                .inputs
                .iter()
                .filter_map(|&input| graph.as_constant(input))
                .filter(|tensor| counted.insert(tensor.reshaped(&[tensor.len()])))
            {
                let packed = if tensor.dtype().is_packed() {
                    tensor.len().div_ceil(2)
                } else {
                    tensor.byte_len()
                };
                cost.bytes += (packed
                    + tensor
                        .strings()
                        .iter()
                        .map(|string| string.len() + 4)
                        .sum::<usize>()) as u64;
            }
        }
    }
    let mut costs: Vec<_> = costs.into_values().collect();
    costs.sort_by_key(|cost| std::cmp::Reverse((cost.multiply_adds, cost.bytes, cost.count)));
    costs
}

fn multiply_adds(graph: &Graph, op: &Op) -> Option<u64> {
    let sizes = |value: Option<&Value>| {
        Some(
            graph
                .ty(*value?)
                .sizes()?
                .into_iter()
                .map(i64::unsigned_abs)
                .collect::<Vec<_>>(),
        )
    };
    let product = |sizes: &[u64]| {
        sizes
            .iter()
            .fold(1, |product: u64, &size| product.saturating_mul(size))
    };
    let (output, operand) = (sizes(op.outputs.first())?, |index| {
        sizes(op.inputs.get(index))
    });
    // A layer applies all of its weights once at each position.
    let at_each = |positions: &[u64], weights: u64| {
        Some(product(positions.split_last()?.1).saturating_mul(weights))
    };
    match op.code {
        Code::Conv2d | Code::DepthwiseConv2d | Code::Conv3d | Code::FullyConnected => {
            at_each(&output, product(&operand(1)?))
        }
        Code::TransposeConv | Code::Conv3dTranspose => at_each(&operand(2)?, product(&operand(1)?)),
        Code::UnidirectionalSequenceLstm => at_each(
            &output,
            (1..9)
                .filter_map(operand)
                .map(|weights| product(&weights))
                .fold(0, u64::saturating_add),
        ),
        Code::BatchMatmul => Some(
            product(&output)
                .saturating_mul(*operand(0)?.iter().rev().nth(op.attrs.get(ADJ_X).into())?),
        ),
        _ => None,
    }
}
