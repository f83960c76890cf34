//! Expansions of the ops that create, move or index elements.

use crate::conform::Replacement;
use crate::ir::{Dim, Op, Value, attrs};
use crate::ops::{self, Builder, Class, Limit, Site, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, NUM};
use crate::tensor::DType;
use anyhow::Result;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let result = match (op.code, limit) {
        (Code::ZerosLike, _) => {
            let operands = [b.shape(op.inputs[0])?, b.zero_like(op.inputs[0])];
            b.apply(Code::Fill, &operands)?
        }
        (Code::Unpack, Limit::DType(DType::I64 | DType::U64 | DType::F64) | Limit::Other(_)) => {
            return unpack_by_split(b, op).map(Some);
        }
        (Code::Gather, Limit::Other(_)) | (_, Limit::DType(DType::String)) => {
            return move_by_position(b, op);
        }
        (Code::ReverseV2, Limit::Other(_)) => {
            return Ok(reverse_in_turn(b, op)?.map(|result| vec![result]));
        }
        (Code::StridedSlice, Limit::Other(_)) => end_before_start(b, op)?,
        (Code::Padv2, Limit::DType(_)) => pad_by_selection(b, op)?,
        (Code::ArgMax, Limit::DType(DType::I64)) => find_extreme(b, op, Code::ReduceMax)?,
        (Code::ArgMin, Limit::DType(DType::I64)) => find_extreme(b, op, Code::ReduceMin)?,
        (_, Limit::DType(DType::I64)) if let Some(result) = super::segments::expand(b, op)? => {
            result
        }
        (Code::Where, Limit::DType(dtype)) if !dtype.is_complex() => {
            let mask = b.cast(op.inputs[0], DType::Bool)?;
            b.apply(Code::Where, &[mask])?
        }
        _ => return Ok(None),
    };
    Ok(Some(vec![result]))
}

fn unpack_by_split(b: &mut Builder, op: &Op) -> Result<Vec<Value>> {
    if let Some(pieces) = split_merged_axes(b, op)? {
        return Ok(pieces);
    }
    let axis = op.attrs.get(AXIS);
    let operands = [b.int(axis), op.inputs[0]];
    let pieces = b.emit_several(
        Code::Split,
        &operands,
        attrs![NUM_SPLITS = op.attrs.get(NUM)],
    )?;
    pieces
        .into_iter()
        .map(|piece| b.squeeze(piece, &[axis]))
        .collect()
}

/// With the unpacked axis merged into the next, the pieces of a split need no op each to lose an axis.
fn split_merged_axes(b: &mut Builder, op: &Op) -> Replacement {
    let (x, count) = (op.inputs[0], op.attrs.get(NUM));
    let Some(mut dims) = b
        .ty(x)
        .dims
        .clone()
        .filter(|dims| dims.len() > 1 && count > 1)
    else {
        return Ok(None);
    };
    let axis = axis_index(op.attrs.get(AXIS), dims.len())?;
    dims.remove(axis);
    let merged = axis.min(dims.len() - 1);
    dims[merged] = dims[merged].times(Dim::known(count));
    let Some(shape) = b.constant_shape(&dims) else {
        return Ok(None);
    };
    let x = b.move_axis(x, axis, merged)?;
    let operands = [b.int(merged as i64), b.reshape(x, shape)?];
    b.emit_several(Code::Split, &operands, attrs![NUM_SPLITS = count])
        .map(Some)
}

/// Moves the elements' numbers instead, and then gathers the elements from a vector, which works for strings too.
fn move_by_position(b: &mut Builder, op: &Op) -> Replacement {
    let row = ops::row(op.code)?;
    let (&[data], Class::View | Class::Move) =
        (&row.data_operands(&Site::of(b, op))[..], row.class)
    else {
        return Ok(None);
    };
    let (mut inputs, elements) = (op.inputs.clone(), b.flatten(op.inputs[data])?);
    inputs[data] = b.positions(inputs[data])?;
    let moved = b.emit_several(op.code, &inputs, op.attrs.clone())?;
    moved
        .into_iter()
        .map(|places| b.gather(elements, places, 0))
        .collect::<Result<_>>()
        .map(Some)
}

/// One op for each run of neighbouring axes, or for each axis if they are not known.
fn reverse_in_turn(b: &mut Builder, op: &Op) -> Result<Option<Value>> {
    let (x, axes) = (op.inputs[0], op.inputs[1]);
    let runs: Vec<_> = match (b.fact(axes).ints(), b.ty(x).rank(), b.ty(axes).count()) {
        (Some(axes), Some(rank), _) => {
            let mut axes: Vec<_> = axes
                .into_iter()
                .map(|axis| Ok(axis_index(axis, rank)? as i64))
                .collect::<Result<_>>()?;
            axes.sort_unstable();
            axes.chunk_by(|a, b| a + 1 == *b)
                .map(|run| b.ints(run))
                .collect()
        }
        (_, _, Some(count @ ..32)) => (0..count as i64)
            .map(|entry| b.narrow(axes, 0, entry, 1))
            .collect::<Result<_>>()?,
        _ => return Ok(None),
    };
    runs.into_iter()
        .try_fold(x, |x, run| b.apply(Code::ReverseV2, &[x, run]))
        .map(Some)
}

/// With strides of one, an end far before the start of an axis means the same as an end of zero.
fn end_before_start(b: &mut Builder, op: &Op) -> Result<Value> {
    let mut inputs = op.inputs.clone();
    let is_zero = b.equal(inputs[2], 0)?;
    inputs[2] = b.select(is_zero, -i64::from(i32::MAX), inputs[2])?;
    b.emit(op.code, &inputs, op.attrs.clone())
}

/// The general dtype remedies convert only an op's data operands, and the padding value is not one.
fn pad_by_selection(b: &mut Builder, op: &Op) -> Result<Value> {
    let (x, amounts, filler) = (op.inputs[0], op.inputs[1], b.reshape_to(op.inputs[2], &[])?);
    let (shape, one) = (b.shape(x)?, b.scalar(DType::U8, 1.0));
    let ones = b.apply(Code::Fill, &[shape, one])?;
    let (inside, padded) = (
        b.apply(Code::Pad, &[ones, amounts])?,
        b.apply(Code::Pad, &[x, amounts])?,
    );
    let inside = b.cast(inside, DType::Bool)?;
    b.select(inside, padded, filler)
}

/// The first element that equals the extreme one.
fn find_extreme(b: &mut Builder, op: &Op, reduction: Code) -> Result<Value> {
    let extreme = b.emit(reduction, &op.inputs, attrs![KEEP_DIMS = true])?;
    let is_extreme = b.equal(op.inputs[0], extreme)?;
    b.emit(Code::ArgMax, &[is_extreme, op.inputs[1]], op.attrs.clone())
}
