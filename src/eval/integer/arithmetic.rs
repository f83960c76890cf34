//! Elementwise ops of two operands, and QUANTIZE.

use super::activations::sloped_rescaling;
use super::fixed_point::Fixed32;
use super::format::{Output, Stored};
use super::multiplier::{Multiplier, high_product, shift_rounding};
use super::{Call, tables};
use crate::ops;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

/// The two operands, at the result's shape.
struct Pair {
    first: Stored,
    second: Stored,
}

impl Pair {
    fn of(call: &Call) -> Result<Pair> {
        let shape = call.result_shape()?;
        Ok(Pair {
            first: call.stored(0)?.broadcast(&shape),
            second: call.stored(1)?.broadcast(&shape),
        })
    }

    fn scales(&self) -> [f32; 2] {
        [self.first.format.scale, self.second.format.scale]
    }

    fn zip(&self, output: Output, f: impl Fn(i32, i32) -> i32) -> Tensor {
        let pairs = self.first.steps().into_iter().zip(self.second.steps());
        output.store(self.first.shape(), pairs.map(|(x, y)| f(x, y)))
    }
}

/// Brings two operands to one scale, which is finer than theirs by the bits that int32 has to spare.
struct Alignment {
    spare_bits: i32,
    multipliers: [Multiplier; 2],
    scale: f64,
}

impl Alignment {
    fn new(pair: &Pair, spare_bits: i32) -> Alignment {
        let [first, second] = pair.scales();
        let common = 2.0 * f64::from(first.max(second));
        Alignment {
            spare_bits,
            multipliers: [first, second].map(|own| Multiplier::new(f64::from(own) / common)),
            scale: libm::ldexp(common, -spare_bits),
        }
    }

    #[inline(always)]
    fn apply(&self, operand: usize, steps: i32) -> i32 {
        self.multipliers[operand].apply(steps << self.spare_bits)
    }
}

/// ADD and SUB.
pub fn add(call: &Call) -> Result<Tensor> {
    let pair = Pair::of(call)?;
    let output = call.output()?;
    let is_sub = call.op.code == Code::Sub;

    let spare_bits = if output.format.dtype == DType::I16 {
        15
    } else {
        20
    };

    let alignment = Alignment::new(&pair, spare_bits);
    let multiplier = Multiplier::new(alignment.scale / f64::from(output.format.scale));
    let sign = if is_sub { -1 } else { 1 };
    Ok(pair.zip(output, |x, y| {
        let term = alignment.apply(1, y).wrapping_mul(sign);
        multiplier.apply(alignment.apply(0, x).wrapping_add(term))
    }))
}

pub fn squared_difference(call: &Call) -> Result<Tensor> {
    let pair = Pair::of(call)?;
    let output = call.output()?;
    let spare_bits = if output.format.dtype == DType::I16 {
        0
    } else {
        7
    };

    let alignment = Alignment::new(&pair, spare_bits);
    let multiplier =
        Multiplier::new(alignment.scale * alignment.scale / f64::from(output.format.scale));
    Ok(pair.zip(output, |x, y| {
        let difference = alignment.apply(0, x) - alignment.apply(1, y);
        multiplier.apply(difference.wrapping_mul(difference))
    }))
}

pub fn multiply(call: &Call) -> Result<Tensor> {
    let pair = Pair::of(call)?;
    let output = call.output()?;
    let [first, second] = pair.scales().map(f64::from);
    let multiplier = Multiplier::new(first * second / f64::from(output.format.scale));
    Ok(pair.zip(output, |x, y| multiplier.apply(x.wrapping_mul(y))))
}

pub fn prelu(call: &Call) -> Result<Tensor> {
    let pair = Pair::of(call)?;
    let output = call.output()?;
    let [scale, slope_scale] = pair.scales();
    let above = sloped_rescaling(call.runtime, scale, 1.0, output);
    let below = sloped_rescaling(call.runtime, scale, slope_scale, output);
    Ok(pair.zip(output, |x, slope| match x {
        0.. => above.apply(x),
        _ => below.apply(x.wrapping_mul(slope)),
    }))
}

/// The dividend is shifted up as far as it goes, and multiplied by the divisor's reciprocal.
pub fn divide(call: &Call) -> Result<Tensor> {
    let pair = Pair::of(call)?;
    let output = call.output()?;
    ensure!(
        !pair.second.steps().contains(&0),
        "the kernel fails on a divisor of zero"
    );
    let [dividend_scale, divisor_scale] = pair.scales();
    let multiplier = Multiplier::new(dividend_scale / (divisor_scale * output.format.scale));

    Ok(pair.zip(output, |x, y| {
        let dividend = x * y.signum();
        let reciprocal = Fixed32::from_raw(y.abs(), 31).reciprocal();
        let headroom = sign_bits(dividend);
        let quotient = high_product(dividend.wrapping_shl(headroom), reciprocal.fraction);

        let shift = headroom as i32 - reciprocal.exponent - multiplier.exponent;
        shift_rounding(high_product(quotient, multiplier.fraction), shift as u32)
    }))
}

/// How many bits after the sign repeat it.
fn sign_bits(x: i32) -> u32 {
    let repeated = if x < 0 {
        x.leading_ones()
    } else {
        x.leading_zeros()
    };
    repeated - 1
}

/// The kernels compare in 256ths.
pub fn compare(call: &Call) -> Result<Tensor> {
    let mut operands = Vec::new();
    for position in 0..2 {
        let operand = call.stored(position)?;
        let multiplier = Multiplier::new(operand.format.scale);
        let scaled = operand
            .steps()
            .into_iter()
            .map(|steps| multiplier.apply(steps << 8));
        operands.push(Some(Tensor::from_vec(operand.shape(), scaled.collect())));
    }
    Ok(ops::evaluate(call.op.code, &call.op.attrs, &operands)?.remove(0))
}

/// QUANTIZE of a float.
pub fn quantize(call: &Call) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let output = call.output()?;
    ensure!(input.dtype().is_float(), "it cannot take {}", input.dtype());
    let reals = input.values::<f32>();
    let steps = reals
        .iter()
        .map(|real| tables::truncated((real / output.format.scale).round()));
    Ok(output.store(input.shape(), steps))
}

/// QUANTIZE of a tensor that is quantized already.
pub fn requantize(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let multiplier =
        Multiplier::new(f64::from(input.format.scale) / f64::from(output.format.scale));
    Ok(output.map(&input, |steps| multiplier.apply(steps)))
}
