//! Arithmetic, comparisons and casts.

use super::promotion::{as_float, pair, promoted};
use crate::compose::{bits, math};
use crate::keras::prelude::*;
use std::f64::consts::{LN_2, LN_10, PI};

pub fn rows() -> Vec<Row> {
    let mut rows = unary_rows();
    rows.extend(binary_rows());
    rows.extend([
        op("Cast ConvertToTensor Array", "cast convert_to_tensor", cast),
        op("Clip", "clip_by_value", clip).synonyms("x=t x_min=clip_value_min x_max=clip_value_max"),
        op("Round", "math.round", round),
        op("Where", "", |b, call| select(b, call, ["x", "x1", "x2"]))
            .taking("x x1 x2")
            .synonyms("x=condition"),
        op("", "where", |b, call| {
            select(b, call, ["condition", "x", "y"])
        })
        .taking("condition"),
        op("NanToNum", "", nan_to_num),
        op("", "math.add_n", |b, call| {
            let terms = promoted(b, call.arg("x").items())?;
            terms[1..]
                .iter()
                .try_fold(terms[0], |sum, &term| b.add(sum, term))
        }),
        op("", "nn.bias_add", |b, call| {
            let [x, bias] = pair(b, call, ["x", "bias"])?;
            call.with_channels_last(b, x, |b, x| b.add(x, bias))
        }),
    ]);
    rows
}

fn unary(
    names: &'static str,
    functions: &'static str,
    compute: impl Fn(&mut Builder, Value) -> Result<Value> + Send + Sync + 'static,
) -> Row {
    op(names, functions, move |b, call| {
        let x = call.input(b)?;
        compute(b, x)
    })
}

/// An integer is first made a float.
fn float_unary(
    names: &'static str,
    functions: &'static str,
    compute: impl Fn(&mut Builder, Value) -> Result<Value> + Send + Sync + 'static,
) -> Row {
    unary(names, functions, move |b, x| {
        let x = as_float(b, x)?;
        compute(b, x)
    })
}

fn unary_rows() -> Vec<Row> {
    let of_any = |names, functions, code| unary(names, functions, move |b, x| b.apply(code, &[x]));
    let of_float =
        |names, functions, code| float_unary(names, functions, move |b, x| b.apply(code, &[x]));
    vec![
        of_any("Abs Absolute Fabs", "math.abs", Code::Abs),
        of_any("Negative", "math.negative", Code::Neg),
        of_any("Sign", "math.sign", Code::Sign),
        of_any("Square", "math.square", Code::Square),
        of_float("Sqrt", "math.sqrt", Code::Sqrt),
        of_float("Rsqrt", "math.rsqrt", Code::Rsqrt),
        of_float("Exp", "math.exp", Code::Exp),
        of_float("Expm1", "math.expm1", Code::Expm1),
        of_float("Log", "math.log", Code::Log),
        of_float("Log1p", "math.log1p", Code::Log1p),
        of_float("Sin", "math.sin", Code::Sin),
        of_float("Cos", "math.cos", Code::Cos),
        of_float("Tan", "math.tan", Code::Tan),
        of_float("Sinh", "math.sinh", Code::Sinh),
        of_float("Cosh", "math.cosh", Code::Cosh),
        of_float("Tanh", "math.tanh", Code::Tanh),
        of_float("Arcsin", "math.asin", Code::Asin),
        of_float("Arccos", "math.acos", Code::Acos),
        of_float("Arcsinh", "math.asinh", Code::Asinh),
        of_float("Arccosh", "math.acosh", Code::Acosh),
        of_float("Arctanh", "math.atanh", Code::Atanh),
        of_float("Erf", "math.erf", Code::Erf),
        of_float("Erfc", "math.erfc", Code::Erfc),
        of_float("Erfinv", "math.erfinv", Code::Erfinv),
        of_float("Lgamma", "math.lgamma", Code::Lgamma),
        of_float("Floor", "math.floor", Code::Floor),
        of_float("Ceil", "math.ceil", Code::Ceil),
        float_unary("Arctan", "math.atan", math::atan),
        float_unary("Cbrt", "", math::cube_root),
        float_unary("Reciprocal", "math.reciprocal", |b, x| b.div(1.0, x)),
        float_unary("Log2", "", |b, x| logarithm(b, x, LN_2)),
        float_unary("Log10", "", |b, x| logarithm(b, x, LN_10)),
        float_unary("Exp2", "", |b, x| {
            let exponent = b.mul(x, LN_2)?;
            b.exp(exponent)
        }),
        float_unary("Deg2rad", "", |b, x| b.mul(x, PI / 180.0)),
        float_unary("Rad2deg", "", |b, x| b.mul(x, 180.0 / PI)),
        float_unary("Isnan", "math.is_nan", math::is_nan),
        float_unary("Isinf", "math.is_inf", math::is_infinite),
        float_unary("Isfinite", "math.is_finite", math::is_finite),
        unary("Trunc", "", math::truncate),
        unary("BitwiseInvert BitwiseNot", "bitwise.invert", bits::invert),
        unary("LogicalNot", "math.logical_not", |b, x| {
            let x = b.cast(x, DType::Bool)?;
            b.not(x)
        }),
    ]
}

fn binary(
    names: &'static str,
    functions: &'static str,
    compute: impl Fn(&mut Builder, [Value; 2]) -> Result<Value> + Send + Sync + 'static,
) -> Row {
    let lower = move |b: &mut Builder, call: &Call| {
        let operands = pair(b, call, ["x", "y"])?;
        compute(b, operands)
    };
    op(names, functions, lower)
        .taking("x y")
        .synonyms("x=x1 y=x2 y=other")
}

/// With both operands in `dtype`, or as floats if there is none.
fn binary_in(
    dtype: Option<DType>,
    names: &'static str,
    functions: &'static str,
    compute: fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Row {
    binary(names, functions, move |b, [x, y]| {
        let x = if let Some(dtype) = dtype {
            b.cast(x, dtype)?
        } else {
            as_float(b, x)?
        };
        let y = b.cast(y, b.dtype(x))?;
        compute(b, x, y)
    })
}

fn binary_rows() -> Vec<Row> {
    let direct = |names, functions, code| {
        binary(names, functions, move |b, operands| {
            b.apply(code, &operands)
        })
    };
    let logical =
        |names, functions, compute| binary_in(Some(DType::Bool), names, functions, compute);
    let of_floats = |names, functions, compute| binary_in(None, names, functions, compute);
    vec![
        direct("Add", "__operators__.add math.add", Code::Add),
        direct("Subtract", "math.subtract", Code::Sub),
        direct("Multiply", "math.multiply", Code::Mul),
        direct(
            "FloorDivide",
            "math.floordiv compat.v1.floor_div",
            Code::FloorDiv,
        ),
        direct("Mod", "math.floormod", Code::FloorMod),
        direct("Power", "math.pow", Code::Pow),
        direct("Maximum", "math.maximum", Code::Maximum),
        direct("Minimum", "math.minimum", Code::Minimum),
        direct("", "math.squared_difference", Code::SquaredDifference),
        direct("Equal", "math.equal __operators__.eq", Code::Equal),
        direct(
            "NotEqual",
            "math.not_equal __operators__.ne",
            Code::NotEqual,
        ),
        direct("Less", "math.less", Code::Less),
        direct("LessEqual", "math.less_equal", Code::LessEqual),
        direct("Greater", "math.greater", Code::Greater),
        direct("GreaterEqual", "math.greater_equal", Code::GreaterEqual),
        direct("BitwiseAnd", "bitwise.bitwise_and", Code::BitwiseAnd),
        direct("BitwiseXor", "bitwise.bitwise_xor", Code::BitwiseXor),
        direct(
            "RightShift BitwiseRightShift",
            "bitwise.right_shift",
            Code::RightShift,
        ),
        logical("LogicalAnd", "math.logical_and", |b, x, y| b.and(x, y)),
        logical("LogicalOr", "math.logical_or", |b, x, y| b.or(x, y)),
        logical("LogicalXor", "math.logical_xor", |b, x, y| {
            b.not_equal(x, y)
        }),
        of_floats("Divide TrueDivide", "", |b, x, y| b.div(x, y)),
        of_floats("Arctan2", "", |b, x, y| b.apply(Code::Atan2, &[x, y])),
        of_floats("DivideNoNan", "math.divide_no_nan", divide_no_nan),
        of_floats("Logaddexp", "", log_add_exp),
        binary("", "math.truediv math.divide realdiv", tensorflow_divide),
        binary("Fmod", "", math::truncate_mod),
        binary("BitwiseOr", "bitwise.bitwise_or", bits::or),
        binary(
            "LeftShift BitwiseLeftShift",
            "bitwise.left_shift",
            bits::left_shift,
        ),
    ]
}

fn logarithm(b: &mut Builder, x: Value, log_of_base: f64) -> Result<Value> {
    let log = b.log(x)?;
    b.div(log, log_of_base)
}

/// TensorFlow divides wide integers in float64.
fn tensorflow_divide(b: &mut Builder, [x, y]: [Value; 2]) -> Result<Value> {
    let x = if matches!(b.dtype(x), DType::I32 | DType::I64) {
        b.cast(x, DType::F64)?
    } else {
        as_float(b, x)?
    };
    let y = b.cast(y, b.dtype(x))?;
    b.div(x, y)
}

fn divide_no_nan(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let is_zero = b.equal(y, 0.0)?;
    let quotient = b.div(x, y)?;
    b.select(is_zero, 0.0, quotient)
}

fn log_add_exp(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let larger = b.maximum(x, y)?;
    let smaller = b.minimum(x, y)?;
    // Equal infinities have no difference.
    let are_equal = b.equal(x, y)?;
    let gap = b.sub(smaller, larger)?;
    let gap = b.select(are_equal, 0.0, gap)?;
    let correction = b.apply(Code::Softplus, &[gap])?;
    b.add(larger, correction)
}

fn cast(b: &mut Builder, call: &Call) -> Result<Value> {
    call.refuse("sparse")?;
    let x = call.input(b)?;
    b.cast(x, call.get_or("dtype", b.dtype(x))?)
}

fn clip(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(b)?;
    for (name, code) in [("x_max", Code::Minimum), ("x_min", Code::Maximum)] {
        if let Some(bound) = call.tensor_as(b, name, b.dtype(x))? {
            x = b.apply(code, &[x, bound])?;
        }
    }
    Ok(x)
}

fn round(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.input(b)?;
    let decimals = call.get_or("decimals", 0i32)?;
    if decimals == 0 {
        return b.round(x);
    }
    let factor = 10f64.powi(decimals.saturating_abs());
    let [there, back] = if decimals > 0 {
        [Code::Mul, Code::Div]
    } else {
        [Code::Div, Code::Mul]
    };
    let wide = as_float(b, x)?;
    let factor = b.scalar_like(wide, factor);
    let scaled = b.apply(there, &[wide, factor])?;
    let rounded = b.round(scaled)?;
    let y = b.apply(back, &[rounded, factor])?;
    b.cast(y, b.dtype(x))
}

fn select(
    b: &mut Builder,
    call: &Call,
    [condition, if_true, if_false]: [&str; 3],
) -> Result<Value> {
    let condition = call
        .tensor_as(b, condition, DType::Bool)?
        .context("it has no condition")?;
    if call.arg(if_true).is_none() && call.is_tensorflow() {
        return b.apply(Code::Where, &[condition]);
    }
    let [x, y] = pair(b, call, [if_true, if_false])?;
    b.select(condition, x, y)
}

fn nan_to_num(b: &mut Builder, call: &Call) -> Result<Value> {
    let mut x = call.input(b)?;
    ensure!(b.dtype(x) == DType::F32, "it takes only float32");
    let is_nan = math::is_nan(b, x)?;
    x = b.select(is_nan, call.get_or("nan", 0.0)?, x)?;
    for (name, infinity, default) in [
        ("posinf", f64::INFINITY, f32::MAX),
        ("neginf", f64::NEG_INFINITY, f32::MIN),
    ] {
        let is_infinite = b.equal(x, infinity)?;
        x = b.select(is_infinite, call.get_or(name, f64::from(default))?, x)?;
    }
    Ok(x)
}
