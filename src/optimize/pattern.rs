//! The questions that rules ask of a graph.

use crate::ir::{Graph, Op, Value};
use crate::ops::{self, Builder, Class, axis_index};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};

/// Lets a rule give up with `?`.
pub fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// Whether a rule may match the op: it does just what its code says. An LSTM's activation is part of its cell.
pub fn is_matchable(graph: &Graph, op: &Op) -> bool {
    let has_activation = op.attrs.get(FUSED_ACTIVATION_FUNCTION) != Activation::None
        && op.code != Code::UnidirectionalSequenceLstm;
    !has_activation && graph.is_ordinary(op)
}

pub fn is_elementwise(code: Code) -> bool {
    ops::row(code).is_ok_and(|row| row.class == Class::Elementwise)
}

pub fn is_reduction(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        Sum | Mean | ReduceProd | ReduceMax | ReduceMin | ReduceAny | ReduceAll
    )
}

/// Whether two constants agree as closely as float32 and a few printed digits allow.
pub fn is_near(value: f64, wanted: f64) -> bool {
    (value - wanted).abs() <= 1e-6 * wanted.abs()
}

impl Graph {
    /// The op that computes `value`, if a rule may match it. It leaves out one that splits or joins a long list, since
    /// looking at that from each of its readers would take quadratic time.
    pub(super) fn source(&self, value: Value) -> Option<Op> {
        const MOST_TENSORS: usize = 64;
        self.source_if(value, |op| {
            op.inputs.len() + op.outputs.len() <= MOST_TENSORS
        })
    }

    /// The same for a list of any length. `is_wanted` should be quick.
    pub(super) fn source_if(&self, value: Value, is_wanted: impl Fn(&Op) -> bool) -> Option<Op> {
        let op = self.op(self.producer(value)?);
        (is_wanted(op) && is_matchable(self, op)).then(|| op.clone())
    }

    /// Its [`Graph::source`], where nothing else reads `value`, so that the op disappears when it is fused.
    pub(super) fn sole_source(&self, value: Value) -> Option<Op> {
        require(self.users(value).len() == 1).and_then(|()| self.source(value))
    }

    pub(super) fn made_by(&self, value: Value, code: Code) -> Option<Op> {
        self.source_if(value, |op| op.code == code)
    }

    pub(super) fn solely_made_by(&self, value: Value, code: Code) -> Option<Op> {
        require(self.users(value).len() == 1).and_then(|()| self.made_by(value, code))
    }

    pub(super) fn is_f32(&self, value: Value) -> bool {
        self.dtype(value) == DType::F32
    }

    /// The computed and the constant operand of a commutative op.
    pub(super) fn with_constant(&self, op: &Op) -> Option<(Value, Value)> {
        both_orders(op).find(|&(x, constant)| {
            self.as_constant(x).is_none() && self.as_constant(constant).is_some()
        })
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
                other.len() <= own.len()
                    && other
                        .iter()
                        .rev()
                        .zip(own.iter().rev())
                        .all(|(a, b)| a.is(1) || a == b)
            }
            (None, Some(other)) => other.is_empty(),
            (_, None) => false,
        }
    }

    /// Whether an activation of `value` would fuse into the op that computes it.
    pub(super) fn can_take_activation(&self, value: Value) -> bool {
        self.sole_source(value)
            .is_some_and(|op| ops::row(op.code).is_ok_and(|row| row.fuses_activation))
    }

    /// The axes of a reduction, sorted and counted from the front.
    pub(super) fn reduced_axes(&self, op: &Op) -> Option<Vec<usize>> {
        let rank = self.ty(op.inputs[0]).rank()?;
        let given = self.fact(op.inputs[1]).ints()?;
        let given: Vec<_> = given
            .into_iter()
            .map(|axis| axis_index(axis, rank).ok())
            .collect::<Option<_>>()?;
        Some((0..rank).filter(|axis| given.contains(axis)).collect())
    }

    /// `x` where `value` is `x²`.
    pub(super) fn squared(&self, value: Value) -> Option<Value> {
        let op = self.source(value)?;
        (op.code == Code::Square || (op.code == Code::Mul && op.inputs[0] == op.inputs[1]))
            .then(|| op.inputs[0])
    }

    /// `x` where `value` is `-x`.
    pub(super) fn negated(&self, value: Value) -> Option<Value> {
        let op = self.source(value)?;
        match op.code {
            Code::Neg => Some(op.inputs[0]),
            Code::Mul => self
                .with_number(&op)
                .filter(|&(_, number)| number == -1.0)
                .map(|(x, _)| x),
            _ => None,
        }
    }

    /// Whether a float is certain not to be below zero. It may be NaN.
    pub(super) fn is_never_negative(&self, value: Value) -> bool {
        use Code::*;
        let value = self
            .source(value)
            .filter(|op| super::operands::is_reshape(op.code))
            .map_or(value, |op| op.inputs[0]);
        let pooled = self
            .source(value)
            .filter(|op| matches!(op.code, Sum | Mean))
            .map_or(value, |op| op.inputs[0]);
        let has_no_sign = |op: Op| {
            matches!(
                op.code,
                Abs | Exp | Logistic | Relu | Relu6 | SquaredDifference
            )
        };
        self.dtype(value).is_float()
            && (self.squared(pooled).is_some() || self.source(pooled).is_some_and(has_no_sign))
    }

    /// A small float32 constant without NaN or infinity.
    pub(super) fn finite_constant(&self, value: Value) -> Option<&Tensor> {
        const MOST: usize = 1 << 20;
        let tensor = self
            .as_constant(value)
            .filter(|tensor| tensor.dtype() == DType::F32 && tensor.len() <= MOST)?;
        tensor
            .values::<f32>()
            .iter()
            .all(|x| x.is_finite())
            .then_some(tensor)
    }

    pub(super) fn largest_magnitude(&self, constant: Value) -> Option<f32> {
        Some(
            self.finite_constant(constant)?
                .values::<f32>()
                .iter()
                .fold(0.0, |most, x| x.abs().max(most)),
        )
    }

    /// Whether a constant's elements are far enough from overflow and underflow to be regrouped.
    pub(super) fn is_moderate(&self, constant: Value) -> bool {
        let is_moderate = |x: &f32| *x == 0.0 || (1e-15..1e15).contains(&x.abs());
        self.finite_constant(constant)
            .is_some_and(|tensor| tensor.values().iter().all(is_moderate))
    }
}

impl Builder<'_> {
    /// Gives `x` the shape of `like`, if a constant can spell it.
    pub(super) fn reshape_as(&mut self, x: Value, like: Value) -> Option<Value> {
        let shape = self.constant_shape(&self.dims(like).ok()?)?;
        self.reshape(x, shape).ok()
    }

    /// Emits `op` again, on another first operand.
    pub(super) fn with_first_operand(&mut self, op: &Op, x: Value) -> Option<Value> {
        self.emit(op.code, &[&[x], &op.inputs[1..]].concat(), op.attrs.clone())
            .ok()
    }
}

/// The two operands of a commutative op, each way round.
pub fn both_orders(op: &Op) -> impl Iterator<Item = (Value, Value)> + use<> {
    [(op.inputs[0], op.inputs[1]), (op.inputs[1], op.inputs[0])].into_iter()
}
