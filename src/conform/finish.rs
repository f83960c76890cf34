//! The last changes before quantizing: those that folding would undo.

use crate::ir::{Attrs, Graph, Module, Op, OpId, Value};
use crate::kernels::Platform;
use crate::ops::{self, Builder};
use crate::schema::Code;
use crate::tensor::Tensor;
use anyhow::Result;
use rustc_hash::FxHashMap;

/// A splat larger than this is filled at run time, not stored.
const MOST_SPLAT_BYTES: usize = 64 << 10;
/// The version from which FILL takes every dtype that its row lists.
const FULL_FILL_VERSION: u32 = 4;

pub fn finish(module: &mut Module, platform: &Platform) -> Result<()> {
    super::loops::prepare(module, platform)?;
    // A device either lacks FILL, or has more room for constants than for results.
    if platform.device.is_some() || !platform.has_version(Code::Fill, FULL_FILL_VERSION) {
        return Ok(());
    }
    for graph in &mut module.graphs {
        fill_large_splats(graph)?;
    }
    Ok(())
}

fn fill_large_splats(graph: &mut Graph) -> Result<()> {
    let mut filled = FxHashMap::default();
    let reads_one = |&id: &OpId| {
        graph
            .op(id)
            .inputs
            .iter()
            .any(|&input| large_constant(graph, input).is_some())
    };
    let readers: Vec<_> = graph
        .op_ids()
        .chain([OpId::RETURN])
        .filter(reads_one)
        .collect();
    for id in readers {
        let op = graph.op(id).clone();
        if needs_stored_operands(graph, &op) {
            continue;
        }
        let mut b = Builder::before(graph, id);
        for &input in &op.inputs {
            if !filled.contains_key(&input)
                && let Some(result) = fill(&mut b, input)?
            {
                filled.insert(input, result);
            }
        }
        if op.inputs.iter().any(|input| filled.contains_key(input)) {
            let inputs: Vec<_> = op
                .inputs
                .iter()
                .map(|input| *filled.get(input).unwrap_or(input))
                .collect();
            graph.set_inputs(id, &inputs);
        }
    }
    Ok(())
}

/// Delegates take a layer only if its weights are stored.
fn needs_stored_operands(graph: &Graph, op: &Op) -> bool {
    let is_delegated_layer = matches!(
        op.code,
        Code::Conv2d | Code::DepthwiseConv2d | Code::TransposeConv | Code::FullyConnected
    );
    is_delegated_layer || (op.code != Code::Return && !graph.is_ordinary(op))
}

fn large_constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    graph
        .as_constant(value)
        .filter(|tensor| tensor.byte_len() > MOST_SPLAT_BYTES)
}

/// A FILL that gives `value`, if that is a large splat.
fn fill(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    let Some(tensor) = large_constant(b, value) else {
        return Ok(None);
    };
    let is_fillable =
        ops::row(Code::Fill)?.dtypes.contains(&tensor.dtype()) && !b.ty(value).is_quantized();
    let Some(element) = tensor.splat_element().filter(|_| is_fillable) else {
        return Ok(None);
    };

    let operands = [b.shape(value)?, b.constant(element)];
    let ty = b.ty(value).clone();
    Ok(
        b.emit_declared(Code::Fill, &operands, Attrs::default(), vec![ty])?
            .pop(),
    )
}
