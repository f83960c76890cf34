//! Whatever is claimed of symbolic extents holds for plain integers, under every substitution of small sizes.

mod expressions;
mod programs;

use crate::ir::Dim;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult};
use rustc_hash::FxHashMap;

/// The same cases on every run, and no file of failures.
fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Every way to give three symbols one of `sizes` each.
fn substitutions(sizes: &[i64]) -> Vec<[i64; 3]> {
    let mut all = Vec::new();
    for &first in sizes {
        for &second in sizes {
            all.extend(sizes.iter().map(|&third| [first, second, third]));
        }
    }
    all
}

/// The number that each extent has turned out to be, under one substitution.
#[derive(Default)]
struct Observed(FxHashMap<Dim, i64>);

impl Observed {
    fn check(&mut self, dim: Dim, actual: i64) -> TestCaseResult {
        match dim.value() {
            Some(value) => prop_assert_eq!(value, actual, "a known value"),
            None => prop_assert!(actual >= 0, "an extent is {actual}"),
        }

        let earlier = *self.0.entry(dim).or_insert(actual);
        prop_assert_eq!(earlier, actual, "equal extents");
        prop_assert!(!dim.is_below(actual.abs()), "a bound is below {actual}");
        for divisor in [2, 3, 4, 8, 9] {
            let holds = !dim.is_multiple_of(divisor) || actual % divisor == 0;
            prop_assert!(holds, "{divisor} does not divide {actual}");
        }
        Ok(())
    }
}
