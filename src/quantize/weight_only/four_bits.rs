//! int4 weights, for the kernels that take them beside float activations: dense layers, convolutions and embeddings.

use super::{Compressor, LEAST_INTEGER_ELEMENTS, float_constant, pinned, replace, stored_constant};
use crate::ir::{Graph, Module, Op, OpId};
use crate::ops::{self, Builder, Site};
use crate::quantize::tables::Lookup;
use crate::quantize::{label, places, unquoted, weights};
use crate::schema::keys::{ASYMMETRIC_QUANTIZE_INPUTS, FUSED_ACTIVATION_FUNCTION};
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::Result;

/// With fewer outputs, the dense kernel takes the scales of blocks for those of channels.
const LEAST_UNITS_IN_BLOCKS: usize = 4;

impl Compressor<'_> {
    /// Returns whether the op changed.
    pub(super) fn make_four_bits(&self, b: &mut Builder, id: OpId, op: &Op) -> Result<bool> {
        let operand = match op.code {
            Code::FullyConnected | Code::EmbeddingLookup => 1,
            // The hybrid kernel has no groups.
            Code::Conv2d if ops::row(op.code)?.needed_version(&Site::of(b, op)) == 1 => 1,
            Code::Gather if Lookup::of(b, op).is_some() => 0,
            _ => return Ok(false),
        };
        let Some(real) = float_constant(b, op.inputs[operand], LEAST_INTEGER_ELEMENTS) else {
            return Ok(false);
        };
        let Some(by) = self.four_bit_scales(op, &real) else {
            return Ok(false);
        };
        let (is_in_blocks, mut inputs) = (by.block_size.is_some(), op.inputs.clone());
        inputs[operand] = stored_constant(b, &real, by, DType::I4);
        // No version stands for blocks. The newest ones make a runtime that would misread them refuse the file.
        match op.code {
            Code::FullyConnected => {
                b.set_inputs(id, &inputs);
                b.set_attrs(
                    id,
                    pinned(&op.attrs, if is_in_blocks { 14 } else { 12 })
                        .with(ASYMMETRIC_QUANTIZE_INPUTS, true),
                );
                if is_in_blocks {
                    unfuse_activation(b, id)?;
                }
            }
            Code::Conv2d => {
                b.set_inputs(id, &inputs);
                b.set_attrs(id, pinned(&op.attrs, 7));
            }
            _ => {
                let ty = b.ty(op.output()).clone();
                let lookup = Lookup {
                    table: inputs[operand],
                    indices: inputs[1 - operand],
                };
                let rows = lookup.emit(b, ty, if is_in_blocks { 5 } else { 4 })?;
                replace(b, id, rows);
            }
        }
        Ok(true)
    }

    fn four_bit_scales(&self, op: &Op, real: &Tensor) -> Option<Quantization> {
        // Two values share a byte, and the kernels want each row to start at one.
        real.shape()
            .last()
            .filter(|last| real.rank() > 1 && last.is_multiple_of(2))?;
        let takes_blocks = real.rank() == 2 && real.shape()[0] >= LEAST_UNITS_IN_BLOCKS;
        let blocks = self
            .settings
            .block_size
            .filter(|_| takes_blocks)
            .and_then(|size| weights::in_blocks(real, size));
        blocks.or_else(|| {
            weights::symmetric(
                real,
                Some(0).filter(|_| !self.settings.is_per_tensor(op)),
                DType::I4,
            )
        })
    }
}

/// The built-in kernel for blocks leaves out a fused activation.
fn unfuse_activation(b: &mut Builder, id: OpId) -> Result<()> {
    let op = b.op(id).clone();
    let activation = match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
        Activation::Relu => Code::Relu,
        Activation::Relu6 => Code::Relu6,
        Activation::ReluN1To1 => Code::ReluN1To1,
        Activation::Tanh => Code::Tanh,
        _ => return Ok(()),
    };
    let (attrs, facts) = (
        op.attrs.clone().without(FUSED_ACTIVATION_FUNCTION),
        vec![b.fact(op.output()).clone()],
    );
    let linear = b.insert(id, op.code, &op.inputs, attrs, facts, op.origin.clone());
    let linear = b.op(linear).output();
    b.apply(activation, &[linear])
        .map(|result| replace(b, id, result))
}

/// A warning that names the dense layers and embeddings whose weights are not in blocks.
pub fn without_blocks(module: &Module, size: usize) -> Option<String> {
    let lacks = |graph: &Graph, op: &Op| {
        let stored = op
            .inputs
            .get(1)
            .and_then(|&weights| graph.quantization(weights));
        matches!(op.code, Code::FullyConnected | Code::EmbeddingLookup)
            && stored.is_some_and(|by| by.block_size.is_none())
    };
    let labels: Vec<_> = places(module)
        .filter(|(_, graph, op)| lacks(graph, op))
        .map(|(.., op)| label(op))
        .collect();
    (!labels.is_empty()).then(|| {
        format!(
            "these ops have a scale per channel, since blocks of {size} do not fit their weights: {}",
            unquoted(&labels)
        )
    })
}

pub fn slow_convolutions(module: &Module) -> Option<String> {
    let is_int4 = |graph: &Graph, op: &Op| {
        op.inputs
            .get(1)
            .is_some_and(|&weights| graph.dtype(weights) == DType::I4)
    };
    places(module).any(|(_, graph, op)| op.code == Code::Conv2d && is_int4(graph, op)).then(|| {
        "XNNPACK leaves int4 convolutions to the slower built-in kernel, and they can cost much accuracy: \
         check with verify --data, or use --quantize dynamic"
            .into()
    })
}
