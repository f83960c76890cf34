//! Random numbers.
//!
//! TFLite draws only float32 samples, uniform or normal. The other dtypes and distributions are
//! made from those.

mod philox;
mod sampling;
mod stateless;

use super::prelude::*;
use crate::ir::Attrs;
use crate::schema::keys::OUT_TYPE;

const F16_MANTISSA_BITS: u32 = 10;
const BF16_MANTISSA_BITS: u32 = 7;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let stateful = vec![
        one("RandomUniform", uniform),
        one("RandomStandardNormal", standard_normal),
        one("RandomUniformInt", uniform_integers),
        one("TruncatedNormal", truncated_normal),
        one("Multinomial", multinomial),
        one("RandomShuffle", shuffle),
    ];
    [stateful, stateless::rows(), sampling::rows()].concat()
}

fn seeds(n: &Node) -> Result<Attrs> {
    Ok(attrs![
        SEED = n.attr_or("seed", 0)?,
        SEED2 = n.attr_or("seed2", 0)?
    ])
}

fn uniform(b: &mut Builder, n: &Node) -> Result<Value> {
    let samples = b.emit(Code::RandomUniform, &[n.input()?], seeds(n)?)?;
    let dtype = n.attr("dtype")?;

    // A plain cast to a short float could round up to 1, which the range excludes.
    let samples = match dtype {
        DType::F16 => round_down(b, samples, F16_MANTISSA_BITS)?,
        DType::BF16 => round_down(b, samples, BF16_MANTISSA_BITS)?,
        _ => samples,
    };
    b.cast(samples, dtype)
}

/// Keeps the first `bits` binary digits after the point.
fn round_down(b: &mut Builder, x: Value, bits: u32) -> Result<Value> {
    let scale = 1i64 << bits;
    let scaled = b.mul(x, scale)?;
    let whole = b.floor(scaled)?;
    b.div(whole, scale)
}

fn standard_normal(b: &mut Builder, n: &Node) -> Result<Value> {
    let samples = b.emit(Code::RandomStandardNormal, &[n.input()?], seeds(n)?)?;
    b.cast(samples, n.attr("dtype")?)
}

/// Joins three samples into 63 random bits, since one float has too few for a wide range.
fn uniform_integers(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, low, high] = n.inputs()?;
    let dtype = b.dtype(low);
    let bit_fields = random_bit_fields(b, n, shape)?;

    let low = b.cast(low, DType::I64)?;
    let high = b.cast(high, DType::I64)?;
    let bits = b.reduce(Code::Sum, bit_fields, &[-1], false)?;
    let span = b.sub(high, low)?;
    let offset = b.floor_mod(bits, span)?;
    let samples = b.add(low, offset)?;
    b.cast(samples, dtype)
}

/// An int64 tensor of `shape` and a last axis, along which each element is random in bits of its own.
fn random_bit_fields(b: &mut Builder, n: &Node, shape: Value) -> Result<Value> {
    const FIELDS: i64 = 3;
    const BITS_PER_FIELD: i64 = 21;

    let shape = b.narrow_indices(shape)?;
    let last_axis = b.ints(&[FIELDS]);
    let shape = b.concat(&[shape, last_axis], 0)?;
    let samples = b.emit(Code::RandomUniform, &[shape], seeds(n)?)?;

    let scaled = b.mul(samples, 1i64 << BITS_PER_FIELD)?;
    let fields = b.cast(scaled, DType::I64)?;
    let shifts = (0..FIELDS).map(|field| 1i64 << (field * BITS_PER_FIELD));
    let shifts = b.constant(Tensor::vector(shifts.collect()));
    b.mul(fields, shifts)
}

/// Inverse transform sampling, from the probabilities that lie within two standard deviations.
fn truncated_normal(b: &mut Builder, n: &Node) -> Result<Value> {
    let mass_inside = libm::erf(std::f64::consts::SQRT_2);
    let mass_below = (1.0 - mass_inside) / 2.0;

    let samples = b.emit(Code::RandomUniform, &[n.input()?], seeds(n)?)?;
    let scaled = b.mul(samples, mass_inside)?;
    let probabilities = b.add(scaled, mass_below)?;
    let quantiles = b.apply(Code::Ndtri, &[probabilities])?;
    b.cast(quantiles, n.attr("dtype")?)
}

fn multinomial(b: &mut Builder, n: &Node) -> Result<Value> {
    let options = seeds(n)?.with(OUT_TYPE, n.attr_or("output_dtype", DType::I64)?);
    b.emit(Code::Multinomial, n.all_inputs(), options)
}

/// Sorts the rows by random keys.
fn shuffle(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let seeds = seeds(n)?;
    if b.rank(x)? == 0 {
        return Ok(x);
    }

    let row_count = b.dim(x, 0)?;
    let shape = b.vector(&[row_count])?;
    let keys = b.emit(Code::RandomUniform, &[shape], seeds)?;
    let order = super::search::descending_order(b, keys, row_count)?;
    b.gather(x, order, 0)
}
