//! The last changes before writing: those that folding would undo.

use crate::ir::{Graph, Module, OpId, Value, attrs};
use crate::ops::{self, Builder};
use crate::schema::Code;
use crate::target::Platform;
use anyhow::Result;
use rustc_hash::FxHashMap;

/// A splat larger than this is filled at run time, not stored.
const MOST_SPLAT_BYTES: usize = 64 << 10;

pub fn finish(module: &mut Module, platform: &Platform) -> Result<()> {
    super::loops::prepare(module, platform)?;
    // A device either lacks FILL, or has more room for constants than for results.
    if platform.device.is_some() || !platform.has_version(Code::Fill, 4) {
        return Ok(());
    }
    module.graphs.iter_mut().try_for_each(fill_large_splats)
}

fn fill_large_splats(graph: &mut Graph) -> Result<()> {
    let mut filled = FxHashMap::default();
    for id in graph.op_ids().chain([OpId::RETURN]).collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        // Delegates take a layer only if its weights are stored.
        if op.is_pinned()
            || matches!(
                op.code,
                Code::Conv2d | Code::DepthwiseConv2d | Code::TransposeConv | Code::FullyConnected
            )
        {
            continue;
        }
        let mut b = Builder::before(graph, id);
        let mut inputs = op.inputs.clone();
        for input in &mut inputs {
            if let Some(value) = filled
                .get(input)
                .copied()
                .map_or_else(|| fill(&mut b, *input), |value| Ok(Some(value)))?
            {
                filled.insert(std::mem::replace(input, value), value);
            }
        }
        if inputs != op.inputs {
            graph.set_inputs(id, &inputs);
        }
    }
    Ok(())
}

fn fill(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    let fillable = ops::row(Code::Fill)?.dtypes;
    let large = b.as_constant(value).filter(|tensor| {
        tensor.byte_len() > MOST_SPLAT_BYTES && fillable.contains(&tensor.dtype())
    });
    let Some(element) = large.and_then(|tensor| tensor.splat_element()) else {
        return Ok(None);
    };
    let (operands, ty) = ([b.shape(value)?, b.constant(element)], b.ty(value).clone());
    Ok(b.emit_declared(Code::Fill, &operands, attrs![], vec![ty])?
        .pop())
}
