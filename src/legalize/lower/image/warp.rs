//! ImageProjectiveTransform: samples each image where a projection takes the pixels of the result.
//!
//! With a transform `[a0, a1, a2, b0, b1, b2, c0, c1]`, the pixel at `(x, y)` comes from
//! `((a0 x + a1 y + a2) / k, (b0 x + b1 y + b2) / k)`, where `k = c0 x + c1 y + 1`. The fill mode then says what becomes of
//! a point outside the image.

use super::float_iota;
use super::sample::{Formula, Points, Source, parameters, row_numbers};
use crate::compose::windows::extents_in;
use crate::legalize::lower::prelude::*;

/// A coordinate so far outside the image that the next pixel is outside too.
const FAR_OUTSIDE: i64 = -2;

pub fn lower(b: &mut Builder, n: &Node) -> Result<Value> {
    let [images, transforms, size, filler] = match *n.all_inputs() {
        [images, transforms, size] => [images, transforms, size, b.scalar(DType::F32, 0.0)],
        _ => n.inputs()?,
    };
    let dtype = b.dtype(images);
    let batch = b.dim(images, 0)?;
    let fill_mode = n.text_or("fill_mode", "CONSTANT")?;
    let filler = b.cast(filler, dtype)?;
    let image_indices = b.iota(batch)?;

    let interpolation = n.attr::<String>("interpolation")?;
    // TensorFlow mixes pixels in float32, but copies them with all their bits.
    let keeps_dtype =
        interpolation == "NEAREST" && matches!(dtype, DType::I32 | DType::I64 | DType::F64);
    let filler = b.cast(filler, if keeps_dtype { dtype } else { DType::F32 })?;
    let source = Source::new(b, images, image_indices, filler)?;

    let (projected, is_at_infinity) = project(b, transforms, size)?;
    let y = apply_fill_mode(b, &fill_mode, projected.y, source.last.y)?;
    let y = b.select(is_at_infinity, FAR_OUTSIDE, y)?;
    let x = apply_fill_mode(b, &fill_mode, projected.x, source.last.x)?;
    let x = b.select(is_at_infinity, FAR_OUTSIDE, x)?;
    let points = Points { y, x };

    let warped = match interpolation.as_str() {
        "NEAREST" => source.nearest(b, points)?,
        "BILINEAR" => source.bilinear(b, points, Formula::Weights)?,
        other => bail!("'{other}' is not a kind of interpolation"),
    };
    b.cast(warped, dtype)
}

/// The point that each new pixel comes from, and whether that lies at infinity.
fn project(b: &mut Builder, transforms: Value, size: Value) -> Result<(Points, Value)> {
    let [a0, a1, a2, b0, b1, b2, c0, c1] = parameters(b, transforms)?;
    let [height, width] = extents_in(b, size, 2)?[..].try_into()?;
    let one = b.scalar(DType::F32, 1.0);
    let pixels = Points {
        y: row_numbers(b, height)?,
        x: float_iota(b, width)?,
    };

    let x = affine(b, [a0, a1, a2], pixels)?;
    let y = affine(b, [b0, b1, b2], pixels)?;
    let divisor = affine(b, [c0, c1, one], pixels)?;

    let projected = Points {
        y: b.div(y, divisor)?,
        x: b.div(x, divisor)?,
    };
    let is_at_infinity = b.equal(divisor, 0)?;
    Ok((projected, is_at_infinity))
}

fn affine(
    b: &mut Builder,
    [x_factor, y_factor, offset]: [Value; 3],
    points: Points,
) -> Result<Value> {
    let x_term = b.mul(x_factor, points.x)?;
    let y_term = b.mul(y_factor, points.y)?;
    let linear = b.add(x_term, y_term)?;
    b.add(linear, offset)
}

/// Moves coordinates into the range from zero to `last`, unless the mode is to fill with a constant.
fn apply_fill_mode(b: &mut Builder, mode: &str, coordinates: Value, last: Value) -> Result<Value> {
    let moved = match mode {
        "CONSTANT" => return Ok(coordinates),
        "NEAREST" => coordinates,
        "REFLECT" => reflect(b, coordinates, last)?,
        "WRAP" => wrap(b, coordinates, last)?,
        other => bail!("'{other}' is not a fill mode"),
    };
    b.clamp(moved, 0, last)
}

/// Continues the image by its mirror image, so that the two repeat with a period of twice its extent.
fn reflect(b: &mut Builder, coordinates: Value, last: Value) -> Result<Value> {
    let extent = b.add(last, 1)?;
    let is_negative = b.less(coordinates, 0)?;
    let period = b.mul(extent, 2)?;
    let distance = b.abs(coordinates)?;
    let phase = b.floor_mod(distance, period)?;
    let rest = b.sub(period, phase)?;

    let is_upright = b.less(phase, extent)?;
    let mirrored_before = b.sub(phase, 1)?;
    let mirrored_after = b.sub(rest, 1)?;
    let is_mirrored_before = b.less_equal(phase, extent)?;

    let if_negative = b.select(is_mirrored_before, mirrored_before, rest)?;
    let otherwise = b.select(is_upright, phase, mirrored_after)?;
    b.select(is_negative, if_negative, otherwise)
}

/// Continues the image by copies of itself. TensorFlow counts the periods by the last pixel, but moves by the whole extent.
fn wrap(b: &mut Builder, coordinates: Value, last: Value) -> Result<Value> {
    let extent = b.add(last, 1)?;
    let is_before = b.less(coordinates, 0)?;
    let distance = b.abs(coordinates)?;
    let period = b.maximum(last, 1)?;
    let periods = b.div(distance, period)?;
    let periods = b.floor(periods)?;

    let is_after = b.greater(coordinates, last)?;
    let backwards = b.sub(-1, periods)?;
    let periods = b.select(is_after, periods, 0)?;
    let periods = b.select(is_before, backwards, periods)?;

    let shift = b.mul(periods, extent)?;
    b.sub(coordinates, shift)
}
