//! Fourier transforms.
//!
//! TFLite has next to no complex arithmetic, so the work is done on the real and imaginary parts. A transform of several axes
//! is a transform of each in turn.

mod axis;
mod products;

pub use axis::{forward, inverse};
pub use products::half_spectrum_by_products;

use super::prelude::*;
use axis::{Length, Parts, map_parts};

/// A complex transform of the last axis.
type Transform = fn(&mut Builder, Parts, Length) -> Result<Parts>;

/// Transforms the last `axis_count` axes, at the lengths that they have.
pub fn complex(b: &mut Builder, z: Value, axis_count: i64, transform: Transform) -> Result<Value> {
    let [real, imaginary] = b.parts(z)?;

    let mut lengths = Vec::new();
    for axis in -axis_count..0 {
        let extent = b.dim(real, axis)?;
        lengths.push(Length::new(b, extent)?);
    }

    let transformed = along_axes(b, [real, imaginary], &lengths, -1, transform)?;
    b.complex(transformed)
}

/// Only the transform of the last axis is real.
pub fn real(b: &mut Builder, [x, fft_length]: [Value; 2], axis_count: usize) -> Result<Value> {
    let lengths = RealLengths::of(b, fft_length, axis_count)?;

    if lengths.last.suits_kernel() {
        match lengths.outer[..] {
            [] => return axis::by_kernel(b, x, lengths.last),
            [height] if height.suits_kernel() || height.is_one() => {
                return b.apply(Code::Rfft2d, &[x, fft_length]);
            }
            _ => {}
        }
    }

    let rows = axis::half_spectrum(b, x, lengths.last)?;
    let spectrum = along_axes(b, rows, &lengths.outer, -2, axis::forward)?;
    b.complex(spectrum)
}

pub fn real_inverse(
    b: &mut Builder,
    [spectrum, fft_length]: [Value; 2],
    axis_count: usize,
) -> Result<Value> {
    let lengths = RealLengths::of(b, fft_length, axis_count)?;

    let spectrum = b.parts(spectrum)?;
    let rows = along_axes(b, spectrum, &lengths.outer, -2, axis::inverse)?;
    axis::real_inverse(b, rows, lengths.last)
}

/// The `fft_length` operand of a real transform.
struct RealLengths {
    outer: Vec<Length>,
    last: Length,
}

impl RealLengths {
    fn of(b: &mut Builder, fft_length: Value, axis_count: usize) -> Result<Self> {
        let given = b.ty(fft_length).count();
        ensure!(
            given.is_none_or(|given| given == axis_count),
            "it needs {axis_count} lengths"
        );

        let mut outer = Vec::new();
        for entry in 0..axis_count as i64 {
            let extent = b.element(fft_length, entry)?;
            outer.push(Length::new(b, extent)?);
        }
        let last = outer.remove(axis_count - 1);
        Ok(RealLengths { outer, last })
    }
}

/// Transforms a run of axes, one per length. It ends at `last_axis`, which is negative.
fn along_axes(
    b: &mut Builder,
    mut z: Parts,
    lengths: &[Length],
    last_axis: i64,
    transform: Transform,
) -> Result<Parts> {
    let mut axis = last_axis;
    for &length in lengths.iter().rev() {
        z = along_axis(b, z, length, axis, transform)?;
        axis -= 1;
    }
    Ok(z)
}

fn along_axis(
    b: &mut Builder,
    z: Parts,
    length: Length,
    axis: i64,
    transform: Transform,
) -> Result<Parts> {
    if axis == -1 {
        return transform(b, z, length);
    }

    let rank = b.rank(z[0])?;
    let axis = axis_index(axis, rank)?;
    let moved = map_parts(z, |part| b.move_axis(part, axis, rank - 1))?;
    let transformed = transform(b, moved, length)?;
    map_parts(transformed, |part| b.move_axis(part, rank - 1, axis))
}
