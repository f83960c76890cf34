//! The reference kernels of TensorFlow Lite for Microcontrollers. They ignore op versions, trust the shapes in the
//! file, and check little: most of these limits fail without a message.

use super::kernel::{Kernel, Lack, Table, fine_sum, when};
use super::usage::Form;
use super::{Device, Usage};
use crate::ir::DETECTION;
use crate::ops::lstm;
use crate::schema::Activation;
use crate::schema::Code::*;
use crate::schema::keys::*;
use crate::tensor::DType::{self, *};

pub static DEVICE: Device = Device {
    flag: "micro",
    title: "TFLite Micro",
    kernels: Table(KERNELS),
    custom_ops: &[DETECTION, "CIRCULAR_BUFFER", "ethos-u"],
    limit,
    has_floats: true,
    has_int16: true,
    has_compressed_weights: false,
    has_loops: true,
    has_signatures: false,
};

/// A shape has room for no more.
const MOST_AXES: usize = 6;
const MOST_JOINED: usize = 10;

const FLOAT: &[DType] = &[F32];
const NUMBERS: &[DType] = &[F32, I32];
const Q8: &[DType] = &[I8];
const Q8_16: &[DType] = &[I8, I16];
const COPIED: &[DType] = &[F32, I8, I16, I32, I64, U8, U32, Bool];

const KERNELS: &[Kernel] = &[
    Kernel::new(&[Conv2d, DepthwiseConv2d], FLOAT, Q8_16).limit(layer),
    Kernel::new(&[FullyConnected], FLOAT, Q8_16).limit(|u| layer(u).or_else(|| dense(u))),
    Kernel::new(&[TransposeConv], FLOAT, Q8_16).limit(layer),
    Kernel::new(&[BatchMatmul], FLOAT, Q8_16)
        .ranks(2, 5)
        .limit(product),
    Kernel::new(&[AveragePool2d, MaxPool2d], FLOAT, Q8_16).limit(keeps_scale),
    Kernel::new(&[UnidirectionalSequenceLstm], FLOAT, Q8_16).limit(recurrent),
    Kernel::new(&[Svdf], FLOAT, Q8),
    Kernel::new(&[Add, Sub], NUMBERS, Q8_16).limit(fine_sum),
    Kernel::new(&[Mul], NUMBERS, Q8_16),
    // Its int8 kernel exists, but is far off.
    Kernel::new(&[Div], NUMBERS, &[]).broadcast_rank(5),
    Kernel::new(&[SquaredDifference], NUMBERS, Q8_16).broadcast_rank(4),
    Kernel::new(&[Maximum, Minimum], &[F32, I8, I16, I32, I64], Q8_16).broadcast_rank(5),
    Kernel::new(&[FloorDiv, FloorMod], FLOAT, &[]).broadcast_rank(4),
    Kernel::new(&[Prelu], FLOAT, Q8).ranks(0, 4),
    Kernel::new(&[AddN, Elu, LogSoftmax], FLOAT, Q8),
    Kernel::new(&[HardSwish], FLOAT, Q8).limit(hard_swish),
    Kernel::new(
        &[Abs, Rsqrt, Relu, LeakyRelu, Logistic, Tanh, Softmax],
        FLOAT,
        Q8_16,
    ),
    Kernel::new(&[Relu6], FLOAT, Q8_16).limit(keeps_scale),
    Kernel::new(
        &[
            Ceil, Floor, Round, Sin, Cos, Exp, Log, Sqrt, Square, Neg, L2Pool2d,
        ],
        FLOAT,
        &[],
    ),
    Kernel::new(&[L2Normalization], FLOAT, Q8).ranks(1, 4),
    Kernel::new(&[Equal, NotEqual], &[F32, I32, I64, Bool], Q8)
        .broadcast_rank(4)
        .limit(coarse_comparison),
    Kernel::new(
        &[Less, LessEqual, Greater, GreaterEqual],
        &[F32, I32, I64],
        Q8,
    )
    .broadcast_rank(4)
    .limit(coarse_comparison),
    Kernel::new(&[LogicalAnd, LogicalOr, LogicalNot], &[Bool], &[]).broadcast_rank(4),
    Kernel::new(&[SelectV2], &[F32, I8, I16], Q8_16).broadcast_rank(5),
    Kernel::new(&[Cast], &[F32, I8, I16, I32, U32, Bool], &[]).limit(|u| {
        when(
            !matches!(u.result_dtype()?, F32 | I8 | I16 | I32 | U32),
            "cannot cast to this dtype",
        )
    }),
    Kernel::new(&[Quantize], FLOAT, &[I8, I16, U8]).limit(quantize),
    Kernel::new(&[Dequantize], &[], &[I8, I16, U8])
        .limit(|u| u.quantization(0)?.is_per_channel().then_some(Lack::Hybrid)),
    Kernel::new(&[Mean, Sum], FLOAT, Q8_16).settings(&[1]),
    Kernel::new(&[ReduceMax, ReduceMin], FLOAT, Q8)
        .settings(&[1])
        .limit(keeps_scale),
    Kernel::new(&[ReduceAll], &[Bool], &[]).settings(&[1]),
    Kernel::new(&[Cumsum], FLOAT, Q8),
    Kernel::new(&[ArgMax, ArgMin], &[F32, I8], Q8)
        .settings(&[1])
        .limit(|u| when(u.result_dtype()? != I32, "gives only int32 indices")),
    Kernel::new(&[Reshape, Squeeze], COPIED, &[I8, I16, U8]),
    Kernel::new(&[ExpandDims], &[F32, I8, I16], Q8_16).settings(&[1]),
    Kernel::new(&[Transpose], &[F32, I8, I16], Q8_16)
        .ranks(1, 5)
        .settings(&[1])
        .limit(no_negative_axes),
    Kernel::new(
        &[ReverseV2],
        &[F32, I8, I16, I32, I64, U8, Bool],
        &[I8, I16, U8],
    )
    .settings(&[1]),
    Kernel::new(&[BroadcastTo], COPIED, &[I8, I16, U8])
        .ranks(0, 5)
        .settings(&[1]),
    Kernel::new(&[Concatenation], &[F32, I8, I16, I32, I64, Bool], Q8_16)
        .limit(|u| when(u.op.inputs.len() > MOST_JOINED, "joins at most 10 tensors")),
    Kernel::new(&[Pack], &[F32, I8, I16, I32, I64], Q8_16),
    Kernel::new(&[Unpack], &[F32, I8, I16, I32], Q8_16),
    Kernel::new(&[Split], &[F32, I8, I16, I32], Q8_16).settings(&[0]),
    Kernel::new(&[SplitV], &[F32, I8, I16, I32], Q8_16).settings(&[2]),
    Kernel::new(&[Slice], &[F32, I8, I16, I32, Bool], Q8_16).ranks(1, 5),
    Kernel::new(&[StridedSlice], &[F32, I8, I16, I32, Bool], Q8_16)
        .ranks(1, 4)
        .settings(&[1, 2, 3])
        .limit(strided),
    Kernel::new(&[Pad, Padv2], &[F32, I16, I32], Q8_16)
        .ranks(1, 5)
        .settings(&[1]),
    Kernel::new(&[MirrorPad], &[F32, I8], Q8)
        .ranks(1, 5)
        .settings(&[1]),
    Kernel::new(&[Gather], &[F32, I8], Q8).int32_operands(&[1]),
    Kernel::new(&[GatherNd], &[F32, I8], Q8)
        .int32_operands(&[1])
        .limit(gather_nd),
    Kernel::new(&[EmbeddingLookup], FLOAT, &[]),
    Kernel::new(&[DynamicUpdateSlice], &[F32, I8, I16, I32], Q8_16),
    Kernel::new(&[SpaceToDepth, DepthToSpace], &[F32, I8], Q8),
    Kernel::new(&[SpaceToBatchNd, BatchToSpaceNd], &[F32, I8], Q8)
        .ranks(3, 4)
        .settings(&[1, 2])
        .limit(blocks),
    Kernel::new(&[ResizeBilinear], FLOAT, Q8).settings(&[1]),
    Kernel::new(&[ResizeNearestNeighbor], &[F32, I8, I16], Q8_16).settings(&[1]),
    Kernel::new(&[Fill], &[F32, I8, I32], Q8).constants(&[0]),
    Kernel::new(&[ZerosLike], &[F32, I32, I64], &[]),
    Kernel::any(&[Shape]).limit(|u| when(u.result_dtype()? != I32, "gives only int32 sizes")),
    Kernel::new(&[BroadcastArgs], &[I32, I64], &[]),
    Kernel::any(&[If, While, CallOnce, VarHandle, ReadVariable, AssignVariable]),
];

fn limit(u: &Usage) -> Option<Lack> {
    let is_known = |dtype| COPIED.contains(&dtype) || matches!(dtype, Resource | I4);
    let unknown = u
        .tensors()
        .map(|value| u.graph.dtype(value))
        .find(|&dtype| !is_known(dtype));
    let is_empty = u
        .activations()
        .any(|value| u.graph.ty(value).count() == Some(0));
    (u.rank() > MOST_AXES && u.op.code != Reshape)
        .then_some(Lack::Rank(MOST_AXES))
        .or(unknown.map(|dtype| Lack::Data(Form::Plain(dtype))))
        .or(when(is_empty, "takes no empty tensor"))
}

fn layer(u: &Usage) -> Option<Lack> {
    let is_plain_weights = u.has_quantized_data() && u.dtype(1)? != I8 && u.dtype(1)? != I4;
    when(is_plain_weights, "needs int8 or int4 weights").or(when(
        u.dtype(1)? == I4 && u.graph.dtype(u.data()?) != I8,
        "takes int4 weights only beside int8",
    ))
}

fn dense(u: &Usage) -> Option<Lack> {
    when(
        u.dtype(1)? == I4 && u.quantization(1)?.is_per_channel(),
        "takes one scale for int4 weights",
    )
}

fn product(u: &Usage) -> Option<Lack> {
    when(
        u.dtype(0) != u.dtype(1) || u.dtype(0) != u.result_dtype(),
        "needs one dtype throughout",
    )
}

fn recurrent(u: &Usage) -> Option<Lack> {
    let groups = [
        0..1,
        lstm::INPUT_WEIGHTS,
        lstm::RECURRENT_WEIGHTS,
        lstm::BIASES,
        lstm::STATES,
    ];
    let is_plain = u.op.inputs.len() == lstm::OPERANDS
        && (0..lstm::OPERANDS).all(|index| {
            u.operand(index).is_some() == groups.iter().any(|own| own.contains(&index))
        });
    when(
        !is_plain,
        "has no peepholes, projection, normalization or coupled gates",
    )
    .or(when(
        u.attr(FUSED_ACTIVATION_FUNCTION) != Activation::Tanh,
        "has only tanh as its activation",
    ))
}

fn quantize(u: &Usage) -> Option<Lack> {
    let is_taken = matches!(
        (u.dtype(0)?, u.result_dtype()?),
        (F32, I8 | I16) | (I16, I8 | I16 | I32) | (I8, I8 | U8 | I16 | I32) | (U8, I8)
    );
    when(!is_taken, "cannot convert between these dtypes")
}

fn keeps_scale(u: &Usage) -> Option<Lack> {
    let result = u
        .graph
        .quantization(u.result()?)
        .map(|parameters| &**parameters);
    (u.has_quantized_data() && u.quantization(0) != result).then_some(Lack::Rescaling)
}

fn hard_swish(u: &Usage) -> Option<Lack> {
    let (operand, result) = (
        u.quantization(0)?.scales.first()?,
        u.graph.quantization(u.result()?)?.scales.first()?,
    );
    when(
        *operand >= 128.0 * result,
        "needs a result's scale above 1/128 of its operand's",
    )
}

fn no_negative_axes(u: &Usage) -> Option<Lack> {
    when(
        u.ints(1).iter().any(|&axis| axis < 0),
        "takes no negative axes",
    )
}

fn strided(u: &Usage) -> Option<Lack> {
    let is_spelled_out =
        u.attr(ELLIPSIS_MASK) | u.attr(NEW_AXIS_MASK) == 0 && u.ints(1).len() == u.sizes(0).len();
    when(
        !is_spelled_out || u.attr(OFFSET),
        "needs one plain range or index for each axis",
    )
}

fn gather_nd(u: &Usage) -> Option<Lack> {
    when(*u.sizes(1).last()? > 5, "takes at most 5 coordinates")
}

/// The kernel never sets the value that it pads with.
fn blocks(u: &Usage) -> Option<Lack> {
    when(
        u.op.code == SpaceToBatchNd && u.ints(2).iter().any(|&amount| amount != 0),
        "does not pad",
    )
}

/// The kernel aborts unless its multipliers, which are the scales, lie below one.
fn coarse_comparison(u: &Usage) -> Option<Lack> {
    let mut scales = (0..2).filter_map(|operand| u.quantization(operand)?.scales.first().copied());
    when(
        u.has_quantized_data() && scales.any(|scale| scale >= 1.0),
        "compares only at scales below one",
    )
}
