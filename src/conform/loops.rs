//! What the runtime's WHILE, IF and LSTM kernels need beyond their operands' types.
//!
//! TFLite Micro copies all that goes into and out of a subgraph, but its files must be right on LiteRT too.

use crate::ir::{Attrs, Graph, Module, OPAQUE, Op, OpId, STATED_VERSION, Type, Value, attrs};
use crate::kernels::Platform;
use crate::ops::{Builder, lstm};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use rustc_hash::FxHashSet;

pub fn prepare(module: &mut Module, platform: &Platform) -> Result<()> {
    let codes = [Code::While, Code::If, Code::UnidirectionalSequenceLstm];
    for index in 0..module.graphs.len() {
        for id in module.graphs[index].ops_with(&codes) {
            prepare_op(module, index, id, platform)?;
        }
    }
    Ok(())
}

fn prepare_op(module: &mut Module, index: usize, id: OpId, platform: &Platform) -> Result<()> {
    let op = module.graphs[index].op(id).clone();
    let is_ordinary = || module.graphs[index].is_ordinary(&op);
    match op.code {
        Code::While => {
            // On a device no shape changes.
            let may_grow = is_ordinary() && platform.device.is_none();
            let [_, body] = op.loop_parts();
            separate_results(&mut module.graphs[body])?;
            if may_grow {
                allow_growth(module, index, id, &op)?;
            }
        }
        Code::If => {
            for (_, branch) in op.callees() {
                own_results(&mut module.graphs[branch], platform)?;
            }
        }
        Code::UnidirectionalSequenceLstm if is_ordinary() => {
            reset_states(&mut module.graphs[index], id, &op)?
        }
        _ => {}
    }
    Ok(())
}

/// The kernel takes a first axis that goes from 0 to 1, or from 1 to 0, for a fixed shape, unless the body has a tensor
/// whose shape depends on data. An extra variable that is always zero provides one.
fn allow_growth(module: &mut Module, graph: usize, id: OpId, op: &Op) -> Result<()> {
    let [condition, body] = op.loop_parts();
    let Some(growing) = first_growing(&module.graphs[body]) else {
        return Ok(());
    };
    let zero_type = Type::scalar(DType::I32);
    module.graphs[condition].add_input(zero_type.clone());
    let zero = module.graphs[body].add_input(zero_type.clone());

    let mut b = Builder::new(&mut module.graphs[body], op.origin.clone());
    let mut outputs = b.outputs().to_vec();
    let shape = b.shape(outputs[growing])?;
    let shape = b.add(shape, zero)?;
    outputs[growing] = emit_copy(&mut b, Code::Reshape, &[outputs[growing], shape], attrs![])?;
    outputs.push(zero);
    b.set_outputs(&outputs);

    Builder::try_replace(&mut module.graphs[graph], id, |b| {
        let mut types: Vec<_> = op
            .outputs
            .iter()
            .map(|&output| b.ty(output).clone())
            .collect();
        types.push(zero_type);
        let inputs = [&op.inputs[..], &[b.int(0)]].concat();
        let mut results = b.emit_declared(Code::While, &inputs, op.attrs.clone(), types)?;
        results.pop();
        Ok(Some(results))
    })?;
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
    let mut options = attrs![OUT_TYPE = b.dtype(value)];
    // It copies the integers, and stands for no op on real numbers.
    if b.ty(value).is_quantized() {
        options = options.with(OPAQUE, true).with(STATED_VERSION, 1);
    }
    emit_copy(b, Code::Bitcast, &[value], options)
}

fn copy(b: &mut Builder, value: Value) -> Result<Value> {
    let shape = b.shape(value)?;
    emit_copy(b, Code::Reshape, &[value, shape], attrs![])
}

/// The result has the type of the first operand.
fn emit_copy(b: &mut Builder, code: Code, operands: &[Value], options: Attrs) -> Result<Value> {
    let types = vec![b.ty(operands[0]).clone()];
    Ok(b.emit_declared(code, operands, options, types)?[0])
}

/// The kernel keeps its state between calls. An op whose result is the state tensor sets it afresh before each.
fn reset_states(graph: &mut Graph, id: OpId, op: &Op) -> Result<()> {
    let mut inputs = op.inputs.clone();
    let mut b = Builder::before(graph, id);
    for state in &mut inputs[lstm::STATES] {
        if b.is_state(*state) {
            continue;
        }
        // Both ops run on every call even if their operands are constant, and neither shares its operand's memory.
        let shape = b.shape(*state)?;
        let ty = b.ty(*state).clone();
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
