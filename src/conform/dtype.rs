//! Runs an op in a dtype that its kernel has.
//!
//! The data is converted to a stand-in, the op runs on that, and the results are converted back. A wider stand-in is
//! exact. So is an integer of the same size, for an op that only copies bits or wraps around. A narrower one may lose
//! precision, and is recorded so that the user can be asked.

use super::{Loss, Replacement};
use crate::ir::{Op, Value};
use crate::ops::{self, Builder, Class, Row, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, *};
use anyhow::{Result, bail};

/// The operand of PADV2 that it pads with.
const PAD_FILLER: usize = 2;

/// Turns a value into one of the given dtype.
type Conversion = fn(&mut Builder, Value, DType) -> Result<Value>;

/// A computed index is cast: no tensor is large enough for a valid one to overflow.
pub fn narrow_indices(b: &mut Builder, op: &Op, operand: usize) -> Replacement {
    let mut inputs = op.inputs.clone();
    inputs[operand] = checked_cast(b, inputs[operand], I32)?;
    b.emit_several(op.code, &inputs, op.attrs.clone()).map(Some)
}

/// A cast that refuses to cut a constant down to int32.
fn checked_cast(b: &mut Builder, x: Value, dtype: DType) -> Result<Value> {
    if dtype == I32
        && let Some(values) = b.fact(x).ints()
        && let Some(value) = values.iter().find(|&&value| i32::try_from(value).is_err())
    {
        bail!("{value} does not fit the 32 bits that TFLite has for it");
    }
    b.cast(x, dtype)
}

/// The dtypes that hold every value of `dtype`, cheapest first.
fn wider(dtype: DType) -> &'static [DType] {
    match dtype {
        Bool => &[U8, I32, F32],
        I8 | U8 | I16 | U16 => &[I32, F32],
        I32 | U32 => &[I64],
        F16 | BF16 => &[F32],
        _ => &[],
    }
}

fn narrower(dtype: DType) -> Option<DType> {
    match dtype {
        F64 => Some(F32),
        I64 => Some(I32),
        _ => None,
    }
}

/// Whether the op gives the same bits when its data is read as an integer of the same size.
fn ignores_meaning(row: &Row, dtype: DType) -> bool {
    use Code::*;
    let copies = matches!(row.class, Class::View | Class::Move)
        || matches!(
            row.code,
            Pad | Padv2 | Select | SelectV2 | MatrixDiag | SpaceToBatchNd
        );
    let wraps = matches!(
        row.code,
        Add | Sub | Mul | Neg | Equal | NotEqual | Sum | ReduceProd | Cumsum
    );
    copies || (wraps && dtype.is_integer())
}

/// Tries a wider dtype, then one of the same size, and last a narrower one, which is recorded as a loss.
pub fn compute_in_another(
    b: &mut Builder,
    op: &Op,
    dtype: DType,
    losses: &mut Vec<Loss>,
) -> Replacement {
    let row = ops::row(op.code)?;
    let is_taken = |candidate: &DType| row.dtypes.contains(candidate);

    if dtype == U32 && is_taken(&I32) && ignores_meaning(row, dtype) {
        // The casts wrap, and int32 is cheaper than int64 and runs on older runtimes.
        return compute_in(b, op, I32, |b, x, dtype| b.cast(x, dtype)).map(Some);
    }
    if let Some(stand_in) = wider(dtype).iter().copied().find(is_taken) {
        return compute_in(b, op, stand_in, checked_cast).map(Some);
    }

    let same_size = [U8, I16, I32, I64]
        .into_iter()
        .filter(is_taken)
        .find(|integer| integer.size() == dtype.size());
    if let Some(stand_in) = same_size
        && ignores_meaning(row, dtype)
    {
        return compute_in(b, op, stand_in, |b, x, dtype| b.bitcast(x, dtype)).map(Some);
    }

    let Some(stand_in) = narrower(dtype).filter(is_taken) else {
        return Ok(None);
    };
    losses.push(Loss {
        origin: op.origin.clone(),
        reason: format!(
            "is computed in {stand_in}: TFLite's {} kernel has no {dtype}",
            op.code
        ),
    });
    compute_in(b, op, stand_in, checked_cast).map(Some)
}

/// Converts the data to `stand_in`, runs the op, and converts the results back.
pub fn compute_in(
    b: &mut Builder,
    op: &Op,
    stand_in: DType,
    convert: Conversion,
) -> Result<Vec<Value>> {
    let mut operands = ops::row(op.code)?.data_operands(&Site::of(b, op));
    if op.code == Code::Padv2 {
        // The filler comes after the amounts, so the row's range of data operands cannot include it.
        operands.push(PAD_FILLER);
    }

    let mut inputs = op.inputs.clone();
    for operand in operands {
        inputs[operand] = convert(b, inputs[operand], stand_in)?;
    }

    let mut results = b.emit_several(op.code, &inputs, op.attrs.clone())?;
    for (result, &old) in results.iter_mut().zip(&op.outputs) {
        *result = convert(b, *result, b.dtype(old))?;
    }
    Ok(results)
}
