//! What an output may mean, as far as the ops that compute it show. Its values have the last word.

use super::detections::detection_outputs;
use crate::ir::{Graph, Module, Value};
use crate::ops::{self, Roles};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};

/// How many moves, conversions and biases a layer is looked for behind.
const MOST_STEPS: usize = 8;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OutputKind {
    /// It depends on a suppression.
    Detections,
    /// A layer gives it with no activation, as it would logits.
    Linear,
    /// A sigmoid gives it, as it would the probability of one class.
    Sigmoid,
    #[default]
    Other,
}

/// For each output of the graph `index`.
pub fn output_kinds(module: &Module, index: usize) -> Vec<OutputKind> {
    let graph = &module.graphs[index];
    let outputs = graph.outputs().iter().zip(detection_outputs(module, index));
    let kind = |(&output, is_detection)| {
        if is_detection {
            OutputKind::Detections
        } else {
            OutputKind::of_real(graph, output)
        }
    };
    outputs.map(kind).collect()
}

impl OutputKind {
    /// For a tensor that is known to hold no detections.
    pub fn of_real(graph: &Graph, mut value: Value) -> OutputKind {
        for _ in 0..MOST_STEPS {
            let Some(op) = graph.producer(value).map(|id| graph.op(id)) else {
                break;
            };
            let mut computed = op.inputs.iter().filter(|&&input| {
                let ty = graph.ty(input);
                let is_real = ty.dtype.is_float() || ty.is_quantized();
                is_real && input != Value::ABSENT && graph.as_constant(input).is_none()
            });
            let passes_on = ops::only_moves(op.code)
                || matches!(
                    op.code,
                    Code::Add | Code::Mul | Code::Mean | Code::AveragePool2d
                )
                || matches!(
                    op.code,
                    Code::Quantize | Code::Dequantize | Code::ResizeBilinear
                );

            match (op.code, computed.next(), computed.next()) {
                _ if op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None => break,
                (Code::Logistic, ..) => return OutputKind::Sigmoid,
                (Code::LogSoftmax | Code::BatchMatmul, ..) => return OutputKind::Linear,
                _ if Roles::of(op).as_layer().is_some() => return OutputKind::Linear,
                (_, Some(&only), None) if passes_on => value = only,
                _ => break,
            }
        }
        OutputKind::Other
    }
}
