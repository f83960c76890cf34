//! The ops that convert between real numbers and their stored forms.
//!
//! The evaluator rounds every quantized result and restores every quantized operand, so to it two of them do nothing.

use super::Site;
use super::row::Row;
use crate::schema::Code;
use crate::schema::keys::{MAX, MIN, NARROW_RANGE, NUM_BITS};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let conversion = |code| {
        Row::new(code, 1..=1, |s| Ok(s.ty(0).with_dtype(DType::F32)))
            .eval(|s| Ok(s.tensor(0).cast(DType::F32)))
    };
    vec![
        conversion(Code::Quantize),
        conversion(Code::Dequantize),
        Row::new(Code::FakeQuant, 1..=1, |s| {
            Grid::of(s).map(|_| s.ty(0).clone())
        })
        .dtypes(&[DType::F32])
        .eval(|s| {
            let (grid, x) = (Grid::of(s)?, s.tensor(0));
            Ok(Tensor::from_vec(
                x.shape(),
                x.values().iter().map(|&x| grid.snap(x)).collect(),
            )
            .cast(x.dtype()))
        }),
    ]
}

/// The values that a model trained for quantization lets through: evenly spaced, and shifted so that zero is one.
#[derive(Clone, Copy)]
pub struct Grid {
    pub step: f32,
    /// The lowest and the highest value, in steps.
    pub ends: [i64; 2],
}

impl Grid {
    pub fn new(min: f32, max: f32, bits: i64, is_narrow: bool) -> Result<Grid> {
        ensure!(
            (2..=16).contains(&bits),
            "num_bits must be from 2 to 16, not {bits}"
        );
        ensure!(
            min.is_finite() && max.is_finite() && (min < max || (min, max) == (0.0, 0.0)),
            "the range from {min} to {max} is empty"
        );
        let (first, last) = (i64::from(is_narrow), (1 << bits) - 1);
        let step = (max - min) / (last - first) as f32;
        let zero = ((first as f32 - min / step).round() as i64).clamp(first, last);
        Ok(Grid {
            step,
            ends: [first - zero, last - zero],
        })
    }

    pub fn of(s: &Site) -> Result<Grid> {
        Grid::new(
            s.attr(MIN),
            s.attr(MAX),
            s.attr(NUM_BITS),
            s.attr(NARROW_RANGE),
        )
    }

    pub fn bounds(self) -> [f32; 2] {
        self.ends.map(|end| end as f32 * self.step)
    }

    pub fn snap(self, x: f32) -> f32 {
        let [low, high] = self.bounds();
        if self.step == 0.0 {
            0.0
        } else {
            ((x.clamp(low, high) - low) * self.step.recip() + 0.5).floor() * self.step + low
        }
    }
}
