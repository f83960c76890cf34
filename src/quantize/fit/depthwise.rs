//! Corrects the bias of a depthwise convolution for its mean error. Its few weights have no others to make up for them.

use super::rows::{LayerRows, Residuals};
use super::{Fitted, Layer};

pub fn fit(layer: &Layer, LayerRows { checked, .. }: &LayerRows) -> Fitted {
    let channels = layer.channels();
    let real = layer.weights.values::<f32>();
    let rounded = layer
        .weights
        .quantized(&layer.scales, layer.dtype)
        .dequantized(&layer.scales);
    let rounded = rounded.values::<f32>();
    let losses: Vec<_> = real
        .iter()
        .zip(&*rounded)
        .map(|(real, rounded)| real - rounded)
        .collect();

    let mut values = vec![0.0; checked.count() * channels];
    for (row, residuals) in values.chunks_mut(channels).enumerate() {
        for tap in (0..checked.width).step_by(channels) {
            let start = row * checked.width + tap;
            add_products(residuals, &checked.drifts[start..], &real[tap..]);
            add_products(residuals, &checked.inputs[start..], &losses[tap..]);
        }
    }
    let verdict = Residuals { values, channels }.verdict(layer.site.layer_bias().is_some());
    Fitted {
        bias_changes: verdict.bias_changes,
        ..Fitted::default()
    }
}

fn add_products(sums: &mut [f32], first: &[f32], second: &[f32]) {
    for ((sum, a), b) in sums.iter_mut().zip(first).zip(second) {
        *sum += a * b;
    }
}
