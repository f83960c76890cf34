//! Drops the values that loops and conditionals carry for nothing.

use super::pattern::require;
use crate::ir::{Fact, Graph, Module, OpId, Value};
use crate::ops::{Effects, Purity};
use crate::schema::Code;

/// Every op of `code` that is the only one to run its graphs, so that it may change them.
pub fn sole_callers(module: &Module, code: Code) -> Vec<(usize, OpId)> {
    let mut callers = vec![0; module.graphs.len()];
    module
        .graphs
        .iter()
        .flat_map(Graph::ops)
        .flat_map(|op| op.callees())
        .for_each(|(_, callee)| callers[callee] += 1);
    module
        .entries
        .iter()
        .for_each(|entry| callers[entry.graph] += 1);
    let sites = module
        .graphs
        .iter()
        .enumerate()
        .flat_map(|(index, graph)| graph.op_ids().map(move |id| (index, id, graph.op(id))));
    sites
        .filter(|(.., op)| {
            op.code == code
                && !op.is_pinned()
                && op.callees().all(|(_, callee)| callers[callee] == 1)
        })
        .map(|(index, id, _)| (index, id))
        .collect()
}

/// Returns whether anything changed. The graphs must be free of dead ops.
pub fn prune(module: &mut Module, effects: &Effects) -> bool {
    let mut changed = false;
    for (graph, id) in sole_callers(module, Code::If) {
        changed |= prune_conditional(module, graph, id);
    }
    for (graph, id) in sole_callers(module, Code::While) {
        merge_counters(module, graph, id);
        changed |= prune_loop(module, graph, id, effects);
    }
    changed
}

fn kept<T: Copy>(items: &[T], keep: &[bool]) -> Vec<T> {
    items
        .iter()
        .zip(keep)
        .filter_map(|(&item, &keep)| keep.then_some(item))
        .collect()
}

fn used(graph: &Graph, values: &[Value]) -> Vec<bool> {
    values
        .iter()
        .map(|&value| graph.users(value).len() > 0)
        .collect()
}

/// Replaces an op by one with fewer operands and results.
fn shrink(graph: &mut Graph, id: OpId, keep_inputs: &[bool], keep_outputs: &[bool]) {
    let op = graph.op(id).clone();
    let outputs = kept(&op.outputs, keep_outputs);
    let facts: Vec<Fact> = outputs
        .iter()
        .map(|&output| graph.fact(output).clone())
        .collect();
    let new = graph.insert(
        id,
        op.code,
        &kept(&op.inputs, keep_inputs),
        op.attrs.clone(),
        facts,
        op.origin.clone(),
    );
    outputs
        .into_iter()
        .zip(graph.op(new).outputs.clone())
        .for_each(|(old, new)| graph.replace_uses(old, new));
    graph.erase(id);
}

fn prune_conditional(module: &mut Module, graph: usize, id: OpId) -> bool {
    let op = module.graphs[graph].op(id).clone();
    let keep_outputs = used(&module.graphs[graph], &op.outputs);
    let is_read = |input: usize| {
        op.callees()
            .map(|(_, branch)| &module.graphs[branch])
            .any(|branch| branch.users(branch.inputs[input]).len() > 0)
    };
    let keep_inputs: Vec<_> = [true]
        .into_iter()
        .chain((0..op.inputs.len() - 1).map(is_read))
        .collect();
    if !keep_inputs.contains(&false) && !keep_outputs.contains(&false) {
        return false;
    }
    for (_, branch) in op.callees() {
        let branch = &mut module.graphs[branch];
        branch.inputs = kept(&branch.inputs, &keep_inputs[1..]);
        branch.set_outputs(&kept(branch.outputs(), &keep_outputs));
    }
    shrink(&mut module.graphs[graph], id, &keep_inputs, &keep_outputs);
    true
}

/// The constant that each iteration adds to variable `index`.
pub fn step(body: &Graph, index: usize) -> Option<i64> {
    let (counter, step) = body.with_constant(&*body.made_by(body.outputs()[index], Code::Add)?)?;
    require(counter == body.inputs[index]).and_then(|()| body.fact(step).int())
}

/// The `row` of a position `[row, 0, ...]`.
pub fn row_index(body: &Graph, start: Value) -> Option<Value> {
    let op = body.source(start)?;
    let is_position = match op.code {
        Code::Pack => op.inputs[1..]
            .iter()
            .all(|&zero| body.fact(zero).int() == Some(0)),
        code => {
            matches!(code, Code::Reshape | Code::ExpandDims)
                && body.ty(op.inputs[0]).rank() == Some(0)
        }
    };
    is_position.then(|| op.inputs[0])
}

/// TensorFlow adds a counter of its own to every loop, which usually runs in step with the model's.
fn merge_counters(module: &mut Module, graph: usize, id: OpId) {
    let op = module.graphs[graph].op(id).clone();
    let [cond, body] = op.loop_parts();
    let course = |index: usize| {
        // A file may declare a variable differently in each of its graphs.
        let declared = [cond, body].map(|part| {
            module.graphs[part]
                .ty(module.graphs[part].inputs[index])
                .clone()
        });
        let start = module.graphs[graph].as_constant(op.inputs[index])?.clone();
        Some((start, step(&module.graphs[body], index)?, declared))
    };
    let courses: Vec<_> = (0..op.inputs.len()).map(course).collect();
    for (index, course) in courses
        .iter()
        .enumerate()
        .filter(|(_, course)| course.is_some())
    {
        let Some(first) = courses[..index]
            .iter()
            .position(|earlier| earlier == course)
        else {
            continue;
        };
        module.graphs[graph].replace_uses(op.outputs[index], op.outputs[first]);
        for part in [cond, body] {
            let part = &mut module.graphs[part];
            part.replace_uses(part.inputs[index], part.inputs[first]);
        }
    }
}

fn prune_loop(module: &mut Module, graph: usize, id: OpId, effects: &Effects) -> bool {
    let op = module.graphs[graph].op(id).clone();
    let [cond, body] = op.loop_parts();
    let (after, in_cond) = (
        used(&module.graphs[graph], &op.outputs),
        used(&module.graphs[cond], &module.graphs[cond].inputs),
    );
    let needed_outside: Vec<_> = after
        .into_iter()
        .zip(in_cond)
        .map(|(after, in_cond)| after || in_cond)
        .collect();
    let keep = live_variables(&module.graphs[body], &needed_outside, effects);
    if !keep.contains(&false) {
        return false;
    }
    let outputs = kept(module.graphs[body].outputs(), &keep);
    module.graphs[body].set_outputs(&outputs);
    [cond, body]
        .into_iter()
        .for_each(|part| module.graphs[part].inputs = kept(&module.graphs[part].inputs, &keep));
    shrink(&mut module.graphs[graph], id, &keep, &keep);
    true
}

/// The variables that are needed outside the body, by an effect, or to compute one that is.
fn live_variables(body: &Graph, needed_outside: &[bool], effects: &Effects) -> Vec<bool> {
    let mut next_of = vec![None; body.value_capacity()];
    body.inputs
        .iter()
        .zip(body.outputs())
        .for_each(|(input, &output)| next_of[input.index()] = Some(output));
    let effect_inputs = body
        .ops()
        .filter(|op| effects.purity(op) == Purity::Writes)
        .flat_map(|op| op.inputs.clone());
    let mut pending: Vec<_> = effect_inputs
        .chain(kept(&body.inputs, needed_outside))
        .collect();
    let mut is_live = vec![false; body.value_capacity()];
    while let Some(value) = pending.pop() {
        if !std::mem::replace(&mut is_live[value.index()], true) {
            pending.extend(
                body.producer(value)
                    .iter()
                    .flat_map(|&id| &body.op(id).inputs)
                    .chain(&next_of[value.index()]),
            );
        }
    }
    body.inputs
        .iter()
        .map(|input| is_live[input.index()])
        .collect()
}
