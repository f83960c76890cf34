//! What evaluating an op costs, in the units of a job's budget.

use super::detection::{BOXES, MAX_OUTPUT_SIZE};
use super::{Class, Roles, known_row};
use crate::ir::Attrs;
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, FILTER_HEIGHT, FILTER_WIDTH};
use crate::tensor::{DType, Tensor};

// A step is about a microsecond.
const ELEMENTS_PER_STEP: u64 = 1 << 10;
/// For an op on anything but float32, whose evaluator is not vectorized.
const WIDENED_ELEMENTS_PER_STEP: u64 = 1 << 7;
const MULTIPLY_ADDS_PER_STEP: u64 = 1 << 16;
/// What takes as long as the overlap of two boxes.
const MULTIPLY_ADDS_PER_OVERLAP: u64 = 1 << 8;

/// An evaluator may hold three copies of an element. It widens all but float32 to 8 bytes, or to 16.
const FLOAT_SCRATCH_BYTES: u64 = 12;
const WIDENED_SCRATCH_BYTES: u64 = 24;
const LARGEST_SCRATCH_BYTES: u64 = 48;
/// A smaller operand holds sizes or axes, and says nothing of how the op computes.
const LEAST_DATA_ELEMENTS: usize = 64;

/// What the operands tell of an op's cost.
pub struct Work {
    read_elements: u64,
    /// Those that may be copied: no weights, and no table that only some are picked from.
    copied_elements: u64,
    /// What a copied element of any operand may take.
    scratch_bytes: u64,
    /// Multiply-adds for each element of the result, and those that do not depend on it.
    depth: u64,
    multiply_adds: u64,
}

impl Work {
    pub fn of<'a>(
        code: Code,
        attrs: &Attrs,
        operands: impl Iterator<Item = Option<&'a Tensor>>,
    ) -> Work {
        let operands: smallvec::SmallVec<[_; 4]> = operands.collect();
        let shape = |index: usize| {
            operands
                .get(index)
                .copied()
                .flatten()
                .map_or(&[][..], Tensor::shape)
        };
        let count = |index: usize| shape(index).iter().product::<usize>() as u64;
        let from_last = |index: usize, steps: usize| {
            shape(index)
                .iter()
                .rev()
                .nth(steps)
                .map_or(1, |&extent| extent.max(1) as u64)
        };
        let first = |index: usize| {
            shape(index)
                .first()
                .map_or(1, |&extent| extent.max(1) as u64)
        };

        let row = known_row(code);
        let roles = row.map_or(&Roles::NONE, |row| &row.roles);
        let weights = roles.weights.start;
        let depth = match code {
            Code::Conv2d | Code::FullyConnected => count(weights) / first(weights),
            Code::Conv3d | Code::DepthwiseConv2d => count(weights) / from_last(weights, 0),
            Code::BatchMatmul => from_last(0, attrs.get(ADJ_X).into()),
            Code::AveragePool2d | Code::MaxPool2d | Code::L2Pool2d => {
                let window = attrs
                    .get(FILTER_HEIGHT)
                    .saturating_mul(attrs.get(FILTER_WIDTH));
                window.unsigned_abs().min(from_last(0, 1) * from_last(0, 2))
            }
            _ => 0,
        };
        let multiply_adds = match (code, roles.input) {
            // These apply all their weights at each position of their input.
            (
                Code::TransposeConv | Code::Conv3dTranspose | Code::UnidirectionalSequenceLstm,
                Some(input),
            ) => {
                let positions = count(input) / from_last(input, 0);
                positions.saturating_mul(roles.weights.clone().map(count).sum())
            }
            // Each box may be compared with every chosen one.
            (Code::NonMaxSuppressionV4 | Code::NonMaxSuppressionV5, _) => {
                let limit = operands.get(MAX_OUTPUT_SIZE).copied().flatten();
                let most_chosen = limit.and_then(|limit| limit.splat_element()?.uniform_value());
                let chosen = first(BOXES).min(most_chosen.unwrap_or(0.0) as u64);
                (first(BOXES) * chosen).saturating_mul(MULTIPLY_ADDS_PER_OVERLAP)
            }
            _ => 0,
        };

        let reads_all = row.is_some_and(|row| row.class == Class::Other)
            && !matches!(code, Code::Shape | Code::Rank | Code::EmbeddingLookup);
        let read_elements = if reads_all {
            (0..operands.len()).map(count).sum()
        } else {
            0
        };
        let is_picked_from = |index: &usize| {
            row.is_some_and(|row| {
                matches!(row.class, Class::View | Class::Move) && row.data.contains(index)
            }) || matches!(code, Code::Shape | Code::Rank)
                || (code == Code::EmbeddingLookup && *index > 0)
        };
        let copied = (0..operands.len())
            .filter(|index| !roles.weights.contains(index) && !is_picked_from(index));
        let data = operands
            .iter()
            .flatten()
            .filter(|operand| operand.len() >= LEAST_DATA_ELEMENTS);
        Work {
            copied_elements: copied.map(count).sum(),
            scratch_bytes: data
                .map(|operand| scratch_bytes(operand.dtype()))
                .max()
                .unwrap_or(0),
            read_elements,
            depth,
            multiply_adds,
        }
    }

    /// The most memory that the op takes while it writes `written` elements of `dtype`.
    pub fn scratch(&self, written: u64, dtype: DType) -> u64 {
        let elements = self.copied_elements.saturating_add(written);
        elements.saturating_mul(self.scratch_bytes.max(scratch_bytes(dtype)))
    }

    /// The steps beyond the one that every op takes, if it writes `written` elements.
    pub fn steps(&self, written: u64) -> u64 {
        let multiply_adds = self
            .depth
            .saturating_mul(written)
            .saturating_add(self.multiply_adds);
        let mut element_steps = (self.read_elements + written) / ELEMENTS_PER_STEP;
        if self.scratch_bytes > FLOAT_SCRATCH_BYTES {
            element_steps =
                element_steps.max((self.copied_elements + written) / WIDENED_ELEMENTS_PER_STEP);
        }
        element_steps + multiply_adds / MULTIPLY_ADDS_PER_STEP
    }
}

fn scratch_bytes(dtype: DType) -> u64 {
    match dtype {
        DType::F32 => FLOAT_SCRATCH_BYTES,
        DType::String | DType::C64 | DType::C128 => LARGEST_SCRATCH_BYTES,
        _ => WIDENED_SCRATCH_BYTES,
    }
}
