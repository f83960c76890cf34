//! Which ops have kernels for int8 and int16 activations, and how each relates the scale of its result to those of its
//! operands. An op gets an integer form by a line in [`entry`].

use super::Usage;
use crate::schema::Code::{self, *};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IntegerRule {
    /// The result has a range of its own.
    Free,
    /// Operands and results share their parameters. Several of these kernels copy bytes and check nothing.
    Same,
    /// The int8 kernel prescribes the result's parameters. The int16 one has a scale of 1/32768 and a zero point of 0.
    Fixed { scale: f32, zero_point: i64 },
    /// A free result from constant weights and a bias.
    Layer,
    /// The result is not a real number.
    Plain,
    /// A plain result from operands that share their parameters, so that equal numbers stay equal.
    Comparison,
    /// A fused LSTM.
    Recurrent,
    /// WHILE or IF. It copies bytes, so its tensors have the parameters of their counterparts in the graphs that it runs.
    Call,
    /// It reads or assigns a variable, all of whose uses share their parameters.
    Variable,
}

/// The op version for each type of activations, or `None` where there is no kernel.
struct Entry {
    rule: IntegerRule,
    int8: u32,
    int16: Option<u32>,
}

/// `int8` and `int16` are op versions.
const fn both(rule: IntegerRule, int8: u32, int16: u32) -> Entry {
    Entry {
        rule,
        int8,
        int16: Some(int16),
    }
}

const fn int8_only(rule: IntegerRule, int8: u32) -> Entry {
    Entry {
        rule,
        int8,
        int16: None,
    }
}

/// Results from 0 to 1.
const PROBABILITY: IntegerRule = IntegerRule::Fixed {
    scale: 1.0 / 256.0,
    zero_point: -128,
};
/// Results from -1 to 1.
const SIGNED_UNIT: IntegerRule = IntegerRule::Fixed {
    scale: 1.0 / 128.0,
    zero_point: 0,
};
/// Results from -16 to 0.
const LOG_PROBABILITY: IntegerRule = IntegerRule::Fixed {
    scale: 16.0 / 256.0,
    zero_point: 127,
};

fn entry(code: Code) -> Option<Entry> {
    use IntegerRule::{Comparison, Free, Layer, Plain, Recurrent, Same, Variable};
    Some(match code {
        Conv2d => both(Layer, 3, 4),
        DepthwiseConv2d => both(Layer, 3, 5),
        FullyConnected => both(Layer, 4, 7),
        TransposeConv => both(Layer, 2, 2),

        Add | Abs | Mean | Relu | Relu6 | Rsqrt | BatchMatmul => both(Free, 2, 3),
        Sub => both(Free, 2, 5),
        Mul => both(Free, 2, 4),
        Exp | Log | Sqrt | Sum | ReduceProd => both(Free, 2, 2),
        LeakyRelu => both(Free, 1, 2),
        Gelu | SquaredDifference => int8_only(Free, 2),
        Div | Elu | HardSwish | Prelu | ReluN1To1 | Relu0To1 => int8_only(Free, 1),

        Softmax | Logistic => both(PROBABILITY, 2, 3),
        Tanh => both(SIGNED_UNIT, 2, 3),
        LogSoftmax => int8_only(LOG_PROBABILITY, 2),
        L2Normalization => int8_only(SIGNED_UNIT, 2),

        Reshape | Squeeze | ExpandDims | SelectV2 => both(Same, 1, 1),
        AveragePool2d | MaxPool2d | ReduceMax | ReduceMin => both(Same, 2, 3),
        Concatenation | Pack | Pad | Padv2 | MirrorPad => both(Same, 2, 3),
        Unpack | Split | Slice | Gather | SpaceToBatchNd | BatchToSpaceNd => both(Same, 2, 4),
        ResizeBilinear | ResizeNearestNeighbor | Maximum | Minimum => both(Same, 2, 4),
        StridedSlice | SplitV => both(Same, 2, 2),
        Transpose => both(Same, 2, 5),
        Tile | BroadcastTo | Fill | ReverseV2 => both(Same, 3, 3),
        GatherNd => both(Same, 1, 3),
        DynamicUpdateSlice => both(Same, 1, 4),
        Select | SpaceToDepth | DepthToSpace | TopkV2 => int8_only(Same, 2),

        Less | LessEqual | Greater | GreaterEqual | Equal | NotEqual => int8_only(Comparison, 2),
        ArgMax | ArgMin => int8_only(Plain, 2),
        Shape | Rank => both(Plain, 1, 1),
        UnidirectionalSequenceLstm => int8_only(Recurrent, 1),
        ReadVariable | AssignVariable => both(Variable, 1, 1),
        While | If => both(IntegerRule::Call, 1, 1),
        _ => return None,
    })
}

/// `None` for an op that has no integer kernel at all.
pub fn integer_rule(code: Code) -> Option<IntegerRule> {
    Some(entry(code)?.rule)
}

/// Whether the newest runtime has a kernel for activations of `dtype`.
pub fn has_integer_kernel(code: Code, dtype: DType) -> bool {
    version(code, dtype).is_some()
}

pub(super) fn version(code: Code, dtype: DType) -> Option<u32> {
    let entry = entry(code)?;
    match dtype {
        DType::I8 => Some(entry.int8),
        DType::I16 => entry.int16,
        // Such an op never looks at the elements.
        _ if matches!(code, Shape | Rank | While | If) => Some(1),
        _ => None,
    }
}

/// For a layer with int4 weights. Two of them share a byte, and the fast kernels want each row to start at one.
pub(super) fn version_with_int4(usage: &Usage, activations: DType) -> Option<u32> {
    let has_whole_bytes = usage.sizes(1).last()? % 2 == 0;
    match (usage.op.code, activations) {
        (Conv2d | DepthwiseConv2d, DType::I8) => Some(7),
        (FullyConnected, DType::I8) if has_whole_bytes => Some(10),
        _ => None,
    }
}
