//! Normalizations. Whatever a layer's policy, they compute in at least float32.

use crate::keras::prelude::*;

/// Keras's own least divisor.
pub const EPSILON: f64 = 1e-7;

pub fn rows() -> Vec<Row> {
    let widened = |names, normalize: Normalize| {
        layer(names, move |b, call| in_float32(b, call, normalize)).passing_mask()
    };
    let as_op = |names, functions, normalize: Normalize| {
        op(names, functions, move |b, call| {
            in_float32(b, call, normalize)
        })
    };
    vec![
        widened("BatchNormalization SyncBatchNormalization", batch_norm)
            .weights(batch_norm_weights)
            .ignoring(
                "center scale momentum synchronized renorm renorm_clipping renorm_momentum fused",
            ),
        widened("LayerNormalization", layer_norm)
            .weights(scale_and_offset)
            .ignoring("center scale"),
        widened("GroupNormalization", group_norm)
            .weights(scale_and_offset)
            .ignoring("center scale"),
        layer("LayerScale", layer_scale)
            .weights(|_| vec!["gamma"])
            .ignoring("init_values projection_dim"),
        layer("RMSNormalization", |b, call| in_float32(b, call, rms_norm))
            .weights(|_| vec!["gamma"]),
        widened("UnitNormalization", |b, call, x| {
            let least_square = if call.version() >= Version::Keras3 {
                1e-24
            } else {
                1e-12
            };
            unit_length(b, x, &last_by_default(b, call, x)?, least_square)
        }),
        widened("Normalization", by_statistics)
            .weights(statistics)
            .passing_mask_from(Version::Keras3),
        layer("Rescaling", rescale).passing_mask_from(Version::Keras3),
        as_op("BatchNorm", "", batch_norm)
            .taking("x moving_mean moving_variance beta gamma")
            .synonyms("moving_mean=mean moving_variance=variance beta=offset gamma=scale"),
        as_op("LayerNorm", "", layer_norm).taking("x gamma beta"),
        as_op("RMSNorm", "", rms_norm)
            .taking("x gamma")
            .synonyms("gamma=scale"),
        as_op("Normalize", "", |b, call, x| {
            if call.int_or("order", 2)? != 2 {
                unsupported!("tf2lite normalizes only by the Euclidean length");
            }
            unit_length(
                b,
                x,
                &call.axes(b, "axis", x)?,
                call.get_or("epsilon", EPSILON)?.powi(2),
            )
        }),
        as_op("", "math.l2_normalize", |b, call, x| {
            unit_length(
                b,
                x,
                &call.axes(b, "axis", x)?,
                call.get_or("epsilon", 1e-12)?,
            )
        }),
    ]
}

type Normalize = fn(&mut Builder, &Call, Value) -> Result<Value>;

fn in_float32(b: &mut Builder, call: &Call, normalize: Normalize) -> Result<Value> {
    let x = call.float_input(b)?;
    let dtype = b.dtype(x);
    let wide = b.cast(
        x,
        if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        },
    )?;
    let y = normalize(b, call, wide)?;
    b.cast(y, dtype)
}

fn scale_and_offset(layer: &Layer) -> Vec<&'static str> {
    let is_rms = layer.flag("rms_scaling", false);
    Layer::those_present(&[
        ("gamma", layer.flag("scale", true) || is_rms),
        ("beta", layer.flag("center", true) && !is_rms),
    ])
}

fn batch_norm_weights(layer: &Layer) -> Vec<&'static str> {
    let mut names = scale_and_offset(layer);
    names.extend(["moving_mean", "moving_variance"]);
    if layer.flag("renorm", false) {
        names.extend(["moving_stddev", "renorm_mean", "renorm_stddev"]);
    }
    names
}

fn statistics(layer: &Layer) -> Vec<&'static str> {
    if layer.options.get("mean").is_none() {
        vec!["mean", "variance", "count"]
    } else {
        Vec::new()
    }
}

fn last_by_default(b: &Builder, call: &Call, x: Value) -> Result<Vec<i64>> {
    if call.arg("axis").is_none() {
        Ok(vec![axis_index(-1, b.rank(x)?)? as i64])
    } else {
        call.axes(b, "axis", x)
    }
}

/// A layer's weight or an op's argument that runs along `axes` of `x`, shaped to broadcast against it.
fn parameter(
    b: &mut Builder,
    call: &Call,
    name: &str,
    x: Value,
    axes: &[i64],
) -> Result<Option<Value>> {
    let dtype = b.dtype(x);
    let Some(given) = call
        .tensor_as(b, name, dtype)?
        .or(call.optional_weight(b, name, dtype)?)
    else {
        return Ok(None);
    };
    let rank = b.rank(x)? as i64;
    let Some(&first) = axes.first().filter(|_| b.ty(given).count() != Some(1)) else {
        return b.reshape_to(given, &[]).map(Some);
    };
    let sizes = b.ty(x).sizes().unwrap_or_default();
    let shape: Vec<_> = (first..rank)
        .map(|axis| {
            if axes.contains(&axis) {
                sizes[axis as usize]
            } else {
                1
            }
        })
        .collect();
    b.reshape_to(given, &shape)
        .with_context(|| format!("its {name}"))
        .map(Some)
}

fn scaled_and_shifted(b: &mut Builder, call: &Call, mut y: Value, axes: &[i64]) -> Result<Value> {
    if let Some(gamma) = parameter(b, call, "gamma", y, axes)? {
        y = b.mul(y, gamma)?;
    }
    match parameter(b, call, "beta", y, axes)? {
        Some(beta) => b.add(y, beta),
        None => Ok(y),
    }
}

/// As one product and one sum, which the optimizer can fold into the layer before.
fn batch_norm(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = last_by_default(b, call, x)?;
    let mean = parameter(b, call, "moving_mean", x, &axes)?.context("it has no mean")?;
    let variance =
        parameter(b, call, "moving_variance", x, &axes)?.context("it has no variance")?;

    let mut factor = inverse_deviation(b, variance, call.get_or("epsilon", 1e-3)?)?;
    if let Some(gamma) = parameter(b, call, "gamma", x, &axes)? {
        factor = b.mul(factor, gamma)?;
    }
    let beta = parameter(b, call, "beta", x, &axes)?.unwrap_or_else(|| b.zero_like(x));
    let scaled_mean = b.mul(mean, factor)?;
    let shift = b.sub(beta, scaled_mean)?;
    let scaled = b.mul(x, factor)?;
    b.add(scaled, shift)
}

fn inverse_deviation(b: &mut Builder, variance: Value, epsilon: f64) -> Result<Value> {
    let raised = b.add(variance, epsilon)?;
    b.rsqrt(raised)
}

fn mean_square(b: &mut Builder, x: Value, axes: &[i64]) -> Result<Value> {
    let squares = b.square(x)?;
    b.reduce(Code::Mean, squares, axes, true)
}

/// Returns `x` less its mean, and the inverse of its deviation.
fn centred(b: &mut Builder, x: Value, axes: &[i64], epsilon: f64) -> Result<[Value; 2]> {
    let mean = b.reduce(Code::Mean, x, axes, true)?;
    let centred = b.sub(x, mean)?;
    let variance = mean_square(b, centred, axes)?;
    Ok([centred, inverse_deviation(b, variance, epsilon)?])
}

fn layer_norm(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = last_by_default(b, call, x)?;
    let [centred, factor] = centred(b, x, &axes, call.get_or("epsilon", EPSILON)?)?;
    // Despite its name, that option still divides by the deviation around the mean.
    let y = b.mul(
        if call.flag("rms_scaling")? {
            x
        } else {
            centred
        },
        factor,
    )?;
    scaled_and_shifted(b, call, y, &axes)
}

fn rms_norm(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = last_by_default(b, call, x)?;
    let mean_square = mean_square(b, x, &axes)?;
    let factor = inverse_deviation(b, mean_square, call.get_or("epsilon", EPSILON)?)?;
    let y = b.mul(x, factor)?;
    scaled_and_shifted(b, call, y, &axes)
}

fn group_norm(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    if call.version() < Version::Keras3 && call.mask(b)?.is_some() {
        unsupported!("tf2lite does not implement its mask\nexport a SavedModel, and convert that");
    }
    let rank = b.rank(x)?;
    let axis = axis_index(call.int_or("axis", -1)?, rank)?;
    let channels = b.known(b.dims(x)?[axis], "the number of its channels")?;
    let groups = match call.int("groups")? {
        -1 => channels,
        groups => groups,
    };
    ensure!(
        axis > 0 && groups > 0 && channels % groups == 0,
        "{channels} channels are not {groups} groups"
    );

    // With the axes before and after the channels merged, four are enough.
    let extents = b.dim_values(x)?;
    let before = b.product(&extents[1..axis])?;
    let after = b.product(&extents[axis + 1..])?;
    let within = b.mul(after, channels / groups)?;
    let group_count = b.int(groups);
    let grouped = b.reshape_by(x, &[extents[0], before, group_count, within])?;
    let [centred, factor] = centred(b, grouped, &[1, 3], call.get_or("epsilon", 1e-3)?)?;
    let y = b.mul(centred, factor)?;
    let y = b.reshape_by(y, &extents)?;
    scaled_and_shifted(b, call, y, &[axis as i64])
}

pub fn unit_length(b: &mut Builder, x: Value, axes: &[i64], least_square: f64) -> Result<Value> {
    let squares = b.square(x)?;
    let sum = b.reduce(Code::Sum, squares, axes, true)?;
    let sum = b.maximum(sum, least_square)?;
    let factor = b.rsqrt(sum)?;
    b.mul(x, factor)
}

fn by_statistics(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let axes = if call.arg("axis").is_none() {
        Vec::new()
    } else {
        call.axes(b, "axis", x)?
    };
    let mean = parameter(b, call, "mean", x, &axes)?.context("it has no mean")?;
    let variance = parameter(b, call, "variance", x, &axes)?.context("it has no variance")?;
    let deviation = b.sqrt(variance)?;
    let deviation = b.maximum(deviation, EPSILON)?;
    if call.flag("invert")? {
        let scaled = b.mul(x, deviation)?;
        return b.add(scaled, mean);
    }
    let centred = b.sub(x, mean)?;
    b.div(centred, deviation)
}

fn rescale(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.float_input(b)?;
    let scale = call
        .tensor_as(b, "scale", b.dtype(x))?
        .context("it has no 'scale'")?;
    let offset = call
        .tensor_as(b, "offset", b.dtype(x))?
        .unwrap_or_else(|| b.zero_like(x));
    let scaled = b.mul(x, scale)?;
    b.add(scaled, offset)
}

fn layer_scale(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.float_input(b)?;
    let gamma = call.weight(b, "gamma")?;
    b.mul(x, gamma)
}
