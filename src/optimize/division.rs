//! Recognises integer division that rounds down, which exporters spell with division that rounds towards zero.

use super::pattern::{both_orders, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;

pub const RULES: &[Rule] = rules![floor_division: SelectV2, floor_remainder: SelectV2];

/// An integer `x` over a positive number.
#[derive(Clone, Copy, PartialEq)]
struct Division {
    x: Value,
    divisor: f64,
}

impl Division {
    fn of_quotient(b: &Builder, quotient: Value) -> Option<Division> {
        let op = b.made_by(quotient, Code::Div)?;
        let (x, divisor) = b.with_number(&op)?;
        require(
            x == op.inputs[0]
                && b.dtype(x).is_signed_integer()
                && (1.0..=f64::from(i32::MAX)).contains(&divisor),
        )?;
        Some(Division { x, divisor })
    }

    /// Matches `x - x / divisor * divisor`.
    fn of_remainder(b: &Builder, remainder: Value) -> Option<Division> {
        let difference = b.made_by(remainder, Code::Sub)?;
        let (quotient, divisor) = b.with_number(&b.made_by(difference.inputs[1], Code::Mul)?)?;
        Division::of_quotient(b, quotient).filter(|&own| {
            own == Division {
                x: difference.inputs[0],
                divisor,
            }
        })
    }
}

/// `x` where `value` is `code(x, number)`.
fn combined_with(b: &Builder, value: Value, code: Code, number: f64) -> Option<Value> {
    let op = b.made_by(value, code)?;
    require(b.with_number(&op)? == (op.inputs[0], number)).map(|()| op.inputs[0])
}

/// `test` and `r` where `value` is `test && r != 0`.
fn and_inexact(b: &Builder, value: Value) -> Option<(Value, Value)> {
    both_orders(&b.made_by(value, Code::LogicalAnd)?).find_map(|(test, other)| {
        let remainder = combined_with(b, other, Code::NotEqual, 0.0)?;
        Division::of_remainder(b, remainder).map(|_| (test, remainder))
    })
}

/// `sign(x) != 1 && x % d != 0 ? x / d - 1 : x / d` → `FLOOR_DIV(x, d)`
fn floor_division(b: &mut Builder, op: &Op) -> Option<Value> {
    let quotient = op.inputs[2];
    let division = Division::of_quotient(b, quotient)?;
    let (test, remainder) = and_inexact(b, op.inputs[0])?;
    require(Division::of_remainder(b, remainder)? == division)?;
    require(b.operand_of(combined_with(b, test, Code::NotEqual, 1.0)?, Code::Sign)? == division.x)?;
    require(combined_with(b, op.inputs[1], Code::Sub, 1.0)? == quotient)?;
    b.floor_div(division.x, division.divisor).ok()
}

/// `r < 0 && r != 0 ? r + d : r` → `FLOOR_MOD(x, d)`, where `r = x % d`
fn floor_remainder(b: &mut Builder, op: &Op) -> Option<Value> {
    let (test, remainder) = and_inexact(b, op.inputs[0])?;
    let division = Division::of_remainder(b, remainder)?;
    let is_negative = combined_with(b, test, Code::NotEqual, 0.0).unwrap_or(test);
    require(
        op.inputs[2] == remainder && combined_with(b, is_negative, Code::Less, 0.0)? == remainder,
    )?;
    require(combined_with(b, op.inputs[1], Code::Add, division.divisor)? == remainder)?;
    b.floor_mod(division.x, division.divisor).ok()
}
