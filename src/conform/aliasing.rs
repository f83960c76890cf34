//! Keeps the runtime from overwriting a tensor that is still to be read.
//!
//! It lets views share their operand's memory, and lets a few ops work in place. Before such a write it counts the readers
//! of the first and the last tensor in that memory, but not of those between. A second reader of the last one stops it.
//! Where the platform has no op to be that reader, the op that writes gets a copy instead.
//!
//! A device plans its memory itself, but its files are guarded too: they are tested on a CPU, and apps fall back on one.

use crate::error::unsupported;
use crate::ir::{Dim, Graph, KEPT, Module, Op, OpId, Type, Value, attrs};
use crate::kernels::{Platform, Quirk};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

/// The runtime never works in place on a tensor this small.
const SCALAR_BYTES: usize = 4;
const VIEWS: &[Code] = &[
    Code::Reshape,
    Code::ExpandDims,
    Code::Squeeze,
    Code::Bitcast,
];

pub fn guard_shared_memory(module: &mut Module, platform: &Platform) -> Result<()> {
    if !platform.has_quirk(Quirk::OverwritesBehindViews) {
        return Ok(());
    }
    for graph in &mut module.graphs {
        for (writer, operand) in harmful_writes(graph) {
            guard(graph, writer, operand, platform)?;
        }
    }
    Ok(())
}

/// The ops that may overwrite a tensor that has other readers, each with the operand in whose memory it would do so.
fn harmful_writes(graph: &Graph) -> Vec<(OpId, Value)> {
    if !graph.may_have(VIEWS) {
        return Vec::new();
    }

    // A tensor is exposed if it, or one that it is a view of, has several readers and lives in another's memory.
    let mut is_exposed = vec![false; graph.value_capacity()];
    let mut writes = Vec::new();
    for id in graph.op_ids() {
        let op = graph.op(id);
        let Some(&result) = op.outputs.first() else {
            continue;
        };
        let taken: Vec<_> = taken_over(graph, op).collect();
        let exposed = |operand: &Value| is_exposed[operand.index()];
        if !is_view(op) {
            let overwritten = taken.iter().copied().filter(exposed);
            writes.extend(overwritten.map(|operand| (id, operand)));
        }

        let inherits = is_view(op) && op.inputs.first().is_some_and(exposed);
        let is_shared = !taken.is_empty() && graph.users(result).len() > 1;
        is_exposed[result.index()] = inherits || is_shared;
    }
    writes
}

fn is_view(op: &Op) -> bool {
    VIEWS.contains(&op.code)
}

/// The operands that only `op` reads, and whose memory its result may take.
fn taken_over(graph: &Graph, op: &Op) -> impl Iterator<Item = Value> {
    let count = match op.code {
        Code::Add | Code::Sub | Code::Mul | Code::Div => 2,
        Code::Softmax | Code::DynamicUpdateSlice => 1,
        _ => usize::from(is_view(op)),
    };
    op.inputs
        .iter()
        .copied()
        .take(count)
        .filter(move |&operand| {
            let sizes = graph.ty(operand).count().zip(graph.ty(op.output()).count());
            let may_fit = is_view(op)
                || sizes.is_none_or(|(own, other)| {
                    own == other && own * graph.dtype(operand).size() > SCALAR_BYTES
                });
            let is_result = || graph.users(op.output()).any(|user| user == OpId::RETURN);
            may_fit
                && graph.producer(operand).is_some()
                && graph.users(operand).len() == 1
                && !is_result()
        })
}

fn guard(graph: &mut Graph, writer: OpId, operand: Value, platform: &Platform) -> Result<()> {
    let reader = insert_reader(graph, writer, operand);
    if platform.kernel(graph, graph.op(reader)).is_ok() {
        return Ok(());
    }
    graph.erase(reader);

    let copier = insert_copy(graph, writer, operand);
    let op = graph.op(writer).clone();
    if platform.kernel(graph, graph.op(copier)).is_err() {
        unsupported!(
            "{}: LiteRT's {} would overwrite a tensor that is still needed, and {platform} cannot copy it\nconvert without {}",
            op.origin,
            op.code,
            platform.flags()
        );
    }
    let copy = graph.op(copier).output();
    let redirected = |&input: &Value| if input == operand { copy } else { input };
    let inputs: Vec<_> = op.inputs.iter().map(redirected).collect();
    graph.set_inputs(writer, &inputs);
    Ok(())
}

/// SHAPE costs nothing: it runs once, as the model is prepared.
fn insert_reader(graph: &mut Graph, before: OpId, operand: Value) -> OpId {
    let rank = graph.ty(operand).rank().map_or_else(Dim::fresh, Into::into);
    let results = vec![Type::new(DType::I32, [rank]).into()];
    let options = attrs![OUT_TYPE = DType::I32].with(KEPT, true);
    let origin = graph.op(before).origin.clone();
    graph.insert(before, Code::Shape, &[operand], options, results, origin)
}

/// An op that changes no value and never shares its operand's memory: a QUANTIZE to the same scale, or a CONCATENATION
/// of one tensor.
fn insert_copy(graph: &mut Graph, before: OpId, operand: Value) -> OpId {
    let ty = graph.ty(operand).clone();
    let code = if ty.is_quantized() {
        Code::Quantize
    } else {
        Code::Concatenation
    };
    let origin = graph.op(before).origin.clone();
    graph.insert(
        before,
        code,
        &[operand],
        attrs![].with(KEPT, true),
        vec![ty.into()],
        origin,
    )
}
