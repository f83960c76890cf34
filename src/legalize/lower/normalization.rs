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
        several(
            "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
            batch_norm,
        )
        .ignoring(&["exponential_avg_factor"]),
        one("BatchNormWithGlobalNormalization", |b, n| {
            let [x, mean, variance, offset, scale] = n.inputs()?;
            let scale = if n.attr("scale_after_normalization")? {
                scale
            } else {
                b.scalar_like(x, 1.0)
            };
            normalize(
                b,
                n,
                [x, scale, offset, mean, variance],
                n.attr("variance_epsilon")?,
            )
        }),
        one("LRN", |b, n| {
            let options = attrs![
                RADIUS = n.attr_or("depth_radius", 5)?,
                BIAS = n.attr_or("bias", 1.0)?,
                ALPHA = n.attr_or("alpha", 1.0)?,
                BETA = n.attr_or("beta", 0.5)?
            ];
            b.emit(Code::LocalResponseNormalization, &[n.input()?], options)
        }),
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

/// Every axis but that of the channels.
fn other_axes(n: &Node, rank: usize) -> Result<Vec<i64>> {
    let channels = if channels_first(n)? {
        1
    } else {
        rank as i64 - 1
    };
    Ok((0..rank as i64).filter(|&axis| axis != channels).collect())
}

/// One product and one sum, which the optimizer can fold into the layer before.
fn normalize(
    b: &mut Builder,
    n: &Node,
    [x, scale, offset, mean, variance]: [Value; 5],
    epsilon: f32,
) -> Result<Value> {
    let guarded = b.add(variance, f64::from(epsilon))?;
    let inverse_deviation = b.rsqrt(guarded)?;
    let factor = b.mul(scale, inverse_deviation)?;
    let scaled_mean = b.mul(mean, factor)?;
    let shift = b.sub(offset, scaled_mean)?;
    let (factor, shift) = (
        along_channels(b, n, x, factor)?,
        along_channels(b, n, x, shift)?,
    );
    let scaled = b.mul(x, factor)?;
    b.add(scaled, shift)
}

/// Gives the normalized input, the running mean and variance, those that it used, and a result that only GPUs fill.
fn batch_norm(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [input, scale, offset, mean, variance] = n.inputs()?;
    let x = b.cast(input, b.dtype(scale))?;
    let [running, used] = if n.attr_or("is_training", true)? {
        batch_statistics(b, n, x, [mean, variance])?
    } else {
        [[mean, variance]; 2]
    };
    let y = normalize(
        b,
        n,
        [x, scale, offset, used[0], used[1]],
        n.attr_or("epsilon", 1e-4)?,
    )?;
    let workspace = b.zero_like(scale);
    Ok([
        &[b.cast(y, b.dtype(input))?][..],
        &running,
        &used,
        &[workspace],
    ]
    .concat())
}

/// The updated running mean and variance, and those of the batch.
fn batch_statistics(
    b: &mut Builder,
    n: &Node,
    x: Value,
    running: [Value; 2],
) -> Result<[[Value; 2]; 2]> {
    let axes = other_axes(n, b.rank(x)?)?;
    let mean = b.reduce(Code::Mean, x, &axes, false)?;
    let centre = along_channels(b, n, x, mean)?;
    let squares = b.apply(Code::SquaredDifference, &[x, centre])?;
    let variance = b.reduce(Code::Mean, squares, &axes, false)?;

    let count = axes.iter().try_fold(b.int(1), |count, &axis| {
        b.dim(x, axis).and_then(|dim| b.mul(count, dim))
    })?;
    let count = b.cast(count, b.dtype(x))?;
    let freedom = b
        .sub(count, 1.0)
        .and_then(|freedom| b.maximum(freedom, 1.0))?;
    let correction = b.div(count, freedom)?;
    let unbiased = b.mul(variance, correction)?;
    let weight = f64::from(n.attr_or("exponential_avg_factor", 1f32)?);
    let mut update = |old: Value, new: Value| {
        // The old statistics are empty when they have no weight.
        if weight == 1.0 {
            return Ok(new);
        }
        let (old, new) = (b.mul(old, 1.0 - weight)?, b.mul(new, weight)?);
        b.add(old, new)
    };
    Ok([
        [update(running[0], mean)?, update(running[1], unbiased)?],
        [mean, variance],
    ])
}
