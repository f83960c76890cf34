//! The ops with which a loop fills a list. Each takes over its first operand's memory if it is that tensor's last reader.

use super::Operands;
use crate::ir::Op;
use crate::ops::{self, axis_index};
use crate::schema::keys::{AXIS, FUSED_ACTIVATION_FUNCTION};
use crate::schema::{Activation, Code};
use crate::tensor::Tensor;
use anyhow::{Context, Result};

/// Whether [`evaluate`] can run the op, if that is not quantized.
pub fn takes(op: &Op, operands: &Operands) -> bool {
    let Some(Some(list)) = operands.first() else {
        return false;
    };
    let appends = || {
        matches!(axis_index(op.attrs.get(AXIS), list.rank()), Ok(0))
            && op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None
    };
    list.dtype().size() > 0
        && (op.code == Code::DynamicUpdateSlice || op.code == Code::Concatenation && appends())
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
