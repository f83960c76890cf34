//! Recognises a special function that an exporter has replaced by its approximation.
//!
//! JAX writes erfc as some sixty ops, and so hides the GELU around it. The polynomials' coefficients and their grouping
//! differ between releases. So the rule asks only for the outline, a few ranges with arithmetic in each, and then
//! evaluates the ops on a fine grid.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::{self, Builder};
use crate::schema::Code;
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;

pub const RULES: &[Rule] = rules![erfc: SelectV2];

const MOST_OPS: usize = 100;
/// Of the comparisons that tell the ranges apart.
const MOST_RANGES: usize = 4;
/// The grid has this many points in each unit, up to where erfc is zero or two in float32.
const GRID: (i32, i32) = (64, 11);

/// `|x| < 1 ? polynomial(x) : rational(x) * exp(-x²)` → `ERFC(x)`
fn erfc(b: &mut Builder, op: &Op) -> Option<Value> {
    let test = b.made_by(op.inputs[0], Code::Less)?;
    require(b.is_f32(op.output()) && b.uniform_value(test.inputs[1])? == 1.0)?;
    let x = b.operand_of(test.inputs[0], Code::Abs)?;
    require(b.is_f32(x))?;

    let (density, reach) = GRID;
    let grid = (-reach * density..=reach * density).map(|step| step as f32 / density as f32);
    let points: Vec<_> = grid.chain([-1e4, 1e4]).collect();
    let mut trial = Trial {
        b,
        x,
        known: FxHashMap::from_iter([(x, Tensor::vector(points.clone()))]),
        op_count: 0,
        comparison_count: 0,
    };
    let results = trial
        .evaluate(op.output())
        .filter(|results| results.len() == points.len())?;

    let agrees = |(&point, &result): (&f32, &f32)| {
        let exact = libm::erfc(point.into());
        (f64::from(result) - exact).abs() <= 2e-5 * exact + 1e-30
    };
    require(
        points
            .iter()
            .zip(results.values::<f32>().iter())
            .all(agrees),
    )?;
    b.apply(Code::Erfc, &[x]).ok()
}

/// Evaluates arithmetic on `x` and single numbers, for a vector of points.
struct Trial<'a, 'g> {
    b: &'a Builder<'g>,
    x: Value,
    known: FxHashMap<Value, Tensor>,
    op_count: usize,
    comparison_count: usize,
}

impl Trial<'_, '_> {
    fn evaluate(&mut self, value: Value) -> Option<Tensor> {
        use Code::*;
        if let Some(known) = self.known.get(&value) {
            return Some(known.clone());
        }
        if let Some(constant) = self.b.as_constant(value) {
            require(self.b.absorbs(self.x, value))?;
            return Some(Tensor::scalar(constant.uniform_value()?).cast(constant.dtype()));
        }

        let op = self.b.source(value)?;
        require(matches!(
            op.code,
            Add | Sub | Mul | Div | Neg | Abs | Square | Exp | Less | SelectV2
        ))?;
        self.op_count += 1;
        self.comparison_count += usize::from(op.code == Less);
        require(self.op_count <= MOST_OPS && self.comparison_count <= MOST_RANGES)?;
        let operands: Vec<_> = op
            .inputs
            .iter()
            .map(|&input| self.evaluate(input).map(Some))
            .collect::<Option<_>>()?;
        let result = ops::evaluate(op.code, &op.attrs, &operands).ok()?.pop()?;
        self.known.insert(value, result.clone());
        Some(result)
    }
}
