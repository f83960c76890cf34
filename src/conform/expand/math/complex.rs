//! Complex numbers as pairs of floats along a last axis, which BITCAST adds and removes.

use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType::{self, C64, F32, F64};
use crate::tensor::Tensor;
use anyhow::Result;
use std::f64::consts::TAU;

/// The matrix of a longer transform would pass 16 MiB.
const LONGEST_BY_PRODUCT: usize = 2048;

fn part_dtype(complex: DType) -> DType {
    if complex == C64 { F32 } else { F64 }
}

pub fn expand(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    Ok(Some(match (op.code, &op.inputs[..]) {
        (Code::Add | Code::Sub | Code::Neg, &[x, ..]) => on_halves(b, op, part_dtype(b.dtype(x)))?,
        (Code::Square, &[x]) => b.mul(x, x)?,
        _ => return Ok(None),
    }))
}

/// Runs an elementwise op on both halves of each element.
pub fn on_halves(b: &mut Builder, op: &Op, half: DType) -> Result<Value> {
    let inputs: Vec<_> = op.inputs.iter().map(|&x| b.bitcast(x, half)).collect::<Result<_>>()?;
    let halves = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.bitcast(halves, b.dtype(op.output()))
}

/// To or from complex128.
pub fn cast(b: &mut Builder, x: Value, to: DType) -> Result<Value> {
    if !to.is_complex() {
        let real = b.apply(Code::Real, &[x])?;
        return b.cast(real, to);
    }
    let pairs = if b.dtype(x).is_complex() {
        let pairs = b.bitcast(x, part_dtype(b.dtype(x)))?;
        b.cast(pairs, part_dtype(to))?
    } else {
        let real = b.cast(x, part_dtype(to))?;
        let imaginary = b.fill_like(real, 0.0)?;
        b.pack(&[real, imaginary], -1)?
    };
    b.bitcast(pairs, to)
}

/// A transform of single rows, whose length is no power of two, as a product with its matrix.
pub fn fourier_by_product(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let x = op.inputs[0];
    let Some(&[1, length]) = b.fact(op.inputs[1]).ints().as_deref() else { return Ok(None) };
    let (dims, len) = (b.dims(x)?, length as usize);
    let (height, width) = (dims[dims.len() - 2], dims[dims.len() - 1]);
    if len > LONGEST_BY_PRODUCT || !height.is(1) || width.value().is_some_and(|width| width < length) {
        return Ok(None);
    }
    let bins = len / 2 + 1;
    let factor = |index: usize| {
        let (sin, cos) = libm::sincos(-TAU * (index / bins * (index % bins) % len) as f64 / len as f64);
        [cos as f32, sin as f32]
    };
    let matrix = b.constant(Tensor::from_vec(&[len, 2 * bins], (0..len * bins).flat_map(factor).collect()));
    let cropped = b.narrow(x, dims.len() - 1, 0, length)?;
    let product = b.apply(Code::BatchMatmul, &[cropped, matrix])?;
    let mut extents = b.dim_values(x)?;
    extents.splice(dims.len() - 1.., [b.int(bins as i64), b.int(2)]);
    let pairs = b.reshape_by(product, &extents)?;
    b.bitcast(pairs, C64).map(Some)
}
