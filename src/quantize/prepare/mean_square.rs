//! Computes a variance in int16 without storing its squares.
//!
//! Squares have twice the bits of their roots, so beside one outlier the rest round to zero. The product of a row with
//! itself sums them in the kernel's accumulator instead.

use crate::ir::{Graph, Op, OpId, Value, attrs};
use crate::kernels::runtime_limit;
use crate::ops::{Builder, axis_index};
use crate::quantize::sites::is_float;
use crate::schema::keys::{FUSED_ACTIVATION_FUNCTION, KEEP_DIMS};
use crate::schema::{Activation, Code};
use anyhow::Result;

/// Replaces the op if it is a mean of squares along the last axis, and `may_round` the squares too.
pub fn sum_in_product(graph: &mut Graph, id: OpId, may_round: impl Fn(&Op) -> bool) -> Result<()> {
    let mean = graph.op(id).clone();
    let Some(square) = square_below(graph, &mean).filter(|square| may_round(square)) else {
        return Ok(());
    };
    let x = square.inputs[0];
    let Some(len) = averaged_row_len(graph, &mean) else {
        return Ok(());
    };
    Builder::try_replace(graph, id, |b| {
        let result = mean_of_products(b, x, len, mean.attrs.get(KEEP_DIMS))?;
        if let Some(name) = b.value_name(mean.output()).map(Into::into) {
            b.set_value_name(result, name);
        }
        let all_run = b
            .new_ops()
            .into_iter()
            .all(|id| runtime_limit(b, b.op(id)).is_none());
        Ok(all_run.then(|| vec![result]))
    })?;
    Ok(())
}

/// The product of a tensor with itself that only `mean` reads.
fn square_below<'g>(graph: &'g Graph, mean: &Op) -> Option<&'g Op> {
    let (Code::Mean, &[squares, _]) = (mean.code, &mean.inputs[..]) else {
        return None;
    };
    let op = graph.op(graph.producer(squares)?);
    let is_square = op.code == Code::Mul
        && op.inputs[0] == op.inputs[1]
        && op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None;
    let is_plain = graph.is_ordinary(op) && graph.is_ordinary(mean) && is_float(graph, squares);
    (is_square && is_plain && graph.users(squares).count() == 1).then_some(op)
}

/// `None` unless `mean` is over just the last axis, whose size is known.
fn averaged_row_len(graph: &Graph, mean: &Op) -> Option<i64> {
    let dims = graph.ty(mean.inputs[0]).dims.as_ref()?;
    let [axis] = graph.fact(mean.inputs[1]).ints()?[..] else {
        return None;
    };
    let is_last = axis_index(axis, dims.len()).ok()? + 1 == dims.len();
    dims.last()?.value().filter(|&len| is_last && len > 1)
}

fn mean_of_products(b: &mut Builder, x: Value, len: i64, keeps_axis: bool) -> Result<Value> {
    let rank = b.rank(x)? as i64;
    let rows = b.expand_dims(x, rank - 1)?;
    let products = b.emit(Code::BatchMatmul, &[rows, rows], attrs![ADJ_Y = true])?;
    let dropped = if keeps_axis {
        vec![rank]
    } else {
        vec![rank - 1, rank]
    };
    let sums = b.squeeze(products, &dropped)?;
    b.mul(sums, 1.0 / len as f64)
}
