//! Resizing that TFLite has no kernel for. Along each axis in turn, a new pixel is a weighted sum of a few old ones.
//!
//! Those are its *taps*. The ops differ only in where the taps lie and what they weigh; `resample` gathers and sums them.
//! The weights are computed by ops, which fold when the sizes are known.

mod filters;

pub use filters::Filter;

use crate::compose::prelude::*;
use crate::compose::windows::extents_in;
use filters::{CATMULL_ROM_SLOPE, keys_cubic};

/// TensorFlow looks bicubic weights up in a table with this many entries per pixel.
const CUBIC_STEPS: i64 = 1024;

/// The slope of the cubic that ResizeBicubic uses without `half_pixel_centers`.
const LEGACY_CUBIC_SLOPE: f64 = -0.75;

/// TensorFlow does not normalize weights whose sum is smaller.
const LEAST_TOTAL_WEIGHT: f64 = 1000.0 * f32::MIN_POSITIVE as f64;

/// One spatial axis, in float32.
struct Axis {
    /// Zero for the height, and one for the width.
    number: i64,
    old_size: Value,
    new_size: Value,
    last_old_pixel: Value,
    /// A column that numbers the new pixels.
    new_pixels: Value,
}

/// A row per new pixel. A place outside the image stands for the nearest one inside.
#[derive(Clone, Copy)]
struct Taps {
    places: Value,
    weights: Value,
}

fn resample(
    b: &mut Builder,
    x: Value,
    size: Value,
    taps_of: impl Fn(&mut Builder, &Axis) -> Result<Taps>,
) -> Result<Value> {
    ensure!(
        b.ty(x).rank().is_none_or(|rank| rank == 4),
        "the image must have four axes"
    );

    let mut x = b.cast(x, DType::F32)?;
    for (number, new_size) in (0..).zip(extents_in(b, size, 2)?) {
        let axis = Axis::new(b, x, number, new_size)?;
        let taps = taps_of(b, &axis)?;
        x = axis.weighted_sum(b, x, taps)?;
    }
    Ok(x)
}

impl Axis {
    fn new(b: &mut Builder, x: Value, number: i64, new_size: Value) -> Result<Axis> {
        ensure!(
            b.fact(new_size).int().is_none_or(|size| size > 0),
            "the new size must be positive"
        );

        let old_size = b.dim(x, number + 1)?;
        let new_pixels = float_iota(b, new_size)?;
        let old_size = b.cast(old_size, DType::F32)?;
        Ok(Axis {
            number,
            old_size,
            new_size: b.cast(new_size, DType::F32)?,
            last_old_pixel: b.sub(old_size, 1)?,
            new_pixels: b.expand_dims(new_pixels, 1)?,
        })
    }

    /// Resizes `x` along this axis.
    fn weighted_sum(&self, b: &mut Builder, x: Value, taps: Taps) -> Result<Value> {
        let image_axis = self.number + 1;
        let places = b.clamp(taps.places, 0, self.last_old_pixel)?;
        let places = b.cast(places, DType::I32)?;

        // The weights broadcast over the image's later axes.
        let mut weights = taps.weights;
        for _ in image_axis + 1..4 {
            weights = b.expand_dims(weights, -1)?;
        }

        let pixels = b.gather(x, places, image_axis)?;
        let terms = b.mul(pixels, weights)?;
        let tap_axis = image_axis + 1;
        b.reduce(Code::Sum, terms, &[tap_axis], false)
    }

    /// How many old pixels a new one spans.
    fn step(&self, b: &mut Builder, aligns_corners: bool) -> Result<Value> {
        if !aligns_corners {
            return b.div(self.old_size, self.new_size);
        }
        let has_gaps = b.greater(self.new_size, 1)?;
        let gaps = b.sub(self.new_size, 1)?;
        let span = b.select(has_gaps, self.last_old_pixel, self.old_size)?;
        let gaps = b.maximum(gaps, 1)?;
        b.div(span, gaps)
    }

    /// Where the centres of the new pixels lie, measured in old pixels from the image's edge.
    fn centres(&self, b: &mut Builder, step: Value) -> Result<Value> {
        let centres = b.add(self.new_pixels, 0.5)?;
        b.mul(centres, step)
    }

    /// Drops the taps outside the image, and scales the others to a sum of one.
    fn normalized(&self, b: &mut Builder, taps: Taps) -> Result<Taps> {
        let is_inside = is_within(b, taps.places, self.last_old_pixel)?;
        let weights = b.select(is_inside, taps.weights, 0)?;

        let total = b.reduce(Code::Sum, weights, &[1], true)?;
        let magnitude = b.abs(total)?;
        let is_empty = b.less(magnitude, LEAST_TOTAL_WEIGHT)?;
        let total = b.select(is_empty, 1, total)?;
        Ok(Taps {
            places: taps.places,
            weights: b.div(weights, total)?,
        })
    }
}

/// Enough places from `first` on to cover a stretch of `width` pixels.
fn places_from(b: &mut Builder, first: Value, width: Value) -> Result<Value> {
    let count = b.apply(Code::Ceil, &[width])?;
    let count = b.add(count, 1)?;
    let offsets = float_iota(b, count)?;
    b.add(first, offsets)
}

pub fn bicubic(
    b: &mut Builder,
    x: Value,
    size: Value,
    aligns_corners: bool,
    is_centred: bool,
) -> Result<Value> {
    ensure!(
        !(aligns_corners && is_centred),
        "'align_corners' and 'half_pixel_centers' exclude each other"
    );

    resample(b, x, size, |b, axis| {
        let step = axis.step(b, aligns_corners)?;
        if is_centred {
            centred_cubic_taps(b, axis, step)
        } else {
            let sources = b.mul(axis.new_pixels, step)?;
            cubic_taps(b, sources, LEGACY_CUBIC_SLOPE)
        }
    })
}

fn centred_cubic_taps(b: &mut Builder, axis: &Axis, step: Value) -> Result<Taps> {
    let centres = axis.centres(b, step)?;
    let sources = b.sub(centres, 0.5)?;
    let taps = cubic_taps(b, sources, CATMULL_ROM_SLOPE)?;
    axis.normalized(b, taps)
}

/// The two old pixels on each side of each of `sources`.
fn cubic_taps(b: &mut Builder, sources: Value, slope: f64) -> Result<Taps> {
    let whole = b.floor(sources)?;
    let offsets = b.constant(Tensor::vector(vec![-1f32, 0.0, 1.0, 2.0]));

    let fraction = b.sub(sources, whole)?;
    let table_entry = b.mul(fraction, CUBIC_STEPS)?;
    let table_entry = b.round(table_entry)?;
    let fraction = b.div(table_entry, CUBIC_STEPS)?;

    let distances = b.sub(offsets, fraction)?;
    let distances = b.abs(distances)?;
    let weights = keys_cubic(b, distances, slope)?;
    Ok(Taps {
        places: b.add(whole, offsets)?,
        weights,
    })
}

pub fn area(b: &mut Builder, x: Value, size: Value, aligns_corners: bool) -> Result<Value> {
    resample(b, x, size, |b, axis| area_taps(b, axis, aligns_corners))
}

/// An old pixel weighs as much as it covers of the new one.
fn area_taps(b: &mut Builder, axis: &Axis, aligns_corners: bool) -> Result<Taps> {
    let step = axis.step(b, aligns_corners)?;
    let next_pixels = b.add(axis.new_pixels, 1)?;
    let start = b.mul(axis.new_pixels, step)?;
    let end = b.mul(next_pixels, step)?;

    let first = b.floor(start)?;
    let places = places_from(b, first, step)?;
    let place_ends = b.add(places, 1)?;

    let shared_start = b.maximum(places, start)?;
    let shared_end = b.minimum(place_ends, end)?;
    let shared = b.sub(shared_end, shared_start)?;
    let shared = b.maximum(shared, 0)?;
    Ok(Taps {
        places,
        weights: b.div(shared, step)?,
    })
}

pub fn scale_and_translate(
    b: &mut Builder,
    [x, size, scales, shifts]: [Value; 4],
    filter: Filter,
    antialias: bool,
) -> Result<Value> {
    resample(b, x, size, |b, axis| {
        let scale = b.element(scales, axis.number)?;
        let shift = b.element(shifts, axis.number)?;
        ensure!(
            b.uniform_value(scale).is_none_or(|scale| scale > 0.0),
            "the scale must be positive"
        );

        let step = b.div(1, scale)?;
        let centres = axis.centres(b, step)?;
        let shift = b.mul(shift, step)?;
        let centres = b.sub(centres, shift)?;

        // Against aliasing, the filter widens as much as the image shrinks.
        let stretch = if antialias {
            b.maximum(step, 1)?
        } else {
            b.scalar(DType::F32, 1.0)
        };
        filter_taps(b, axis, filter, centres, stretch)
    })
}

/// The taps of `filter`, widened by `stretch`, around each of `centres`. A centre outside the image gives zero.
fn filter_taps(
    b: &mut Builder,
    axis: &Axis,
    filter: Filter,
    centres: Value,
    stretch: Value,
) -> Result<Taps> {
    let places = places_in_reach(b, axis, centres, stretch, filter.radius())?;
    let middles = b.add(places, 0.5)?;
    let inverse_stretch = b.div(1, stretch)?;
    let offsets = b.sub(middles, centres)?;
    let offsets = b.mul(offsets, inverse_stretch)?;
    let weights = filter.weigh(b, offsets)?;

    let is_on_image = is_within(b, centres, axis.old_size)?;
    let weights = b.select(is_on_image, weights, 0)?;
    axis.normalized(b, Taps { places, weights })
}

/// The places whose middles may lie within `radius * stretch` of `centres`.
fn places_in_reach(
    b: &mut Builder,
    axis: &Axis,
    centres: Value,
    stretch: Value,
    radius: f64,
) -> Result<Value> {
    let reach = b.mul(stretch, radius)?;
    let width = b.mul(stretch, 2.0 * radius)?;
    let start = b.sub(centres, reach)?;
    let start = b.sub(start, 0.5)?;

    let first = b.apply(Code::Ceil, &[start])?;
    let first = b.maximum(first, 0)?;
    let width = b.minimum(width, axis.last_old_pixel)?;
    places_from(b, first, width)
}

/// The float32 vector 0, 1, ... of a given length.
pub fn float_iota(b: &mut Builder, len: Value) -> Result<Value> {
    let len = b.cast(len, DType::I32)?;
    let numbers = b.iota(len)?;
    b.cast(numbers, DType::F32)
}

/// Whether coordinates are from zero to `last`, inclusive.
pub fn is_within(b: &mut Builder, coordinates: Value, last: Value) -> Result<Value> {
    let from_start = b.greater_equal(coordinates, 0)?;
    let to_end = b.less_equal(coordinates, last)?;
    b.and(from_start, to_end)
}

/// Resizes with centred pixels by a method of `tf.image.resize`. The result is float32, but for `nearest`.
pub fn by_method(
    b: &mut Builder,
    x: Value,
    size: Value,
    method: &str,
    antialias: bool,
) -> Result<Value> {
    let centred = attrs![HALF_PIXEL_CENTERS = true];
    let filter = match method {
        "nearest" => return b.emit(Code::ResizeNearestNeighbor, &[x, size], centred),
        "bilinear" if !antialias => {
            let x = b.cast(x, DType::F32)?;
            return b.emit(Code::ResizeBilinear, &[x, size], centred);
        }
        "bicubic" if !antialias => return bicubic(b, x, size, false, true),
        "area" => return area(b, x, size, false),
        "bilinear" => Filter::named("triangle")?,
        "bicubic" => Filter::named("keyscubic")?,
        other => Filter::named(other)?,
    };

    let old_size = b.shape_part(x, 1, Some(3))?;
    let old_size = b.cast(old_size, DType::F32)?;
    let new_size = b.cast(size, DType::F32)?;
    let scales = b.div(new_size, old_size)?;
    let shifts = b.constant(Tensor::zeros(DType::F32, &[2]));
    scale_and_translate(b, [x, size, scales, shifts], filter, antialias)
}
