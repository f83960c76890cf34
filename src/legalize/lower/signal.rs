//! Complex numbers and Fourier transforms.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Real", Code::Real),
        direct("Imag", Code::Imag),
        direct("ComplexAbs", Code::ComplexAbs),
        direct("RFFT2D", Code::Rfft2d),
        one("RFFT", rfft),
    ]
}

/// Transforms each signal as an image of one row.
fn rfft(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, length] = n.inputs()?;
    let (rows, height) = (b.expand_dims(x, -2)?, b.ints(&[1]));
    let lengths = b.concat(&[height, length], 0)?;
    let spectra = b.apply(Code::Rfft2d, &[rows, lengths])?;
    b.squeeze(spectra, &[-2])
}
