//! Which ops have integer kernels, and how each relates the scale of its result to those of its operands.

use crate::ir::{Graph, Op, OpId, PINNED_VERSION, Value};
use crate::ops::{self, Site, lstm};
use crate::schema::Code::*;
use crate::schema::keys::{NARROW_RANGE, NUM_BITS};
use crate::tensor::DType;

#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// The result has a range of its own.
    Free,
    /// Operands and results share their parameters. Several of these kernels copy bytes and check nothing.
    Same,
    /// The int8 kernel prescribes this scale and zero point. The int16 one has 1/32768 and zero.
    Fixed(f32, i64),
    /// A free result from constant weights, which are operand 1, and a bias.
    Layer(Layout),
    /// The result is not a real number.
    Plain,
    /// A plain result from operands that share their parameters, so that equal numbers stay equal.
    Comparison,
    /// A range from training. It becomes the parameters of its tensor, and no op.
    Trained,
    /// A fused LSTM, which also takes over the ops that set its states.
    Recurrent,
    /// WHILE or IF. It copies bytes, so its tensors have the parameters of their counterparts in the graphs that it runs.
    Call,
    /// It reads or assigns a variable, all of whose uses share their parameters.
    Variable,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub data: usize,
    pub channel_axis: usize,
    pub bias: usize,
}

pub struct Kernel {
    pub rule: Rule,
    /// The op version for int8 and for int16; 0 where there is no such kernel.
    versions: [u32; 2],
}

pub fn kernel(op: &Op) -> Option<Kernel> {
    let layer = |data, channel_axis, bias| {
        Rule::Layer(Layout {
            data,
            channel_axis,
            bias,
        })
    };
    let (rule, versions) = match op.code {
        _ if op.is_pinned() => return None,
        Conv2d => (layer(0, 0, 2), [3, 4]),
        DepthwiseConv2d => (layer(0, 3, 2), [3, 5]),
        FullyConnected => (layer(0, 0, 2), [4, 7]),
        TransposeConv => (layer(2, 0, 3), [2, 2]),

        Add | Abs | Mean | Relu | Relu6 | Rsqrt | BatchMatmul => (Rule::Free, [2, 3]),
        Sub => (Rule::Free, [2, 5]),
        Mul => (Rule::Free, [3, 4]),
        Exp | Log | Sqrt | Sum | ReduceProd => (Rule::Free, [2, 2]),
        Gelu | SquaredDifference => (Rule::Free, [2, 0]),
        LeakyRelu => (Rule::Free, [1, 2]),
        Div | Elu | HardSwish | Prelu | ReluN1To1 | Relu0To1 => (Rule::Free, [1, 0]),

        Softmax | Logistic => (Rule::Fixed(1.0 / 256.0, -128), [2, 3]),
        Tanh => (Rule::Fixed(1.0 / 128.0, 0), [2, 3]),
        LogSoftmax => (Rule::Fixed(16.0 / 256.0, 127), [2, 0]),
        L2Normalization => (Rule::Fixed(1.0 / 128.0, 0), [2, 0]),

        Reshape | Squeeze | ExpandDims | SelectV2 => (Rule::Same, [1, 1]),
        AveragePool2d | MaxPool2d | Concatenation | Pack | Pad | Padv2 | MirrorPad | ReduceMax
        | ReduceMin => (Rule::Same, [2, 3]),
        Unpack
        | Split
        | Slice
        | Gather
        | SpaceToBatchNd
        | BatchToSpaceNd
        | ResizeBilinear
        | ResizeNearestNeighbor
        | Maximum
        | Minimum => (Rule::Same, [2, 4]),
        StridedSlice | SplitV => (Rule::Same, [2, 2]),
        Transpose => (Rule::Same, [2, 5]),
        Tile | BroadcastTo | Fill | ReverseV2 => (Rule::Same, [3, 3]),
        GatherNd => (Rule::Same, [1, 3]),
        DynamicUpdateSlice => (Rule::Same, [1, 4]),
        Select | SpaceToDepth | DepthToSpace | TopkV2 => (Rule::Same, [2, 0]),

        Less | LessEqual | Greater | GreaterEqual | Equal | NotEqual => (Rule::Comparison, [2, 0]),
        ArgMax | ArgMin => (Rule::Plain, [2, 0]),
        Shape | Rank => (Rule::Plain, [1, 1]),
        // LiteRT has no kernel for int16 activations.
        UnidirectionalSequenceLstm => (Rule::Recurrent, [1, 0]),
        ReadVariable | AssignVariable => (Rule::Variable, [1, 1]),
        While | If => (Rule::Call, [1, 1]),
        FakeQuant if is_trained_range(op) => (Rule::Trained, [1, 0]),
        _ => return None,
    };
    Some(Kernel { rule, versions })
}

impl Kernel {
    /// `None` if there is no kernel for `dtype`.
    pub fn version(&self, graph: &Graph, op: &Op, dtype: DType) -> Option<u32> {
        let by_dtype =
            Some(self.versions[usize::from(dtype == DType::I16)]).filter(|&version| version > 0)?;
        Some(by_dtype.max(ops::row(op.code).ok()?.needed_version(&Site::of(graph, op))))
    }
}

/// A grid of another width stays a FAKE_QUANT op, which the runtime has except for narrow ranges.
pub fn is_trained_range(op: &Op) -> bool {
    op.code == FakeQuant
        && !op.is_pinned()
        && (op.attrs.get(NUM_BITS) == 8 || op.attrs.get(NARROW_RANGE))
}

/// A file's LSTM is pinned because of its states, which keeps it from the optimizer. Its weights may still shrink.
pub fn open_float_lstms(graph: &mut Graph) {
    for id in graph
        .op_ids()
        .filter(|&id| graph.op(id).code == UnidirectionalSequenceLstm)
        .collect::<Vec<_>>()
    {
        let op = graph.op(id).clone();
        let has = |operand| {
            op.inputs
                .get(operand)
                .is_some_and(|&input| is_float(graph, input))
        };
        let has_ranks = || {
            graph.ty(op.inputs[0]).rank() == Some(3)
                && graph.ty(op.inputs[lstm::STATES.start]).rank() == Some(2)
        };
        if op.outputs.len() == 1 && lstm::is_plain(&op.attrs, has) && has_ranks() {
            graph.set_attrs(id, op.attrs.clone().without(PINNED_VERSION));
        }
    }
}

/// For an op that gives an LSTM's state its first value: that value, and the LSTM.
pub fn sets_state(graph: &Graph, op: &Op) -> Option<(Value, OpId)> {
    let state = op
        .outputs
        .first()
        .filter(|&&state| graph.is_state(state) && graph.users(state).len() == 1)?;
    let first = match (op.code, &op.inputs[..]) {
        (Fill, &[_, first]) | (BroadcastTo, &[first, _]) => first,
        _ => return None,
    };
    graph
        .users(*state)
        .find(|&id| graph.op(id).code == UnidirectionalSequenceLstm)
        .map(|id| (first, id))
}

pub fn is_float(graph: &Graph, value: Value) -> bool {
    value != Value::ABSENT && graph.dtype(value) == DType::F32
}

pub fn touches_floats(graph: &Graph, op: &Op) -> bool {
    op.inputs
        .iter()
        .chain(&op.outputs)
        .any(|&value| is_float(graph, value))
}

pub fn reads_quantized(graph: &Graph, op: &Op) -> bool {
    op.inputs
        .iter()
        .any(|&input| graph.quantization(input).is_some())
}
