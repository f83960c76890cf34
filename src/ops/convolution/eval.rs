//! Evaluates convolutions and pools in float32.

use super::grid::Grid;
use crate::ops::Site;
use crate::ops::elementwise::bounds;
use crate::ops::matmul::{Matrix, floats, multiply, repeated_bias};
use crate::schema::keys::{FILTER_HEIGHT, FILTER_WIDTH, FUSED_ACTIVATION_FUNCTION};
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;

/// Pixels per task: few enough for their patches to stay in the cache.
const BLOCK: usize = 128;

fn channels(shape: &[usize]) -> usize {
    shape[shape.len() - 1]
}

/// Starts each pixel from `start`, calls `fill` in parallel with the first pixel of each block and the block's values,
/// and applies the fused activation.
fn by_blocks(s: &Site, start: &[f32], fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
    let (shape, bounds) = (s.output_shape()?, bounds(s.attr(FUSED_ACTIVATION_FUNCTION)));
    let (mut out, channels) = (vec![0.0; shape.iter().product()], channels(&shape).max(1));
    out.par_chunks_mut(BLOCK * channels)
        .enumerate()
        .for_each(|(index, block)| {
            block
                .chunks_mut(start.len())
                .for_each(|pixel| pixel.copy_from_slice(start));
            fill(index * BLOCK, block);
            if let Some((low, high)) = bounds.map(|(low, high)| (low as f32, high as f32)) {
                block
                    .iter_mut()
                    .for_each(move |value| *value = value.clamp(low, high));
            }
        });
    Ok(Tensor::from_vec(&shape, out))
}

fn bias(s: &Site, outputs: usize) -> Vec<f32> {
    if s.has(2) {
        s.tensor(2).values().into_owned()
    } else {
        vec![0.0; outputs]
    }
}

pub fn conv_2d(s: &Site) -> Result<Tensor> {
    let (filter, shape) = (floats(s.tensor(1))?, s.tensor(1).shape());
    let (groups, patch) = (
        channels(s.tensor(0).shape()) / shape[3],
        shape[1..].iter().product::<usize>(),
    );
    let outputs = shape[0] / groups;
    let weights =
        |group| Matrix::new(&filter[group * outputs * patch..], outputs, patch).transposed();
    convolve(
        s,
        &shape[1..3],
        &(0..groups).map(weights).collect::<Vec<_>>(),
    )
}

pub fn conv_3d(s: &Site) -> Result<Tensor> {
    let (filter, shape) = (floats(s.tensor(1))?, s.tensor(1).shape());
    convolve(
        s,
        &shape[..3],
        &[Matrix::new(&filter, shape[..4].iter().product(), shape[4])],
    )
}

/// Lays out each window's pixels as a row, and multiplies those by each group's weights.
fn convolve(s: &Site, size: &[usize], groups: &[Matrix]) -> Result<Tensor> {
    let (x, input, output) = (floats(s.tensor(0))?, s.tensor(0).shape(), s.output_shape()?);
    let (grid, inputs, outputs) = (
        Grid::new(s.attrs, input, &output, size),
        channels(input),
        channels(&output),
    );
    let depth = inputs / groups.len();
    let patch = grid.taps() * depth;
    by_blocks(s, &bias(s, outputs), |first, out| {
        let pixels = out.len() / outputs;
        if grid.is_pointwise() && groups.len() == 1 {
            return multiply(
                Matrix::new(&x[first * inputs..], pixels, inputs),
                groups[0],
                out,
                outputs,
            );
        }
        let mut patches = vec![0.0; pixels * patch];
        for (group, &weights) in groups.iter().enumerate() {
            for (pixel, row) in (first..).zip(patches.chunks_mut(patch.max(1))) {
                grid.for_taps(pixel, |tap, source| {
                    row[tap * depth..][..depth]
                        .copy_from_slice(&x[source * inputs + group * depth..][..depth]);
                });
            }
            multiply(
                Matrix::new(&patches, pixels, patch),
                weights,
                &mut out[group * outputs / groups.len()..],
                outputs,
            );
        }
    })
}

pub fn depthwise(s: &Site) -> Result<Tensor> {
    let (input, output, filter) = (s.tensor(0).shape(), s.output_shape()?, floats(s.tensor(1))?);
    let (grid, outputs) = (
        Grid::new(s.attrs, input, &output, &s.tensor(1).shape()[1..3]),
        output[3],
    );
    // With each channel repeated once per output, the inner loop pairs up three plain rows.
    let (len, multiplier) = (s.tensor(0).len(), outputs / input[3].max(1));
    let repeated = s
        .tensor(0)
        .reshaped(&[len, 1])
        .broadcast(&[len, multiplier]);
    let x = floats(&repeated)?;
    by_blocks(s, &bias(s, outputs), |first, out| {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for (pixel, sums) in (first..).zip(out.chunks_mut(outputs)) {
                    grid.for_taps(
                        pixel,
                        #[inline(always)]
                        |tap, source| {
                            let pairs = x[source * outputs..][..outputs]
                                .iter()
                                .zip(&filter[tap * outputs..][..outputs]);
                            sums.iter_mut()
                                .zip(pairs)
                                .for_each(|(sum, (x, weight))| *sum += x * weight);
                        },
                    );
                }
            },
        )
    })
}

/// Each input pixel adds a patch to the output. The filter's axes are the spatial ones, the outputs and the inputs.
pub fn transposed(s: &Site, filter: &Tensor) -> Result<Tensor> {
    let (x, weights, input, output) = (
        floats(s.tensor(2))?,
        floats(filter)?,
        s.tensor(2).shape(),
        s.output_shape()?,
    );
    let grid = Grid::new(
        s.attrs,
        &output,
        input,
        &filter.shape()[..filter.rank() - 2],
    );
    let (inputs, outputs) = (channels(input), channels(&output));
    let (patch, mut out) = (grid.taps() * outputs, repeated_bias(s, 3)?);
    let span = 16 * BLOCK;
    for (index, x) in x.chunks(span * inputs.max(1)).enumerate() {
        let pixels = x.len() / inputs;
        let mut patches = vec![0.0; pixels * patch];
        multiply(
            Matrix::new(x, pixels, inputs),
            Matrix::new(&weights, patch, inputs).transposed(),
            &mut patches,
            patch,
        );
        for (pixel, row) in (index * span..).zip(patches.chunks(patch.max(1))) {
            grid.for_taps(pixel, |tap, target| {
                out[target * outputs..][..outputs]
                    .iter_mut()
                    .zip(&row[tap * outputs..])
                    .for_each(|(sum, x)| *sum += x);
            });
        }
    }
    Ok(Tensor::from_vec(&output, out))
}

/// Folds each window with `combine`. `finish` also gets the number of pixels, which leaves out the padding.
pub fn pool(
    s: &Site,
    start: f32,
    combine: impl Fn(f32, f32) -> f32 + Sync,
    finish: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<Tensor> {
    let (x, output) = (floats(s.tensor(0))?, s.output_shape()?);
    let size = [FILTER_HEIGHT, FILTER_WIDTH].map(|key| s.attr(key) as usize);
    let (grid, channels) = (
        Grid::new(s.attrs, s.tensor(0).shape(), &output, &size),
        output[3],
    );
    by_blocks(s, &vec![start; channels], |first, out| {
        for (pixel, results) in (first..).zip(out.chunks_mut(channels)) {
            let mut count = 0;
            grid.for_taps(pixel, |_, source| {
                results
                    .iter_mut()
                    .zip(&x[source * channels..])
                    .for_each(|(result, &x)| *result = combine(*result, x));
                count += 1;
            });
            results
                .iter_mut()
                .for_each(|result| *result = finish(*result, count as f32));
        }
    })
}
