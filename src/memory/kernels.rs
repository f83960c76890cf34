//! The memory that each of TFLite Micro's reference kernels asks for, on a 64-bit machine.

use super::{count, stored_bytes};
use crate::flexbuffer::Flex;
use crate::ir::{CUSTOM_OPTIONS, DETECTION, Graph, Op, Value};
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};
use crate::tensor::DType;

/// A kernel's own copy of a tensor's shape, or of its description.
const SMALL_RECORD: u64 = 32;
/// 513 entries of int16.
const SOFTMAX_TABLE: u64 = 2 * 513;
/// An int32 or a float.
const WORD: u64 = 4;
const INT64: u64 = 8;
const POINTER: u64 = 8;
/// An option that is a list has room for eight items and their number.
const LIST_OPTION: u64 = 9 * WORD;

// Positions of operands.
const INPUT: usize = 0;
const WEIGHTS: usize = 1;
const REDUCED_AXES: usize = 1;
const TRANSPOSE_CONV_INPUT: usize = 2;
const TRANSPOSE_CONV_BIAS: usize = 3;
const SVDF_TIME_WEIGHTS: usize = 2;
const SVDF_STATE: usize = 4;
const LSTM_CELL_STATE: usize = 19;
const DETECTION_SCORES: usize = 1;
const DETECTION_ANCHORS: usize = 2;

const LSTM_GATES: usize = 4;
const BOX_COORDINATES: u64 = 4;

/// The buffers that an op keeps for as long as the interpreter lives.
pub fn persistent(graph: &Graph, op: &Op) -> Vec<u64> {
    let weights = operand(op, WEIGHTS);
    let is_per_channel = graph
        .quantization(weights)
        .is_some_and(|stored| stored.is_per_channel());

    let mut buffers = records(op.code).to_vec();
    match op.code {
        // The convolutions reserve these in float too.
        Code::Conv2d | Code::TransposeConv => {
            buffers.extend(multipliers_and_shifts(graph, weights, 0))
        }
        Code::DepthwiseConv2d => buffers.extend(multipliers_and_shifts(graph, weights, 3)),
        Code::FullyConnected if is_per_channel => {
            buffers.extend(multipliers_and_shifts(graph, weights, 0))
        }
        Code::Softmax if graph.dtype(operand(op, INPUT)) == DType::I16 => {
            buffers.extend([SOFTMAX_TABLE; 2])
        }
        Code::BatchMatmul => {
            if op.attrs.get(ADJ_X) {
                buffers.extend(transposed_copy(graph, operand(op, INPUT)));
            }
            if !op.attrs.get(ADJ_Y) {
                buffers.extend(transposed_copy(graph, weights));
            }
        }
        _ => {}
    }
    buffers
}

/// Those of them that every op of its kind has.
pub fn records(code: Code) -> [u64; 2] {
    [parsed_options(code), record(code)]
}

fn parsed_options(code: Code) -> u64 {
    let fields = code.fields().iter();
    fields
        .map(|field| if field.is_vector { LIST_OPTION } else { WORD })
        .sum()
}

/// One of each for every output channel.
fn multipliers_and_shifts(graph: &Graph, weights: Value, channel_axis: usize) -> [u64; 2] {
    let sizes = graph.ty(weights).sizes().unwrap_or_default();
    let channels = sizes
        .get(channel_axis)
        .map_or(1, |size| size.unsigned_abs());
    [WORD * channels; 2]
}

/// Its description, its shape and its elements.
fn transposed_copy(graph: &Graph, value: Value) -> [u64; 3] {
    [SMALL_RECORD, SMALL_RECORD, stored_bytes(graph, value)]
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
    match op.code {
        Code::Conv2d | Code::DepthwiseConv2d | Code::FullyConnected => unpacked_weights(graph, op),
        Code::TransposeConv => transpose_conv_scratch(graph, op),
        Code::Mean | Code::Sum | Code::ReduceMax | Code::ReduceMin | Code::ReduceAll => {
            reduction_scratch(graph, op)
        }
        Code::MirrorPad => vec![index_bytes(graph, op); 2],
        Code::AddN => vec![POINTER * op.inputs.len() as u64],
        Code::UnidirectionalSequenceLstm => {
            vec![stored_bytes(graph, operand(op, LSTM_CELL_STATE)); LSTM_GATES]
        }
        Code::Svdf => svdf_scratch(graph, op),
        Code::Custom if op.name() == DETECTION => detection_scratch(graph, op),
        _ => Vec::new(),
    }
}

/// Weights of four bits are widened to a byte each.
fn unpacked_weights(graph: &Graph, op: &Op) -> Vec<u64> {
    let weights = operand(op, WEIGHTS);
    match graph.dtype(weights) {
        DType::I4 => vec![count(graph, weights)],
        _ => Vec::new(),
    }
}

/// An accumulator for each result, and a widened copy of an int16 bias.
fn transpose_conv_scratch(graph: &Graph, op: &Op) -> Vec<u64> {
    let results = result_count(graph, op);
    let bias = operand(op, TRANSPOSE_CONV_BIAS);
    match graph.dtype(operand(op, TRANSPOSE_CONV_INPUT)) {
        DType::I8 => vec![WORD * results],
        DType::I16 if graph.dtype(bias) == DType::I16 => {
            vec![INT64 * count(graph, bias), INT64 * results]
        }
        DType::I16 => vec![INT64 * results],
        _ => Vec::new(),
    }
}

fn reduction_scratch(graph: &Graph, op: &Op) -> Vec<u64> {
    let adds = matches!(op.code, Code::Mean | Code::Sum);
    let is_quantized = matches!(graph.dtype(operand(op, INPUT)), DType::I8 | DType::I16);

    let mut buffers = Vec::new();
    if adds && is_quantized {
        buffers.push(WORD * result_count(graph, op));
    }
    buffers.push(index_bytes(graph, op));
    buffers.push(WORD * count(graph, operand(op, REDUCED_AXES)));
    buffers
}

fn svdf_scratch(graph: &Graph, op: &Op) -> Vec<u64> {
    let time_weights = graph.ty(operand(op, SVDF_TIME_WEIGHTS)).shape();
    let memory = time_weights
        .and_then(|shape| shape.get(1).copied())
        .unwrap_or(1);
    let state = count(graph, operand(op, SVDF_STATE));

    let mut buffers = vec![WORD * state / memory.max(1) as u64];
    if graph.dtype(operand(op, INPUT)) == DType::I8 {
        buffers.push(WORD * result_count(graph, op));
    }
    buffers
}

fn detection_scratch(graph: &Graph, op: &Op) -> Vec<u64> {
    let options = Flex::decode(&op.attrs.get(CUSTOM_OPTIONS)).unwrap_or(Flex::Null);
    let detections = options.get("max_detections").number().unwrap_or(0.0) as u64;
    let classes = options.get("num_classes").number().unwrap_or(0.0) as u64;
    let boxes = count(graph, operand(op, DETECTION_ANCHORS)) / BOX_COORDINATES;
    let scores = count(graph, operand(op, DETECTION_SCORES));

    // Corners, three lists over the boxes, three over the detections, and two for sorting.
    let words_per_box = [
        BOX_COORDINATES,
        1,
        1,
        1,
        detections,
        detections,
        detections,
        classes.max(detections),
        boxes.min(detections),
    ];

    let mut buffers = vec![boxes, WORD * scores];
    for words in words_per_box {
        buffers.push(words.saturating_mul(WORD * boxes));
    }
    buffers
}

/// An index into the input has a word for each axis.
fn index_bytes(graph: &Graph, op: &Op) -> u64 {
    let rank = graph.ty(operand(op, INPUT)).rank().unwrap_or(0);
    WORD * rank as u64
}

fn result_count(graph: &Graph, op: &Op) -> u64 {
    op.outputs.first().map_or(0, |&result| count(graph, result))
}

/// An opaque op may have fewer operands than its kernel expects.
fn operand(op: &Op, position: usize) -> Value {
    op.inputs.get(position).copied().unwrap_or(Value::ABSENT)
}
