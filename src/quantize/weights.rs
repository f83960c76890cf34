//! Chooses scales for weights. They are read here once, in chunks, and again when they are written.

use crate::tensor::{DType, Quantization, Tensor, release};
use half::f16;
use rayon::prelude::*;

const CHUNK_ELEMENTS: usize = 128 << 10;
/// The scale of a channel that is all zeros: small, but a normal number after any multiplication by an input's scale.
const LEAST_SCALE: f32 = 1e-9;

/// The largest magnitude at each index of `axis`, or in all. `None` if the tensor has a NaN or an infinity.
pub fn magnitudes(tensor: &Tensor, axis: Option<usize>) -> Option<Vec<f32>> {
    let (channels, run) = axis.map_or((1, tensor.len()), |axis| {
        (
            tensor.shape()[axis],
            tensor.shape()[axis + 1..].iter().product(),
        )
    });
    magnitudes_of_runs(tensor, run, channels)
}

/// Runs of `run` elements take turns among `channels`.
fn magnitudes_of_runs(tensor: &Tensor, run: usize, channels: usize) -> Option<Vec<f32>> {
    // Without its sign, a float orders as its bits do, and NaN comes last. Integer maxima vectorize.
    let scan = |(mut most, mut bits): (Vec<u32>, Vec<u32>), mut index: usize| {
        bits.resize(CHUNK_ELEMENTS.min(tensor.len() - index), 0);
        tensor.read(index, bytemuck::cast_slice_mut(&mut bits));
        tensor
            .stored()
            .into_iter()
            .for_each(|stored| release(&stored[4 * index..][..4 * bits.len()]));
        let mut rest = &bits[..];
        while run == 1 && !rest.is_empty() {
            let channels_left = &mut most[index % channels..];
            let len = channels_left.len().min(rest.len());
            for (most, &bits) in channels_left.iter_mut().zip(rest) {
                *most = (*most as i32).max((bits & 0x7fff_ffff) as i32) as u32;
            }
            index += len;
            rest = &rest[len..];
        }
        while !rest.is_empty() {
            let (part, channel) = (
                &rest[..(run - index % run).min(rest.len())],
                index / run % channels,
            );
            most[channel] = part.iter().fold(most[channel] as i32, |most, &bits| {
                most.max((bits & 0x7fff_ffff) as i32)
            }) as u32;
            (index, rest) = (index + part.len(), &rest[part.len()..]);
        }
        (most, bits)
    };
    // Each share has a list of all channels, so there are no more shares than threads.
    let starts: Vec<_> = (0..tensor.len()).step_by(CHUNK_ELEMENTS).collect();
    let shares = starts.par_chunks(starts.len().div_ceil(rayon::current_num_threads()).max(1));
    let partial = shares.map(|starts| {
        starts
            .iter()
            .copied()
            .fold((vec![0; channels], Vec::new()), scan)
            .0
    });
    let most = partial.reduce_with(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect());
    tensor.release();
    let most = most.unwrap_or_else(|| vec![0; channels]);
    most.into_iter()
        .map(|bits| Some(f32::from_bits(bits)).filter(|most| most.is_finite()))
        .collect()
}

/// int4 scales for blocks along the last axis. `None` if they do not divide it, or if float16 cannot hold the scales.
pub fn in_blocks(tensor: &Tensor, size: usize) -> Option<Quantization> {
    tensor
        .shape()
        .last()
        .filter(|last| last.is_multiple_of(size))?;
    // Rounded up, so that no weight is clipped and no scale is zero.
    let scale = |most: f32| match f16::from_f32(most / 7.0) {
        nearest if nearest.to_f32() * 7.0 > most => nearest.to_f32(),
        nearest => f16::from_bits(nearest.to_bits() + 1).to_f32(),
    };
    let scales: Vec<_> = magnitudes_of_runs(tensor, size, tensor.len() / size)?
        .into_iter()
        .map(scale)
        .collect();
    let largest = scales.iter().copied().fold(0.0, f32::max);
    (f16::MIN_POSITIVE.to_f32()..=f16::MAX.to_f32())
        .contains(&largest)
        .then(|| Quantization::in_blocks(scales, size))
}

/// Scales around zero for `dtype`, leaving its lowest value unused, as the kernels expect.
pub fn symmetric(tensor: &Tensor, axis: Option<usize>, dtype: DType) -> Option<Quantization> {
    let scales: Vec<_> = magnitudes(tensor, axis)?
        .into_iter()
        .map(|most| (most / dtype.limits().1 as f32).max(LEAST_SCALE))
        .collect();
    Some(Quantization::symmetric(scales, axis.unwrap_or(0)))
}

/// The parameters that store trained weights in int8 without any change: one grid for all, or one per index of `axis`.
/// Finding the grid from the values keeps it through whatever transposing and scaling the optimizer has done.
pub fn exact(
    tensor: &Tensor,
    axis: Option<usize>,
    must_be_symmetric: bool,
) -> Option<Quantization> {
    if let Some((scale, zero_point)) = grid(&tensor.values(), must_be_symmetric) {
        return Some(Quantization::per_tensor(scale, zero_point));
    }
    let axis = axis?;
    let channel = |index| {
        grid(
            &tensor
                .narrowed(axis, crate::tensor::Span::run(index, 1))
                .values(),
            true,
        )
        .map(|(scale, _)| scale)
    };
    let scales: Vec<_> = (0..tensor.shape()[axis])
        .into_par_iter()
        .map(channel)
        .collect::<Option<_>>()?;
    Some(Quantization::symmetric(scales, axis))
}

/// The value of the largest magnitude is a whole number of steps from zero, so there are at most 255 steps to try.
fn grid(values: &[f32], must_be_symmetric: bool) -> Option<(f32, i64)> {
    let (low, high) = values.iter().fold((0f32, 0f32), |(low, high), &value| {
        (low.min(value), high.max(value))
    });
    let most = high.max(-low);
    let is_whole = |steps: f32| (steps - steps.round()).abs() < 2e-3;
    let fitting = |count: i32| {
        let scale = (most / count as f32).max(LEAST_SCALE);
        let (lowest, highest) = ((low / scale).round() as i64, (high / scale).round() as i64);
        let zero_point = if count <= 127 { 0 } else { -128 - lowest };
        (highest + zero_point <= 127 && values.iter().all(|value| is_whole(value / scale)))
            .then_some((scale, zero_point))
    };
    (1..=127)
        .rev()
        .chain((128..=255).filter(|_| !must_be_symmetric))
        .find_map(fitting)
}
