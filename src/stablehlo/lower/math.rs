//! Elementwise arithmetic, comparisons and conversions.

use crate::compose::math;
use crate::stablehlo::prelude::*;

pub fn rows() -> Vec<Row> {
    vec![
        elementwise("add", |b, call| {
            arithmetic(b, call, Code::Add, Code::LogicalOr)
        }),
        elementwise("multiply", |b, call| {
            arithmetic(b, call, Code::Mul, Code::LogicalAnd)
        }),
        elementwise("maximum", |b, call| {
            arithmetic(b, call, Code::Maximum, Code::LogicalOr)
        }),
        elementwise("minimum", |b, call| {
            arithmetic(b, call, Code::Minimum, Code::LogicalAnd)
        }),
        direct("subtract", Code::Sub),
        elementwise("divide", divide),
        elementwise("remainder", remainder),
        direct("power", Code::Pow),
        direct("negate", Code::Neg),
        elementwise("abs", |b, call| {
            let x = call.source()?;
            b.apply(
                if b.dtype(x).is_complex() {
                    Code::ComplexAbs
                } else {
                    Code::Abs
                },
                &[x],
            )
        }),
        direct("sign", Code::Sign),
        direct("chlo.square", Code::Square),
        direct("sqrt", Code::Sqrt),
        direct("rsqrt", Code::Rsqrt),
        elementwise("cbrt", |b, call| math::cube_root(b, call.source()?)),
        direct("exponential", Code::Exp),
        direct("exponential_minus_one", Code::Expm1),
        direct("log", Code::Log),
        direct("log_plus_one", Code::Log1p),
        direct("logistic", Code::Logistic),
        direct("sine", Code::Sin),
        direct("cosine", Code::Cos),
        direct("tan chlo.tan mhlo.tan", Code::Tan),
        direct("chlo.asin", Code::Asin),
        direct("chlo.acos", Code::Acos),
        elementwise("chlo.atan", |b, call| math::atan(b, call.source()?)),
        direct("atan2", Code::Atan2),
        direct("tanh", Code::Tanh),
        direct("chlo.sinh", Code::Sinh),
        direct("chlo.cosh", Code::Cosh),
        direct("chlo.asinh", Code::Asinh),
        direct("chlo.acosh", Code::Acosh),
        direct("chlo.atanh", Code::Atanh),
        direct("chlo.erf mhlo.erf", Code::Erf),
        direct("chlo.erfc", Code::Erfc),
        direct("chlo.erf_inv", Code::Erfinv),
        direct("chlo.lgamma", Code::Lgamma),
        direct("chlo.digamma", Code::Digamma),
        direct("chlo.bessel_i1e", Code::BesselI1e),
        direct("floor", Code::Floor),
        direct("ceil", Code::Ceil),
        direct("round_nearest_even", Code::Round),
        elementwise("round_nearest_afz", round_away_from_zero),
        elementwise("is_finite", |b, call| math::is_finite(b, call.source()?)),
        elementwise("chlo.is_inf", |b, call| {
            math::is_infinite(b, call.source()?)
        }),
        elementwise("compare", compare),
        direct("select", Code::SelectV2),
        elementwise("clamp", |b, call| {
            let [low, x, high] = call.sources()?;
            b.clamp(x, low, high)
        }),
        elementwise("convert", convert),
        elementwise("real", |b, call| Ok(parts(b, call.source()?)?[0])),
        elementwise("imag", |b, call| Ok(parts(b, call.source()?)?[1])),
        one("complex", |b, call| {
            let parts = call.inputs(b)?;
            b.complex(parts)
        }),
        one("batch_norm_inference", batch_norm),
    ]
}

fn arithmetic(b: &mut Builder, call: &Call, on_numbers: Code, on_booleans: Code) -> Result<Value> {
    let code = if call.dtype()? == DType::Bool {
        on_booleans
    } else {
        on_numbers
    };
    b.apply(code, &call.sources::<2>()?)
}

/// Where an integer divisor may be zero: which elements are, and the divisor with ones in their place.
///
/// XLA defines a result there, and TFLite's kernels fail.
fn without_zeros(b: &mut Builder, divisor: Value) -> Result<Option<[Value; 2]>> {
    if !b.dtype(divisor).is_integer() {
        return Ok(None);
    }
    let is_zero = b.equal(divisor, 0)?;
    if b.uniform_value(is_zero) == Some(0.0) {
        return Ok(None);
    }
    Ok(Some([is_zero, b.select(is_zero, 1, divisor)?]))
}

fn divide(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, y] = call.sources()?;
    let Some([is_zero, divisor]) = without_zeros(b, y)? else {
        return b.div(x, y);
    };
    let quotient = b.div(x, divisor)?;
    let all_bits = b.constant(Tensor::scalar(-1i64).cast(b.dtype(x)));
    b.select(is_zero, all_bits, quotient)
}

fn remainder(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, y] = call.sources()?;
    let Some([is_zero, divisor]) = without_zeros(b, y)? else {
        return math::truncate_mod(b, [x, y]);
    };
    let remainder = math::truncate_mod(b, [x, divisor])?;
    b.select(is_zero, x, remainder)
}

/// Adding a half and rounding down would be wrong just below a half, where the sum rounds up.
fn round_away_from_zero(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.source()?;
    let to_even = b.round(x)?;
    let error = b.sub(x, to_even)?;
    let half = b.sign(x)?;
    let half = b.mul(half, 0.5)?;
    let went_inwards = b.equal(error, half)?;
    let outwards = b.add(x, half)?;
    b.select(went_inwards, outwards, to_even)
}

fn compare(b: &mut Builder, call: &Call) -> Result<Value> {
    let code = match call.attrs.text("comparison_direction")? {
        "EQ" => Code::Equal,
        "NE" => Code::NotEqual,
        "LT" => Code::Less,
        "LE" => Code::LessEqual,
        "GT" => Code::Greater,
        "GE" => Code::GreaterEqual,
        _ => bail!("it has an unknown direction"),
    };
    let mut operands = call.sources::<2>()?;
    for operand in &mut operands {
        if is_total_order(&call.attrs) {
            *operand = total_order_key(b, *operand)?;
        } else if b.dtype(*operand) == DType::Bool && !matches!(code, Code::Equal | Code::NotEqual)
        {
            *operand = b.cast(*operand, DType::I32)?;
        }
    }
    b.apply(code, &operands)
}

pub(super) fn is_total_order(comparison: &crate::stablehlo::attr::Attrs) -> bool {
    comparison
        .text("compare_type")
        .is_ok_and(|kind| kind == "TOTALORDER")
}

/// Integers that are ordered as IEEE's total order has the floats: -NaN, -∞, ..., -0, 0, ..., ∞, NaN.
pub(super) fn total_order_key(b: &mut Builder, x: Value) -> Result<Value> {
    let (float, integer, lowest) = match b.dtype(x) {
        DType::F64 => (DType::F64, DType::I64, i64::MIN),
        dtype if dtype.is_float() => (DType::F32, DType::I32, i32::MIN.into()),
        _ => return Ok(x),
    };
    let x = b.cast(x, float)?;
    let bits = b.bitcast(x, integer)?;
    let is_negative = b.less(bits, 0)?;
    let magnitude_bits = b.constant(Tensor::scalar(!lowest).cast(integer));
    let mirrored = b.apply(Code::BitwiseXor, &[bits, magnitude_bits])?;
    b.select(is_negative, mirrored, bits)
}

fn convert(b: &mut Builder, call: &Call) -> Result<Value> {
    b.cast(call.source()?, call.dtype()?)
}

fn parts(b: &mut Builder, x: Value) -> Result<[Value; 2]> {
    if b.dtype(x).is_complex() {
        b.parts(x)
    } else {
        Ok([x, b.fill_like(x, 0.0)?])
    }
}

fn batch_norm(b: &mut Builder, call: &Call) -> Result<Value> {
    let [x, mut statistics @ ..] = call.inputs::<5>(b)?;
    let rank = b.rank(x)?;
    let mut shape = vec![1; rank - call.axis("feature_index", rank)?];
    shape[0] = -1;
    for statistic in &mut statistics {
        *statistic = b.reshape_to(*statistic, &shape)?;
    }
    let [scale, offset, mean, variance] = statistics;
    let variance = b.add(variance, call.attrs.float("epsilon")?)?;
    let factor = b.rsqrt(variance)?;
    let factor = b.mul(factor, scale)?;
    let centred = b.sub(x, mean)?;
    let scaled = b.mul(centred, factor)?;
    b.add(scaled, offset)
}
