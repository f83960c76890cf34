//! Exact sums of products of integers, from the float32 evaluators of convolutions and matrix products.
//!
//! Float32 holds every integer up to 2^24, so a sum that cannot pass that is exact in any order. Where one could, the factors
//! are split into digits that are short enough. Each pair of digits is one run of the op, and the runs add up in int64.

use super::format::map_integers;
use crate::tensor::Tensor;
use anyhow::Result;

/// Integers that are to be multiplied.
pub struct Factor<'a> {
    pub stored: &'a Tensor,
    pub zero_point: i32,
}

impl Factor<'_> {
    /// The magnitude of no element's steps is above two to this power.
    fn bits(&self) -> u32 {
        let (lowest, highest) = self.stored.dtype().limits();
        let zero_point = i64::from(self.zero_point);
        let largest = (highest - zero_point).max(zero_point - lowest);
        (largest as u64).next_power_of_two().ilog2()
    }

    /// The steps as a sum of digits, from the lowest. All but the highest are not negative.
    fn digits(&self, digit_bits: u32) -> Vec<Digits> {
        let count = self.bits().div_ceil(digit_bits);
        let digit = |place: u32| {
            let shift = place * digit_bits;
            let mask = if place + 1 == count {
                -1
            } else {
                (1 << digit_bits) - 1
            };
            let zero_point = self.zero_point;
            let values = map_integers(self.stored, move |stored| {
                (((stored - zero_point) >> shift) & mask) as f32
            });
            Digits {
                values: Tensor::from_vec(self.stored.shape(), values),
                shift,
            }
        };
        (0..count).map(digit).collect()
    }
}

/// Whole numbers in float32, which count `2^shift` times.
struct Digits {
    values: Tensor,
    shift: u32,
}

pub struct Sums(Vec<Digits>);

impl Sums {
    /// `multiply` runs the op, which adds up no more than `terms` products for each result.
    pub fn new(
        first: &Factor,
        second: &Factor,
        terms: usize,
        multiply: impl Fn(Tensor, Tensor) -> Result<Tensor>,
    ) -> Result<Sums> {
        let [first_bits, second_bits] = digit_bits([first.bits(), second.bits()], terms);
        let second = second.digits(second_bits);
        let mut parts = Vec::new();
        for x in first.digits(first_bits) {
            for y in &second {
                let values = multiply(x.values.clone(), y.values.clone())?.materialized();
                parts.push(Digits {
                    values,
                    shift: x.shift + y.shift,
                });
            }
        }
        Ok(Sums(parts))
    }

    pub fn shape(&self) -> &[usize] {
        self.0[0].values.shape()
    }

    /// Adds the sums from index `start` on to `totals`.
    #[inline(always)]
    pub fn add_to(&self, totals: &mut [i64], start: usize) {
        for part in &self.0 {
            let values = part.values.values::<f32>();
            add_shifted(totals, &values[start..], part.shift);
        }
    }
}

#[inline(always)]
fn add_shifted(totals: &mut [i64], values: &[f32], shift: u32) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = total.wrapping_add(i64::from(whole(value)) << shift);
    }
}

/// A whole number up to 2^24, without the checks of a cast, which would keep a loop from vectorizing.
#[inline(always)]
fn whole(value: f32) -> i32 {
    /// 1.5 * 2^52: a small integer that is added to this sits in its low bits.
    const SHIFT: f64 = 6_755_399_441_055_744.0;
    (f64::from(value) + SHIFT).to_bits() as i32
}

/// The lengths of the two factors' digits that take the fewest runs. Past four million terms, none are short enough.
fn digit_bits([first, second]: [u32; 2], terms: usize) -> [u32; 2] {
    let room = f32::MANTISSA_DIGITS
        .saturating_sub(terms.next_power_of_two().ilog2())
        .max(2);
    let splits = (1..room).map(|bits| [bits, room - bits]);
    let runs = |&[first_bits, second_bits]: &[u32; 2]| {
        first.div_ceil(first_bits) * second.div_ceil(second_bits)
    };
    splits.min_by_key(runs).unwrap_or([1, 1])
}
