//! Recognises activation functions that exporters spell out.

use super::pattern::{is_near, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;

pub const RULES: &[Rule] = rules![clamp_as_relu: Maximum | Minimum | Relu, hard_swish: Mul | Div, gelu: Mul | Div];

/// The bounds that a Relu, a Maximum or a Minimum with a number puts on its operand.
fn bounds(b: &Builder, op: &Op) -> Option<(Value, f64, f64)> {
    match op.code {
        Code::Relu => Some((op.inputs[0], 0.0, f64::INFINITY)),
        Code::Maximum => b.with_number(op).map(|(x, low)| (x, low, f64::INFINITY)),
        Code::Minimum => b.with_number(op).map(|(x, high)| (x, f64::NEG_INFINITY, high)),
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
        let mut product = Product { factors: Vec::new(), number: 1.0 };
        product.include(b, op, &mut { Product::MOST_OPS });
        product
    }

    fn of_value(b: &Builder, value: Value) -> Product {
        let mut product = Product { factors: Vec::new(), number: 1.0 };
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
            Code::Mul => number().map_or(op.inputs.clone(), |(x, number)| self.times(number, x)),
            Code::Neg => self.times(-1.0, op.inputs[0]),
            Code::Div if let Some((x, number)) = number().filter(|&(x, _)| x == op.inputs[0]) => {
                self.times(number.recip(), x)
            }
            _ => return self.factors.push(op.output()),
        };
        operands.into_iter().for_each(|operand| self.include_value(b, operand, budget));
    }

    fn times(&mut self, number: f64, rest: Value) -> Vec<Value> {
        self.number *= number;
        vec![rest]
    }

    /// The two computed factors, each way round.
    fn pairs(&self) -> impl Iterator<Item = (Value, Value)> + use<> {
        let pairs = if let [x, y] = self.factors[..] { vec![(x, y), (y, x)] } else { Vec::new() };
        pairs.into_iter()
    }

    fn is(&self, number: f64, factors: &[Value]) -> bool {
        is_near(self.number, number) && self.factors == factors
    }
}

/// `x` where `value` is `x + number` and is used nowhere else.
fn minus_number(b: &Builder, value: Value, number: f64) -> Option<Value> {
    b.with_number(&*b.solely_made_by(value, Code::Add)?).filter(|(_, found)| *found == number).map(|(x, _)| x)
}

/// `x * relu6(x + 3) / 6`
fn hard_swish(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.is_f32(op.output()) && is_near(product.number, 1.0 / 6.0))?;
    let is_gate = |x, gate| {
        b.solely_made_by(gate, Code::Relu6).is_some_and(|relu| minus_number(b, relu.inputs[0], 3.0) == Some(x))
    };
    let (x, _) = product.pairs().find(|&(x, gate)| is_gate(x, gate))?;
    b.apply(Code::HardSwish, &[x]).ok()
}

/// `x / 2` times `1 + erf(x / √2)`, `erfc(-x / √2)` or `1 + tanh(√(2/π) (x + 0.044715 x³))`.
fn gelu(b: &mut Builder, op: &Op) -> Option<Value> {
    let product = Product::of(b, op);
    require(b.dtype(op.output()).is_float() && is_near(product.number, 0.5))?;
    let (x, approximate) = product.pairs().find_map(|(x, gate)| Some((x, gelu_gate(b, x, gate)?)))?;
    b.emit(Code::Gelu, &[x], attrs![APPROXIMATE = approximate]).ok()
}

/// Whether `gate` is the approximate form of GELU's gate for `x`; `None` if it is neither form.
fn gelu_gate(b: &Builder, x: Value, gate: Value) -> Option<bool> {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    let function = b.sole_source(minus_number(b, gate, 1.0).unwrap_or(gate))?;
    let (argument, has_one) = (Product::of_value(b, *function.inputs.first()?), function.output() != gate);
    match (function.code, has_one) {
        (Code::Erf, true) => argument.is(FRAC_1_SQRT_2, &[x]).then_some(false),
        (Code::Erfc, false) => argument.is(-FRAC_1_SQRT_2, &[x]).then_some(false),
        (Code::Tanh, true) if is_near(argument.number, FRAC_2_PI.sqrt()) && argument.factors.len() == 1 => {
            let sum = b.solely_made_by(argument.factors[0], Code::Add)?;
            let (_, cubic) = super::pattern::both_orders(&sum).find(|&(linear, _)| linear == x)?;
            let cubic = Product::of_value(b, cubic);
            let is_cube = |value| {
                b.made_by(value, Code::Pow)
                    .is_some_and(|pow| pow.inputs[0] == x && b.with_number(&pow) == Some((x, 3.0)))
            };
            (is_near(cubic.number, 0.044715)
                && (cubic.factors == [x; 3] || matches!(cubic.factors[..], [only] if is_cube(only))))
            .then_some(true)
        }
        _ => None,
    }
}
