//! Finds the weights that reach their layer only by way of a loop, a branch or a slice.

use crate::ir::{Graph, Module, Op, OpId, Value, attrs};
use crate::ops::{self, Builder, Roles};
use crate::schema::Code;
use rustc_hash::FxHashSet;

/// How many values are followed from one constant.
const MOST_VALUES: usize = 64;

/// Whether the operand `position` of `op`, in the graph `index`, is passed on until it is a layer's weights.
pub fn leads_to_weights(module: &Module, index: usize, op: &Op, position: usize) -> bool {
    let mut pending = passed_on(module, index, op, position);
    let mut seen = FxHashSet::default();
    while let Some((index, value)) = pending.pop().filter(|_| seen.len() < MOST_VALUES) {
        if !seen.insert((index, value)) {
            continue;
        }
        let graph = &module.graphs[index];
        for user in graph.users(value).map(|user| graph.op(user)) {
            for position in
                (0..user.inputs.len()).filter(|&position| user.inputs[position] == value)
            {
                let roles = Roles::of(user);
                if roles.axes.is_some() && roles.weights.contains(&position)
                    || (user.code, position) == (Code::BatchMatmul, 1)
                {
                    return true;
                }
                pending.extend(passed_on(module, index, user, position));
            }
        }
    }
    false
}

/// The values, each with its graph, that hold the elements of one operand afterwards.
fn passed_on(module: &Module, index: usize, op: &Op, position: usize) -> Vec<(usize, Value)> {
    let inside = |position: usize| {
        op.callees().filter_map(move |(_, callee)| {
            Some((callee, *module.graphs[callee].inputs.get(position)?))
        })
    };
    match op.code {
        Code::While => inside(position)
            .chain(op.outputs.get(position).map(|&result| (index, result)))
            .collect(),
        Code::If => position
            .checked_sub(1)
            .into_iter()
            .flat_map(inside)
            .collect(),
        Code::Return => {
            let ops = module
                .graphs
                .iter()
                .enumerate()
                .flat_map(|(caller, graph)| graph.ops().map(move |op| (caller, op)));
            let callers = ops.filter(|(_, op)| op.callees().any(|(_, callee)| callee == index));
            callers
                .flat_map(|(caller, op)| match op.code {
                    // The next iteration takes it in the same place.
                    Code::While => passed_on(module, caller, op, position),
                    _ => Vec::from_iter(op.outputs.get(position).map(|&result| (caller, result))),
                })
                .collect()
        }
        code if ops::only_moves(code) => op.outputs.iter().map(|&result| (index, result)).collect(),
        _ => Vec::new(),
    }
}

/// Only an op's operands can be stored small. So weights that a branch returns as they are get a RESHAPE to read them.
pub fn give_returned_weights_a_reader(
    module: &mut Module,
    least_elements: usize,
) -> anyhow::Result<()> {
    for index in 0..module.graphs.len() {
        let end = module.graphs[index].op(OpId::RETURN).clone();
        let mut outputs = end.inputs.to_vec();
        for (position, output) in outputs.iter_mut().enumerate() {
            let is_large = module.graphs[index]
                .as_constant(*output)
                .is_some_and(|tensor| tensor.len() >= least_elements);
            if is_large && leads_to_weights(module, index, &end, position) {
                *output = reshaped(&mut module.graphs[index], *output)?;
            }
        }
        module.graphs[index].set_outputs(&outputs);
    }
    Ok(())
}

fn reshaped(graph: &mut Graph, value: Value) -> anyhow::Result<Value> {
    let mut b = Builder::before(graph, OpId::RETURN);
    let operands = [value, b.shape(value)?];
    let ty = b.ty(value).clone();
    Ok(b.emit_declared(Code::Reshape, &operands, attrs![], vec![ty])?[0])
}
