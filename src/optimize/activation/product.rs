//! Flattens a tree of multiplications, so that a rule need not know how an exporter grouped them.

use crate::ir::{Graph, Op, Value};
use crate::optimize::pattern::is_near;
use crate::schema::Code;

/// No activation has more factors, and the bound keeps a long chain of products linear.
const MOST_OPS: usize = 5;

/// `coefficient * factors[0] * factors[1] * ...`
pub struct Product {
    pub coefficient: f64,
    pub factors: Vec<Value>,
    /// How many more ops may be looked into.
    budget: usize,
}

impl Product {
    /// The result of `op`, whatever else uses it.
    pub fn of(graph: &Graph, op: &Op) -> Product {
        let mut product = Product::one();
        product.include_op(graph, op);
        product
    }

    /// A value that has other users stays a single factor.
    pub fn of_value(graph: &Graph, value: Value) -> Product {
        let mut product = Product::one();
        product.include(graph, value);
        product
    }

    fn one() -> Product {
        Product {
            coefficient: 1.0,
            factors: Vec::new(),
            budget: MOST_OPS,
        }
    }

    fn include(&mut self, graph: &Graph, value: Value) {
        match graph.sole_source(value) {
            Some(op) if self.budget > 0 => self.include_op(graph, &op),
            _ => self.factors.push(value),
        }
    }

    fn include_op(&mut self, graph: &Graph, op: &Op) {
        self.budget -= 1;

        if let Some((x, coefficient)) = multiple(graph, op) {
            self.coefficient *= coefficient;
            self.include(graph, x);
            return;
        }
        match op.code {
            Code::Mul => {
                self.include(graph, op.inputs[0]);
                self.include(graph, op.inputs[1]);
            }
            Code::Square => {
                self.include(graph, op.inputs[0]);
                self.include(graph, op.inputs[0]);
            }
            _ => self.factors.push(op.output()),
        }
    }

    /// The factors each way round, if there are two.
    pub fn pairs(&self) -> Vec<(Value, Value)> {
        match self.factors[..] {
            [x, y] => vec![(x, y), (y, x)],
            _ => Vec::new(),
        }
    }

    /// `x` where the product is `coefficient * x`.
    pub fn sole_factor(&self, coefficient: f64) -> Option<Value> {
        match self.factors[..] {
            [x] if is_near(self.coefficient, coefficient) => Some(x),
            _ => None,
        }
    }
}

/// `x` and a number, where `op` computes their product.
fn multiple(graph: &Graph, op: &Op) -> Option<(Value, f64)> {
    match op.code {
        Code::Mul => graph.with_number(op),
        Code::Neg => Some((op.inputs[0], -1.0)),
        Code::Div => {
            let (x, divisor) = graph.with_number(op)?;
            (x == op.inputs[0]).then_some((x, divisor.recip()))
        }
        _ => None,
    }
}
