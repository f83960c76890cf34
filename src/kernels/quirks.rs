//! Faults of a runtime that tf2lite steers around by adding or moving ops.
//!
//! `converter-tests/differential/test_quirks.py` shows each on the real runtime, so that it fails when a fault is gone.

use super::{Platform, Release};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    /// An op that works in place overwrites a tensor that lies behind a view and is still to be read.
    OverwritesBehindViews,
    /// IF and WHILE prepare a graph that they do not run, and fail on shapes that it would never see.
    PreparesIdleGraphs,
    /// Before LiteRT 2.4, the built-in dense kernel for blocks of weights leaves out a fused activation. No op version tells.
    BlocksSkipActivation,
    /// XNNPACK makes a lookup table of an int8 op with one constant number, and forgets the axes that it adds.
    LookupTableDropsAxes,
    /// XNNPACK gets a matrix product wrong if both factors are the result of one TRANSPOSE.
    SquaresTransposeWrongly,
    /// With an empty operand, XNNPACK fails in a matrix product and gives a convolution, a pool or a move between depth and
    /// space a wrong shape. Of the built-in kernels, a softmax of no elements crashes, and an integer SUM of none
    /// leaves its result as it was.
    FailsOnEmptyOperands,
    /// XNNPACK overflows as it sums int8 along the last axes, if they have many elements.
    LongRowSumsOverflow,
    /// Resizing an input takes XNNPACK's changes back, wrongly around loops, branches and float16 tensors.
    ResizeBreaksXnnpack,
}

impl Platform {
    /// A device's files count as running on a CPU too: they are tested on one, and apps fall back on one.
    pub fn has_quirk(&self, quirk: Quirk) -> bool {
        match quirk {
            Quirk::OverwritesBehindViews
            | Quirk::PreparesIdleGraphs
            | Quirk::BlocksSkipActivation
            | Quirk::SquaresTransposeWrongly
            | Quirk::FailsOnEmptyOperands
            | Quirk::LongRowSumsOverflow
            | Quirk::LookupTableDropsAxes => true,
            Quirk::ResizeBreaksXnnpack => self.release.is_some_and(Release::is_old),
        }
    }
}
