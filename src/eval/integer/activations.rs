//! Functions of one operand.

use super::fixed_point::{Fixed16, reciprocal_root};
use super::format::{Output, Stored};
use super::multiplier::{Multiplier, shift_rounding};
use super::{Call, tables};
use crate::eval::Runtime;
use crate::schema::Code;
use crate::schema::keys::{ALPHA, APPROXIMATE};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

fn rescaling(input: &Stored, output: Output) -> Multiplier {
    Multiplier::new(input.format.scale / output.format.scale)
}

/// For one side of LEAKY_RELU or PRELU.
pub fn sloped_rescaling(runtime: Runtime, scale: f32, slope: f32, output: Output) -> Multiplier {
    let result_scale = output.format.scale;
    match runtime {
        Runtime::LiteRt => Multiplier::new(scale * slope / result_scale),
        Runtime::Micro => {
            Multiplier::new(f64::from(scale) * f64::from(slope) / f64::from(result_scale))
        }
    }
}

/// RELU and its kinds.
pub fn clamp(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let format = call.output()?.format;
    let output = match call.op.code {
        Code::Relu6 => Output::between(format, 0.0, Some(6.0)),
        Code::ReluN1To1 => Output::between(format, -1.0, Some(1.0)),
        Code::Relu0To1 => Output::between(format, 0.0, Some(1.0)),
        _ => Output::between(format, 0.0, None),
    }?;
    let multiplier = match call.runtime {
        Runtime::LiteRt => Multiplier::new(f64::from(input.format.scale) / f64::from(format.scale)),
        Runtime::Micro => rescaling(&input, output),
    };
    Ok(output.map(&input, |steps| multiplier.apply(steps)))
}

pub fn leaky_relu(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let alpha = call.op.attrs.get(ALPHA);
    let above = sloped_rescaling(call.runtime, input.format.scale, 1.0, output);
    let below = sloped_rescaling(call.runtime, input.format.scale, alpha.abs(), output);

    Ok(output.map(&input, |steps| match steps {
        0.. => above.apply(steps),
        _ if alpha < 0.0 => below.apply(steps).wrapping_neg(),
        _ => below.apply(steps),
    }))
}

pub fn abs(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let multiplier = rescaling(&input, output);
    Ok(output.map(&input, |steps| multiplier.apply(steps.abs())))
}

fn radicand(call: &Call) -> Result<Stored> {
    let input = call.stored(0)?;
    ensure!(
        input.steps().iter().all(|&steps| steps >= 0),
        "the kernel fails on a negative operand"
    );
    Ok(input)
}

/// The kernel rounds down.
pub fn sqrt(call: &Call) -> Result<Tensor> {
    let input = radicand(call)?;
    let output = call.output()?;
    Ok(output.map(&input, |steps| {
        let root = (input.format.scale * steps as f32).sqrt();
        tables::truncated(root / output.format.scale)
    }))
}

pub fn rsqrt(call: &Call) -> Result<Tensor> {
    /// The kernel holds the reciprocal root of the steps with this many bits behind the point.
    const FRACTION_BITS: i32 = 20;
    let input = radicand(call)?;
    let output = call.output()?;
    let result = output.format;
    if call.runtime == Runtime::LiteRt && input.format.dtype == DType::I16 {
        let highest = result.real(result.highest());
        let function = |x: f32| if x > 0.0 { x.sqrt().recip() } else { highest };
        return Ok(tables::look_up(&input, output, function));
    }

    let factor = match call.runtime {
        Runtime::LiteRt => 1.0 / f64::from(input.format.scale.sqrt() * result.scale),
        Runtime::Micro => 1.0 / (f64::from(input.format.scale).sqrt() * f64::from(result.scale)),
    };
    let multiplier = Multiplier::new(factor).shifted(-FRACTION_BITS);
    Ok(output.map(&input, |steps| match steps {
        ..=0 => result.highest() - result.zero_point,
        _ => multiplier.apply(reciprocal_root(steps).shifted(FRACTION_BITS).apply(1)),
    }))
}

/// `x * relu6(x + 3) / 6`, in 16 bits throughout.
pub fn hard_swish(call: &Call) -> Result<Tensor> {
    /// The operand is shifted to fill them.
    const SPARE_BITS: i32 = 7;
    let input = call.stored(0)?;
    let output = call.output()?;
    let fine_scale = input.format.scale / (1 << SPARE_BITS) as f32;
    let to_result = Multiplier::new(fine_scale / output.format.scale);
    let to_thirds = Multiplier::new(fine_scale / (3.0 / 32768.0));
    ensure!(
        to_result.exponent <= 0,
        "the kernel fails, since its result's scale is too fine"
    );

    Ok(output.map(&input, |steps| {
        let x = steps << SPARE_BITS;
        // A third of x saturates at -1 and 1, so the gate runs from 0 to 1.
        let gate = (saturating_product(x, to_thirds) + (1 << 15)) >> 1;
        let gated = gate * short_product(x, to_result) / (1 << 15);
        shift_rounding(gated, -to_result.exponent as u32)
    }))
}

/// `x` times the multiplier's fraction, in 16 bits.
fn short_product(x: i32, multiplier: Multiplier) -> i32 {
    (Fixed16::from_raw(x, 0) * Fixed16::from_raw(multiplier.short_fraction(), 0)).raw()
}

/// The last doubling comes after the fraction, so that only a result that is truly too large saturates.
fn saturating_product(x: i32, multiplier: Multiplier) -> i32 {
    if multiplier.exponent <= 0 {
        return shift_rounding(short_product(x, multiplier), -multiplier.exponent as u32);
    }
    let doubled = |x: i32, times: i32| {
        (i64::from(x) << times.min(16)).clamp(i16::MIN.into(), i16::MAX.into()) as i32
    };
    doubled(
        short_product(doubled(x, multiplier.exponent - 1), multiplier),
        1,
    )
}

/// The ops whose kernels only look their results up.
pub fn tabulated(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let lowest = output.format.real(output.format.lowest());
    let is_approximate = call.op.attrs.get(APPROXIMATE);

    Ok(tables::look_up(&input, output, |x| match call.op.code {
        Code::Exp => libm::expf(x),
        Code::Log if x > 0.0 => libm::logf(x),
        Code::Log => lowest,
        Code::Elu if x < 0.0 => libm::expm1f(x),
        Code::Elu => x,
        _ if is_approximate => approximate_gelu(x),
        _ => 0.5 * x * libm::erfcf(x * -FRAC_1_SQRT_2),
    }))
}

fn approximate_gelu(x: f32) -> f32 {
    let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
    0.5 * x * (1.0 + libm::tanhf(inner))
}
