//! What each channel of a tensor holds. The channels run along the last axis, and a *row* has one value of each.

use super::ranges::{Range, widen_lanes};
use crate::tensor::vectorized;

/// The means and variances come from up to this many rows of each sample.
const SUMMED_ROWS: usize = 32;
/// Each sample offers this many whole rows, and no more than `MOST_KEPT_ROWS` of all those are kept.
const OFFERED_ROWS: usize = 4;
const MOST_KEPT_ROWS: usize = 100;
/// Narrow rows are scanned several at a time, to fill the vectors.
const SCANNED_TOGETHER: usize = 256;

#[derive(Clone)]
pub struct Channels {
    pub lows: Vec<f32>,
    pub highs: Vec<f32>,
    /// The largest magnitudes in the samples with even numbers, and in those with odd ones.
    pub halves: [Vec<f32>; 2],

    sums: Vec<f64>,
    squares: Vec<f64>,
    summed: usize,

    /// Every `stride`-th of the rows that have been offered.
    pub rows: Vec<Vec<f32>>,
    stride: usize,
    offered: usize,
}

/// `wanted` positions below `len`, evenly spread. Each `turn` starts elsewhere, and the gaps fall in with no period.
pub fn spread(len: usize, wanted: usize, turn: usize) -> Vec<usize> {
    const GOLDEN_FRACTION: f64 = 0.618_033_988_749_895;
    if len <= wanted {
        return (0..len).collect();
    }
    let position = |step: usize| {
        let within = ((turn * 7 + step) as f64 * GOLDEN_FRACTION).fract();
        ((step as f64 + within) * len as f64 / wanted as f64) as usize
    };
    (0..wanted)
        .map(|step| position(step).min(len - 1))
        .collect()
}

/// The value that this `share` of them lies below.
pub fn quantile(mut values: Vec<f32>, share: f32) -> Option<f32> {
    let position = (values.len().checked_sub(1)? as f32 * share) as usize;
    Some(*values.select_nth_unstable_by(position, f32::total_cmp).1)
}

impl Channels {
    /// `values` has at least one row of `count` channels. `turn` numbers the sample.
    pub fn of(values: &[f32], count: usize, turn: usize, keeps_rows: bool) -> Channels {
        let seen = values.len() / count;
        let row = |position: usize| &values[position * count..][..count];
        let [lows, highs] = extremes(values, count);

        let mut sums = vec![0.0; count];
        let mut squares = vec![0.0; count];
        let summed = spread(seen, SUMMED_ROWS, turn);
        for &position in &summed {
            for ((sum, square), &value) in sums.iter_mut().zip(&mut squares).zip(row(position)) {
                *sum += f64::from(value);
                *square += f64::from(value) * f64::from(value);
            }
        }

        let kept = spread(seen, if keeps_rows { OFFERED_ROWS } else { 0 }, turn);
        let mut halves = [vec![0.0; count], vec![0.0; count]];
        halves[turn % 2] = lows
            .iter()
            .zip(&highs)
            .map(|(low, high)| high.max(-low))
            .collect();
        Channels {
            lows,
            highs,
            halves,
            sums,
            squares,
            summed: summed.len(),
            offered: kept.len(),
            rows: kept.into_iter().map(|own| row(own).into()).collect(),
            stride: 1,
        }
    }

    pub fn merge(&mut self, other: Channels) {
        for channel in 0..self.count() {
            self.lows[channel] = self.lows[channel].min(other.lows[channel]);
            self.highs[channel] = self.highs[channel].max(other.highs[channel]);
            for (own, other) in self.halves.iter_mut().zip(&other.halves) {
                own[channel] = own[channel].max(other[channel]);
            }
            self.sums[channel] += other.sums[channel];
            self.squares[channel] += other.squares[channel];
        }

        self.summed += other.summed;
        other.rows.into_iter().for_each(|row| self.offer(row));
    }

    fn offer(&mut self, row: Vec<f32>) {
        if self.offered.is_multiple_of(self.stride) {
            self.rows.push(row);
        }
        self.offered += 1;
        if self.rows.len() > MOST_KEPT_ROWS {
            self.rows = self.rows.drain(..).step_by(2).collect();
            self.stride *= 2;
        }
    }

    pub fn count(&self) -> usize {
        self.lows.len()
    }

    pub fn range(&self) -> Range {
        Range {
            low: self.lows.iter().copied().fold(f32::INFINITY, f32::min),
            high: self.highs.iter().copied().fold(f32::NEG_INFINITY, f32::max),
        }
    }

    pub fn means(&self) -> Vec<f32> {
        let mean = |sum: &f64| (sum / self.summed as f64) as f32;
        self.sums.iter().map(mean).collect()
    }

    pub fn mean_squares(&self) -> Vec<f32> {
        let mean = |square: &f64| (square / self.summed as f64) as f32;
        self.squares.iter().map(mean).collect()
    }

    pub fn variances(&self) -> Vec<f32> {
        let count = self.summed as f64;
        let variance =
            |(sum, square): (&f64, &f64)| (square / count - (sum / count).powi(2)).max(0.0) as f32;
        self.sums.iter().zip(&self.squares).map(variance).collect()
    }

    /// Those of the tensor less its means.
    pub fn centered(&self) -> Channels {
        let means = self.means();
        let centered = |row: &Vec<f32>| row.iter().zip(&means).map(|(x, mean)| x - mean).collect();
        let squares = self.variances().into_iter();
        Channels {
            lows: centered(&self.lows),
            highs: centered(&self.highs),
            sums: vec![0.0; self.count()],
            squares: squares
                .map(|variance| f64::from(variance) * self.summed as f64)
                .collect(),
            rows: self.rows.iter().map(centered).collect(),
            ..self.clone()
        }
    }

    /// The same with extremes that end at `limits`.
    pub fn within(&self, limits: Range) -> Channels {
        let clamped = |ends: &[f32]| ends.iter().map(|&end| limits.nearest(end)).collect();
        Channels {
            lows: clamped(&self.lows),
            highs: clamped(&self.highs),
            ..self.clone()
        }
    }

    /// The range of the tensor once each channel is divided by its factor.
    pub fn range_over(&self, factors: &[f32]) -> Range {
        Range::of_channels(&self.lows, &self.highs, factors)
    }
}

/// The lowest and the highest value of each channel.
fn extremes(values: &[f32], count: usize) -> [Vec<f32>; 2] {
    let width = SCANNED_TOGETHER.next_multiple_of(count);
    let mut lows = vec![f32::INFINITY; width];
    let mut highs = vec![f32::NEG_INFINITY; width];
    vectorized(
        #[inline(always)]
        || {
            for rows in values.chunks(width) {
                widen_lanes(&mut lows, &mut highs, rows);
            }
        },
    );

    for lane in count..width {
        lows[lane % count] = lows[lane % count].min(lows[lane]);
        highs[lane % count] = highs[lane % count].max(highs[lane]);
    }
    lows.truncate(count);
    highs.truncate(count);
    [lows, highs]
}
