//! Complex arithmetic on pairs of floats.
//!
//! An op that treats both parts alike runs once on a bitcast view, or once for each part. The others take their
//! operands apart, apply the usual formula, and join the result again.

use crate::conform::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, C64, F32, F64};
use anyhow::Result;

/// The real and the imaginary part.
type Parts = [Value; 2];

struct Polar {
    magnitude: Value,
    angle: Value,
}

fn part_dtype(complex: DType) -> DType {
    if complex == C64 { F32 } else { F64 }
}

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Replacement {
    use Code::*;
    if runs_on_parts(op.code, dtype)? {
        let mut results = Vec::new();
        for parts in on_parts(b, op)? {
            results.push(b.complex(parts)?);
        }
        return Ok(Some(results));
    }

    let result = match (op.code, &op.inputs[..]) {
        (Add | Sub | Neg, _) => on_halves(b, op, part_dtype(dtype))?,
        (Square, &[x]) => b.mul(x, x)?,
        (Pow, &[x, y]) => power(b, x, y)?,
        (Rsqrt, &[x]) => {
            let root = b.sqrt(x)?;
            b.div(1.0, root)?
        }
        (SquaredDifference, &[x, y]) => {
            let difference = b.sub(x, y)?;
            let conjugate = b.conjugate(difference)?;
            b.mul(difference, conjugate)?
        }
        (Equal, _) => {
            let [reals, imaginaries] = on_parts(b, op)?[0];
            b.and(reals, imaginaries)?
        }
        (NotEqual, _) => {
            let [reals, imaginaries] = on_parts(b, op)?[0];
            b.or(reals, imaginaries)?
        }
        _ => match result_parts(b, op)? {
            Some(parts) => b.complex(parts)?,
            None => return Ok(None),
        },
    };
    Ok(Some(vec![result]))
}

/// Whether the op is best run once for each part: it is linear, or it only copies elements.
fn runs_on_parts(code: Code, dtype: DType) -> Result<bool> {
    use Code::*;
    let row = ops::row(code)?;
    let is_linear = matches!(
        code,
        Sum | Mean | Cumsum | ScatterNd | UnsortedSegmentSum | MatrixDiag | MatrixSetDiag | Pad
    );
    let copies =
        matches!(row.class, Class::View | Class::Move) || matches!(code, Select | SelectV2);
    // The general remedy moves a complex64 in one piece, as an int64.
    let moves_whole = dtype == C64 && row.dtypes.contains(&DType::I64);
    Ok(is_linear || (copies && !moves_whole))
}

/// Runs an elementwise op on both halves of each element, along a last axis that BITCAST adds and removes.
pub fn on_halves(b: &mut Builder, op: &Op, half: DType) -> Result<Value> {
    let mut inputs = op.inputs.clone();
    for input in &mut inputs {
        *input = b.bitcast(*input, half)?;
    }
    let halves = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.bitcast(halves, b.dtype(op.output()))
}

/// Runs an op on the real and on the imaginary parts of its data, and pairs the results.
fn on_parts(b: &mut Builder, op: &Op) -> Result<Vec<Parts>> {
    let reals = on_part(b, op, Code::Real)?;
    let imaginaries = on_part(b, op, Code::Imag)?;
    let pairs = reals.into_iter().zip(imaginaries);
    Ok(pairs.map(Parts::from).collect())
}

/// `part` is REAL or IMAG.
fn on_part(b: &mut Builder, op: &Op, part: Code) -> Result<Vec<Value>> {
    let mut inputs = op.inputs.clone();
    for operand in ops::row(op.code)?.data_operands(&Site::of(b, op)) {
        inputs[operand] = b.apply(part, &[inputs[operand]])?;
    }
    b.emit_several(op.code, &inputs, op.attrs.clone())
}

/// The ops that mix the parts.
fn result_parts(b: &mut Builder, op: &Op) -> Result<Option<Parts>> {
    let parts = match (op.code, &op.inputs[..]) {
        (Code::Mul | Code::BatchMatmul | Code::FullyConnected, &[x, y]) => {
            let x = b.parts(x)?;
            let y = b.parts(y)?;
            b.multiply_parts(x, y, |b, x, y| b.emit(op.code, &[x, y], op.attrs.clone()))?
        }
        (Code::Div, &[x, y]) => divide(b, x, y)?,
        (Code::Exp, &[z]) => exp(b, z)?,
        (Code::Log, &[z]) => log(b, z)?,
        (Code::Sqrt, &[z]) => sqrt(b, z)?,
        (Code::Sign, &[z]) => sign(b, z)?,
        _ => return Ok(None),
    };
    Ok(Some(parts))
}

fn exp(b: &mut Builder, z: Value) -> Result<Parts> {
    let [real, angle] = b.parts(z)?;
    let magnitude = b.exp(real)?;
    from_polar(b, Polar { magnitude, angle })
}

fn log(b: &mut Builder, z: Value) -> Result<Parts> {
    let polar = to_polar(b, z)?;
    Ok([b.log(polar.magnitude)?, polar.angle])
}

fn sqrt(b: &mut Builder, z: Value) -> Result<Parts> {
    let polar = to_polar(b, z)?;
    let magnitude = b.sqrt(polar.magnitude)?;
    let angle = b.mul(polar.angle, 0.5)?;
    from_polar(b, Polar { magnitude, angle })
}

/// `z / |z|`, and zero at zero.
fn sign(b: &mut Builder, z: Value) -> Result<Parts> {
    let [real, imaginary] = b.parts(z)?;
    let magnitude = b.apply(Code::ComplexAbs, &[z])?;
    let is_zero = b.equal(magnitude, 0.0)?;
    let divisor = b.select(is_zero, 1.0, magnitude)?;
    Ok([b.div(real, divisor)?, b.div(imaginary, divisor)?])
}

/// `exp(y log(x))`, except at zero, which has no logarithm.
fn power(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let log = b.log(x)?;
    let base_is_zero = b.equal(x, 0.0)?;
    let exponent_is_zero = b.equal(y, 0.0)?;

    let scaled = b.mul(y, log)?;
    let power = b.exp(scaled)?;
    let power_of_zero = b.cast(exponent_is_zero, b.dtype(x))?;
    b.select(base_is_zero, power_of_zero, power)
}

fn to_polar(b: &mut Builder, z: Value) -> Result<Polar> {
    let [real, imaginary] = b.parts(z)?;
    let magnitude = b.apply(Code::ComplexAbs, &[z])?;
    let angle = b.apply(Code::Atan2, &[imaginary, real])?;
    Ok(Polar { magnitude, angle })
}

fn from_polar(b: &mut Builder, polar: Polar) -> Result<Parts> {
    let [cosine, sine] = b.rotation(polar.angle)?;
    let real = b.mul(polar.magnitude, cosine)?;
    let imaginary = b.mul(polar.magnitude, sine)?;
    Ok([real, imaginary])
}

/// Divides by the magnitude twice, since its square may overflow or vanish.
fn divide(b: &mut Builder, x: Value, y: Value) -> Result<Parts> {
    let dividend = b.parts(x)?;
    let [real, imaginary] = b.parts(y)?;
    let magnitude = b.apply(Code::ComplexAbs, &[y])?;
    let negated = b.neg(imaginary)?;
    let unit_conjugate = [b.div(real, magnitude)?, b.div(negated, magnitude)?];

    let [real, imaginary] = b.multiply_parts(dividend, unit_conjugate, |b, x, y| b.mul(x, y))?;
    Ok([b.div(real, magnitude)?, b.div(imaginary, magnitude)?])
}

/// To or from complex128.
pub fn cast(b: &mut Builder, x: Value, to: DType) -> Result<Value> {
    if !to.is_complex() {
        let real = b.apply(Code::Real, &[x])?;
        return b.cast(real, to);
    }
    if !b.dtype(x).is_complex() {
        let real = b.cast(x, part_dtype(to))?;
        let imaginary = b.fill_like(real, 0.0)?;
        return b.complex([real, imaginary]);
    }

    let pairs = b.bitcast(x, part_dtype(b.dtype(x)))?;
    let pairs = b.cast(pairs, part_dtype(to))?;
    b.bitcast(pairs, to)
}
