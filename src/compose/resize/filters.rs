//! The filters of resampling: a pixel's weight as a function of its distance.

use crate::compose::prelude::*;
use std::f64::consts::PI;

/// The usual slope for [`keys_cubic`].
pub const CATMULL_ROM_SLOPE: f64 = -0.5;

/// Up to this distance a Lanczos filter is taken to be one, since its formula divides by the distance.
const LANCZOS_CENTRE: f64 = 1e-3;

#[derive(Clone, Copy)]
pub enum Filter {
    Box,
    Triangle,
    Gaussian,
    KeysCubic,
    MitchellCubic,
    Lanczos(f64),
}

impl Filter {
    pub fn named(name: &str) -> Result<Filter> {
        Ok(match name.to_lowercase().as_str() {
            "box" => Filter::Box,
            "triangle" => Filter::Triangle,
            "gaussian" => Filter::Gaussian,
            "keyscubic" => Filter::KeysCubic,
            "mitchellcubic" => Filter::MitchellCubic,
            "lanczos1" => Filter::Lanczos(1.0),
            "lanczos3" => Filter::Lanczos(3.0),
            "lanczos5" => Filter::Lanczos(5.0),
            _ => bail!("'{name}' is not a kind of sampling kernel"),
        })
    }

    /// No weight lies beyond it.
    pub fn radius(self) -> f64 {
        match self {
            Filter::Box | Filter::Triangle => 1.0,
            Filter::Gaussian => 1.5,
            Filter::KeysCubic | Filter::MitchellCubic => 2.0,
            Filter::Lanczos(radius) => radius,
        }
    }

    pub fn weigh(self, b: &mut Builder, offsets: Value) -> Result<Value> {
        let distances = b.abs(offsets)?;
        let weights = match self {
            Filter::Box => box_weights(b, distances)?,
            Filter::Triangle => b.sub(1, distances)?,
            Filter::Gaussian => gaussian(b, distances)?,
            Filter::KeysCubic => keys_cubic(b, distances, CATMULL_ROM_SLOPE)?,
            Filter::MitchellCubic => mitchell_cubic(b, distances)?,
            Filter::Lanczos(radius) => lanczos(b, distances, radius)?,
        };
        let is_near = b.less(distances, self.radius())?;
        b.select(is_near, weights, 0)
    }
}

/// One within half a pixel, and zero beyond. A pixel on the edge counts half.
fn box_weights(b: &mut Builder, x: Value) -> Result<Value> {
    let slack = b.sub(0.5, x)?;
    let side = b.sign(slack)?;
    polynomial(b, side, &[0.5, 0.5])
}

/// With a standard deviation of half a pixel.
fn gaussian(b: &mut Builder, x: Value) -> Result<Value> {
    let exponent = polynomial(b, x, &[-2.0, 0.0, 0.0])?;
    b.exp(exponent)
}

/// For distances up to two. `slope` is that of the curve at one.
///
/// From Keys, "Cubic convolution interpolation for digital image processing".
pub fn keys_cubic(b: &mut Builder, x: Value, slope: f64) -> Result<Value> {
    let below_one = [slope + 2.0, -slope - 3.0, 0.0, 1.0];
    let from_one = [slope, -5.0 * slope, 8.0 * slope, -4.0 * slope];
    spline(b, x, below_one, from_one)
}

/// From Mitchell and Netravali, "Reconstruction filters in computer graphics", with B = C = 1/3.
fn mitchell_cubic(b: &mut Builder, x: Value) -> Result<Value> {
    let below_one = [7.0 / 6.0, -2.0, 0.0, 8.0 / 9.0];
    let from_one = [-7.0 / 18.0, 2.0, -10.0 / 3.0, 16.0 / 9.0];
    spline(b, x, below_one, from_one)
}

fn lanczos(b: &mut Builder, x: Value, radius: f64) -> Result<Value> {
    let wave = sinc(b, x, PI)?;
    let window = sinc(b, x, PI / radius)?;
    let is_central = b.less_equal(x, LANCZOS_CENTRE)?;
    let product = b.mul(wave, window)?;
    b.select(is_central, 1, product)
}

/// Two cubics, given by their coefficients, that meet at one.
fn spline(b: &mut Builder, x: Value, below_one: [f64; 4], from_one: [f64; 4]) -> Result<Value> {
    let is_inner = b.less(x, 1)?;
    let inner = polynomial(b, x, &below_one)?;
    let outer = polynomial(b, x, &from_one)?;
    b.select(is_inner, inner, outer)
}

/// By Horner's rule. The highest power comes first.
fn polynomial(b: &mut Builder, x: Value, coefficients: &[f64]) -> Result<Value> {
    let mut sum = b.scalar_like(x, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        let product = b.mul(sum, x)?;
        sum = b.add(product, coefficient)?;
    }
    Ok(sum)
}

fn sinc(b: &mut Builder, x: Value, frequency: f64) -> Result<Value> {
    let angle = b.mul(x, frequency)?;
    let sine = b.apply(Code::Sin, &[angle])?;
    b.div(sine, angle)
}
