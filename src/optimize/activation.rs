//! Recognises activation functions that exporters spell out.

mod product;

use super::operands::{SAFE_RANK, equivalent_orders};
use super::pattern::{both_orders, is_near, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use product::Product;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

pub const RULES: &[Rule] = rules![
    clamp_as_relu: Maximum | Minimum | Relu,
    hard_swish: Mul | Div,
    gelu: Mul | Div,
    logistic: Div,
    leaky_maximum: Maximum,
    leaky_choice: SelectV2 | Select,
    leaky_sum: Add | Sub,
];

/// The coefficient of `x³` in the approximation of GELU by tanh.
const GELU_CUBIC_COEFFICIENT: f64 = 0.044715;

/// `x`, kept between two numbers.
struct Clamp {
    x: Value,
    low: f64,
    high: f64,
}

impl Clamp {
    /// Matches a RELU, or a MAXIMUM or MINIMUM with a number.
    fn of(b: &Builder, op: &Op) -> Option<Clamp> {
        let (x, bound) = match op.code {
            Code::Relu => (op.inputs[0], 0.0),
            Code::Maximum | Code::Minimum => b.with_number(op)?,
            _ => return None,
        };
        let is_upper = op.code == Code::Minimum;
        Some(Clamp {
            x,
            low: if is_upper { f64::NEG_INFINITY } else { bound },
            high: if is_upper { bound } else { f64::INFINITY },
        })
    }

    /// This clamp and the one that computes its operand, as one.
    fn merged_with_inner(&self, b: &Builder) -> Option<Clamp> {
        let source = b.sole_source(self.x)?;
        let inner = Clamp::of(b, &source)?;
        // `max` and `min` would hide a bound that is NaN.
        require(!(inner.low + self.low).is_nan() && !(inner.high + self.high).is_nan())?;

        Some(Clamp {
            x: inner.x,
            low: self.low.max(inner.low),
            high: self.high.min(inner.high),
        })
    }

    fn has_bounds(&self, low: f64, high: f64) -> bool {
        self.low == low && self.high == high
    }
}

/// ```text
/// min(max(x, 0), 6)   →  RELU6(x)
/// min(max(x, -1), 1)  →  RELU_N1_TO_1(x)
/// max(x, 0)           →  RELU(x)
/// ```
///
/// The two bounds may come in either order.
fn clamp_as_relu(b: &mut Builder, op: &Op) -> Option<Value> {
    require(b.is_f32(op.output()))?;
    let clamp = Clamp::of(b, op)?;

    if let Some(both) = clamp.merged_with_inner(b) {
        if both.has_bounds(0.0, 6.0) {
            return b.apply(Code::Relu6, &[both.x]).ok();
        }
        if both.has_bounds(-1.0, 1.0) {
            return b.apply(Code::ReluN1To1, &[both.x]).ok();
        }
    }

    require(op.code == Code::Maximum && clamp.low == 0.0)?;
    b.apply(Code::Relu, &[clamp.x]).ok()
}

/// `x` where `value` is `x + number` and is used nowhere else.
fn before_adding(b: &Builder, value: Value, number: f64) -> Option<Value> {
    let sum = b.solely_made_by(value, Code::Add)?;
    let (x, term) = b.with_number(&sum)?;
    (term == number).then_some(x)
}

/// `x * relu6(x + 3) / 6` → `HARD_SWISH(x)`
fn hard_swish(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.is_f32(op.output()) && is_near(product.coefficient, 1.0 / 6.0))?;

    for (x, gate) in product.pairs() {
        if let Some(relu) = b.solely_made_by(gate, Code::Relu6)
            && before_adding(b, relu.inputs[0], 3.0) == Some(x)
        {
            return b.apply(Code::HardSwish, &[x]).ok();
        }
    }
    None
}

/// ```text
/// x / 2 * (1 + erf(x / √2))                      →  GELU(x)
/// x / 2 * erfc(-x / √2)                          →  GELU(x)
/// x / 2 * (1 + tanh(√(2/π) (x + 0.044715 x³)))   →  GELU(x), approximate
/// ```
fn gelu(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.dtype(op.output()).is_float() && is_near(product.coefficient, 0.5))?;

    for (x, gate) in product.pairs() {
        let is_approximate = match_tanh_gate(b, gate, x).is_some();
        if is_approximate || erf_gate_input(b, gate) == Some(x) {
            let options = attrs![APPROXIMATE = is_approximate];
            return b.emit(Code::Gelu, &[x], options).ok();
        }
    }
    None
}

/// `x` where `value` is `function(coefficient * x)` and is used nowhere else.
fn scaled_argument(b: &Builder, value: Value, function: Code, coefficient: f64) -> Option<Value> {
    let call = b.solely_made_by(value, function)?;
    Product::of_value(b, call.inputs[0]).sole_factor(coefficient)
}

/// `x` where `gate` is `1 + erf(x / √2)` or `erfc(-x / √2)`.
fn erf_gate_input(b: &Builder, gate: Value) -> Option<Value> {
    match before_adding(b, gate, 1.0) {
        Some(erf) => scaled_argument(b, erf, Code::Erf, FRAC_1_SQRT_2),
        None => scaled_argument(b, gate, Code::Erfc, -FRAC_1_SQRT_2),
    }
}

/// Matches `1 + tanh(√(2/π) (x + 0.044715 x³))`.
fn match_tanh_gate(b: &Builder, gate: Value, x: Value) -> Option<()> {
    let tanh = before_adding(b, gate, 1.0)?;
    let polynomial = scaled_argument(b, tanh, Code::Tanh, FRAC_2_PI.sqrt())?;
    let sum = b.solely_made_by(polynomial, Code::Add)?;
    let (_, cubic_term) = both_orders(&sum).find(|&(linear_term, _)| linear_term == x)?;

    let cubic = Product::of_value(b, cubic_term);
    require(is_near(cubic.coefficient, GELU_CUBIC_COEFFICIENT))?;
    match cubic.factors[..] {
        [cube] => {
            let power = b.made_by(cube, Code::Pow)?;
            require(power.inputs[0] == x && b.with_number(&power)? == (x, 3.0))
        }
        _ => require(cubic.factors == [x; 3]),
    }
}

/// `1 / (1 + exp(-x))` → `LOGISTIC(x)`
fn logistic(b: &mut Builder, op: &Op) -> Option<Value> {
    let (divisor, dividend) = b.with_number(op)?;
    require(divisor == op.inputs[1] && dividend == 1.0 && b.is_f32(op.output()))?;

    let exponential = before_adding(b, divisor, 1.0)?;
    let exponent = b.operand_of(exponential, Code::Exp)?;
    let x = b.negated(exponent)?;
    b.apply(Code::Logistic, &[x]).ok()
}

/// `x` and the finite constant `slope`, where `value` is `x * slope`, has the shape of `x` and is
/// used nowhere else.
fn sloped(b: &Builder, value: Value) -> Option<(Value, Value)> {
    let product = b.solely_made_by(value, Code::Mul)?;
    let (x, slope) = b.with_constant(&product)?;
    require(b.finite_constant(slope).is_some() && b.absorbs(x, slope))?;
    Some((x, slope))
}

/// Emits `x > 0 ? x : slope * x`: LEAKY_RELU for one slope, and PRELU for several.
fn leaky_relu(b: &mut Builder, x: Value, slope: Value) -> Option<Value> {
    if let Some(alpha) = b.uniform_value(slope) {
        let options = attrs![ALPHA = alpha as f32];
        return b.emit(Code::LeakyRelu, &[x], options).ok();
    }
    require(b.ty(x).rank()? <= SAFE_RANK)?;
    b.apply(Code::Prelu, &[x, slope]).ok()
}

/// `max(x, slope * x)` → `leaky_relu(x, slope)`, for `0 < slope ≤ 1`
///
/// A slope of zero would make NaN of an infinite `x`.
fn leaky_maximum(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, slope) = both_orders(op).find_map(|(x, other)| {
        let (scaled, slope) = sloped(b, other)?;
        (scaled == x).then_some((x, slope))
    })?;

    let is_fraction = |&slope: &f32| 0.0 < slope && slope <= 1.0;
    require(b.as_constant(slope)?.values().iter().all(is_fraction))?;
    leaky_relu(b, x, slope)
}

/// `x > 0 ? x : slope * x` → `leaky_relu(x, slope)`, with any of `>`, `≥`, `<` and `≤`
fn leaky_choice(b: &mut Builder, op: &Op) -> Option<Value> {
    let test = b.source(op.inputs[0])?;
    let (if_positive, if_negative) = match test.code {
        Code::Greater | Code::GreaterEqual => (op.inputs[1], op.inputs[2]),
        Code::Less | Code::LessEqual => (op.inputs[2], op.inputs[1]),
        _ => return None,
    };

    let (x, slope) = sloped(b, if_negative)?;
    require(if_positive == x)?;
    require(test.inputs[0] == x && b.with_number(&test)? == (x, 0.0))?;
    leaky_relu(b, x, slope)
}

/// `factor * min(x, 0)`, or `factor * relu(-x)`, which is its negation.
struct NegativePart {
    x: Value,
    factor: Value,
    is_negated: bool,
}

impl NegativePart {
    fn of(b: &Builder, value: Value, x: Value) -> Option<NegativePart> {
        let (part, factor) = sloped(b, value)?;
        let part = b.source(part)?;

        let is_negated = part.code == Code::Relu && b.negated(part.inputs[0]) == Some(x);
        if !is_negated {
            let clamp = Clamp::of(b, &part)?;
            require(clamp.x == x && clamp.has_bounds(f64::NEG_INFINITY, 0.0))?;
        }
        Some(NegativePart {
            x,
            factor,
            is_negated,
        })
    }
}

/// ```text
/// relu(x) ± factor * min(x, 0)  →  leaky_relu(x, ±factor)
/// relu(x) ∓ factor * relu(-x)   →  leaky_relu(x, ±factor)
/// ```
fn leaky_sum(b: &mut Builder, op: &Op) -> Option<Value> {
    let part = equivalent_orders(op).find_map(|(positive, negative)| {
        let x = b.operand_of(positive, Code::Relu)?;
        NegativePart::of(b, negative, x)
    })?;

    let is_subtracted = op.code == Code::Sub;
    let slope = if part.is_negated == is_subtracted {
        part.factor
    } else {
        b.neg(part.factor).ok()?
    };
    leaky_relu(b, part.x, slope)
}
