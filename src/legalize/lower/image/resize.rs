//! Resizing that TFLite has no kernel for. Along each axis in turn, a new pixel is a weighted sum of a few old ones.
//!
//! The weights are computed by ops, which fold when the sizes are known.

use super::filters::{Filter, keys_cubic};
use super::float_iota;
use crate::legalize::lower::prelude::*;
use crate::legalize::lower::windows::extents_in;

/// TensorFlow looks bicubic weights up in a table with this many entries per pixel.
const CUBIC_STEPS: i64 = 1024;

/// One spatial axis, in float32.
struct Axis {
    /// Zero for the height, and one for the width.
    number: i64,
    old: Value,
    new: Value,
    last: Value,
    /// A column that numbers the new pixels.
    pixels: Value,
}

/// A row per new pixel. A place outside the image stands for the nearest one inside.
struct Taps {
    places: Value,
    weights: Value,
}

fn resample(
    b: &mut Builder,
    x: Value,
    size: Value,
    taps: impl Fn(&mut Builder, &Axis) -> Result<Taps>,
) -> Result<Value> {
    ensure!(
        b.ty(x).rank().is_none_or(|rank| rank == 4),
        "the image must have four axes"
    );
    let mut x = b.cast(x, DType::F32)?;
    for (number, new) in (0..).zip(extents_in(b, size, 2)?) {
        ensure!(
            b.fact(new).int().is_none_or(|new| new > 0),
            "the new size must be positive"
        );
        let (old, pixels) = (b.dim(x, number + 1)?, float_iota(b, new)?);
        let (old, new) = (b.cast(old, DType::F32)?, b.cast(new, DType::F32)?);
        let axis = Axis {
            number,
            old,
            new,
            last: b.sub(old, 1)?,
            pixels: b.expand_dims(pixels, 1)?,
        };
        let Taps {
            places,
            mut weights,
        } = taps(b, &axis)?;
        let places = b.clamp(places, 0, axis.last)?;
        let places = b.cast(places, DType::I32)?;
        for _ in number..2 {
            weights = b.expand_dims(weights, -1)?;
        }
        let near = b.gather(x, places, number + 1)?;
        let terms = b.mul(near, weights)?;
        x = b.reduce(Code::Sum, terms, &[number + 2], false)?;
    }
    Ok(x)
}

impl Axis {
    /// How many old pixels a new one spans.
    fn step(&self, b: &mut Builder, aligns_corners: bool) -> Result<Value> {
        if !aligns_corners {
            return b.div(self.old, self.new);
        }
        let (has_gaps, gaps) = (b.greater(self.new, 1)?, b.sub(self.new, 1)?);
        let (span, gaps) = (
            b.select(has_gaps, self.last, self.old)?,
            b.maximum(gaps, 1)?,
        );
        b.div(span, gaps)
    }

    fn centres(&self, b: &mut Builder, step: Value) -> Result<Value> {
        let centres = b.add(self.pixels, 0.5)?;
        b.mul(centres, step)
    }

    /// Drops the taps outside the image, and scales the others to a sum of one.
    fn within(&self, b: &mut Builder, Taps { places, weights }: Taps) -> Result<Taps> {
        let is_inside = super::is_within(b, places, self.last)?;
        let weights = b.select(is_inside, weights, 0)?;
        let total = b.reduce(Code::Sum, weights, &[1], true)?;
        let size = b.abs(total)?;
        let is_empty = b.less(size, 1000.0 * f64::from(f32::MIN_POSITIVE))?;
        let total = b.select(is_empty, 1, total)?;
        Ok(Taps {
            places,
            weights: b.div(weights, total)?,
        })
    }
}

/// Enough places from `first` on to cover a stretch of `width` pixels.
fn run(b: &mut Builder, first: Value, width: Value) -> Result<Value> {
    let count = b.apply(Code::Ceil, &[width])?;
    let count = b.add(count, 1)?;
    let offsets = float_iota(b, count)?;
    b.add(first, offsets)
}

pub fn bicubic(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, size], aligns_corners, centred) = (
        n.inputs()?,
        n.flag("align_corners")?,
        n.flag("half_pixel_centers")?,
    );
    ensure!(
        !(aligns_corners && centred),
        "'align_corners' and 'half_pixel_centers' exclude each other"
    );
    resample(b, x, size, |b, axis| {
        let step = axis.step(b, aligns_corners)?;
        let source = if centred {
            axis.centres(b, step).and_then(|at| b.sub(at, 0.5))
        } else {
            b.mul(axis.pixels, step)
        }?;
        let (whole, offsets) = (
            b.floor(source)?,
            b.constant(Tensor::vector(vec![-1f32, 0.0, 1.0, 2.0])),
        );
        let fraction = b.sub(source, whole)?;
        let entry = b.mul(fraction, CUBIC_STEPS)?;
        let entry = b.round(entry)?;
        let fraction = b.div(entry, CUBIC_STEPS)?;
        let distances = b.sub(offsets, fraction)?;
        let distances = b.abs(distances)?;
        let weights = keys_cubic(b, distances, if centred { -0.5 } else { -0.75 })?;
        let taps = Taps {
            places: b.add(whole, offsets)?,
            weights,
        };
        if centred {
            axis.within(b, taps)
        } else {
            Ok(taps)
        }
    })
}

/// An old pixel weighs as much as it covers of the new one.
pub fn area(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, size], aligns_corners) = (n.inputs()?, n.flag("align_corners")?);
    resample(b, x, size, |b, axis| {
        let (step, next) = (axis.step(b, aligns_corners)?, b.add(axis.pixels, 1)?);
        let (start, end) = (b.mul(axis.pixels, step)?, b.mul(next, step)?);
        let first = b.floor(start)?;
        let places = run(b, first, step)?;
        let ends = b.add(places, 1)?;
        let (from, to) = (b.maximum(places, start)?, b.minimum(ends, end)?);
        let shared = b.sub(to, from)?;
        let shared = b.maximum(shared, 0)?;
        Ok(Taps {
            places,
            weights: b.div(shared, step)?,
        })
    })
}

pub fn scale_and_translate(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, size, scales, shifts] = n.inputs()?;
    let (filter, antialias) = (
        Filter::named(&n.text_or("kernel_type", "lanczos3")?)?,
        n.attr_or("antialias", true)?,
    );
    resample(b, x, size, |b, axis| {
        let (scale, shift) = (
            b.element(scales, axis.number)?,
            b.element(shifts, axis.number)?,
        );
        ensure!(
            b.uniform_value(scale).is_none_or(|scale| scale > 0.0),
            "the scale must be positive"
        );
        let step = b.div(1, scale)?;
        let (centres, shift) = (axis.centres(b, step)?, b.mul(shift, step)?);
        let centres = b.sub(centres, shift)?;
        let blur = if antialias {
            b.maximum(step, 1)?
        } else {
            b.scalar(DType::F32, 1.0)
        };
        let places = reached(b, axis, centres, blur, filter.radius())?;
        let (middles, sharpness) = (b.add(places, 0.5)?, b.div(1, blur)?);
        let distances = b.sub(middles, centres)?;
        let distances = b.mul(distances, sharpness)?;
        let (weights, is_on_image) = (
            filter.weigh(b, distances)?,
            super::is_within(b, centres, axis.old)?,
        );
        let weights = b.select(is_on_image, weights, 0)?;
        axis.within(b, Taps { places, weights })
    })
}

/// The places whose middles may lie within `radius * blur` of `centres`.
fn reached(
    b: &mut Builder,
    axis: &Axis,
    centres: Value,
    blur: Value,
    radius: f64,
) -> Result<Value> {
    let (reach, width) = (b.mul(blur, radius)?, b.mul(blur, 2.0 * radius)?);
    let start = b.sub(centres, reach)?;
    let start = b.sub(start, 0.5)?;
    let first = b.apply(Code::Ceil, &[start])?;
    let (first, width) = (b.maximum(first, 0)?, b.minimum(width, axis.last)?);
    run(b, first, width)
}
