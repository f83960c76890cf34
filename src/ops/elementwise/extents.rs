//! Follows extents through integer arithmetic. A result that could be negative is not an extent, and is not followed.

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

/// Anything larger may wrap around at run time.
fn fits_int32(dim: &Dim) -> bool {
    let (factor, _) = dim.factored();
    i32::try_from(factor).is_ok()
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
        f(x, y).filter(fits_int32)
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
    pairwise(s, |x, y| {
        let divisor = y.value().filter(|&divisor| divisor > 0)?;
        Some(x.floor_div(divisor))
    })
}

pub fn floor_mod(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| {
        let (factor, _) = x.factored();
        let remainder = factor.checked_rem(y.value()?)?;
        if remainder == 0 || x.value().is_some() {
            Some(Dim::known(remainder))
        } else {
            Some(Dim::derived("remainder", &[x, y]))
        }
    })
}

pub fn cast(s: &Site) -> Option<Elements> {
    if !holds_extents(s.dtype(0)) || !holds_extents(s.outputs[0].dtype) {
        return None;
    }
    let elements = s.input(0).elements()?.into_iter();
    Some(elements.map(|element| element.filter(fits_int32)).collect())
}
