//! The remedies that serve many ops: another dtype, another rank, or no work at run time at all.

use super::{one, reshaped, shaped_as, sizes};
use crate::conform::{Replacement, dtype, expand, rank};
use crate::ir::{Attr, Attrs, Op, Value};
use crate::kernels::Usage;
use crate::ops::{self, Builder, Class, Limit, Purity, Site};
use crate::schema::keys::{
    BEGIN_MASK, ELLIPSIS_MASK, END_MASK, FUSED_ACTIVATION_FUNCTION, NEW_AXIS_MASK, SHRINK_AXIS_MASK,
};
use crate::schema::{Activation, Code};
use crate::tensor::DType::{self, *};
use anyhow::{Context, Result};

/// A result larger than this is not worth storing in place of its op.
const MOST_STORED_BYTES: usize = 16 << 20;
/// Every runtime has had this many axes from the start.
const UNIVERSAL_RANK: usize = 4;
/// One unit of the high half of an int32.
const HIGH_UNIT: i64 = 1 << 16;
/// The operand of GATHER and GATHER_ND that holds the indices.
const GATHER_INDICES: usize = 1;
/// The operand of DYNAMIC_UPDATE_SLICE that holds the starts.
const UPDATE_STARTS: usize = 2;

pub fn narrow_indices(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let dtype_of = |operand: usize| b.dtype(op.inputs[operand]);
    let operand = match (limit, op.code) {
        (_, Code::DynamicUpdateSlice) if dtype_of(UPDATE_STARTS) == I64 => {
            return one(update_at_narrowed_starts(b, op)?);
        }
        (Limit::IndexType(operand), _) => operand,
        (_, Code::Gather | Code::GatherNd) if dtype_of(GATHER_INDICES) != I32 => GATHER_INDICES,
        (_, Code::DynamicUpdateSlice) if dtype_of(UPDATE_STARTS) != I32 => UPDATE_STARTS,
        _ => return Ok(None),
    };
    dtype::narrow_indices(b, op, operand)
}

/// The kernel moves a start that is out of range back inside, so it must not wrap.
fn update_at_narrowed_starts(b: &mut Builder, op: &Op) -> Result<Value> {
    let starts = b.clamp(op.inputs[UPDATE_STARTS], 0, i64::from(i32::MAX))?;
    let starts = b.cast(starts, I32)?;
    b.apply(op.code, &[op.inputs[0], op.inputs[1], starts])
}

pub fn lower_rank(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Limit::Rank(most) = limit else {
        return Ok(None);
    };
    with_rank(b, op, most)
}

pub fn lower_to_rank_four(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if Usage::of(b, op).rank() <= UNIVERSAL_RANK {
        return Ok(None);
    }
    with_rank(b, op, UNIVERSAL_RANK)
}

fn with_rank(b: &mut Builder, op: &Op, most: usize) -> Replacement {
    match op.code {
        Code::BatchMatmul => expand::expand(b, op, ops::Limit::Rank(most)),
        _ => rank::reduce_rank(b, op, most),
    }
}

/// Puts axes of size 1 in front.
pub fn raise_rank(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let least = match limit {
        Limit::LeastRank(least) => least,
        _ => 0,
    };
    if Usage::of(b, op).class() == Class::Elementwise {
        raise_elementwise(b, op, least)
    } else {
        raise_slice_or_pad(b, op, least)
    }
}

/// Gives one rank to all operands but the constant scalars.
fn raise_elementwise(b: &mut Builder, op: &Op, least: usize) -> Replacement {
    let rank = b.rank(op.output())?.max(least);
    let mut inputs = op.inputs.clone();
    for x in &mut inputs {
        let is_number = b.as_constant(*x).is_some_and(|tensor| tensor.rank() == 0);
        if !is_number {
            *x = with_leading_ones(b, *x, rank)?;
        }
    }
    emit_raised(b, op, &inputs, op.attrs.clone())
}

fn raise_slice_or_pad(b: &mut Builder, op: &Op, least: usize) -> Replacement {
    let Some(neutral_bounds) = neutral_bounds(op) else {
        return Ok(None);
    };
    let added = least.saturating_sub(b.rank(op.inputs[0])?);

    let mut inputs = op.inputs.clone();
    inputs[0] = with_leading_ones(b, inputs[0], least)?;
    for (bounds, &neutral) in inputs[1..].iter_mut().zip(neutral_bounds) {
        *bounds = with_leading_rows(b, *bounds, added, neutral)?;
    }

    let mut attrs = op.attrs.clone();
    if op.code == Code::StridedSlice {
        for mask in [BEGIN_MASK, END_MASK, SHRINK_AXIS_MASK] {
            attrs.insert(mask.name, Attr::Int(op.attrs.get(mask) << added));
        }
    }
    emit_raised(b, op, &inputs, attrs)
}

/// For each operand after the data, the entry that leaves an axis of size 1 as it is.
fn neutral_bounds(op: &Op) -> Option<&'static [i64]> {
    match op.code {
        // The begin and the size.
        Code::Slice => Some(&[0, 1]),
        // The begin, the end and the stride.
        Code::StridedSlice if op.attrs.get(ELLIPSIS_MASK) | op.attrs.get(NEW_AXIS_MASK) == 0 => {
            Some(&[0, 1, 1])
        }
        Code::Pad | Code::Padv2 | Code::MirrorPad => Some(&[0]),
        _ => None,
    }
}

/// Puts `added` rows of `filler` ahead of a constant that has a row for each axis.
fn with_leading_rows(b: &mut Builder, bounds: Value, added: usize, filler: i64) -> Result<Value> {
    let mut shape: Vec<_> = sizes(b, bounds)?
        .into_iter()
        .map(|size| size as usize)
        .collect();
    let row_len: usize = shape.iter().skip(1).product();
    *shape.first_mut().context("the bounds must be a list")? += added;

    let mut values = vec![filler; added * row_len];
    values.extend(b.known_ints(bounds, "the bounds")?);
    Ok(b.indices(&shape, &values))
}

/// Runs the op on new operands, if any has changed, and gives the result its old shape.
fn emit_raised(b: &mut Builder, op: &Op, inputs: &[Value], attrs: Attrs) -> Replacement {
    if *inputs == op.inputs[..] {
        return Ok(None);
    }
    let result = b.emit(op.code, inputs, attrs)?;
    one(shaped_as(b, result, op.output())?)
}

fn with_leading_ones(b: &mut Builder, x: Value, rank: usize) -> Result<Value> {
    let shape = sizes(b, x)?;
    let ones = vec![1; rank.saturating_sub(shape.len())];
    reshaped(b, x, &[ones, shape].concat())
}

pub fn broadcast_first(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if !Usage::of(b, op).broadcasts() {
        return Ok(None);
    }
    one(rank::with_explicit_broadcast(b, op)?)
}

pub fn separate_activation(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if !ops::row(op.code)?.fuses_activation {
        return Ok(None);
    }
    let activation = match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
        Activation::Relu => Code::Relu,
        Activation::Relu6 => Code::Relu6,
        Activation::ReluN1To1 => Code::ReluN1To1,
        _ => return Ok(None),
    };

    let attrs = op.attrs.clone().without(FUSED_ACTIVATION_FUNCTION);
    let plain = b.emit(op.code, &op.inputs, attrs)?;
    one(b.apply(activation, &[plain])?)
}

/// `None` for an op whose meaning depends on the very dtype, so that no stand-in will do.
fn data_dtype(b: &Builder, op: &Op) -> Option<DType> {
    use Code::*;
    if matches!(op.code, Cast | Bitcast | If | While | Custom) {
        return None;
    }
    let data = Usage::of(b, op).data()?;
    Some(b.dtype(data))
}

/// Whether every element of the result is one of the data's, or a zero.
fn copies(b: &Builder, op: &Op) -> bool {
    use Code::*;
    matches!(Usage::of(b, op).class(), Class::View | Class::Move)
        || matches!(op.code, Pad | Padv2 | Select | SelectV2 | SpaceToBatchNd)
}

pub fn in_int32(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    // The casts wrap, which keeps the bits of a uint32 but not its order.
    let keeps_bits = copies(b, op)
        || matches!(
            op.code,
            Code::Add | Code::Sub | Code::Mul | Code::Equal | Code::NotEqual
        );
    match data_dtype(b, op) {
        Some(Bool | I8 | U8 | I16 | U16) => converted(b, op, I32),
        Some(U32) if keeps_bits => converted(b, op, I32),
        _ => Ok(None),
    }
}

/// For ops that do no arithmetic, since a float neither wraps nor truncates.
pub fn in_float32(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    use Code::*;
    let compares = matches!(
        op.code,
        ArgMax | ArgMin | ReduceMax | ReduceMin | Maximum | Minimum | Equal | NotEqual
    );
    match data_dtype(b, op) {
        Some(Bool | I8 | U8 | I16 | U16) if compares || copies(b, op) => converted(b, op, F32),
        Some(F16 | BF16) => converted(b, op, F32),
        _ => Ok(None),
    }
}

fn converted(b: &mut Builder, op: &Op, stand_in: DType) -> Replacement {
    dtype::compute_in(b, op, stand_in, |b, x, dtype| b.cast(x, dtype)).map(Some)
}

/// A float cannot hold every int32, but it can hold each half of one.
pub fn move_in_halves(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if data_dtype(b, op) != Some(I32) || !copies(b, op) || op.code == Code::Padv2 {
        return Ok(None);
    }

    let mut high_inputs = op.inputs.clone();
    let mut low_inputs = op.inputs.clone();
    for operand in ops::row(op.code)?.data_operands(&Site::of(b, op)) {
        let high = b.div(op.inputs[operand], HIGH_UNIT)?;
        let upper = b.mul(high, HIGH_UNIT)?;
        let low = b.sub(op.inputs[operand], upper)?;
        high_inputs[operand] = b.cast(high, F32)?;
        low_inputs[operand] = b.cast(low, F32)?;
    }

    let highs = b.emit_several(op.code, &high_inputs, op.attrs.clone())?;
    let lows = b.emit_several(op.code, &low_inputs, op.attrs.clone())?;
    let mut results = Vec::new();
    for (high, low) in highs.into_iter().zip(lows) {
        results.push(join_halves(b, high, low)?);
    }
    Ok(Some(results))
}

fn join_halves(b: &mut Builder, high: Value, low: Value) -> Result<Value> {
    let high = b.cast(high, I32)?;
    let low = b.cast(low, I32)?;
    let upper = b.mul(high, HIGH_UNIT)?;
    b.add(upper, low)
}

/// Stores a result that folding had left to run time for its size.
pub fn evaluate(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    let is_small = op.outputs.iter().all(|&output| is_worth_storing(b, output));
    let is_known = Usage::of(b, op)
        .operands()
        .all(|input| b.as_constant(input).is_some());
    if !is_small || !is_known || ops::row(op.code)?.purity != Purity::Pure {
        return Ok(None);
    }

    let constant = |&input: &Value| b.as_constant(input).cloned();
    let operands: Vec<_> = op.inputs.iter().map(constant).collect();
    let tensors = ops::evaluate(op.code, &op.attrs, &operands)?;
    let results = tensors.into_iter().map(|tensor| b.constant(tensor));
    Ok(Some(results.collect()))
}

fn is_worth_storing(b: &Builder, value: Value) -> bool {
    let Some(count) = b.ty(value).count() else {
        return false;
    };
    count.saturating_mul(b.dtype(value).size()) <= MOST_STORED_BYTES
}
