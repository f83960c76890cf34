//! The filters of resampling: a pixel's weight as a function of its distance.

use crate::legalize::lower::prelude::*;
use std::f64::consts::PI;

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
        let x = b.abs(offsets)?;
        let weights = match self {
            Filter::Box => {
                // A pixel on the edge counts half.
                let slack = b.sub(0.5, x)?;
                let side = b.sign(slack)?;
                polynomial(b, side, &[0.5, 0.5])?
            }
            Filter::Triangle => b.sub(1, x)?,
            Filter::Gaussian => {
                let exponent = polynomial(b, x, &[-2.0, 0.0, 0.0])?;
                b.exp(exponent)?
            }
            Filter::KeysCubic => keys_cubic(b, x, -0.5)?,
            Filter::MitchellCubic => spline(
                b,
                x,
                [7.0 / 6.0, -2.0, 0.0, 8.0 / 9.0],
                [-7.0 / 18.0, 2.0, -10.0 / 3.0, 16.0 / 9.0],
            )?,
            Filter::Lanczos(radius) => {
                let (wave, window) = (sinc(b, x, PI)?, sinc(b, x, PI / radius)?);
                let (is_central, product) = (b.less_equal(x, 1e-3)?, b.mul(wave, window)?);
                b.select(is_central, 1, product)?
            }
        };
        let is_near = b.less(x, self.radius())?;
        b.select(is_near, weights, 0)
    }
}

/// For distances up to two. `slope` is that of the curve at one.
pub fn keys_cubic(b: &mut Builder, x: Value, slope: f64) -> Result<Value> {
    spline(
        b,
        x,
        [slope + 2.0, -slope - 3.0, 0.0, 1.0],
        [1.0, -5.0, 8.0, -4.0].map(|factor| factor * slope),
    )
}

fn spline(b: &mut Builder, x: Value, below_one: [f64; 4], from_one: [f64; 4]) -> Result<Value> {
    let (is_inner, inner, outer) = (
        b.less(x, 1)?,
        polynomial(b, x, &below_one)?,
        polynomial(b, x, &from_one)?,
    );
    b.select(is_inner, inner, outer)
}

/// The highest power comes first.
fn polynomial(b: &mut Builder, x: Value, coefficients: &[f64]) -> Result<Value> {
    coefficients[1..]
        .iter()
        .try_fold(b.scalar_like(x, coefficients[0]), |sum, &coefficient| {
            let product = b.mul(sum, x)?;
            b.add(product, coefficient)
        })
}

fn sinc(b: &mut Builder, x: Value, frequency: f64) -> Result<Value> {
    let angle = b.mul(x, frequency)?;
    let sine = b.apply(Code::Sin, &[angle])?;
    b.div(sine, angle)
}
