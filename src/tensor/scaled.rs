//! The recipe that multiplies each channel of a float32 tensor by a factor.

use super::{DType, Data, Tensor, vectorized};

/// Element `i` of `base` times `factors[i / run % factors.len()]`.
#[derive(Debug)]
pub(super) struct Scaled {
    pub base: Tensor,
    factors: Vec<f32>,
    /// How many consecutive elements share a factor.
    run: usize,
}

impl Tensor {
    /// Multiplies a float32 tensor by one factor per index of `axis`.
    pub fn scaled(&self, axis: usize, factors: Vec<f32>) -> Tensor {
        assert!(self.dtype == DType::F32 && factors.len() == self.shape[axis]);
        let scaled = Scaled {
            base: self.clone(),
            factors,
            run: self.shape[axis + 1..].iter().product(),
        };
        Tensor::recipe(DType::F32, &self.shape, Data::Scaled(scaled))
    }
}

impl Scaled {
    pub fn read(&self, start: usize, out: &mut [u8]) {
        self.base.read(start, out);
        let (values, _) = out.as_chunks_mut();
        vectorized(
            #[inline(always)]
            || self.multiply(values, start),
        );
    }

    /// `values` start at element `index`.
    #[inline(always)] // into each instruction set's copy of the caller
    fn multiply(&self, mut values: &mut [[u8; 4]], mut index: usize) {
        // Either the factors pair up with a row, or one factor serves a run of values. Both inner loops vectorize.
        let is_last_axis = self.run == 1;
        let period = if is_last_axis {
            self.factors.len()
        } else {
            self.run
        };

        while !values.is_empty() {
            let len = (period - index % period).min(values.len());
            let (part, rest) = values.split_at_mut(len);
            let channel = index / self.run % self.factors.len();
            if is_last_axis {
                for (value, &factor) in part.iter_mut().zip(&self.factors[channel..]) {
                    multiply_by(value, factor);
                }
            } else {
                let factor = self.factors[channel];
                for value in part {
                    multiply_by(value, factor);
                }
            }
            index += len;
            values = rest;
        }
    }
}

#[inline(always)]
fn multiply_by(value: &mut [u8; 4], factor: f32) {
    *value = (f32::from_le_bytes(*value) * factor).to_le_bytes();
}

/// Factors are compared by their bits, so that NaN equals itself and -0 does not equal 0.
impl PartialEq for Scaled {
    fn eq(&self, other: &Scaled) -> bool {
        let own_bits: &[u32] = bytemuck::cast_slice(&self.factors);
        let other_bits: &[u32] = bytemuck::cast_slice(&other.factors);
        self.run == other.run && own_bits == other_bits && self.base == other.base
    }
}
