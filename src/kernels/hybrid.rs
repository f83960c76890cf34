//! The kernels that take integer weights beside float activations.

use super::Usage;
use crate::ops::Roles;
use crate::schema::Code::*;
use crate::schema::keys::ADJ_Y;
use crate::tensor::DType;

/// With fewer rows, the dense kernel takes the scales of blocks for those of channels.
const LEAST_ROWS_IN_BLOCKS: i64 = 4;

/// How many weights share a scale.
#[derive(Clone, Copy, PartialEq)]
enum Scales {
    PerTensor,
    PerChannel,
    PerBlock,
}

/// The op version for an op's weights as they are stored, or `None` if no kernel takes them.
pub fn version(usage: &Usage) -> Option<u32> {
    let operand = Roles::of(usage.op).weights.start;
    let quantization = usage.quantization(operand)?;
    let scales = match quantization.block_size {
        Some(_) => Scales::PerBlock,
        None if quantization.is_per_channel() => Scales::PerChannel,
        None => Scales::PerTensor,
    };
    match usage.dtype(operand)? {
        DType::I8 => int8_version(usage, scales),
        DType::I4 => int4_version(usage, scales, &usage.sizes(operand)),
        _ => None,
    }
}

fn int8_version(usage: &Usage, scales: Scales) -> Option<u32> {
    Some(match (usage.op.code, scales) {
        (_, Scales::PerBlock) => return None,
        (Conv2d, _) if has_groups(usage) => return None,
        (Conv2d, Scales::PerTensor) => 2,
        (Conv2d, Scales::PerChannel) => 5,
        (DepthwiseConv2d, Scales::PerChannel) => 6,
        (TransposeConv, _) => 2,
        (FullyConnected, Scales::PerTensor) => 9,
        (FullyConnected, Scales::PerChannel) => 12,
        (BatchMatmul, Scales::PerTensor) if is_one_plain_matrix(usage) => 4,
        (UnidirectionalSequenceLstm, Scales::PerTensor) => 3,
        (EmbeddingLookup, Scales::PerTensor) => 3,
        (EmbeddingLookup, Scales::PerChannel) => 4,
        _ => return None,
    })
}

fn int4_version(usage: &Usage, scales: Scales, sizes: &[i64]) -> Option<u32> {
    // Two weights share a byte, and the kernels want each row to start at one.
    let &[rows, .., row_length] = sizes else {
        return None;
    };
    let blocks_fit = sizes.len() == 2 && rows >= LEAST_ROWS_IN_BLOCKS;
    if row_length % 2 != 0 || (scales == Scales::PerBlock && !blocks_fit) {
        return None;
    }
    // No version stands for blocks. The newest ones make a runtime that would misread them refuse the file.
    Some(match (usage.op.code, scales) {
        (FullyConnected, Scales::PerBlock) => 14,
        (FullyConnected, _) => 12,
        (Conv2d, _) if !has_groups(usage) => 7,
        (EmbeddingLookup, Scales::PerBlock) => 5,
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
