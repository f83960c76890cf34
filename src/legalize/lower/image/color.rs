//! Colour spaces and adjustments. The last axis has the channels.
//!
//! In HSV, a pixel's value is its greatest channel, and its chroma the distance from there to its least. The saturation is
//! chroma over value. The hue is an angle in turns, with red at 0, green at 1/3 and blue at 2/3.

use crate::legalize::lower::prelude::*;

/// The colour wheel has a sector between each primary colour and each secondary one next to it.
const SECTORS: i64 = 6;

const RED: usize = 0;
const GREEN: usize = 1;
const BLUE: usize = 2;

fn channels(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let last_axis = b.int(-1);
    let parts = b.emit_several(Code::Split, &[last_axis, x], attrs![NUM_SPLITS = 3])?;
    let depth = b.dim(x, -1)?;
    ensure!(
        b.fact(depth).int().is_none_or(|depth| depth == 3),
        "it needs three channels"
    );
    Ok([parts[0], parts[1], parts[2]])
}

/// Zero where the divisor is not positive.
fn ratio(b: &mut Builder, x: Value, divisor: Value) -> Result<Value> {
    let is_defined = b.greater(divisor, 0)?;
    let quotient = b.div(x, divisor)?;
    b.select(is_defined, quotient, 0)
}

struct Pixels {
    rgb: [Value; 3],
    /// The greatest and the least channel.
    max: Value,
    min: Value,
    chroma: Value,
}

impl Pixels {
    fn of(b: &mut Builder, x: Value) -> Result<Pixels> {
        let rgb = channels(b, x)?;
        let max = b.maximum(rgb[RED], rgb[GREEN])?;
        let min = b.minimum(rgb[RED], rgb[GREEN])?;
        let max = b.maximum(max, rgb[BLUE])?;
        let min = b.minimum(min, rgb[BLUE])?;
        Ok(Pixels {
            rgb,
            max,
            min,
            chroma: b.sub(max, min)?,
        })
    }

    /// In turns, from -1/6 to 5/6.
    fn hue(&self, b: &mut Builder) -> Result<Value> {
        let near_red = self.arc_near(b, RED)?;
        let near_green = self.arc_near(b, GREEN)?;
        let near_blue = self.arc_near(b, BLUE)?;

        let is_red = b.equal(self.rgb[RED], self.max)?;
        let is_green = b.equal(self.rgb[GREEN], self.max)?;
        let unless_red = b.select(is_green, near_green, near_blue)?;
        let arc = b.select(is_red, near_red, unless_red)?;

        let circle = b.mul(self.chroma, SECTORS)?;
        ratio(b, arc, circle)
    }

    /// The hue where `primary` is the greatest channel, on a circle each of whose sectors is as long as the chroma.
    fn arc_near(&self, b: &mut Builder, primary: usize) -> Result<Value> {
        let next = self.rgb[(primary + 1) % 3];
        let previous = self.rgb[(primary + 2) % 3];
        let offset = b.sub(next, previous)?;
        let arc_to_primary = b.mul(self.chroma, 2 * primary as i64)?;
        b.add(arc_to_primary, offset)
    }

    fn saturation(&self, b: &mut Builder) -> Result<Value> {
        ratio(b, self.chroma, self.max)
    }
}

/// The brightest and most saturated colour of a hue.
///
/// With the hue in sectors, each channel is `slope * |hue - centre| + height`, clamped to the range from zero to one.
fn pure_color(b: &mut Builder, hue: Value) -> Result<Value> {
    let dtype = b.dtype(hue);
    let centres = per_channel(b, [3.0, 2.0, 4.0], dtype);
    let slopes = per_channel(b, [1.0, -1.0, -1.0], dtype);
    let heights = per_channel(b, [-1.0, 2.0, 2.0], dtype);

    let sectors = b.mul(hue, SECTORS)?;
    let offsets = b.sub(sectors, centres)?;
    let distances = b.abs(offsets)?;
    let ramps = b.mul(distances, slopes)?;
    let ramps = b.add(ramps, heights)?;
    b.clamp(ramps, 0, 1)
}

fn per_channel(b: &mut Builder, rgb: [f32; 3], dtype: DType) -> Value {
    b.constant(Tensor::vector(rgb.to_vec()).cast(dtype))
}

pub fn rgb_to_hsv(b: &mut Builder, n: &Node) -> Result<Value> {
    let pixels = Pixels::of(b, n.input()?)?;
    let hue = pixels.hue(b)?;
    let is_negative = b.less(hue, 0)?;
    let turned = b.add(hue, 1)?;
    let hue = b.select(is_negative, turned, hue)?;

    let saturation = pixels.saturation(b)?;
    b.concat(&[hue, saturation, pixels.max], -1)
}

pub fn hsv_to_rgb(b: &mut Builder, n: &Node) -> Result<Value> {
    let [hue, saturation, value] = channels(b, n.input()?)?;
    let pure = pure_color(b, hue)?;
    let white = b.sub(1, saturation)?;
    let tint = b.mul(pure, saturation)?;
    let bright = b.add(tint, white)?;
    b.mul(bright, value)
}

/// Adjusts an image by a float32 amount, in float32.
pub fn adjust(
    b: &mut Builder,
    n: &Node,
    change: fn(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Value> {
    let [image, amount] = n.inputs()?;
    let x = b.cast(image, DType::F32)?;
    let y = change(b, x, amount)?;
    b.cast(y, b.dtype(image))
}

pub fn turn_hue(b: &mut Builder, x: Value, turns: Value) -> Result<Value> {
    let pixels = Pixels::of(b, x)?;
    let hue = pixels.hue(b)?;
    let hue = b.add(hue, turns)?;
    let whole_turns = b.floor(hue)?;
    let hue = b.sub(hue, whole_turns)?;

    let pure = pure_color(b, hue)?;
    let tint = b.mul(pure, pixels.chroma)?;
    b.add(tint, pixels.min)
}

/// With the hue and value fixed, each channel's distance from the greatest is in proportion to the saturation.
pub fn scale_saturation(b: &mut Builder, x: Value, factor: Value) -> Result<Value> {
    let pixels = Pixels::of(b, x)?;
    let old = pixels.saturation(b)?;
    let new = b.mul(old, factor)?;
    let new = b.clamp(new, 0, 1)?;
    let gain = ratio(b, new, old)?;

    let distances = b.sub(pixels.max, x)?;
    let distances = b.mul(distances, gain)?;
    b.sub(pixels.max, distances)
}

pub fn scale_contrast(b: &mut Builder, x: Value, factor: Value) -> Result<Value> {
    let spatial_axes = [-3, -2];
    let mean = b.reduce(Code::Mean, x, &spatial_axes, true)?;
    let deviations = b.sub(x, mean)?;
    let scaled = b.mul(deviations, factor)?;
    b.add(scaled, mean)
}
