//! Arithmetic, comparisons, activations and casts.

mod cast;
mod eval;
mod extents;
mod special;

pub use eval::{activate, bounds};

use super::Site;
use super::dtypes::ARITHMETIC;
use super::row::{Class, Limit, MANY, Row, version_if};
use super::shapes::broadcast_dims;
use crate::ir::Type;
use crate::schema::Code;
use crate::schema::keys::{ALPHA, APPROXIMATE};
use crate::tensor::DType::{self, *};
use anyhow::{Context, Result, ensure};
use eval::{compare, float_binary, float_unary, numeric_binary, numeric_unary};

/// Every broadcasting kernel of a current runtime stops here. Older ones stop at a row's `max_rank`.
pub const MAX_BROADCAST_RANK: usize = 8;

pub fn rows() -> Vec<Row> {
    [
        unary_rows(),
        activation_rows(),
        binary_rows(),
        logic_rows(),
        cast::rows(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn unary(code: Code) -> Row {
    Row::new(code, 1..=1, |s| Ok(s.ty(0).clone()))
        .class(Class::Elementwise)
        .dtypes(&[F32])
}

fn binary(code: Code, max_rank: usize) -> Row {
    Row::new(code, 2..=2, |s| broadcast(s, s.dtype(0)))
        .class(Class::Elementwise)
        .data(0..2)
        .max_rank(max_rank)
}

fn comparison(code: Code) -> Row {
    let row = Row::new(code, 2..=2, |s| broadcast(s, Bool)).class(Class::Elementwise);
    row.data(0..2).max_rank(4).dtypes(ARITHMETIC)
}

fn broadcast(s: &Site, dtype: DType) -> Result<Type> {
    let mut dims = Vec::new();
    for ty in s.types() {
        let Some(own) = &ty.dims else {
            return Ok(Type::unranked(dtype));
        };
        dims = broadcast_dims(&dims, own)?;
    }
    Ok(Type::new(dtype, dims))
}

fn unary_rows() -> Vec<Row> {
    vec![
        unary(Code::Abs)
            .dtypes(&[F32, I32, I16])
            .dtype_versions(&[(I32, 5), (I16, 4)])
            .eval(|s| numeric_unary(s, f64::abs, i64::wrapping_abs)),
        unary(Code::Neg)
            .dtypes(ARITHMETIC)
            .eval(|s| numeric_unary(s, |x| -x, i64::wrapping_neg)),
        unary(Code::Sign)
            .dtypes(&[F32, F64, I32])
            .dtype_versions(&[(I32, 2)])
            .eval(|s| numeric_unary(s, |x| if x == 0.0 { 0.0 } else { x.signum() }, i64::signum)),
        unary(Code::Square).eval(|s| numeric_unary(s, |x| x * x, |x| x.wrapping_mul(x))),
        unary(Code::Ceil).eval(|s| float_unary(s, f64::ceil)),
        unary(Code::Floor).eval(|s| float_unary(s, f64::floor)),
        unary(Code::Round).eval(|s| numeric_unary(s, f64::round_ties_even, |x| x)),
        unary(Code::Sin).eval(|s| float_unary(s, libm::sin)),
        unary(Code::Cos).eval(|s| float_unary(s, libm::cos)),
        unary(Code::Exp).eval(|s| float_unary(s, libm::exp)),
        unary(Code::Log).eval(|s| float_unary(s, libm::log)),
        unary(Code::Sqrt).eval(|s| float_unary(s, f64::sqrt)),
        unary(Code::Rsqrt).eval(|s| float_unary(s, |x| 1.0 / x.sqrt())),
        unary(Code::Erf).eval(|s| float_unary(s, libm::erf)),
        unary(Code::Erfc).eval(|s| float_unary(s, libm::erfc)),
        unary(Code::Expm1).eval(|s| float_unary(s, libm::expm1)),
        unary(Code::Log1p).eval(|s| float_unary(s, libm::log1p)),
        unary(Code::Lgamma).eval(|s| float_unary(s, libm::lgamma)),
        unary(Code::BesselI0e).eval(|s| float_unary(s, |x| special::scaled_bessel(0, x))),
        unary(Code::BesselI1e).eval(|s| float_unary(s, |x| special::scaled_bessel(1, x))),
        unary(Code::Erfinv).eval(|s| float_unary(s, special::erfinv)),
        unary(Code::Ndtri).eval(|s| float_unary(s, special::ndtri)),
        unary(Code::Digamma).eval(|s| float_unary(s, special::digamma)),
        unary(Code::Tan).eval(|s| float_unary(s, libm::tan)),
        unary(Code::Asin).eval(|s| float_unary(s, libm::asin)),
        unary(Code::Acos).eval(|s| float_unary(s, libm::acos)),
        unary(Code::Sinh).eval(|s| float_unary(s, libm::sinh)),
        unary(Code::Cosh).eval(|s| float_unary(s, libm::cosh)),
        unary(Code::Asinh).eval(|s| float_unary(s, libm::asinh)),
        unary(Code::Acosh).eval(|s| float_unary(s, libm::acosh)),
        unary(Code::Atanh).eval(|s| float_unary(s, libm::atanh)),
    ]
}

fn activation_rows() -> Vec<Row> {
    vec![
        unary(Code::Relu).eval(|s| numeric_unary(s, |x| x.clamp(0.0, f64::INFINITY), |x| x.max(0))),
        unary(Code::Relu6).eval(|s| numeric_unary(s, |x| x.clamp(0.0, 6.0), |x| x.clamp(0, 6))),
        unary(Code::ReluN1To1).eval(|s| float_unary(s, |x| x.clamp(-1.0, 1.0))),
        unary(Code::Relu0To1).eval(|s| float_unary(s, |x| x.clamp(0.0, 1.0))),
        unary(Code::Tanh).eval(|s| float_unary(s, libm::tanh)),
        unary(Code::Logistic).eval(|s| float_unary(s, |x| 1.0 / (1.0 + libm::exp(-x)))),
        unary(Code::Elu).eval(|s| float_unary(s, |x| if x < 0.0 { libm::expm1(x) } else { x })),
        unary(Code::Softplus)
            .eval(|s| float_unary(s, |x| x.max(0.0) + libm::log1p(libm::exp(-x.abs())))),
        unary(Code::HardSwish).eval(|s| float_unary(s, |x| x * (x + 3.0).clamp(0.0, 6.0) / 6.0)),
        unary(Code::LeakyRelu).eval(|s| {
            let alpha = f64::from(s.attr(ALPHA));
            float_unary(s, |x| if x > 0.0 { x } else { alpha * x })
        }),
        unary(Code::Gelu).eval(|s| match s.attr(APPROXIMATE) {
            true => float_unary(s, |x| {
                0.5 * x * (1.0 + libm::tanh(0.797_884_560_802_865_4 * (x + 0.044715 * x * x * x)))
            }),
            false => float_unary(s, |x| 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2)),
        }),
        binary(Code::Prelu, 4)
            .dtypes(&[F32])
            .eval(|s| float_binary(s, |x, alpha| if x >= 0.0 { x } else { alpha * x })),
    ]
}

fn binary_rows() -> Vec<Row> {
    vec![
        binary(Code::Add, 6)
            .fuses_activation()
            .dtypes(&[F32, I32, I64, I16])
            .dtype_versions(&[(I16, 5), (I64, 4)])
            .partial(extents::add)
            .eval(|s| numeric_binary(s, |x, y| x + y, |x, y| Some(x.wrapping_add(y)))),
        binary(Code::Sub, 6)
            .fuses_activation()
            .dtypes(ARITHMETIC)
            .dtype_versions(&[(I64, 4)])
            .version(|s| version_if(broadcasts_above_rank_4(s), 3))
            .partial(extents::sub)
            .eval(|s| numeric_binary(s, |x, y| x - y, |x, y| Some(x.wrapping_sub(y)))),
        binary(Code::Mul, 6)
            .fuses_activation()
            .dtypes(&[F32, I32, I64, I16, U32, C64])
            .dtype_versions(&[(I16, 7), (U32, 7), (C64, 6), (I64, 5)])
            .partial(extents::mul)
            .eval(eval::mul),
        binary(Code::Div, 6)
            .fuses_activation()
            .dtypes(&[F32, I32])
            .version(|s| version_if(broadcasts_above_rank_4(s), 2))
            .partial(extents::div)
            .eval(|s| numeric_binary(s, |x, y| x / y, i64::checked_div)),
        binary(Code::FloorDiv, 4)
            .dtypes(&[F32, I32, I16, I8])
            .dtype_versions(&[(I8, 3), (I16, 3), (F32, 2)])
            .partial(extents::div)
            .eval(eval::floor_div),
        binary(Code::FloorMod, 4)
            .dtypes(&[F32, I32, I64, I16, I8])
            .dtype_versions(&[(I8, 2), (I16, 2)])
            .partial(extents::floor_mod)
            .eval(eval::floor_mod),
        binary(Code::Pow, 4).dtypes(&[F32, I32]).eval(|s| {
            numeric_binary(s, libm::pow, |x, y| {
                Some(x.wrapping_pow(y.try_into().ok()?))
            })
        }),
        extremum(Code::Maximum).eval(|s| {
            numeric_binary(
                s,
                |x, y| if x > y || x.is_nan() { x } else { y },
                |x, y| Some(x.max(y)),
            )
        }),
        extremum(Code::Minimum).eval(|s| {
            numeric_binary(
                s,
                |x, y| if x < y || x.is_nan() { x } else { y },
                |x, y| Some(x.min(y)),
            )
        }),
        binary(Code::SquaredDifference, 4)
            .dtypes(&[F32, I32])
            .eval(|s| {
                numeric_binary(
                    s,
                    |x, y| (x - y) * (x - y),
                    |x, y| Some(x.wrapping_sub(y).wrapping_pow(2)),
                )
            }),
        binary(Code::Atan2, MAX_BROADCAST_RANK)
            .dtypes(&[F32, F64])
            .limit(no_broadcast)
            .eval(|s| float_binary(s, libm::atan2)),
        Row::new(Code::AddN, 2..=MANY, |s| broadcast(s, s.dtype(0)))
            .class(Class::Elementwise)
            .data(0..MANY)
            .dtypes(&[F32, I32])
            .eval(eval::add_n),
    ]
}

fn extremum(code: Code) -> Row {
    let row = binary(code, 5)
        .dtypes(&[F32, I32, I64, I16, I8, U8])
        .dtype_versions(&[(I16, 4), (I8, 2)]);
    row.version(|s| version_if(broadcasts_above_rank_4(s), 3))
}

fn broadcasts_above_rank_4(s: &Site) -> bool {
    s.broadcasts() && s.outputs[0].rank().is_some_and(|rank| rank > 4)
}

fn no_broadcast(s: &Site) -> Option<Limit> {
    s.broadcasts().then_some(Limit::Other("does not broadcast"))
}

fn logic_rows() -> Vec<Row> {
    const EQUATABLE: &[DType] = &[F32, I16, I32, I64, Bool, String];
    const ORDERED: &[DType] = &[F32, I16, I32, I64];
    const SELECTABLE: &[DType] = &[F32, I8, I16, I32, I64, U8, U32, Bool];
    const BITS: &[DType] = &[I8, U8, I16, U16, I32, U32];
    vec![
        comparison(Code::Equal)
            .dtypes(EQUATABLE)
            .dtype_versions(&[(I16, 5), (String, 3)])
            .eval(|s| compare(s, |o| o.is_some_and(|o| o.is_eq()))),
        comparison(Code::NotEqual)
            .dtypes(EQUATABLE)
            .dtype_versions(&[(I16, 4), (String, 3)])
            .eval(|s| compare(s, |o| o.is_none_or(|o| o.is_ne()))),
        comparison(Code::Less)
            .dtypes(ORDERED)
            .dtype_versions(&[(I16, 3)])
            .eval(|s| compare(s, |order| order.is_some_and(|order| order.is_lt()))),
        comparison(Code::LessEqual)
            .eval(|s| compare(s, |order| order.is_some_and(|order| order.is_le()))),
        comparison(Code::Greater)
            .eval(|s| compare(s, |order| order.is_some_and(|order| order.is_gt()))),
        comparison(Code::GreaterEqual)
            .dtypes(ORDERED)
            .dtype_versions(&[(I16, 3)])
            .eval(|s| compare(s, |order| order.is_some_and(|order| order.is_ge()))),
        unary(Code::LogicalNot)
            .dtypes(&[Bool])
            .eval(|s| numeric_unary(s, |x| 1.0 - x, |x| 1 - x)),
        binary(Code::LogicalAnd, 4)
            .dtypes(&[Bool])
            .eval(|s| eval::integer_binary(s, |x, y| Some(x & y))),
        binary(Code::LogicalOr, 4)
            .dtypes(&[Bool])
            .eval(|s| eval::integer_binary(s, |x, y| Some(x | y))),
        binary(Code::BitwiseXor, 4)
            .dtypes(BITS)
            .eval(|s| eval::integer_binary(s, |x, y| Some(x ^ y))),
        binary(Code::BitwiseAnd, 4)
            .dtypes(&[I32])
            .eval(|s| eval::integer_binary(s, |x, y| Some(x & y))),
        binary(Code::RightShift, 4)
            .dtypes(BITS)
            .eval(eval::right_shift),
        Row::new(Code::SelectV2, 3..=3, infer_select)
            .class(Class::Elementwise)
            .data(1..3)
            .dtypes(SELECTABLE)
            .dtype_versions(&[(U32, 2)])
            .max_rank(5)
            .limit(select_limit)
            .eval(eval::select),
        Row::new(Code::Select, 3..=3, infer_select_rows)
            .data(1..3)
            .dtypes(SELECTABLE)
            .dtype_versions(&[(U32, 4)])
            .version(|s| version_if(s.rank(1) == Some(5), 3))
            .eval(eval::select_rows),
    ]
}

/// Where each operand has one element, the kernel leaves the result in the shape that the file declares.
fn select_limit(s: &Site) -> Option<Limit> {
    s.outputs[0]
        .rank()
        .is_none()
        .then_some(Limit::Other("needs a known rank"))
}

fn infer_select(s: &Site) -> Result<Type> {
    ensure!(
        s.dtype(0) == Bool,
        "the condition must be bool, but is {}",
        s.ty(0)
    );
    broadcast(s, s.dtype(1))
}

/// The condition has the shape of the choices, or picks whole rows, or is a scalar.
fn infer_select_rows(s: &Site) -> Result<Type> {
    ensure!(
        s.dtype(0) == Bool,
        "the condition must be bool, but is {}",
        s.ty(0)
    );
    let ty = s
        .ty(1)
        .merge(s.ty(2))
        .with_context(|| format!("{} and {} differ in shape", s.ty(1), s.ty(2)))?;
    if let (Some(condition), Some(dims)) = (s.dims(0), &ty.dims) {
        let fits = condition.len() == dims.len() || condition.len() <= dims.len().min(1);
        let agrees = condition
            .iter()
            .zip(dims)
            .all(|(own, dim)| own.merge(*dim).is_some());
        ensure!(
            fits && agrees,
            "the condition {} does not fit {ty}",
            s.ty(0)
        );
    }
    Ok(ty)
}
