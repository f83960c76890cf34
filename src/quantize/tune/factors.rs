//! Picks a factor for each channel.
//!
//! The factors that are tried have the form `a^α / w^β`, for a channel of the size `a` with weights of the size `w`. With
//! `α = 1` the activations become even, and with `β = 1` the weights. The pair with the least predicted noise wins.
//!
//! A channel that is small only because the samples lack what it responds to would overflow a fixed range once it is
//! enlarged. So `α` goes only as far as two halves of the samples agree about the sizes.

use super::noise::{Grid, NoiseModel, dot};
use crate::quantize::observe::{Channels, quantile};

/// The exponents are tried in steps of this size, and then half a step around the best pair.
const EXPONENT_STEP: f32 = 0.25;
const ACTIVATION_STEPS: u8 = 4;
const WEIGHT_STEPS: u8 = 3;
const MOST_STEPS_IN_ALL: u8 = 5;
/// A channel that hardly shows in the samples may show later. None counts as smaller than the median by more than this.
const MOST_BELOW_MEDIAN: f32 = 8.0;

pub struct Choice {
    /// What each channel is divided by.
    pub factors: Vec<f32>,
    pub noise: f32,
}

impl NoiseModel {
    /// With every factor at 1.
    pub fn plain_noise(&self) -> f32 {
        self.noise(&vec![1.0; self.shares.len()])
    }

    /// `allowed` turns wanted factors into those that the graph allows. `None` if nothing is rounded.
    pub fn best_factors(&self, allowed: impl Fn(Vec<f32>) -> Vec<f32>) -> Option<Choice> {
        let roots = self.weight_powers.iter().map(|power| power.sqrt());
        let weight_sizes = [
            logarithms(roots.collect())?,
            logarithms(self.weight_peaks())?,
        ];
        let extremes = logarithms(self.extremes())?;
        let typical = logarithms(self.typical_sizes())?;
        let between = extremes
            .iter()
            .zip(&typical)
            .map(|(a, b)| a.midpoint(*b))
            .collect();
        let sizes = [between, extremes, typical];
        let fixed = self
            .tensors
            .iter()
            .filter(|own| matches!(own.grid, Grid::Fixed(_)));
        let trust = fixed
            .map(|own| agreement_of_halves(&own.channels))
            .fold(1.0, f32::min);

        let tried = |formula: Formula| {
            let Formula { alpha, beta, .. } = formula;
            let pairs = sizes[formula.sizes]
                .iter()
                .zip(&weight_sizes[formula.weights]);
            let factors =
                pairs.map(|(size, weight)| libm::expf(trust * alpha * size - beta * weight));
            let factors = allowed(factors.collect());
            let noise = self.noise(&factors);
            let is_usable = noise.is_finite() && factors.iter().all(|factor| factor.is_normal());
            is_usable.then_some((formula, Choice { factors, noise }))
        };
        let best_of = |formulas: Vec<Formula>| {
            let choices = formulas.into_iter().filter_map(tried);
            choices.min_by(|a, b| a.1.noise.total_cmp(&b.1.noise))
        };
        let (rough, _) = best_of(Formula::rough_ones())?;
        let (measured, _) = best_of(rough.with_any_sizes(sizes.len()))?;
        Some(best_of(measured.with_near_exponents())?.1)
    }

    fn extremes(&self) -> Vec<f32> {
        self.largest_shares(self.tensors.iter().map(|own| {
            let ends = own.channels.lows.iter().zip(&own.channels.highs);
            ends.map(|(low, high)| high.max(-low)).collect()
        }))
    }

    fn typical_sizes(&self) -> Vec<f32> {
        self.largest_shares(self.tensors.iter().map(|own| {
            let squares = own.channels.mean_squares();
            squares.into_iter().map(f32::sqrt).collect()
        }))
    }

    /// For each channel: the most that it has, in any of the tensors, of the size of that tensor's largest channel.
    fn largest_shares(&self, tensors: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
        let mut shares = vec![0.0f32; self.shares.len()];
        for sizes in tensors {
            let largest = sizes.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            for (share, size) in shares.iter_mut().zip(sizes) {
                *share = share.max(size / largest);
            }
        }
        shares
    }
}

/// How the factors follow from the sizes.
#[derive(Clone, Copy)]
struct Formula {
    /// Which measure of the channels' sizes it takes, and which of the weights'.
    sizes: usize,
    weights: usize,
    alpha: f32,
    beta: f32,
}

impl Formula {
    fn rough_ones() -> Vec<Formula> {
        let mut formulas = Vec::new();
        for alpha_steps in 0..=ACTIVATION_STEPS {
            for beta_steps in 0..=WEIGHT_STEPS.min(MOST_STEPS_IN_ALL - alpha_steps) {
                formulas.push(Formula {
                    sizes: 0,
                    weights: 0,
                    alpha: f32::from(alpha_steps) * EXPONENT_STEP,
                    beta: f32::from(beta_steps) * EXPONENT_STEP,
                });
            }
        }
        // Weights with a few very large ones are better measured by those.
        let by_peaks = formulas
            .iter()
            .filter(|own| own.beta > 0.0)
            .map(|&own| Formula { weights: 1, ..own });
        by_peaks.chain(formulas.iter().copied()).collect()
    }

    fn with_any_sizes(self, count: usize) -> Vec<Formula> {
        (0..count).map(|sizes| Formula { sizes, ..self }).collect()
    }

    fn with_near_exponents(self) -> Vec<Formula> {
        let near = |exponent: f32| {
            [0.0, -0.5, 0.5].map(|steps| (exponent + steps * EXPONENT_STEP).clamp(0.0, 1.0))
        };
        let with_alpha = |alpha| {
            near(self.beta).map(|beta| Formula {
                alpha,
                beta,
                ..self
            })
        };
        near(self.alpha).into_iter().flat_map(with_alpha).collect()
    }
}

/// From 0 to 1: the share of the variance in the sizes' logarithms that both halves show.
fn agreement_of_halves(channels: &Channels) -> f32 {
    let centered = |sizes: &Vec<f32>| {
        let logarithms = logarithms(sizes.clone())?;
        let mean = logarithms.iter().sum::<f32>() / logarithms.len() as f32;
        Some(
            logarithms
                .into_iter()
                .map(|own| own - mean)
                .collect::<Vec<_>>(),
        )
    };
    let [Some(even), Some(odd)] = channels.halves.each_ref().map(centered) else {
        return 0.0;
    };
    let correlation = dot(&even, &odd) / (dot(&even, &even) * dot(&odd, &odd)).sqrt();
    if correlation > 0.0 {
        correlation * correlation
    } else {
        0.0
    }
}

/// Of each size over the median one. `None` if all are zero.
fn logarithms(sizes: Vec<f32>) -> Option<Vec<f32>> {
    let positive: Vec<_> = sizes.iter().copied().filter(|&size| size > 0.0).collect();
    let median = quantile(positive, 0.5)?;
    let logarithm = |size: f32| libm::logf((size / median).max(MOST_BELOW_MEDIAN.recip()));
    Some(sizes.into_iter().map(logarithm).collect())
}
