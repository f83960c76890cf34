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

// The operands of SELECT and SELECT_V2.
const CONDITION: usize = 0;
const IF_TRUE: usize = 1;
const IF_FALSE: usize = 2;

/// `value` broadcast to the shape of the op's result, if that takes no op.
fn as_result(b: &mut Builder, op: &Op, value: Value) -> Option<Value> {
    let keeps_shape = |&input: &Value| input == value || b.absorbs(value, input);
    if op.inputs.iter().all(keeps_shape) {
        return Some(value);
    }

    let element = b.as_constant(value)?.splat_element()?;
    require(element.dtype().size() > 0)?;
    let shape = b.ty(op.output()).shape()?;
    Some(b.constant(element.broadcast(&shape)))
}

/// `true ? x : y` → `x`, and `false ? x : y` → `y`
fn select_by_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let is_true = b.uniform_value(op.inputs[CONDITION])? != 0.0;
    let chosen = op.inputs[if is_true { IF_TRUE } else { IF_FALSE }];

    // Only SELECT_V2 broadcasts its choices.
    if op.code == Code::Select {
        return Some(chosen);
    }
    as_result(b, op, chosen)
}

/// `!p ? x : y` → `p ? y : x`
fn swap_negated_choice(b: &mut Builder, op: &Op) -> Option<Value> {
    let condition = b.operand_of(op.inputs[CONDITION], Code::LogicalNot)?;
    let swapped = [condition, op.inputs[IF_FALSE], op.inputs[IF_TRUE]];
    b.apply(op.code, &swapped).ok()
}

/// ```text
/// x && true   →  x        x || false  →  x
/// x && false  →  false    x || true   →  true
/// ```
fn logic_with_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, constant) = b.with_constant(op)?;
    let is_true = b.uniform_value(constant)? != 0.0;
    let is_neutral = is_true == (op.code == Code::LogicalAnd);
    as_result(b, op, if is_neutral { x } else { constant })
}

/// `x && x`, `x || x`, `max(x, x)` or `min(x, x)` → `x`
fn drop_repeated_operand(_: &mut Builder, op: &Op) -> Option<Value> {
    (op.inputs[0] == op.inputs[1]).then_some(op.inputs[0])
}

/// `!(x == y)` → `x != y`, and `!(x != y)` → `x == y`
///
/// Not for the orderings, which are false both ways for NaN.
fn negate_equality(b: &mut Builder, op: &Op) -> Option<Value> {
    let test = b.sole_source(op.inputs[0])?;
    match test.code {
        Code::Equal => b.apply(Code::NotEqual, &test.inputs).ok(),
        Code::NotEqual => b.apply(Code::Equal, &test.inputs).ok(),
        _ => None,
    }
}

/// `cast(cast(x, through), to)` → `cast(x, to)`, where `through` holds every value of `x`
fn skip_lossless_cast(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = b.operand_of(op.inputs[0], Code::Cast)?;
    let from = b.dtype(x);
    let through = b.dtype(op.inputs[0]);
    let to = b.dtype(op.output());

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
