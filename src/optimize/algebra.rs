//! Arithmetic: neutral elements, one canonical form, chains of constants, and cheaper ops.

use super::pattern::{both_orders, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;

pub const RULES: &[Rule] = rules![
    drop_neutral_constant: Add | Mul,
    subtract_by_adding: Sub,
    divide_by_multiplying: Div,
    merge_factors: Mul,
    merge_terms: Add,
    scale_before_shifting: Mul,
    drop_double_negation: Neg | LogicalNot,
    absorb_negation: Add | Sub | Mul,
    simple_power: Pow,
    square_of_difference: Square,
    drop_needless_rectifier: Relu | Abs,
    add_two: AddN,
];

fn drop_neutral_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, number) = b.with_number(op)?;
    (number == if op.code == Code::Add { 0.0 } else { 1.0 }).then_some(x)
}

fn subtract_by_adding(b: &mut Builder, op: &Op) -> Option<Value> {
    b.finite_constant(op.inputs[1])?;
    let negated = b.neg(op.inputs[1]).ok()?;
    b.add(op.inputs[0], negated).ok()
}

/// Only by powers of two, whose reciprocals are exact: after `x / 255`, a floor or a cast sees the last bit.
fn divide_by_multiplying(b: &mut Builder, op: &Op) -> Option<Value> {
    let is_power_of_two = |x: &f32| x.is_normal() && x.recip().is_normal() && x.to_bits() << 9 == 0;
    require(
        b.finite_constant(op.inputs[1])?
            .values()
            .iter()
            .all(is_power_of_two),
    )?;
    let reciprocal = b.div(1.0, op.inputs[1]).ok()?;
    b.mul(op.inputs[0], reciprocal).ok()
}

/// The operands of `x op a op c`, where both constants are finite and their combination is no larger than they are.
fn chain(b: &Builder, op: &Op, inner_code: Code) -> Option<(Value, Value, Value)> {
    let (inner, outer_constant) = b.with_constant(op)?;
    let (x, inner_constant) = b.with_constant(&*b.solely_made_by(inner, inner_code)?)?;
    b.finite_constant(inner_constant)
        .and(b.finite_constant(outer_constant))?;
    require(
        b.absorbs(inner_constant, outer_constant) || b.absorbs(outer_constant, inner_constant),
    )?;
    Some((x, inner_constant, outer_constant))
}

fn merge_factors(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, first, second) = chain(b, op, Code::Mul)?;
    require(b.is_moderate(first) && b.is_moderate(second))?;
    let factor = b.mul(first, second).ok()?;
    b.mul(x, factor).ok()
}

/// Not for large terms: adding one and taking it away again is how some models round.
fn merge_terms(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, first, second) = chain(b, op, Code::Add)?;
    require(b.largest_magnitude(first)? <= 256.0)?;
    let term = b.add(first, second).ok()?;
    b.add(x, term).ok()
}

/// `(x * a + s) * c` becomes `x * a * c + s * c`, whose factors then merge.
fn scale_before_shifting(b: &mut Builder, op: &Op) -> Option<Value> {
    let (scaled, shift, factor) = chain(b, op, Code::Add)?;
    let (x, first_factor) = b.with_constant(&*b.solely_made_by(scaled, Code::Mul)?)?;
    require(
        [first_factor, shift, factor]
            .iter()
            .all(|&constant| b.is_moderate(constant))
            && b.largest_magnitude(shift)? <= 256.0,
    )?;
    require(b.absorbs(first_factor, factor) || b.absorbs(factor, first_factor))?;
    let (factor, shift) = (
        b.mul(first_factor, factor).ok()?,
        b.mul(shift, factor).ok()?,
    );
    let scaled = b.mul(x, factor).ok()?;
    b.add(scaled, shift).ok()
}

fn drop_double_negation(b: &mut Builder, op: &Op) -> Option<Value> {
    Some(b.made_by(op.inputs[0], op.code)?.inputs[0])
}

fn absorb_negation(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, negation) = both_orders(op)
        .take(if op.code == Code::Sub { 1 } else { 2 })
        .find_map(|(x, y)| Some((x, b.solely_made_by(y, Code::Neg).filter(|_| b.is_f32(y))?)))?;
    match op.code {
        Code::Add => b.sub(x, negation.inputs[0]).ok(),
        Code::Sub => b.add(x, negation.inputs[0]).ok(),
        _ => {
            b.finite_constant(x)?;
            let factor = b.neg(x).ok()?;
            b.mul(negation.inputs[0], factor).ok()
        }
    }
}

/// A root differs from a power at minus infinity, so it needs an operand that cannot be negative.
fn simple_power(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, exponent) = b.with_number(op).filter(|&(x, _)| x == op.inputs[0])?;
    match exponent {
        1.0 => Some(x),
        2.0 if b.is_f32(x) => b.square(x).ok(),
        -1.0 if b.is_f32(x) => b.div(1.0, x).ok(),
        0.5 if b.is_never_negative(x) => b.sqrt(x).ok(),
        _ => None,
    }
}

fn square_of_difference(b: &mut Builder, op: &Op) -> Option<Value> {
    let difference = b.solely_made_by(op.inputs[0], Code::Sub)?;
    require(b.is_f32(op.output()) && b.ty(op.output()).rank()? <= 4)?;
    b.apply(Code::SquaredDifference, &difference.inputs).ok()
}

fn drop_needless_rectifier(b: &mut Builder, op: &Op) -> Option<Value> {
    b.is_never_negative(op.inputs[0]).then_some(op.inputs[0])
}

/// XNNPACK runs ADD, and an activation fuses with it.
fn add_two(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.inputs.len() == 2 && b.is_f32(op.output()) && b.ty(op.output()).rank()? <= 4)?;
    b.apply(Code::Add, &op.inputs).ok()
}
