//! Keeps the runtime from overwriting a tensor that is still to be read.
//!
//! It lets views share their operand's memory, and lets a few ops work in place. Before such a write it counts the readers
//! of the first and the last tensor in that memory, but not of those between. A second reader of the last one stops it.

use crate::ir::{Dim, Graph, Module, Op, OpId, PINNED_VERSION, Type, Value, attrs};
use crate::schema::Code;
use crate::target::Platform;
use crate::tensor::DType;

/// It must come after every stage that erases unused ops.
pub fn guard_shared_memory(module: &mut Module, platform: &Platform) {
    // A device plans its memory itself.
    if platform.device.is_some() {
        return;
    }
    for graph in &mut module.graphs {
        let mut is_exposed = vec![false; graph.value_capacity()];
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            let Some(&result) = op.outputs.first() else {
                continue;
            };
            let taken: Vec<_> = taken_over(graph, &op).collect();
            for &operand in taken
                .iter()
                .filter(|operand| is_exposed[operand.index()] && !is_view(&op))
            {
                // SHAPE costs nothing: it runs once, as the model is prepared.
                let shape = Type::new(
                    DType::I32,
                    [graph.ty(operand).rank().map_or_else(Dim::fresh, Into::into)],
                );
                let options = attrs![OUT_TYPE = DType::I32].with(PINNED_VERSION, 1);
                graph.insert(
                    id,
                    Code::Shape,
                    &[operand],
                    options,
                    vec![shape.into()],
                    op.origin.clone(),
                );
            }
            // A tensor is exposed if it, or one that it is a view of, has several readers and lives in another's memory.
            let inherits = is_view(&op)
                && op
                    .inputs
                    .first()
                    .is_some_and(|operand| is_exposed[operand.index()]);
            is_exposed[result.index()] =
                inherits || (!taken.is_empty() && graph.users(result).len() > 1);
        }
    }
}

fn is_view(op: &Op) -> bool {
    matches!(
        op.code,
        Code::Reshape | Code::ExpandDims | Code::Squeeze | Code::Bitcast
    )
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
                    own == other && own * graph.dtype(operand).size() > 4
                });
            let is_result = || graph.users(op.output()).any(|user| user == OpId::RETURN);
            may_fit
                && graph.producer(operand).is_some()
                && graph.users(operand).len() == 1
                && !is_result()
        })
}
