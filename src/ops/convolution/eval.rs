//! Evaluates convolutions and pools in float32.
//!
//! A convolution is a matrix product: the pixels under each window are laid out as one row, a *patch*, and the patches
//! are multiplied by the filter (im2col). A transposed one does the reverse: its product gives patches, which are added
//! into the image (col2im). Depthwise convolutions and pools do not mix channels, so they walk the taps directly.

use super::taps::Taps;
use super::{BIAS, FILTER, INPUT, TRANSPOSED_BIAS, TRANSPOSED_INPUT};
use crate::budget;
use crate::ops::Site;
use crate::ops::elementwise::bounds;
use crate::ops::matmul::{Matrix, floats, multiply, repeated_bias};
use crate::schema::keys::{FILTER_HEIGHT, FILTER_WIDTH, FUSED_ACTIVATION_FUNCTION};
use crate::tensor::{Tensor, vectorized};
use anyhow::Result;
use rayon::prelude::*;

/// Pixels per task: few enough for their patches to stay in the cache.
const BLOCK: usize = 256;
/// So many floats are summed side by side, in registers.
const LANES: usize = 16;
/// Input pixels per product of a transposed convolution, where only the product runs in parallel.
const TRANSPOSED_BLOCK: usize = 8 * BLOCK;

const OUTPUTS_LAST: [usize; 4] = [1, 2, 3, 0];
const OUTPUTS_FIRST: [usize; 4] = [3, 0, 1, 2];

fn channels(shape: &[usize]) -> usize {
    shape[shape.len() - 1]
}

/// Computes the result in parallel, a block of pixels at a time. `fill` gets the number of a block's first pixel, and its
/// values, which are zero. While they are still in the cache, they get the bias and the fused activation.
fn by_blocks(s: &Site, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
    let shape = s.output_shape()?;
    let finish = Finish::of(s, channels(&shape));
    let mut out = vec![0.0; shape.iter().product()];

    // Blocks of equal size, since a small last one would cost as much in laying the filter out.
    let pixels = out.len() / channels(&shape).max(1);
    let block_pixels = pixels.div_ceil(pixels.div_ceil(BLOCK).max(1)).max(1);
    let blocks = out.par_chunks_mut(block_pixels * channels(&shape).max(1));
    blocks.enumerate().for_each(|(index, block)| {
        fill(index * block_pixels, block);
        finish.apply(block);
    });

    Ok(Tensor::from_vec(&shape, out))
}

/// What follows the sums of a layer.
struct Finish {
    bias: Vec<f32>,
    low: f32,
    high: f32,
}

impl Finish {
    fn of(s: &Site, channels: usize) -> Finish {
        let unbounded = (f64::NEG_INFINITY, f64::INFINITY);
        let (low, high) = bounds(s.attr(FUSED_ACTIVATION_FUNCTION)).unwrap_or(unbounded);
        // Adding -0 changes nothing, not even the sign of a zero.
        let bias = if s.has(BIAS) {
            s.tensor(BIAS).values().into_owned()
        } else {
            vec![-0.0; channels]
        };
        // Several pixels at a time keep the vectors full where there are few channels.
        let bias = bias.repeat(LANES * LANES / channels.max(1) + 1);
        Finish {
            bias,
            low: low as f32,
            high: high as f32,
        }
    }

    fn apply(&self, pixels: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                for values in pixels.chunks_mut(self.bias.len()) {
                    add_and_clamp(values, &self.bias, self.low, self.high);
                }
            },
        )
    }
}

/// NaN stays NaN.
#[inline(always)]
fn add_and_clamp(values: &mut [f32], terms: &[f32], low: f32, high: f32) {
    for (value, term) in values.iter_mut().zip(terms) {
        let sum = *value + term;
        let sum = if sum < low { low } else { sum };
        *value = if sum > high { high } else { sum };
    }
}

/// The filter's axes are the outputs, the height, the width and the inputs of one group.
pub fn conv_2d(s: &Site) -> Result<Tensor> {
    let shape = s.tensor(FILTER).shape();
    let groups = channels(s.tensor(INPUT).shape()) / channels(shape);
    let group_outputs = shape[0] / groups;
    let patch_len: usize = shape[1..].iter().product();

    // The product is fastest with the outputs last. A prepared filter lies that way already.
    let filter = s.tensor(FILTER).permuted(&OUTPUTS_LAST);
    let filter = floats(&filter)?;
    let filter = Matrix::new(&filter, patch_len, shape[0]);
    let of_group = |group: usize| {
        filter.part(
            0..patch_len,
            group * group_outputs..(group + 1) * group_outputs,
        )
    };
    let weights: Vec<_> = (0..groups).map(of_group).collect();
    convolve(s, &shape[1..3], &weights)
}

/// The same filter of a CONV_2D, in memory of its own that is laid out for many evaluations.
pub fn prepared_filter(filter: &Tensor) -> Tensor {
    filter
        .permuted(&OUTPUTS_LAST)
        .copied()
        .permuted(&OUTPUTS_FIRST)
}

/// The filter's axes are the three spatial ones, the inputs and the outputs.
pub fn conv_3d(s: &Site) -> Result<Tensor> {
    let filter = floats(s.tensor(FILTER))?;
    let shape = s.tensor(FILTER).shape();
    let patch_len = shape[..4].iter().product();
    let weights = Matrix::new(&filter, patch_len, channels(shape));
    convolve(s, &shape[..3], &[weights])
}

/// Comes before patches are made for the pixels of an image of `shape`, up to `together` at a time.
fn admit_patches(shape: &[usize], together: usize, patch_len: usize) -> Result<()> {
    let pixels: usize = shape[..shape.len() - 1].iter().product();
    budget::admit_run_bytes(
        0,
        pixels.min(together) as u64 * patch_len as u64 * size_of::<f32>() as u64,
    )
}

/// Multiplies the patches of each group of channels by that group's weights.
fn convolve(s: &Site, size: &[usize], groups: &[Matrix]) -> Result<Tensor> {
    let x = floats(s.tensor(INPUT))?;
    let input_shape = s.tensor(INPUT).shape();
    let output_shape = s.output_shape()?;
    let taps = Taps::new(s.attrs, input_shape, &output_shape, size);

    let inputs = channels(input_shape);
    let outputs = channels(&output_shape);
    let depth = inputs / groups.len();
    let patch_len = taps.count() * depth;
    admit_patches(
        &output_shape,
        BLOCK * rayon::current_num_threads(),
        patch_len,
    )?;

    by_blocks(s, |first, out| {
        let pixels = out.len() / outputs;
        if taps.is_pointwise() && groups.len() == 1 {
            // Each pixel is its own patch.
            let patches = Matrix::new(&x[first * inputs..], pixels, inputs);
            multiply(patches, groups[0], out, outputs);
            return;
        }

        // Taps on the padding are never written, and stay zero for every group.
        let mut patches = vec![0.0; pixels * patch_len];
        for (group, &weights) in groups.iter().enumerate() {
            for stretch in taps.stretches(first..first + pixels) {
                let patches = &mut patches[(stretch.start - first) * patch_len..]
                    [..stretch.len() * patch_len];
                taps.for_runs(stretch.start, |tap, source, run| {
                    // Neighbouring pixels are one copy, unless other groups' channels lie between them.
                    let together = if groups.len() == 1 && taps.spacing() == 1 {
                        run
                    } else {
                        1
                    };
                    let len = together * depth;
                    for step in (0..run).step_by(together) {
                        let x = &x[(source + step * taps.spacing()) * inputs + group * depth..];
                        for (pixel, patch) in patches.chunks_mut(patch_len.max(1)).enumerate() {
                            let values = &x[pixel * taps.stride() * inputs..][..len];
                            patch[(tap + step) * depth..][..len].copy_from_slice(values);
                        }
                    }
                });
            }

            let patches = Matrix::new(&patches, pixels, patch_len);
            let group_out = &mut out[group * outputs / groups.len()..];
            multiply(patches, weights, group_out, outputs);
        }
    })
}

pub fn depthwise(s: &Site) -> Result<Tensor> {
    let input = s.tensor(INPUT);
    let output_shape = s.output_shape()?;
    let filter = floats(s.tensor(FILTER))?;
    let size = &s.tensor(FILTER).shape()[1..3];
    let taps = Taps::new(s.attrs, input.shape(), &output_shape, size);
    let outputs = channels(&output_shape);

    // With each channel repeated once per output, the inner loop pairs up three plain rows.
    let multiplier = outputs / channels(input.shape()).max(1);
    let column = input.reshaped(&[input.len(), 1]);
    let repeated = column.broadcast(&[input.len(), multiplier]);
    let x = floats(&repeated)?;

    by_blocks(s, |first, out| {
        vectorized(
            #[inline(always)]
            || {
                let mut window = Vec::with_capacity(taps.count());
                for stretch in taps.stretches(first..first + out.len() / outputs) {
                    window.clear();
                    taps.for_taps(
                        stretch.start,
                        #[inline(always)]
                        |tap, source| {
                            window.push([
                                &x[source * outputs..],
                                &filter[tap * outputs..][..outputs],
                            ]);
                        },
                    );
                    let sums =
                        &mut out[(stretch.start - first) * outputs..][..stretch.len() * outputs];
                    sum_windows(sums, &window, outputs, taps.stride() * outputs);
                }
            },
        )
    })
}

/// For each tap, `window` has the input from its first pixel on, and its weights. The next pixel's input is `shift` further.
#[inline(always)]
fn sum_windows(sums: &mut [f32], window: &[[&[f32]; 2]], channels: usize, shift: usize) {
    for (pixel, sums) in sums.chunks_mut(channels).enumerate() {
        let shift = pixel * shift;
        let mut first = 0;
        first = sum_channels::<{ 6 * LANES }>(sums, window, shift, first);
        first = sum_channels::<{ 2 * LANES }>(sums, window, shift, first);
        first = sum_channels::<{ LANES / 2 }>(sums, window, shift, first);
        sum_channels::<1>(sums, window, shift, first);
    }
}

/// Sums the channels from `first` on, `N` at a time, and returns the first of those that are left.
#[inline(always)]
fn sum_channels<const N: usize>(
    sums: &mut [f32],
    window: &[[&[f32]; 2]],
    shift: usize,
    mut first: usize,
) -> usize {
    while let Some(results) = sums[first..].first_chunk_mut::<N>() {
        let mut totals = [0.0; N];
        for [values, weights] in window {
            let values = &values[shift + first..][..N];
            let weights = &weights[first..first + N];
            for lane in 0..N {
                totals[lane] += values[lane] * weights[lane];
            }
        }
        *results = totals;
        first += N;
    }
    first
}

pub fn transposed_2d(s: &Site) -> Result<Tensor> {
    // Unlike the filter for three dimensions, this one has its outputs first.
    transposed(s, &s.tensor(FILTER).permuted(&[1, 2, 0, 3]))
}

pub fn transposed_3d(s: &Site) -> Result<Tensor> {
    transposed(s, s.tensor(FILTER))
}

/// Each input pixel adds a patch to the output. The filter's axes are the spatial ones, the outputs and the inputs.
fn transposed(s: &Site, filter: &Tensor) -> Result<Tensor> {
    let x = floats(s.tensor(TRANSPOSED_INPUT))?;
    let weights = floats(filter)?;
    let input_shape = s.tensor(TRANSPOSED_INPUT).shape();
    let output_shape = s.output_shape()?;

    // The window slides over the output, and each of its positions is an input pixel.
    let size = &filter.shape()[..filter.rank() - 2];
    let taps = Taps::new(s.attrs, &output_shape, input_shape, size);
    let inputs = channels(input_shape);
    let outputs = channels(&output_shape);
    let patch_len = taps.count() * outputs;
    admit_patches(input_shape, TRANSPOSED_BLOCK, patch_len)?;

    let mut out = repeated_bias(s, TRANSPOSED_BIAS)?;
    for (index, block) in x.chunks(TRANSPOSED_BLOCK * inputs.max(1)).enumerate() {
        let pixels = block.len() / inputs;
        let block = Matrix::new(block, pixels, inputs);
        let weights = Matrix::new(&weights, patch_len, inputs).transposed();
        let mut patches = vec![0.0; pixels * patch_len];
        multiply(block, weights, &mut patches, patch_len);

        let first = index * TRANSPOSED_BLOCK;
        for (pixel, patch) in (first..).zip(patches.chunks(patch_len.max(1))) {
            taps.for_taps(pixel, |tap, target| {
                let sums = &mut out[target * outputs..][..outputs];
                for (sum, value) in sums.iter_mut().zip(&patch[tap * outputs..]) {
                    *sum += value;
                }
            });
        }
    }
    Ok(Tensor::from_vec(&output_shape, out))
}

pub fn average_pool(s: &Site) -> Result<Tensor> {
    pool(s, 0.0, |sum, x| sum + x, |sum, count| sum / count)
}

pub fn max_pool(s: &Site) -> Result<Tensor> {
    pool(s, f32::MIN, f32::max, |largest, _| largest)
}

pub fn l2_pool(s: &Site) -> Result<Tensor> {
    pool(
        s,
        0.0,
        |sum, x| sum + x * x,
        |sum, count| (sum / count).sqrt(),
    )
}

/// Folds each window with `combine`. `finish` also gets the number of pixels, which leaves out the padding.
fn pool(
    s: &Site,
    start: f32,
    combine: impl Fn(f32, f32) -> f32 + Sync,
    finish: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<Tensor> {
    let x = floats(s.tensor(INPUT))?;
    let output_shape = s.output_shape()?;
    let size = [FILTER_HEIGHT, FILTER_WIDTH].map(|key| s.attr(key) as usize);
    let taps = Taps::new(s.attrs, s.tensor(INPUT).shape(), &output_shape, &size);
    let channels = channels(&output_shape);

    by_blocks(s, |first, out| {
        out.fill(start);
        for (pixel, results) in (first..).zip(out.chunks_mut(channels)) {
            let mut count = 0;
            taps.for_taps(pixel, |_, source| {
                for (result, &value) in results.iter_mut().zip(&x[source * channels..]) {
                    *result = combine(*result, value);
                }
                count += 1;
            });

            for result in results {
                *result = finish(*result, count as f32);
            }
        }
    })
}
