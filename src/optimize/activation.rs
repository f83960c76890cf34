//! Recognises activation functions that exporters spell out.

use super::pattern::{both_orders, is_near, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;

pub const RULES: &[Rule] = rules![clamp_as_relu: Maximum | Minimum | Relu, hard_swish: Mul | Div, gelu: Mul | Div, logistic: Div, leaky_maximum: Maximum, leaky_choice: SelectV2 | Select, leaky_sum: Add | Sub];

/// The bounds that a Relu, a Maximum or a Minimum with a number puts on its operand.
fn bounds(b: &Builder, op: &Op) -> Option<(Value, f64, f64)> {
    match op.code {
        Code::Relu => Some((op.inputs[0], 0.0, f64::INFINITY)),
        Code::Maximum => b.with_number(op).map(|(x, low)| (x, low, f64::INFINITY)),
        Code::Minimum => b
            .with_number(op)
            .map(|(x, high)| (x, f64::NEG_INFINITY, high)),
        _ => None,
    }
}

fn clamp_as_relu(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, low, high) = bounds(b, op).filter(|_| b.is_f32(op.output()))?;
    let inner = b.sole_source(x).and_then(|inner| bounds(b, &inner));
    let both = inner
        .filter(|inner| !(inner.1 + low).is_nan() && !(inner.2 + high).is_nan())
        .map(|inner| (inner.0, low.max(inner.1), high.min(inner.2)));
    match both {
        Some((x, 0.0, 6.0)) => b.apply(Code::Relu6, &[x]).ok(),
        Some((x, -1.0, 1.0)) => b.apply(Code::ReluN1To1, &[x]).ok(),
        _ if op.code == Code::Maximum && low == 0.0 => b.apply(Code::Relu, &[x]).ok(),
        _ => None,
    }
}

/// A product of computed factors and a number, however its multiplications are grouped.
struct Product {
    factors: Vec<Value>,
    number: f64,
}

impl Product {
    /// No activation has more factors, and the bound keeps a long chain of products linear.
    const MOST_OPS: usize = 5;

    fn of(b: &Builder, op: &Op) -> Product {
        let mut product = Product {
            factors: Vec::new(),
            number: 1.0,
        };
        product.include(b, op, &mut { Product::MOST_OPS });
        product
    }

    fn of_value(b: &Builder, value: Value) -> Product {
        let mut product = Product {
            factors: Vec::new(),
            number: 1.0,
        };
        product.include_value(b, value, &mut { Product::MOST_OPS });
        product
    }

    fn include_value(&mut self, b: &Builder, value: Value, budget: &mut usize) {
        match b.sole_source(value).filter(|_| *budget > 0) {
            Some(op) => self.include(b, &op, budget),
            None => self.factors.push(value),
        }
    }

    fn include(&mut self, b: &Builder, op: &Op, budget: &mut usize) {
        *budget -= 1;
        let number = || b.with_number(op);
        let operands = match op.code {
            Code::Mul => number().map_or(op.inputs.to_vec(), |(x, number)| self.times(number, x)),
            Code::Square => vec![op.inputs[0]; 2],
            Code::Neg => self.times(-1.0, op.inputs[0]),
            Code::Div if let Some((x, number)) = number().filter(|&(x, _)| x == op.inputs[0]) => {
                self.times(number.recip(), x)
            }
            _ => return self.factors.push(op.output()),
        };
        operands
            .into_iter()
            .for_each(|operand| self.include_value(b, operand, budget));
    }

    fn times(&mut self, number: f64, rest: Value) -> Vec<Value> {
        self.number *= number;
        vec![rest]
    }

    /// The two computed factors, each way round.
    fn pairs(&self) -> impl Iterator<Item = (Value, Value)> + use<> {
        let pairs = if let [x, y] = self.factors[..] {
            vec![(x, y), (y, x)]
        } else {
            Vec::new()
        };
        pairs.into_iter()
    }

    fn is(&self, number: f64, factors: &[Value]) -> bool {
        is_near(self.number, number) && self.factors == factors
    }
}

/// `x` where `value` is `x + number` and is used nowhere else.
fn minus_number(b: &Builder, value: Value, number: f64) -> Option<Value> {
    b.with_number(&*b.solely_made_by(value, Code::Add)?)
        .filter(|(_, found)| *found == number)
        .map(|(x, _)| x)
}

/// `x * relu6(x + 3) / 6`
fn hard_swish(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.is_f32(op.output()) && is_near(product.number, 1.0 / 6.0))?;
    let is_gate = |x, gate| {
        b.solely_made_by(gate, Code::Relu6)
            .is_some_and(|relu| minus_number(b, relu.inputs[0], 3.0) == Some(x))
    };
    let (x, _) = product.pairs().find(|&(x, gate)| is_gate(x, gate))?;
    b.apply(Code::HardSwish, &[x]).ok()
}

/// `x / 2` times `1 + erf(x / √2)`, `erfc(-x / √2)` or `1 + tanh(√(2/π) (x + 0.044715 x³))`.
fn gelu(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.dtype(op.output()).is_float() && is_near(product.number, 0.5))?;
    let (x, approximate) = product
        .pairs()
        .find_map(|(x, gate)| Some((x, gelu_gate(b, x, gate)?)))?;
    b.emit(Code::Gelu, &[x], attrs![APPROXIMATE = approximate])
        .ok()
}

/// Whether `gate` is the approximate form of GELU's gate for `x`; `None` if it is neither form.
fn gelu_gate(b: &Builder, x: Value, gate: Value) -> Option<bool> {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    let function = b.sole_source(minus_number(b, gate, 1.0).unwrap_or(gate))?;
    let (argument, has_one) = (
        Product::of_value(b, *function.inputs.first()?),
        function.output() != gate,
    );
    match (function.code, has_one) {
        (Code::Erf, true) => argument.is(FRAC_1_SQRT_2, &[x]).then_some(false),
        (Code::Erfc, false) => argument.is(-FRAC_1_SQRT_2, &[x]).then_some(false),
        (Code::Tanh, true)
            if is_near(argument.number, FRAC_2_PI.sqrt()) && argument.factors.len() == 1 =>
        {
            let sum = b.solely_made_by(argument.factors[0], Code::Add)?;
            let (_, cubic) = both_orders(&sum).find(|&(linear, _)| linear == x)?;
            let cubic = Product::of_value(b, cubic);
            let is_cube = |value| {
                b.made_by(value, Code::Pow)
                    .is_some_and(|pow| pow.inputs[0] == x && b.with_number(&pow) == Some((x, 3.0)))
            };
            (is_near(cubic.number, 0.044715)
                && (cubic.factors == [x; 3]
                    || matches!(cubic.factors[..], [only] if is_cube(only))))
            .then_some(true)
        }
        _ => None,
    }
}

/// `1 / (1 + exp(-x))`
fn logistic(b: &mut Builder, op: &Op) -> Option<Value> {
    let (divisor, _) = b
        .with_number(op)
        .filter(|&found| found == (op.inputs[1], 1.0) && b.is_f32(op.output()))?;
    let x = b.negated(b.made_by(minus_number(b, divisor, 1.0)?, Code::Exp)?.inputs[0])?;
    b.apply(Code::Logistic, &[x]).ok()
}

/// The operand and the finite constant of a product that has the operand's shape and is used nowhere else.
fn sloped(b: &Builder, value: Value) -> Option<(Value, Value)> {
    let (x, slope) = b.with_constant(&*b.solely_made_by(value, Code::Mul)?)?;
    (b.finite_constant(slope).is_some() && b.absorbs(x, slope)).then_some((x, slope))
}

/// `x` where it is positive, and `slope * x` elsewhere.
fn leaky_relu(b: &mut Builder, x: Value, slope: Value) -> Option<Value> {
    match b.uniform_value(slope) {
        Some(alpha) => b
            .emit(Code::LeakyRelu, &[x], attrs![ALPHA = alpha as f32])
            .ok(),
        None => require(b.ty(x).rank()? <= 4).and_then(|()| b.apply(Code::Prelu, &[x, slope]).ok()),
    }
}

/// `max(x, slope * x)`. A slope of zero would make NaN of an infinite `x`.
fn leaky_maximum(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, slope) =
        both_orders(op).find_map(|(x, other)| sloped(b, other).filter(|found| found.0 == x))?;
    require(
        b.as_constant(slope)?
            .values::<f32>()
            .iter()
            .all(|&slope| 0.0 < slope && slope <= 1.0),
    )?;
    leaky_relu(b, x, slope)
}

/// `x > 0 ? x : slope * x`, with any of the four orderings.
fn leaky_choice(b: &mut Builder, op: &Op) -> Option<Value> {
    let test = b.source(op.inputs[0])?;
    let (positive, negative) = match test.code {
        Code::Greater | Code::GreaterEqual => (op.inputs[1], op.inputs[2]),
        Code::Less | Code::LessEqual => (op.inputs[2], op.inputs[1]),
        _ => return None,
    };
    let (x, slope) = sloped(b, negative)?;
    require(x == positive && x == test.inputs[0] && b.with_number(&test)? == (x, 0.0))?;
    leaky_relu(b, x, slope)
}

/// `relu(x)` plus or minus a multiple of `relu(-x)` or of `min(x, 0)`.
fn leaky_sum(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, factor, is_flipped) = both_orders(op)
        .take(if op.code == Code::Sub { 1 } else { 2 })
        .find_map(|(y, z)| {
            let (x, (part, factor)) = (b.made_by(y, Code::Relu)?.inputs[0], sloped(b, z)?);
            let part = b.source(part)?;
            let is_flipped = part.code == Code::Relu && b.negated(part.inputs[0]) == Some(x);
            (is_flipped || bounds(b, &part) == Some((x, f64::NEG_INFINITY, 0.0)))
                .then_some((x, factor, is_flipped))
        })?;
    let slope = if is_flipped == (op.code == Code::Sub) {
        factor
    } else {
        b.neg(factor).ok()?
    };
    leaky_relu(b, x, slope)
}
