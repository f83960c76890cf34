//! Runs a convolution, and the ops after it that keep channels apart, for one group of its channels at a time.
//!
//! That repeats no work, but the whole input stays alive, and joining the groups takes room for the result twice. So it
//! pays where a wide layer is followed by a stride or a pooling. Liberis and Lane, "Pex" (2022).

use super::choice::{Cut, Offer};
use super::copier::{Copier, MOST_JOINED, with_extent};
use super::schedule::{Schedule, bytes_of};
use super::{estimate, is_activation, sharing};
use crate::ir::{Fact, Graph, Op, Value};
use crate::schema::Code;
use crate::tensor::{Quantization, Span};
use std::ops::Range;
use std::sync::Arc;

const MOST_OPS: usize = 8;

/// For each constant operand that has an entry per channel: its position, and that axis of it. `None` for an op that does
/// not keep channels apart.
fn channel_operands(graph: &Graph, op: &Op) -> Option<&'static [(usize, usize)]> {
    use Code::*;
    let (&[result], [source, settings @ ..]) = (&op.outputs[..], &op.inputs[..]) else {
        return None;
    };
    let [before, after] = [*source, result].map(|value| graph.ty(value).shape());
    let keeps_count = before.as_ref()?.last() == after?.last();
    let is_dense = |&value: &Value| {
        !is_activation(graph, value)
            && !graph.is_state(value)
            && graph.sparse_block_len(value).is_none()
    };
    if op.is_opaque()
        || before.as_ref()?.len() != 4
        || !is_activation(graph, *source)
        || !settings.iter().all(is_dense)
    {
        return None;
    }
    match op.code {
        Conv2d if graph.ty(settings[0]).shape()?.last() == before?.last() => {
            Some(&[(1, 0), (2, 0)])
        }
        DepthwiseConv2d if keeps_count => Some(&[(1, 3), (2, 0)]),
        Pad if keeps_count => Some(&[]),
        Mean if graph
            .fact(settings[0])
            .ints()?
            .iter()
            .all(|axis| (1..3).contains(axis)) =>
        {
            Some(&[])
        }
        MaxPool2d | AveragePool2d | Relu | Relu6 | LeakyRelu | HardSwish | Logistic | Tanh => {
            Some(&[])
        }
        _ => None,
    }
}

fn channel_count(graph: &Graph, op: &Op) -> usize {
    graph
        .ty(op.output())
        .shape()
        .and_then(|shape| shape.last().copied())
        .unwrap_or(1)
}

pub fn offers_from(schedule: &Schedule, start: usize) -> Vec<Offer> {
    let graph = schedule.graph;
    let first = &schedule.ops[start];
    if first.code != Code::Conv2d || channel_operands(graph, first).is_none() {
        return Vec::new();
    }
    let continues = |&position: &usize| {
        let [before, op] = [position - 1, position].map(|own| &schedule.ops[own]);
        op.code != Code::Conv2d
            && channel_operands(graph, op).is_some()
            && op.inputs[0] == before.output()
            && graph.users(op.inputs[0]).len() == 1
    };
    let lasts = (start + 1..schedule.ops.len().min(start + MOST_OPS)).take_while(continues);
    let counts = 2..=MOST_JOINED.min(channel_count(graph, first));
    lasts
        .flat_map(|last| {
            counts
                .clone()
                .map(move |count| offer(schedule, start..last + 1, count))
        })
        .collect()
}

fn offer(schedule: &Schedule, positions: Range<usize>, count: usize) -> Offer {
    let graph = schedule.graph;
    let ops = &schedule.ops[positions.clone()];
    let channels = channel_count(graph, &ops[0]) as u64;
    let share = |value| bytes_of(graph, [value]) * channels.div_ceil(count as u64) / channels;
    let result = ops[ops.len() - 1].output();

    let alive_in_group = |op: &Op| {
        share(op.output())
            + if sharing::replaceable_operands(graph, op).next().is_some() {
                0
            } else {
                share(op.inputs[0])
            }
    };
    let group = ops[1..].iter().map(alive_in_group).max().unwrap_or(0);
    let in_groups =
        schedule.before[positions.start] + bytes_of(graph, [result]) - share(result) + group;
    let source = ops[0].inputs[0];
    let freed = if schedule.last_use(source) == Some(positions.start) {
        bytes_of(graph, [source])
    } else {
        0
    };
    let at_join = schedule.before[positions.start] - freed + 2 * bytes_of(graph, [result]);

    let repeated: u64 = ops
        .iter()
        .map(|op| estimate::op_bytes_for_any_channels(op.code))
        .sum();
    Offer {
        ops: positions,
        cut: Cut::Groups(count),
        peak: in_groups.max(at_join),
        extra_records: (count as u64 - 1) * repeated + estimate::JOIN_BYTES,
        extra_work: 0,
    }
}

pub fn emit(copier: &mut Copier, ops: &[Op], count: usize) {
    let graph = copier.old;
    let channels = channel_count(graph, &ops[0]);
    let mut parts = Vec::new();
    for group in 0..count {
        let range = group * channels / count..(group + 1) * channels / count;
        let source = copier.value(ops[0].inputs[0]);
        parts.push(
            ops.iter()
                .fold(source, |x, op| emit_piece(copier, op, x, range.clone())),
        );
    }
    let last = &ops[ops.len() - 1];
    copier.join(last, parts, graph.ty(last.output()).rank().unwrap_or(1) - 1);
}

fn emit_piece(copier: &mut Copier, op: &Op, x: Value, channels: Range<usize>) -> Value {
    let graph = copier.old;
    let mut inputs = vec![x];
    for (position, &operand) in op.inputs.iter().enumerate().skip(1) {
        let listed = channel_operands(graph, op)
            .into_iter()
            .flatten()
            .find(|&&(own, _)| own == position);
        inputs.push(
            match listed
                .and_then(|&(_, axis)| some_channels(graph, operand, axis, channels.clone()))
            {
                Some(fact) => copier.new.add_value(fact),
                None => copier.value(operand),
            },
        );
    }
    let ty = graph.ty(op.output());
    let ty = with_extent(ty, ty.rank().unwrap_or(1) - 1, channels.len() as i64);
    copier.emit(op, op.code, &inputs, op.attrs.clone(), ty)
}

/// `None` for a bias that is left out.
fn some_channels(
    graph: &Graph,
    constant: Value,
    axis: usize,
    channels: Range<usize>,
) -> Option<Fact> {
    let mut fact = Fact::from(
        graph
            .as_constant(constant)?
            .narrowed(axis, Span::run(channels.start, channels.len())),
    );
    fact.ty.quantization = graph
        .quantization(constant)
        .map(|whole| match whole.is_per_channel() {
            true => Arc::new(Quantization {
                scales: whole.scales[channels.clone()].into(),
                zero_points: whole.zero_points[channels].into(),
                ..Quantization::clone(whole)
            }),
            false => whole.clone(),
        });
    Some(fact)
}
