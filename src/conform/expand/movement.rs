//! Expansions of the ops that create, move or index elements.

use crate::conform::Replacement;
use crate::ir::{Dim, Op, Value, attrs};
use crate::ops::{self, Builder, Class, Limit, Site, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, NUM};
use crate::tensor::DType;
use anyhow::Result;

/// REVERSE_V2 is not split into more ops than this.
const MOST_REVERSED_AXES: usize = 31;

pub fn expand(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let result = match (op.code, limit) {
        (Code::ZerosLike, _) => {
            let shape = b.shape(op.inputs[0])?;
            let zero = b.zero_like(op.inputs[0]);
            b.apply(Code::Fill, &[shape, zero])?
        }
        (Code::Unpack, Limit::DType(DType::I64 | DType::U64 | DType::F64) | Limit::Other(_)) => {
            return unpack_by_split(b, op).map(Some);
        }
        (Code::Gather, Limit::Other(_)) | (_, Limit::DType(DType::String)) => {
            return move_by_position(b, op);
        }
        (Code::ReverseV2, Limit::Other(_)) => return reverse_in_turn(b, op),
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
    let options = attrs![NUM_SPLITS = op.attrs.get(NUM)];
    let mut pieces = b.emit_several(Code::Split, &operands, options)?;
    for piece in &mut pieces {
        *piece = b.squeeze(*piece, &[axis])?;
    }
    Ok(pieces)
}

/// With the unpacked axis merged into the next, the pieces of a split need no op each to lose an axis.
fn split_merged_axes(b: &mut Builder, op: &Op) -> Replacement {
    let x = op.inputs[0];
    let count = op.attrs.get(NUM);
    let Some(mut dims) = b.ty(x).dims.as_deref().map(<[_]>::to_vec) else {
        return Ok(None);
    };
    if dims.len() <= 1 || count <= 1 {
        return Ok(None);
    }

    let axis = axis_index(op.attrs.get(AXIS), dims.len())?;
    dims.remove(axis);
    // The last axis has no next one, and is moved ahead of the one before it.
    let merged_axis = axis.min(dims.len() - 1);
    dims[merged_axis] = dims[merged_axis].times(Dim::known(count));
    let Some(shape) = b.constant_shape(&dims) else {
        return Ok(None);
    };

    let x = b.move_axis(x, axis, merged_axis)?;
    let operands = [b.int(merged_axis as i64), b.reshape(x, shape)?];
    let pieces = b.emit_several(Code::Split, &operands, attrs![NUM_SPLITS = count])?;
    Ok(Some(pieces))
}

/// Moves the elements' numbers instead, and then gathers the elements from a vector, which works for strings too.
fn move_by_position(b: &mut Builder, op: &Op) -> Replacement {
    let row = ops::row(op.code)?;
    if !matches!(row.class, Class::View | Class::Move) {
        return Ok(None);
    }
    let [data] = row.data_operands(&Site::of(b, op))[..] else {
        return Ok(None);
    };

    let elements = b.flatten(op.inputs[data])?;
    let mut inputs = op.inputs.clone();
    inputs[data] = b.positions(inputs[data])?;

    let mut results = Vec::new();
    for positions in b.emit_several(op.code, &inputs, op.attrs.clone())? {
        results.push(b.gather(elements, positions, 0)?);
    }
    Ok(Some(results))
}

fn reverse_in_turn(b: &mut Builder, op: &Op) -> Replacement {
    let mut x = op.inputs[0];
    let Some(groups) = reversible_groups(b, op.inputs[1], b.ty(x).rank())? else {
        return Ok(None);
    };
    for axes in groups {
        x = b.apply(Code::ReverseV2, &[x, axes])?;
    }
    Ok(Some(vec![x]))
}

/// An operand for each run of neighbouring axes, or for each axis if they are not known.
fn reversible_groups(
    b: &mut Builder,
    axes: Value,
    rank: Option<usize>,
) -> Result<Option<Vec<Value>>> {
    if let (Some(axes), Some(rank)) = (b.fact(axes).ints(), rank) {
        let mut from_front = Vec::new();
        for axis in axes {
            from_front.push(axis_index(axis, rank)? as i64);
        }
        from_front.sort_unstable();
        let runs = from_front.chunk_by(|axis, next| axis + 1 == *next);
        return Ok(Some(runs.map(|run| b.ints(run)).collect()));
    }

    let Some(count @ ..=MOST_REVERSED_AXES) = b.ty(axes).count() else {
        return Ok(None);
    };
    let mut groups = Vec::new();
    for entry in 0..count as i64 {
        groups.push(b.narrow(axes, 0, entry, 1)?);
    }
    Ok(Some(groups))
}

/// With strides of one, an end far before the start of an axis means the same as an end of zero.
fn end_before_start(b: &mut Builder, op: &Op) -> Result<Value> {
    const END: usize = 2;
    let mut inputs = op.inputs.clone();
    let is_zero = b.equal(inputs[END], 0)?;
    inputs[END] = b.select(is_zero, -i64::from(i32::MAX), inputs[END])?;
    b.emit(op.code, &inputs, op.attrs.clone())
}

/// Pads with zeros, and puts the filler wherever a tensor of ones, padded alike, is zero.
fn pad_by_selection(b: &mut Builder, op: &Op) -> Result<Value> {
    let x = op.inputs[0];
    let amounts = op.inputs[1];
    let filler = b.reshape_to(op.inputs[2], &[])?;

    let shape = b.shape(x)?;
    let one = b.scalar(DType::U8, 1.0);
    let ones = b.apply(Code::Fill, &[shape, one])?;
    let padded_ones = b.apply(Code::Pad, &[ones, amounts])?;
    let padded = b.apply(Code::Pad, &[x, amounts])?;

    let is_inside = b.cast(padded_ones, DType::Bool)?;
    b.select(is_inside, padded, filler)
}

/// The first element that equals the extreme one.
fn find_extreme(b: &mut Builder, op: &Op, reduction: Code) -> Result<Value> {
    let extreme = b.emit(reduction, &op.inputs, attrs![KEEP_DIMS = true])?;
    let is_extreme = b.equal(op.inputs[0], extreme)?;
    b.emit(Code::ArgMax, &[is_extreme, op.inputs[1]], op.attrs.clone())
}
