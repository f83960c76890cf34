//! Steers around [`Quirk::SquaresTransposeWrongly`].
//!
//! Where a BATCH_MATMUL is the only reader of a TRANSPOSE on its right, XNNPACK changes that transpose to suit its kernel.
//! It does so even if the same tensor is also on the left. So the right side gets a transpose of its own.

use crate::ir::{Graph, Module, Op, OpId};
use crate::kernels::{Platform, Quirk};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};
use anyhow::Result;

/// It must come after every stage that merges equal ops.
pub fn separate_factors(module: &mut Module, platform: &Platform) -> Result<()> {
    if !platform.has_quirk(Quirk::SquaresTransposeWrongly) {
        return Ok(());
    }
    for graph in &mut module.graphs {
        for id in graph.ops_with(&[Code::BatchMatmul]) {
            if let Some(transpose) = squared_transpose(graph, graph.op(id)) {
                transpose_again(graph, id, &transpose)?;
            }
        }
    }
    Ok(())
}

/// The TRANSPOSE whose result `op` multiplies by itself.
fn squared_transpose(graph: &Graph, op: &Op) -> Option<Op> {
    let (Code::BatchMatmul, &[left, right]) = (op.code, &op.inputs[..]) else {
        return None;
    };
    if left != right || op.attrs.get(ADJ_X) || op.attrs.get(ADJ_Y) {
        return None;
    }
    let source = graph.op(graph.producer(left)?);
    (source.code == Code::Transpose).then(|| source.clone())
}

fn transpose_again(graph: &mut Graph, product: OpId, transpose: &Op) -> Result<()> {
    let left = graph.op(product).inputs[0];
    let types = vec![graph.ty(left).clone()];
    let options = transpose.attrs.clone();

    let mut b = Builder::before(graph, product);
    let right = b.emit_declared(Code::Transpose, &transpose.inputs, options, types)?[0];
    graph.set_inputs(product, &[left, right]);
    Ok(())
}
