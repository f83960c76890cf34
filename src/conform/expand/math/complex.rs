//! Complex arithmetic on pairs of floats.

use crate::conform::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, C64, F32, F64};
use anyhow::Result;

type Parts = [Value; 2];

fn part_dtype(complex: DType) -> DType {
    if complex == C64 { F32 } else { F64 }
}

pub fn expand(b: &mut Builder, op: &Op, dtype: DType) -> Replacement {
    use Code::*;
    let row = ops::row(op.code)?;
    let moves_whole = dtype == C64 && row.dtypes.contains(&DType::I64);
    let copies =
        matches!(row.class, Class::View | Class::Move) || matches!(op.code, Select | SelectV2);
    let result = match (op.code, &op.inputs[..]) {
        (Add | Sub | Neg, _) => on_halves(b, op, part_dtype(dtype))?,
        (Square, &[x]) => b.mul(x, x)?,
        (Pow, &[x, y]) => power(b, x, y)?,
        (Rsqrt, &[x]) => b.sqrt(x).and_then(|root| b.div(1.0, root))?,
        (SquaredDifference, &[x, y]) => {
            let difference = b.sub(x, y)?;
            let conjugate = b.conjugate(difference)?;
            b.mul(difference, conjugate)?
        }
        (Equal | NotEqual, _) => {
            let [reals, imaginaries] = on_parts(b, op)?[0];
            if op.code == Equal {
                b.and(reals, imaginaries)?
            } else {
                b.or(reals, imaginaries)?
            }
        }
        _ if is_linear(op.code) || (copies && !moves_whole) => {
            return on_parts(b, op)?
                .into_iter()
                .map(|parts| b.complex(parts))
                .collect::<Result<_>>()
                .map(Some);
        }
        _ => match arithmetic(b, op)? {
            Some(parts) => b.complex(parts)?,
            None => return Ok(None),
        },
    };
    Ok(Some(vec![result]))
}

fn is_linear(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        Sum | Mean | Cumsum | ScatterNd | UnsortedSegmentSum | MatrixDiag | MatrixSetDiag | Pad
    )
}

/// Runs an elementwise op on both halves of each element, along a last axis that BITCAST adds and removes.
pub fn on_halves(b: &mut Builder, op: &Op, half: DType) -> Result<Value> {
    let inputs: Vec<_> = op
        .inputs
        .iter()
        .map(|&x| b.bitcast(x, half))
        .collect::<Result<_>>()?;
    let halves = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.bitcast(halves, b.dtype(op.output()))
}

/// Runs an op on the real and on the imaginary parts of its data, and pairs the results.
fn on_parts(b: &mut Builder, op: &Op) -> Result<Vec<Parts>> {
    let data = ops::row(op.code)?.data_operands(&Site::of(b, op));
    let mut run = |part| {
        let mut inputs = op.inputs.clone();
        for &operand in &data {
            inputs[operand] = b.apply(part, &[inputs[operand]])?;
        }
        b.emit_several(op.code, &inputs, op.attrs.clone())
    };
    Ok(run(Code::Real)?
        .into_iter()
        .zip(run(Code::Imag)?)
        .map(Parts::from)
        .collect())
}

fn arithmetic(b: &mut Builder, op: &Op) -> Result<Option<Parts>> {
    Ok(Some(match (op.code, &op.inputs[..]) {
        (Code::Mul | Code::BatchMatmul | Code::FullyConnected, &[x, y]) => {
            let (x, y) = (b.parts(x)?, b.parts(y)?);
            b.multiply_parts(x, y, |b, x, y| b.emit(op.code, &[x, y], op.attrs.clone()))?
        }
        (Code::Div, &[x, y]) => divide(b, x, y)?,
        (Code::Exp, &[z]) => {
            let [real, imaginary] = b.parts(z)?;
            let (size, [cosine, sine]) = (b.exp(real)?, b.rotation(imaginary)?);
            [b.mul(size, cosine)?, b.mul(size, sine)?]
        }
        (Code::Log, &[z]) => polar(b, z).and_then(|[size, angle]| Ok([b.log(size)?, angle]))?,
        (Code::Sqrt, &[z]) => {
            let [size, angle] = polar(b, z)?;
            let (root, half) = (b.sqrt(size)?, b.mul(angle, 0.5)?);
            let [cosine, sine] = b.rotation(half)?;
            [b.mul(root, cosine)?, b.mul(root, sine)?]
        }
        (Code::Sign, &[z]) => {
            let ([real, imaginary], size) = (b.parts(z)?, b.apply(Code::ComplexAbs, &[z])?);
            let is_zero = b.equal(size, 0.0)?;
            let divisor = b.select(is_zero, 1.0, size)?;
            [b.div(real, divisor)?, b.div(imaginary, divisor)?]
        }
        _ => return Ok(None),
    }))
}

/// `exp(y log(x))`, except at zero, which has no logarithm.
fn power(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let (log, is_zero, is_empty_product) = (b.log(x)?, b.equal(x, 0.0)?, b.equal(y, 0.0)?);
    let exponent = b.mul(y, log)?;
    let (power, of_zero) = (b.exp(exponent)?, b.cast(is_empty_product, b.dtype(x))?);
    b.select(is_zero, of_zero, power)
}

/// The magnitude and the angle.
fn polar(b: &mut Builder, z: Value) -> Result<[Value; 2]> {
    let [real, imaginary] = b.parts(z)?;
    Ok([
        b.apply(Code::ComplexAbs, &[z])?,
        b.apply(Code::Atan2, &[imaginary, real])?,
    ])
}

/// Divides by the magnitude twice, since its square may overflow or vanish.
fn divide(b: &mut Builder, x: Value, y: Value) -> Result<Parts> {
    let (x, [real, imaginary], size) = (b.parts(x)?, b.parts(y)?, b.apply(Code::ComplexAbs, &[y])?);
    let negated = b.neg(imaginary)?;
    let direction = [b.div(real, size)?, b.div(negated, size)?];
    let [real, imaginary] = b.multiply_parts(x, direction, |b, x, y| b.mul(x, y))?;
    Ok([b.div(real, size)?, b.div(imaginary, size)?])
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
