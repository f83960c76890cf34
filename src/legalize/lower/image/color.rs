//! Colour spaces and adjustments. The last axis has the channels.

use crate::legalize::lower::prelude::*;

fn channels(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let last = b.int(-1);
    let parts = b.emit_several(Code::Split, &[last, x], attrs![NUM_SPLITS = 3])?;
    ensure!(
        b.dim(x, -1)
            .map(|depth| b.fact(depth).int())?
            .is_none_or(|depth| depth == 3),
        "it needs three channels"
    );
    Ok([parts[0], parts[1], parts[2]])
}

/// Zero where the divisor is not positive.
fn ratio(b: &mut Builder, x: Value, divisor: Value) -> Result<Value> {
    let (is_defined, quotient) = (b.greater(divisor, 0)?, b.div(x, divisor)?);
    b.select(is_defined, quotient, 0)
}

struct Pixels {
    rgb: [Value; 3],
    most: Value,
    least: Value,
    range: Value,
}

impl Pixels {
    fn of(b: &mut Builder, x: Value) -> Result<Pixels> {
        let rgb @ [red, green, blue] = channels(b, x)?;
        let (most, least) = (b.maximum(red, green)?, b.minimum(red, green)?);
        let (most, least) = (b.maximum(most, blue)?, b.minimum(least, blue)?);
        Ok(Pixels {
            rgb,
            most,
            least,
            range: b.sub(most, least)?,
        })
    }

    /// In turns, from -1/6 to 5/6.
    fn hue(&self, b: &mut Builder) -> Result<Value> {
        let mut around = |primary: usize| {
            let lean = b.sub(self.rgb[(primary + 1) % 3], self.rgb[(primary + 2) % 3])?;
            let start = b.mul(self.range, 2 * primary as i64)?;
            b.add(start, lean)
        };
        let [near_red, near_green, near_blue] = [around(0)?, around(1)?, around(2)?];
        let (is_red, is_green) = (
            b.equal(self.rgb[0], self.most)?,
            b.equal(self.rgb[1], self.most)?,
        );
        let otherwise = b.select(is_green, near_green, near_blue)?;
        let (arc, circle) = (
            b.select(is_red, near_red, otherwise)?,
            b.mul(self.range, 6)?,
        );
        ratio(b, arc, circle)
    }
}

/// The brightest and most saturated colour of a hue.
fn pure_color(b: &mut Builder, hue: Value) -> Result<Value> {
    let dtype = b.dtype(hue);
    let [centres, slopes, heights] = [[3f32, 2.0, 4.0], [1.0, -1.0, -1.0], [-1.0, 2.0, 2.0]]
        .map(|row| b.constant(Tensor::vector(row.to_vec()).cast(dtype)));
    let sixths = b.mul(hue, 6)?;
    let offsets = b.sub(sixths, centres)?;
    let distances = b.abs(offsets)?;
    let ramps = b.mul(distances, slopes)?;
    let ramps = b.add(ramps, heights)?;
    b.clamp(ramps, 0, 1)
}

pub fn rgb_to_hsv(b: &mut Builder, n: &Node) -> Result<Value> {
    let pixels = Pixels::of(b, n.input()?)?;
    let hue = pixels.hue(b)?;
    let (is_negative, turned) = (b.less(hue, 0)?, b.add(hue, 1)?);
    let parts = [
        b.select(is_negative, turned, hue)?,
        ratio(b, pixels.range, pixels.most)?,
        pixels.most,
    ];
    b.concat(&parts, -1)
}

pub fn hsv_to_rgb(b: &mut Builder, n: &Node) -> Result<Value> {
    let [hue, saturation, value] = channels(b, n.input()?)?;
    let (pure, white) = (pure_color(b, hue)?, b.sub(1, saturation)?);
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
    let tint = b.mul(pure, pixels.range)?;
    b.add(tint, pixels.least)
}

/// With the hue and value fixed, each channel's distance from the greatest is in proportion to the saturation.
pub fn scale_saturation(b: &mut Builder, x: Value, factor: Value) -> Result<Value> {
    let pixels = Pixels::of(b, x)?;
    let old = ratio(b, pixels.range, pixels.most)?;
    let new = b.mul(old, factor)?;
    let new = b.clamp(new, 0, 1)?;
    let (gain, distances) = (ratio(b, new, old)?, b.sub(pixels.most, x)?);
    let distances = b.mul(distances, gain)?;
    b.sub(pixels.most, distances)
}

pub fn scale_contrast(b: &mut Builder, x: Value, factor: Value) -> Result<Value> {
    let mean = b.reduce(Code::Mean, x, &[-3, -2], true)?;
    let deviations = b.sub(x, mean)?;
    let scaled = b.mul(deviations, factor)?;
    b.add(scaled, mean)
}
