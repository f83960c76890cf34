//! What the runtime's WHILE, IF and LSTM kernels need beyond their operands' types.
//!
//! TFLite Micro copies all that goes into and out of a subgraph, but its files must be right on LiteRT too.

use crate::ir::{Attrs, Graph, Module, Op, OpId, PINNED_VERSION, Type, Value, attrs};
use crate::ops::{Builder, lstm};
use crate::schema::Code;
use crate::target::Platform;
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::FxHashSet;

pub fn prepare(module: &mut Module, platform: &Platform) -> Result<()> {
    for index in 0..module.graphs.len() {
        for id in module.graphs[index].op_ids().collect::<Vec<_>>() {
            let op = module.graphs[index].op(id).clone();
            match op.code {
                Code::While => {
                    let [_, body] = op.loop_parts();
                    separate_results(&mut module.graphs[body])?;
                    // On a device no shape changes.
                    if !op.is_pinned() && platform.device.is_none() {
                        allow_growth(module, index, id, &op)?;
                    }
                }
                Code::If => op.callees().try_for_each(|(_, branch)| {
                    own_results(&mut module.graphs[branch], platform)
                })?,
                Code::UnidirectionalSequenceLstm if !op.is_pinned() => {
                    reset_states(&mut module.graphs[index], id, &op)?
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn allow_growth(module: &mut Module, graph: usize, id: OpId, op: &Op) -> Result<()> {
    let [cond, body] = op.loop_parts();
    let Some(growing) = first_growing(&module.graphs[body]) else {
        return Ok(());
    };

    // The kernel takes a first axis that goes from 0 to 1, or from 1 to 0, for a fixed shape, unless the body has a
    // tensor whose shape depends on data. An extra variable that is always zero provides one.
    let ty = Type::scalar(DType::I32);
    module.graphs[cond].add_input(ty.clone());
    let zero = module.graphs[body].add_input(ty.clone());
    let mut outputs = module.graphs[body].outputs().to_vec();
    let mut b = Builder::new(&mut module.graphs[body], op.origin.clone());
    let (shape, result) = (b.shape(outputs[growing])?, b.ty(outputs[growing]).clone());
    let shape = b.add(shape, zero)?;
    outputs[growing] = b.emit_declared(
        Code::Reshape,
        &[outputs[growing], shape],
        attrs![],
        vec![result],
    )?[0];
    b.set_outputs(&[outputs, vec![zero]].concat());

    let mut b = Builder::before(&mut module.graphs[graph], id);
    let types = op
        .outputs
        .iter()
        .map(|&output| b.ty(output).clone())
        .chain([ty])
        .collect();
    let inputs = [&op.inputs[..], &[b.int(0)]].concat();
    let results = b.emit_declared(Code::While, &inputs, op.attrs.clone(), types)?;
    op.outputs
        .iter()
        .zip(results)
        .for_each(|(&old, new)| b.replace_uses(old, new));
    b.erase(id);
    Ok(())
}

/// A variable whose shape may change from one iteration to the next.
fn first_growing(body: &Graph) -> Option<usize> {
    let changes = |(&before, &after): (&Value, &Value)| {
        before != after && !body.ty(before).same_shape(body.ty(after))
    };
    body.inputs.iter().zip(body.outputs()).position(changes)
}

/// The kernel copies results over the inputs one by one, so a result that is another variable's input needs a copy.
fn separate_results(body: &mut Graph) -> Result<()> {
    let mut outputs = body.outputs().to_vec();
    let mut b = Builder::new(body, Default::default());
    for (index, output) in outputs.iter_mut().enumerate() {
        if *output != b.inputs[index] && b.inputs.contains(output) {
            *output = copy(&mut b, *output)?;
        }
    }
    body.set_outputs(&outputs);
    Ok(())
}

/// IF makes a branch write straight into its results. That loses a tensor that is returned twice, and one that the
/// runtime has already computed while it prepared the branch.
fn own_results(branch: &mut Graph, platform: &Platform) -> Result<()> {
    let mut outputs = branch.outputs().to_vec();
    let mut seen = FxHashSet::default();
    // A device lacks BITCAST, and with its fixed shapes such tensors have been folded into constants.
    let early = match platform.device {
        Some(_) => FxHashSet::default(),
        None => known_from_shapes(branch),
    };
    let mut b = Builder::new(branch, Default::default());
    for output in &mut outputs {
        let is_repeated = !seen.insert(*output);
        if b.producer(*output).is_none() || b.dtype(*output) == DType::String {
            continue;
        }
        if early.contains(output) {
            *output = late_copy(&mut b, *output)?;
        } else if is_repeated {
            *output = copy(&mut b, *output)?;
        }
    }
    branch.set_outputs(&outputs);
    Ok(())
}

/// The results that depend on nothing but shapes and constants.
pub(super) fn known_from_shapes(graph: &Graph) -> FxHashSet<Value> {
    let mut known = FxHashSet::default();
    for op in graph.ops().filter(|op| !op.inputs.is_empty()) {
        let is_known = |input: &Value| {
            *input == Value::ABSENT || known.contains(input) || graph.as_constant(*input).is_some()
        };
        if matches!(op.code, Code::Shape | Code::Rank) || op.inputs.iter().all(is_known) {
            known.extend(op.outputs.iter().copied());
        }
    }
    known
}

/// Unlike RESHAPE, BITCAST never runs early.
fn late_copy(b: &mut Builder, value: Value) -> Result<Value> {
    let options = attrs![OUT_TYPE = b.dtype(value)];
    emit_copy(b, Code::Bitcast, &[value], options)
}

fn copy(b: &mut Builder, value: Value) -> Result<Value> {
    let shape = b.shape(value)?;
    emit_copy(b, Code::Reshape, &[value, shape], attrs![])
}

/// The result has the type and the quantization of the first operand.
fn emit_copy(b: &mut Builder, code: Code, operands: &[Value], options: Attrs) -> Result<Value> {
    let types = vec![b.ty(operands[0]).clone()];
    let Some(quantization) = b.quantization(operands[0]).cloned() else {
        return Ok(b.emit_declared(code, operands, options, types)?[0]);
    };
    let options = options.with(PINNED_VERSION, 1);
    let copy = b.emit_declared(code, operands, options, types)?[0];
    b.set_quantization(copy, quantization);
    Ok(copy)
}

/// The kernel keeps its state between calls. An op whose result is the state tensor sets it afresh before each.
fn reset_states(graph: &mut Graph, id: OpId, op: &Op) -> Result<()> {
    let (mut inputs, mut b) = (op.inputs.clone(), Builder::before(graph, id));
    for state in &mut inputs[lstm::STATES] {
        if b.is_state(*state) {
            continue;
        }
        // Both ops run on every call even if their operands are constant, and neither shares its operand's memory.
        let (shape, ty) = (b.shape(*state)?, b.ty(*state).clone());
        let (code, operands) = match b.uniform_value(*state) {
            Some(value) => (Code::Fill, [shape, b.scalar_like(*state, value)]),
            None => (Code::BroadcastTo, [*state, shape]),
        };
        *state = b.emit_declared(code, &operands, attrs![], vec![ty])?[0];
        b.mark_state(*state);
    }
    graph.set_inputs(id, &inputs);
    Ok(())
}
