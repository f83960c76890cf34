//! Complex numbers and Fourier transforms.
//!
//! TFLite has next to no complex arithmetic, so the work is done on the real and imaginary parts. A
//! transform of several axes is a transform of each in turn.

mod fourier;

use super::prelude::*;
use fourier::{Length, Parts, map_parts};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Real", Code::Real),
        direct("Imag", Code::Imag),
        direct("ComplexAbs", Code::ComplexAbs),
        one("Complex", complex),
        one("Conj", |b, n| b.conjugate(n.input()?)),
        one("ConjugateTranspose", conjugate_transpose),
        one("Angle", angle),
        one("FFT BatchFFT", |b, n| fft(b, n, 1, fourier::forward)),
        one("FFT2D BatchFFT2D", |b, n| fft(b, n, 2, fourier::forward)),
        one("FFT3D BatchFFT3D", |b, n| fft(b, n, 3, fourier::forward)),
        one("IFFT BatchIFFT", |b, n| fft(b, n, 1, fourier::inverse)),
        one("IFFT2D BatchIFFT2D", |b, n| fft(b, n, 2, fourier::inverse)),
        one("IFFT3D BatchIFFT3D", |b, n| fft(b, n, 3, fourier::inverse)),
        one("RFFT", |b, n| rfft(b, n, 1)),
        one("RFFT2D", |b, n| rfft(b, n, 2)),
        one("RFFT3D", |b, n| rfft(b, n, 3)),
        one("IRFFT", |b, n| irfft(b, n, 1)),
        one("IRFFT2D", |b, n| irfft(b, n, 2)),
        one("IRFFT3D", |b, n| irfft(b, n, 3)),
    ]
}

fn complex(b: &mut Builder, n: &Node) -> Result<Value> {
    let [real, imaginary] = n.inputs()?;
    if b.ty(real).same_shape(b.ty(imaginary)) {
        return b.complex([real, imaginary]);
    }

    let real_shape = b.shape(real)?;
    let imaginary_shape = b.shape(imaginary)?;
    let shape = b.apply(Code::BroadcastArgs, &[real_shape, imaginary_shape])?;
    let real = b.broadcast_to(real, shape)?;
    let imaginary = b.broadcast_to(imaginary, shape)?;
    b.complex([real, imaginary])
}

fn conjugate_transpose(b: &mut Builder, n: &Node) -> Result<Value> {
    let transposed = b.apply(Code::Transpose, n.all_inputs())?;
    b.conjugate(transposed)
}

fn angle(b: &mut Builder, n: &Node) -> Result<Value> {
    let [real, imaginary] = b.parts(n.input()?)?;
    b.apply(Code::Atan2, &[imaginary, real])
}

/// A complex transform of the last axis.
type Transform = fn(&mut Builder, Parts, Length) -> Result<Parts>;

/// Transforms the last `axis_count` axes, at the lengths that they have.
fn fft(b: &mut Builder, n: &Node, axis_count: i64, transform: Transform) -> Result<Value> {
    let [real, imaginary] = b.parts(n.input()?)?;

    let mut lengths = Vec::new();
    for axis in -axis_count..0 {
        let extent = b.dim(real, axis)?;
        lengths.push(Length::new(b, extent)?);
    }

    let transformed = along_axes(b, [real, imaginary], &lengths, -1, transform)?;
    b.complex(transformed)
}

/// Only the transform of the last axis is real.
fn rfft(b: &mut Builder, n: &Node, axis_count: usize) -> Result<Value> {
    let [x, fft_length] = n.inputs()?;
    let lengths = RealLengths::of(b, fft_length, axis_count)?;

    if lengths.last.suits_kernel() {
        match lengths.outer[..] {
            [] => return fourier::by_kernel(b, x, lengths.last),
            [height] if height.suits_kernel() || height.is_one() => {
                return b.apply(Code::Rfft2d, &[x, fft_length]);
            }
            _ => {}
        }
    }

    let rows = fourier::half_spectrum(b, x, lengths.last)?;
    let spectrum = along_axes(b, rows, &lengths.outer, -2, fourier::forward)?;
    b.complex(spectrum)
}

fn irfft(b: &mut Builder, n: &Node, axis_count: usize) -> Result<Value> {
    let [spectrum, fft_length] = n.inputs()?;
    let lengths = RealLengths::of(b, fft_length, axis_count)?;

    let spectrum = b.parts(spectrum)?;
    let rows = along_axes(b, spectrum, &lengths.outer, -2, fourier::inverse)?;
    fourier::real_inverse(b, rows, lengths.last)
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
