//! Runs an op in a dtype that its kernel has.

use super::Replacement;
use crate::ir::{Op, Value};
use crate::ops::{self, Builder, Site};
use crate::tensor::DType::{self, *};
use anyhow::{Result, ensure};

/// A computed index is cast: no tensor is large enough for a valid one to overflow.
pub fn narrow_indices(b: &mut Builder, op: &Op, operand: usize) -> Replacement {
    let mut inputs = op.inputs.clone();
    inputs[operand] = checked_cast(b, inputs[operand], I32)?;
    b.emit_several(op.code, &inputs, op.attrs.clone()).map(Some)
}

fn checked_cast(b: &mut Builder, x: Value, dtype: DType) -> Result<Value> {
    let too_large = b.fact(x).ints().into_iter().flatten().find(|&value| dtype == I32 && i32::try_from(value).is_err());
    ensure!(too_large.is_none(), "{} does not fit the 32 bits that TFLite has for it", too_large.unwrap_or(0));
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

pub fn compute_in_another(
    b: &mut Builder,
    op: &Op,
    dtype: DType,
    warnings: &mut Vec<std::string::String>,
) -> Replacement {
    let row = ops::row(op.code)?;
    let exact = wider(dtype).iter().copied().find(|wider| row.dtypes.contains(wider));
    let Some(stand_in) = exact.or(narrower(dtype).filter(|narrower| row.dtypes.contains(narrower))) else {
        return Ok(None);
    };
    if exact.is_none() {
        warnings.push(format!("{} is computed in {stand_in}: TFLite's {} kernel has no {dtype}", op.origin, op.code));
    }
    let mut inputs = op.inputs.clone();
    for operand in row.data_operands(&Site::of(b, op)) {
        inputs[operand] = checked_cast(b, inputs[operand], stand_in)?;
    }
    let results = b.emit_several(op.code, &inputs, op.attrs.clone())?;
    results
        .into_iter()
        .zip(&op.outputs)
        .map(|(result, &old)| b.cast(result, b.dtype(old)))
        .collect::<Result<_>>()
        .map(Some)
}
