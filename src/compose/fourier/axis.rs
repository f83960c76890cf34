//! Fourier transforms of the last axis, at any length.
//!
//! TFLite's one kernel, RFFT2D, is real, forward, and for powers of two. A complex transform of such
//! a length is two real ones. Any other length takes the first of these methods that applies:
//!
//! - a product with the DFT matrix, if that is small;
//! - one step of Cooley and Tukey's method (1965), if the length has two small factors;
//! - Bluestein's method (1970), which turns the transform into a convolution, and computes that with
//!   the kernel at a power of two.
//!
//! The inverse transforms are rearrangements of the forward ones.

use crate::budget;
use crate::compose::prelude::*;
use crate::tensor::checked_len;
use std::f64::consts::{PI, TAU};

/// The matrices of a longer transform would pass 2 MiB.
const LONGEST_BY_MATRIX: i64 = 512;

/// The real and the imaginary part.
pub type Parts = [Value; 2];

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Kernel,
    Matrix {
        len: usize,
    },
    /// Two shorter transforms, whose lengths multiply to this one.
    Factors {
        rows: usize,
        columns: usize,
    },
    /// Serves every length, even one that is known only at run time.
    Convolution,
}

impl Method {
    /// The most even split into two lengths that matrices serve.
    fn factors_of(len: i64) -> Option<Method> {
        let rows = (2..=len.isqrt()).rfind(|factor| len % factor == 0)?;
        let columns = len / rows;
        if columns > LONGEST_BY_MATRIX {
            return None;
        }
        Some(Method::Factors {
            rows: rows as usize,
            columns: columns as usize,
        })
    }
}

/// The length of a transform. A longer signal is cropped to it.
#[derive(Clone, Copy)]
pub struct Length {
    /// An int32 scalar.
    extent: Value,
    method: Method,
}

/// How each frequency `k` relates to its mirror image, `length - k`.
struct Mirror {
    /// The lesser of the two, which is a bin of the half spectrum.
    bins: Value,
    /// `(length - k) - k`, which is negative in the upper half.
    gaps: Value,
}

impl Length {
    pub fn new(b: &Builder, extent: Value) -> Result<Length> {
        let method = match b.fact(extent).int() {
            Some(len @ ..0) => bail!("the length {len} is negative"),
            Some(0) => unsupported!("tf2lite cannot convert a transform of length 0"),
            Some(len @ 2..) if len.count_ones() == 1 => Method::Kernel,
            Some(len @ ..=LONGEST_BY_MATRIX) => Method::Matrix { len: len as usize },
            Some(len) => Method::factors_of(len).unwrap_or(Method::Convolution),
            None => Method::Convolution,
        };
        Ok(Length { extent, method })
    }

    pub fn suits_kernel(self) -> bool {
        self.method == Method::Kernel
    }

    pub fn is_one(self) -> bool {
        self.method == Method::Matrix { len: 1 }
    }

    /// How many frequencies determine the spectrum of a real signal.
    fn bin_count(self, b: &mut Builder) -> Result<Value> {
        let half = b.floor_div(self.extent, 2)?;
        b.add(half, 1)
    }

    fn mirror(self, b: &mut Builder) -> Result<Mirror> {
        let frequencies = b.iota(self.extent)?;
        let images = b.sub(self.extent, frequencies)?;
        let bins = b.minimum(frequencies, images)?;
        let gaps = b.sub(images, frequencies)?;
        Ok(Mirror { bins, gaps })
    }

    /// The least power of two that is at least twice this length.
    fn padded(self, b: &mut Builder) -> Result<Length> {
        /// Twice a higher power would not fit an int32.
        const MAX_EXPONENT: i64 = 29;

        let powers: Vec<_> = (0..=MAX_EXPONENT).map(|exponent| 1 << exponent).collect();
        let powers = b.ints(&powers);
        let is_enough = b.greater_equal(powers, self.extent)?;
        let candidates = b.select(is_enough, powers, 1i64 << MAX_EXPONENT)?;
        let least = b.reduce(Code::ReduceMin, candidates, &[0], false)?;
        Ok(Length {
            extent: b.mul(least, 2)?,
            method: Method::Kernel,
        })
    }
}

pub fn forward(b: &mut Builder, z: Parts, length: Length) -> Result<Parts> {
    match length.method {
        Method::Kernel => by_real_transforms(b, z, length),
        Method::Matrix { len } => {
            let z = crop_parts(b, z, length.extent)?;
            by_matrix(b, z, len)
        }
        Method::Factors { rows, columns } => {
            let z = crop_parts(b, z, length.extent)?;
            by_factors(b, z, rows, columns)
        }
        Method::Convolution => by_convolution(b, z, length),
    }
}

/// Swapping the parts before and after a transform reverses its direction.
pub fn inverse(b: &mut Builder, [real, imaginary]: Parts, length: Length) -> Result<Parts> {
    let [imaginary, real] = forward(b, [imaginary, real], length)?;
    let count = b.cast(length.extent, b.dtype(real))?;
    map_parts([real, imaginary], |part| b.div(part, count))
}

/// The forward transform of a real signal, without the frequencies that mirror others.
pub fn half_spectrum(b: &mut Builder, x: Value, length: Length) -> Result<Parts> {
    match length.method {
        Method::Kernel => {
            let spectrum = by_kernel(b, x, length)?;
            b.parts(spectrum)
        }
        Method::Matrix { len } => {
            let cropped = crop(b, x, length.extent)?;
            let matrix = dft_matrix(b, b.dtype(x), [len / 2 + 1, len], len)?;
            map_parts(matrix, |part| apply_matrix(b, cropped, part))
        }
        Method::Factors { .. } | Method::Convolution => {
            let zeros = b.fill_like(x, 0.0)?;
            let bin_count = length.bin_count(b)?;
            let spectrum = forward(b, [x, zeros], length)?;
            crop_parts(b, spectrum, bin_count)
        }
    }
}

/// The real signal that has a given half spectrum.
///
/// The Hartley transform follows from the half spectrum, and is its own inverse but for a factor.
pub fn real_inverse(b: &mut Builder, spectrum: Parts, length: Length) -> Result<Value> {
    let bin_count = length.bin_count(b)?;
    let [real, imaginary] = crop_parts(b, spectrum, bin_count)?;

    // A frequency that is its own mirror image is real, whatever the input says.
    let is_paired = paired_bins(b, bin_count, length)?;
    let mask = b.cast(is_paired, b.dtype(real))?;
    let imaginary = b.mul(imaginary, mask)?;

    let transformed = hartley(b, [real, imaginary], length)?;
    let spectrum = half_spectrum(b, transformed, length)?;
    let signal = hartley(b, spectrum, length)?;
    let count = b.cast(length.extent, b.dtype(real))?;
    b.div(signal, count)
}

/// Which bins differ from their mirror images: all but zero and half the length.
fn paired_bins(b: &mut Builder, bin_count: Value, length: Length) -> Result<Value> {
    let bins = b.iota(bin_count)?;
    let doubled = b.mul(bins, 2)?;
    let remainders = b.floor_mod(doubled, length.extent)?;
    b.cast(remainders, DType::Bool)
}

/// The real less the imaginary part of the whole spectrum, given its half.
fn hartley(b: &mut Builder, [real, imaginary]: Parts, length: Length) -> Result<Value> {
    let mirror = length.mirror(b)?;
    let bin_count = length.bin_count(b)?;
    let is_upper = b.less(mirror.gaps, 0)?;
    let upper_indices = b.add(mirror.bins, bin_count)?;

    // An upper frequency is a conjugate, so its imaginary part has the other sign.
    let lower = b.sub(real, imaginary)?;
    let upper = b.add(real, imaginary)?;
    let both = b.concat(&[lower, upper], -1)?;

    let indices = b.select(is_upper, upper_indices, mirror.bins)?;
    b.gather(both, indices, -1)
}

/// The half spectrum as a complex tensor. Each signal is taken as an image of one row, which the
/// kernel crops or pads with zeros.
pub fn by_kernel(b: &mut Builder, x: Value, length: Length) -> Result<Value> {
    let images = b.expand_dims(x, -2)?;
    let height = b.int(1);
    let lengths = b.vector(&[height, length.extent])?;
    let spectra = b.apply(Code::Rfft2d, &[images, lengths])?;
    b.squeeze(spectra, &[-2])
}

/// The transform is linear: that of `x + iy` is `X + iY`.
fn by_real_transforms(b: &mut Builder, [x, y]: Parts, length: Length) -> Result<Parts> {
    let [x_real, x_imaginary] = whole_spectrum(b, x, length)?;
    let [y_real, y_imaginary] = whole_spectrum(b, y, length)?;
    let real = b.sub(x_real, y_imaginary)?;
    let imaginary = b.add(x_imaginary, y_real)?;
    Ok([real, imaginary])
}

/// Of a real signal, whose upper frequencies are the conjugates of the lower ones.
fn whole_spectrum(b: &mut Builder, x: Value, length: Length) -> Result<Parts> {
    let mirror = length.mirror(b)?;
    let half = half_spectrum(b, x, length)?;
    let [real, imaginary] = map_parts(half, |part| b.gather(part, mirror.bins, -1))?;

    let gaps = b.cast(mirror.gaps, b.dtype(x))?;
    let signs = b.sign(gaps)?;
    let imaginary = b.mul(imaginary, signs)?;
    Ok([real, imaginary])
}

fn by_matrix(b: &mut Builder, z: Parts, len: usize) -> Result<Parts> {
    let matrix = dft_matrix(b, b.dtype(z[0]), [len, len], len)?;
    b.multiply_parts(z, matrix, apply_matrix)
}

/// The matrix `exp(-2πi row column / len)`.
pub fn dft_matrix(b: &mut Builder, dtype: DType, shape: [usize; 2], len: usize) -> Result<Parts> {
    // Both parts, and the period that they are picked from.
    let numbers = 2 * checked_len(&shape)? as u64 + len as u64;
    budget::admit_constants(numbers * size_of::<f64>() as u64, 0)?;

    let real = b.constant(wave_matrix(libm::cos, shape, len).cast(dtype));
    let imaginary = b.constant(wave_matrix(libm::sin, shape, len).cast(dtype));
    Ok([real, imaginary])
}

/// The matrix `wave(-2π row column / len)`.
fn wave_matrix(wave: fn(f64) -> f64, [rows, columns]: [usize; 2], len: usize) -> Tensor {
    let period: Vec<_> = (0..len)
        .map(|step| wave(-TAU * step as f64 / len as f64))
        .collect();

    let mut entries = Vec::with_capacity(rows * columns);
    for row in 0..rows {
        for column in 0..columns {
            entries.push(period[row * column % len]);
        }
    }
    Tensor::from_vec(&[rows, columns], entries)
}

pub fn apply_matrix(b: &mut Builder, x: Value, matrix: Value) -> Result<Value> {
    // Refuses an unknown rank.
    b.rank(x)?;
    b.emit(
        Code::FullyConnected,
        &[x, matrix],
        attrs![KEEP_NUM_DIMS = true],
    )
}

/// With the signal as a grid, transforms the columns, multiplies by the twiddle factors, and
/// transforms the rows.
fn by_factors(b: &mut Builder, z: Parts, rows: usize, columns: usize) -> Result<Parts> {
    let shape = b.shape(z[0])?;
    let twiddles = dft_matrix(b, b.dtype(z[0]), [columns, rows], rows * columns)?;
    let grid_shape = [-1, rows as i64, columns as i64];
    let grid = map_parts(z, |part| b.reshape_to(part, &grid_shape))?;

    let grid = transpose_grid(b, grid)?;
    let grid = by_matrix(b, grid, rows)?;
    let grid = multiply(b, grid, twiddles)?;

    let grid = transpose_grid(b, grid)?;
    let grid = by_matrix(b, grid, columns)?;

    // The frequencies count down the columns.
    let grid = transpose_grid(b, grid)?;
    map_parts(grid, |part| b.reshape(part, shape))
}

fn transpose_grid(b: &mut Builder, grid: Parts) -> Result<Parts> {
    map_parts(grid, |part| b.transpose(part, &[0, 2, 1]))
}

/// As `2jk = j² + k² - (k - j)²`, the transform is a convolution with a chirp, between two products
/// with the opposite chirp. Unlike a transform, a convolution may be padded at will.
fn by_convolution(b: &mut Builder, z: Parts, length: Length) -> Result<Parts> {
    let padded = length.padded(b)?;
    let dtype = b.dtype(z[0]);
    let positions = b.iota(length.extent)?;
    let circular_distances = padded.mirror(b)?.bins;
    let weights = chirp(b, positions, length, -PI, dtype)?;
    let filter = chirp(b, circular_distances, length, PI, dtype)?;

    let z = crop_parts(b, z, length.extent)?;
    let weighted = multiply(b, z, weights)?;
    let convolved = convolve_circularly(b, weighted, filter, padded)?;
    let convolved = crop_parts(b, convolved, length.extent)?;
    multiply(b, convolved, weights)
}

fn convolve_circularly(b: &mut Builder, z: Parts, filter: Parts, length: Length) -> Result<Parts> {
    let spectrum = forward(b, z, length)?;
    let response = forward(b, filter, length)?;
    let filtered = multiply(b, spectrum, response)?;
    inverse(b, filtered, length)
}

/// `exp(i half_turn k² / length)`.
fn chirp(b: &mut Builder, k: Value, length: Length, half_turn: f64, dtype: DType) -> Result<Parts> {
    // Whole turns are dropped in integers, where that is exact. What stays is within ±length.
    let k = b.cast(k, DType::I64)?;
    let len = b.cast(length.extent, DType::I64)?;
    let square = b.mul(k, k)?;
    let period = b.add(len, len)?;
    let shifted = b.add(square, len)?;
    let wrapped = b.floor_mod(shifted, period)?;
    let steps = b.sub(wrapped, len)?;

    let steps = b.cast(steps, dtype)?;
    let len = b.cast(len, dtype)?;
    let step = b.div(half_turn, len)?;
    let angle = b.mul(steps, step)?;
    b.rotation(angle)
}

pub fn map_parts(
    [real, imaginary]: Parts,
    mut change: impl FnMut(Value) -> Result<Value>,
) -> Result<Parts> {
    Ok([change(real)?, change(imaginary)?])
}

fn multiply(b: &mut Builder, x: Parts, y: Parts) -> Result<Parts> {
    b.multiply_parts(x, y, |b, x, y| b.mul(x, y))
}

fn crop_parts(b: &mut Builder, z: Parts, len: Value) -> Result<Parts> {
    map_parts(z, |part| crop(b, part, len))
}

/// `x[..., :len]`.
fn crop(b: &mut Builder, x: Value, len: Value) -> Result<Value> {
    let last_dim = b.ty(x).dims.as_ref().and_then(|dims| dims.last().copied());
    let wanted = b
        .fact(len)
        .elements()
        .and_then(|elements| *elements.first()?);
    if last_dim.is_some() && last_dim == wanted {
        return Ok(x);
    }

    let Some(rank @ 1..) = b.ty(x).rank() else {
        return truncate_unranked(b, x, len);
    };
    if let Some(len) = b.fact(len).int() {
        return b.narrow(x, rank - 1, 0, len);
    }

    // A size of -1 takes a whole axis.
    let mut sizes = vec![b.int(-1); rank - 1];
    sizes.push(len);
    let begin = b.ints(&vec![0; rank]);
    let sizes = b.vector(&sizes)?;
    b.apply(Code::Slice, &[x, begin, sizes])
}

/// `x[..., :len]`. The kernel gives an ellipsis at least one axis, so it is lent one.
fn truncate_unranked(b: &mut Builder, x: Value, len: Value) -> Result<Value> {
    let lent = b.expand_dims(x, 0)?;
    // The first entry of each bound belongs to the ellipsis.
    let zero = b.int(0);
    let begin = b.ints(&[0, 0]);
    let end = b.vector(&[zero, len])?;
    let strides = b.ints(&[1, 1]);
    let cut = b.emit(
        Code::StridedSlice,
        &[lent, begin, end, strides],
        attrs![ELLIPSIS_MASK = 1],
    )?;
    b.squeeze(cut, &[0])
}
