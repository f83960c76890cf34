//! Runs an op on fewer axes, by merging neighbours that it treats alike.

use super::Replacement;
use crate::ir::{Dim, Op, Value};
use crate::ops::{self, Builder, Class};
use anyhow::Result;

pub fn reduce_rank(b: &mut Builder, op: &Op, most: usize) -> Replacement {
    if ops::row(op.code)?.class != Class::Elementwise {
        return Ok(None);
    }
    Ok(Some(vec![match with_merged_axes(b, op, most)? {
        Some(result) => result,
        None => with_explicit_broadcast(b, op)?,
    }]))
}

/// Neighbouring axes merge where every operand either spans both or broadcasts along both.
fn with_merged_axes(b: &mut Builder, op: &Op, most: usize) -> Result<Option<Value>> {
    let dims = b.dims(op.output())?;
    let padded = |x: &Value| b.dims(*x).map(|own| [vec![Dim::ONE; dims.len() - own.len()], own].concat());
    let operands: Vec<_> = op.inputs.iter().map(padded).collect::<Result<_>>()?;
    if operands.iter().any(|own| own.iter().zip(&dims).any(|(own, dim)| !own.is(1) && own != dim)) {
        return Ok(None);
    }
    let axes: Vec<_> = (0..dims.len()).filter(|&axis| !dims[axis].is(1)).collect();
    let groups: Vec<_> = axes.chunk_by(|&a, &b| operands.iter().all(|own| own[a].is(1) == own[b].is(1))).collect();
    let merged = |own: &[Dim]| {
        groups.iter().map(|group| Dim::product(&own[group[0]..=group[group.len() - 1]])).collect::<Vec<_>>()
    };
    let shapes: Option<Vec<_>> = operands.iter().map(|own| b.constant_shape(&merged(own))).collect();
    let (Some(shapes), Some(result_shape), true) = (shapes, b.constant_shape(&dims), groups.len() <= most) else {
        return Ok(None);
    };
    let inputs: Vec<_> = op.inputs.iter().zip(shapes).map(|(&x, shape)| b.reshape(x, shape)).collect::<Result<_>>()?;
    let result = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.reshape(result, result_shape).map(Some)
}

/// Broadcasts the operands by separate ops, and runs the op on them as vectors.
pub fn with_explicit_broadcast(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut shape = b.shape(op.inputs[0])?;
    for &x in &op.inputs[1..] {
        let own = b.shape(x)?;
        shape = b.apply(crate::schema::Code::BroadcastArgs, &[shape, own])?;
    }
    let flat = crate::ir::Type::of_rank(b.dtype(op.output()), Some(1));
    let mut inputs = Vec::new();
    for &x in &op.inputs {
        let (spread, any_length) = (b.broadcast_to(x, shape)?, b.ints(&[-1]));
        let ty = flat.with_dtype(b.dtype(x));
        inputs.extend(b.emit_declared(
            crate::schema::Code::Reshape,
            &[spread, any_length],
            Default::default(),
            vec![ty],
        )?);
    }
    let result = b.emit(op.code, &inputs, op.attrs.clone())?;
    b.reshape(result, shape)
}
