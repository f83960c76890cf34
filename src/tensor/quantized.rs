//! Integers that stand for real numbers: real = scale * (stored - zero point).

use super::{DType, Data, Tensor, release};
use std::hash::{Hash, Hasher};

/// One scale, one per index of `axis`, or one per block.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    /// One per scale. Blocks share a single one, which is zero.
    pub zero_points: Vec<i64>,
    pub axis: usize,
    /// If set, each run of this many elements along the last axis has a scale, which float16 holds exactly.
    pub block_size: Option<usize>,
}

impl Quantization {
    /// The lowest and the highest real number that `dtype` stands for, by the first scale.
    pub fn bounds(&self, dtype: DType) -> [f32; 2] {
        let (lowest, highest) = dtype.limits();
        [lowest, highest].map(|end| (end as f32 - self.zero_points[0] as f32) * self.scales[0])
    }

    pub fn per_tensor(scale: f32, zero_point: i64) -> Quantization {
        Quantization {
            scales: vec![scale],
            zero_points: vec![zero_point],
            axis: 0,
            block_size: None,
        }
    }

    /// One scale per index of `axis`, or one for all, with the zero points at zero.
    pub fn symmetric(scales: Vec<f32>, axis: usize) -> Quantization {
        let axis = if scales.len() > 1 { axis } else { 0 };
        Quantization {
            zero_points: vec![0; scales.len()],
            scales,
            axis,
            block_size: None,
        }
    }

    pub fn in_blocks(scales: Vec<f32>, block_size: usize) -> Quantization {
        Quantization {
            scales,
            zero_points: vec![0],
            axis: 0,
            block_size: Some(block_size),
        }
    }

    pub fn is_per_channel(&self) -> bool {
        self.scales.len() > 1
    }

    pub fn fits(&self, shape: &[usize]) -> bool {
        match self.block_size {
            Some(size) => {
                shape
                    .last()
                    .is_some_and(|&last| last > 0 && last.is_multiple_of(size))
                    && self.scales.len().checked_mul(size)
                        == shape.iter().try_fold(1, |len, &own| own.checked_mul(len))
            }
            None => {
                self.scales.len() == self.zero_points.len()
                    && (self.scales.len() == 1 || shape.get(self.axis) == Some(&self.scales.len()))
            }
        }
    }

    /// How many consecutive elements share their parameters.
    fn run(&self, shape: &[usize]) -> usize {
        let inner = shape.iter().skip(if self.is_per_channel() {
            self.axis + 1
        } else {
            0
        });
        self.block_size.unwrap_or_else(|| inner.product()).max(1)
    }

    /// The scale and the zero point of the run with this number.
    fn of_run(&self, number: usize) -> (f32, i64) {
        (
            self.scales[number % self.scales.len()],
            self.zero_points[number % self.zero_points.len()],
        )
    }
}

// Scales that are NaN equal nothing, which only keeps their ops from being merged.
impl Eq for Quantization {}

impl Hash for Quantization {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (
            bytemuck::cast_slice::<_, u32>(&self.scales),
            &self.zero_points,
            self.axis,
            self.block_size,
        )
            .hash(state);
    }
}

/// The recipe that rounds a float32 tensor.
#[derive(Debug, PartialEq)]
pub(super) struct Rounding {
    pub base: Tensor,
    quantization: Quantization,
    run: usize,
}

impl DType {
    /// The least and the greatest value of an integer type.
    pub(crate) fn limits(self) -> (i64, i64) {
        let unused = 64
            - if self.is_packed() {
                4
            } else {
                8 * self.size().max(1) as u32
            }
            .min(64);
        if self.is_unsigned() {
            (0, (u64::MAX >> unused.max(1)) as i64)
        } else {
            (i64::MIN >> unused, i64::MAX >> unused)
        }
    }
}

impl Tensor {
    /// Rounds half away from zero and saturates, as the runtime does. `quantization` must fit the shape.
    pub fn quantized(&self, quantization: &Quantization, dtype: DType) -> Tensor {
        let rounding = Rounding {
            base: self.cast(DType::F32),
            quantization: quantization.clone(),
            run: quantization.run(&self.shape),
        };
        Tensor::recipe(dtype, &self.shape, Data::Rounded(rounding))
    }

    /// The real numbers that remain after storing the tensor as `dtype`.
    pub fn rounded(&self, quantization: &Quantization, dtype: DType) -> Tensor {
        let (&[scale], &[zero_point], 1..=2) = (
            &quantization.scales[..],
            &quantization.zero_points[..],
            dtype.size(),
        ) else {
            return self
                .quantized(quantization, dtype)
                .dequantized(quantization);
        };
        let [low, high] =
            <[i64; 2]>::from(dtype.limits()).map(|limit| limit.saturating_sub(zero_point) as f32);
        Tensor::from_vec(
            &self.shape,
            self.values::<f32>()
                .iter()
                .map(|real| (shifted((real / scale).max(low).min(high)) - SHIFT) * scale)
                .collect(),
        )
    }

    /// As float32. `quantization` must fit the shape.
    pub fn dequantized(&self, quantization: &Quantization) -> Tensor {
        let mut values = self.values::<f32>().into_owned();
        for (number, run) in values.chunks_mut(quantization.run(&self.shape)).enumerate() {
            let (scale, zero_point) = quantization.of_run(number);
            run.iter_mut()
                .for_each(|value| *value = (*value - zero_point as f32) * scale);
        }
        Tensor::from_vec(&self.shape, values)
    }
}

impl Rounding {
    pub fn read(&self, dtype: DType, mut index: usize, mut out: &mut [u8]) {
        let mut reals = vec![0f32; out.len() / dtype.size()];
        self.base.read(index, bytemuck::cast_slice_mut(&mut reals));
        self.base
            .stored()
            .into_iter()
            .for_each(|stored| release(&stored[4 * index..][..4 * reals.len()]));
        let ((low, high), mut reals) = (dtype.limits(), &reals[..]);
        while !reals.is_empty() {
            let len = (self.run - index % self.run).min(reals.len());
            let (scale, zero_point) = self.quantization.of_run(index / self.run);
            let (part, rest) = out.split_at_mut(len * dtype.size());
            if dtype.size() == 1 {
                // Weights are large, so this path avoids everything that does not vectorize.
                let (low, high) = (
                    low.saturating_sub(zero_point) as f32,
                    high.saturating_sub(zero_point) as f32,
                );
                part.iter_mut().zip(reals).for_each(|(slot, real)| {
                    *slot = (shifted((real / scale).max(low).min(high)).to_bits() as u8)
                        .wrapping_add(zero_point as u8)
                });
            } else {
                for (slot, real) in part.chunks_exact_mut(dtype.size()).zip(reals) {
                    let stored = ((f64::from(*real) / f64::from(scale)).round() as i64)
                        .saturating_add(zero_point)
                        .clamp(low, high);
                    slot.copy_from_slice(&stored.to_le_bytes()[..slot.len()]);
                }
            }
            (index, out, reals) = (index + len, rest, &reals[len..]);
        }
    }
}

/// 1.5 * 2^23: a float this large has no fraction, and a small integer added to it sits in its low bits.
const SHIFT: f32 = 12_582_912.0;

/// `SHIFT` plus `x` rounded half away from zero. The sum rounds ties to even, so the factor moves them past the middle.
fn shifted(x: f32) -> f32 {
    x * (1.0 + f32::EPSILON) + SHIFT
}

impl std::fmt::Display for Quantization {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.scales[..] {
            _ if let Some(size) = self.block_size => {
                write!(f, "{} scales for blocks of {size}", self.scales.len())
            }
            [scale] => write!(f, "scale {scale:?}, zero point {}", self.zero_points[0]),
            _ => write!(f, "{} scales along axis {}", self.scales.len(), self.axis),
        }
    }
}
