//! Fourier transforms of the last axis, at any length. TFLite's one kernel is real, forward, and for powers of two.

use crate::legalize::lower::prelude::*;
use std::f64::consts::{PI, TAU};

/// The matrices of a longer transform would pass 2 MiB.
const LONGEST_BY_MATRIX: i64 = 512;

/// The real and the imaginary part.
pub type Parts = [Value; 2];

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Kernel,
    Matrix(usize),
    /// Two shorter transforms, whose lengths multiply to this one.
    Factors([usize; 2]),
    /// Serves every length, even one that only the run tells.
    Convolution,
}

/// A longer signal is cropped to it.
#[derive(Clone, Copy)]
pub struct Length {
    /// An int32 scalar.
    extent: Value,
    method: Method,
}

impl Length {
    pub fn new(b: &Builder, extent: Value) -> Result<Length> {
        let method = match b.fact(extent).int() {
            Some(len @ ..0) => bail!("the length {len} is negative"),
            Some(0) => unsupported!("tf2lite cannot convert a transform of length 0"),
            Some(len @ 2..) if len.count_ones() == 1 => Method::Kernel,
            Some(len @ ..=LONGEST_BY_MATRIX) => Method::Matrix(len as usize),
            len => len
                .and_then(factors)
                .map_or(Method::Convolution, Method::Factors),
        };
        Ok(Length { extent, method })
    }

    pub fn suits_kernel(self) -> bool {
        self.method == Method::Kernel
    }

    pub fn is_one(self) -> bool {
        self.method == Method::Matrix(1)
    }

    /// How many frequencies determine the spectrum of a real signal.
    fn bins(self, b: &mut Builder) -> Result<Value> {
        let half = b.floor_div(self.extent, 2)?;
        b.add(half, 1)
    }

    /// For each place `k`: the lesser of `k` and `length - k`, and by how much the second exceeds the first.
    fn mirrored_places(self, b: &mut Builder) -> Result<[Value; 2]> {
        let places = b.iota(self.extent)?;
        let opposite = b.sub(self.extent, places)?;
        Ok([b.minimum(places, opposite)?, b.sub(opposite, places)?])
    }
}

/// The most even split into two lengths that matrices serve.
fn factors(len: i64) -> Option<[usize; 2]> {
    let lesser = (2..=len.isqrt()).rfind(|factor| len % factor == 0)?;
    (len / lesser <= LONGEST_BY_MATRIX).then_some([lesser as usize, (len / lesser) as usize])
}

pub fn each(z: Parts, mut change: impl FnMut(Value) -> Result<Value>) -> Result<Parts> {
    Ok([change(z[0])?, change(z[1])?])
}

fn times(b: &mut Builder, x: Parts, y: Parts) -> Result<Parts> {
    b.multiply_parts(x, y, |b, x, y| b.mul(x, y))
}

/// `x[..., :len]`.
fn crop(b: &mut Builder, x: Value, len: Value) -> Result<Value> {
    let own = b.ty(x).dims.as_ref().and_then(|dims| dims.last().copied());
    let wanted = b
        .fact(len)
        .elements()
        .and_then(|elements| *elements.first()?);
    if own.is_some() && own == wanted {
        return Ok(x);
    }
    if let (Some(rank @ 1..), Some(len)) = (b.ty(x).rank(), b.fact(len).int()) {
        return b.narrow(x, rank - 1, 0, len);
    }
    let zero = b.int(0);
    let operands = [x, b.ints(&[0, 0]), b.vector(&[zero, len])?, b.ints(&[1, 1])];
    b.emit(Code::StridedSlice, &operands, attrs![ELLIPSIS_MASK = 1])
}

/// Transforms each signal as an image of one row, which the kernel crops or pads with zeros.
pub fn by_kernel(b: &mut Builder, x: Value, length: Length) -> Result<Value> {
    let (rows, height) = (b.expand_dims(x, -2)?, b.int(1));
    let lengths = b.vector(&[height, length.extent])?;
    let spectra = b.apply(Code::Rfft2d, &[rows, lengths])?;
    b.squeeze(spectra, &[-2])
}

/// The parts of the matrix `exp(-2πi row column / len)`.
fn matrix(b: &mut Builder, dtype: DType, [rows, columns]: [usize; 2], len: usize) -> Parts {
    [libm::cos, libm::sin].map(|part| {
        let turn: Vec<_> = (0..len)
            .map(|step| part(-TAU * step as f64 / len as f64))
            .collect();
        let entries =
            (0..rows * columns).map(|index| turn[index / columns * (index % columns) % len]);
        b.constant(Tensor::from_vec(&[rows, columns], entries.collect()).cast(dtype))
    })
}

fn apply_matrix(b: &mut Builder, x: Value, matrix: Value) -> Result<Value> {
    b.rank(x)?;
    b.emit(
        Code::FullyConnected,
        &[x, matrix],
        attrs![KEEP_NUM_DIMS = true],
    )
}

/// Of a real signal.
pub fn half_spectrum(b: &mut Builder, x: Value, length: Length) -> Result<Parts> {
    match length.method {
        Method::Kernel => by_kernel(b, x, length).and_then(|spectrum| b.parts(spectrum)),
        Method::Matrix(len) => {
            let (x, matrix) = (
                crop(b, x, length.extent)?,
                matrix(b, b.dtype(x), [len / 2 + 1, len], len),
            );
            each(matrix, |part| apply_matrix(b, x, part))
        }
        Method::Factors(_) | Method::Convolution => {
            let (zeros, bins) = (b.fill_like(x, 0.0)?, length.bins(b)?);
            each(forward(b, [x, zeros], length)?, |part| crop(b, part, bins))
        }
    }
}

/// Of a real signal, whose upper frequencies are the conjugates of the lower ones.
fn whole_spectrum(b: &mut Builder, x: Value, length: Length) -> Result<Parts> {
    let [sources, lead] = length.mirrored_places(b)?;
    let [real, imaginary] = each(half_spectrum(b, x, length)?, |part| {
        b.gather(part, sources, -1)
    })?;
    let lead = b.cast(lead, b.dtype(x))?;
    let signs = b.sign(lead)?;
    Ok([real, b.mul(imaginary, signs)?])
}

pub fn forward(b: &mut Builder, z: Parts, length: Length) -> Result<Parts> {
    match length.method {
        Method::Kernel => {
            let (of_real, of_imaginary) = (
                whole_spectrum(b, z[0], length)?,
                whole_spectrum(b, z[1], length)?,
            );
            Ok([
                b.sub(of_real[0], of_imaginary[1])?,
                b.add(of_real[1], of_imaginary[0])?,
            ])
        }
        Method::Matrix(len) => {
            each(z, |part| crop(b, part, length.extent)).and_then(|z| by_matrix(b, z, len))
        }
        Method::Factors(factors) => {
            each(z, |part| crop(b, part, length.extent)).and_then(|z| by_factors(b, z, factors))
        }
        Method::Convolution => by_convolution(b, z, length),
    }
}

fn by_matrix(b: &mut Builder, z: Parts, len: usize) -> Result<Parts> {
    let matrix = matrix(b, b.dtype(z[0]), [len, len], len);
    b.multiply_parts(z, matrix, apply_matrix)
}

/// One step of Cooley and Tukey's method: with the signal as a grid, transforms the columns and then the rows.
fn by_factors(b: &mut Builder, z: Parts, [rows, columns]: [usize; 2]) -> Result<Parts> {
    let flip = |b: &mut Builder, z| each(z, |part| b.transpose(part, &[0, 2, 1]));
    let (shape, twiddles) = (
        b.shape(z[0])?,
        matrix(b, b.dtype(z[0]), [columns, rows], rows * columns),
    );
    let grid = each(z, |part| {
        b.reshape_to(part, &[-1, rows as i64, columns as i64])
    })?;
    let by_column = flip(b, grid).and_then(|z| by_matrix(b, z, rows))?;
    let turned = times(b, by_column, twiddles)?;
    let by_row = flip(b, turned).and_then(|z| by_matrix(b, z, columns))?;
    each(flip(b, by_row)?, |part| b.reshape(part, shape))
}

/// Swapping the parts before and after a transform reverses its direction.
pub fn inverse(b: &mut Builder, [real, imaginary]: Parts, length: Length) -> Result<Parts> {
    let [imaginary, real] = forward(b, [imaginary, real], length)?;
    let count = b.cast(length.extent, b.dtype(real))?;
    each([real, imaginary], |part| b.div(part, count))
}

/// The Hartley transform follows from the half spectrum, and is its own inverse but for a factor.
pub fn real_inverse(b: &mut Builder, spectrum: Parts, length: Length) -> Result<Value> {
    let bins = length.bins(b)?;
    let [real, imaginary] = each(spectrum, |part| crop(b, part, bins))?;
    // A frequency that is its own mirror image is real, whatever the input says.
    let places = b.iota(bins)?;
    let doubled = b.mul(places, 2)?;
    let offset = b.floor_mod(doubled, length.extent)?;
    let is_paired = b.cast(offset, DType::Bool)?;
    let mask = b.cast(is_paired, b.dtype(real))?;
    let imaginary = b.mul(imaginary, mask)?;
    let transformed = hartley(b, [real, imaginary], length)?;
    let spectrum = half_spectrum(b, transformed, length)?;
    let (signal, count) = (
        hartley(b, spectrum, length)?,
        b.cast(length.extent, b.dtype(real))?,
    );
    b.div(signal, count)
}

/// The real less the imaginary part of the whole spectrum, given its half.
fn hartley(b: &mut Builder, [real, imaginary]: Parts, length: Length) -> Result<Value> {
    let ([mirrored, lead], bins) = (length.mirrored_places(b)?, length.bins(b)?);
    let (is_upper, shifted) = (b.less(lead, 0)?, b.add(mirrored, bins)?);
    let halves = [b.sub(real, imaginary)?, b.add(real, imaginary)?];
    let (pool, sources) = (
        b.concat(&halves, -1)?,
        b.select(is_upper, shifted, mirrored)?,
    );
    b.gather(pool, sources, -1)
}

/// Bluestein's method: as `2jk = j² + k² - (k - j)²`, the transform is a convolution, which may be padded at will.
fn by_convolution(b: &mut Builder, z: Parts, length: Length) -> Result<Parts> {
    let (padded, dtype) = (padded_length(b, length)?, b.dtype(z[0]));
    let (places, [distances, _]) = (b.iota(length.extent)?, padded.mirrored_places(b)?);
    let (weights, filter) = (
        chirp(b, places, length, -PI, dtype)?,
        chirp(b, distances, length, PI, dtype)?,
    );
    let z = each(z, |part| crop(b, part, length.extent))?;
    let weighted = times(b, z, weights)?;
    let (spectrum, response) = (forward(b, weighted, padded)?, forward(b, filter, padded)?);
    let filtered = times(b, spectrum, response)?;
    let convolved = each(inverse(b, filtered, padded)?, |part| {
        crop(b, part, length.extent)
    })?;
    times(b, convolved, weights)
}

/// The least power of two that is at least twice the length.
fn padded_length(b: &mut Builder, length: Length) -> Result<Length> {
    let powers = b.ints(&(0..30).map(|bit| 1 << bit).collect::<Vec<_>>());
    let is_enough = b.greater_equal(powers, length.extent)?;
    let candidates = b.select(is_enough, powers, 1i64 << 29)?;
    let least = b.reduce(Code::ReduceMin, candidates, &[0], false)?;
    Ok(Length {
        extent: b.mul(least, 2)?,
        method: Method::Kernel,
    })
}

/// `exp(i half_turn k² / length)`. Whole turns are dropped in integers, where that is exact.
fn chirp(b: &mut Builder, k: Value, length: Length, half_turn: f64, dtype: DType) -> Result<Parts> {
    let (k, len) = (b.cast(k, DType::I64)?, b.cast(length.extent, DType::I64)?);
    let (square, period) = (b.mul(k, k)?, b.add(len, len)?);
    let raised = b.add(square, len)?;
    let wrapped = b.floor_mod(raised, period)?;
    let steps = b.sub(wrapped, len)?;
    let (steps, len) = (b.cast(steps, dtype)?, b.cast(len, dtype)?);
    let step = b.div(half_turn, len)?;
    let angle = b.mul(steps, step)?;
    b.rotation(angle)
}
