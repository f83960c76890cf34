//! The ops with which a loop fills a list. Each takes over its first operand's memory if it is that tensor's last reader.

use super::Operands;
use crate::budget;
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
    budget::admit_run_bytes(0, written as u64 * list.dtype().size() as u64)?;

    let result = match op.code {
        Code::DynamicUpdateSlice => ops::updated_slice(list, &parts[0], &parts[1]),
        _ => list.extended(&parts, &shape)?,
    };
    Ok((result, written))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Budget;
    use crate::tensor::DType;
    use std::sync::Arc;

    #[test]
    fn a_row_asks_for_the_lists_memory_only_if_it_must_be_copied() {
        const LEN: usize = 100_000;
        let update = Op {
            code: Code::DynamicUpdateSlice,
            inputs: Default::default(),
            outputs: Default::default(),
            attrs: Default::default(),
            origin: Default::default(),
        };
        let write_row = |list: Tensor| {
            let operands = [list, Tensor::vector(vec![7f32]), Tensor::vector(vec![2i32])];
            evaluate(&update, operands.map(Some).into())
        };
        let list = Tensor::from_bytes(DType::F32, &[LEN], vec![0; 4 * LEN].into()).unwrap();

        let with_little_memory = || {
            // A run may take 43 kB.
            Arc::new(Budget::new(0, 1e-5, Default::default())).bind_to_thread();
            let (list, written) = write_row(list).unwrap();
            assert_eq!(list.values::<f32>()[..4], [0.0, 0.0, 7.0, 0.0]);
            assert_eq!(written, 2);

            let shared = list.clone();
            let refusal = write_row(shared).unwrap_err();
            assert!(refusal.to_string().contains("past the budget"));
        };
        std::thread::scope(|scope| drop(scope.spawn(with_little_memory)));
    }
}
