//! Exchanges an op for others that behave better at a corner.

use super::Candidate;
use super::attention::Fate;
use super::contents::Cause;
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;

/// XNNPACK's LOGISTIC is right at 1e20, and NaN from some way beyond.
const LARGEST_SAFE_LOGIT: f32 = 1e20;
/// In float32 the logistic function is exactly zero or one from here on.
const SATURATED_LOGIT: f64 = 128.0;

pub enum Replacement {
    /// FLOOR_DIV fails the whole run on a zero divisor.
    DivideAndFloor,
    /// XNNPACK's RSQRT of zero is NaN.
    DivideByRoot,
    /// ADD_N clamps its partial sums, which no patch of its result can undo.
    AddInTurn,
    /// MAXIMUM and MINIMUM pass on a NaN only from their second operand.
    SwapOperands,
    /// XNNPACK's LOGISTIC of a huge number is NaN.
    ClampLogit,
}

pub fn choose(candidate: &Candidate) -> Option<Replacement> {
    if !candidate.graph.is_ordinary(candidate.op) {
        return None;
    }
    let attention = candidate.result_attention();
    match candidate.op.code {
        Code::FloorDiv => {
            let may_fail = candidate.operand(1).zero != Cause::Never;
            // Rounding makes zeros of divisors that TensorFlow divides by.
            let could_be_finite = attention.fate != Fate::Shown || candidate.is_rounded;
            (may_fail && could_be_finite).then_some(Replacement::DivideAndFloor)
        }
        Code::Rsqrt => {
            let zero = candidate.operand(0).zero;
            let is_tested = attention.infinity.max(attention.nan).covers(zero);
            let is_absorbed = attention.fate == Fate::Absorbed && zero == Cause::Pole;
            (is_tested || is_absorbed).then_some(Replacement::DivideByRoot)
        }
        Code::AddN => {
            let is_noticed = attention.infinity.covers(candidate.result().infinite);
            let may_cancel = attention.nan.covers(candidate.result().infinite);
            (is_noticed || may_cancel).then_some(Replacement::AddInTurn)
        }
        Code::Maximum | Code::Minimum => {
            let is_noticed = |index| attention.nan.covers(candidate.operand(index).nan);
            (is_noticed(0) && !is_noticed(1)).then_some(Replacement::SwapOperands)
        }
        Code::Logistic => {
            (candidate.operand(0).peak > LARGEST_SAFE_LOGIT).then_some(Replacement::ClampLogit)
        }
        _ => None,
    }
}

pub fn emit(b: &mut Builder, op: &Op, replacement: Replacement) -> Result<Value> {
    let x = op.inputs[0];
    match replacement {
        Replacement::DivideAndFloor => {
            let quotient = b.div(x, op.inputs[1])?;
            b.floor(quotient)
        }
        Replacement::DivideByRoot => {
            let root = b.sqrt(x)?;
            b.div(1.0, root)
        }
        Replacement::AddInTurn => op.inputs[1..]
            .iter()
            .try_fold(x, |sum, &term| b.add(sum, term)),
        Replacement::SwapOperands => b.apply(op.code, &[op.inputs[1], x]),
        Replacement::ClampLogit => {
            let raised = b.maximum(-SATURATED_LOGIT, x)?;
            let clamped = b.minimum(SATURATED_LOGIT, raised)?;
            b.apply(Code::Logistic, &[clamped])
        }
    }
}
