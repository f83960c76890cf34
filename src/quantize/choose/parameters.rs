//! The scale and zero point of an activation, and the least scales that kernels can compute with.

use crate::ir::Op;
use crate::ops::Grid;
use crate::quantize::observe::Range;
use crate::quantize::plan::Storage;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Quantization};

/// Keeps the scale of a tensor that is always zero a usable number.
const LEAST_WIDTH: f32 = 2e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parameters {
    pub scale: f32,
    pub zero_point: i64,
}

impl Parameters {
    /// Covers `range` and zero. int16 kernels need the zero point at zero.
    pub fn covering(range: Range, dtype: DType) -> Parameters {
        let low = range.low.min(0.0);
        let high = range.high.max(0.0);
        if dtype == DType::I16 {
            return Parameters {
                scale: high.max(-low).max(LEAST_WIDTH) / 32767.0,
                zero_point: 0,
            };
        }
        let scale = (high - low).max(LEAST_WIDTH) / 255.0;
        let zero_point = (-128.0 - low / scale).round() as i64;
        Parameters {
            scale,
            zero_point: zero_point.clamp(-128, 127),
        }
    }

    /// The same, unless the range's ends would lie halfway between two steps, as those of a symmetric one do. A clamp puts
    /// many values there, and runtimes round them differently. One step fewer puts the ends on the grid.
    pub fn covering_without_ties(range: Range, dtype: DType) -> Parameters {
        const NEAR_TIE: f32 = 1e-3;
        let usual = Parameters::covering(range, dtype);
        let is_tie = ((range.low / usual.scale).fract() + 0.5).abs() < NEAR_TIE;
        if dtype == DType::I16 || !is_tie {
            return usual;
        }
        let scale = usual.scale * (255.0 / 254.0);
        Parameters {
            scale,
            zero_point: (-128.0 - range.low / scale).round() as i64,
        }
    }

    /// A narrow grid leaves out the lowest value.
    pub fn of_grid(grid: Grid) -> Parameters {
        Parameters {
            scale: grid.step,
            zero_point: 127 - grid.ends[1],
        }
    }

    /// Those that a kernel prescribes, given the ones of its int8 form.
    pub fn fixed(scale: f32, zero_point: i64, dtype: DType) -> Parameters {
        if dtype == DType::I16 {
            Parameters {
                scale: 1.0 / 32768.0,
                zero_point: 0,
            }
        } else {
            Parameters { scale, zero_point }
        }
    }

    /// Whether `range` is clipped by a step at most.
    pub fn covers(self, range: Range, dtype: DType) -> bool {
        let (lowest, highest) = dtype.limits();
        let real = |stored: i64| (stored - self.zero_point) as f32 * self.scale;
        real(lowest) <= range.low && range.high <= real(highest + 1)
    }

    /// The same zero point with a scale of at least `least`, which only widens the range.
    pub fn with_least_scale(self, least: f32) -> Parameters {
        Parameters {
            scale: self.scale.max(least),
            ..self
        }
    }

    /// Slightly wider, so that values on the old grid are rounded up as often as down.
    pub fn dithering(self) -> Parameters {
        self.with_least_scale(self.scale * (17.0 / 16.0))
    }

    /// The same real numbers in uint8 as these give in int8.
    pub fn unsigned(self) -> Parameters {
        Parameters {
            zero_point: self.zero_point + 128,
            ..self
        }
    }

    pub fn storage(self, dtype: DType) -> Storage {
        Storage::new(dtype, Quantization::per_tensor(self.scale, self.zero_point))
    }
}

/// The finest output scale that a kernel's fixed-point multiplier can reach from its operands' scales. Below it, some
/// kernels abort the process.
pub fn least_output_scale(code: Code, scales: &[f32]) -> f32 {
    let largest = scales.iter().copied().fold(0.0, f32::max);
    match code {
        Code::Add | Code::Sub => largest / 8192.0,
        Code::SquaredDifference => largest * largest / 2048.0,
        Code::HardSwish => largest / 127.0,
        Code::BatchMatmul | Code::Mul => least_product_scale(scales.iter().product()),
        _ => 0.0,
    }
}

/// A kernel works out the bounds of an activation in steps, as an int32. It fails if they do not fit.
pub fn least_clamped_scale(op: &Op) -> f32 {
    const LARGEST_BOUND: f32 = 6.0;
    const MOST_STEPS: f32 = (1 << 30) as f32;
    let is_clamp = matches!(op.code, Code::Relu6 | Code::ReluN1To1 | Code::Relu0To1);
    let has_clamp = matches!(
        op.attrs.get(FUSED_ACTIVATION_FUNCTION),
        Activation::Relu6 | Activation::ReluN1To1
    );
    if is_clamp || has_clamp {
        LARGEST_BOUND / MOST_STEPS
    } else {
        0.0
    }
}

/// The finest output scale of a kernel that multiplies, from the product of its operands' scales.
pub fn least_product_scale(product: f32) -> f32 {
    product / 127.0
}

/// With a multiplier below 64, DIV shifts a small dividend by more than its 32 bits, and gives a huge quotient.
pub fn least_dividend_scale(divisor: Parameters, result: Parameters) -> f32 {
    64.1 * divisor.scale * result.scale
}
