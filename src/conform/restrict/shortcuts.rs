//! Removes the round trips that neighbouring remedies leave between them.

use crate::ir::{Graph, Op, OpId, Value};
use crate::kernels::Platform;
use crate::schema::Code;
use crate::tensor::DType;

/// `mark` tells the remedies' ops from the others. What is skipped stays behind unused.
pub fn take(graph: &mut Graph, mark: usize, platform: &Platform) {
    for id in graph.op_ids().collect::<Vec<_>>() {
        skip_producer(graph, id, mark, platform);
    }
}

/// Looks at an op together with the one that produces its first operand.
fn skip_producer(graph: &mut Graph, id: OpId, mark: usize, platform: &Platform) {
    let second = graph.op(id).clone();
    let [result] = second.outputs[..] else {
        return;
    };
    let Some(producer) = second.inputs.first().and_then(|&x| graph.producer(x)) else {
        return;
    };
    let first = graph.op(producer).clone();
    let Some(&source) = first.inputs.first() else {
        return;
    };
    let is_new = id.index().max(producer.index()) >= mark;
    if !is_new || graph.is_state(result) || first.is_opaque() || second.is_opaque() {
        return;
    }

    let are_reshapes = first.code == Code::Reshape && second.code == Code::Reshape;
    if is_round_trip(graph, &first, &second, source) && !graph.outputs().contains(&result) {
        graph.replace_uses(result, source);
    } else if are_reshapes && platform.device.is_some() {
        graph.set_inputs(id, &[&[source], &second.inputs[1..]].concat());
    }
}

/// Whether `second` gives back `source`, which `first` takes.
fn is_round_trip(graph: &Graph, first: &Op, second: &Op, source: Value) -> bool {
    let result = second.output();
    let is_alike = graph.dtype(source) == graph.dtype(result)
        && graph.ty(source).same_shape(graph.ty(result))
        && graph.quantization(source) == graph.quantization(result);
    if !is_alike {
        return false;
    }

    match (first.code, second.code) {
        (Code::Reshape, Code::Reshape) | (Code::Dequantize, Code::Quantize) => true,
        (Code::Cast, Code::Cast) => is_exact_cast(graph.dtype(source), graph.dtype(first.output())),
        _ => false,
    }
}

/// Among the casts that remedies emit.
fn is_exact_cast(from: DType, to: DType) -> bool {
    let is_short_integer = from.size() <= DType::I16.size() && !from.is_float();
    is_short_integer && matches!(to, DType::I32 | DType::F32)
}
