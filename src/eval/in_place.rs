//! The ops with which a loop fills a list. Each takes over its first operand's memory if it is that tensor's last reader.

use super::Operands;
use crate::ir::{Graph, Op};
use crate::ops::{self, axis_index};
use crate::schema::keys::{AXIS, FUSED_ACTIVATION_FUNCTION};
use crate::schema::{Activation, Code};
use crate::tensor::Tensor;
use anyhow::{Context, Result};

/// Whether [`evaluate`] can run the op.
pub fn takes(graph: &Graph, op: &Op, operands: &Operands) -> bool {
    let Some(Some(list)) = operands.first() else {
        return false;
    };
    let appends = || {
        matches!(axis_index(op.attrs.get(AXIS), list.rank()), Ok(0))
            && op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None
    };
    list.dtype().size() > 0
        && (op.code == Code::DynamicUpdateSlice || op.code == Code::Concatenation && appends())
        && keeps_scale(graph, op)
}

/// Whether stored elements mean the same in the result.
fn keeps_scale(graph: &Graph, op: &Op) -> bool {
    let parts = if op.code == Code::Concatenation {
        op.inputs.len()
    } else {
        2
    };
    let mut tensors = op.inputs.iter().take(parts).chain(&op.outputs);
    tensors.all(|&value| graph.quantization(value) == graph.quantization(op.inputs[0]))
}

/// Returns the result, and how many of its elements were written.
pub fn evaluate(op: &Op, operands: Operands) -> Result<(Tensor, usize)> {
    let shape = ops::result_shape(op.code, &op.attrs, &operands)?;
    let mut parts: Vec<_> = operands
        .into_iter()
        .collect::<Option<_>>()
        .context("an operand is absent")?;
    let list = parts.remove(0);

    let mut written = parts.iter().map(Tensor::len).sum();
    if !list.is_editable() {
        written += list.len();
    }
    let result = match op.code {
        Code::DynamicUpdateSlice => ops::updated_slice(list, &parts[0], &parts[1]),
        _ => list.extended(&parts, &shape),
    };
    Ok((result, written))
}
