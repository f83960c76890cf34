//! Follows extents through integer arithmetic.
//!
//! A result that could be negative is not an extent, and is not followed. A sum or a product of extents may wrap around
//! at run time. Equal ones are then still equal, so they are followed through further sums and products. But they are
//! divided or widened only where they are proven not to wrap.

use crate::ir::Dim;
use crate::ops::Site;
use crate::ops::row::Elements;
use crate::ops::shapes::is_negative;
use crate::schema::Activation;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::DType;

fn holds_extents(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}

/// A larger factor is no size, and soon more than a `Dim` can count.
fn has_small_factor(dim: &Dim) -> bool {
    let (factor, _) = dim.factored();
    i32::try_from(factor).is_ok()
}

fn never_wraps(dim: Dim, dtype: DType) -> bool {
    match dtype {
        DType::I32 => dim.is_below(1 << 31),
        _ => dim.is_below(i64::MAX),
    }
}

/// Applies `f` to the pairs in which both elements are non-negative.
fn pairwise(s: &Site, f: impl Fn(Dim, Dim) -> Option<Dim>) -> Option<Elements> {
    let x = s.input(0).elements()?;
    let y = s.input(1).elements()?;
    let len = s.outputs[0].count()?;
    if !holds_extents(s.dtype(0)) || s.attr(FUSED_ACTIVATION_FUNCTION) != Activation::None {
        return None;
    }

    // Of all broadcasts, only that of a single element is followed.
    let lines_up = |elements: &Elements| elements.len() == 1 || elements.len() == len;
    if !lines_up(&x) || !lines_up(&y) {
        return None;
    }

    let result = |index: usize| {
        let x = extent_at(&x, index)?;
        let y = extent_at(&y, index)?;
        f(x, y).filter(has_small_factor)
    };
    Some((0..len).map(result).collect())
}

/// A single element serves every index.
fn extent_at(elements: &Elements, index: usize) -> Option<Dim> {
    elements[index % elements.len()].filter(|&element| !is_negative(element))
}

pub fn add(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| Some(x.plus(y)))
}

pub fn sub(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| match (x.value(), y.value()) {
        (Some(x), Some(y)) => Some(Dim::known(x - y)),
        (_, Some(0)) => Some(x),
        _ if x == y => Some(Dim::known(0)),
        _ => None,
    })
}

pub fn mul(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| Some(x.times(y)))
}

pub fn div(s: &Site) -> Option<Elements> {
    divide(s, Dim::floor_div)
}

pub fn floor_mod(s: &Site) -> Option<Elements> {
    divide(s, Dim::floor_mod)
}

fn divide(s: &Site, division: fn(Dim, i64) -> Dim) -> Option<Elements> {
    pairwise(s, |x, y| {
        let divisor = y.value().filter(|&divisor| divisor > 0)?;
        never_wraps(x, s.dtype(0)).then(|| division(x, divisor))
    })
}

/// Of all elements, into one.
pub fn product(s: &Site) -> Option<Elements> {
    let elements = s.input(0).elements()?;
    let extents = elements.into_iter().collect::<Option<Vec<_>>>()?;
    if extents.iter().copied().any(is_negative) || s.outputs[0].count() != Some(1) {
        return None;
    }
    Some(vec![Some(Dim::product(&extents)).filter(has_small_factor)])
}

pub fn cast(s: &Site) -> Option<Elements> {
    let from = s.dtype(0);
    let to = s.outputs[0].dtype;
    if !holds_extents(from) || !holds_extents(to) {
        return None;
    }

    // Narrowing wraps as the arithmetic itself would have.
    let survives =
        |dim: &Dim| has_small_factor(dim) && (to == DType::I32 || never_wraps(*dim, from));
    let elements = s.input(0).elements()?.into_iter();
    Some(elements.map(|element| element.filter(survives)).collect())
}
