//! Pooling.

use crate::compose::pooling::pool_in_any_rank;
use crate::compose::windows::AnySliding;
use crate::keras::prelude::*;
use crate::schema::Padding;

const MOST_ADAPTIVE_TAPS: i64 = 1 << 20;

pub fn rows() -> Vec<Row> {
    vec![
        layer("MaxPooling1D MaxPooling2D MaxPooling3D", |b, call| {
            pool(b, call, Code::MaxPool2d)
        }),
        layer(
            "AveragePooling1D AveragePooling2D AveragePooling3D",
            |b, call| pool(b, call, Code::AveragePool2d),
        ),
        layer(
            "GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D",
            |b, call| global(b, call, Code::ReduceMax),
        ),
        layer(
            "GlobalAveragePooling2D GlobalAveragePooling3D",
            |b, call| global(b, call, Code::Mean),
        ),
        layer("GlobalAveragePooling1D", masked_average).taking("x mask"),
        layer(
            "AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D",
            |b, call| adaptive(b, call, Code::MaxPool2d),
        ),
        layer(
            "AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D",
            |b, call| adaptive(b, call, Code::AveragePool2d),
        ),
        op(
            "MaxPool",
            "nn.max_pool nn.max_pool1d nn.max_pool2d nn.max_pool3d",
            |b, call| pool(b, call, Code::MaxPool2d),
        )
        .synonyms("pool_size=ksize"),
        op(
            "AveragePool",
            "nn.avg_pool nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d",
            |b, call| pool(b, call, Code::AveragePool2d),
        )
        .synonyms("pool_size=ksize"),
        op("AdaptiveMaxPool", "", |b, call| {
            adaptive(b, call, Code::MaxPool2d)
        }),
        op("AdaptiveAveragePool", "", |b, call| {
            adaptive(b, call, Code::AveragePool2d)
        }),
    ]
}

fn pool(b: &mut Builder, call: &Call, code: Code) -> Result<Value> {
    let x = call.input(b)?;
    let size = call
        .steps("pool_size", call.spatial_rank(b, x)?)?
        .context("it has no 'pool_size'")?;
    let sliding = call.sliding(&size, size.clone())?;
    ensure!(
        sliding.margins.is_none() && sliding.dilations.iter().all(|&step| step == 1),
        "a pool cannot be causal or dilated"
    );
    call.with_channels_last(b, x, |b, x| pool_in_any_rank(b, code, x, &size, &sliding))
}

fn spatial_axes(b: &Builder, call: &Call, x: Value) -> Result<Vec<i64>> {
    let first = if call.has_channels_first()? { 2 } else { 1 };
    Ok((first..).take(call.spatial_rank(b, x)?).collect())
}

fn global(b: &mut Builder, call: &Call, code: Code) -> Result<Value> {
    let x = if code == Code::Mean {
        call.float_input(b)?
    } else {
        call.input(b)?
    };
    b.reduce(code, x, &spatial_axes(b, call, x)?, call.flag("keepdims")?)
}

fn masked_average(b: &mut Builder, call: &Call) -> Result<Value> {
    let Some(mask) = call.mask(b)? else {
        return global(b, call, Code::Mean);
    };
    let x = call.float_input(b)?;
    let axes = spatial_axes(b, call, x)?;
    let keeps_axes = call.flag("keepdims")?;

    let mask = b.expand_dims(mask, if call.has_channels_first()? { 1 } else { 2 })?;
    let kept = b.select(mask, x, 0.0)?;
    let weights = b.cast(mask, b.dtype(x))?;
    let sum = b.reduce(Code::Sum, kept, &axes, keeps_axes)?;
    let count = b.reduce(Code::Sum, weights, &axes, keeps_axes)?;
    b.div(sum, count)
}

/// Window `i` of `count` runs from `floor(i * extent / count)` to `ceil((i + 1) * extent / count)`.
fn adaptive(b: &mut Builder, call: &Call, code: Code) -> Result<Value> {
    let x = call.float_input(b)?;
    let rank = call.spatial_rank(b, x)?;
    let counts = call
        .steps("output_size", rank)?
        .context("it has no 'output_size'")?;
    call.with_channels_last(b, x, |b, mut x| {
        // One plain pool serves all the axes whose windows are even.
        let mut even_size = vec![1; rank];
        for (axis, &count) in counts.iter().enumerate() {
            let extent = b.known(b.dims(x)?[axis + 1], "the size of its input")?;
            if extent % count == 0 {
                even_size[axis] = extent / count;
            } else {
                x = uneven_windows(b, code, x, axis + 1, extent, count)?;
            }
        }
        let sliding = AnySliding {
            strides: even_size.clone(),
            ..AnySliding::dense(rank, Padding::Valid)
        };
        pool_in_any_rank(b, code, x, &even_size, &sliding)
    })
}

/// Gathers windows of one length. A shorter one repeats its last pixel, which then weighs nothing.
fn uneven_windows(
    b: &mut Builder,
    code: Code,
    x: Value,
    axis: usize,
    extent: i64,
    count: i64,
) -> Result<Value> {
    let longest = extent / count + 2;
    if count * longest > MOST_ADAPTIVE_TAPS {
        unsupported!("its windows are past the limit of {MOST_ADAPTIVE_TAPS} taps along an axis");
    }
    let mut places = Vec::new();
    let mut weights = Vec::new();
    for window in 0..count {
        let start = window * extent / count;
        let end = ((window + 1) * extent + count - 1) / count;
        for place in start..start + longest {
            places.push(place.min(end - 1));
            weights.push(f64::from(place < end) / (end - start) as f64);
        }
    }

    let mut shape = vec![count as usize, longest as usize];
    let places = b.indices(&shape, &places);
    let taps = b.gather(x, places, axis as i64)?;
    let tap_axis = [axis as i64 + 1];
    if code == Code::MaxPool2d {
        return b.reduce(Code::ReduceMax, taps, &tap_axis, false);
    }
    shape.resize(b.rank(taps)? - axis, 1);
    let weights = b.constant(Tensor::from_vec(&shape, weights).cast(b.dtype(x)));
    let terms = b.mul(taps, weights)?;
    b.reduce(Code::Sum, terms, &tap_axis, false)
}
