//! Ops that resample, rearrange or recolour images.

mod color;
mod crop;

mod patches;

mod sample;
mod warp;

use super::layout::Layout;
use super::prelude::*;
use crate::compose::resize::{self, Filter, float_iota, is_within};
use crate::ir::Attrs;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("DepthToSpace", |b, n| move_blocks(b, n, Code::DepthToSpace)),
        one("SpaceToDepth", |b, n| move_blocks(b, n, Code::SpaceToDepth)),
        direct("SpaceToBatchND", Code::SpaceToBatchNd),
        direct("BatchToSpaceND", Code::BatchToSpaceNd),
        one("SpaceToBatch", |b, n| {
            move_squares(b, n, Code::SpaceToBatchNd)
        }),
        one("BatchToSpace", |b, n| {
            move_squares(b, n, Code::BatchToSpaceNd)
        }),
        one("ResizeBilinear", resize_bilinear),
        one("ResizeNearestNeighbor", resize_nearest),
        one("ResizeBicubic", resize_bicubic),
        one("ResizeArea", resize_area),
        one("ScaleAndTranslate", scale_and_translate),
        one("CropAndResize", crop::lower),
        one(
            "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
            warp::lower,
        ),
        one("ExtractImagePatches", patches::extract::<2>),
        one("ExtractVolumePatches", patches::extract::<3>),
        one("Dilation2D", patches::dilate),
        one("RGBToHSV", color::rgb_to_hsv),
        one("HSVToRGB", color::hsv_to_rgb),
        one("AdjustHue", |b, n| color::adjust(b, n, color::turn_hue)),
        one("AdjustSaturation", |b, n| {
            color::adjust(b, n, color::scale_saturation)
        }),
        one("AdjustContrastv2", |b, n| {
            color::adjust(b, n, color::scale_contrast)
        }),
    ]
}

/// Between the spatial axes and the channels.
fn move_blocks(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<2>::of(n)?;
    let x = layout.enter(b, n.input()?)?;
    let y = b.emit(code, &[x], attrs![BLOCK_SIZE = n.attr("block_size")?])?;
    layout.leave(b, y)
}

/// Between the spatial axes and the batch. These older ops have one block size for both axes.
fn move_squares(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [x, margins] = n.inputs()?;
    let side = n.attr("block_size")?;
    let block = b.ints(&[side, side]);
    b.apply(code, &[x, block, margins])
}

/// TensorFlow's result is float32, whatever the image's dtype.
fn resize_bilinear(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size] = n.inputs()?;
    let x = b.cast(x, DType::F32)?;
    b.emit(Code::ResizeBilinear, &[x, size], resize_options(n)?)
}

fn resize_nearest(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size] = n.inputs()?;
    b.emit(Code::ResizeNearestNeighbor, &[x, size], resize_options(n)?)
}

fn resize_options(n: &Node) -> Result<Attrs> {
    Ok(attrs![
        ALIGN_CORNERS = n.flag("align_corners")?,
        HALF_PIXEL_CENTERS = n.flag("half_pixel_centers")?
    ])
}

fn resize_bicubic(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size] = n.inputs()?;
    resize::bicubic(
        b,
        x,
        size,
        n.flag("align_corners")?,
        n.flag("half_pixel_centers")?,
    )
}

fn resize_area(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size] = n.inputs()?;
    resize::area(b, x, size, n.flag("align_corners")?)
}

fn scale_and_translate(b: &mut Builder, n: &Node) -> Result<Value> {
    let filter = Filter::named(&n.text_or("kernel_type", "lanczos3")?)?;
    resize::scale_and_translate(b, n.inputs()?, filter, n.attr_or("antialias", true)?)
}
