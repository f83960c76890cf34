//! Extents that are known, or known only in relation to each other.
//!
//! An unknown extent is a positive factor times a *symbol*. A symbol is a random odd fingerprint, and the product of two
//! symbols is the product of their fingerprints modulo 2^64, where every odd number has an inverse. So
//! `batch * length / batch` equals `length` with no expression tree and no table. Any other operation, such as a sum,
//! hashes its operands into a new symbol, so that equal formulas give equal extents. Only the equality of fingerprints is
//! ever observed, which keeps results independent of their values.
//!
//! An extent is an integer, but its symbol need not be. Cutting `4 * n` elements into `m` rows gives `4 * (n / m)` in each,
//! which is 3 for `n = 3` and `m = 4`. The factor therefore proves nothing, and each extent carries what is proven of it
//! apart: a number that divides it, and a number that it does not exceed.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

/// The symbol of a known integer, which changes no product.
const NO_SYMBOL: u64 = 1;

/// A known integer of either sign, or a non-negative one that is known only at run time.
///
/// Equal `Dim`s are the same number in every run that does not fail. Unequal ones may be too.
#[derive(Clone, Copy)]
pub struct Dim {
    factor: i64,
    symbol: u64,
    /// Divides the extent. Like `most`, it takes no part in equality: one extent may be proven in several ways.
    divisor: i64,
    /// The extent is no larger.
    most: i64,
}

impl Dim {
    pub const ONE: Dim = Dim::known(1);

    /// No axis whose size is open is taken to be longer. It leaves room in an int32 for the sum of two.
    pub const LONGEST_AXIS: i64 = i32::MAX as i64 / 2;

    pub const fn known(value: i64) -> Dim {
        Dim {
            factor: value,
            symbol: NO_SYMBOL,
            divisor: value.saturating_abs(),
            most: value,
        }
    }

    /// The extent of an axis, not known to equal any other.
    pub fn fresh() -> Dim {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Dim::from_fingerprint(mix(NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    /// Reads the convention of TensorFlow and TFLite, where a negative size is unknown.
    pub fn from_declared(size: i64) -> Dim {
        if size < 0 {
            Dim::fresh()
        } else {
            Dim::known(size)
        }
    }

    /// The extent of an axis that the function called `formula` gives for `operands`: the same for the same arguments.
    pub fn derived(formula: &str, operands: &[Dim]) -> Dim {
        let mut state = 0;
        for byte in formula.bytes() {
            state = mix(state ^ u64::from(byte));
        }
        for operand in operands {
            state = mix(state ^ operand.factor as u64);
            state = mix(state ^ operand.symbol);
        }
        Dim::from_fingerprint(state)
    }

    /// Likewise, for a function whose operands may swap places.
    fn derived_from_pair(formula: &str, a: Dim, b: Dim) -> Dim {
        let mut operands = [a, b];
        operands.sort_by_key(|dim| dim.identity());
        Dim::derived(formula, &operands)
    }

    fn from_fingerprint(fingerprint: u64) -> Dim {
        Dim {
            factor: 1,
            symbol: fingerprint | 1,
            divisor: 1,
            most: Dim::LONGEST_AXIS,
        }
    }

    /// Where the symbols have cancelled or the factor is zero, the number itself is all there is to know.
    fn simplified(self) -> Dim {
        if self.symbol == NO_SYMBOL || self.factor == 0 {
            Dim::known(self.factor)
        } else {
            self
        }
    }

    fn identity(self) -> (u64, i64) {
        (self.symbol, self.factor)
    }
}

/// What can be asked of an extent.
impl Dim {
    pub fn value(self) -> Option<i64> {
        (self.symbol == NO_SYMBOL).then_some(self.factor)
    }

    pub fn is(self, value: i64) -> bool {
        self.value() == Some(value)
    }

    /// Whether it is proven to be.
    pub fn is_multiple_of(self, number: i64) -> bool {
        self.divisor.checked_rem(number) == Some(0)
    }

    /// Whether its magnitude is proven to be below `limit`.
    pub fn is_below(self, limit: i64) -> bool {
        self.most.saturating_abs() < limit
    }

    /// The factor and the symbol, to name an extent by. For divisibility, ask [`Dim::is_multiple_of`].
    pub fn factored(self) -> (i64, Dim) {
        let symbol = Dim {
            factor: 1,
            divisor: 1,
            ..self
        };
        (self.factor, symbol.simplified())
    }

    /// The same number, now that it is known to be the extent of an axis.
    pub fn of_axis(self) -> Dim {
        let most = self.most.min(Dim::LONGEST_AXIS);
        Dim { most, ..self }.simplified()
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
            (None, None) if self != other => Some(Dim::derived_from_pair("broadcast", self, other)),
            _ => self.merge(other),
        }
    }
}

/// Arithmetic. It saturates, at sizes that no tensor has.
impl Dim {
    /// Both must be non-negative, unless both are known.
    pub fn times(self, other: Dim) -> Dim {
        let product = Dim {
            factor: self.factor.saturating_mul(other.factor),
            symbol: self.symbol.wrapping_mul(other.symbol),
            divisor: self.divisor.checked_mul(other.divisor).unwrap_or(1),
            most: self.most.saturating_mul(other.most),
        };
        product.simplified()
    }

    pub fn product(dims: &[Dim]) -> Dim {
        dims.iter().copied().fold(Dim::ONE, Dim::times)
    }

    /// The sum must be non-negative, unless both are known.
    pub fn plus(self, other: Dim) -> Dim {
        if self.is(0) {
            return other;
        }
        if other.is(0) {
            return self;
        }
        if let (Some(a), Some(b)) = (self.value(), other.value()) {
            return Dim::known(a.saturating_add(b));
        }

        let common_divisor = gcd(self.divisor, other.divisor);
        let most = self.most.saturating_add(other.most);
        if self.symbol != other.symbol {
            return Dim {
                divisor: common_divisor,
                most,
                ..Dim::derived_from_pair("sum", self, other)
            };
        }

        // What divides `a * s` and `b * s` also divides `gcd(a, b) * s`, of which the sum is a whole multiple.
        let factor = self.factor.saturating_add(other.factor);
        let multiple = factor / gcd(self.factor, other.factor);
        Dim {
            factor,
            symbol: self.symbol,
            divisor: common_divisor.checked_mul(multiple).unwrap_or(1),
            most,
        }
    }

    /// The quotient of a division that leaves no remainder in any run that does not fail.
    pub fn exact_div(self, by: Dim) -> Dim {
        let mut quotient = Dim::derived("quotient", &[self, by]);
        if self.factor.checked_rem(by.factor) == Some(0) {
            quotient.factor = self.factor / by.factor;
            quotient.symbol = self.symbol.wrapping_mul(inverse(by.symbol));
        }

        // An unknown divisor may be 1, or may take every factor away.
        quotient.most = self.most;
        if let Some(by @ 1..) = by.value() {
            quotient.divisor = self.divisor / gcd(self.divisor, by);
            quotient.most = self.most / by;
        }
        quotient.simplified()
    }

    /// The exact quotient of two products. It proves more than [`Dim::exact_div`] does of the products themselves.
    pub fn exact_quotient(dividends: &[Dim], divisors: &[Dim]) -> Dim {
        let fraction = Fraction::cancelled(dividends, divisors);
        fraction.numerator.exact_div(fraction.denominator)
    }

    /// Whether the one product is proven to be a multiple of the other.
    pub fn divide_evenly(dividends: &[Dim], divisors: &[Dim]) -> bool {
        let fraction = Fraction::cancelled(dividends, divisors);
        let denominator = fraction.denominator.value();
        denominator.is_some_and(|denominator| fraction.numerator.is_multiple_of(denominator))
    }

    /// `by` must be positive.
    pub fn floor_div(self, by: i64) -> Dim {
        if let Some(value) = self.value() {
            return Dim::known(value.div_euclid(by));
        }
        if self.is_multiple_of(by) {
            return self.exact_div(Dim::known(by));
        }
        Dim {
            most: self.most / by,
            ..Dim::derived("quotient", &[self, Dim::known(by)])
        }
    }

    /// `by` must be positive.
    pub fn ceil_div(self, by: i64) -> Dim {
        if self.is_multiple_of(by) {
            return self.floor_div(by);
        }
        self.plus(Dim::known(by - 1)).floor_div(by)
    }

    /// `by` must be positive.
    pub fn floor_mod(self, by: i64) -> Dim {
        if let Some(value) = self.value() {
            return Dim::known(value.rem_euclid(by));
        }
        if self.is_multiple_of(by) {
            return Dim::known(0);
        }
        Dim {
            most: by - 1,
            ..Dim::derived("remainder", &[self, Dim::known(by)])
        }
    }
}

/// A quotient of two products.
struct Fraction {
    numerator: Dim,
    denominator: Dim,
}

impl Fraction {
    /// Takes out the symbols that are on both sides. The other extents keep their divisors, which a division would lose.
    fn cancelled(dividends: &[Dim], divisors: &[Dim]) -> Fraction {
        let mut dividends = dividends.to_vec();
        let mut denominator = Dim::ONE;
        for &divisor in divisors {
            denominator = denominator.times(cancel(&mut dividends, divisor));
        }
        // One dividend may hold the symbols of several divisors.
        denominator = cancel(&mut dividends, denominator);

        Fraction {
            numerator: Dim::product(&dividends),
            denominator,
        }
    }
}

/// If a dividend has the symbol of `divisor`, leaves only the factors of the two. Returns what is left of `divisor`.
fn cancel(dividends: &mut [Dim], divisor: Dim) -> Dim {
    let shares_symbol = |dividend: &&mut Dim| dividend.symbol == divisor.symbol;
    let Some(dividend) = dividends.iter_mut().find(shares_symbol) else {
        return divisor;
    };
    *dividend = Dim::known(dividend.factor);
    Dim::known(divisor.factor)
}

impl PartialEq for Dim {
    fn eq(&self, other: &Dim) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Dim {}

impl Hash for Dim {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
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

/// Of two non-negative numbers.
fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The SplitMix64 step.
fn mix(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The inverse of an odd number modulo 2^64.
fn inverse(odd: u64) -> u64 {
    // An odd number is its own inverse in the lowest three bits, and each Newton step doubles the correct bits.
    let mut guess = odd;
    for _ in 0..5 {
        guess = guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)));
    }
    guess
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_cancel() {
        let batch = Dim::fresh();
        let length = Dim::fresh();
        let total = Dim::product(&[batch, length, Dim::known(768)]);
        assert_eq!(
            total.exact_div(batch.times(Dim::known(64))),
            length.times(Dim::known(12))
        );
        assert_eq!(total.exact_div(length.times(batch)), Dim::known(768));
    }

    #[test]
    fn unknown_is_not_one() {
        let a = Dim::fresh();
        let b = Dim::fresh();
        assert!(![a, b].contains(&a.broadcast(b).unwrap()));
        assert_eq!(a.broadcast(b), b.broadcast(a));
        assert_ne!(a.floor_div(2).times(Dim::known(2)), a);
        assert_ne!(a.floor_div(2), a.ceil_div(2));
    }

    #[test]
    fn only_a_cancelled_quotient_keeps_its_divisor() {
        let batch = Dim::fresh();
        let length = Dim::fresh();
        let dims = [batch, length, Dim::known(768)];
        assert!(!Dim::exact_quotient(&dims, &[Dim::fresh()]).is_multiple_of(2));

        let row = Dim::exact_quotient(&dims, &[batch]);
        assert_eq!(row.floor_div(768), length);
    }
}
