//! Bounds on the elements of a tensor, and arithmetic on them.

use crate::tensor::DType;

/// Stands for infinity. It is far beyond every integer dtype, and far from overflowing.
const UNBOUNDED: i128 = 1 << 100;

/// Float32 holds every whole number up to this one.
pub const FLOAT32_WHOLE_LIMIT: i128 = 1 << f32::MANTISSA_DIGITS;

/// Both ends are included. A float has whole bounds too, which say nothing of NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    /// Of a value that no run computes.
    pub const EMPTY: Interval = Interval::new(UNBOUNDED, -UNBOUNDED);
    pub const ALL: Interval = Interval::new(-UNBOUNDED, UNBOUNDED);
    pub const ZERO: Interval = Interval::new(0, 0);
    pub const INT32: Interval = Interval::new(i32::MIN as i128, i32::MAX as i128);

    pub const fn new(low: i128, high: i128) -> Interval {
        Interval { low, high }
    }

    pub fn of_dtype(dtype: DType) -> Interval {
        let bits = 8 * dtype.size();
        if dtype == DType::Bool {
            Interval::new(0, 1)
        } else if dtype.is_unsigned() {
            Interval::new(0, (1 << bits) - 1)
        } else if dtype.is_signed_integer() {
            Interval::new(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)
        } else {
            Interval::ALL
        }
    }

    /// The least interval that holds all the numbers.
    pub fn around(numbers: impl IntoIterator<Item = i128>) -> Interval {
        let points = numbers.into_iter().map(|x| Interval::new(x, x));
        points.fold(Interval::EMPTY, Interval::hull)
    }

    /// The bounds of an exact result, once it has been wrapped or rounded to `dtype`.
    pub fn stored_as(self, dtype: DType) -> Interval {
        let all = Interval::of_dtype(dtype);
        if self.is_empty() {
            return Interval::EMPTY;
        }
        if !matches!(dtype, DType::F32 | DType::F64) {
            let is_exact = !dtype.is_float() && !dtype.is_complex() && self.is_within(all);
            return if is_exact { self } else { all };
        }

        // Rounding never crosses a number that the float holds.
        let limit = FLOAT32_WHOLE_LIMIT;
        let low = if self.low < -limit {
            all.low
        } else {
            self.low.min(limit)
        };
        let high = if self.high > limit {
            all.high
        } else {
            self.high.max(-limit)
        };
        Interval::new(low, high)
    }

    pub fn is_empty(self) -> bool {
        self.low > self.high
    }

    pub fn is_within(self, other: Interval) -> bool {
        self.is_empty() || (other.low <= self.low && self.high <= other.high)
    }

    pub fn fits_int32(self) -> bool {
        self.is_within(Interval::INT32)
    }

    /// The largest absolute value.
    pub fn magnitude(self) -> i128 {
        self.low.saturating_neg().max(self.high)
    }

    pub fn hull(self, other: Interval) -> Interval {
        Interval::new(self.low.min(other.low), self.high.max(other.high))
    }

    pub fn intersection(self, other: Interval) -> Interval {
        let common = Interval::new(self.low.max(other.low), self.high.min(other.high));
        if common.is_empty() {
            Interval::EMPTY
        } else {
            common
        }
    }

    /// Like the intersection, but it never makes an interval empty: a tensor with no valid element may have none at all.
    pub fn clamped_to(self, valid: Interval) -> Interval {
        if self.is_empty() {
            return Interval::EMPTY;
        }
        Interval::around([self.low, self.high].map(|end| end.clamp(valid.low, valid.high)))
    }

    /// Moves each end that has passed that of `before` on to the end of int32, or else of `all`.
    pub fn widened(self, before: Interval, all: Interval) -> Interval {
        let int32 = Interval::INT32.intersection(all);
        let mut widened = self;
        if self.low < before.low {
            widened.low = if self.low >= int32.low {
                int32.low
            } else {
                all.low
            };
        }
        if self.high > before.high {
            widened.high = if self.high <= int32.high {
                int32.high
            } else {
                all.high
            };
        }
        widened
    }

    /// The bounds of a function that is monotonic in each operand while the other stays fixed.
    pub fn combined(self, other: Interval, function: impl Fn(i128, i128) -> i128) -> Interval {
        Interval::around([
            function(self.low, other.low),
            function(self.low, other.high),
            function(self.high, other.low),
            function(self.high, other.high),
        ])
    }

    pub fn plus(self, other: Interval) -> Interval {
        self.combined(other, i128::saturating_add)
    }

    pub fn minus(self, other: Interval) -> Interval {
        self.combined(other, i128::saturating_sub)
    }

    pub fn times(self, other: Interval) -> Interval {
        self.combined(other, i128::saturating_mul)
    }

    pub fn abs(self) -> Interval {
        let nearest = self.low.max(self.high.saturating_neg()).max(0);
        Interval::new(nearest, self.magnitude())
    }

    pub fn squared(self) -> Interval {
        self.abs().times(self.abs())
    }
}
