//! The rows that a layer multiplies by its weights: a dense layer's inputs, or the patches under a convolution's window.

use super::Layer;
use super::lanes::{Lane, Lanes};
use super::simulation::Rounding;
use crate::ops::{self, Matrix, Roles, Taps};
use crate::quantize::observe::{quantile, spread};
use crate::quantize::plan::Plan;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rayon::prelude::*;

/// For each input that is fitted together: how many rows 8-bit and 4-bit weights get, and at least how many in all.
const ROWS_PER_INPUT: [usize; 2] = [3, 8];
const LEAST_ROWS: [usize; 2] = [1024, 8192];
/// Only the bias of a depthwise convolution is fitted.
const DEPTHWISE_ROWS: usize = 256;
const CHECKED_ROWS: usize = 256;
/// No row counts as having drifted farther than this many times the median.
const MOST_DRIFT: f32 = 2.0;
const MOST_ELEMENTS: usize = 16 << 20;

/// Two matrices of the same shape.
pub struct Rows {
    /// What the layer gets in the quantized model.
    pub inputs: Vec<f32>,
    /// What it gets in the float model, less that.
    pub drifts: Vec<f32>,
    pub width: usize,
}

pub struct LayerRows {
    pub fitted: Rows,
    /// From the samples that take no part in fitting. One more row follows theirs: the mean of the fitted ones.
    pub checked: Rows,
}

impl Rows {
    fn empty(width: usize) -> Rows {
        Rows {
            inputs: Vec::new(),
            drifts: Vec::new(),
            width,
        }
    }

    pub fn count(&self) -> usize {
        self.inputs.len() / self.width
    }

    pub fn matrix<'a>(&self, values: &'a [f32]) -> Matrix<'a> {
        Matrix::new(values, self.count(), self.width)
    }

    fn append(&mut self, other: &Rows) {
        self.inputs.extend(&other.inputs);
        self.drifts.extend(&other.drifts);
    }

    /// A few rows may have drifted far, as where a model amplifies an error. They would decide a fit of least squares.
    fn limit_drifts(&mut self) {
        let norm = |row: &[f32]| row.iter().map(|own| own * own).sum::<f32>().sqrt();
        let norms: Vec<_> = self.drifts.chunks(self.width).map(norm).collect();
        let Some(median) = quantile(norms.clone(), 0.5).filter(|&median| median > 0.0) else {
            return;
        };
        let most = MOST_DRIFT * median;
        for (row, norm) in self.drifts.chunks_mut(self.width).zip(norms) {
            if norm > most {
                row.iter_mut().for_each(|drift| *drift *= most / norm);
            }
        }
    }

    pub fn mean(&self) -> Rows {
        let mean = |values: &[f32]| {
            let mut sums = vec![0.0; self.width];
            for row in values.chunks(self.width) {
                sums.iter_mut()
                    .zip(row)
                    .for_each(|(sum, &value)| *sum += f64::from(value));
            }
            let count = self.count().max(1) as f64;
            sums.into_iter().map(|sum| (sum / count) as f32).collect()
        };
        Rows {
            inputs: mean(&self.inputs),
            drifts: mean(&self.drifts),
            width: self.width,
        }
    }
}

/// The lanes stand at the layer.
pub fn gather(layer: &Layer, lanes: &Lanes, plan: &Plan) -> Result<LayerRows> {
    let width = layer.weights.len() / layer.weights.shape()[0];
    let rounding = Rounding::of_operand(layer.site, 0, plan);
    let rows_of = |is_check: bool, wanted: usize| -> Result<Rows> {
        let own: Vec<_> = lanes
            .lanes
            .iter()
            .filter(|lane| lane.is_check == is_check)
            .collect();
        let each = wanted.min(MOST_ELEMENTS / width).div_ceil(own.len().max(1));
        let of_lane = |(turn, lane): (usize, &&Lane)| lane_rows(layer, lane, rounding, each, turn);
        let parts: Vec<_> = own
            .par_iter()
            .enumerate()
            .map(of_lane)
            .collect::<Result<_>>()?;

        let mut rows = Rows::empty(width);
        parts.into_iter().for_each(|part| rows.append(&part));
        rows.limit_drifts();
        Ok(rows)
    };

    let fitted = rows_of(false, wanted_rows(layer))?;
    let mut checked = rows_of(true, CHECKED_ROWS)?;
    checked.append(&fitted.mean());
    Ok(LayerRows { fitted, checked })
}

fn wanted_rows(layer: &Layer) -> usize {
    if layer.site.op.code == Code::DepthwiseConv2d {
        return layer.effort.scaled(DEPTHWISE_ROWS);
    }
    let kind = usize::from(layer.dtype == DType::I4);
    let rows = ROWS_PER_INPUT[kind] * layer.depth().min(layer.block_len());
    layer.effort.scaled(rows.max(LEAST_ROWS[kind]))
}

/// Up to `wanted` rows from all over the lane's input. `turn` varies the choice.
fn lane_rows(
    layer: &Layer,
    lane: &Lane,
    rounding: Option<Rounding>,
    wanted: usize,
    turn: usize,
) -> Result<Rows> {
    let width = layer.weights.len() / layer.weights.shape()[0];
    let value = layer.site.op.inputs[0];
    let (Some(float), Some(input)) = (lane.float.peek(value), lane.rounded.peek(value)) else {
        return Ok(Rows::empty(width));
    };
    // A size that depends on the data may differ.
    if float.shape() != input.shape() || float.is_empty() {
        return Ok(Rows::empty(width));
    }
    let input = rounding.map_or(input.clone(), |rounding| rounding.apply(input));

    let windows = Windows::of(layer, &input)?;
    let picks = spread(windows.count, wanted, turn);
    let inputs = windows.rows(&input, &picks, width);
    let mut drifts = windows.rows(float, &picks, width);
    drifts
        .iter_mut()
        .zip(&inputs)
        .for_each(|(drift, input)| *drift -= input);
    Ok(Rows {
        inputs,
        drifts,
        width,
    })
}

/// Where a layer's rows lie in its input.
struct Windows {
    count: usize,
    /// `None` for a dense layer.
    taps: Option<Taps>,
}

impl Windows {
    fn of(layer: &Layer, input: &Tensor) -> Result<Windows> {
        let op = layer.site.op;
        if op.code == Code::FullyConnected {
            return Ok(Windows {
                count: input.len() / layer.depth(),
                taps: None,
            });
        }
        let mut operands = vec![None; op.inputs.len()];
        operands[0] = Some(input.clone());
        operands[Roles::of(op).weights.start] = Some(layer.weights.clone());
        if let Some(bias) = layer.site.layer_bias() {
            operands[Roles::of(op).biases.start] = Some(bias.clone());
        }
        let shape = ops::result_shape(op.code, &op.attrs, &operands)?;
        Ok(Windows {
            count: shape.iter().product::<usize>() / layer.channels(),
            taps: Some(Taps::new(
                &op.attrs,
                input.shape(),
                &shape,
                &layer.weights.shape()[1..3],
            )),
        })
    }

    fn rows(&self, input: &Tensor, picks: &[usize], width: usize) -> Vec<f32> {
        let values = input.values::<f32>();
        let mut rows = vec![0.0; picks.len() * width];
        for (row, &pick) in rows.chunks_mut(width).zip(picks) {
            let Some(taps) = &self.taps else {
                row.copy_from_slice(&values[pick * width..][..width]);
                continue;
            };
            let depth = width / taps.count();
            taps.for_taps(pick, |tap, pixel| {
                row[tap * depth..][..depth].copy_from_slice(&values[pixel * depth..][..depth]);
            });
        }
        rows
    }
}

/// The errors that some channels of a layer have on the checked rows and on the mean row, row by row.
pub struct Residuals {
    pub values: Vec<f32>,
    pub channels: usize,
}

/// What is best done to the bias, and the squared error that is left on the checked rows.
pub struct Verdict {
    pub bias_changes: Vec<f32>,
    pub error: f64,
}

impl Residuals {
    /// The bias takes up the mean error of the fitted rows, if there is one and the checked rows gain by it.
    pub fn verdict(&self, has_bias: bool) -> Verdict {
        let (checked, means) = self.values.split_at(self.values.len() - self.channels);
        let with = |bias_changes: Vec<f32>| {
            let errors = checked
                .chunks(self.channels)
                .flat_map(|row| row.iter().zip(&bias_changes));
            let error = errors
                .map(|(residual, change)| f64::from(residual - change).powi(2))
                .sum();
            Verdict {
                bias_changes,
                error,
            }
        };
        let unchanged = with(vec![0.0; self.channels]);
        let corrected = with(means.into());
        if has_bias && corrected.error < unchanged.error {
            corrected
        } else {
            unchanged
        }
    }
}
