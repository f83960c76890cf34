//! Elementwise arithmetic, comparisons and casts.

mod cast;
mod dequantize;

use super::prelude::*;
use crate::compose::{bits, math};
use crate::legalize::registry::{self, Lower};
use crate::ops::broadcast_dims;

const COMPOSITION: &str = "_UnaryOpsComposition";

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Abs", Code::Abs),
        direct("Add AddV2", Code::Add),
        direct("Sub", Code::Sub),
        direct("Mul", Code::Mul),
        direct("Div RealDiv", Code::Div),
        direct("FloorDiv", Code::FloorDiv),
        direct("FloorMod", Code::FloorMod),
        direct("Maximum", Code::Maximum),
        direct("Minimum", Code::Minimum),
        direct("Pow", Code::Pow),
        direct("SquaredDifference", Code::SquaredDifference),
        direct("Neg", Code::Neg),
        direct("Sign", Code::Sign),
        direct("Square", Code::Square),
        direct("Sqrt", Code::Sqrt),
        direct("Rsqrt", Code::Rsqrt),
        direct("Exp", Code::Exp),
        direct("Log", Code::Log),
        direct("Sin", Code::Sin),
        direct("Cos", Code::Cos),
        direct("Floor", Code::Floor),
        direct("Ceil", Code::Ceil),
        direct("Round Rint", Code::Round),
        direct("Erf", Code::Erf),
        direct("Erfc", Code::Erfc),
        one("Equal", |b, n| equality(b, n, Code::Equal)),
        one("NotEqual", |b, n| equality(b, n, Code::NotEqual)),
        direct("Less", Code::Less),
        direct("LessEqual", Code::LessEqual),
        direct("Greater", Code::Greater),
        direct("GreaterEqual", Code::GreaterEqual),
        direct("LogicalAnd", Code::LogicalAnd),
        direct("LogicalOr", Code::LogicalOr),
        direct("LogicalNot", Code::LogicalNot),
        direct("SelectV2", Code::SelectV2),
        one("Select", select),
        one("Cast", cast::cast),
        one("Bitcast", |b, n| b.bitcast(n.input()?, n.attr("type")?)),
        one("Dequantize", dequantize::dequantize),
        one("ToBool", cast::to_bool),
        direct("Atan2", Code::Atan2),
        one("Atan", |b, n| math::atan(b, n.input()?)),
        direct("Tan", Code::Tan),
        direct("Asin", Code::Asin),
        direct("Acos", Code::Acos),
        direct("Sinh", Code::Sinh),
        direct("Cosh", Code::Cosh),
        direct("Asinh", Code::Asinh),
        direct("Acosh", Code::Acosh),
        direct("Atanh", Code::Atanh),
        direct("Erfinv", Code::Erfinv),
        direct("Ndtri", Code::Ndtri),
        direct("BesselI0e", Code::BesselI0e),
        direct("BesselI1e", Code::BesselI1e),
        one("BesselI0", |b, n| {
            unscaled_bessel(b, n.input()?, Code::BesselI0e)
        }),
        one("BesselI1", |b, n| {
            unscaled_bessel(b, n.input()?, Code::BesselI1e)
        }),
        direct("Digamma", Code::Digamma),
        direct("Expm1", Code::Expm1),
        direct("Log1p", Code::Log1p),
        direct("Lgamma", Code::Lgamma),
        one("Inv Reciprocal", |b, n| b.div(1.0, n.input()?)),
        one("TruncateDiv", |b, n| {
            let [x, y] = n.inputs()?;
            let quotient = b.div(x, y)?;
            math::truncate(b, quotient)
        }),
        one("Mod TruncateMod", |b, n| math::truncate_mod(b, n.inputs()?)),
        one("ClipByValue", clip),
        one("ApproximateEqual", approximate_equal),
        one("DivNoNan", |b, n| {
            zero_where_zero(b, n, Guarded::Y, |b, x, y| b.div(x, y))
        }),
        one("MulNoNan", |b, n| {
            zero_where_zero(b, n, Guarded::Y, |b, x, y| b.mul(x, y))
        }),
        one("Xdivy", |b, n| {
            zero_where_zero(b, n, Guarded::X, |b, x, y| b.div(x, y))
        }),
        one("Xlogy", |b, n| zero_where_zero(b, n, Guarded::X, x_log_y)),
        one("Xlog1py", |b, n| {
            zero_where_zero(b, n, Guarded::X, x_log1p_y)
        }),
        one("IsNan", |b, n| math::is_nan(b, n.input()?)),
        one("IsInf", |b, n| math::is_infinite(b, n.input()?)),
        one("IsFinite", |b, n| math::is_finite(b, n.input()?)),
        one("SqrtGrad", sqrt_grad),
        one("RsqrtGrad", rsqrt_grad),
        one(COMPOSITION, unary_composition),
        one("AddN AccumulateNV2", add_n).ignoring(&["shape"]),
        direct("BitwiseAnd", Code::BitwiseAnd),
        direct("BitwiseXor", Code::BitwiseXor),
        direct("RightShift", Code::RightShift),
        one("BitwiseOr", |b, n| bits::or(b, n.inputs()?)),
        one("Invert", |b, n| bits::invert(b, n.input()?)),
        one("LeftShift", |b, n| bits::left_shift(b, n.inputs()?)),
        one("PopulationCount", |b, n| {
            bits::population_count(b, n.input()?)
        }),
    ]
}

/// On request, tensors whose shapes do not broadcast are simply unequal.
fn equality(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [x, y] = n.inputs()?;
    let allows_any_shapes = !n.attr_or("incompatible_shape_error", true)?;
    if allows_any_shapes
        && let Some(x_dims) = &b.ty(x).dims
        && let Some(y_dims) = &b.ty(y).dims
        && broadcast_dims(x_dims, y_dims).is_err()
    {
        return Ok(b.scalar(DType::Bool, f64::from(code == Code::NotEqual)));
    }
    b.apply(code, &[x, y])
}

/// A vector of conditions picks rows here, whereas broadcasting would have it pick columns.
fn select(b: &mut Builder, n: &Node) -> Result<Value> {
    let [condition, x, y] = n.inputs()?;
    if selects_as_by_broadcasting(b, condition, x, y) {
        return b.select(condition, x, y);
    }

    let chosen = b.apply(Code::Select, &[condition, x, y])?;
    if b.ty(chosen).rank().is_some() {
        return Ok(chosen);
    }

    // The kernel leaves a result of one element in its declared shape, which for an unknown rank is
    // a scalar's.
    let shape = b.shape(x)?;
    b.reshape(chosen, shape)
}

fn selects_as_by_broadcasting(b: &Builder, condition: Value, x: Value, y: Value) -> bool {
    let condition = b.ty(condition);
    match condition.rank() {
        None => false,
        Some(0) => true,
        Some(1) if b.ty(x).rank() != Some(1) => false,
        Some(_) => b.ty(x).same_shape(condition) && b.ty(y).same_shape(condition),
    }
}

/// `scaled` is the Bessel function times `exp(-|x|)`.
fn unscaled_bessel(b: &mut Builder, x: Value, scaled: Code) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let scaled = b.apply(scaled, &[x])?;
    let scale = b.exp(magnitude)?;
    b.mul(scaled, scale)
}

fn clip(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, low, high] = n.inputs()?;
    let capped = b.minimum(high, x)?;
    b.maximum(low, capped)
}

fn approximate_equal(b: &mut Builder, n: &Node) -> Result<Value> {
    let difference = b.apply(Code::Sub, n.all_inputs())?;
    let distance = b.abs(difference)?;
    let tolerance = n.attr_or("tolerance", 1e-5f32)?;
    b.less(distance, f64::from(tolerance))
}

/// The operand whose zeros make the result zero.
enum Guarded {
    X,
    Y,
}

/// `formula`, except that the result is zero wherever the `guarded` operand is, whatever the other
/// holds.
fn zero_where_zero(
    b: &mut Builder,
    n: &Node,
    guarded: Guarded,
    formula: fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    let [x, y] = n.inputs()?;
    ensure!(b.dtype(x).size() > 0, "it does not take {}", b.dtype(x));

    let is_zero = match guarded {
        Guarded::X => b.equal(x, 0.0)?,
        Guarded::Y => b.equal(y, 0.0)?,
    };
    let result = formula(b, x, y)?;

    let is_never_zero = b.uniform_value(is_zero) == Some(0.0);
    if is_never_zero {
        return Ok(result);
    }
    b.select(is_zero, 0.0, result)
}

fn x_log_y(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let log = b.log(y)?;
    b.mul(x, log)
}

fn x_log1p_y(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let log = b.apply(Code::Log1p, &[y])?;
    b.mul(x, log)
}

/// `gradient / 2y`, where `y` is the square root.
fn sqrt_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let [y, gradient] = n.inputs()?;
    let half = b.mul(gradient, 0.5)?;
    b.div(half, y)
}

/// `-gradient y³ / 2`, where `y` is the reciprocal square root.
fn rsqrt_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let [y, gradient] = n.inputs()?;
    let square = b.square(y)?;
    let scaled = b.mul(gradient, y)?;
    let product = b.mul(square, scaled)?;
    b.mul(product, -0.5)
}

/// TensorFlow's graph optimizer joins a chain of unary ops into one node.
fn unary_composition(b: &mut Builder, n: &Node) -> Result<Value> {
    let ops: Vec<String> = n.attr("op_names")?;
    let mut x = n.input()?;
    for op in &ops {
        x = apply_unary(b, n, op, x)?;
    }
    Ok(x)
}

/// Lowers one `op` of the composition `n`.
fn apply_unary(b: &mut Builder, n: &Node, op: &str, x: Value) -> Result<Value> {
    // A composition that names itself would recurse without end.
    let lowering = registry::find(op).filter(|_| op != COMPOSITION);
    match lowering.map(|lowering| lowering.lower) {
        Some(Lower::Direct(code)) => b.apply(code, &[x]),
        Some(Lower::One(lower)) => lower(b, &Node::new(n.definition, &[], vec![x])),
        _ => unsupported!("tf2lite cannot convert the op {op} in it"),
    }
}

fn add_n(b: &mut Builder, n: &Node) -> Result<Value> {
    match n.all_inputs() {
        &[only] => Ok(only),
        terms => b.apply(Code::AddN, terms),
    }
}
