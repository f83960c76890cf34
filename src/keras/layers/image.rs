//! Layers and ops that resize, crop or recolour images.

use super::training::augmentation;
use crate::compose::resize::by_method;
use crate::compose::windows::{crop_spatial, pad_spatial, padded_in_front, patches};
use crate::keras::prelude::*;

const GRAY_WEIGHTS: [f32; 3] = [0.2989, 0.587, 0.114];

type Work = fn(&mut Builder, &Call, Value) -> Result<Value>;

pub fn rows() -> Vec<Row> {
    let as_layer = |names, work: Work| {
        layer(names, move |b, call| {
            let x = call.float_input(b)?;
            let y = on_batch(b, call, x, work)?;
            b.cast(y, call.float_dtype())
        })
        .ignoring("bounding_box_format")
    };
    let as_op = |names, functions, work: Work| {
        op(names, functions, move |b, call| {
            let x = call.input(b)?;
            on_batch(b, call, x, work)
        })
    };
    vec![
        as_layer("Resizing", |b, call, x| {
            let size = stated_size(b, call)?;
            resize(b, call, x, size)
        }),
        as_layer("CenterCrop", center_crop),
        as_layer("AutoContrast", auto_contrast),
        layer("RandomCrop", random_crop).ignoring("rng_type"),
        as_op("Resize", "image.resize", |b, call, x| {
            call.refuse("preserve_aspect_ratio")?;
            let size = call.int_tensor(b, "size")?;
            let size = [b.element(size, 0)?, b.element(size, 1)?];
            resize(b, call, x, size)
        })
        .synonyms("interpolation=method"),
        as_op(
            "DepthToSpace",
            "nn.depth_to_space compat.v1.depth_to_space",
            |b, call, x| {
                b.emit(
                    Code::DepthToSpace,
                    &[x],
                    attrs![BLOCK_SIZE = call.int("block_size")?],
                )
            },
        ),
        as_op(
            "SpaceToDepth",
            "nn.space_to_depth compat.v1.space_to_depth",
            |b, call, x| {
                b.emit(
                    Code::SpaceToDepth,
                    &[x],
                    attrs![BLOCK_SIZE = call.int("block_size")?],
                )
            },
        ),
        as_op("ExtractPatches", "image.extract_patches", extract_patches)
            .synonyms("size=sizes dilation_rate=rates"),
        as_op("RGBToGrayscale", "", |b, _, x| {
            let weights = b.constant(Tensor::vector(GRAY_WEIGHTS.to_vec()).cast(b.dtype(x)));
            ensure!(b.dtype(x).is_float(), "its image must hold floats");
            let terms = b.mul(x, weights)?;
            b.reduce(Code::Sum, terms, &[-1], true)
        }),
    ]
}

/// Runs `work` on a batch with its channels last. A single image is a batch of one.
fn on_batch(b: &mut Builder, call: &Call, x: Value, work: Work) -> Result<Value> {
    let is_single = b.rank(x)? == 3;
    let batch = if is_single { b.expand_dims(x, 0)? } else { x };
    ensure!(
        b.rank(batch)? == 4,
        "its input must be an image or a batch of them, but is {}",
        b.ty(x)
    );
    let y = call.with_channels_last(b, batch, |b, x| work(b, call, x))?;
    b.squeeze(y, if is_single { &[0] } else { &[] })
}

fn stated_size(b: &mut Builder, call: &Call) -> Result<[Value; 2]> {
    let size = [call.int("height")?, call.int("width")?];
    ensure!(
        size.iter().all(|&extent| extent > 0),
        "its height and width must be positive"
    );
    Ok(size.map(|extent| b.int(extent)))
}

fn resize(b: &mut Builder, call: &Call, mut x: Value, size: [Value; 2]) -> Result<Value> {
    let pads = call.flag("pad_to_aspect_ratio")?;
    let filler = call.get_or("fill_value", 0.0)?;
    ensure!(
        call.text_or("fill_mode", "constant")? == "constant",
        "its 'fill_mode' must be constant"
    );
    if call.flag("crop_to_aspect_ratio")? {
        let fitting = largest_crop(b, x, size)?;
        x = middle_of(b, x, fitting)?;
    } else if pads {
        x = padded_to_ratio(b, x, size, filler)?;
    }
    let size = b.vector(&size)?;
    by_method(
        b,
        x,
        size,
        &call.text_or("interpolation", "bilinear")?,
        call.flag("antialias")?,
    )
}

/// For each axis, the extent that would give the image the aspect ratio of `size` if the other stayed.
fn extents_in_ratio(b: &mut Builder, x: Value, size: [Value; 2]) -> Result<[Value; 2]> {
    let mut in_ratio = |axis: usize| {
        let other = b.dim(x, 2 - axis as i64)?;
        let product = b.mul(other, size[axis])?;
        b.floor_div(product, size[1 - axis])
    };
    Ok([in_ratio(0)?, in_ratio(1)?])
}

fn largest_crop(b: &mut Builder, x: Value, size: [Value; 2]) -> Result<[Value; 2]> {
    let mut crop = extents_in_ratio(b, x, size)?;
    for (axis, extent) in (1..).zip(&mut crop) {
        let whole = b.dim(x, axis)?;
        *extent = b.clamp(*extent, 1, whole)?;
    }
    Ok(crop)
}

fn middle_of(b: &mut Builder, x: Value, size: [Value; 2]) -> Result<Value> {
    let mut extents = b.dim_values(x)?;
    let mut before = Vec::new();
    for (extent, wanted) in extents[1..].iter_mut().zip(size) {
        let excess = b.sub(*extent, wanted)?;
        before.push(b.floor_div(excess, 2)?);
        *extent = wanted;
    }
    // The whole batch, whatever its size.
    extents[0] = b.int(-1);
    crop_spatial(b, x, &before, &extents)
}

fn padded_to_ratio(b: &mut Builder, x: Value, size: [Value; 2], filler: f64) -> Result<Value> {
    let mut padding = Vec::new();
    for (axis, wanted) in (1..).zip(extents_in_ratio(b, x, size)?) {
        let extent = b.dim(x, axis)?;
        let missing = b.sub(wanted, extent)?;
        let missing = b.maximum(missing, 0)?;
        padding.push([b.floor_div(missing, 2)?; 2]);
    }
    pad_spatial(b, x, &padding, filler)
}

/// An image that is too small is cropped to the aspect ratio and enlarged.
fn center_crop(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let size = stated_size(b, call)?;
    let [height, width] = [b.dim(x, 1)?, b.dim(x, 2)?];
    let is_high_enough = b.greater_equal(height, size[0])?;
    let is_wide_enough = b.greater_equal(width, size[1])?;
    let fits = b.and(is_high_enough, is_wide_enough)?;
    if b.uniform_value(fits) == Some(1.0) {
        return middle_of(b, x, size);
    }

    let in_ratio = largest_crop(b, x, size)?;
    let crop = [
        b.select(fits, size[0], in_ratio[0])?,
        b.select(fits, size[1], in_ratio[1])?,
    ];
    let cropped = middle_of(b, x, crop)?;
    let size = b.vector(&size)?;
    by_method(b, cropped, size, "bilinear", false)
}

/// At inference, Keras 2 crops to the aspect ratio and resizes. Keras 3 does nothing.
fn random_crop(b: &mut Builder, call: &Call) -> Result<Value> {
    if call.version() >= Version::Keras3 {
        return augmentation(b, call);
    }
    let x = call.float_input(b)?;
    let y = on_batch(b, call, x, |b, call, x| {
        let size = stated_size(b, call)?;
        let fitting = largest_crop(b, x, size)?;
        let cropped = middle_of(b, x, fitting)?;
        let size = b.vector(&size)?;
        by_method(b, cropped, size, "bilinear", false)
    })?;
    b.cast(y, call.float_dtype())
}

/// Stretches each channel over the whole range. One that is flat stays as it is.
fn auto_contrast(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let [start, end] = call.get::<Vec<f64>>("value_range")?[..] else {
        bail!("its 'value_range' must be a pair")
    };
    let low = b.reduce(Code::ReduceMin, x, &[1, 2], true)?;
    let high = b.reduce(Code::ReduceMax, x, &[1, 2], true)?;
    let span = b.sub(high, low)?;
    let is_flat = b.equal(span, 0.0)?;
    let span = b.select(is_flat, 1.0, span)?;
    let scale = b.div(end - start, span)?;

    let raised = b.sub(x, low)?;
    let stretched = b.mul(raised, scale)?;
    let stretched = b.add(stretched, start)?;
    b.select(is_flat, x, stretched)
}

fn extract_patches(b: &mut Builder, call: &Call, x: Value) -> Result<Value> {
    let size = call.steps("size", 2)?.context("it has no 'size'")?;
    let sliding = call.sliding(&size, size.clone())?;
    patches::<2>(b, x, padded_in_front(&size, 1)?, sliding.widened()?)
}
