//! LOGISTIC and TANH. In int16 both interpolate in one table of the sigmoid, since `tanh(x) = 2 sigmoid(2x) - 1`.

use super::fixed_point::Fixed32;
use super::format::{Output, Stored};
use super::multiplier::{Multiplier, shift_rounding};
use super::{Call, tables};
use crate::eval::Runtime;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use std::sync::LazyLock;

/// The table has this many knots for each unit of the sigmoid's argument.
const KNOTS_PER_UNIT: f64 = 24.0;
const LAST_KNOT: usize = 255;

/// The sigmoid from zero on, in 65536ths. Each entry takes on half of the error in the middle of its segment.
static SIGMOID: LazyLock<[i32; LAST_KNOT + 1]> = LazyLock::new(|| {
    let at = |knot: f64| 65536.0 / (1.0 + libm::exp(-knot / KNOTS_PER_UNIT));
    let mut table = std::array::from_fn(|index| {
        let knot = index as f64;
        let error = at(knot + 0.5) - (at(knot) + at(knot + 1.0)) / 2.0;
        (at(knot) + error / 2.0).round() as i32
    });
    table[LAST_KNOT] = u16::MAX.into();
    table
});

pub fn evaluate(call: &Call) -> Result<Tensor> {
    let input = call.stored(0)?;
    let output = call.output()?;
    let is_tanh = call.op.code == Code::Tanh;

    if input.format.dtype == DType::I16 {
        let scaling = Scaling::for_scale(input.format.scale, is_tanh);
        let function = if is_tanh { tanh_int16 } else { logistic_int16 };
        return Ok(output.map(&input, |steps| function(steps, scaling)));
    }
    Ok(match call.runtime {
        Runtime::Micro => in_fixed_point(&input, output, is_tanh),
        Runtime::LiteRt if is_tanh => tables::look_up(&input, output, libm::tanhf),
        Runtime::LiteRt => tables::look_up(&input, output, |x| 1.0 / (1.0 + libm::expf(-x))),
    })
}

fn in_fixed_point(input: &Stored, output: Output, is_tanh: bool) -> Tensor {
    const WHOLE_BITS: i32 = 4;
    /// Any result of this many steps is clamped.
    const SATURATED: i32 = 256;
    let multiplier = Multiplier::new(input.format.scale).shifted(31 - WHOLE_BITS);
    let radius = radius(multiplier, WHOLE_BITS);

    output.map(input, |steps| {
        let x = Fixed32::from_raw(multiplier.apply(steps), WHOLE_BITS);
        if steps <= -radius {
            -SATURATED
        } else if steps >= radius {
            SATURATED
        } else if is_tanh {
            shift_rounding(x.tanh().raw(), 31 - 7)
        } else {
            shift_rounding(x.logistic().raw(), 31 - 8)
        }
    })
}

/// The most steps that `multiplier` surely takes to a fixed-point number with these whole bits.
pub fn radius(multiplier: Multiplier, whole_bits: i32) -> i32 {
    let largest = f64::from((1 << whole_bits) - 1);
    libm::ldexp(largest, 31 - whole_bits - multiplier.exponent) as i32
}

/// Takes an int16 operand to the table's units, in which one is `3 * 4096`.
#[derive(Clone, Copy)]
pub struct Scaling {
    factor: i32,
    shift: u32,
}

impl Scaling {
    /// For a scale of `2^exponent`.
    pub fn for_exponent(exponent: i32) -> Scaling {
        let left_shift = exponent + 12;
        Scaling {
            factor: 3i32.wrapping_shl(left_shift.max(0) as u32),
            shift: (-left_shift).clamp(0, 31) as u32,
        }
    }

    fn for_scale(scale: f32, is_tanh: bool) -> Scaling {
        // The kernels take a scale this close to a power of two for that power.
        let exponent = scale.log2().round();
        let is_power = (scale.log2() - exponent).abs() < 1e-3;
        if is_power && (exponent == -12.0 || (is_tanh && exponent == -11.0)) {
            return Scaling::for_exponent(exponent as i32);
        }

        let mut factor = f64::from(scale) * 4096.0 * 3.0;
        let mut shift = 0;
        while factor <= f64::from(i16::MAX) / 2.0 && shift <= 30 {
            factor *= 2.0;
            shift += 1;
        }
        Scaling {
            factor: factor as i32,
            shift,
        }
    }

    fn apply(self, steps: i32) -> i32 {
        let half = ((1i64 << self.shift) / 2) as i32;
        steps.wrapping_mul(self.factor).wrapping_add(half) >> self.shift
    }
}

/// The table between its knots, which lie `2^place_bits` apart. The result has as many more bits. `None` past its end.
fn interpolated(magnitude: u32, place_bits: u32) -> Option<i32> {
    let knot = (magnitude >> place_bits) as usize;
    let place = (magnitude % (1 << place_bits)) as i32;
    let rise = SIGMOID.get(knot + 1)? - SIGMOID[knot];
    Some((SIGMOID[knot] << place_bits) + place * rise)
}

/// In 32768ths.
pub fn logistic_int16(steps: i32, scaling: Scaling) -> i32 {
    const ONE: i32 = 1 << 25;
    const HALF_STEP: i32 = 1 << 9;
    let x = scaling.apply(steps);
    let of_magnitude = interpolated(x.unsigned_abs(), 9).unwrap_or(ONE - 2 * HALF_STEP);
    if x >= 0 {
        (of_magnitude + HALF_STEP) >> 10
    } else {
        (ONE - of_magnitude + HALF_STEP - 1) >> 10
    }
}

/// In 32768ths.
pub fn tanh_int16(steps: i32, scaling: Scaling) -> i32 {
    const HALF: i32 = 1 << 23;
    const HALF_STEP: i32 = 1 << 7;
    let x = scaling.apply(steps);
    let sigmoid = interpolated(x.unsigned_abs(), 8).unwrap_or(2 * (HALF - HALF_STEP));
    if x >= 0 {
        (sigmoid - HALF + HALF_STEP) >> 8
    } else {
        (HALF - sigmoid + HALF_STEP - 1) >> 8
    }
}
