//! Steers around [`Quirk::LongRowSumsOverflow`](crate::kernels::Quirk). With one more axis at the end, which is not reduced,
//! XNNPACK takes another kernel.

use crate::ir::{Dim, Op, Value};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::KEEP_DIMS;
use anyhow::Result;

/// With AVX2 it is right up to 8,192. Other processors have vectors half as wide.
const MOST_ROW_ELEMENTS: i64 = 4096;

/// `None` unless `op` is a sum or a mean whose rows may be too long.
pub fn with_last_axis(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let (Code::Sum | Code::Mean, &[x, axes]) = (op.code, &op.inputs[..]) else {
        return Ok(None);
    };
    let (Some(dims), Some(axes)) = (b.ty(x).dims.clone(), b.fact(axes).ints()) else {
        return Ok(None);
    };
    let axes = axes
        .iter()
        .map(|&axis| Ok(axis_index(axis, dims.len())? as i64));
    let axes = axes.collect::<Result<Vec<_>>>()?;

    let last_axes = (0..dims.len())
        .rev()
        .take_while(|&axis| axes.contains(&(axis as i64)));
    let row: Vec<_> = last_axes.map(|axis| dims[axis]).collect();
    if Dim::product(&row)
        .value()
        .is_some_and(|len| len <= MOST_ROW_ELEMENTS)
    {
        return Ok(None);
    }

    let columns = b.expand_dims(x, dims.len() as i64)?;
    let reduced = b.reduce(op.code, columns, &axes, op.attrs.get(KEEP_DIMS))?;
    let last = b.rank(reduced)? as i64 - 1;
    b.squeeze(reduced, &[last]).map(Some)
}
