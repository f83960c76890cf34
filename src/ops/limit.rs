//! The ways in which an op can exceed what a kernel takes, on the newest runtime or on any other platform.

use crate::tensor::DType;

/// Why a kernel cannot run an op as it stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// The op exists only inside tf2lite.
    Internal,
    /// The platform has no kernel for the op.
    Absent,
    /// A custom op that the platform does not come with.
    Unregistered,
    /// The kernel does not take plain data of this dtype.
    DType(DType),
    /// The kernel does not take quantized data of this dtype.
    Quantized(DType),
    /// The kernel does not take these quantized weights beside floats.
    Hybrid,
    /// This operand must be int32.
    IndexType(usize),
    /// This operand must be constant.
    Computed(usize),
    /// Every size must be known before the model runs.
    OpenShape,
    /// The highest rank that the kernel takes.
    Rank(usize),
    /// The lowest.
    LeastRank(usize),
    /// The result must have the scale and zero point of the operand.
    Rescaling,
    /// SAME padding, with a stride so long that the last pixels are skipped.
    SkippingWindow,
    /// The op needs this version, which came with a later release.
    TooNew(u32),
    /// The highest op version that the device takes.
    Version(u32),
    /// Completes the sentence "The kernel ...".
    Other(&'static str),
}
