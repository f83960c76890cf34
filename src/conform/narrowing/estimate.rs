//! How far a float64 value would be off if it were computed in float32.
//!
//! Each rounding adds to the relative error. Two things would make that error unbounded, and so end an estimate: a sum of
//! inexact numbers that may differ in sign, and an operand that may have overflowed or vanished in float32.

use super::interval::{FLOAT32_WHOLE_LIMIT, Interval};
use crate::tensor::{DType, Tensor};

/// Keeps the relative error below 2^-16, or 0.000015.
const MOST_ROUNDINGS: f64 = 256.0;
const LEAST_NORMAL: f64 = f32::MIN_POSITIVE as f64;
const LEAST_SUBNORMAL: f64 = f32::from_bits(1) as f64;

/// It describes the finite elements. Zero is always among them, so that padding changes nothing.
#[derive(Clone, Copy)]
pub struct Estimate {
    roundings: f64,
    /// The least magnitude other than zero.
    least: f64,
    /// The greatest magnitude.
    most: f64,
    may_be_negative: bool,
    may_be_positive: bool,
    is_whole: bool,
}

impl Estimate {
    /// One function of exact operands. Its size is not known, so nothing more may be computed from it.
    pub const LAST_STEP: Estimate = Estimate {
        roundings: 1.0,
        least: 0.0,
        most: f64::INFINITY,
        may_be_negative: true,
        may_be_positive: true,
        is_whole: false,
    };

    pub fn of_cast(from: DType, range: Interval) -> Option<Estimate> {
        let range = range.stored_as(from);
        let is_whole = from.is_integer() || from == DType::Bool;
        if !is_whole && !matches!(from, DType::F32 | DType::F16 | DType::BF16) {
            return None;
        }
        let is_bounded = range.magnitude() <= FLOAT32_WHOLE_LIMIT;
        let is_rounded = is_whole && !is_bounded;
        Some(Estimate {
            roundings: f64::from(is_rounded),
            least: if is_whole { 1.0 } else { LEAST_SUBNORMAL },
            most: if is_whole || is_bounded {
                range.magnitude().max(0) as f64
            } else {
                f32::MAX.into()
            },
            may_be_negative: range.low < 0,
            may_be_positive: range.high > 0,
            is_whole,
        })
    }

    pub fn of_constant(tensor: &Tensor) -> Option<Estimate> {
        let of_number = |&x: &f64| Estimate {
            roundings: f64::from(f64::from(x as f32) != x && !x.is_nan()),
            least: if x.is_finite() && x != 0.0 {
                x.abs()
            } else {
                f64::INFINITY
            },
            most: if x.is_finite() { x.abs() } else { 0.0 },
            may_be_negative: x < 0.0,
            may_be_positive: x > 0.0,
            is_whole: x.fract() == 0.0,
        };
        let tensor = tensor.splat_element().unwrap_or_else(|| tensor.clone());
        tensor
            .values::<f64>()
            .iter()
            .map(of_number)
            .reduce(Estimate::either)
    }

    pub fn is_exact(self) -> bool {
        self.roundings == 0.0
    }

    /// Whether the error is relative, which it is not after an overflow or an underflow.
    fn is_in_range(self) -> bool {
        self.is_exact() || (self.least >= LEAST_NORMAL && self.most <= f32::MAX.into())
    }

    fn has_one_sign(self) -> bool {
        !(self.may_be_negative && self.may_be_positive)
    }

    /// Of a choice between the two.
    pub fn either(self, other: Estimate) -> Estimate {
        Estimate {
            roundings: self.roundings.max(other.roundings),
            least: self.least.min(other.least),
            most: self.most.max(other.most),
            may_be_negative: self.may_be_negative || other.may_be_negative,
            may_be_positive: self.may_be_positive || other.may_be_positive,
            is_whole: self.is_whole && other.is_whole,
        }
    }

    pub fn negated(self) -> Estimate {
        Estimate {
            may_be_negative: self.may_be_positive,
            may_be_positive: self.may_be_negative,
            ..self
        }
    }

    pub fn abs(self) -> Estimate {
        Estimate {
            may_be_negative: false,
            may_be_positive: true,
            ..self
        }
    }

    /// Of an exact value.
    pub fn rounded_to_whole(self) -> Estimate {
        Estimate {
            least: 1.0,
            most: self.most.ceil(),
            is_whole: true,
            ..self
        }
    }

    pub fn plus(self, other: Estimate) -> Option<Estimate> {
        let mut sum = self.either(other);
        sum.most = self.most + other.most;
        if !sum.has_one_sign() {
            if !sum.is_exact() {
                return None;
            }
            // What is left after cancelling is a multiple of the last digit of an operand.
            sum.least = if sum.is_whole {
                1.0
            } else {
                sum.least * f64::from(f32::EPSILON) / 2.0
            };
        }
        sum.computed_from(&[self, other], 1.0)
    }

    pub fn times(self, other: Estimate) -> Option<Estimate> {
        let product = Estimate {
            roundings: self.roundings + other.roundings,
            least: self.least * other.least,
            most: self.most * other.most,
            may_be_negative: (self.may_be_negative && other.may_be_positive)
                || (self.may_be_positive && other.may_be_negative),
            may_be_positive: (self.may_be_positive && other.may_be_positive)
                || (self.may_be_negative && other.may_be_negative),
            is_whole: self.is_whole && other.is_whole,
        };
        product.computed_from(&[self, other], 1.0)
    }

    pub fn over(self, divisor: Estimate) -> Option<Estimate> {
        let fraction = Estimate {
            is_whole: false,
            ..divisor
        };
        // The signs and the error are those of a product.
        Some(Estimate {
            least: self.least / divisor.most,
            most: self.most / divisor.least,
            ..self.times(fraction)?
        })
    }

    pub fn root(self) -> Option<Estimate> {
        let root = Estimate {
            least: self.least.sqrt(),
            most: self.most.sqrt(),
            is_whole: false,
            ..self.abs()
        };
        root.computed_from(&[self], 1.0)
    }

    /// Of at most `terms` elements.
    pub fn sum(self, terms: f64) -> Option<Estimate> {
        let sum = Estimate {
            most: self.most * terms,
            least: if self.is_whole { 1.0 } else { self.least },
            ..self
        };
        let sum = sum.computed_from(&[self], terms)?;
        (sum.is_exact() || self.has_one_sign()).then_some(sum)
    }

    pub fn mean(self, terms: f64) -> Option<Estimate> {
        let sum = self.sum(terms)?;
        let does_not_overflow = sum.most <= f32::MAX.into();
        let mean = Estimate {
            roundings: sum.roundings + 2.0,
            least: sum.least / terms,
            most: self.most,
            is_whole: false,
            ..sum
        };
        does_not_overflow.then_some(mean)
    }

    /// Adds the roundings of the step that gives this result.
    fn computed_from(mut self, operands: &[Estimate], roundings: f64) -> Option<Estimate> {
        let stays_exact =
            self.is_exact() && self.is_whole && self.most <= FLOAT32_WHOLE_LIMIT as f64;
        if !stays_exact {
            self.roundings += roundings;
        }
        let is_close = self.roundings <= MOST_ROUNDINGS
            && operands.iter().all(|operand| operand.is_in_range());
        is_close.then_some(self)
    }
}
