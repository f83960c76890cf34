//! Choices, logic and casts whose outcome is known.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, *};

pub const RULES: &[Rule] = rules![
    select_by_constant: SelectV2 | Select,
    swap_negated_choice: SelectV2 | Select,
    logic_with_constant: LogicalAnd | LogicalOr,
    drop_repeated_operand: LogicalAnd | LogicalOr | Maximum | Minimum,
    negate_equality: LogicalNot,
    skip_lossless_cast: Cast,
];

/// `value` in the shape of the op's result, if that takes no op.
fn as_result(b: &mut Builder, op: &Op, value: Value) -> Option<Value> {
    if op
        .inputs
        .iter()
        .all(|&input| input == value || b.absorbs(value, input))
    {
        return Some(value);
    }
    let element = b
        .as_constant(value)?
        .splat_element()
        .filter(|element| element.dtype().size() > 0)?;
    let filled = element.broadcast(&b.ty(op.output()).shape()?);
    Some(b.constant(filled))
}

fn select_by_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let chosen = op.inputs[if b.uniform_value(op.inputs[0])? == 0.0 {
        2
    } else {
        1
    }];
    if op.code == Code::Select {
        Some(chosen)
    } else {
        as_result(b, op, chosen)
    }
}

fn swap_negated_choice(b: &mut Builder, op: &Op) -> Option<Value> {
    let negation = b.made_by(op.inputs[0], Code::LogicalNot)?;
    b.apply(op.code, &[negation.inputs[0], op.inputs[2], op.inputs[1]])
        .ok()
}

fn logic_with_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, constant) = b.with_constant(op)?;
    let is_neutral = (b.uniform_value(constant)? != 0.0) == (op.code == Code::LogicalAnd);
    as_result(b, op, if is_neutral { x } else { constant })
}

fn drop_repeated_operand(_: &mut Builder, op: &Op) -> Option<Value> {
    (op.inputs[0] == op.inputs[1]).then_some(op.inputs[0])
}

/// Not for the orderings, which are false both ways for NaN.
fn negate_equality(b: &mut Builder, op: &Op) -> Option<Value> {
    let test = b.sole_source(op.inputs[0])?;
    match test.code {
        Code::Equal => b.apply(Code::NotEqual, &test.inputs).ok(),
        Code::NotEqual => b.apply(Code::Equal, &test.inputs).ok(),
        _ => None,
    }
}

fn skip_lossless_cast(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = b.made_by(op.inputs[0], Code::Cast)?.inputs[0];
    let (from, through, to) = (b.dtype(x), b.dtype(op.inputs[0]), b.dtype(op.output()));
    // Out of range, a float saturates where an integer wraps.
    let wraps_instead = from.is_integer() && through.is_float() && to.is_integer() && from != to;
    require(holds_all_of(through, from) && !wraps_instead)?;
    b.cast(x, to).ok()
}

fn holds_all_of(wide: DType, narrow: DType) -> bool {
    matches!(
        (narrow, wide),
        (Bool, I8 | U8 | I16 | I32 | I64 | F32)
            | (I8 | U8, I16 | I32 | I64 | F32)
            | (I16 | U16, I32 | I64 | F32)
            | (I32 | U32, I64)
            | (F16 | BF16, F32)
            | (F32, F64)
    )
}
