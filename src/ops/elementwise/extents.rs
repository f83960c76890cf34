//! Follows extents through integer arithmetic. A result that could be negative is not an extent, and is not followed.

use crate::ir::Dim;
use crate::ops::Site;
use crate::ops::row::Elements;
use crate::schema::Activation;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::DType;

fn holds_extents(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}

/// Applies `f` to the pairs in which both elements are non-negative.
fn pairwise(s: &Site, f: impl Fn(Dim, Dim) -> Option<Dim>) -> Option<Elements> {
    let (x, y, len) = (
        s.input(0).elements()?,
        s.input(1).elements()?,
        s.outputs[0].count()?,
    );
    let plain = holds_extents(s.dtype(0)) && s.attr(FUSED_ACTIVATION_FUNCTION) == Activation::None;
    let extent =
        |element: Option<Dim>| element.filter(|dim| dim.value().is_none_or(|size| size >= 0));
    let result = |index: usize| f(extent(x[index % x.len()])?, extent(y[index % y.len()])?);
    let fits = |dim: &Dim| i32::try_from(dim.factored().0).is_ok();
    (plain && [x.len(), y.len()].iter().all(|own| [1, len].contains(own)))
        .then(|| (0..len).map(|i| result(i).filter(fits)).collect())
}

pub fn add(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| Some(x.plus(y)))
}

pub fn sub(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| match (x.value(), y.value()) {
        (Some(x), Some(y)) => Some(Dim::known(x - y)),
        (_, Some(0)) => Some(x),
        _ => (x == y).then_some(Dim::known(0)),
    })
}

pub fn mul(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| Some(x.times(y)))
}

pub fn div(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| Some(x.floor_div(y.value().filter(|&y| y > 0)?)))
}

pub fn floor_mod(s: &Site) -> Option<Elements> {
    pairwise(s, |x, y| {
        let rest = x.factored().0.checked_rem(y.value()?)?;
        Some(if rest == 0 || x.value().is_some() {
            Dim::known(rest)
        } else {
            Dim::derived("remainder", &[x, y])
        })
    })
}

pub fn cast(s: &Site) -> Option<Elements> {
    let elements = s
        .input(0)
        .elements()
        .filter(|_| holds_extents(s.dtype(0)) && holds_extents(s.outputs[0].dtype))?;
    Some(
        elements
            .into_iter()
            .map(|element| element.filter(|dim| i32::try_from(dim.factored().0).is_ok()))
            .collect(),
    )
}
