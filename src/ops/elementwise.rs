//! Arithmetic, comparisons, activations and casts.

mod activation;
mod arithmetic;
mod cast;
mod eval;
pub(super) mod extents;
mod select;
mod special;

pub use activation::{activate, bounds};
pub(super) use eval::fits_int64;

use super::Site;
use super::dtypes::ARITHMETIC;
use super::row::{Class, Limit, MANY, Row, version_if};
use super::shapes::broadcast_dims;
use crate::ir::Type;
use crate::schema::Code;
use crate::tensor::DType::{self, *};
use anyhow::Result;
use eval::{compare, float_binary, float_unary, integer_binary, numeric_binary, numeric_unary};
use std::cmp::Ordering;

/// Every broadcasting kernel of a current runtime stops here. Older ones stop at a row's `max_rank`.
pub const MAX_BROADCAST_RANK: usize = 8;
/// The same for MAXIMUM and MINIMUM.
pub const MAX_EXTREMUM_RANK: usize = 5;

pub fn rows() -> Vec<Row> {
    let groups = [
        unary_rows(),
        activation::rows(),
        binary_rows(),
        comparison_rows(),
        logic_rows(),
        select::rows(),
        cast::rows(),
    ];
    groups.into_iter().flatten().collect()
}

fn unary(code: Code) -> Row {
    Row::new(code, 1..=1, |s| Ok(s.ty(0).clone()))
        .class(Class::Elementwise)
        .dtypes(&[F32])
}

fn binary(code: Code, max_rank: usize) -> Row {
    Row::new(code, 2..=2, |s| infer_broadcast(s, s.dtype(0)))
        .class(Class::Elementwise)
        .data(0..2)
        .max_rank(max_rank)
}

fn comparison(code: Code) -> Row {
    Row::new(code, 2..=2, |s| infer_broadcast(s, Bool))
        .class(Class::Elementwise)
        .data(0..2)
        .max_rank(4)
        .dtypes(ARITHMETIC)
}

/// The type that all operands broadcast to.
fn infer_broadcast(s: &Site, dtype: DType) -> Result<Type> {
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
            .eval(|s| numeric_unary(s, sign, i64::signum)),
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

/// Unlike `f64::signum`, this is zero at zero.
fn sign(x: f64) -> f64 {
    if x == 0.0 { 0.0 } else { x.signum() }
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
            .eval(arithmetic::mul),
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
            .eval(arithmetic::floor_div),
        binary(Code::FloorMod, 4)
            .dtypes(&[F32, I32, I64, I16, I8])
            .dtype_versions(&[(I8, 2), (I16, 2)])
            .partial(extents::floor_mod)
            .eval(arithmetic::floor_mod),
        binary(Code::Pow, 4)
            .dtypes(&[F32, I32])
            .eval(arithmetic::pow),
        extremum(Code::Maximum).eval(arithmetic::maximum),
        extremum(Code::Minimum).eval(arithmetic::minimum),
        binary(Code::SquaredDifference, 4)
            .dtypes(&[F32, I32])
            .eval(arithmetic::squared_difference),
        binary(Code::Atan2, MAX_BROADCAST_RANK)
            .dtypes(&[F32, F64])
            .limit(no_broadcast)
            .eval(|s| float_binary(s, libm::atan2)),
        Row::new(Code::AddN, 2..=MANY, |s| infer_broadcast(s, s.dtype(0)))
            .class(Class::Elementwise)
            .data(0..MANY)
            .dtypes(&[F32, I32])
            .eval(arithmetic::add_n),
    ]
}

fn extremum(code: Code) -> Row {
    binary(code, MAX_EXTREMUM_RANK)
        .dtypes(&[F32, I32, I64, I16, I8, U8])
        .dtype_versions(&[(I16, 4), (I8, 2)])
        .version(|s| version_if(broadcasts_above_rank_4(s), 3))
}

fn broadcasts_above_rank_4(s: &Site) -> bool {
    s.broadcasts() && s.outputs[0].rank().is_some_and(|rank| rank > 4)
}

fn no_broadcast(s: &Site) -> Option<Limit> {
    s.broadcasts().then_some(Limit::Other("does not broadcast"))
}

fn comparison_rows() -> Vec<Row> {
    const EQUATABLE: &[DType] = &[F32, I16, I32, I64, Bool, String];
    const ORDERED: &[DType] = &[F32, I16, I32, I64];

    vec![
        comparison(Code::Equal)
            .dtypes(EQUATABLE)
            .dtype_versions(&[(I16, 5), (String, 3)])
            .eval(|s| compare(s, |order| order.is_some_and(Ordering::is_eq))),
        comparison(Code::NotEqual)
            .dtypes(EQUATABLE)
            .dtype_versions(&[(I16, 4), (String, 3)])
            .eval(|s| compare(s, |order| order.is_none_or(Ordering::is_ne))),
        comparison(Code::Less)
            .dtypes(ORDERED)
            .dtype_versions(&[(I16, 3)])
            .eval(|s| compare(s, |order| order.is_some_and(Ordering::is_lt))),
        comparison(Code::LessEqual)
            .eval(|s| compare(s, |order| order.is_some_and(Ordering::is_le))),
        comparison(Code::Greater).eval(|s| compare(s, |order| order.is_some_and(Ordering::is_gt))),
        comparison(Code::GreaterEqual)
            .dtypes(ORDERED)
            .dtype_versions(&[(I16, 3)])
            .eval(|s| compare(s, |order| order.is_some_and(Ordering::is_ge))),
    ]
}

fn logic_rows() -> Vec<Row> {
    const BITS: &[DType] = &[I8, U8, I16, U16, I32, U32];

    vec![
        unary(Code::LogicalNot)
            .dtypes(&[Bool])
            .eval(|s| numeric_unary(s, |x| 1.0 - x, |x| 1 - x)),
        binary(Code::LogicalAnd, 4)
            .dtypes(&[Bool])
            .eval(|s| integer_binary(s, |x, y| Some(x & y))),
        binary(Code::LogicalOr, 4)
            .dtypes(&[Bool])
            .eval(|s| integer_binary(s, |x, y| Some(x | y))),
        binary(Code::BitwiseXor, 4)
            .dtypes(BITS)
            .eval(|s| integer_binary(s, |x, y| Some(x ^ y))),
        binary(Code::BitwiseAnd, 4)
            .dtypes(&[I32])
            .eval(|s| integer_binary(s, |x, y| Some(x & y))),
        binary(Code::RightShift, 4)
            .dtypes(BITS)
            .eval(arithmetic::right_shift),
    ]
}
