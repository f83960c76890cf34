//! Elementwise arithmetic, comparisons and casts.

mod bits;
mod dequantize;

use super::prelude::*;
use crate::legalize::registry::{self, Lower};
use crate::ops::broadcast_dims;

const COMPOSITION: &str = "_UnaryOpsComposition";

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let arithmetic = vec![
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
        one("Cast", cast),
        one("Bitcast", |b, n| b.bitcast(n.input()?, n.attr("type")?)),
        one("Dequantize", dequantize::dequantize),
        one("ToBool", to_bool),
        direct("Atan2", Code::Atan2),
        one("Atan", |b, n| {
            let operands = [n.input()?, b.scalar_like(n.input()?, 1.0)];
            b.apply(Code::Atan2, &operands)
        }),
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
        one("TruncateDiv", truncate_div),
        one("Mod TruncateMod", truncate_mod),
        one("ClipByValue", |b, n| {
            let [x, low, high] = n.inputs()?;
            b.minimum(high, x)
                .and_then(|lowered| b.maximum(low, lowered))
        }),
        one("ApproximateEqual", |b, n| {
            let difference = b.apply(Code::Sub, n.all_inputs())?;
            let distance = b.abs(difference)?;
            b.less(distance, f64::from(n.attr_or("tolerance", 1e-5f32)?))
        }),
        one("DivNoNan", |b, n| {
            zero_where_zero(b, n, 1, |b, x, y| b.div(x, y))
        }),
        one("MulNoNan", |b, n| {
            zero_where_zero(b, n, 1, |b, x, y| b.mul(x, y))
        }),
        one("Xdivy", |b, n| {
            zero_where_zero(b, n, 0, |b, x, y| b.div(x, y))
        }),
        one("Xlogy", |b, n| {
            zero_where_zero(b, n, 0, |b, x, y| b.log(y).and_then(|log| b.mul(x, log)))
        }),
        one("Xlog1py", |b, n| {
            zero_where_zero(b, n, 0, |b, x, y| {
                b.apply(Code::Log1p, &[y]).and_then(|log| b.mul(x, log))
            })
        }),
        one("IsNan", |b, n| b.not_equal(n.input()?, n.input()?)),
        one("IsInf", |b, n| {
            b.abs(n.input()?)
                .and_then(|size| b.equal(size, f64::INFINITY))
        }),
        one("IsFinite", |b, n| {
            b.abs(n.input()?)
                .and_then(|size| b.less(size, f64::INFINITY))
        }),
        one("SqrtGrad", sqrt_grad),
        one("RsqrtGrad", rsqrt_grad),
        one(COMPOSITION, unary_composition),
        one("AddN AccumulateNV2", |b, n| {
            if let &[only] = n.all_inputs() {
                Ok(only)
            } else {
                b.apply(Code::AddN, n.all_inputs())
            }
        })
        .ignoring(&["shape"]),
    ];
    [arithmetic, bits::rows()].concat()
}

/// On request, tensors whose shapes do not broadcast are simply unequal.
fn equality(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [x, y] = n.inputs()?;
    if !n.attr_or("incompatible_shape_error", true)?
        && let (Some(x), Some(y)) = (&b.ty(x).dims, &b.ty(y).dims)
        && broadcast_dims(x, y).is_err()
    {
        return Ok(b.scalar(DType::Bool, f64::from(code == Code::NotEqual)));
    }
    b.apply(code, &[x, y])
}

/// A vector of conditions picks rows here, whereas broadcasting would have it pick columns.
fn select(b: &mut Builder, n: &Node) -> Result<Value> {
    let [condition, x, y] = n.inputs()?;
    let rank = b.ty(condition).rank();
    let may_pick_rows = rank.is_none_or(|rank| rank == 1 && b.ty(x).rank() != Some(1));
    let same_shapes = [x, y]
        .iter()
        .all(|&choice| b.ty(choice).same_shape(b.ty(condition)));
    let broadcasting_agrees = !may_pick_rows && (rank == Some(0) || same_shapes);
    if broadcasting_agrees {
        return b.select(condition, x, y);
    }
    let chosen = b.apply(Code::Select, &[condition, x, y])?;
    // The kernel leaves a result of one element in its declared shape, which for an unknown rank is a scalar's.
    if b.ty(chosen).rank().is_some() {
        Ok(chosen)
    } else {
        b.shape(x).and_then(|shape| b.reshape(chosen, shape))
    }
}

fn cast(b: &mut Builder, n: &Node) -> Result<Value> {
    let (x, to): (_, DType) = (n.input()?, n.attr("DstT")?);
    let from = b.dtype(x);
    let has_mantissa = |dtype: DType| dtype.is_float() || dtype.is_complex();
    if n.flag("Truncate")?
        && has_mantissa(from)
        && has_mantissa(to)
        && from != to
        && to.size() <= from.size()
    {
        unsupported!("TFLite rounds when it casts {from} to {to}, and cannot truncate");
    }
    b.cast(x, to)
}

/// A scalar is true unless it is zero or the empty string; any other tensor, unless it has no elements.
fn to_bool(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    if b.rank(x)? > 0 {
        let shape = b.shape(x)?;
        let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
        return b.cast(count, DType::Bool);
    }
    if b.dtype(x) != DType::String {
        return b.cast(x, DType::Bool);
    }
    let empty = b.constant(Tensor::zeros(DType::String, &[]));
    b.not_equal(x, empty)
}

fn truncate_div(b: &mut Builder, n: &Node) -> Result<Value> {
    let quotient = b.apply(Code::Div, n.all_inputs())?;
    if b.dtype(quotient).is_integer() {
        return Ok(quotient);
    }
    let (negative, up, down) = (
        b.less(quotient, 0.0)?,
        b.apply(Code::Ceil, &[quotient])?,
        b.floor(quotient)?,
    );
    b.select(negative, up, down)
}

/// The remainder has the sign of the dividend. For floats, FLOOR_MOD is exact and a quotient is not.
fn truncate_mod(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, y] = n.inputs()?;
    if b.dtype(x).is_integer() {
        let quotient = b.div(x, y)?;
        let multiple = b.mul(quotient, y)?;
        return b.sub(x, multiple);
    }
    let (dividend, divisor) = (b.abs(x)?, b.abs(y)?);
    let (remainder, sign) = (b.floor_mod(dividend, divisor)?, b.sign(x)?);
    b.mul(remainder, sign)
}

fn unscaled_bessel(b: &mut Builder, x: Value, scaled: Code) -> Result<Value> {
    let size = b.abs(x)?;
    let (scaled, scale) = (b.apply(scaled, &[x])?, b.exp(size)?);
    b.mul(scaled, scale)
}

/// `formula`, except that the result is zero wherever input `decisive` is, whatever the other holds.
fn zero_where_zero(
    b: &mut Builder,
    n: &Node,
    decisive: usize,
    formula: fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    let inputs @ [x, y] = n.inputs()?;
    ensure!(b.dtype(x).size() > 0, "it does not take {}", b.dtype(x));
    let (is_zero, result) = (b.equal(inputs[decisive], 0.0)?, formula(b, x, y)?);
    if b.uniform_value(is_zero) == Some(0.0) {
        Ok(result)
    } else {
        b.select(is_zero, 0.0, result)
    }
}

fn sqrt_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let [y, gradient] = n.inputs()?;
    let half = b.mul(gradient, 0.5)?;
    b.div(half, y)
}

fn rsqrt_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let [y, gradient] = n.inputs()?;
    let (square, scaled) = (b.square(y)?, b.mul(gradient, y)?);
    let product = b.mul(square, scaled)?;
    b.mul(product, -0.5)
}

/// TensorFlow's graph optimizer joins a chain of unary ops into one node.
fn unary_composition(b: &mut Builder, n: &Node) -> Result<Value> {
    n.attr::<Vec<String>>("op_names")?
        .iter()
        .try_fold(n.input()?, |x, name| {
            match registry::find(name)
                .filter(|_| name != COMPOSITION)
                .map(|lowering| lowering.lower)
            {
                Some(Lower::Direct(code)) => b.apply(code, &[x]),
                Some(Lower::One(lower)) => lower(b, &Node::new(n.definition, &[], vec![x])),
                _ => unsupported!("tf2lite cannot convert the op {name} in it"),
            }
        })
}
