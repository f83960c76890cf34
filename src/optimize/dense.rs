//! Matrix products with constant weights, as dense layers.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y};

pub const RULES: &[Rule] = rules![product_as_dense: BatchMatmul];

fn product_as_dense(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, weights) = (op.inputs[0], op.inputs[1]);
    require(
        b.is_f32(x)
            && !op.attrs.get(ADJ_X)
            && b.as_constant(weights).is_some_and(|tensor| tensor.rank() == 2 && !tensor.is_empty()),
    )?;
    let weights = if op.attrs.get(ADJ_Y) { weights } else { b.transpose(weights, &[1, 0]).ok()? };
    let keep_axes = b.ty(x).rank() != Some(2);
    b.emit(Code::FullyConnected, &[x, weights, Value::ABSENT], attrs![KEEP_NUM_DIMS = keep_axes]).ok()
}
