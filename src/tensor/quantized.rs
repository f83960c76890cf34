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

    /// Whether it has as many scales as a tensor of this shape needs.
    pub fn fits(&self, shape: &[usize]) -> bool {
        let count = self.scales.len();
        let Some(block_size) = self.block_size else {
            let fits_axis = count == 1 || shape.get(self.axis) == Some(&count);
            return fits_axis && count == self.zero_points.len();
        };

        let row_len = shape.last().copied().unwrap_or(0);
        let len = shape.iter().try_fold(1, |len, &own| own.checked_mul(len));
        row_len > 0 && row_len.is_multiple_of(block_size) && count.checked_mul(block_size) == len
    }

    /// How many consecutive elements share their parameters.
    fn run(&self, shape: &[usize]) -> usize {
        let len = match self.block_size {
            Some(size) => size,
            None if self.is_per_channel() => shape.iter().skip(self.axis + 1).product(),
            None => shape.iter().product(),
        };
        len.max(1)
    }

    /// The scale and the zero point of the run with this number.
    pub fn of_run(&self, number: usize) -> (f32, i64) {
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
        bytemuck::cast_slice::<_, u32>(&self.scales).hash(state);
        self.zero_points.hash(state);
        self.axis.hash(state);
        self.block_size.hash(state);
    }
}

/// The recipe that rounds a float32 tensor, or restores one.
#[derive(Debug, PartialEq)]
pub(super) struct Conversion {
    pub base: Tensor,
    quantization: Quantization,
    run: usize,
}

impl DType {
    /// The least and the greatest value of an integer type. That of uint64 is cut to fit.
    pub(crate) fn limits(self) -> (i64, i64) {
        let bits = if self.is_packed() {
            4
        } else {
            8 * self.size().clamp(1, 8)
        };
        let unused_bits = 64 - bits;
        if self.is_unsigned() {
            (0, (u64::MAX >> unused_bits.max(1)) as i64)
        } else {
            (i64::MIN >> unused_bits, i64::MAX >> unused_bits)
        }
    }
}

impl Tensor {
    /// Rounds half away from zero and saturates, as the runtime does. `quantization` must fit the shape.
    pub fn quantized(&self, quantization: &Quantization, dtype: DType) -> Tensor {
        let rounding = Conversion::new(self.cast(DType::F32), quantization);
        Tensor::recipe(dtype, &self.shape, Data::Rounded(rounding))
    }

    /// As float32. `quantization` must fit the shape.
    pub fn dequantized(&self, quantization: &Quantization) -> Tensor {
        let restoring = Conversion::new(self.clone(), quantization);
        Tensor::recipe(DType::F32, &self.shape, Data::Restored(restoring))
    }
}

impl Conversion {
    fn new(base: Tensor, quantization: &Quantization) -> Conversion {
        Conversion {
            run: quantization.run(base.shape()),
            quantization: quantization.clone(),
            base,
        }
    }

    pub fn read_restored(&self, mut index: usize, out: &mut [u8]) {
        self.base.cast(DType::F32).read(index, out);
        let (mut values, _) = out.as_chunks_mut();
        while !values.is_empty() {
            let len = (self.run - index % self.run).min(values.len());
            let (scale, zero_point) = self.quantization.of_run(index / self.run);
            let (part, rest) = values.split_at_mut(len);
            for value in part {
                *value = ((f32::from_le_bytes(*value) - zero_point as f32) * scale).to_le_bytes();
            }

            index += len;
            values = rest;
        }
    }

    pub fn read_rounded(&self, dtype: DType, mut index: usize, mut out: &mut [u8]) {
        let reals = self.reals(index, out.len() / dtype.size());
        let mut reals = &reals[..];
        while !reals.is_empty() {
            let len = (self.run - index % self.run).min(reals.len());
            let (scale, zero_point) = self.quantization.of_run(index / self.run);
            let (part, rest) = out.split_at_mut(len * dtype.size());
            if dtype.size() == 1 {
                round_to_bytes(reals, scale, zero_point, dtype, part);
            } else {
                round_to_words(reals, scale, zero_point, dtype, part);
            }

            index += len;
            reals = &reals[len..];
            out = rest;
        }
    }

    /// Each element is rounded once, so the pages that they came from can go.
    fn reals(&self, start: usize, len: usize) -> Vec<f32> {
        let mut reals = vec![0f32; len];
        self.base.read(start, bytemuck::cast_slice_mut(&mut reals));
        if let Some(stored) = self.base.stored() {
            let size = size_of::<f32>();
            release(&stored[start * size..][..len * size]);
        }
        reals
    }
}

/// Weights are large, so this avoids everything that does not vectorize.
fn round_to_bytes(reals: &[f32], scale: f32, zero_point: i64, dtype: DType, out: &mut [u8]) {
    let grid = Grid::new(scale, zero_point, dtype);
    for (slot, &real) in out.iter_mut().zip(reals) {
        let steps = grid.shifted_steps(real).to_bits() as u8;
        *slot = steps.wrapping_add(zero_point as u8);
    }
}

fn round_to_words(reals: &[f32], scale: f32, zero_point: i64, dtype: DType, out: &mut [u8]) {
    let (lowest, highest) = dtype.limits();
    for (slot, &real) in out.chunks_exact_mut(dtype.size()).zip(reals) {
        let steps = (f64::from(real) / f64::from(scale)).round() as i64;
        let stored = steps.saturating_add(zero_point).clamp(lowest, highest);
        slot.copy_from_slice(&stored.to_le_bytes()[..slot.len()]);
    }
}

/// 1.5 * 2^23: a float this large has no fraction, and a small integer added to it sits in its low bits.
const SHIFT: f32 = 12_582_912.0;

/// The real numbers that a dtype of at most 16 bits can store, counted in steps from zero.
struct Grid {
    scale: f32,
    lowest: f32,
    highest: f32,
}

impl Grid {
    fn new(scale: f32, zero_point: i64, dtype: DType) -> Grid {
        let (lowest, highest) = dtype.limits();
        Grid {
            scale,
            lowest: lowest.saturating_sub(zero_point) as f32,
            highest: highest.saturating_sub(zero_point) as f32,
        }
    }

    /// [`SHIFT`] plus the steps to `real`, rounded half away from zero.
    fn shifted_steps(&self, real: f32) -> f32 {
        let steps = (real / self.scale).max(self.lowest).min(self.highest);
        // The sum rounds ties to even, so the factor first moves them past the middle.
        steps * (1.0 + f32::EPSILON) + SHIFT
    }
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
