//! Removes the round trips that neighbouring remedies leave between them.

use crate::ir::{Graph, Op, Value};
use crate::schema::Code;
use crate::target::Platform;
use crate::tensor::DType;

/// `mark` tells the remedies' ops from the others. What is skipped stays behind unused.
pub fn take(graph: &mut Graph, mark: usize, platform: &Platform) {
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        let (Some(&x), &[result]) = (op.inputs.first(), &op.outputs[..]) else {
            continue;
        };
        let Some(before) = graph.producer(x) else {
            continue;
        };
        let first = graph.op(before).clone();
        let Some(&source) = first.inputs.first().filter(|_| !graph.is_state(result)) else {
            continue;
        };
        let is_new = id.index().max(before.index()) >= mark;
        if is_new && is_round_trip(graph, &first, &op, source) && !graph.outputs().contains(&result)
        {
            graph.replace_uses(result, source);
        } else if is_new
            && (first.code, op.code) == (Code::Reshape, Code::Reshape)
            && platform.device.is_some()
        {
            graph.set_inputs(id, &[&[source], &op.inputs[1..]].concat());
        }
    }
}

fn is_round_trip(graph: &Graph, first: &Op, second: &Op, source: Value) -> bool {
    let result = second.output();
    let is_alike = graph.dtype(source) == graph.dtype(result)
        && graph.ty(source).same_shape(graph.ty(result))
        && graph.quantization(source) == graph.quantization(result);
    is_alike
        && match (first.code, second.code) {
            (Code::Reshape, Code::Reshape) | (Code::Dequantize, Code::Quantize) => true,
            (Code::Cast, Code::Cast) => {
                graph.dtype(source).size() <= 2
                    && !graph.dtype(source).is_float()
                    && matches!(graph.dtype(first.output()), DType::I32 | DType::F32)
            }
            _ => false,
        }
}
