//! Predicts the rounding noise of some layers, if each channel of their input is divided by a factor.
//!
//! Rounding to a step of `d` adds noise of the power `d² / 12` to each element. In a channel that was divided by `s`, that
//! counts `s²` times. The noise of a weight counts by the power of the input that it meets. All noise is given as a share
//! of the power of the layer's result, and all channels are taken to be independent.

use super::View;
use crate::ops::Roles;
use crate::quantize::choose::{LEAST_INTEGER_ELEMENTS, rounds_to_four_bits};
use crate::quantize::observe::{Channels, Range, spread};
use crate::quantize::sites::OpSite;
use crate::quantize::{Quantize, scales};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};

/// A layer's output channels with the largest weights have most of its noise. So many of those count, and so many more
/// stand for all others.
const LARGEST_OUTPUTS: usize = 16;
const SAMPLED_OUTPUTS: usize = 48;
/// A weight errs alike at every position, so its noise does not average out as that of the activations does.
const WEIGHT_HARM: f32 = 4.0;
/// A single image spans about this share of the range of all.
const SHARE_OF_ONE_IMAGE: f32 = 0.6;

/// A tensor that is rounded.
pub struct Rounded {
    pub channels: Channels,
    pub grid: Grid,
    /// For each channel: what noise of unit power in it adds to the outputs.
    pub harm: Vec<f32>,
}

#[derive(Clone, Copy)]
pub enum Grid {
    /// So many steps span the range of all samples.
    Fixed(f32),
    /// 255 steps span each image.
    ByImage,
    /// 255 steps span each row.
    ByRow,
}

impl Grid {
    pub fn of(dtype: DType) -> Grid {
        // int16 has its zero in the middle, so half of its steps often go unused.
        Grid::Fixed(if dtype == DType::I16 { 32767.0 } else { 255.0 })
    }
}

/// The weights of a layer that reads the channels.
pub struct RoundedWeights {
    peaks: Vec<Peaks>,
    /// The steps from zero to the largest weight.
    steps: f32,
    /// How many input channels share a scale, and whether all outputs do.
    block: usize,
    is_per_tensor: bool,
    /// For each input channel: what noise of unit power in its weights adds to the outputs.
    harm: Vec<f32>,
}

/// The largest magnitude that each input channel meets in one output channel.
struct Peaks {
    by_input: Vec<f32>,
    /// The share of the output channels that it stands for.
    share: f32,
}

/// All that is rounded, of some channels and the layers that read them.
#[derive(Default)]
pub struct NoiseModel {
    pub tensors: Vec<Rounded>,
    weights: Vec<RoundedWeights>,
    /// For each channel: the sum of the squares of its weights, as a share of their layers' results.
    pub weight_powers: Vec<f32>,
    /// For each channel: its share of the layers' results.
    pub shares: Vec<f32>,
}

impl NoiseModel {
    /// Adds a layer whose input holds `input`. `None` if the layer does not take those channels one by one.
    pub fn add_layer(&mut self, view: &View, site: OpSite, input: Channels) -> Option<()> {
        let count = input.count();
        let columns = Columns::of(site, count)?;
        let variances = input.variances();
        let signal = dot(&variances, &columns.powers);
        let harm: Vec<_> = columns.powers.iter().map(|power| power / signal).collect();
        if !harm.iter().all(|harm| harm.is_finite()) {
            return None;
        }

        self.weight_powers.resize(count, 0.0);
        self.shares.resize(count, 0.0);
        for channel in 0..count {
            self.weight_powers[channel] += harm[channel];
            self.shares[channel] += harm[channel] * variances[channel];
        }

        let Some(mode) = rounding_mode(view, site) else {
            return Some(());
        };
        // A fitted bias makes up for what the means meet.
        let powers = match site.layer_bias() {
            Some(_) => variances,
            None => input.mean_squares(),
        };
        let weights_harm = powers.iter().map(|power| power * columns.taps / signal);
        self.weights.extend(RoundedWeights::of(
            view,
            site,
            mode,
            columns.peaks,
            weights_harm.collect(),
        ));
        self.tensors.push(Rounded {
            grid: match mode.activations() {
                Some(dtype) => Grid::of(dtype),
                None if input.rows.is_empty() || site.op.code != Code::FullyConnected => {
                    Grid::ByImage
                }
                None => Grid::ByRow,
            },
            channels: input,
            harm,
        });
        Some(())
    }

    /// For each channel: the largest of its weights that are rounded, as a share of the largest of their layer.
    pub fn weight_peaks(&self) -> Vec<f32> {
        let mut peaks = vec![f32::MIN_POSITIVE; self.shares.len()];
        for layer in &self.weights {
            let rows = || layer.peaks.iter().map(|row| &row.by_input);
            let largest = rows().flatten().copied().fold(f32::MIN_POSITIVE, f32::max);
            for row in rows() {
                peaks
                    .iter_mut()
                    .zip(row)
                    .for_each(|(peak, own)| *peak = peak.max(own / largest));
            }
        }
        peaks
    }

    pub fn noise(&self, factors: &[f32]) -> f32 {
        let squares: Vec<_> = factors.iter().map(|factor| factor * factor).collect();
        let of_tensors = self
            .tensors
            .iter()
            .map(|own| own.squared_step(factors) * dot(&squares, &own.harm));
        let of_weights = self.weights.iter().map(|own| own.noise(factors));
        (of_tensors.sum::<f32>() + WEIGHT_HARM * of_weights.sum::<f32>()) / 12.0
    }
}

/// The layer's mode, if that rounds its input and its weights.
pub fn rounding_mode(view: &View, site: OpSite) -> Option<Quantize> {
    let mode = view.draft.precisions.of(site.place())?;
    let is_large = site.layer_weights()?.len() >= LEAST_INTEGER_ELEMENTS;
    (mode.activations().is_some() || (mode != Quantize::Float16 && is_large)).then_some(mode)
}

impl Rounded {
    /// Its mean, where each row has a step of its own.
    fn squared_step(&self, factors: &[f32]) -> f32 {
        let span = |range: Range| range.high.max(0.0) - range.low.min(0.0);
        match self.grid {
            Grid::Fixed(steps) => (span(self.channels.range_over(factors)) / steps).powi(2),
            Grid::ByImage => {
                (SHARE_OF_ONE_IMAGE * span(self.channels.range_over(factors)) / 255.0).powi(2)
            }
            Grid::ByRow => {
                let rows = &self.channels.rows;
                let spans = rows
                    .iter()
                    .map(|row| span(Range::of_channels(row, row, factors)));
                spans.map(|span| (span / 255.0).powi(2)).sum::<f32>() / rows.len() as f32
            }
        }
    }
}

impl RoundedWeights {
    /// `None` where the factors do not change how the weights are rounded.
    fn of(
        view: &View,
        site: OpSite,
        mode: Quantize,
        peaks: Vec<Peaks>,
        harm: Vec<f32>,
    ) -> Option<RoundedWeights> {
        let settings = view.cx.settings;
        let is_per_tensor = settings.is_per_tensor(site.op);
        if site.op.code == Code::DepthwiseConv2d && !is_per_tensor {
            return None;
        }
        let is_four_bits =
            mode.weights() == DType::I4 && rounds_to_four_bits(&view.draft.module, site);
        let has_blocks = is_four_bits && site.op.code == Code::FullyConnected;
        Some(RoundedWeights {
            peaks,
            // The scales of four bits cut the largest weights off.
            steps: if is_four_bits { 9.0 } else { 127.0 },
            block: settings
                .block_size
                .filter(|_| has_blocks)
                .unwrap_or(harm.len()),
            is_per_tensor,
            harm,
        })
    }

    /// Twelve times the noise.
    fn noise(&self, factors: &[f32]) -> f32 {
        let mut total = 0.0;
        for (block, factors) in factors.chunks(self.block).enumerate() {
            let first = block * self.block;
            let squared = |row: &Peaks| largest_product(&row.by_input[first..], factors).powi(2);
            let squared_peak = if self.is_per_tensor {
                self.peaks.iter().map(squared).fold(0.0, f32::max)
            } else {
                self.peaks.iter().map(|row| row.share * squared(row)).sum()
            };
            let harms = self.harm[first..].iter().zip(factors);
            total += squared_peak
                * harms
                    .map(|(harm, factor)| harm / (factor * factor))
                    .sum::<f32>();
        }
        total / (self.steps * self.steps)
    }
}

/// A layer's weights, by its input channels.
struct Columns {
    /// The sum of the squares that one output channel has for each, on average.
    powers: Vec<f32>,
    peaks: Vec<Peaks>,
    /// How many weights that sum has.
    taps: f32,
}

impl Columns {
    /// `None` unless the weights' last axis runs over `count` input channels.
    fn of(site: OpSite, count: usize) -> Option<Columns> {
        let weights = site.layer_weights()?;
        if weights.shape()[Roles::of(site.op).axes?.input] != count {
            return None;
        }
        // A depthwise filter counts as one output channel.
        let row_len = weights.len() / weights.shape()[0];
        let mut powers = vec![0.0; count];
        let mut peaks = Vec::new();
        for (row, share) in sampled_rows(weights)? {
            let mut by_input = vec![0.0f32; count];
            let row = weights.take(&[row_len], row_len, [row * row_len]);
            for tap in row.values::<f32>().chunks(count) {
                for ((power, peak), weight) in powers.iter_mut().zip(&mut by_input).zip(tap) {
                    *power += share * weight * weight;
                    *peak = peak.max(weight.abs());
                }
            }
            peaks.push(Peaks { by_input, share });
        }
        weights.release();
        Some(Columns {
            powers,
            peaks,
            taps: (row_len / count) as f32,
        })
    }
}

/// Some indices of the first axis, each with the share of all that it stands for.
fn sampled_rows(weights: &Tensor) -> Option<Vec<(usize, f32)>> {
    let magnitudes = scales::magnitudes(weights, Some(0))?;
    let mut rows: Vec<_> = (0..magnitudes.len()).collect();
    rows.sort_by(|&a, &b| magnitudes[b].total_cmp(&magnitudes[a]));
    let (largest, others) = rows.split_at(LARGEST_OUTPUTS.min(rows.len()));

    let one_row = (rows.len() as f32).recip();
    let picks = spread(others.len(), SAMPLED_OUTPUTS, 0);
    let several_rows = one_row * others.len() as f32 / picks.len() as f32;
    let sampled = picks.into_iter().map(|pick| (others[pick], several_rows));
    Some(
        largest
            .iter()
            .map(|&row| (row, one_row))
            .chain(sampled)
            .collect(),
    )
}

pub fn dot(first: &[f32], second: &[f32]) -> f32 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

/// Of numbers that are not negative. Those order as their bits do, and integer maxima vectorize.
fn largest_product(first: &[f32], second: &[f32]) -> f32 {
    let products = first
        .iter()
        .zip(second)
        .map(|(a, b)| (a * b).to_bits() as i32);
    f32::from_bits(products.fold(0, i32::max) as u32)
}
