//! Arithmetic: neutral elements, one canonical form, chains of constants, and cheaper ops.
//!
//! In the patterns, `x` and `y` are computed, and `a`, `c` and `s` are constants.

use super::operands::{SAFE_RANK, equivalent_orders};
use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;

pub const RULES: &[Rule] = rules![
    drop_neutral_constant: Add | Mul | Maximum | Minimum,
    subtract_by_adding: Sub,
        cancel_factor: Div,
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

/// A larger term stays where it is: adding one and taking it away again is how some models round.
const MOST_MOVED_TERM: f32 = 256.0;

/// The bits of a float32 below its exponent.
const FRACTION_MASK: u32 = (1 << (f32::MANTISSA_DIGITS - 1)) - 1;

/// `x + 0`, `x * 1`, `max(x, -∞)` or `min(x, ∞)` → `x`
fn drop_neutral_constant(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, number) = b.with_number(op)?;
    let neutral = match op.code {
        Code::Add => 0.0,
        Code::Mul => 1.0,
        Code::Maximum => f64::NEG_INFINITY,
        _ => f64::INFINITY,
    };
    (number == neutral).then_some(x)
}

/// `x - c` → `x + (-c)`, so that other rules need only look for sums
fn subtract_by_adding(b: &mut Builder, op: &Op) -> Option<Value> {
    b.finite_constant(op.inputs[1])?;
    let negated = b.neg(op.inputs[1]).ok()?;
    b.add(op.inputs[0], negated).ok()
}

/// `x / c` → `x * (1 / c)`
///
/// Only where the reciprocal is exact: after `x / 255`, a floor or a cast sees the last bit.
fn divide_by_multiplying(b: &mut Builder, op: &Op) -> Option<Value> {
    let divisor = b.finite_constant(op.inputs[1])?;
    require(divisor.values().iter().copied().all(has_exact_reciprocal))?;

    let reciprocal = b.div(1.0, op.inputs[1]).ok()?;
    b.mul(op.inputs[0], reciprocal).ok()
}

fn has_exact_reciprocal(x: f32) -> bool {
    let is_power_of_two = x.to_bits() & FRACTION_MASK == 0;
    is_power_of_two && x.is_normal() && x.recip().is_normal()
}

/// `x` combined with one finite constant, and then with another.
struct Chain {
    x: Value,
    first: Value,
    second: Value,
}

impl Chain {
    /// Matches `op(inner_code(x, first), second)`, where nothing else uses the inner result.
    fn of(b: &Builder, op: &Op, inner_code: Code) -> Option<Chain> {
        let (inner_result, second) = b.with_constant(op)?;
        let inner = b.solely_made_by(inner_result, inner_code)?;
        let (x, first) = b.with_constant(&inner)?;

        b.finite_constant(first)?;
        b.finite_constant(second)?;
        require(combine_without_growing(b, first, second))?;
        Some(Chain { x, first, second })
    }
}

/// Whether two constants broadcast to the shape of one of them.
fn combine_without_growing(b: &Builder, first: Value, second: Value) -> bool {
    b.absorbs(first, second) || b.absorbs(second, first)
}

/// `(x * a) * c` → `x * (a * c)`
fn merge_factors(b: &mut Builder, op: &Op) -> Option<Value> {
    let Chain { x, first, second } = Chain::of(b, op, Code::Mul)?;
    require(b.is_moderate(first) && b.is_moderate(second))?;

    let factor = b.mul(first, second).ok()?;
    b.mul(x, factor).ok()
}

/// `(x + a) + c` → `x + (a + c)`
fn merge_terms(b: &mut Builder, op: &Op) -> Option<Value> {
    let Chain { x, first, second } = Chain::of(b, op, Code::Add)?;
    require(b.largest_magnitude(first)? <= MOST_MOVED_TERM)?;

    let term = b.add(first, second).ok()?;
    b.add(x, term).ok()
}

/// `(x * a + s) * c` → `x * (a * c) + s * c`
fn scale_before_shifting(b: &mut Builder, op: &Op) -> Option<Value> {
    let chain = Chain::of(b, op, Code::Add)?;
    let shift = chain.first;
    let outer_factor = chain.second;
    let product = b.solely_made_by(chain.x, Code::Mul)?;
    let (x, inner_factor) = b.with_constant(&product)?;

    require(b.is_moderate(inner_factor) && b.is_moderate(outer_factor))?;
    require(b.is_moderate(shift) && b.largest_magnitude(shift)? <= MOST_MOVED_TERM)?;
    require(combine_without_growing(b, inner_factor, outer_factor))?;

    let factor = b.mul(inner_factor, outer_factor).ok()?;
    let shift = b.mul(shift, outer_factor).ok()?;
    let scaled = b.mul(x, factor).ok()?;
    b.add(scaled, shift).ok()
}

/// `-(-x)` or `!(!x)` → `x`
fn drop_double_negation(b: &mut Builder, op: &Op) -> Option<Value> {
    b.operand_of(op.inputs[0], op.code)
}

/// ```text
/// x + (-y)  →  x - y
/// x - (-y)  →  x + y
/// c * (-y)  →  y * (-c)
/// ```
fn absorb_negation(b: &mut Builder, op: &Op) -> Option<Value> {
    let (other, y) = equivalent_orders(op).find_map(|(other, negated)| {
        require(b.is_f32(negated))?;
        let negation = b.solely_made_by(negated, Code::Neg)?;
        Some((other, negation.inputs[0]))
    })?;

    match op.code {
        Code::Add => b.sub(other, y).ok(),
        Code::Sub => b.add(other, y).ok(),
        _ => {
            b.finite_constant(other)?;
            let factor = b.neg(other).ok()?;
            b.mul(y, factor).ok()
        }
    }
}

/// `pow(x, 1 | 2 | -1 | 0.5)` → `x`, `SQUARE(x)`, `1 / x` or `SQRT(x)`
///
/// A root differs from a power at minus infinity, so it needs an operand that cannot be negative.
fn simple_power(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, exponent) = b.with_number(op)?;
    require(x == op.inputs[0])?;

    match exponent {
        1.0 => Some(x),
        2.0 if b.is_f32(x) => b.square(x).ok(),
        -1.0 if b.is_f32(x) => b.div(1.0, x).ok(),
        0.5 if b.is_never_negative(x) => b.sqrt(x).ok(),
        _ => None,
    }
}

/// `(x - y)²` → `SQUARED_DIFFERENCE(x, y)`
fn square_of_difference(b: &mut Builder, op: &Op) -> Option<Value> {
    let difference = b.solely_made_by(op.inputs[0], Code::Sub)?;
    require(b.is_f32(op.output()) && b.ty(op.output()).rank()? <= SAFE_RANK)?;
    b.apply(Code::SquaredDifference, &difference.inputs).ok()
}

/// `relu(x)` or `abs(x)` → `x`, where `x` cannot be negative
fn drop_needless_rectifier(b: &mut Builder, op: &Op) -> Option<Value> {
    b.is_never_negative(op.inputs[0]).then_some(op.inputs[0])
}

/// `ADD_N(x, y)` → `ADD(x, y)`, which XNNPACK runs and an activation fuses with
fn add_two(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.inputs.len() == 2)?;
    require(b.is_f32(op.output()) && b.ty(op.output()).rank()? <= SAFE_RANK)?;
    b.apply(Code::Add, &op.inputs).ok()
}

/// `(x * c) / c` → `x`, as where a sum over windows is made an average
fn cancel_factor(b: &mut Builder, op: &Op) -> Option<Value> {
    let divisor = op.inputs[1];
    let product = b.solely_made_by(op.inputs[0], Code::Mul)?;
    let (x, factor) = b.with_constant(&product)?;
    require(
        b.absorbs(x, factor)
            && b.absorbs(x, divisor)
            && b.is_moderate(factor)
            && b.is_moderate(divisor),
    )?;
    let ratio = b.div(factor, divisor).ok()?;
    (b.uniform_value(ratio)? == 1.0).then_some(x)
}
