//! Biases and normalizations: ops with one parameter per channel.

use super::layout::channels_first;
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("BiasAdd BiasAddV1", |b, n| {
            let [x, bias] = n.inputs()?;
            let bias = along_channels(b, n, x, bias)?;
            b.add(x, bias)
        }),
        several("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm).ignoring(&["exponential_avg_factor"]),
    ]
}

/// Shapes a vector so that it broadcasts along the channels of `x`.
fn along_channels(b: &mut Builder, n: &Node, x: Value, vector: Value) -> Result<Value> {
    let vector = b.cast(vector, b.dtype(x))?;
    if !channels_first(n)? {
        return Ok(vector);
    }
    let spatial_axes = b.rank(x)?.saturating_sub(2);
    b.reshape_to(vector, &[vec![-1], vec![1; spatial_axes]].concat())
}

fn batch_norm(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, scale, offset, mean, variance] = n.inputs()?;
    if n.attr_or("is_training", true)? {
        unsupported!("it normalizes by the statistics of the batch\nexport the model for inference");
    }
    let guarded = b.add(variance, f64::from(n.attr_or("epsilon", 1e-4f32)?))?;
    let inverse_deviation = b.rsqrt(guarded)?;
    let factor = b.mul(scale, inverse_deviation)?;
    let scaled_mean = b.mul(mean, factor)?;
    let shift = b.sub(offset, scaled_mean)?;
    let (factor, shift) = (along_channels(b, n, x, factor)?, along_channels(b, n, x, shift)?);
    let scaled = b.mul(x, factor)?;
    Ok(vec![b.add(scaled, shift)?, mean, variance])
}
