//! Chooses scales for weights. They are read here once, in chunks, and again when they are written.

pub mod four_bits;

use crate::tensor::{DType, Quantization, Span, Tensor, release};
use rayon::prelude::*;

const CHUNK_ELEMENTS: usize = 128 << 10;
/// The scale of a channel that is all zeros: small, but a normal number after any multiplication by an input's scale.
pub const LEAST_SCALE: f32 = 1e-9;

/// The largest magnitude at each index of `axis`, or in all. `None` if the tensor has a NaN or an infinity.
pub fn magnitudes(tensor: &Tensor, axis: Option<usize>) -> Option<Vec<f32>> {
    let groups = match axis {
        Some(axis) => Groups {
            count: tensor.shape()[axis],
            run: tensor.shape()[axis + 1..].iter().product(),
        },
        None => Groups {
            count: 1,
            run: tensor.len(),
        },
    };
    groups.magnitudes(tensor)
}

/// Runs of `run` elements take turns among `count` groups.
#[derive(Clone, Copy)]
struct Groups {
    count: usize,
    run: usize,
}

impl Groups {
    fn magnitudes(self, tensor: &Tensor) -> Option<Vec<f32>> {
        // Each share has a list of all groups, so there are no more shares than threads.
        let starts: Vec<_> = (0..tensor.len()).step_by(CHUNK_ELEMENTS).collect();
        let share_len = starts.len().div_ceil(rayon::current_num_threads()).max(1);
        let shares = starts
            .par_chunks(share_len)
            .map(|starts| self.scan(tensor, starts));
        let largest =
            shares.reduce_with(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect());
        tensor.release();

        let largest = largest.unwrap_or_else(|| vec![0; self.count]);
        let finite =
            |bits: i32| Some(f32::from_bits(bits as u32)).filter(|magnitude| magnitude.is_finite());
        largest.into_iter().map(finite).collect()
    }

    /// The bits of each group's largest magnitude, in the chunks at `starts`.
    fn scan(self, tensor: &Tensor, starts: &[usize]) -> Vec<i32> {
        let mut largest = vec![0; self.count];
        let mut chunk = Vec::new();
        for &start in starts {
            chunk.resize(CHUNK_ELEMENTS.min(tensor.len() - start), 0i32);
            tensor.read(start, bytemuck::cast_slice_mut(&mut chunk));
            if let Some(stored) = tensor.stored() {
                release(&stored[4 * start..][..4 * chunk.len()]);
            }
            self.scan_chunk(&chunk, start, &mut largest);
        }
        largest
    }

    fn scan_chunk(self, mut chunk: &[i32], mut index: usize, largest: &mut [i32]) {
        // Without its sign, a float orders as its bits do, and NaN comes last. Integer maxima vectorize.
        let larger = |largest: i32, bits: &i32| largest.max(bits & i32::MAX);
        while !chunk.is_empty() {
            let group = index / self.run % self.count;
            let len = if self.run == 1 {
                for (largest, bits) in largest[group..].iter_mut().zip(chunk) {
                    *largest = larger(*largest, bits);
                }
                chunk.len().min(self.count - group)
            } else {
                let len = chunk.len().min(self.run - index % self.run);
                largest[group] = chunk[..len].iter().fold(largest[group], larger);
                len
            };
            index += len;
            chunk = &chunk[len..];
        }
    }
}

/// Scales around zero for `dtype`, leaving its lowest value unused, as the kernels expect.
pub fn symmetric(tensor: &Tensor, axis: Option<usize>, dtype: DType) -> Option<Quantization> {
    let (_, highest) = dtype.limits();
    let scale = |magnitude: f32| (magnitude / highest as f32).max(LEAST_SCALE);
    let scales = magnitudes(tensor, axis)?.into_iter().map(scale).collect();
    Some(Quantization::symmetric(scales, axis.unwrap_or(0)))
}

/// Scales for a kernel's weights: the grid that training has left them on, if `is_trained` and there is one.
pub fn for_kernel(
    tensor: &Tensor,
    axis: Option<usize>,
    dtype: DType,
    is_trained: bool,
) -> Option<Quantization> {
    let trained = if is_trained {
        trained_grid(tensor, axis, dtype, ZeroPoint::Zero)
    } else {
        None
    };
    let Some(grid) = trained else {
        return match (dtype, axis) {
            (DType::I4, None | Some(0)) => four_bits::by_rows(tensor, axis.is_some()),
            _ => symmetric(tensor, axis, dtype),
        };
    };
    // A kernel for channels wants a scale for each, even if they are all the same.
    match axis {
        Some(axis) if !grid.is_per_channel() && tensor.shape()[axis] > 1 => Some(
            Quantization::symmetric(vec![grid.scales[0]; tensor.shape()[axis]], axis),
        ),
        _ => Some(grid),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ZeroPoint {
    Zero,
    Any,
}

/// The parameters that store trained weights in `dtype` without any change: one grid for all, or one per index of `axis`.
/// Finding the grid from the values keeps it through whatever transposing and scaling the optimizer has done.
pub fn trained_grid(
    tensor: &Tensor,
    axis: Option<usize>,
    dtype: DType,
    zero_point: ZeroPoint,
) -> Option<Quantization> {
    if let Some(grid) = grid(&tensor.values(), dtype, zero_point) {
        return Some(grid);
    }
    let axis = axis?;
    let channel_scale = |index| {
        let channel = tensor.narrowed(axis, Span::run(index, 1));
        Some(grid(&channel.values(), dtype, ZeroPoint::Zero)?.scales[0])
    };
    let scales = (0..tensor.shape()[axis])
        .into_par_iter()
        .map(channel_scale)
        .collect::<Option<_>>()?;
    Some(Quantization::symmetric(scales, axis))
}

/// The value of the largest magnitude is a whole number of steps from zero, so there are few counts to try.
fn grid(values: &[f32], dtype: DType, zero_point: ZeroPoint) -> Option<Quantization> {
    /// How far from a whole number of steps float32 leaves a value.
    const TOLERANCE: f32 = 2e-3;
    let (lowest, highest) = dtype.limits();
    let low = values.iter().copied().fold(0.0, f32::min);
    let high = values.iter().copied().fold(0.0, f32::max);

    let with_steps = |count: i64| {
        let scale = (high.max(-low) / count as f32).max(LEAST_SCALE);
        let zero_point = if count <= highest {
            0
        } else {
            lowest - (low / scale).round() as i64
        };
        let is_on_grid = |value: &f32| (value / scale - (value / scale).round()).abs() < TOLERANCE;
        let fits =
            (high / scale).round() as i64 + zero_point <= highest && values.iter().all(is_on_grid);
        fits.then(|| Quantization::per_tensor(scale, zero_point))
    };
    // The int8 kernels do not take the lowest value, but the int4 ones do.
    let most_steps = match zero_point {
        ZeroPoint::Any => highest - lowest,
        ZeroPoint::Zero if dtype == DType::I4 && -low > high => -lowest,
        ZeroPoint::Zero => highest,
    };
    (1..=highest)
        .rev()
        .chain(highest + 1..=most_steps)
        .find_map(with_steps)
}
