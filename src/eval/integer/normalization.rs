//! Ops that normalize each row of their operand: SOFTMAX, LOG_SOFTMAX and L2_NORMALIZATION.

use super::Call;
use super::fixed_point::{Fixed32, reciprocal_root};
use super::format::{Output, Stored};
use super::multiplier::{Multiplier, high_product, shift_rounding};
use super::sigmoid::radius;
use super::tables::{Axis, Int16Table, Precision};
use crate::eval::Runtime;
use crate::schema::keys::BETA;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::sync::LazyLock;

/// The whole bits of a score's distance from the largest in its row.
const SCORE_BITS: i32 = 5;
/// The whole bits of the sum of a row's exponentials.
const SUM_BITS: i32 = 12;

/// `normalize` replaces the steps of a row by those of the result.
fn by_rows(
    input: &Stored,
    output: Output,
    normalize: impl Fn(&mut [i32]) -> Result<()>,
) -> Result<Tensor> {
    let len = input.shape().last().copied().unwrap_or(1);
    let mut steps = input.steps();
    for row in steps.chunks_mut(len.max(1)) {
        normalize(row)?;
    }
    Ok(output.store(input.shape(), steps))
}

fn subtract_largest(row: &mut [i32]) {
    let largest = row.iter().copied().max().unwrap_or(0);
    for score in row {
        *score -= largest;
    }
}

/// The exponentials of 8-bit scores, by their distance below the largest.
struct Exponentials {
    multiplier: Multiplier,
    /// It ends where a distance no longer fits, and counts as infinite.
    table: Vec<Fixed32>,
}

impl Exponentials {
    fn new(scale: f32, beta: f32) -> Exponentials {
        let factor = libm::ldexp(f64::from(beta) * f64::from(scale), 31 - SCORE_BITS);
        let multiplier = Multiplier::new(factor.min(i32::MAX.into()));
        let farthest = radius(multiplier, SCORE_BITS).min(u8::MAX.into());
        let exponential =
            |distance: i32| Fixed32::from_raw(multiplier.apply(-distance), SCORE_BITS).exp();
        Exponentials {
            multiplier,
            table: (0..=farthest).map(exponential).collect(),
        }
    }

    fn of(&self, score: i32) -> Option<Fixed32> {
        self.table.get(score.unsigned_abs() as usize).copied()
    }

    /// The raw bits of the sum, which may be more than 32.
    fn sum(&self, row: &[i32]) -> i64 {
        let terms = row.iter().filter_map(|&score| self.of(score));
        terms
            .map(|term| i64::from(term.with_whole_bits(SUM_BITS).raw()))
            .sum()
    }
}

pub fn softmax(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let beta = call.op.attrs.get(BETA);
    if input.format.dtype == DType::I16 {
        return softmax_int16(&input, output, beta, SoftmaxTables::of(call.runtime));
    }

    let exponentials = Exponentials::new(input.format.scale, beta);
    by_rows(&input, output, |row| {
        subtract_largest(row);
        let sum = exponentials.sum(row).min(i32::MAX.into());
        let reciprocal = Fixed32::from_raw(sum, SUM_BITS).reciprocal();
        let shift = (31 - output.format.bits() as i32 - reciprocal.exponent) as u32;
        // LiteRT's reference kernel aborts too, but apps get one that sums in float.
        let is_too_small = shift > 31;
        ensure!(
            !is_too_small || call.runtime == Runtime::LiteRt,
            "the kernel aborts, since the exponentials of a row add up to 512 or more"
        );

        for score in row {
            *score = match exponentials.of(*score) {
                Some(term) if !is_too_small => {
                    shift_rounding(high_product(reciprocal.fraction, term.raw()), shift)
                }
                _ => 0,
            };
        }
        Ok(())
    })
}

const INT16_STEPS: f64 = u16::MAX as f64;
/// The int16 kernel takes a score that lies farther below the largest for one at this distance.
const FARTHEST_SCORE: f64 = 10.0;

struct SoftmaxTables {
    /// `exp(x)`, from `-FARTHEST_SCORE` to 0.
    exp: Int16Table,
    /// `1 / (1 + x)`, from 0 to 1.
    reciprocal: Int16Table,
}

impl SoftmaxTables {
    fn of(runtime: Runtime) -> &'static SoftmaxTables {
        static LITERT: LazyLock<SoftmaxTables> =
            LazyLock::new(|| SoftmaxTables::new(Precision::Double));
        static MICRO: LazyLock<SoftmaxTables> =
            LazyLock::new(|| SoftmaxTables::new(Precision::Single));
        match runtime {
            Runtime::LiteRt => &LITERT,
            Runtime::Micro => &MICRO,
        }
    }

    fn new(precision: Precision) -> SoftmaxTables {
        let axis = |width: f64, zero_point: i16| Axis {
            scale: width / INT16_STEPS,
            zero_point: zero_point.into(),
        };
        let result_scale = 2.0 / INT16_STEPS;
        let reciprocal = |x: f64| 1.0 / precision.round(1.0 + x);
        SoftmaxTables {
            exp: Int16Table::new(
                precision,
                axis(FARTHEST_SCORE, i16::MAX),
                result_scale,
                libm::exp,
            ),
            reciprocal: Int16Table::new(precision, axis(1.0, i16::MIN), result_scale, reciprocal),
        }
    }
}

fn softmax_int16(
    input: &Stored,
    output: Output,
    beta: f32,
    tables: &SoftmaxTables,
) -> Result<Tensor> {
    let table_scale = FARTHEST_SCORE / INT16_STEPS;
    let multiplier = Multiplier::new(f64::from(input.format.scale) * f64::from(beta) / table_scale);

    by_rows(input, output, |row| {
        subtract_largest(row);
        let mut sum = 0i32;
        for score in row.iter_mut() {
            *score = tables
                .exp
                .at(multiplier.apply(*score).wrapping_add(i16::MAX.into()));
            sum = sum.wrapping_add(*score);
        }

        // The sum becomes a power of two times a number from 1 to 2, which has 16 bits behind its point.
        let headroom = sum.leading_zeros().wrapping_sub(1);
        let normalized = (i64::from(sum).wrapping_shl(headroom).wrapping_add(1 << 13) >> 14) as i32;
        let reciprocal = tables
            .reciprocal
            .at(normalized.wrapping_sub((1 << 16) + (1 << 15)));

        let shift = 30u32.wrapping_sub(headroom).clamp(1, 31);
        for term in row {
            let product = i64::from(*term) * i64::from(reciprocal);
            *term = ((product + (1 << (shift - 1))) >> shift).max(0) as i32;
        }
        Ok(())
    })
}

pub fn log_softmax(call: &Call) -> Result<Tensor> {
    /// The result has steps of a sixteenth.
    const SHIFT: u32 = (31 - SCORE_BITS - 4) as u32;
    /// Any result of this many steps is clamped.
    const SATURATED: i32 = -256;
    let input = call.stored(0)?;
    let exponentials = Exponentials::new(input.format.scale, 1.0);

    by_rows(&input, call.output()?, |row| {
        subtract_largest(row);
        let sum = exponentials.sum(row);
        let log_of_sum = match i32::try_from(sum) {
            Ok(sum) => Fixed32::from_raw(sum, SUM_BITS).log(SCORE_BITS).raw(),
            Err(_) => log_of_long_sum(sum, call.runtime),
        };
        for score in row {
            let scaled = exponentials
                .of(*score)
                .map(|_| exponentials.multiplier.apply(*score));
            let difference = scaled.and_then(|scaled| scaled.checked_sub(log_of_sum));
            *score = difference.map_or(SATURATED, |difference| shift_rounding(difference, SHIFT));
        }
        Ok(())
    })
}

/// Micro's sum wraps around. The kernel that apps get from LiteRT sums in float.
fn log_of_long_sum(sum: i64, runtime: Runtime) -> i32 {
    match runtime {
        Runtime::Micro => Fixed32::from_raw((sum as i32).max(1), SUM_BITS)
            .log(SCORE_BITS)
            .raw(),
        Runtime::LiteRt => libm::ldexp(
            libm::log(libm::ldexp(sum as f64, SUM_BITS - 31)),
            31 - SCORE_BITS,
        ) as i32,
    }
}

pub fn l2_normalization(call: &Call) -> Result<Tensor> {
    /// The result has steps of 1/128.
    const FRACTION_BITS: i32 = 7;
    by_rows(&call.stored(0)?, call.output()?, |row| {
        let squares = row.iter().map(|&x| x.wrapping_mul(x));
        let multiplier = reciprocal_root(squares.fold(0, i32::wrapping_add)).shifted(FRACTION_BITS);
        for x in row {
            *x = multiplier.apply(*x);
        }
        Ok(())
    })
}
