//! Complex numbers and Fourier transforms.

use super::prelude::*;
use crate::compose::fourier;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Real", Code::Real),
        direct("Imag", Code::Imag),
        direct("ComplexAbs", Code::ComplexAbs),
        one("Complex", complex),
        one("Conj", |b, n| b.conjugate(n.input()?)),
        one("ConjugateTranspose", conjugate_transpose),
        one("Angle", angle),
        one("FFT BatchFFT", |b, n| {
            fourier::complex(b, n.input()?, 1, fourier::forward)
        }),
        one("FFT2D BatchFFT2D", |b, n| {
            fourier::complex(b, n.input()?, 2, fourier::forward)
        }),
        one("FFT3D BatchFFT3D", |b, n| {
            fourier::complex(b, n.input()?, 3, fourier::forward)
        }),
        one("IFFT BatchIFFT", |b, n| {
            fourier::complex(b, n.input()?, 1, fourier::inverse)
        }),
        one("IFFT2D BatchIFFT2D", |b, n| {
            fourier::complex(b, n.input()?, 2, fourier::inverse)
        }),
        one("IFFT3D BatchIFFT3D", |b, n| {
            fourier::complex(b, n.input()?, 3, fourier::inverse)
        }),
        one("RFFT", |b, n| fourier::real(b, n.inputs()?, 1)),
        one("RFFT2D", |b, n| fourier::real(b, n.inputs()?, 2)),
        one("RFFT3D", |b, n| fourier::real(b, n.inputs()?, 3)),
        one("IRFFT", |b, n| fourier::real_inverse(b, n.inputs()?, 1)),
        one("IRFFT2D", |b, n| fourier::real_inverse(b, n.inputs()?, 2)),
        one("IRFFT3D", |b, n| fourier::real_inverse(b, n.inputs()?, 3)),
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
