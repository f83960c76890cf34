//! Evaluates the special functions that libm lacks.
//!
//! Only constants and samples pass through here, so the methods are plain ones: textbook series, and bisection for the
//! inverse functions.

use std::f64::consts::{PI, SQRT_2, TAU};

/// The recurrence `digamma(x) = digamma(x + 1) - 1 / x` leads up to where the asymptotic series is accurate.
pub fn digamma(x: f64) -> f64 {
    const SHIFT: u8 = 30;

    if x <= 0.0 {
        return reflected_digamma(x);
    }

    let shifted = x + f64::from(SHIFT);
    let t = 1.0 / (shifted * shifted);
    let series = t * (1.0 / 12.0 - t * (1.0 / 120.0 - t * (1.0 / 252.0 - t / 240.0)));
    let recurrence: f64 = (0..SHIFT).map(|step| 1.0 / (x + f64::from(step))).sum();
    libm::log(shifted) - 0.5 / shifted - series - recurrence
}

/// The reflection formula, for an `x` that is not positive. There is a pole at each integer.
fn reflected_digamma(x: f64) -> f64 {
    let fraction = x - x.round();
    if fraction == 0.0 {
        return f64::NAN;
    }
    digamma(1.0 - x) - PI / libm::tan(PI * fraction)
}

/// `exp(-|x|) I(x)` of order 0 or 1: the power series, or for a large `x` the asymptotic one.
pub fn scaled_bessel(order: u8, x: f64) -> f64 {
    const ASYMPTOTIC_FROM: f64 = 30.0;
    const POWER_TERMS: u8 = 80;
    const ASYMPTOTIC_TERMS: u8 = 20;

    let size = x.abs();
    let n = f64::from(order);
    let value = if size < ASYMPTOTIC_FROM {
        let sum = series(POWER_TERMS, |k| size * size / (4.0 * k * (k + n)));
        sum * libm::pow(size / 2.0, n) * libm::exp(-size)
    } else {
        let ratio = |k: f64| ((2.0 * k - 1.0).powi(2) - 4.0 * n * n) / (8.0 * k * size);
        series(ASYMPTOTIC_TERMS, ratio) / (TAU * size).sqrt()
    };

    // Order 0 is an even function, and order 1 an odd one.
    if order == 1 { value.copysign(x) } else { value }
}

/// One plus as many further terms, of which the `k`th is `ratio(k)` times the one before. Summed by Horner's rule.
fn series(terms: u8, ratio: impl Fn(f64) -> f64) -> f64 {
    let mut sum = 1.0;
    for k in (1..=terms).rev() {
        sum = 1.0 + sum * ratio(k.into());
    }
    sum
}

pub fn erfinv(x: f64) -> f64 {
    // Towards one, `erf` runs out of digits and `erfc` does not.
    let size = x.abs();
    let inverse = if size < 0.5 {
        bisect(|y| libm::erf(y) >= size)
    } else {
        erfcinv(1.0 - size)
    };
    inverse.copysign(x)
}

/// The quantile function of the standard normal distribution.
pub fn ndtri(p: f64) -> f64 {
    let tail = p.min(1.0 - p);
    (SQRT_2 * erfcinv(2.0 * tail)).copysign(p - 0.5)
}

/// For a `tail` of at most one.
fn erfcinv(tail: f64) -> f64 {
    match tail {
        0.0 => f64::INFINITY,
        0.0.. => bisect(|y| libm::erfc(y) <= tail),
        _ => f64::NAN,
    }
}

/// The least non-negative float from which on `holds` is true. Such floats are in the order of their bits.
fn bisect(holds: impl Fn(f64) -> bool) -> f64 {
    let mut low = 0;
    let mut high = f64::MAX.to_bits();
    while low < high {
        let middle = low.midpoint(high);
        if holds(f64::from_bits(middle)) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    f64::from_bits(low)
}
