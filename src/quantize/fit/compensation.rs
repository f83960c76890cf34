//! Rounds weights one input at a time, and moves those that are still to come so that they make up for the error.
//!
//! This is GPTQ (Frantar et al. 2022) with the float model as its target (Li et al. 2025, GPTAQ). For inputs `X`, their
//! drift `D` from the float model and one channel's weights `w`, it seeks the rounded `q` with the least `|Xq - (X + D)w|`.
//! With the Cholesky factor `XᵀX = RᵀR`, that is `|R(q - w) - c|` for `c = R⁻ᵀXᵀDw`. Since `R` is triangular, its last row
//! depends only on the last weight, and each row before it adds one more. So they are rounded from the last to the first.
//!
//! All matrices here have a row for each input, so that the inner loops run over channels and vectorize.

use super::rows::Rows;
use crate::ops::{Matrix, add_product, multiply};
use crate::tensor::vectorized;
use rayon::prelude::*;
use std::ops::Range;

/// So many rows are worked out one by one, and the rest of their work is a matrix product.
const PANEL: usize = 32;
const BAND: usize = 128;
/// Each input's own power is raised by this share, and by the second for each input per row. That keeps the fit from
/// trusting what few rows show by chance.
const LEAST_DAMPING: f32 = 0.01;
const DAMPING_PER_INPUT: f32 = 0.5;
/// It is also raised by these shares of the median and of the mean power, for inputs that the rows hardly show.
const MEDIAN_FLOOR: f32 = 0.02;
const MEAN_FLOOR: f32 = 1e-4;

/// The steps that the weights of some channels can take.
pub struct Grid {
    /// One for each channel, for each run of inputs.
    pub scales: Vec<f32>,
    pub channels: usize,
    pub run: usize,
    pub bounds: [f32; 2],
    pub keeps_zeros: bool,
}

impl Grid {
    fn scales_of(&self, input: usize) -> &[f32] {
        &self.scales[input / self.run * self.channels..][..self.channels]
    }

    #[inline(always)]
    fn steps(&self, weight: f32, scale: f32) -> f32 {
        (weight / scale)
            .clamp(self.bounds[0], self.bounds[1])
            .round_ties_even()
    }

    pub fn nearest(&self, weights: &[f32]) -> Vec<f32> {
        let mut steps = weights.to_vec();
        vectorized(
            #[inline(always)]
            || {
                for (input, row) in steps.chunks_mut(self.channels).enumerate() {
                    for (value, &scale) in row.iter_mut().zip(self.scales_of(input)) {
                        *value = self.steps(*value, scale);
                    }
                }
            },
        );
        steps
    }

    /// What each weight loses as it takes its number of `steps`.
    pub fn losses(&self, weights: &[f32], steps: &[f32]) -> Vec<f32> {
        let mut losses = weights.to_vec();
        let rows = losses
            .chunks_mut(self.channels)
            .zip(steps.chunks(self.channels));
        for (input, (losses, steps)) in rows.enumerate() {
            for ((loss, steps), scale) in losses.iter_mut().zip(steps).zip(self.scales_of(input)) {
                *loss -= steps * scale;
            }
        }
        losses
    }
}

/// Some inputs that are rounded together.
pub struct Block {
    /// Their numbers in the layer. The strongest is last, so that all others can make up for it.
    order: Vec<usize>,
    /// `R`, in row-major order.
    factor: Vec<f32>,
    /// The sum of the diagonal of `XᵀX`.
    power: f64,
    drift: Option<Drift>,
}

/// What gives `XᵀDw`.
enum Drift {
    /// `X` and `D`, which is quicker for few channels.
    Rows(Rows),
    /// `XᵀD`.
    Product(Vec<f32>),
}

impl Block {
    /// For the `columns` of `rows` less `mean`, in a layer with so many `channels`. Unless it `undoes_drift`, `D` counts as
    /// zero.
    pub fn new(
        rows: &Rows,
        mean: Option<&Rows>,
        columns: Range<usize>,
        channels: usize,
        undoes_drift: bool,
    ) -> Block {
        let order = weakest_first(rows, mean, columns);
        let len = order.len();
        let count = rows.count();
        let inputs = picked(
            &rows.inputs,
            rows.width,
            mean.map(|own| &own.inputs[..]),
            &order,
        );

        let mut factor = upper_gram(Matrix::new(&inputs, count, len), count, len);
        let power = damp(&mut factor, len, count);
        factorize(&mut factor, len);

        let drift = undoes_drift.then(|| {
            let drifts = picked(
                &rows.drifts,
                rows.width,
                mean.map(|own| &own.drifts[..]),
                &order,
            );
            let rows = Rows {
                inputs,
                drifts,
                width: len,
            };
            if 2 * channels > len {
                Drift::Product(
                    rows.matrix(&rows.inputs)
                        .transposed()
                        .times(rows.matrix(&rows.drifts)),
                )
            } else {
                Drift::Rows(rows)
            }
        });
        Block {
            order,
            factor,
            power,
            drift,
        }
    }

    /// The share of the error of rounding to the nearest step that is left, in theory.
    pub fn error_share(&self) -> f64 {
        let diagonal = self.factor.iter().step_by(self.order.len() + 1);
        let left: f64 = diagonal.map(|&own| f64::from(own).powi(2)).sum();
        (left / self.power).min(1.0)
    }

    /// Sets the `steps` of the block's inputs. `weights` has those of all inputs.
    pub fn round(&self, weights: &[f32], grid: &Grid, steps: &mut [f32]) {
        let len = self.order.len();
        let channels = grid.channels;
        let row = |&input: &usize| &weights[input * channels..][..channels];
        // Each row starts as the weights, and ends as what they have lost.
        let mut losses = self.order.iter().map(row).collect::<Vec<_>>().concat();
        let mut targets = self.targets(Matrix::new(&losses, len, channels), channels);

        let factor = Matrix::new(&self.factor, len, len);
        for start in (0..len).step_by(PANEL).rev() {
            let end = len.min(start + PANEL);
            let settled = Matrix::new(&losses[end * channels..], len - end, channels);
            multiply(
                factor.part(start..end, end..len),
                settled,
                &mut targets[start * channels..],
                channels,
            );

            vectorized(
                #[inline(always)]
                || {
                    for position in (start..end).rev() {
                        let coefficients = &self.factor[position * len..][position..end];
                        let (own, later) = losses[position * channels..].split_at_mut(channels);
                        let target = &mut targets[position * channels..][..channels];
                        for (&coefficient, later) in
                            coefficients[1..].iter().zip(later.chunks(channels))
                        {
                            add_multiple(target, coefficient, later);
                        }
                        let input = self.order[position];
                        let steps = &mut steps[input * channels..][..channels];
                        settle(grid, input, coefficients[0].recip(), target, own, steps);
                    }
                },
            );
        }
    }

    /// `c`, for the block's `weights`.
    fn targets(&self, weights: Matrix, channels: usize) -> Vec<f32> {
        let len = self.order.len();
        let mut targets = match &self.drift {
            None => return vec![0.0; len * channels],
            Some(Drift::Product(product)) => Matrix::new(product, len, len).times(weights),
            Some(Drift::Rows(rows)) => {
                let drifts = rows.matrix(&rows.drifts).times(weights);
                let inputs = rows.matrix(&rows.inputs).transposed();
                inputs.times(Matrix::new(&drifts, rows.count(), channels))
            }
        };

        let transposed = Matrix::new(&self.factor, len, len).transposed();
        for start in (0..len).step_by(PANEL) {
            let end = len.min(start + PANEL);
            let (solved, rest) = targets.split_at_mut(start * channels);
            let solved = Matrix::new(solved, start, channels);
            add_product(
                -1.0,
                transposed.part(start..end, 0..start),
                solved,
                rest,
                channels,
            );
            vectorized(
                #[inline(always)]
                || {
                    for position in start..end {
                        let (earlier, own) = rest.split_at_mut((position - start) * channels);
                        let own = &mut own[..channels];
                        for (row, earlier) in (start..).zip(earlier.chunks(channels)) {
                            add_multiple(own, -self.factor[row * len + position], earlier);
                        }
                        scale(own, self.factor[position * len + position].recip());
                    }
                },
            );
        }
        targets
    }
}

/// Rounds one input's `weights`, each moved by its target times `gain`, and leaves in them what they have lost.
#[inline(always)]
fn settle(
    grid: &Grid,
    input: usize,
    gain: f32,
    targets: &[f32],
    weights: &mut [f32],
    steps: &mut [f32],
) {
    let channels = weights
        .iter_mut()
        .zip(steps)
        .zip(targets)
        .zip(grid.scales_of(input));
    for (((weight, steps), target), &scale) in channels {
        let is_pruned = grid.keeps_zeros & (*weight == 0.0);
        let wanted = if is_pruned {
            0.0
        } else {
            *weight + gain * target
        };
        *steps = grid.steps(wanted, scale);
        *weight -= *steps * scale;
    }
}

fn weakest_first(rows: &Rows, mean: Option<&Rows>, columns: Range<usize>) -> Vec<usize> {
    let zeros = vec![0.0; rows.width];
    let means = &mean.map_or(&zeros, |own| &own.inputs)[columns.clone()];
    let mut powers = vec![0.0f32; columns.len()];
    for row in rows.inputs.chunks(rows.width) {
        for ((power, value), mean) in powers.iter_mut().zip(&row[columns.clone()]).zip(means) {
            *power += (value - mean) * (value - mean);
        }
    }
    let mut order: Vec<_> = columns.clone().collect();
    order.sort_by(|a, b| powers[a - columns.start].total_cmp(&powers[b - columns.start]));
    order
}

/// The `columns` of each row, less their means.
fn picked(values: &[f32], width: usize, means: Option<&[f32]>, columns: &[usize]) -> Vec<f32> {
    let means: Vec<_> = columns
        .iter()
        .map(|&own| means.map_or(0.0, |means| means[own]))
        .collect();
    let mut picked = vec![0.0; values.len() / width * columns.len()];
    let rows = picked
        .par_chunks_mut(columns.len())
        .zip(values.par_chunks(width));
    rows.for_each(|(picked, row)| {
        for ((value, &column), mean) in picked.iter_mut().zip(columns).zip(&means) {
            *value = row[column] - mean;
        }
    });
    picked
}

/// `XᵀX` from the diagonal on, for `count` rows of `len` inputs.
fn upper_gram(inputs: Matrix, count: usize, len: usize) -> Vec<f32> {
    let mut gram = vec![0.0; len * len];
    gram.par_chunks_mut(BAND * len)
        .enumerate()
        .for_each(|(band, out)| {
            let start = band * BAND;
            let own = inputs.part(0..count, start..len.min(start + BAND));
            multiply(
                own.transposed(),
                inputs.part(0..count, start..len),
                &mut out[start..],
                len,
            );
        });
    gram
}

/// Raises the diagonal, and returns its sum.
fn damp(gram: &mut [f32], len: usize, count: usize) -> f64 {
    let powers: Vec<_> = gram.iter().step_by(len + 1).copied().collect();
    let mean = powers.iter().sum::<f32>() / len as f32;
    // The inputs are in order of their power.
    let floor = (MEDIAN_FLOOR * powers[len / 2] + MEAN_FLOOR * mean).max(f32::MIN_POSITIVE.sqrt());
    let damping = LEAST_DAMPING + DAMPING_PER_INPUT * len as f32 / count as f32;

    let mut total = 0.0;
    for power in gram.iter_mut().step_by(len + 1) {
        *power += damping * *power + floor;
        total += f64::from(*power);
    }
    total
}

/// Replaces the upper triangle by its Cholesky factor. What lies below the diagonal is left meaningless.
fn factorize(matrix: &mut [f32], len: usize) {
    for start in (0..len).step_by(PANEL) {
        let end = len.min(start + PANEL);
        let (done, rest) = matrix.split_at_mut(start * len);
        let done = Matrix::new(done, start, len);
        let above = done.part(0..start, start..end).transposed();
        add_product(
            -1.0,
            above,
            done.part(0..start, start..len),
            &mut rest[start..],
            len,
        );

        vectorized(
            #[inline(always)]
            || {
                for position in start..end {
                    let (earlier, own) = rest.split_at_mut((position - start) * len);
                    let own = &mut own[position..len];
                    for earlier in earlier.chunks(len) {
                        add_multiple(own, -earlier[position], &earlier[position..]);
                    }
                    scale(own, own[0].sqrt().recip());
                }
            },
        );
    }
}

#[inline(always)] // into each instruction set's copy of the caller
fn add_multiple(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

#[inline(always)]
fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}
