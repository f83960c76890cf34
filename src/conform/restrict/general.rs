//! The remedies that serve many ops: another dtype, another rank, or no work at run time at all.

use super::{one, reshaped, shaped_as, sizes};
use crate::conform::{Replacement, dtype, rank};
use crate::ir::{Attr, Op, Value};
use crate::ops::{self, Builder, Class, Purity, Site};
use crate::schema::keys::{
    BEGIN_MASK, ELLIPSIS_MASK, END_MASK, FUSED_ACTIVATION_FUNCTION, NEW_AXIS_MASK, SHRINK_AXIS_MASK,
};
use crate::schema::{Activation, Code};
use crate::target::{Lack, Usage};
use crate::tensor::DType::{self, *};
use anyhow::Result;

/// A result larger than this is not worth storing in place of its op.
const MOST_STORED_BYTES: usize = 16 << 20;

pub fn narrow_indices(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    match (lack, op.code) {
        // The kernel moves a start that is out of range back inside, so it must not wrap.
        (_, Code::DynamicUpdateSlice) if b.dtype(op.inputs[2]) == I64 => {
            let starts = b.clamp(op.inputs[2], 0, i64::from(i32::MAX))?;
            let starts = b.cast(starts, I32)?;
            one(b.apply(op.code, &[op.inputs[0], op.inputs[1], starts])?)
        }
        (Lack::IndexType(operand), _) => dtype::narrow_indices(b, op, operand),
        (_, Code::Gather | Code::GatherNd) if b.dtype(op.inputs[1]) != I32 => {
            dtype::narrow_indices(b, op, 1)
        }
        (_, Code::DynamicUpdateSlice) if b.dtype(op.inputs[2]) != I32 => {
            dtype::narrow_indices(b, op, 2)
        }
        _ => Ok(None),
    }
}

pub fn lower_rank(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let Lack::Rank(most) = lack else {
        return Ok(None);
    };
    with_rank(b, op, most)
}

/// Every runtime has had four axes from the start.
pub fn lower_to_rank_four(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    if Usage::of(b, op).rank() > 4 {
        with_rank(b, op, 4)
    } else {
        Ok(None)
    }
}

fn with_rank(b: &mut Builder, op: &Op, most: usize) -> Replacement {
    match op.code {
        Code::BatchMatmul => crate::conform::expand::expand(b, op, ops::Limit::Rank(most)),
        _ => rank::reduce_rank(b, op, most),
    }
}

/// Puts axes of size 1 in front.
pub fn raise_rank(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let least = if let Lack::LeastRank(least) = lack {
        least
    } else {
        0
    };
    let (mut inputs, mut attrs) = (op.inputs.clone(), op.attrs.clone());
    if Usage::of(b, op).class() == Class::Elementwise {
        let rank = b.rank(op.output())?.max(least);
        for input in &mut inputs {
            let is_number = b
                .as_constant(*input)
                .is_some_and(|tensor| tensor.rank() == 0);
            *input = if is_number {
                *input
            } else {
                with_leading_ones(b, *input, rank)?
            };
        }
    } else {
        // What each further operand gets for a new axis.
        let fillers: &[i64] = match op.code {
            Code::Slice => &[0, 1],
            Code::StridedSlice if attrs.get(ELLIPSIS_MASK) | attrs.get(NEW_AXIS_MASK) == 0 => {
                &[0, 1, 1]
            }
            Code::Pad | Code::Padv2 | Code::MirrorPad => &[0],
            _ => return Ok(None),
        };
        let added = least.saturating_sub(b.rank(inputs[0])?);
        inputs[0] = with_leading_ones(b, inputs[0], least)?;
        for (input, &filler) in inputs[1..].iter_mut().zip(fillers) {
            let mut shape: Vec<_> = sizes(b, *input)?
                .into_iter()
                .map(|size| size as usize)
                .collect();
            let fill = vec![filler; added * shape.iter().skip(1).product::<usize>()];
            shape[0] += added;
            *input = b.indices(
                &shape,
                &[fill, b.known_ints(*input, "the bounds")?].concat(),
            );
        }
        for mask in [BEGIN_MASK, END_MASK, SHRINK_AXIS_MASK]
            .into_iter()
            .filter(|_| op.code == Code::StridedSlice)
        {
            attrs.insert(mask.name, Attr::Int(op.attrs.get(mask) << added));
        }
    }
    if inputs == op.inputs {
        return Ok(None);
    }
    let result = b.emit(op.code, &inputs, attrs)?;
    one(shaped_as(b, result, op.output())?)
}

fn with_leading_ones(b: &mut Builder, x: Value, rank: usize) -> Result<Value> {
    let own = sizes(b, x)?;
    reshaped(
        b,
        x,
        &[vec![1; rank.saturating_sub(own.len())], own].concat(),
    )
}

pub fn broadcast_first(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    if Usage::of(b, op).broadcasts() {
        one(rank::with_explicit_broadcast(b, op)?)
    } else {
        Ok(None)
    }
}

pub fn separate_activation(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    let code = match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
        _ if !ops::row(op.code)?.fuses_activation => return Ok(None),
        Activation::Relu => Code::Relu,
        Activation::Relu6 => Code::Relu6,
        Activation::ReluN1To1 => Code::ReluN1To1,
        _ => return Ok(None),
    };
    let plain = b.emit(
        op.code,
        &op.inputs,
        op.attrs.clone().without(FUSED_ACTIVATION_FUNCTION),
    )?;
    one(b.apply(code, &[plain])?)
}

fn data_dtype(b: &Builder, op: &Op) -> Option<DType> {
    let is_typed = !matches!(
        op.code,
        Code::Cast | Code::Bitcast | Code::If | Code::While | Code::Custom
    );
    Usage::of(b, op)
        .data()
        .filter(|_| is_typed)
        .map(|data| b.dtype(data))
}

/// Whether every element of the result is one of the data's, or a zero.
fn copies(b: &Builder, op: &Op) -> bool {
    use Code::*;
    matches!(Usage::of(b, op).class(), Class::View | Class::Move)
        || matches!(op.code, Pad | Padv2 | Select | SelectV2 | SpaceToBatchNd)
}

pub fn in_int32(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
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
pub fn in_float32(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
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
pub fn move_in_halves(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    const HALF: i64 = 1 << 16;
    if data_dtype(b, op) != Some(I32) || !copies(b, op) || op.code == Code::Padv2 {
        return Ok(None);
    }
    let (mut highs, mut lows) = (op.inputs.clone(), op.inputs.clone());
    for operand in ops::row(op.code)?.data_operands(&Site::of(b, op)) {
        let high = b.div(op.inputs[operand], HALF)?;
        let whole = b.mul(high, HALF)?;
        let low = b.sub(op.inputs[operand], whole)?;
        (highs[operand], lows[operand]) = (b.cast(high, F32)?, b.cast(low, F32)?);
    }
    let highs = b.emit_several(op.code, &highs, op.attrs.clone())?;
    let lows = b.emit_several(op.code, &lows, op.attrs.clone())?;
    let rejoin = |(high, low)| {
        let (high, low) = (b.cast(high, I32)?, b.cast(low, I32)?);
        let whole = b.mul(high, HALF)?;
        b.add(whole, low)
    };
    highs
        .into_iter()
        .zip(lows)
        .map(rejoin)
        .collect::<Result<_>>()
        .map(Some)
}

/// Stores a result that folding had left to run time for its size.
pub fn evaluate(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    let bytes =
        |&output: &Value| Some(b.ty(output).count()?.saturating_mul(b.dtype(output).size()));
    let is_small = op
        .outputs
        .iter()
        .all(|output| bytes(output).is_some_and(|bytes| bytes <= MOST_STORED_BYTES));
    let is_known = Usage::of(b, op)
        .operands()
        .all(|input| b.as_constant(input).is_some());
    if !is_small || !is_known || ops::row(op.code)?.purity != Purity::Pure {
        return Ok(None);
    }
    let operands: Vec<_> = op
        .inputs
        .iter()
        .map(|&input| b.as_constant(input).cloned())
        .collect();
    Ok(Some(
        ops::evaluate(op.code, &op.attrs, &operands)?
            .into_iter()
            .map(|tensor| b.constant(tensor))
            .collect(),
    ))
}
