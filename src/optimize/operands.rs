//! Shorthands for reading and replacing the operands of a matched op.

use super::pattern::both_orders;
use crate::ir::{Attrs, Graph, Op, Value};
use crate::ops::Builder;
use crate::schema::Code;

/// Every kernel that a rule brings in runs, and broadcasts, up to this rank.
pub const SAFE_RANK: usize = 4;

/// The two operands of an arithmetic op as they are, and then swapped if the op is commutative.
pub fn equivalent_orders(op: &Op) -> impl Iterator<Item = (Value, Value)> + use<> {
    let is_commutative = !matches!(op.code, Code::Sub | Code::Div);
    both_orders(op).take(if is_commutative { 2 } else { 1 })
}

/// Whether the op only gives its first operand another shape.
pub fn is_reshape(code: Code) -> bool {
    matches!(code, Code::Reshape | Code::Squeeze | Code::ExpandDims)
}

impl Graph {
    /// `x` where `value` is `code(x, ...)`.
    pub(super) fn operand_of(&self, value: Value, code: Code) -> Option<Value> {
        Some(self.made_by(value, code)?.inputs[0])
    }
}

impl Builder<'_> {
    /// Emits `op` again, on another first operand and with other options.
    pub(super) fn emit_variant(&mut self, op: &Op, x: Value, attrs: Attrs) -> Option<Value> {
        let mut inputs = op.inputs.clone();
        inputs[0] = x;
        self.emit(op.code, &inputs, attrs).ok()
    }
}
