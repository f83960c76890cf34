//! Changes the order of the axes in a whole region of ops that work in any order, so that the transposes around it
//! cancel. Deciding per region, not per op, gets past branches and never adds to the number of transposes.

use super::pattern::{is_elementwise, is_reduction, require};
use super::reshapes::{keeps_element_order, permutation};
use crate::ir::{Graph, Op, OpId, Value};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, KEEP_DIMS};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// Puts each op of the regions that gain between two transposes, which the rules then merge with their neighbours.
/// Returns whether there was such a region.
pub fn cancel_transposes(graph: &mut Graph) -> bool {
    let (mut seen, mut moves) = (FxHashSet::default(), Vec::new());
    for op in graph.ops().filter(|op| op.code == Code::Transpose) {
        let Some(order) = permutation(graph, op) else {
            continue;
        };
        let region = Region::around(graph, op.output(), order, &mut seen);
        if region.gains(graph) {
            moves.push(region);
        }
    }
    for region in &moves {
        for &id in &region.ops {
            let op = graph.op(id).clone();
            let Some(results) = reordered(&mut Builder::before(graph, id), &op, &region.order)
            else {
                continue;
            };
            for (&old, new) in op.outputs.iter().zip(results) {
                graph.fact_mut(new).ty = graph.ty(old).clone();
                graph.replace_uses(old, new);
            }
            graph.erase(id);
        }
    }
    !moves.is_empty()
}

/// Connected ops and values of one rank. Each value is to be computed as what `order` would transpose into it.
struct Region {
    order: Vec<usize>,
    ops: Vec<OpId>,
    members: FxHashSet<OpId>,
    values: Vec<Value>,
}

impl Region {
    fn around(
        graph: &Graph,
        start: Value,
        order: Vec<usize>,
        seen: &mut FxHashSet<Value>,
    ) -> Region {
        let rank = order.len();
        let mut region = Region {
            order,
            ops: Vec::new(),
            members: FxHashSet::default(),
            values: Vec::new(),
        };
        let (mut pending, mut asked) = (vec![start], FxHashSet::default());
        while let Some(value) = pending.pop() {
            if is_free(graph, value) || graph.ty(value).rank() != Some(rank) || !seen.insert(value)
            {
                continue;
            }
            region.values.push(value);
            for id in graph
                .producer(value)
                .into_iter()
                .chain(graph.users(value))
                .filter(|&id| asked.insert(id))
            {
                let op = graph.op(id);
                if let Some(operands) = reorderable_operands(graph, op, rank) {
                    region.ops.push(id);
                    region.members.insert(id);
                    pending.extend(op.inputs[operands].iter().chain(&op.outputs));
                }
            }
        }
        region
    }

    /// With as many transposes as before, it still pays to get one out from between a layer and what fuses with it.
    fn gains(&self, graph: &Graph) -> bool {
        let follows_layer = |&value: &Value| {
            graph
                .made_by(value, Code::Transpose)
                .is_some_and(|op| graph.can_take_activation(op.inputs[0]))
        };
        let scrambled = self
            .ops
            .iter()
            .filter(|&&id| self.scrambles_result(graph, graph.op(id)))
            .count() as i64;
        let saved = self
            .values
            .iter()
            .map(|&value| self.saving(graph, value))
            .sum::<i64>()
            - scrambled;
        !self.ops.is_empty() && (saved > 0 || (saved == 0 && self.values.iter().any(follows_layer)))
    }

    /// How many transposes next to `value` go, less those that come.
    fn saving(&self, graph: &Graph, value: Value) -> i64 {
        let inverse = inverse(&self.order);
        if graph
            .ty(value)
            .dims
            .as_ref()
            .is_some_and(|dims| keeps_element_order(dims, &inverse))
        {
            return 0;
        }
        let order_of = |id: OpId| {
            Some(graph.op(id))
                .filter(|op| op.code == Code::Transpose)
                .and_then(|op| permutation(graph, op))
        };
        let outside: Vec<_> = graph
            .users(value)
            .filter(|id| !self.members.contains(id))
            .map(order_of)
            .collect();
        let is_still_needed = outside.contains(&None);
        let undone = i64::from(outside.iter().flatten().any(|order| *order == inverse));
        match graph.producer(value) {
            Some(id) if self.members.contains(&id) => undone - i64::from(is_still_needed),
            producer => match producer.and_then(order_of) {
                Some(order) => i64::from(order == self.order) - i64::from(is_still_needed),
                None => undone - 1,
            },
        }
    }

    fn scrambles_result(&self, graph: &Graph, op: &Op) -> bool {
        is_reduction(op.code)
            && !op.attrs.get(KEEP_DIMS)
            && graph
                .reduced_axes(op)
                .is_some_and(|axes| !remaining_order(&self.order, &axes).is_sorted())
    }
}

/// Whether reordering the value's axes takes no op.
fn is_free(graph: &Graph, value: Value) -> bool {
    graph.as_constant(value).is_some() || graph.ty(value).rank() == Some(0)
}

/// The operands whose axes follow the result's, if the op can work on `rank` axes in another order.
fn reorderable_operands(graph: &Graph, op: &Op, rank: usize) -> Option<Range<usize>> {
    let operands = match op.code {
        Code::Concatenation => 0..op.inputs.len(),
        Code::Pad | Code::Padv2 | Code::MirrorPad | Code::Slice | Code::SplitV => 0..1,
        Code::Split => 1..2,
        code if is_reduction(code) => 0..1,
        code if is_elementwise(code) => 0..op.inputs.len(),
        _ => return None,
    };
    let has_rank = |value: Value| graph.ty(value).rank() == Some(rank);
    let fits = |(index, &input): (usize, &Value)| match operands.contains(&index) {
        true => has_rank(input) || is_free(graph, input),
        false => graph.as_constant(input).is_some(),
    };
    require(
        op.inputs.iter().enumerate().all(fits) && (is_reduction(op.code) || has_rank(op.output())),
    )?;
    Some(operands)
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut axes: Vec<_> = (0..order.len()).collect();
    axes.sort_by_key(|&axis| order[axis]);
    axes
}

/// What becomes of a transpose's order when some axes of its result are removed.
fn remaining_order(order: &[usize], removed: &[usize]) -> Vec<usize> {
    let kept: Vec<_> = (0..order.len())
        .filter(|axis| !removed.contains(axis))
        .map(|axis| order[axis])
        .collect();
    inverse(&inverse(&kept))
}

/// The op's results, computed on operands in the other order and transposed back.
fn reordered(b: &mut Builder, op: &Op, order: &[usize]) -> Option<Vec<Value>> {
    let (rank, inverse) = (order.len(), inverse(order));
    let (mut inputs, mut attrs, mut result_order) =
        (op.inputs.clone(), op.attrs.clone(), order.to_vec());
    for input in &mut inputs[reorderable_operands(b, op, rank)?] {
        if let Some(tensor) = b.as_constant(*input).filter(|tensor| tensor.rank() > 0) {
            let shape = [&vec![1; rank.checked_sub(tensor.rank())?], tensor.shape()].concat();
            let moved = tensor.reshaped(&shape).permuted(&inverse);
            *input = b.constant(moved);
        } else if b.ty(*input).rank() == Some(rank) {
            *input = b.transpose(*input, &inverse).ok()?;
        }
    }
    let moved_axis = |axis: i64| Some(order[axis_index(axis, rank).ok()?] as i64);
    match op.code {
        Code::Concatenation => attrs = attrs.with(AXIS, moved_axis(op.attrs.get(AXIS))?),
        Code::Split | Code::SplitV => {
            let operand = if op.code == Code::Split { 0 } else { 2 };
            let axis = moved_axis(b.fact(inputs[operand]).int()?)?;
            inputs[operand] = b.int(axis);
        }
        Code::Pad | Code::Padv2 | Code::MirrorPad | Code::Slice => {
            let rows = b.ints(&inverse.iter().map(|&axis| axis as i64).collect::<Vec<_>>());
            for per_axis in &mut inputs[1..if op.code == Code::Slice { 3 } else { 2 }] {
                *per_axis = b.gather(*per_axis, rows, 0).ok()?;
            }
        }
        code if is_reduction(code) => {
            let axes = b.reduced_axes(op)?;
            let mut moved: Vec<_> = axes.iter().map(|&axis| order[axis] as i64).collect();
            moved.sort_unstable();
            inputs[1] = b.ints(&moved);
            if !op.attrs.get(KEEP_DIMS) {
                result_order = remaining_order(order, &axes);
            }
        }
        _ => {}
    }
    let results = b.emit_several(op.code, &inputs, attrs).ok()?;
    results
        .into_iter()
        .map(|result| b.transpose(result, &result_order).ok())
        .collect()
}
