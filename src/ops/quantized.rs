//! The ops that convert between real numbers and their stored forms.
//!
//! A row sees only real numbers, so to it QUANTIZE and DEQUANTIZE do nothing.

use super::row::Row;
use super::{Builder, Site};
use crate::ir::{Attrs, Type, Value};
use crate::schema::Code;
use crate::schema::keys::{MAX, MIN, NARROW_RANGE, NUM_BITS};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Result, ensure};
use std::sync::Arc;

pub fn rows() -> Vec<Row> {
    vec![
        conversion(Code::Quantize),
        conversion(Code::Dequantize),
        Row::new(Code::FakeQuant, 1..=1, infer_fake_quant)
            .dtypes(&[DType::F32])
            .eval(eval_fake_quant),
    ]
}

fn conversion(code: Code) -> Row {
    Row::new(code, 1..=1, infer_conversion).eval(|s| Ok(s.tensor(0).cast(DType::F32)))
}

fn infer_conversion(s: &Site) -> Result<Type> {
    ensure!(s.dtype(0).size() > 0, "it needs numbers, not {}", s.ty(0));
    Ok(s.ty(0).with_dtype(DType::F32))
}

fn infer_fake_quant(s: &Site) -> Result<Type> {
    Grid::of(s)?;
    Ok(s.ty(0).clone())
}

fn eval_fake_quant(s: &Site) -> Result<Tensor> {
    let grid = Grid::of(s)?;
    let x = s.tensor(0);
    let snapped = x.values().iter().map(|&x| grid.snap(x)).collect();
    Ok(Tensor::from_vec(x.shape(), snapped).cast(x.dtype()))
}

impl Builder<'_> {
    /// QUANTIZE, from a real or a stored tensor.
    pub fn quantize(
        &mut self,
        value: Value,
        dtype: DType,
        quantization: Arc<Quantization>,
    ) -> Result<Value> {
        let value = self.without_pole(value, quantization.bounds(dtype))?;
        let ty = self.ty(value).quantized(dtype, quantization);
        Ok(self.emit_declared(Code::Quantize, &[value], Attrs::default(), vec![ty])?[0])
    }

    /// DEQUANTIZE, from integers or from float16. It is never folded.
    pub fn dequantize(&mut self, stored: Value) -> Result<Value> {
        let ty = self.ty(stored).with_dtype(DType::F32);
        Ok(self.emit_declared(Code::Dequantize, &[stored], Attrs::default(), vec![ty])?[0])
    }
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
        let is_ordered = min < max || (min == 0.0 && max == 0.0);
        ensure!(
            min.is_finite() && max.is_finite() && is_ordered,
            "the range from {min} to {max} is empty"
        );

        let first = i64::from(is_narrow);
        let last = (1 << bits) - 1;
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
        if self.step == 0.0 {
            return 0.0;
        }
        let [low, high] = self.bounds();
        let steps = ((x.clamp(low, high) - low) * self.step.recip() + 0.5).floor();
        steps * self.step + low
    }
}
