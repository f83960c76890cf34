//! Cancels the transposes around ops that work with their axes in any order.
//!
//! From each transpose, a flood fill collects the region of such ops that its result is connected
//! to. Running the region in the order from before that transpose would remove some transposes at
//! its border, and add others. Where that gains, each op of the region is put between a transpose
//! and its inverse, which the rules in `reshapes` then merge with their neighbours. Deciding per
//! region, not per op, gets past branches and never adds to the number of transposes.

use super::pattern::{is_elementwise, is_reduction, require};
use super::reshapes::{keeps_element_order, permutation};
use crate::ir::{Graph, Op, OpId, Value};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, KEEP_DIMS};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// Returns whether any region was reordered.
pub fn cancel_transposes(graph: &mut Graph) -> bool {
    let mut regions = gaining_regions(graph);
    if regions.is_empty() {
        return false;
    }

    // In the order of execution, each op finds its operands reordered already. The new ops then also lie in memory as
    // later passes walk them.
    let positions: FxHashMap<OpId, usize> = graph.op_ids().zip(0..).collect();
    for region in &mut regions {
        region.ops.sort_unstable_by_key(|id| positions[id]);
        for &id in &region.ops {
            reorder(graph, id, &region.order);
        }
    }
    true
}

fn gaining_regions(graph: &Graph) -> Vec<Region> {
    // A value joins one region at most, which keeps the search linear.
    let mut claimed = FxHashSet::default();
    let mut regions = Vec::new();
    for op in graph.ops() {
        let Some(order) = transpose_order(graph, op) else {
            continue;
        };
        let region = Region::around(graph, op.output(), order, &mut claimed);
        if region.gains(graph) {
            regions.push(region);
        }
    }
    regions
}

/// The permutation of an op that is a transpose by a known one.
fn transpose_order(graph: &Graph, op: &Op) -> Option<Vec<usize>> {
    require(op.code == Code::Transpose)?;
    permutation(graph, op)
}

/// Connected ops and values of one rank.
struct Region {
    /// Each value is to be computed as what this permutation would transpose into it.
    order: Vec<usize>,
    ops: Vec<OpId>,
    /// The same ops, for look-up.
    members: FxHashSet<OpId>,
    values: Vec<Value>,
}

impl Region {
    fn around(
        graph: &Graph,
        start: Value,
        order: Vec<usize>,
        claimed: &mut FxHashSet<Value>,
    ) -> Region {
        let rank = order.len();
        let mut region = Region {
            order,
            ops: Vec::new(),
            members: FxHashSet::default(),
            values: Vec::new(),
        };

        let mut visited = FxHashSet::default();
        let mut pending = vec![start];
        while let Some(value) = pending.pop() {
            let needs_transpose = !is_free(graph, value) && graph.ty(value).rank() == Some(rank);
            if !needs_transpose || !claimed.insert(value) {
                continue;
            }
            region.values.push(value);

            let neighbours = graph.producer(value).into_iter().chain(graph.users(value));
            for id in neighbours {
                let op = graph.op(id);
                if visited.insert(id)
                    && let Some(operands) = reorderable_operands(graph, op, rank)
                {
                    region.ops.push(id);
                    region.members.insert(id);
                    pending.extend(&op.inputs[operands]);
                    pending.extend(&op.outputs);
                }
            }
        }
        region
    }

    fn gains(&self, graph: &Graph) -> bool {
        if self.ops.is_empty() {
            return false;
        }

        let mut saved = 0;
        for &value in &self.values {
            saved += self.transposes_saved(graph, value);
        }
        for &id in &self.ops {
            if self.scrambles_result(graph, graph.op(id)) {
                saved -= 1;
            }
        }

        // With as many transposes as before, it still pays to get one out from between a layer and
        // what fuses with it.
        let follows_layer = |&value: &Value| is_transposed_layer(graph, value);
        saved > 0 || (saved == 0 && self.values.iter().any(follows_layer))
    }

    /// How many transposes next to `value` go, less those that come.
    fn transposes_saved(&self, graph: &Graph, value: Value) -> i64 {
        let inverse = inverse(&self.order);
        if let Some(dims) = &graph.ty(value).dims
            && keeps_element_order(dims, &inverse)
        {
            // Such a transpose is only a reshape.
            return 0;
        }

        // Outside the region, a transpose that reads the value cancels or merges. Any other user
        // needs the value in its present order.
        let mut user_cancels = false;
        let mut is_still_needed = false;
        for id in graph.users(value).filter(|id| !self.members.contains(id)) {
            match transpose_order(graph, graph.op(id)) {
                Some(order) => user_cancels |= order == inverse,
                None => is_still_needed = true,
            }
        }

        if let Some(producer) = graph.producer(value) {
            if self.members.contains(&producer) {
                return i64::from(user_cancels) - i64::from(is_still_needed);
            }
            if let Some(order) = transpose_order(graph, graph.op(producer)) {
                let producer_cancels = order == self.order;
                return i64::from(producer_cancels) - i64::from(is_still_needed);
            }
        }
        // The value needs a new transpose on its way into the region.
        i64::from(user_cancels) - 1
    }

    /// Whether `op` is a reduction whose remaining axes would need a transpose of their own.
    fn scrambles_result(&self, graph: &Graph, op: &Op) -> bool {
        if !is_reduction(op.code) || op.attrs.get(KEEP_DIMS) {
            return false;
        }
        let Some(axes) = graph.reduced_axes(op) else {
            return false;
        };
        !remaining_order(&self.order, &axes).is_sorted()
    }
}

/// Whether `value` is the transposed result of an op that an activation would fuse with.
fn is_transposed_layer(graph: &Graph, value: Value) -> bool {
    let source = graph.operand_of(value, Code::Transpose);
    source.is_some_and(|source| graph.can_take_activation(source))
}

/// Whether reordering the value's axes takes no op.
fn is_free(graph: &Graph, value: Value) -> bool {
    graph.as_constant(value).is_some() || graph.ty(value).rank() == Some(0)
}

/// The operands whose axes follow the result's, if the op can work on `rank` axes in another order.
fn reorderable_operands(graph: &Graph, op: &Op, rank: usize) -> Option<Range<usize>> {
    require(graph.is_ordinary(op))?;
    let data_operands = match op.code {
        Code::Concatenation => 0..op.inputs.len(),
        Code::Pad | Code::Padv2 | Code::MirrorPad | Code::Slice | Code::SplitV => 0..1,
        Code::Split => 1..2,
        code if is_reduction(code) => 0..1,
        code if is_elementwise(code) => 0..op.inputs.len(),
        _ => return None,
    };

    let has_rank = |value: Value| graph.ty(value).rank() == Some(rank);
    for (operand, &input) in op.inputs.iter().enumerate() {
        if data_operands.contains(&operand) {
            require(has_rank(input) || is_free(graph, input))?;
        } else {
            require(graph.as_constant(input).is_some())?;
        }
    }
    require(is_reduction(op.code) || has_rank(op.output()))?;
    Some(data_operands)
}

/// The permutation that undoes `order`. Of other distinct numbers, it is the one that sorts them.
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
    // Inverting twice renumbers the axes from zero, and keeps their order.
    inverse(&inverse(&kept))
}

/// `op(x)` → `transpose(op(transpose(x, order⁻¹)), order)`
fn reorder(graph: &mut Graph, id: OpId, order: &[usize]) {
    let op = graph.op(id).clone();
    let Some(results) = emit_reordered(&mut Builder::before(graph, id), &op, order) else {
        return;
    };

    for (&old, new) in op.outputs.iter().zip(results) {
        graph.fact_mut(new).ty = graph.ty(old).clone();
        graph.replace_uses(old, new);
    }
    graph.erase(id);
}

/// The op's results, computed on operands in the other order and transposed back.
fn emit_reordered(b: &mut Builder, op: &Op, order: &[usize]) -> Option<Vec<Value>> {
    let inverse = inverse(order);
    let mut reordered = op.clone();
    for operand in reorderable_operands(b, op, order.len())? {
        reordered.inputs[operand] = transpose_operand(b, op.inputs[operand], &inverse)?;
    }
    renumber_axes(b, &mut reordered, order)?;

    let result_order = if is_reduction(op.code) && !op.attrs.get(KEEP_DIMS) {
        remaining_order(order, &b.reduced_axes(op)?)
    } else {
        order.to_vec()
    };
    let results = b
        .emit_several(op.code, &reordered.inputs, reordered.attrs)
        .ok()?;
    results
        .into_iter()
        .map(|result| b.transpose(result, &result_order).ok())
        .collect()
}

/// A constant first gets the axes that broadcasting would give it. A scalar stays as it is.
fn transpose_operand(b: &mut Builder, operand: Value, order: &[usize]) -> Option<Value> {
    if let Some(tensor) = b.as_constant(operand)
        && tensor.rank() > 0
    {
        let mut shape = vec![1; order.len().checked_sub(tensor.rank())?];
        shape.extend(tensor.shape());
        let transposed = tensor.reshaped(&shape).permuted(order);
        return Some(b.constant(transposed));
    }
    if b.ty(operand).rank() != Some(order.len()) {
        return Some(operand);
    }
    // Thousands of branches may read one transpose, and need not each undo it.
    let producer = b.producer(operand).map(|id| b.op(id));
    if let Some(producer) = producer
        && transpose_order(b, producer).is_some_and(|own| inverse(&own) == order)
    {
        return Some(producer.inputs[0]);
    }
    b.transpose(operand, order).ok()
}

/// Updates the options and operands that speak of axes, now that axis `i` has become `order[i]`.
fn renumber_axes(b: &mut Builder, op: &mut Op, order: &[usize]) -> Option<()> {
    let renumbered = |axis: i64| Some(order[axis_index(axis, order.len()).ok()?] as i64);
    match op.code {
        Code::Concatenation => {
            let axis = renumbered(op.attrs.get(AXIS))?;
            op.attrs = op.attrs.clone().with(AXIS, axis);
        }
        Code::Split | Code::SplitV => {
            let axis_operand = if op.code == Code::Split { 0 } else { 2 };
            let axis = renumbered(b.fact(op.inputs[axis_operand]).int()?)?;
            op.inputs[axis_operand] = b.int(axis);
        }
        Code::Pad | Code::Padv2 | Code::MirrorPad => {
            let paddings = &mut op.inputs[1..2];
            reorder_rows(b, paddings, order)?;
        }
        Code::Slice => {
            let begin_and_size = &mut op.inputs[1..3];
            reorder_rows(b, begin_and_size, order)?;
        }
        code if is_reduction(code) => {
            let axes = b.reduced_axes(op)?;
            let mut axes: Vec<_> = axes.iter().map(|&axis| order[axis] as i64).collect();
            axes.sort_unstable();
            op.inputs[1] = b.ints(&axes);
        }
        _ => {}
    }
    Some(())
}

/// Moves row `i` to `order[i]`, in operands that have one row for each axis.
fn reorder_rows(b: &mut Builder, operands: &mut [Value], order: &[usize]) -> Option<()> {
    let rows: Vec<_> = inverse(order).into_iter().map(|axis| axis as i64).collect();
    let rows = b.ints(&rows);
    for operand in operands {
        *operand = b.gather(*operand, rows, 0).ok()?;
    }
    Some(())
}
