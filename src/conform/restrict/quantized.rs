//! Remedies for pinned ops, whether the quantizer or a file gave them.

use super::{indexing, movement, one};
use crate::conform::Replacement;
use crate::ir::{Graph, Op, PINNED_VERSION, Value, attrs};
use crate::ops::{self, Builder, Class, Site};
use crate::schema::Code;
use crate::schema::keys::{ASYMMETRIC_QUANTIZE_INPUTS, POT_SCALE_INT16, QUANTIZED_BIAS_TYPE};
use crate::target::{Lack, Platform, Usage};
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use std::collections::BTreeMap;

/// An op that only moves elements is rewritten as it would be for plain ones, and the pieces get its parameters.
pub fn move_as_stored(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let usage = Usage::of(b, op);
    let Some((data, parameters)) = usage
        .data()
        .and_then(|data| Some((data, b.quantization(data)?.clone())))
    else {
        return Ok(None);
    };
    let dtype = b.dtype(data);
    let is_alike = |value| {
        b.dtype(value) != dtype
            || (b.quantization(value) == Some(&parameters) && b.as_constant(value).is_none())
    };
    if !is_copy(b, op) || parameters.is_per_channel() || !usage.tensors().all(is_alike) {
        return Ok(None);
    }
    let plain = Op {
        attrs: op.attrs.clone().without(PINNED_VERSION),
        ..op.clone()
    };
    b.result_facts(op.code, &op.inputs, &plain.attrs)?;
    let mark = b.op_capacity();
    let results = match lack {
        Lack::Rank(_) if op.code != Code::Concatenation => {
            super::general::lower_rank(b, &plain, lack)?
        }
        Lack::LeastRank(_) => super::general::raise_rank(b, &plain, lack)?,
        _ if op.code == Code::Gather => indexing::spell_out(b, &plain, lack)?,
        _ => movement::expand(b, &plain, lack)?,
    };
    for id in b.ops_since(mark) {
        let piece = b.op(id).clone();
        let (row, site) = (ops::row(piece.code)?, Site::of(b, &piece));
        if !is_copy(b, &piece) || row.exceeded_limit(&site).is_some() {
            return Ok(None);
        }
        let version = row.needed_version(&site);
        b.set_attrs(id, piece.attrs.clone().with(PINNED_VERSION, version.into()));
        piece
            .outputs
            .iter()
            .for_each(|&output| b.set_quantization(output, parameters.clone()));
    }
    Ok(results)
}

/// For the ops whose results lie on their operand's grid anyway.
pub fn rescale_afterwards(b: &mut Builder, op: &Op, lack: Lack) -> Replacement {
    let picks = matches!(
        op.code,
        Code::Relu6 | Code::ReduceMax | Code::ReduceMin | Code::MaxPool2d
    );
    let parameters = Usage::of(b, op)
        .operand(0)
        .and_then(|x| b.quantization(x).cloned());
    let Some(parameters) = parameters.filter(|_| picks && lack == Lack::Rescaling) else {
        return Ok(None);
    };
    let ty = b.ty(op.output()).clone();
    let picked = b.emit_declared(op.code, &op.inputs, op.attrs.clone(), vec![ty])?[0];
    b.set_quantization(picked, parameters);
    one(stored_like(b, picked, op.output())?)
}

fn is_copy(graph: &Graph, op: &Op) -> bool {
    matches!(Usage::of(graph, op).class(), Class::View | Class::Move)
}

/// Runs the op in float. Its weights stay small in the file, behind a DEQUANTIZE.
pub fn restore_when_run(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    if Usage::of(b, op).is_hybrid() {
        in_float(b, op, false)
    } else {
        Ok(None)
    }
}

/// Runs the op in float, on float constants.
pub fn restore_now(b: &mut Builder, op: &Op, _: Lack) -> Replacement {
    match (op.code, &op.inputs[..]) {
        (Code::Dequantize, &[stored]) => {
            one(b.constant(real(b, stored).context("it is not constant")?))
        }
        (Code::Quantize | Code::Dequantize | Code::Custom | Code::If | Code::While, _) => Ok(None),
        _ => in_float(b, op, true),
    }
}

fn real(graph: &Graph, value: Value) -> Option<Tensor> {
    let stored = graph.as_constant(value)?;
    match graph.quantization(value) {
        Some(by) => by.fits(stored.shape()).then(|| stored.dequantized(by)),
        None => Some(stored.cast(DType::F32)),
    }
}

fn in_float(b: &mut Builder, op: &Op, stores_floats: bool) -> Replacement {
    let usage = Usage::of(b, op);
    let is_stored_state = usage
        .operands()
        .any(|input| b.is_state(input) && usage.is_quantized(input));
    if is_stored_state {
        return Ok(None);
    }
    let is_bias =
        |value| usage.has_quantized_data() && b.quantization(value).is_some() && is_layer(op);
    let stored: Vec<_> = op
        .inputs
        .iter()
        .map(|&input| usage.is_quantized(input) || is_bias(input))
        .collect();
    let mut inputs = op.inputs.clone();
    for (input, _) in inputs
        .iter_mut()
        .zip(stored)
        .filter(|(_, is_stored)| *is_stored)
    {
        *input = match real(b, *input).filter(|_| stores_floats) {
            Some(real) => b.constant(real),
            None => dequantize(b, *input)?,
        };
    }
    let options = op
        .attrs
        .clone()
        .without(PINNED_VERSION)
        .without(ASYMMETRIC_QUANTIZE_INPUTS);
    let options = options
        .without(POT_SCALE_INT16)
        .without(QUANTIZED_BIAS_TYPE);
    let results = b.emit_several(op.code, &inputs, options)?;
    results
        .into_iter()
        .zip(&op.outputs)
        .map(|(real, &old)| stored_like(b, real, old))
        .collect::<Result<_>>()
        .map(Some)
}

fn is_layer(op: &Op) -> bool {
    matches!(
        op.code,
        Code::Conv2d | Code::DepthwiseConv2d | Code::TransposeConv | Code::FullyConnected
    )
}

fn dequantize(b: &mut Builder, stored: Value) -> Result<Value> {
    let version = match b.dtype(stored) {
        dtype if dtype.is_packed() => 6,
        _ if b.quantization(stored).is_some_and(|by| by.is_per_channel()) => 5,
        DType::U8 => 1,
        DType::I8 => 2,
        _ => 3,
    };
    let ty = b.ty(stored).with_dtype(DType::F32);
    Ok(b.emit_declared(
        Code::Dequantize,
        &[stored],
        attrs![].with(PINNED_VERSION, version),
        vec![ty],
    )?[0])
}

fn stored_like(b: &mut Builder, real: Value, old: Value) -> Result<Value> {
    let Some(parameters) = b
        .quantization(old)
        .filter(|_| b.dtype(old).is_integer() && b.dtype(old).size() <= 2)
        .cloned()
    else {
        return Ok(real);
    };
    let (ty, version) = (
        b.ty(old).clone(),
        if b.dtype(old) == DType::I16 { 2 } else { 1 },
    );
    let real = b.without_pole(real, parameters.bounds(ty.dtype))?;
    let stored = b.emit_declared(
        Code::Quantize,
        &[real],
        attrs![].with(PINNED_VERSION, version),
        vec![ty],
    )?[0];
    b.set_quantization(stored, parameters);
    Ok(stored)
}

/// Counts the quantized ops that went back to float.
#[derive(Default)]
pub struct Tally(BTreeMap<String, usize>);

impl Tally {
    /// `op` has been replaced by the ops created since `mark`.
    pub fn note(&mut self, graph: &Graph, op: &Op, mark: usize) {
        let gives_floats = |id| {
            !graph.is_erased(id)
                && Usage::of(graph, graph.op(id)).result_dtype() == Some(DType::F32)
        };
        if op.is_pinned()
            && (op.code == Code::Dequantize || graph.ops_since(mark).any(gives_floats))
        {
            let name = if op.code == Code::Dequantize {
                "weights behind DEQUANTIZE".into()
            } else {
                op.name()
            };
            *self.0.entry(name).or_default() += 1;
        }
    }

    pub fn warning(&self, platform: &Platform) -> Option<String> {
        let counted: Vec<_> = self
            .0
            .iter()
            .map(|(name, count)| format!("{name} ({count})"))
            .collect();
        (!counted.is_empty()).then(|| {
            format!(
                "{platform} lacks their quantized form, so these are in float: {}",
                counted.join(", ")
            )
        })
    }
}
