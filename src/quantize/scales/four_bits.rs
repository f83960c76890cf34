//! Scales for int4 weights.
//!
//! With only 16 steps, a scale that reaches the largest weight leaves the others too coarse. So each run of weights that
//! shares a scale tries finer ones too, and takes the one with the least squared error.

use super::LEAST_SCALE;
use crate::tensor::{Quantization, Tensor, vectorized};
use half::f16;
use rayon::prelude::*;

pub const LOWEST: f32 = -8.0;
pub const HIGHEST: f32 = 7.0;
/// The scales that are tried, as shares of the one that cuts nothing off.
const SHARES: [f32; 10] = [1.0, 0.95, 0.9, 0.84, 0.78, 0.71, 0.64, 0.56, 0.48, 0.4];
/// What is cut off always shrinks a result, and so harms more than rounding does.
const CUT_WEIGHT: f32 = 1.5;
const CHUNK_ELEMENTS: usize = 64 << 10;
const LANES: usize = 16;

/// One scale for each index of the first axis, or one for all. `None` if a weight is not finite.
pub fn by_rows(tensor: &Tensor, is_per_row: bool) -> Option<Quantization> {
    let rows = if is_per_row { tensor.shape()[0] } else { 1 };
    let scales = best_scales(tensor, tensor.len() / rows, |scale| scale.max(LEAST_SCALE))?;
    Some(Quantization::symmetric(scales, 0))
}

/// Scales for blocks along the last axis. `None` if they do not divide it, or if float16 cannot hold the scales.
pub fn in_blocks(tensor: &Tensor, size: usize) -> Option<Quantization> {
    if !tensor.shape().last()?.is_multiple_of(size) {
        return None;
    }
    let scales = best_scales(tensor, size, next_half)?;
    let largest = scales.iter().copied().fold(0.0, f32::max);
    let half_normals = f16::MIN_POSITIVE.to_f32()..=f16::MAX.to_f32();
    half_normals
        .contains(&largest)
        .then(|| Quantization::in_blocks(scales, size))
}

/// The least float16 that is no smaller than `scale`, and not zero.
fn next_half(scale: f32) -> f32 {
    let nearest = f16::from_f32(scale);
    if nearest.to_f32() >= scale && nearest != f16::ZERO {
        nearest.to_f32()
    } else {
        f16::from_bits(nearest.to_bits() + 1).to_f32()
    }
}

/// For each run of `len` elements. `storable` gives the scale that stands for a wanted one.
fn best_scales(tensor: &Tensor, len: usize, storable: fn(f32) -> f32) -> Option<Vec<f32>> {
    let chunk_len = CHUNK_ELEMENTS.next_multiple_of(len);
    let starts: Vec<_> = (0..tensor.len()).step_by(chunk_len).collect();
    let of_chunk = |&start: &usize| {
        let len_here = chunk_len.min(tensor.len() - start);
        let chunk = tensor.take(&[len_here], len_here, [start]);
        let values = chunk.values::<f32>();
        let runs = values.chunks(len).map(|run| best_scale(run, storable));
        runs.collect::<Option<Vec<_>>>()
    };
    let scales: Option<Vec<_>> = starts.par_iter().map(of_chunk).collect();
    tensor.release();
    Some(scales?.concat())
}

fn best_scale(run: &[f32], storable: fn(f32) -> f32) -> Option<f32> {
    if !run.iter().all(|weight| weight.is_finite()) {
        return None;
    }
    let reach = |weight: &f32| (weight / HIGHEST).max(weight / LOWEST);
    let widest = run.iter().map(reach).fold(0.0, f32::max);

    let mut best = storable(widest);
    let mut least_error = f32::INFINITY;
    for share in SHARES {
        let scale = storable(share * widest);
        let error = error_in_steps(run, scale) * (scale / storable(widest)).powi(2);
        if error < least_error {
            best = scale;
            least_error = error;
        } else if error > 2.0 * least_error {
            break;
        }
    }
    Some(best)
}

/// The sum of the squared errors.
fn error_in_steps(run: &[f32], scale: f32) -> f32 {
    let per_unit = scale.recip();
    let mut sums = [0.0; LANES];
    vectorized(
        #[inline(always)]
        || {
            let (chunks, rest) = run.as_chunks::<LANES>();
            for chunk in chunks {
                add_errors(&mut sums, chunk, per_unit);
            }
            add_errors(&mut sums, rest, per_unit);
        },
    );
    sums.iter().sum()
}

#[inline(always)] // into each instruction set's copy of the caller
fn add_errors(sums: &mut [f32; LANES], weights: &[f32], per_unit: f32) {
    for (sum, weight) in sums.iter_mut().zip(weights) {
        let steps = weight * per_unit;
        let kept = steps.clamp(LOWEST, HIGHEST);
        let rounding = kept - kept.round_ties_even();
        *sum += rounding * rounding + CUT_WEIGHT * (steps - kept) * (steps - kept);
    }
}
