//! Random numbers.

mod stateless;

use super::prelude::*;
use crate::ir::Attrs;
use crate::schema::keys::OUT_TYPE;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let drawn = vec![
        one("RandomUniform", uniform),
        one("RandomStandardNormal", |b, n| {
            let samples = b.emit(Code::RandomStandardNormal, &[n.input()?], seeds(n)?)?;
            b.cast(samples, n.attr("dtype")?)
        }),
        one("RandomUniformInt", uniform_integers),
        one("TruncatedNormal", truncated_normal),
        one("Multinomial", |b, n| {
            let attrs = seeds(n)?.with(OUT_TYPE, n.attr_or("output_dtype", DType::I64)?);
            b.emit(Code::Multinomial, n.all_inputs(), attrs)
        }),
        one("RandomShuffle", shuffle),
    ];
    [drawn, stateless::rows()].concat()
}

fn seeds(n: &Node) -> Result<Attrs> {
    Ok(attrs![
        SEED = n.attr_or("seed", 0)?,
        SEED2 = n.attr_or("seed2", 0)?
    ])
}

fn uniform(b: &mut Builder, n: &Node) -> Result<Value> {
    let (samples, dtype) = (
        b.emit(Code::RandomUniform, &[n.input()?], seeds(n)?)?,
        n.attr("dtype")?,
    );
    // A plain cast to a short float could round up to 1, which the range excludes.
    let steps = match dtype {
        DType::F16 => 1024.0,
        DType::BF16 => 128.0,
        _ => return b.cast(samples, dtype),
    };
    let scaled = b.mul(samples, steps)?;
    let step = b.floor(scaled)?;
    let samples = b.div(step, steps)?;
    b.cast(samples, dtype)
}

/// Joins three samples into 63 random bits, since one float has too few for a wide range.
fn uniform_integers(b: &mut Builder, n: &Node) -> Result<Value> {
    const BITS: i64 = 21;
    let [shape, low, high] = n.inputs()?;
    let (dtype, parts) = (b.dtype(low), [b.narrow_indices(shape)?, b.ints(&[3])]);
    let shape = b.concat(&parts, 0)?;
    let samples = b.emit(Code::RandomUniform, &[shape], seeds(n)?)?;
    let scaled = b.mul(samples, 1i64 << BITS)?;
    let (digits, weights) = (
        b.cast(scaled, DType::I64)?,
        b.constant(Tensor::vector(vec![1i64, 1 << BITS, 1 << (2 * BITS)])),
    );
    let terms = b.mul(digits, weights)?;
    let (low, high) = (b.cast(low, DType::I64)?, b.cast(high, DType::I64)?);
    let (bits, span) = (b.reduce(Code::Sum, terms, &[-1], false)?, b.sub(high, low)?);
    let offset = b.floor_mod(bits, span)?;
    let result = b.add(low, offset)?;
    b.cast(result, dtype)
}

/// The quantiles of uniform samples from the probabilities that lie within two standard deviations.
fn truncated_normal(b: &mut Builder, n: &Node) -> Result<Value> {
    let inside = libm::erf(std::f64::consts::SQRT_2);
    let samples = b.emit(Code::RandomUniform, &[n.input()?], seeds(n)?)?;
    let scaled = b.mul(samples, inside)?;
    let probabilities = b.add(scaled, (1.0 - inside) / 2.0)?;
    let quantiles = b.apply(Code::Ndtri, &[probabilities])?;
    b.cast(quantiles, n.attr("dtype")?)
}

/// Sorts the rows by random keys.
fn shuffle(b: &mut Builder, n: &Node) -> Result<Value> {
    let (x, seeds) = (n.input()?, seeds(n)?);
    if b.rank(x)? == 0 {
        return Ok(x);
    }
    let rows = b.dim(x, 0)?;
    let keys = b
        .vector(&[rows])
        .and_then(|shape| b.emit(Code::RandomUniform, &[shape], seeds))?;
    let order = b.emit_several(Code::TopkV2, &[keys, rows], attrs![])?[1];
    b.gather(x, order, 0)
}
