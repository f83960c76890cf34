//! Multiplying an integer by a real factor, with integer arithmetic alone.

/// The factor `fraction / 2^31 * 2^exponent`. The fraction's magnitude is from a half up to one, or zero.
#[derive(Clone, Copy)]
pub struct Multiplier {
    pub fraction: i32,
    pub exponent: i32,
}

impl Multiplier {
    /// A factor below 2^-32 becomes zero.
    pub fn new(factor: impl Into<f64>) -> Multiplier {
        const ONE: i64 = 1 << 31;
        let (fraction, mut exponent) = libm::frexp(factor.into());
        let mut fraction = (fraction * ONE as f64).round() as i64;
        if fraction == ONE {
            fraction /= 2;
            exponent += 1;
        }
        if exponent < -31 {
            return Multiplier {
                fraction: 0,
                exponent: 0,
            };
        }
        Multiplier {
            fraction: fraction as i32,
            exponent,
        }
    }

    /// The factor times `2^exponent`.
    pub fn shifted(self, exponent: i32) -> Multiplier {
        Multiplier {
            exponent: self.exponent + exponent,
            ..self
        }
    }

    /// It rounds twice. A factor above one shifts `x` first, which may overflow.
    #[inline(always)]
    pub fn apply(self, x: i32) -> i32 {
        let raised = x.wrapping_shl(self.exponent.max(0) as u32);
        shift_rounding(
            high_product(raised, self.fraction),
            (-self.exponent).max(0) as u32,
        )
    }

    /// For a sum of 64 bits, which leaves room for only 16 of the fraction.
    pub fn apply_wide(self, x: i64) -> i32 {
        let shift = (15 - self.exponent) as u32;
        let half = 1i64.wrapping_shl(shift.wrapping_sub(1));
        let product = x.wrapping_mul(self.short_fraction().into());
        product.wrapping_add(half).wrapping_shr(shift) as i32
    }

    /// The fraction, rounded to 16 bits.
    pub fn short_fraction(self) -> i32 {
        self.fraction.saturating_add(1 << 15) >> 16
    }
}

/// `a * b / 2^31`, with halves rounded up.
#[inline(always)]
pub fn high_product(a: i32, b: i32) -> i32 {
    let product = (i64::from(a) * i64::from(b) + (1 << 30)) >> 31;
    product.min(i32::MAX.into()) as i32
}

/// `x / 2^shift`, with halves rounded away from zero. A shift past 31 bits gives what it does on x86-64.
#[inline(always)]
pub fn shift_rounding(x: i32, shift: u32) -> i32 {
    let mask = 1i64.wrapping_shl(shift).wrapping_sub(1) as i32;
    let half = (mask >> 1) + i32::from(x < 0);
    x.wrapping_shr(shift)
        .wrapping_add(i32::from(x & mask > half))
}
