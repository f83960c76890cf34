//! The questions that rules ask of a graph.

use crate::ir::{Graph, Op, Value};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use std::sync::Arc;

/// Lets a rule give up with `?`.
pub fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// Whether the op does more than its code says, so that no rule may match it. An LSTM's activation is part of its cell.
pub fn has_activation(op: &Op) -> bool {
    op.is_pinned()
        || (op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None && op.code != Code::UnidirectionalSequenceLstm)
}

/// Whether two constants agree as closely as float32 and a few printed digits allow.
pub fn is_near(value: f64, wanted: f64) -> bool {
    (value - wanted).abs() <= 1e-6 * wanted.abs()
}

impl Graph {
    /// The op that computes `value`, unless it hides an activation.
    pub(super) fn source(&self, value: Value) -> Option<Arc<Op>> {
        Some(self.op(self.producer(value)?)).filter(|op| !has_activation(op)).cloned()
    }

    /// The same, where nothing else reads `value`, so that the op disappears when it is fused.
    pub(super) fn sole_source(&self, value: Value) -> Option<Arc<Op>> {
        require(self.users(value).len() == 1).and_then(|()| self.source(value))
    }

    pub(super) fn made_by(&self, value: Value, code: Code) -> Option<Arc<Op>> {
        self.source(value).filter(|op| op.code == code)
    }

    pub(super) fn solely_made_by(&self, value: Value, code: Code) -> Option<Arc<Op>> {
        self.sole_source(value).filter(|op| op.code == code)
    }

    pub(super) fn is_f32(&self, value: Value) -> bool {
        self.dtype(value) == DType::F32
    }

    /// The computed and the constant operand of a commutative op.
    pub(super) fn with_constant(&self, op: &Op) -> Option<(Value, Value)> {
        both_orders(op).find(|&(x, constant)| self.as_constant(x).is_none() && self.as_constant(constant).is_some())
    }

    /// The computed operand of a commutative op, and the one number that it is combined with, without changing shape.
    pub(super) fn with_number(&self, op: &Op) -> Option<(Value, f64)> {
        let (x, constant) = self.with_constant(op)?;
        require(self.absorbs(x, constant))?;
        Some((x, self.as_constant(constant)?.uniform_value()?))
    }

    /// Whether broadcasting `x` against `other` is certain to leave the shape of `x`.
    pub(super) fn absorbs(&self, x: Value, other: Value) -> bool {
        match (&self.ty(x).dims, &self.ty(other).dims) {
            (Some(own), Some(other)) => {
                other.len() <= own.len() && other.iter().rev().zip(own.iter().rev()).all(|(a, b)| a.is(1) || a == b)
            }
            (None, Some(other)) => other.is_empty(),
            (_, None) => false,
        }
    }

    /// A small float32 constant without NaN or infinity.
    pub(super) fn finite_constant(&self, value: Value) -> Option<&Tensor> {
        const MOST: usize = 1 << 20;
        let tensor = self.as_constant(value).filter(|tensor| tensor.dtype() == DType::F32 && tensor.len() <= MOST)?;
        tensor.values::<f32>().iter().all(|x| x.is_finite()).then_some(tensor)
    }
}

/// The two operands of a commutative op, each way round.
pub fn both_orders(op: &Op) -> impl Iterator<Item = (Value, Value)> + use<> {
    [(op.inputs[0], op.inputs[1]), (op.inputs[1], op.inputs[0])].into_iter()
}
