//! The reference kernels of TensorFlow Lite for Microcontrollers. They ignore op versions, trust the shapes in the
//! file, and check little: most of these limits fail without a message.

mod detection;

use super::table::{Entry, Table, fine_sum, when};
use super::{Device, Usage};
use crate::ir::{DETECTION, ETHOS_U};
use crate::ops::{Limit, Roles, lstm};
use crate::schema::Activation;
use crate::schema::Code::*;
use crate::schema::keys::*;
use crate::tensor::DType::{self, *};

pub static DEVICE: Device = Device {
    flag: "micro",
    title: "TFLite Micro",
    kernels: Table(KERNELS),
    custom_ops: &[
        DETECTION,
        "CIRCULAR_BUFFER",
        ETHOS_U,
        "SignalDelay",
        "SignalEnergy",
        "SignalFftAutoScale",
        "SignalFilterBank",
        "SignalFilterBankLog",
        "SignalFilterBankSpectralSubtraction",
        "SignalFilterBankSquareRoot",
        "SignalFramer",
        "SignalIrfft",
        "SignalOverlapAdd",
        "SignalPCAN",
        "SignalRfft",
        "SignalStacker",
        "SignalWindow",
    ],
    custom_limit: detection::limit,
    limit,
    has_floats: true,
    has_int16: true,
    has_compressed_weights: false,
    has_loops: true,
    has_signatures: false,
    reads_stored_sizes: true,
};

/// A shape has room for no more.
const MOST_AXES: usize = 6;
const MOST_JOINED: usize = 10;
/// The float MEAN copies its axes into an array of this length.
const MOST_MEAN_AXES: usize = 4;
/// The int8 SOFTMAX aborts where a row's exponentials, which may each be 1, add up to this.
const LEAST_ABORTING_ROW: i64 = 512;
/// Their sum has 12 bits before the point, so it overflows at this.
const LEAST_OVERFLOWING_ROW: i64 = 1 << 12;
/// The int8 kernels that compute exponentials in fixed point abort, or shift by a negative count, at finer scales.
const LEAST_EXPONENT_SCALE: f32 = 1.0 / (1 << 24) as f32;
/// From this scale on, the int8 LOGISTIC and TANH take a single step for saturation, and from twice this, zero too.
const LEAST_SATURATING_SCALE: f32 = 4.0;

const FLOAT: &[DType] = &[F32];
const NUMBERS: &[DType] = &[F32, I32];
const Q8: &[DType] = &[I8];
const Q8_16: &[DType] = &[I8, I16];
const COPIED: &[DType] = &[F32, I8, I16, I32, I64, U8, U32, Bool];

const KERNELS: &[Entry] = &[
    Entry::new(&[Conv2d], FLOAT, Q8_16).limit(layer),
    Entry::new(&[DepthwiseConv2d], FLOAT, Q8_16).limit(|u| layer(u).or_else(|| depthwise(u))),
    Entry::new(&[FullyConnected], FLOAT, Q8_16).limit(|u| layer(u).or_else(|| dense(u))),
    Entry::new(&[TransposeConv], FLOAT, Q8_16).limit(layer),
    Entry::new(&[BatchMatmul], FLOAT, Q8_16)
        .ranks(2, 5)
        .limit(product),
    Entry::new(&[AveragePool2d, MaxPool2d], FLOAT, Q8_16).limit(keeps_scale),
    Entry::new(&[UnidirectionalSequenceLstm], FLOAT, Q8_16).limit(recurrent),
    Entry::new(&[Svdf], FLOAT, Q8),
    Entry::new(&[Add, Sub], NUMBERS, Q8_16).limit(fine_sum),
    Entry::new(&[Mul], NUMBERS, Q8_16),
    // Its int8 kernel exists, but is far off.
    Entry::new(&[Div], NUMBERS, &[]).broadcast_rank(5),
    Entry::new(&[SquaredDifference], NUMBERS, Q8_16).broadcast_rank(4),
    Entry::new(&[Maximum, Minimum], &[F32, I8, I16, I32, I64], Q8_16).broadcast_rank(5),
    Entry::new(&[FloorDiv, FloorMod], FLOAT, &[]).broadcast_rank(4),
    Entry::new(&[Prelu], FLOAT, Q8).ranks(0, 4),
    Entry::new(&[Elu], FLOAT, Q8),
    Entry::new(&[AddN], FLOAT, Q8).limit(one_scale_for_operands),
    Entry::new(&[Softmax], FLOAT, Q8_16).limit(softmax),
    Entry::new(&[LogSoftmax], FLOAT, Q8).limit(softmax),
    Entry::new(&[Logistic, Tanh], FLOAT, Q8_16).limit(sigmoid),
    Entry::new(&[HardSwish], FLOAT, Q8).limit(hard_swish),
    Entry::new(&[Abs, Rsqrt, Relu, LeakyRelu], FLOAT, Q8_16),
    Entry::new(&[Relu6], FLOAT, Q8_16).limit(|u| steps_to_six(u).or(keeps_scale(u))),
    Entry::new(
        &[
            Ceil, Floor, Round, Sin, Cos, Exp, Log, Sqrt, Square, Neg, L2Pool2d,
        ],
        FLOAT,
        &[],
    ),
    Entry::new(&[L2Normalization], FLOAT, Q8).ranks(1, 4),
    Entry::new(&[Equal, NotEqual], &[F32, I32, I64, Bool], Q8)
        .broadcast_rank(4)
        .limit(coarse_comparison),
    Entry::new(
        &[Less, LessEqual, Greater, GreaterEqual],
        &[F32, I32, I64],
        Q8,
    )
    .broadcast_rank(4)
    .limit(coarse_comparison),
    Entry::new(&[LogicalAnd, LogicalOr, LogicalNot], &[Bool], &[]).broadcast_rank(4),
    Entry::new(&[SelectV2], &[F32, I8, I16], Q8_16).broadcast_rank(5),
    Entry::new(&[Cast], &[F32, I8, I16, I32, U32, Bool], &[]).limit(|u| {
        when(
            !matches!(u.result_dtype()?, F32 | I8 | I16 | I32 | U32),
            "cannot cast to this dtype",
        )
    }),
    Entry::new(&[Quantize], FLOAT, &[I8, I16, U8]).limit(quantize),
    Entry::new(&[Dequantize], &[], &[I8, I16, U8])
        .limit(|u| u.quantization(0)?.is_per_channel().then_some(Limit::Hybrid)),
    Entry::new(&[Mean], FLOAT, Q8_16).settings(&[1]).limit(mean),
    Entry::new(&[Sum], FLOAT, Q8_16).settings(&[1]),
    Entry::new(&[ReduceMax, ReduceMin], FLOAT, Q8)
        .settings(&[1])
        .limit(keeps_scale),
    Entry::new(&[ReduceAll], &[Bool], &[]).settings(&[1]),
    Entry::new(&[Cumsum], FLOAT, Q8),
    Entry::new(&[ArgMax, ArgMin], &[F32, I8], Q8)
        .settings(&[1])
        .limit(|u| when(u.result_dtype()? != I32, "gives only int32 indices")),
    Entry::new(&[Reshape, Squeeze], COPIED, &[I8, I16, U8]),
    Entry::new(&[ExpandDims], &[F32, I8, I16], Q8_16).settings(&[1]),
    Entry::new(&[Transpose], &[F32, I8, I16], Q8_16)
        .ranks(1, 5)
        .settings(&[1])
        .limit(no_negative_axes),
    Entry::new(
        &[ReverseV2],
        &[F32, I8, I16, I32, I64, U8, Bool],
        &[I8, I16, U8],
    )
    .settings(&[1]),
    Entry::new(&[BroadcastTo], COPIED, &[I8, I16, U8])
        .ranks(0, 5)
        .settings(&[1]),
    Entry::new(&[Concatenation], &[F32, I8, I16, I32, I64, Bool], Q8_16)
        .limit(|u| when(u.op.inputs.len() > MOST_JOINED, "joins at most 10 tensors")),
    Entry::new(&[Pack], &[F32, I8, I16, I32, I64], Q8_16),
    Entry::new(&[Unpack], &[F32, I8, I16, I32], Q8_16),
    Entry::new(&[Split], &[F32, I8, I16, I32], Q8_16).settings(&[0]),
    Entry::new(&[SplitV], &[F32, I8, I16, I32], Q8_16).settings(&[2]),
    Entry::new(&[Slice], &[F32, I8, I16, I32, Bool], Q8_16).ranks(1, 5),
    Entry::new(&[StridedSlice], &[F32, I8, I16, I32, Bool], Q8_16)
        .ranks(1, 4)
        .settings(&[1, 2, 3])
        .limit(strided),
    Entry::new(&[Pad, Padv2], &[F32, I16, I32], Q8_16)
        .ranks(1, 5)
        .settings(&[1]),
    Entry::new(&[MirrorPad], &[F32, I8], Q8)
        .ranks(1, 5)
        .settings(&[1]),
    Entry::new(&[Gather], &[F32, I8], Q8).int32_operands(&[1]),
    Entry::new(&[GatherNd], &[F32, I8], Q8)
        .int32_operands(&[1])
        .limit(gather_nd),
    Entry::new(&[EmbeddingLookup], FLOAT, &[]),
    Entry::new(&[DynamicUpdateSlice], &[F32, I8, I16, I32], Q8_16),
    Entry::new(&[SpaceToDepth, DepthToSpace], &[F32, I8], Q8),
    Entry::new(&[SpaceToBatchNd, BatchToSpaceNd], &[F32, I8], Q8)
        .ranks(3, 4)
        .settings(&[1, 2])
        .limit(blocks),
    Entry::new(&[ResizeBilinear], FLOAT, Q8).settings(&[1]),
    Entry::new(&[ResizeNearestNeighbor], &[F32, I8, I16], Q8_16).settings(&[1]),
    Entry::new(&[Fill], &[F32, I8, I32], Q8).constants(&[0]),
    Entry::new(&[ZerosLike], &[F32, I32, I64], &[]),
    Entry::any(&[Shape]).limit(|u| when(u.result_dtype()? != I32, "gives only int32 sizes")),
    Entry::new(&[BroadcastArgs], &[I32, I64], &[]),
    Entry::any(&[If, While, CallOnce, VarHandle, ReadVariable, AssignVariable]),
];

fn limit(u: &Usage) -> Option<Limit> {
    if u.rank() > MOST_AXES && u.op.code != Reshape {
        return Some(Limit::Rank(MOST_AXES));
    }
    let is_known = |dtype| COPIED.contains(&dtype) || matches!(dtype, Resource | I4);
    if let Some(dtype) = u
        .tensors()
        .map(|value| u.graph.dtype(value))
        .find(|&dtype| !is_known(dtype))
    {
        return Some(Limit::DType(dtype));
    }
    let has_empty_tensor = u
        .activations()
        .any(|value| u.graph.ty(value).count() == Some(0));
    when(has_empty_tensor, "takes no empty tensor")
}

fn layer(u: &Usage) -> Option<Limit> {
    let is_plain_weights = u.has_quantized_data() && u.dtype(1)? != I8 && u.dtype(1)? != I4;
    when(is_plain_weights, "needs int8 or int4 weights").or(when(
        u.dtype(1)? == I4 && u.graph.dtype(u.data()?) != I8,
        "takes int4 weights only beside int8",
    ))
}

/// The kernel trusts the option, where LiteRT works it out from the shapes.
fn depthwise(u: &Usage) -> Option<Limit> {
    let channels = u.sizes(0).last()?.checked_mul(u.attr(DEPTH_MULTIPLIER))?;
    when(
        channels != *u.sizes(1).last()?,
        "needs the depth multiplier that the shapes imply",
    )
}

fn dense(u: &Usage) -> Option<Limit> {
    when(
        u.dtype(1)? == I4 && u.quantization(1)?.is_per_channel(),
        "takes one scale for int4 weights",
    )
}

fn product(u: &Usage) -> Option<Limit> {
    when(
        u.dtype(0) != u.dtype(1) || u.dtype(0) != u.result_dtype(),
        "needs one dtype throughout",
    )
}

fn recurrent(u: &Usage) -> Option<Limit> {
    let roles = Roles::of(u.op);
    let has_role = |operand| {
        roles.input == Some(operand)
            || [&roles.weights, &roles.biases, &roles.states]
                .iter()
                .any(|own| own.contains(&operand))
    };
    let is_plain = u.op.inputs.len() == lstm::OPERANDS
        && (0..lstm::OPERANDS).all(|operand| u.operand(operand).is_some() == has_role(operand));
    when(
        !is_plain,
        "has no peepholes, projection, normalization or coupled gates",
    )
    .or(when(
        u.attr(FUSED_ACTIVATION_FUNCTION) != Activation::Tanh,
        "has only tanh as its activation",
    ))
}

fn quantize(u: &Usage) -> Option<Limit> {
    let is_taken = matches!(
        (u.dtype(0)?, u.result_dtype()?),
        (F32, I8 | I16) | (I16, I8 | I16 | I32) | (I8, I8 | U8 | I16 | I32) | (U8, I8)
    );
    when(!is_taken, "cannot convert between these dtypes")
}

fn keeps_scale(u: &Usage) -> Option<Limit> {
    let result = u
        .graph
        .quantization(u.result()?)
        .map(|parameters| &**parameters);
    (u.has_quantized_data() && u.quantization(0) != result).then_some(Limit::Rescaling)
}

/// RELU6 counts them in 32 bits.
fn steps_to_six(u: &Usage) -> Option<Limit> {
    let scale = *u.graph.quantization(u.result()?)?.scales.first()?;
    when(
        6.0 / scale >= (1 << 30) as f32,
        "cannot take so fine a scale",
    )
}

fn int8_scale(u: &Usage) -> Option<f32> {
    let quantization = u.quantization(0).filter(|_| u.dtype(0) == Some(I8))?;
    quantization.scales.first().copied()
}

fn softmax(u: &Usage) -> Option<Limit> {
    let beta = if u.op.code == Softmax {
        u.attr(BETA)
    } else {
        1.0
    };
    let is_too_fine = int8_scale(u)? * beta < LEAST_EXPONENT_SCALE;
    let row = *u.sizes(0).last()?;
    let may_abort = u.op.code == Softmax && u.result_dtype()? == I8;

    when(is_too_fine, "cannot take so fine a scale")
        .or(when(
            row >= LEAST_OVERFLOWING_ROW,
            "overflows on int8 rows of 4,096 or more",
        ))
        .or(when(
            may_abort && row >= LEAST_ABORTING_ROW,
            "may abort on int8 rows of 512 or more",
        ))
}

fn sigmoid(u: &Usage) -> Option<Limit> {
    let scales = LEAST_EXPONENT_SCALE..LEAST_SATURATING_SCALE;
    when(
        !scales.contains(&int8_scale(u)?),
        "is wrong for so fine or so coarse a scale",
    )
}

fn mean(u: &Usage) -> Option<Limit> {
    when(
        u.dtype(0)? == F32 && u.ints(1).len() > MOST_MEAN_AXES,
        "averages floats over at most 4 axes",
    )
}

fn one_scale_for_operands(u: &Usage) -> Option<Limit> {
    let differs = |operand| u.quantization(operand) != u.quantization(0);
    when(
        (1..u.op.inputs.len()).any(differs),
        "needs one scale and zero point for its operands",
    )
}

fn hard_swish(u: &Usage) -> Option<Limit> {
    let operand_scale = *u.quantization(0)?.scales.first()?;
    let result_scale = *u.graph.quantization(u.result()?)?.scales.first()?;
    when(
        operand_scale >= 128.0 * result_scale,
        "needs a result's scale above 1/128 of its operand's",
    )
}

fn no_negative_axes(u: &Usage) -> Option<Limit> {
    when(
        u.ints(1).iter().any(|&axis| axis < 0),
        "takes no negative axes",
    )
}

fn strided(u: &Usage) -> Option<Limit> {
    let is_spelled_out =
        u.attr(ELLIPSIS_MASK) | u.attr(NEW_AXIS_MASK) == 0 && u.ints(1).len() == u.sizes(0).len();
    when(
        !is_spelled_out || u.attr(OFFSET),
        "needs one plain range or index for each axis",
    )
}

fn gather_nd(u: &Usage) -> Option<Limit> {
    when(*u.sizes(1).last()? > 5, "takes at most 5 coordinates")
}

/// The kernel never sets the value that it pads with.
fn blocks(u: &Usage) -> Option<Limit> {
    when(
        u.op.code == SpaceToBatchNd && u.ints(2).iter().any(|&amount| amount != 0),
        "does not pad",
    )
}

/// The kernel aborts unless its multipliers, which are the scales, lie below one.
fn coarse_comparison(u: &Usage) -> Option<Limit> {
    let mut scales = (0..2).filter_map(|operand| u.quantization(operand)?.scales.first().copied());
    when(
        u.has_quantized_data() && scales.any(|scale| scale >= 1.0),
        "compares only at scales below one",
    )
}
