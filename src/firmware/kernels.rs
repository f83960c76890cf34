//! The memory that each of TFLite Micro's reference kernels asks for, on a 64-bit machine.

use super::{DETECTION, count, stored_bytes};
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, Graph, Op, Value};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};
use crate::tensor::DType;

/// A kernel's own copy of a tensor's shape, or of its description.
const SMALL_RECORD: u64 = 32;
const SOFTMAX_TABLE: u64 = 2 * 513;

/// The buffers that an op keeps for as long as the interpreter lives.
pub fn persistent(graph: &Graph, op: &Op) -> Vec<u64> {
    let options = op
        .code
        .fields()
        .iter()
        .map(|field| if field.is_vector { 36 } else { 4 })
        .sum();
    let (operand, mut buffers) = (operands(op), vec![options, record(op.code)]);
    let weights = graph.ty(operand(1)).sizes().unwrap_or_default();
    let per_channel =
        |axis: usize| [4 * weights.get(axis).map_or(1, |size| size.unsigned_abs()); 2];
    match op.code {
        // A multiplier and a shift for each channel, which the convolutions reserve in float too.
        Code::Conv2d | Code::TransposeConv => buffers.extend(per_channel(0)),
        Code::DepthwiseConv2d => buffers.extend(per_channel(3)),
        Code::FullyConnected
            if graph
                .quantization(operand(1))
                .is_some_and(|stored| stored.is_per_channel()) =>
        {
            buffers.extend(per_channel(0))
        }
        Code::Softmax if graph.dtype(operand(0)) == DType::I16 => {
            buffers.extend([SOFTMAX_TABLE; 2])
        }
        Code::BatchMatmul => {
            let transposed = [op.attrs.get(ADJ_X), !op.attrs.get(ADJ_Y)];
            for side in (0..2).filter(|&side| transposed[side]) {
                buffers.extend([
                    SMALL_RECORD,
                    SMALL_RECORD,
                    stored_bytes(graph, operand(side)),
                ]);
            }
        }
        _ => {}
    }
    buffers
}

/// What a kernel works out once, such as its padding and its multipliers.
fn record(code: Code) -> u64 {
    use Code::*;
    match code {
        Cast | ExpandDims | Fill | Maximum | Minimum | Pack | Reshape | Slice | Split | SplitV
        | Squeeze | Transpose | Unpack | ZerosLike => 0,
        AveragePool2d | MaxPool2d | Mul | Concatenation | Mean | Sum | Dequantize | Logistic
        | Tanh => 48,
        Conv2d | DepthwiseConv2d | Softmax | FullyConnected => 80,
        BatchMatmul | StridedSlice => 96,
        Custom | SquaredDifference | Svdf | TransposeConv => 128,
        Elu => 256,
        UnidirectionalSequenceLstm => 1024,
        _ => 64,
    }
}

/// The buffers that an op needs only while it runs.
pub fn scratch(graph: &Graph, op: &Op) -> Vec<u64> {
    let operand = operands(op);
    let rank = 4 * graph.ty(operand(0)).rank().unwrap_or(0) as u64;
    let (dtype, results) = (
        graph.dtype(operand(0)),
        op.outputs.first().map_or(0, |&result| count(graph, result)),
    );
    match op.code {
        Code::Conv2d | Code::DepthwiseConv2d | Code::FullyConnected
            if graph.dtype(operand(1)) == DType::I4 =>
        {
            vec![count(graph, operand(1))]
        }
        Code::TransposeConv => match graph.dtype(operand(2)) {
            DType::I8 => vec![4 * results],
            DType::I16 if graph.dtype(operand(3)) == DType::I16 => {
                vec![8 * count(graph, operand(3)), 8 * results]
            }
            DType::I16 => vec![8 * results],
            _ => Vec::new(),
        },
        Code::Mean | Code::Sum if matches!(dtype, DType::I8 | DType::I16) => {
            vec![4 * results, rank, 4 * count(graph, operand(1))]
        }
        Code::Mean | Code::Sum | Code::ReduceMax | Code::ReduceMin | Code::ReduceAll => {
            vec![rank, 4 * count(graph, operand(1))]
        }
        Code::MirrorPad => vec![rank; 2],
        Code::AddN => vec![8 * op.inputs.len() as u64],
        // One buffer like the cell state for each gate.
        Code::UnidirectionalSequenceLstm => vec![stored_bytes(graph, operand(19)); 4],
        Code::Svdf => {
            let memory = graph
                .ty(operand(2))
                .shape()
                .and_then(|shape| shape.get(1).copied())
                .unwrap_or(1)
                .max(1);
            let filtered = 4 * count(graph, operand(4)) / memory as u64;
            if dtype == DType::I8 {
                vec![filtered, 4 * results]
            } else {
                vec![filtered]
            }
        }
        Code::Custom if op.name() == DETECTION => detection(graph, op),
        _ => Vec::new(),
    }
}

fn detection(graph: &Graph, op: &Op) -> Vec<u64> {
    let options = Flex::decode(&op.attrs.get(CUSTOM_OPTIONS)).ok();
    let number = |key| {
        options
            .as_ref()
            .and_then(|options| options.get(key).number())
            .unwrap_or(0.0) as u64
    };
    let (most, classes, operand) = (
        number("max_detections"),
        number("num_classes"),
        operands(op),
    );
    let boxes = count(graph, operand(2)) / 4;
    // In words for each box: corners, three lists over the boxes, three over the detections, and two for sorting.
    let words = [
        4,
        1,
        1,
        1,
        most,
        most,
        most,
        classes.max(most),
        boxes.min(most),
    ];
    let lists = words.map(|words| words.saturating_mul(4 * boxes));
    [boxes, 4 * count(graph, operand(1))]
        .into_iter()
        .chain(lists)
        .collect()
}

/// An op that a file pins may have fewer operands than its kernel expects.
fn operands(op: &Op) -> impl Fn(usize) -> Value {
    |index| op.inputs.get(index).copied().unwrap_or(Value::ABSENT)
}
