//! What the runtime's GPU delegate takes. It computes in floats, also for an int8 model, and leaves other ops to the CPU.

use super::table::{Entry, Table, when};
use super::{Device, Usage};
use crate::ir::DETECTION;
use crate::ops::Limit;
use crate::schema::Code::{self, *};
use crate::schema::MirrorPadMode;
use crate::schema::keys::*;
use crate::tensor::DType::*;

pub static DEVICE: Device = Device {
    flag: "gpu",
    title: "the GPU delegate",
    kernels: Table(KERNELS),
    custom_ops: &[
        "Convolution2DTransposeBias",
        "MaxPoolingWithArgmax2D",
        "MaxUnpooling2D",
        "Resampler",
        // It runs on the CPU, after all that the delegate does.
        DETECTION,
    ],
    custom_limit,
    limit,
    has_floats: true,
    has_int16: false,
    has_compressed_weights: true,
    has_loops: false,
    has_signatures: true,
    reads_stored_sizes: false,
};

const MOST_AXES: usize = 4;
const NO_CONSTANT_INPUT: &str = "takes no constant input";

const fn kernel(codes: &'static [Code]) -> Entry {
    Entry::new(codes, &[F32, F16], &[I8, U8])
}

const KERNELS: &[Entry] = &[
    kernel(&[Conv2d])
        .hybrid()
        .constants(&[2])
        .max_version(6)
        .limit(|u| computed_data(u).or(grouped(u))),
    kernel(&[DepthwiseConv2d])
        .hybrid()
        .constants(&[2])
        .max_version(6)
        .limit(computed_data),
    kernel(&[TransposeConv])
        .hybrid()
        .constants(&[0, 3])
        .max_version(3)
        .limit(|u| when(!u.is_computed(2), NO_CONSTANT_INPUT)),
    kernel(&[FullyConnected])
        .hybrid()
        .max_version(9)
        .limit(computed_data),
    kernel(&[BatchMatmul]).limit(product),
    kernel(&[
        AveragePool2d,
        MaxPool2d,
        Relu,
        Relu6,
        ReluN1To1,
        Relu0To1,
        LeakyRelu,
    ])
    .max_version(2),
    kernel(&[
        Abs, Cos, Elu, Exp, Floor, Gelu, Log, Logistic, Neg, Rsqrt, Sign, Sin, Sqrt, Square, Tanh,
    ])
    .max_version(2),
    kernel(&[
        Add,
        Sub,
        Div,
        FloorDiv,
        FloorMod,
        Maximum,
        Minimum,
        Pow,
        SquaredDifference,
    ])
    .max_version(2)
    .limit(pair),
    kernel(&[Mul]).max_version(3).limit(pair),
    kernel(&[AddN]).limit(|u| when(u.op.inputs.len() != 2, "adds only two tensors")),
    kernel(&[Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual])
        .max_version(2)
        .limit(pair)
        .neighbours(comparison),
    Entry::new(&[LogicalAnd], &[Bool], &[]).limit(pair),
    kernel(&[Select, SelectV2]).max_version(1).limit(select),
    Entry::new(&[Cast], &[F32, I32, Bool], &[])
        .limit(cast)
        .neighbours(cast_of_mask),
    kernel(&[Prelu])
        .constants(&[1])
        .max_version(1)
        .limit(slopes),
    kernel(&[HardSwish, Pack, Unpack]),
    kernel(&[Softmax])
        .max_version(2)
        .limit(|u| when(u.attr(BETA) != 1.0, "needs a beta of 1")),
    kernel(&[Mean, Sum, ReduceMax, ReduceMin, ReduceProd, Tile]).settings(&[1]),
    Entry::new(&[Cumsum], &[F32, F16], &[])
        .settings(&[1])
        .limit(|u| {
            when(
                u.attr(EXCLUSIVE) || u.attr(REVERSE),
                "is neither exclusive nor reversed",
            )
        }),
    kernel(&[Reshape]).constants(&[1]),
    kernel(&[Transpose])
        .ranks(2, MOST_AXES)
        .settings(&[1])
        .max_version(4),
    kernel(&[Concatenation]).max_version(2),
    kernel(&[Split]).settings(&[0]),
    kernel(&[SplitV]).settings(&[1, 2]),
    kernel(&[Slice])
        .ranks(3, MOST_AXES)
        .settings(&[1, 2])
        .max_version(2),
    kernel(&[StridedSlice])
        .ranks(3, MOST_AXES)
        .settings(&[1, 2, 3])
        .max_version(4)
        .limit(strided),
    kernel(&[Pad])
        .ranks(3, MOST_AXES)
        .settings(&[1])
        .max_version(2),
    kernel(&[MirrorPad])
        .ranks(3, MOST_AXES)
        .settings(&[1])
        .max_version(2)
        .limit(mirror),
    kernel(&[Gather])
        .int32_operands(&[1])
        .max_version(1)
        .limit(gather),
    kernel(&[SpaceToDepth, DepthToSpace])
        .limit(|u| when(u.attr(BLOCK_SIZE) < 2, "needs blocks of 2 or more")),
    kernel(&[ResizeBilinear, ResizeNearestNeighbor])
        .settings(&[1])
        .max_version(3),
    Entry::new(&[OneHot], &[F32], &[])
        .constants(&[1, 2, 3])
        .int32_operands(&[0])
        .limit(one_hot),
    kernel(&[Quantize]).max_version(2),
    kernel(&[Dequantize]).max_version(3),
    kernel(&[Lstm]).hybrid().max_version(4),
    Entry::any(&[Densify]),
];

fn limit(u: &Usage) -> Option<Limit> {
    if u.rank() > MOST_AXES {
        return Some(Limit::Rank(MOST_AXES));
    }
    let types: Vec<_> = u.activations().map(|value| u.graph.ty(value)).collect();
    if let Some(ty) = types.iter().find(|ty| matches!(ty.dtype, I16 | I64)) {
        return Some(Limit::DType(ty.dtype));
    }
    if types.iter().any(|ty| ty.rank() == Some(0)) {
        return Some(Limit::LeastRank(1));
    }
    when(
        types.iter().any(|ty| ty.count() == Some(0)),
        "takes no empty tensor",
    )
}

/// The delegate takes these only on floats. MediaPipe's MaxUnpooling2D has its indices in floats too, so the one with
/// int32 indices is another op, which only the app has.
fn custom_limit(u: &Usage) -> Option<Limit> {
    let is_real = |value| matches!(u.graph.dtype(value), F32 | F16) || u.is_quantized(value);
    let is_taken = u.op.name() == DETECTION || u.activations().all(is_real);
    (!is_taken).then_some(Limit::Unregistered)
}

fn grouped(u: &Usage) -> Option<Limit> {
    when(
        u.is_computed(1) && u.sizes(0).last() != u.sizes(1).last(),
        "needs constant weights for groups",
    )
}

fn computed_data(u: &Usage) -> Option<Limit> {
    when(!u.is_computed(0), NO_CONSTANT_INPUT)
}

fn gather(u: &Usage) -> Option<Limit> {
    when(u.sizes(1).len() != 1, "needs a vector of indices").or(computed_data(u))
}

/// The delegate does not read the options that transpose.
fn product(u: &Usage) -> Option<Limit> {
    let fits = if u.is_computed(1) {
        u.sizes(0)
            .iter()
            .rev()
            .skip(2)
            .eq(u.sizes(1).iter().rev().skip(2))
    } else {
        u.sizes(1).len() == 2
    };
    when(u.attr(ADJ_X) || u.attr(ADJ_Y), "does not transpose")
        .or(computed_data(u))
        .or(when(
            !fits,
            "needs a constant matrix, or two computed stacks of one size",
        ))
}

/// Axes are matched by the delegate's own layout, which agrees with broadcasting only where the ranks are equal.
fn pair(u: &Usage) -> Option<Limit> {
    let rank = u.result_sizes().len();
    let fits = |index| {
        u.sizes(index).len() == rank || (!u.is_computed(index) && u.sizes(index).len() <= 1)
    };
    when(!fits(0) || !fits(1), "needs operands of one rank")
}

fn comparison(u: &Usage) -> Option<Limit> {
    let readers: Vec<_> = u
        .graph
        .users(u.result()?)
        .map(|user| u.graph.op(user))
        .collect();
    let gives_floats = |op| matches!(Usage::of(u.graph, op).result_dtype(), Some(F32 | F16));
    let is_taken = matches!(&readers[..], [op] if matches!(op.code, Cast | Select | SelectV2) && gives_floats(op));
    when(
        !is_taken,
        "must feed exactly one CAST or SELECT that gives floats",
    )
}

fn select(u: &Usage) -> Option<Limit> {
    let fits = |index| {
        u.sizes(index) == u.result_sizes() || (!u.is_computed(index) && u.sizes(index).is_empty())
    };
    let is_matrix = |index| u.is_computed(index) && u.sizes(index).len() == 2;
    (is_matrix(1) || is_matrix(2))
        .then_some(Limit::LeastRank(3))
        .or(when(!fits(1) || !fits(2), "does not broadcast its choices"))
        .or(when(!u.is_computed(0), "takes no constant condition"))
}

fn cast(u: &Usage) -> Option<Limit> {
    let is_taken = matches!(
        (u.dtype(0)?, u.result_dtype()?),
        (Bool | I32, F32) | (F32, Bool | I32)
    );
    when(!is_taken, "cannot cast between these dtypes")
}

fn cast_of_mask(u: &Usage) -> Option<Limit> {
    let mask = u.operand(0).filter(|&input| u.graph.dtype(input) == Bool)?;
    let result = u.result()?;
    let is_inner = u.graph.producer(mask).is_some() && !u.graph.outputs().contains(&result);
    let is_link = u.graph.users(mask).len() == 1 && u.graph.users(result).len() == 1;
    when(
        !is_inner || !is_link,
        "casts bool only between one op and another",
    )
}

fn slopes(u: &Usage) -> Option<Limit> {
    let x = u.sizes(0);
    let slopes = u.sizes(1);
    let per_channel =
        slopes.last() == x.last() && slopes.iter().rev().skip(1).all(|&size| size == 1);
    let per_element = x.len() == 4 && slopes == x[1..];
    when(
        !per_channel && !per_element,
        "takes a slope for each channel or each element",
    )
}

fn strided(u: &Usage) -> Option<Limit> {
    let masks = u.attr(ELLIPSIS_MASK) | u.attr(NEW_AXIS_MASK) | u.attr(SHRINK_AXIS_MASK);
    when(
        masks != 0 || u.ints(1).len() != u.sizes(0).len(),
        "needs one plain range for each axis",
    )
    .or(when(
        u.ints(3).iter().any(|&stride| stride < 0),
        "does not reverse",
    ))
}

fn mirror(u: &Usage) -> Option<Limit> {
    when(
        u.attr(MODE) != MirrorPadMode::Reflect,
        "does not repeat the edge",
    )
}

fn one_hot(u: &Usage) -> Option<Limit> {
    let is_row = u.sizes(0).iter().rev().skip(1).all(|&size| size == 1);
    when(
        u.attr(AXIS) != -1 || !is_row,
        "takes only one row of indices, and adds the last axis",
    )
}
