//! Biases and normalizations: ops with one parameter per channel.

use super::layout::channels_first;
use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("BiasAdd BiasAddV1", bias_add),
        several(
            "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
            batch_norm,
        )
        .ignoring(&["exponential_avg_factor"]),
        several(
            "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
            batch_norm_gradient,
        ),
        one("BatchNormWithGlobalNormalization", global_batch_norm),
        one("LRN", local_response_norm),
    ]
}

/// Each has an element per channel.
#[derive(Clone, Copy)]
struct Moments {
    mean: Value,
    variance: Value,
}

/// `scale * (x - mean) / sqrt(variance + epsilon) + offset`.
struct Normalization {
    moments: Moments,
    scale: Value,
    offset: Value,
    epsilon: f32,
}

impl Normalization {
    /// As one product and one sum, which the optimizer can fold into the layer before.
    fn apply(&self, b: &mut Builder, n: &Node, x: Value) -> Result<Value> {
        let variance = b.add(self.moments.variance, f64::from(self.epsilon))?;
        let inverse_deviation = b.rsqrt(variance)?;
        let factor = b.mul(self.scale, inverse_deviation)?;
        let scaled_mean = b.mul(self.moments.mean, factor)?;
        let shift = b.sub(self.offset, scaled_mean)?;

        let factor = along_channels(b, n, x, factor)?;
        let shift = along_channels(b, n, x, shift)?;
        let scaled = b.mul(x, factor)?;
        b.add(scaled, shift)
    }
}

fn bias_add(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, bias] = n.inputs()?;
    let bias = along_channels(b, n, x, bias)?;
    b.add(x, bias)
}

fn local_response_norm(b: &mut Builder, n: &Node) -> Result<Value> {
    let options = attrs![
        RADIUS = n.attr_or("depth_radius", 5)?,
        BIAS = n.attr_or("bias", 1.0)?,
        ALPHA = n.attr_or("alpha", 1.0)?,
        BETA = n.attr_or("beta", 0.5)?
    ];
    b.emit(Code::LocalResponseNormalization, &[n.input()?], options)
}

fn global_batch_norm(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, mean, variance, offset, scale] = n.inputs()?;
    let scale = if n.attr("scale_after_normalization")? {
        scale
    } else {
        b.scalar_like(x, 1.0)
    };
    let normalization = Normalization {
        moments: Moments { mean, variance },
        scale,
        offset,
        epsilon: n.attr("variance_epsilon")?,
    };
    normalization.apply(b, n, x)
}

/// Gives the normalized input, the running mean and variance, those that it used, and a result that only GPUs fill.
fn batch_norm(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [input, scale, offset, mean, variance] = n.inputs()?;
    let x = b.cast(input, b.dtype(scale))?;

    let mut running = Moments { mean, variance };
    let mut used = running;
    if n.attr_or("is_training", true)? {
        let axes = non_channel_axes(n, b.rank(x)?)?;
        used = batch_moments(b, n, x, &axes)?;
        let estimate = unbiased(b, used, x, &axes)?;
        running = updated(b, n, running, estimate)?;
    }

    let normalization = Normalization {
        moments: used,
        scale,
        offset,
        epsilon: n.attr_or("epsilon", 1e-4)?,
    };
    let y = normalization.apply(b, n, x)?;
    let workspace = b.zero_like(scale);
    let y = b.cast(y, b.dtype(input))?;
    Ok(vec![
        y,
        running.mean,
        running.variance,
        used.mean,
        used.variance,
        workspace,
    ])
}

/// Gives the gradients of the input, the scale and the offset, and two results that only GPUs fill.
fn batch_norm_gradient(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [gradient, input, scale, mean, variance, ..] = *n.all_inputs() else {
        bail!("it needs at least 5 inputs")
    };
    let x = b.cast(input, b.dtype(scale))?;
    let mut gradient = b.cast(gradient, b.dtype(scale))?;
    let axes = non_channel_axes(n, b.rank(x)?)?;
    let variance = b.add(variance, f64::from(n.attr_or("epsilon", 1e-4f32)?))?;
    let inverse_deviation = b.rsqrt(variance)?;
    let factor = b.mul(scale, inverse_deviation)?;
    let [mean, inverse_deviation, factor] =
        [mean, inverse_deviation, factor].map(|vector| along_channels(b, n, x, vector));

    let centred = b.sub(x, mean?)?;
    let normalized = b.mul(centred, inverse_deviation?)?;
    let products = b.mul(gradient, normalized)?;
    let of_scale = b.reduce(Code::Sum, products, &axes, false)?;
    let of_offset = b.reduce(Code::Sum, gradient, &axes, false)?;

    // In training, each element also moves the batch's own mean and variance.
    if n.attr_or("is_training", true)? {
        let through_mean = b.reduce(Code::Mean, gradient, &axes, true)?;
        let mean_product = b.reduce(Code::Mean, products, &axes, true)?;
        let through_variance = b.mul(normalized, mean_product)?;
        gradient = b.sub(gradient, through_mean)?;
        gradient = b.sub(gradient, through_variance)?;
    }
    let of_x = b.mul(gradient, factor?)?;
    let unused = b.constant(Tensor::zeros(b.dtype(scale), &[0]));
    Ok(vec![
        b.cast(of_x, b.dtype(input))?,
        of_scale,
        of_offset,
        unused,
        unused,
    ])
}

fn batch_moments(b: &mut Builder, n: &Node, x: Value, axes: &[i64]) -> Result<Moments> {
    let mean = b.reduce(Code::Mean, x, axes, false)?;
    let centre = along_channels(b, n, x, mean)?;
    let squares = b.apply(Code::SquaredDifference, &[x, centre])?;
    let variance = b.reduce(Code::Mean, squares, axes, false)?;
    Ok(Moments { mean, variance })
}

/// Applies Bessel's correction to moments that were taken over `axes` of `x`.
fn unbiased(b: &mut Builder, moments: Moments, x: Value, axes: &[i64]) -> Result<Moments> {
    let mut count = b.int(1);
    for &axis in axes {
        let extent = b.dim(x, axis)?;
        count = b.mul(count, extent)?;
    }
    let count = b.cast(count, b.dtype(x))?;

    let degrees_of_freedom = b.sub(count, 1.0)?;
    let degrees_of_freedom = b.maximum(degrees_of_freedom, 1.0)?;
    let correction = b.div(count, degrees_of_freedom)?;
    Ok(Moments {
        variance: b.mul(moments.variance, correction)?,
        ..moments
    })
}

/// Moves the running moments towards those of the batch.
fn updated(b: &mut Builder, n: &Node, running: Moments, batch: Moments) -> Result<Moments> {
    let weight = f64::from(n.attr_or("exponential_avg_factor", 1f32)?);
    // The running moments are empty when they have no weight.
    if weight == 1.0 {
        return Ok(batch);
    }
    Ok(Moments {
        mean: moving_average(b, running.mean, batch.mean, weight)?,
        variance: moving_average(b, running.variance, batch.variance, weight)?,
    })
}

fn moving_average(b: &mut Builder, old: Value, new: Value, weight: f64) -> Result<Value> {
    let kept = b.mul(old, 1.0 - weight)?;
    let added = b.mul(new, weight)?;
    b.add(kept, added)
}

/// Shapes a vector so that it broadcasts along the channels of `x`.
fn along_channels(b: &mut Builder, n: &Node, x: Value, vector: Value) -> Result<Value> {
    let vector = b.cast(vector, b.dtype(x))?;
    if !channels_first(n)? {
        return Ok(vector);
    }

    let spatial_rank = b.rank(x)?.saturating_sub(2);
    let mut shape = vec![1; 1 + spatial_rank];
    shape[0] = -1;
    b.reshape_to(vector, &shape)
}

fn non_channel_axes(n: &Node, rank: usize) -> Result<Vec<i64>> {
    let rank = rank as i64;
    let channel_axis = if channels_first(n)? { 1 } else { rank - 1 };
    Ok((0..rank).filter(|&axis| axis != channel_axis).collect())
}
