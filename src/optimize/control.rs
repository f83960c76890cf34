//! Drops the values that loops and conditionals carry for nothing.
//!
//! A conditional loses the operands that no branch reads and the results that nothing uses. A loop
//! needs a liveness analysis, since a variable may be read only to compute its own next value: the
//! search starts from what is needed for certain, and walks backwards through the body and from one
//! iteration to the one before.

use super::loops::{Caller, Loop, sole_callers};
use crate::ir::{Fact, Graph, Module, OpId, Type, Value};
use crate::ops::{Effects, Purity};
use crate::schema::Code;
use crate::tensor::Tensor;

/// Returns whether anything changed. The graphs must be free of dead ops.
pub fn prune(module: &mut Module, effects: &Effects) -> bool {
    let mut changed = false;
    for caller in sole_callers(module, Code::If) {
        changed |= prune_conditional(module, caller);
    }
    for caller in sole_callers(module, Code::While) {
        merge_counters(module, caller);
        changed |= prune_loop(module, caller, effects);
    }
    changed
}

/// The values whose flag in `keep` is set.
fn kept(values: &[Value], keep: &[bool]) -> Vec<Value> {
    values
        .iter()
        .zip(keep)
        .filter_map(|(&value, &keep)| keep.then_some(value))
        .collect()
}

fn is_used(graph: &Graph, value: Value) -> bool {
    graph.users(value).len() > 0
}

/// Replaces an op by one with fewer operands and results.
fn shrink(graph: &mut Graph, id: OpId, keep_inputs: &[bool], keep_outputs: &[bool]) {
    let op = graph.op(id).clone();
    let inputs = kept(&op.inputs, keep_inputs);
    let old_outputs = kept(&op.outputs, keep_outputs);
    let facts: Vec<Fact> = old_outputs
        .iter()
        .map(|&output| graph.fact(output).clone())
        .collect();

    let attrs = op.attrs.clone();
    let shrunk = graph.insert(id, op.code, &inputs, attrs, facts, op.origin.clone());
    let new_outputs = graph.op(shrunk).outputs.clone();

    for (old, new) in old_outputs.into_iter().zip(new_outputs) {
        graph.replace_uses(old, new);
    }
    graph.erase(id);
}

/// Drops the operands of an IF that no branch reads, and its unused results.
fn prune_conditional(module: &mut Module, caller: Caller) -> bool {
    let op = caller.op(module);
    let outer = &module.graphs[caller.graph];
    let keep_outputs: Vec<_> = op
        .outputs
        .iter()
        .map(|&output| is_used(outer, output))
        .collect();

    // The first operand is the predicate, and the others are the branches' arguments.
    let mut keep_arguments = vec![false; op.inputs.len() - 1];
    for (_, branch) in op.callees() {
        let branch = &module.graphs[branch];
        for (keep, &input) in keep_arguments.iter_mut().zip(&branch.inputs) {
            *keep |= is_used(branch, input);
        }
    }
    if !keep_arguments.contains(&false) && !keep_outputs.contains(&false) {
        return false;
    }

    for (_, branch) in op.callees() {
        let branch = &mut module.graphs[branch];
        branch.inputs = kept(&branch.inputs, &keep_arguments);
        branch.set_outputs(&kept(branch.outputs(), &keep_outputs));
    }

    let keep_inputs = [&[true], &keep_arguments[..]].concat();
    let outer = &mut module.graphs[caller.graph];
    shrink(outer, caller.id, &keep_inputs, &keep_outputs);
    true
}

/// A loop variable that starts at a constant and grows by a constant.
#[derive(PartialEq)]
struct Counter {
    start: Tensor,
    step: i64,
    // A file may declare a variable differently in each of its graphs.
    type_in_cond: Type,
    type_in_body: Type,
}

impl Counter {
    fn of(looped: &Loop, variable: usize) -> Option<Counter> {
        let Loop {
            op,
            outer,
            cond,
            body,
        } = looped;
        Some(Counter {
            start: outer.as_constant(op.inputs[variable])?.clone(),
            step: looped.step(variable)?,
            type_in_cond: cond.ty(cond.inputs[variable]).clone(),
            type_in_body: body.ty(body.inputs[variable]).clone(),
        })
    }
}

/// Makes the users of a counter read the first one that is equal to it, which leaves it dead.
///
/// TensorFlow adds a counter of its own to every loop, which usually runs in step with the model's.
fn merge_counters(module: &mut Module, caller: Caller) {
    let op = caller.op(module);
    let looped = Loop::at(module, caller);
    let counters: Vec<_> = (0..op.inputs.len())
        .map(|variable| Counter::of(&looped, variable))
        .collect();

    for (variable, counter) in counters.iter().enumerate() {
        if counter.is_none() {
            continue;
        }
        let earlier = &counters[..variable];
        let Some(first) = earlier.iter().position(|other| other == counter) else {
            continue;
        };

        module.graphs[caller.graph].replace_uses(op.outputs[variable], op.outputs[first]);
        for part in op.loop_parts() {
            let part = &mut module.graphs[part];
            part.replace_uses(part.inputs[variable], part.inputs[first]);
        }
    }
}

/// Drops the variables of a WHILE that are not live.
fn prune_loop(module: &mut Module, caller: Caller, effects: &Effects) -> bool {
    let keep = live_variables(&Loop::at(module, caller), effects);
    if !keep.contains(&false) {
        return false;
    }

    let [cond, body] = caller.op(module).loop_parts();
    let body = &mut module.graphs[body];
    body.set_outputs(&kept(body.outputs(), &keep));
    body.inputs = kept(&body.inputs, &keep);

    let cond = &mut module.graphs[cond];
    cond.inputs = kept(&cond.inputs, &keep);

    shrink(&mut module.graphs[caller.graph], caller.id, &keep, &keep);
    true
}

/// For each variable, whether it is needed for certain, or to compute something that is.
fn live_variables(looped: &Loop, effects: &Effects) -> Vec<bool> {
    let body = looped.body;

    // An input of the body holds what the iteration before gave as its output.
    let mut carried_from = vec![None; body.value_capacity()];
    for (input, &output) in body.inputs.iter().zip(body.outputs()) {
        carried_from[input.index()] = Some(output);
    }

    let mut is_live = vec![false; body.value_capacity()];
    let mut pending = certainly_needed(looped, effects);
    while let Some(value) = pending.pop() {
        if is_live[value.index()] {
            continue;
        }
        is_live[value.index()] = true;

        if let Some(producer) = body.producer(value) {
            pending.extend(&body.op(producer).inputs);
        }
        if let Some(output) = carried_from[value.index()] {
            pending.push(output);
        }
    }
    body.inputs
        .iter()
        .map(|input| is_live[input.index()])
        .collect()
}

/// The values of the body that an effect, the condition or an op after the loop reads.
fn certainly_needed(looped: &Loop, effects: &Effects) -> Vec<Value> {
    let Loop {
        op,
        outer,
        cond,
        body,
    } = looped;

    let mut needed = Vec::new();
    for inner in body.ops() {
        if effects.purity(inner) == Purity::Writes {
            needed.extend(&inner.inputs);
        }
    }
    for (variable, &input) in body.inputs.iter().enumerate() {
        if is_used(outer, op.outputs[variable]) || is_used(cond, cond.inputs[variable]) {
            needed.push(input);
        }
    }
    needed
}
