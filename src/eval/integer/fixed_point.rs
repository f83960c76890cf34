//! The fixed-point functions that kernels build on: the exponential, reciprocals, the logarithm, sigmoid and tanh.
//!
//! They follow the arithmetic of the gemmlowp library step by step, since every rounding on the way shows in a result.

use super::multiplier::Multiplier;
use std::f64::consts::{FRAC_1_SQRT_2, LN_2, SQRT_2};
use std::ops::{Add, Mul, Neg, Sub};

/// A signed number of `BITS` bits, of which `whole_bits` lie between the sign and the point.
#[derive(Clone, Copy)]
pub struct Fixed<const BITS: i32> {
    raw: i64,
    whole_bits: i32,
}

pub type Fixed16 = Fixed<16>;
pub type Fixed32 = Fixed<32>;

impl<const BITS: i32> Fixed<BITS> {
    const MOST: i64 = (1 << (BITS - 1)) - 1;

    /// What does not fit wraps around.
    pub fn from_raw(raw: impl Into<i64>, whole_bits: i32) -> Self {
        let unused = 64 - BITS;
        Fixed {
            raw: raw.into() << unused >> unused,
            whole_bits,
        }
    }

    fn saturated(raw: i64, whole_bits: i32) -> Self {
        Fixed {
            raw: raw.clamp(-Self::MOST - 1, Self::MOST),
            whole_bits,
        }
    }

    /// It is rounded to 32 bits first. With no whole bits, one is the largest number.
    fn constant(value: f64, whole_bits: i32) -> Self {
        let wide = (value * (1u32 << (31 - whole_bits)) as f64).round() as i64;
        Self::saturated(times_power_of_two(wide, BITS - 32), whole_bits)
    }

    pub fn raw(self) -> i32 {
        self.raw as i32
    }

    fn fraction_bits(self) -> i32 {
        BITS - 1 - self.whole_bits
    }

    /// Times `2^exponent`, in the same format.
    fn scaled(self, exponent: i32) -> Self {
        Self::saturated(times_power_of_two(self.raw, exponent), self.whole_bits)
    }

    /// Times `2^exponent`, exactly: only the point moves.
    fn with_point_moved(self, exponent: i32) -> Self {
        Fixed {
            whole_bits: self.whole_bits + exponent,
            ..self
        }
    }

    /// The same number in another format.
    pub fn with_whole_bits(self, whole_bits: i32) -> Self {
        Fixed {
            whole_bits,
            ..self.scaled(self.whole_bits - whole_bits)
        }
    }

    fn mean(self, other: Self) -> Self {
        Self::from_raw(
            times_power_of_two(self.raw + other.raw, -1),
            self.whole_bits,
        )
    }

    /// For a number that is not positive. A polynomial covers its last quarter, and each bit of the rest is one factor.
    pub fn exp(self) -> Self {
        const LEAST_EXPONENT: f64 = -32.0;
        if self.raw == 0 {
            return Self::constant(1.0, 0);
        }
        if self.whole_bits > 5 && self.raw < Self::constant(LEAST_EXPONENT, self.whole_bits).raw {
            return Self::constant(0.0, 0);
        }

        let quarter = 1 << (self.fraction_bits() - 2);
        let last_quarter = Self::from_raw((self.raw & (quarter - 1)) - quarter, self.whole_bits);
        let rest = (last_quarter - self).raw;

        let mut result = last_quarter.with_whole_bits(0).exp_of_last_quarter();
        for bit in -2..self.whole_bits.min(5) {
            if rest & (1 << (self.fraction_bits() + bit)) != 0 {
                result = result * Self::constant(EXP_OF_BITS[(bit + 2) as usize], 0);
            }
        }
        result
    }

    /// Taylor's series around -1/8, to the fourth power.
    fn exp_of_last_quarter(self) -> Self {
        const EXP_OF_CENTRE: f64 = 0.8824969025845955;
        let x = self + Self::constant(0.125, 0);
        let square = x * x;
        let cube = square * x;
        let fourth = square * square;

        let third = Self::constant(1.0 / 3.0, 0);
        let higher_terms = ((fourth.scaled(-2) + cube) * third + square).scaled(-1);
        let centre = Self::constant(EXP_OF_CENTRE, 0);
        let change = centre * (x + higher_terms);
        if BITS == 16 {
            return Self::saturated(centre.raw + change.raw, 0);
        }
        centre + change
    }

    /// `2 / (1 + x)` for `x` from 0 to 1, by three of Newton's steps from the best straight line.
    fn two_over_one_plus(self) -> Self {
        let divisor = self.mean(Self::constant(1.0, 0));
        let mut guess = Self::constant(48.0 / 17.0, 2) + divisor * Self::constant(-32.0 / 17.0, 2);
        for _ in 0..3 {
            let error = Self::constant(1.0, 2) - divisor * guess;
            guess = guess + (guess * error).with_whole_bits(2);
        }
        guess
    }

    fn one_over_one_plus(self) -> Self {
        self.two_over_one_plus()
            .with_point_moved(-1)
            .with_whole_bits(0)
    }

    fn not_above_zero(self) -> Self {
        if self.raw < 0 { self } else { -self }
    }

    pub fn logistic(self) -> Self {
        let of_magnitude = self.not_above_zero().exp().one_over_one_plus();
        match self.raw.signum() {
            0 => Self::constant(0.5, 0),
            1 => of_magnitude,
            _ => Self::constant(1.0, 0) - of_magnitude,
        }
    }

    pub fn tanh(self) -> Self {
        let decay = self.not_above_zero().with_point_moved(1).exp();
        let of_magnitude = (decay.two_over_one_plus() - Self::constant(1.0, 2)).with_whole_bits(0);
        match self.raw.signum() {
            0 => Self::constant(0.0, 0),
            1 => of_magnitude,
            _ => -of_magnitude,
        }
    }
}

/// The exponentials of -1/4, -1/2, -1 and so on to -16.
const EXP_OF_BITS: [f64; 7] = [
    0.7788007830714049,
    0.6065306597126334,
    0.36787944117144233,
    0.1353352832366127,
    0.01831563888873418,
    0.00033546262790251185,
    1.1253517471925912e-7,
];

impl Fixed32 {
    /// Of a positive number.
    pub fn reciprocal(self) -> Multiplier {
        let zeros = self.raw().leading_zeros();
        // Shifted until its highest bit is gone, the number is what follows the "1." of its binary form.
        let after_point = self.raw().wrapping_shl(zeros) & i32::MAX;
        Multiplier {
            fraction: Fixed32::from_raw(after_point, 0).one_over_one_plus().raw(),
            exponent: zeros as i32 - self.whole_bits,
        }
    }

    /// Of a number from one on. It is split into a power of `sqrt(2)` and a factor near `2^-0.25`, whose logarithm is a
    /// ratio of polynomials.
    pub fn log(self, whole_bits: i32) -> Self {
        let fraction = |value: f64| Fixed32::constant(value, 0);
        let sum_bits = whole_bits + 1;
        let power = |headroom: i32, offset: f64| {
            Fixed32::constant(f64::from(self.whole_bits - headroom) + offset, sum_bits)
        };

        // One of two ways to split it brings the factor close enough.
        let x = Fixed32::from_raw(self.raw, 0);
        let headroom = |x: Fixed32| x.raw().leading_zeros() as i32 - 1;
        let first_factor = (x.scaled(headroom(x)) * fraction(FRAC_1_SQRT_2)).scaled(1);
        let first_power = power(headroom(x) + 1, 0.25);
        let second_headroom = headroom(x * fraction(FRAC_1_SQRT_2));
        let second_factor = x.scaled(second_headroom);
        let second_power = power(second_headroom, -0.25);
        let factor = Fixed32::from_raw(first_factor.raw.min(second_factor.raw), 0);
        let power = Fixed32::from_raw(first_power.raw.max(second_power.raw), sum_bits);

        let root = SQRT_2.sqrt();
        let middle = factor.mean(fraction(1.0 / root));
        let half_offset = factor - fraction(1.0 / root);
        let offset = half_offset + half_offset;
        let square = offset * offset;
        let numerator = offset * factor + offset * square * fraction(11.0 / 240.0 * root);
        let inner = fraction(2.0 / root - root) + offset + fraction(root / 20.0) * square;
        let denominator_less_one = middle * inner + fraction(root / 4.0) * offset;

        let log_of_factor =
            numerator.with_whole_bits(sum_bits) * denominator_less_one.one_over_one_plus();
        (power * fraction(LN_2) + log_of_factor).with_whole_bits(whole_bits)
    }
}

/// `1 / sqrt(x)`, by five of Newton's steps. Zero counts as one.
pub fn reciprocal_root(mut x: i32) -> Multiplier {
    if x <= 1 {
        return Multiplier {
            fraction: i32::MAX,
            exponent: 0,
        };
    }

    // Powers of four bring `x` between 2^27 and 2^29.
    let mut exponent = -11;
    while x >= 1 << 29 {
        x /= 4;
        exponent -= 1;
    }
    let pairs = (x.leading_zeros() as i32 - 1) / 2 - 1;
    x <<= 2 * pairs;
    exponent += pairs;

    let half = Fixed32::from_raw(x >> 1, 3).scaled(-1);
    let mut guess = Fixed32::constant(1.0, 3);
    for _ in 0..5 {
        let cube = (guess * guess * guess).with_whole_bits(3);
        guess = (Fixed32::constant(1.5, 3) * guess - half * cube).with_whole_bits(3);
    }
    let fraction = (guess * Fixed32::constant(FRAC_1_SQRT_2, 0)).raw();
    Multiplier {
        fraction: fraction << exponent.max(0),
        exponent: exponent.min(0),
    }
}

/// Halves are rounded away from zero.
fn times_power_of_two(x: i64, exponent: i32) -> i64 {
    if exponent >= 0 {
        return x << exponent;
    }
    let half = 1 << (-exponent - 1);
    x.signum() * ((x.abs() + half) >> -exponent)
}

impl<const BITS: i32> Add for Fixed<BITS> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_raw(self.raw + other.raw, self.whole_bits)
    }
}

impl<const BITS: i32> Sub for Fixed<BITS> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_raw(self.raw - other.raw, self.whole_bits)
    }
}

impl<const BITS: i32> Neg for Fixed<BITS> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::from_raw(-self.raw, self.whole_bits)
    }
}

/// The product has the whole bits of both factors. Halves are rounded up.
impl<const BITS: i32> Mul for Fixed<BITS> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let half = 1 << (BITS - 2);
        Self::saturated(
            (self.raw * other.raw + half) >> (BITS - 1),
            self.whole_bits + other.whole_bits,
        )
    }
}
