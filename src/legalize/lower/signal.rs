//! Complex numbers and Fourier transforms.

mod fourier;

use super::prelude::*;
use fourier::{Length, Parts};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Real", Code::Real),
        direct("Imag", Code::Imag),
        direct("ComplexAbs", Code::ComplexAbs),
        one("Complex", complex),
        one("Conj", |b, n| b.conjugate(n.input()?)),
        one("ConjugateTranspose", |b, n| {
            b.apply(Code::Transpose, n.all_inputs())
                .and_then(|z| b.conjugate(z))
        }),
        one("Angle", |b, n| {
            b.parts(n.input()?)
                .and_then(|[real, imaginary]| b.apply(Code::Atan2, &[imaginary, real]))
        }),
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

/// Of the last axis.
type Transform = fn(&mut Builder, Parts, Length) -> Result<Parts>;

fn complex(b: &mut Builder, n: &Node) -> Result<Value> {
    let mut parts = n.inputs()?;
    if !b.ty(parts[0]).same_shape(b.ty(parts[1])) {
        let shapes = [b.shape(parts[0])?, b.shape(parts[1])?];
        let shape = b.apply(Code::BroadcastArgs, &shapes)?;
        parts = [
            b.broadcast_to(parts[0], shape)?,
            b.broadcast_to(parts[1], shape)?,
        ];
    }
    b.complex(parts)
}

/// Transforms one axis per length. They are the last ones, apart from `skipped` more.
fn along_axes(
    b: &mut Builder,
    z: Parts,
    lengths: &[Length],
    skipped: usize,
    transform: Transform,
) -> Result<Parts> {
    lengths
        .iter()
        .rev()
        .zip(skipped..)
        .try_fold(z, |z, (&length, from_end)| {
            if from_end == 0 {
                return transform(b, z, length);
            }
            let rank = b.rank(z[0])?;
            let axis = axis_index(-1 - from_end as i64, rank)?;
            let moved = fourier::each(z, |part| b.move_axis(part, axis, rank - 1))?;
            fourier::each(transform(b, moved, length)?, |part| {
                b.move_axis(part, rank - 1, axis)
            })
        })
}

fn fft(b: &mut Builder, n: &Node, axes: i64, transform: Transform) -> Result<Value> {
    let z = b.parts(n.input()?)?;
    let lengths =
        (-axes..0).map(|axis| b.dim(z[0], axis).and_then(|extent| Length::new(b, extent)));
    let lengths: Vec<_> = lengths.collect::<Result<_>>()?;
    let transformed = along_axes(b, z, &lengths, 0, transform)?;
    b.complex(transformed)
}

/// Those of the outer axes, and that of the last.
fn given_lengths(b: &mut Builder, lengths: Value, axes: usize) -> Result<(Vec<Length>, Length)> {
    ensure!(
        b.ty(lengths).count().is_none_or(|count| count == axes),
        "it needs {axes} lengths"
    );
    let mut length = |entry| {
        b.element(lengths, entry as i64)
            .and_then(|extent| Length::new(b, extent))
    };
    Ok((
        (0..axes - 1).map(&mut length).collect::<Result<_>>()?,
        length(axes - 1)?,
    ))
}

fn rfft(b: &mut Builder, n: &Node, axes: usize) -> Result<Value> {
    let [x, lengths] = n.inputs()?;
    let (outer, last) = given_lengths(b, lengths, axes)?;
    match outer[..] {
        [] if last.suits_kernel() => return fourier::by_kernel(b, x, last),
        [height] if last.suits_kernel() && (height.suits_kernel() || height.is_one()) => {
            return b.apply(Code::Rfft2d, &[x, lengths]);
        }
        _ => {}
    }
    let rows = fourier::half_spectrum(b, x, last)?;
    let spectrum = along_axes(b, rows, &outer, 1, fourier::forward)?;
    b.complex(spectrum)
}

fn irfft(b: &mut Builder, n: &Node, axes: usize) -> Result<Value> {
    let [spectrum, lengths] = n.inputs()?;
    let ((outer, last), spectrum) = (given_lengths(b, lengths, axes)?, b.parts(spectrum)?);
    let rows = along_axes(b, spectrum, &outer, 1, fourier::inverse)?;
    fourier::real_inverse(b, rows, last)
}
