//! Extents that are known, or known only in relation to each other.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// A known integer, or a positive multiple of a symbol that stands for a non-negative run-time integer.
///
/// A symbol is a random odd fingerprint, and the product of two symbols is the product of their fingerprints modulo
/// 2^64. So `batch * length / batch` equals `length` with no expression tree and no table. Only equality of
/// fingerprints is ever observed, which keeps results independent of their values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dim {
    factor: i64,
    /// One for a known integer.
    symbol: u64,
}

impl Dim {
    pub const ONE: Dim = Dim::known(1);

    pub const fn known(value: i64) -> Dim {
        Dim {
            factor: value,
            symbol: 1,
        }
    }

    /// An extent that is not known to equal any other.
    pub fn fresh() -> Dim {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Dim {
            factor: 1,
            symbol: mix(NEXT.fetch_add(1, Ordering::Relaxed)) | 1,
        }
    }

    /// Reads the convention of TensorFlow and TFLite, where a negative size is unknown.
    pub fn from_declared(size: i64) -> Dim {
        if size < 0 {
            Dim::fresh()
        } else {
            Dim::known(size)
        }
    }

    /// The extent that the function called `formula` gives for `operands`: the same for the same arguments.
    pub fn derived(formula: &str, operands: &[Dim]) -> Dim {
        let words = formula.bytes().map(u64::from).chain(
            operands
                .iter()
                .flat_map(|dim| [dim.factor as u64, dim.symbol]),
        );
        Dim {
            factor: 1,
            symbol: words.fold(0, |state, word| mix(state ^ word)) | 1,
        }
    }

    pub fn value(self) -> Option<i64> {
        (self.symbol == 1).then_some(self.factor)
    }

    pub fn is(self, value: i64) -> bool {
        self.value() == Some(value)
    }

    /// The known factor, and what it multiplies.
    pub fn factored(self) -> (i64, Dim) {
        (self.factor, Dim { factor: 1, ..self })
    }

    /// Both must be non-negative, unless both are known.
    pub fn times(self, other: Dim) -> Dim {
        match self.factor.saturating_mul(other.factor) {
            0 => Dim::known(0),
            factor => Dim {
                factor,
                symbol: self.symbol.wrapping_mul(other.symbol),
            },
        }
    }

    pub fn product(dims: &[Dim]) -> Dim {
        dims.iter()
            .fold(Dim::ONE, |product, &dim| product.times(dim))
    }

    /// The sum must be non-negative, unless both are known.
    pub fn plus(self, other: Dim) -> Dim {
        match (self.factor, other.factor) {
            (0, _) => other,
            (_, 0) => self,
            (a, b) if self.symbol == other.symbol => Dim {
                factor: a.saturating_add(b),
                symbol: self.symbol,
            },
            _ => Dim::symmetric("sum", self, other),
        }
    }

    /// The quotient of a division that is known to leave no remainder.
    pub fn exact_div(self, divisor: Dim) -> Dim {
        match self.factor.checked_rem(divisor.factor) {
            Some(0) => Dim::known(self.factor / divisor.factor).times(Dim {
                factor: 1,
                symbol: self.symbol.wrapping_mul(inverse(divisor.symbol)),
            }),
            _ => Dim::derived("quotient", &[self, divisor]),
        }
    }

    /// `divisor` must be positive.
    pub fn floor_div(self, divisor: i64) -> Dim {
        match self.value() {
            Some(value) => Dim::known(value.div_euclid(divisor)),
            None => self.exact_div(Dim::known(divisor)),
        }
    }

    /// `divisor` must be positive.
    pub fn ceil_div(self, divisor: i64) -> Dim {
        let exact = self.factor % divisor == 0;
        if exact {
            self
        } else {
            self.plus(Dim::known(divisor - 1))
        }
        .floor_div(divisor)
    }

    /// The more informative of two extents that must be equal; `None` if they cannot be.
    pub fn merge(self, other: Dim) -> Option<Dim> {
        match (self.value(), other.value()) {
            (Some(a), Some(b)) => (a == b).then_some(self),
            (None, Some(_)) => Some(other),
            _ => Some(self),
        }
    }

    /// `None` if the two cannot broadcast.
    pub fn broadcast(self, other: Dim) -> Option<Dim> {
        match (self.value(), other.value()) {
            (Some(1), _) => Some(other),
            (_, Some(1)) => Some(self),
            (None, None) if self != other => Some(Dim::symmetric("broadcast", self, other)),
            _ => self.merge(other),
        }
    }

    fn symmetric(formula: &str, a: Dim, b: Dim) -> Dim {
        Dim::derived(
            formula,
            &if (a.symbol, a.factor) < (b.symbol, b.factor) {
                [a, b]
            } else {
                [b, a]
            },
        )
    }
}

impl From<usize> for Dim {
    fn from(extent: usize) -> Dim {
        Dim::known(extent as i64)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.value() {
            Some(value) => write!(f, "{value}"),
            None => f.write_str("?"),
        }
    }
}

/// The SplitMix64 step.
fn mix(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The inverse of an odd number modulo 2^64. Each Newton step doubles the correct bits, starting from three.
fn inverse(odd: u64) -> u64 {
    (0..5).fold(odd, |guess, _| {
        guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_cancel() {
        let (batch, length) = (Dim::fresh(), Dim::fresh());
        let total = Dim::product(&[batch, length, Dim::known(768)]);
        assert_eq!(
            total.exact_div(batch.times(Dim::known(64))),
            length.times(Dim::known(12))
        );
        assert_eq!(total.exact_div(length.times(batch)), Dim::known(768));
    }

    #[test]
    fn unknown_is_not_one() {
        let (a, b) = (Dim::fresh(), Dim::fresh());
        assert!(![a, b].contains(&a.broadcast(b).unwrap()));
        assert_eq!(a.broadcast(b), b.broadcast(a));
        assert_ne!(a.floor_div(2).times(Dim::known(2)), a);
        assert_ne!(a.floor_div(2), a.ceil_div(2));
    }
}
