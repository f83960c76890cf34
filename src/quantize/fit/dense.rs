//! Fits a dense layer or a convolution, a chunk of output channels at a time. Each chunk is rounded both ways, to the
//! nearest step and with `compensation`, and keeps what does better on the checked rows.

use super::compensation::{Block, Grid};
use super::rows::{LayerRows, Residuals, Rows, Verdict};
use super::{Fitted, Layer};
use crate::ops::{Matrix, multiply};
use crate::quantize::scales::four_bits;
use crate::tensor::{DType, Tensor};
use rayon::prelude::*;
use std::ops::Range;

/// With fewer rows, only the bias is fitted.
const LEAST_ROWS: usize = 32;
/// A longer block gains nothing from so few rows, or takes too much memory.
const MOST_INPUTS_PER_ROW: usize = 8;
const MOST_FACTOR_ELEMENTS: usize = 24 << 20;
/// The channels of one task, in a narrow layer and in a wide one.
const NARROW_CHUNK: usize = 64;
const WIDE_CHUNK: usize = 256;
/// Weights with this share of zeros have been pruned, and keep them.
const PRUNED_SHARE: f32 = 0.25;

struct Chunk {
    steps: Vec<i8>,
    verdict: Verdict,
    is_compensated: bool,
}

pub fn fit(layer: &Layer, rows: &LayerRows) -> Fitted {
    let channels = layer.channels();
    let blocks = blocks(layer, &rows.fitted);
    let chunk_len = if channels > 2 * WIDE_CHUNK {
        WIDE_CHUNK
    } else {
        NARROW_CHUNK
    };
    let firsts: Vec<_> = (0..channels).step_by(chunk_len).collect();
    let of_chunk = |&first: &usize| {
        chunk(
            layer,
            first..channels.min(first + chunk_len),
            &blocks,
            &rows.checked,
        )
    };
    let chunks: Vec<_> = firsts.par_iter().map(of_chunk).collect();
    layer.weights.release();

    let bias_changes = chunks.iter().flat_map(|chunk| &chunk.verdict.bias_changes);
    let mut fitted = Fitted {
        bias_changes: bias_changes.copied().collect(),
        ..Fitted::default()
    };
    if chunks.iter().any(|chunk| chunk.is_compensated) {
        let steps = chunks.into_iter().flat_map(|chunk| chunk.steps).collect();
        fitted.weights =
            Some(Tensor::from_vec(layer.weights.shape(), steps).dequantized(&layer.scales));
        fitted.error_share =
            Some(blocks.iter().map(Block::error_share).sum::<f64>() / blocks.len() as f64);
    }
    fitted
}

/// None, if the rows are too few.
fn blocks(layer: &Layer, rows: &Rows) -> Vec<Block> {
    if rows.count() < LEAST_ROWS {
        return Vec::new();
    }
    // The bias takes care of the means.
    let mean = layer.site.layer_bias().map(|_| rows.mean());
    let depth = layer.depth();
    let most_len = layer.block_len().min(MOST_INPUTS_PER_ROW * rows.count());
    let most_len = most_len.min(MOST_FACTOR_ELEMENTS.div_ceil(depth));
    let len = depth.div_ceil(depth.div_ceil(most_len));
    let firsts: Vec<_> = (0..depth).step_by(len).collect();
    // Weights that chase the small drift of eight bits do more harm than good, where a model amplifies a few directions.
    let undoes_drift = layer.dtype == DType::I4;
    let block = |&first: &usize| {
        Block::new(
            rows,
            mean.as_ref(),
            first..depth.min(first + len),
            layer.channels(),
            undoes_drift,
        )
    };
    firsts.par_iter().map(block).collect()
}

fn chunk(layer: &Layer, channels: Range<usize>, blocks: &[Block], checked: &Rows) -> Chunk {
    let depth = layer.depth();
    let count = channels.len();
    let weights = layer
        .weights
        .take(&[count, depth], count * depth, [channels.start * depth]);
    let by_input = weights.permuted(&[1, 0]);
    let weights = by_input.values::<f32>();
    let grid = grid(layer, channels, &weights);

    let drifts = checked
        .matrix(&checked.drifts)
        .times(Matrix::new(&weights, depth, count));
    let judged = |steps: Vec<f32>, is_compensated: bool| {
        let mut values = drifts.clone();
        let losses = grid.losses(&weights, &steps);
        multiply(
            checked.matrix(&checked.inputs),
            Matrix::new(&losses, depth, count),
            &mut values,
            count,
        );
        let residuals = Residuals {
            values,
            channels: count,
        };
        (
            steps,
            residuals.verdict(layer.site.layer_bias().is_some()),
            is_compensated,
        )
    };

    let mut best = judged(grid.nearest(&weights), false);
    if !blocks.is_empty() {
        let mut steps = vec![0.0; weights.len()];
        for block in blocks {
            block.round(&weights, &grid, &mut steps);
        }
        let compensated = judged(steps, true);
        if compensated.1.error < best.1.error {
            best = compensated;
        }
    }

    let (steps, verdict, is_compensated) = best;
    let by_channel = Tensor::from_vec(&[depth, count], steps).permuted(&[1, 0]);
    Chunk {
        steps: by_channel
            .values::<f32>()
            .iter()
            .map(|&steps| steps as i8)
            .collect(),
        verdict,
        is_compensated,
    }
}

fn grid(layer: &Layer, channels: Range<usize>, weights: &[f32]) -> Grid {
    let all = &layer.scales.scales;
    let run = layer.scales.block_size.unwrap_or(layer.depth());
    let runs = layer.depth() / run;
    let of_run = |position: usize| {
        channels
            .clone()
            .map(move |own| all[(own * runs + position) % all.len()])
    };
    let zeros = weights.iter().filter(|&&weight| weight == 0.0).count();
    Grid {
        scales: (0..runs).flat_map(of_run).collect(),
        channels: channels.len(),
        run,
        bounds: match layer.dtype {
            DType::I4 => [four_bits::LOWEST, four_bits::HIGHEST],
            _ => [-127.0, 127.0],
        },
        keeps_zeros: zeros as f32 >= PRUNED_SHARE * weights.len() as f32,
    }
}
