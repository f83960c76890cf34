//! Random expressions over three symbols, computed with `Dim` and with integers.

use super::{Observed, config, substitutions};
use crate::ir::Dim;
use proptest::prelude::*;
use proptest::sample::Index;

const SIZES: &[i64] = &[0, 1, 2, 3, 4, 6];
/// No axis is this long, and no product of two such numbers overflows.
const TOO_LARGE: i64 = 1 << 24;

/// An `Index` picks a symbol or the result of an earlier step.
#[derive(Clone, Copy, Debug)]
enum Step {
    Times(Index, Index),
    Scale(Index, i64),
    Plus(Index, Index),
    Shift(Index, i64),
    ExactDiv(Index, Index),
    Split(Index, i64),
    Quotient([Index; 3], [Index; 2]),
    FloorDiv(Index, i64),
    CeilDiv(Index, i64),
    FloorMod(Index, i64),
    Broadcast(Index, Index),
}

fn step() -> impl Strategy<Value = Step> {
    let pair = any::<(Index, Index)>;
    let with_number = || (any::<Index>(), 1..=4i64);
    prop_oneof![
        2 => pair().prop_map(|(x, y)| Step::Times(x, y)),
        4 => with_number().prop_map(|(x, number)| Step::Scale(x, number)),
        2 => pair().prop_map(|(x, y)| Step::Plus(x, y)),
        1 => (any::<Index>(), -4..=4i64).prop_map(|(x, number)| Step::Shift(x, number)),
        3 => pair().prop_map(|(x, y)| Step::ExactDiv(x, y)),
        1 => with_number().prop_map(|(x, number)| Step::Split(x, number)),
        2 => any::<([Index; 3], [Index; 2])>().prop_map(|(x, y)| Step::Quotient(x, y)),
        1 => with_number().prop_map(|(x, number)| Step::FloorDiv(x, number)),
        1 => with_number().prop_map(|(x, number)| Step::CeilDiv(x, number)),
        1 => with_number().prop_map(|(x, number)| Step::FloorMod(x, number)),
        1 => pair().prop_map(|(x, y)| Step::Broadcast(x, y)),
    ]
}

impl Step {
    /// `None` if the step is known to fail.
    fn symbolic(self, earlier: &[Option<Dim>]) -> Option<Dim> {
        let at = |index: Index| *index.get(earlier);
        let result = match self {
            Step::Times(x, y) => at(x)?.times(at(y)?),
            Step::Scale(x, number) => at(x)?.times(Dim::known(number)),
            Step::Plus(x, y) => at(x)?.plus(at(y)?),
            Step::Shift(x, number) => at(x)?.plus(Dim::known(number)),
            Step::ExactDiv(x, y) => at(x)?.exact_div(at(y)?),
            Step::Split(x, number) => at(x)?.exact_div(Dim::known(number)),
            Step::Quotient([a, b, c], [d, e]) => {
                Dim::exact_quotient(&[at(a)?, at(b)?, at(c)?], &[at(d)?, at(e)?])
            }
            Step::FloorDiv(x, number) => at(x)?.floor_div(number),
            Step::CeilDiv(x, number) => at(x)?.ceil_div(number),
            Step::FloorMod(x, number) => at(x)?.floor_mod(number),
            Step::Broadcast(x, y) => at(x)?.broadcast(at(y)?)?,
        };
        let is_negative = result.value().is_some_and(|value| value < 0);
        (!is_negative).then_some(result)
    }

    /// `None` if the step fails.
    fn plain(self, earlier: &[Option<i64>]) -> Option<i64> {
        let at = |index: Index| *index.get(earlier);
        let result = match self {
            Step::Times(x, y) => at(x)? * at(y)?,
            Step::Scale(x, number) => at(x)? * number,
            Step::Plus(x, y) => at(x)? + at(y)?,
            Step::Shift(x, number) => at(x)? + number,
            Step::ExactDiv(x, y) => exact_div(at(x)?, at(y)?)?,
            Step::Split(x, number) => exact_div(at(x)?, number)?,
            Step::Quotient([a, b, c], [d, e]) => {
                exact_div((at(a)? * at(b)?).checked_mul(at(c)?)?, at(d)? * at(e)?)?
            }
            Step::FloorDiv(x, number) => at(x)? / number,
            Step::CeilDiv(x, number) => (at(x)? + number - 1) / number,
            Step::FloorMod(x, number) => at(x)? % number,
            Step::Broadcast(x, y) => match (at(x)?, at(y)?) {
                (1, other) | (other, 1) => other,
                (x, y) => (x == y).then_some(x)?,
            },
        };
        (0..TOO_LARGE).contains(&result).then_some(result)
    }
}

fn exact_div(dividend: i64, divisor: i64) -> Option<i64> {
    (dividend.checked_rem(divisor)? == 0).then(|| dividend / divisor)
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn claims_hold_for_integers(steps in prop::collection::vec(step(), 1..16)) {
        let mut dims = vec![Some(Dim::fresh()), Some(Dim::fresh()), Some(Dim::fresh())];
        for step in &steps {
            dims.push(step.symbolic(&dims));
        }

        for sizes in substitutions(SIZES) {
            let mut numbers = sizes.map(Some).to_vec();
            for step in &steps {
                numbers.push(step.plain(&numbers));
            }

            let mut observed = Observed::default();
            for (dim, number) in dims.iter().zip(numbers) {
                if let Some(number) = number {
                    prop_assert!(dim.is_some(), "a step is refused, but works for {sizes:?}");
                    observed.check(dim.unwrap(), number)?;
                }
            }
        }
    }
}
