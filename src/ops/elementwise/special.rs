//! Evaluates the special functions that libm lacks.

use std::f64::consts::{PI, SQRT_2, TAU};

pub fn digamma(x: f64) -> f64 {
    const SHIFT: u8 = 30;
    if x <= 0.0 {
        let fraction = x - x.round();
        return if fraction == 0.0 {
            f64::NAN
        } else {
            digamma(1.0 - x) - PI / libm::tan(PI * fraction)
        };
    }
    let shifted = x + f64::from(SHIFT);
    let t = 1.0 / (shifted * shifted);
    let series = t * (1.0 / 12.0 - t * (1.0 / 120.0 - t * (1.0 / 252.0 - t / 240.0)));
    libm::log(shifted)
        - 0.5 / shifted
        - series
        - (0..SHIFT)
            .map(|step| 1.0 / (x + f64::from(step)))
            .sum::<f64>()
}

/// `exp(-|x|) I(x)` of order 0 or 1: the power series, or for a large `x` the asymptotic one.
pub fn scaled_bessel(order: u8, x: f64) -> f64 {
    let (size, n) = (x.abs(), f64::from(order));
    let series = |count: u8, ratio: &dyn Fn(f64) -> f64| {
        (1..=count).rfold(1.0, |rest, k| 1.0 + rest * ratio(k.into()))
    };
    let value = if size < 30.0 {
        series(80, &|k| size * size / (4.0 * k * (k + n)))
            * libm::pow(size / 2.0, n)
            * libm::exp(-size)
    } else {
        series(20, &|k| {
            ((2.0 * k - 1.0).powi(2) - 4.0 * n * n) / (8.0 * k * size)
        }) / (TAU * size).sqrt()
    };
    if order == 1 { value.copysign(x) } else { value }
}

pub fn erfinv(x: f64) -> f64 {
    match x.abs() {
        size @ ..0.5 => least(|y| libm::erf(y) >= size).copysign(x),
        size => erfcinv(1.0 - size).copysign(x),
    }
}

pub fn ndtri(p: f64) -> f64 {
    (SQRT_2 * erfcinv(2.0 * p.min(1.0 - p))).copysign(p - 0.5)
}

/// For a `tail` of at most one.
fn erfcinv(tail: f64) -> f64 {
    match tail {
        0.0 => f64::INFINITY,
        0.0.. => least(|y| libm::erfc(y) <= tail),
        _ => f64::NAN,
    }
}

/// The least non-negative float from which on `holds` is true. Such floats are in the order of their bits.
fn least(holds: impl Fn(f64) -> bool) -> f64 {
    let (mut low, mut high) = (0, f64::MAX.to_bits());
    while low < high {
        let middle = low.midpoint(high);
        if holds(f64::from_bits(middle)) {
            high = middle
        } else {
            low = middle + 1
        }
    }
    f64::from_bits(low)
}
