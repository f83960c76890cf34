//! Arithmetic with constants: neutral elements, one canonical form, and chains.

use super::pattern::require;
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
    require(b.finite_constant(op.inputs[1])?.values().iter().all(is_power_of_two))?;
    let reciprocal = b.div(1.0, op.inputs[1]).ok()?;
    b.mul(op.inputs[0], reciprocal).ok()
}

/// The operands of `x op a op c`, where both constants are finite and their combination is no larger than they are.
fn chain(b: &Builder, op: &Op, inner_code: Code) -> Option<(Value, Value, Value)> {
    let (inner, outer_constant) = b.with_constant(op)?;
    let (x, inner_constant) = b.with_constant(&*b.solely_made_by(inner, inner_code)?)?;
    b.finite_constant(inner_constant).and(b.finite_constant(outer_constant))?;
    require(b.absorbs(inner_constant, outer_constant) || b.absorbs(outer_constant, inner_constant))?;
    Some((x, inner_constant, outer_constant))
}

/// Whether a constant's elements are far enough from overflow and underflow to be regrouped.
fn is_moderate(b: &Builder, constant: Value) -> bool {
    b.finite_constant(constant)
        .is_some_and(|tensor| tensor.values::<f32>().iter().all(|x| *x == 0.0 || (1e-15..1e15).contains(&x.abs())))
}

fn merge_factors(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, first, second) = chain(b, op, Code::Mul)?;
    require(is_moderate(b, first) && is_moderate(b, second))?;
    let factor = b.mul(first, second).ok()?;
    b.mul(x, factor).ok()
}

fn largest_magnitude(b: &Builder, constant: Value) -> Option<f32> {
    Some(b.finite_constant(constant)?.values::<f32>().iter().fold(0.0, |most, x| x.abs().max(most)))
}

/// Not for large terms: adding one and taking it away again is how some models round.
fn merge_terms(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, first, second) = chain(b, op, Code::Add)?;
    require(largest_magnitude(b, first)? <= 256.0)?;
    let term = b.add(first, second).ok()?;
    b.add(x, term).ok()
}

/// `(x * a + s) * c` becomes `x * a * c + s * c`, whose factors then merge.
fn scale_before_shifting(b: &mut Builder, op: &Op) -> Option<Value> {
    let (scaled, shift, factor) = chain(b, op, Code::Add)?;
    let (x, first_factor) = b.with_constant(&*b.solely_made_by(scaled, Code::Mul)?)?;
    require(
        [first_factor, shift, factor].iter().all(|&constant| is_moderate(b, constant))
            && largest_magnitude(b, shift)? <= 256.0,
    )?;
    require(b.absorbs(first_factor, factor) || b.absorbs(factor, first_factor))?;
    let (factor, shift) = (b.mul(first_factor, factor).ok()?, b.mul(shift, factor).ok()?);
    let scaled = b.mul(x, factor).ok()?;
    b.add(scaled, shift).ok()
}
