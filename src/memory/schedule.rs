//! A graph's ops in one order, and how many bytes of tensors are alive at each.

use super::{aligned, is_activation, kernels, sharing, stored_bytes};
use crate::ir::{Graph, Op, Value};

pub struct Schedule<'g> {
    pub graph: &'g Graph,
    pub ops: Vec<Op>,
    /// By value: the position of its op, if it has one.
    producers: Vec<Option<usize>>,
    /// By value: the position of its last reader. That of an output is past the ops.
    last_uses: Vec<Option<usize>>,
    /// By position: what is alive before the op starts.
    pub before: Vec<u64>,
    /// By position: what is alive while the op runs.
    pub during: Vec<u64>,
}

impl<'g> Schedule<'g> {
    pub fn of(graph: &'g Graph) -> Schedule<'g> {
        Schedule::in_order(graph, graph.ops().cloned().collect())
    }

    pub fn in_order(graph: &'g Graph, ops: Vec<Op>) -> Schedule<'g> {
        let mut producers = vec![None; graph.value_capacity()];
        let mut last_uses = producers.clone();
        for (position, op) in ops.iter().enumerate() {
            op.inputs
                .iter()
                .for_each(|input| last_uses[input.index()] = Some(position));
            op.outputs
                .iter()
                .for_each(|output| producers[output.index()] = Some(position));
        }
        graph
            .outputs()
            .iter()
            .for_each(|output| last_uses[output.index()] = Some(ops.len()));

        let mut schedule = Schedule {
            graph,
            ops,
            producers,
            last_uses,
            before: Vec::new(),
            during: Vec::new(),
        };
        let mut alive = bytes_of(
            graph,
            graph
                .inputs
                .iter()
                .copied()
                .filter(|&input| schedule.last_use(input).is_some()),
        );
        for (position, op) in schedule.ops.iter().enumerate() {
            let step = Step::of(graph, op, |value| {
                schedule.last_use(value).is_none_or(|last| last <= position)
            });
            schedule.before.push(alive);
            schedule.during.push(alive + step.needed);
            alive = alive + step.kept - step.freed;
        }
        schedule
    }

    pub fn producer(&self, value: Value) -> Option<usize> {
        self.producers[value.index()]
    }

    pub fn last_use(&self, value: Value) -> Option<usize> {
        self.last_uses[value.index()]
    }

    pub fn peak(&self) -> u64 {
        self.during.iter().copied().max().unwrap_or(0)
    }
}

/// What running one op does to the bytes that are alive.
pub struct Step {
    /// In addition, while it runs.
    pub needed: u64,
    /// Of its results, afterwards.
    pub kept: u64,
    /// Of its operands, afterwards.
    pub freed: u64,
}

impl Step {
    /// `is_spent` tells whether a value has no reader after this op.
    pub fn of(graph: &Graph, op: &Op, is_spent: impl Fn(Value) -> bool) -> Step {
        let results = op.outputs.iter().copied();
        let takes_over =
            sharing::is_reshape(op) || sharing::replaceable_operands(graph, op).any(&is_spent);
        let written = if takes_over {
            0
        } else {
            bytes_of(graph, results.clone())
        };
        Step {
            needed: written
                + kernels::scratch(graph, op)
                    .into_iter()
                    .map(aligned)
                    .sum::<u64>(),
            kept: bytes_of(graph, results.filter(|&result| !is_spent(result))),
            freed: bytes_of(
                graph,
                distinct_operands(graph, op)
                    .into_iter()
                    .filter(|&operand| is_spent(operand)),
            ),
        }
    }
}

/// Those that are in the arena.
pub fn distinct_operands(graph: &Graph, op: &Op) -> Vec<Value> {
    let mut operands: Vec<_> = op
        .inputs
        .iter()
        .copied()
        .filter(|&input| is_activation(graph, input))
        .collect();
    operands.sort_by_key(|operand| operand.index());
    operands.dedup();
    operands
}

pub fn bytes_of(graph: &Graph, values: impl IntoIterator<Item = Value>) -> u64 {
    values
        .into_iter()
        .map(|value| aligned(stored_bytes(graph, value)))
        .sum()
}
