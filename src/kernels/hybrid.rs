//! The kernels that take integer weights beside float activations.

use super::Usage;
use crate::ops::Roles;
use crate::schema::Code::*;
use crate::schema::keys::ADJ_Y;
use crate::tensor::DType;

/// The version of FULLY_CONNECTED that a file with blocks states.
pub const DENSE_WITH_BLOCKS: u32 = 14;
/// With fewer rows, the dense kernel takes the scales of blocks for those of channels.
const LEAST_ROWS_IN_BLOCKS: i64 = 4;

/// How many weights share a scale.
#[derive(Clone, Copy, PartialEq)]
enum ScaleFor {
    Tensor,
    Channel,
    Block,
}

/// The op version for an op's weights as they are stored, or `None` if no kernel takes them.
pub fn version(usage: &Usage) -> Option<u32> {
    let operand = Roles::of(usage.op).weights.start;
    let quantization = usage.quantization(operand)?;
    let scales = match quantization.block_size {
        Some(_) => ScaleFor::Block,
        None if quantization.is_per_channel() => ScaleFor::Channel,
        None => ScaleFor::Tensor,
    };
    match usage.dtype(operand)? {
        DType::I8 => int8_version(usage, scales),
        DType::I4 => int4_version(usage, scales, &usage.sizes(operand)),
        _ => None,
    }
}

fn int8_version(usage: &Usage, scales: ScaleFor) -> Option<u32> {
    Some(match (usage.op.code, scales) {
        (_, ScaleFor::Block) => return None,
        (Conv2d, _) if has_groups(usage) => return None,
        (Conv2d, ScaleFor::Tensor) => 2,
        (Conv2d, ScaleFor::Channel) => 5,
        (DepthwiseConv2d, ScaleFor::Channel) => 6,
        (TransposeConv, _) => 2,
        (FullyConnected, ScaleFor::Tensor) => 9,
        (FullyConnected, ScaleFor::Channel) => 12,
        (BatchMatmul, ScaleFor::Tensor) if is_one_plain_matrix(usage) => 4,
        (UnidirectionalSequenceLstm, ScaleFor::Tensor) => 3,
        (EmbeddingLookup, ScaleFor::Tensor) => 3,
        (EmbeddingLookup, ScaleFor::Channel) => 4,
        _ => return None,
    })
}

fn int4_version(usage: &Usage, scales: ScaleFor, sizes: &[i64]) -> Option<u32> {
    // Two weights share a byte, and the kernels want each row to start at one.
    let &[rows, .., row_length] = sizes else {
        return None;
    };
    let blocks_fit = sizes.len() == 2 && rows >= LEAST_ROWS_IN_BLOCKS;
    if row_length % 2 != 0 || (scales == ScaleFor::Block && !blocks_fit) {
        return None;
    }
    // No version stands for blocks. The newest ones make a runtime that would misread them refuse the file.
    Some(match (usage.op.code, scales) {
        (FullyConnected, ScaleFor::Block) => DENSE_WITH_BLOCKS,
        (FullyConnected, _) => 12,
        (Conv2d, _) if !has_groups(usage) => 7,
        (EmbeddingLookup, ScaleFor::Block) => 5,
        (EmbeddingLookup, _) => 4,
        _ => return None,
    })
}

/// An input whose depth is open is taken to have none.
fn has_groups(usage: &Usage) -> bool {
    let input_depth = usage.sizes(0).last().copied().unwrap_or(-1);
    input_depth >= 0 && usage.sizes(1).last() != Some(&input_depth)
}

/// The kernel gives wrong results for a stack of matrices.
fn is_one_plain_matrix(usage: &Usage) -> bool {
    !usage.attr(ADJ_Y) && usage.sizes(1).iter().rev().skip(2).all(|&size| size == 1)
}
