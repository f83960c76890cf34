//! Remedies for quantized ops, and for the opaque ones of a file.
//!
//! The quantizer asks the platform first, so of its ops only moves and rescalings arrive here. A file that is quantized
//! already may hold anything, and what the platform lacks of that goes back to float.

use super::{general, indexing, movement, one};
use crate::conform::Replacement;
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::ir::{Attrs, Graph, OPAQUE, Op, STATED_VERSION, Value};
use crate::kernels::{Platform, Usage};
use crate::ops::{self, Builder, Limit, Roles, Site};
use crate::schema::Code;
use crate::schema::keys::{ASYMMETRIC_QUANTIZE_INPUTS, POT_SCALE_INT16, QUANTIZED_BIAS_TYPE};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::sync::Arc;

/// An op that only moves elements is rewritten as it would be for plain ones, and the pieces get its parameters.
pub fn move_as_stored(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let Some(parameters) = moved_parameters(b, op) else {
        return Ok(None);
    };
    let plain = Op {
        attrs: without_file_marks(op),
        ..op.clone()
    };
    // The remedies for plain ops rely on what inference checks.
    b.result_facts(op.code, &op.inputs, &plain.attrs)?;
    let results = match limit {
        Limit::Rank(_) if op.code != Code::Concatenation => general::lower_rank(b, &plain, limit)?,
        Limit::LeastRank(_) => general::raise_rank(b, &plain, limit)?,
        _ if op.code == Code::Gather => indexing::spell_out(b, &plain, limit)?,
        _ => movement::expand(b, &plain, limit)?,
    };

    for id in b.new_ops() {
        let piece = b.op(id).clone();
        if !ops::only_moves(piece.code)
            || ops::row(piece.code)?
                .exceeded_limit(&Site::of(b, &piece))
                .is_some()
        {
            return Ok(None);
        }
        for &output in &piece.outputs {
            b.set_quantization(output, parameters.clone());
        }
    }
    // An empty result is a constant, which is no piece's.
    let has_parameters = |&result: &Value| b.quantization(result).is_some();
    Ok(results.filter(|results| results.iter().all(has_parameters)))
}

/// The one scale and zero point of all that an op moves, if it does nothing else and none of that is constant.
fn moved_parameters(graph: &Graph, op: &Op) -> Option<Arc<Quantization>> {
    let usage = Usage::of(graph, op);
    let data = usage.data()?;
    let parameters = graph
        .quantization(data)
        .filter(|parameters| !parameters.is_per_channel())?;
    let is_alike =
        |value| graph.quantization(value) == Some(parameters) && graph.as_constant(value).is_none();
    let mut moved = usage
        .tensors()
        .filter(|&value| graph.dtype(value) == graph.dtype(data));
    (ops::only_moves(op.code) && moved.all(is_alike)).then(|| parameters.clone())
}

fn without_file_marks(op: &Op) -> Attrs {
    op.attrs.clone().without(OPAQUE).without(STATED_VERSION)
}

/// For the ops whose results lie on their operand's grid anyway.
pub fn rescale_afterwards(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    let picks = matches!(op.code, Code::ReduceMax | Code::ReduceMin | Code::MaxPool2d);
    if !picks || limit != Limit::Rescaling {
        return Ok(None);
    }
    let Some(parameters) = b.quantization(op.inputs[0]).cloned() else {
        return Ok(None);
    };
    let ty = b
        .ty(op.output())
        .quantized(b.dtype(op.output()), parameters);
    let picked = b.emit_declared(op.code, &op.inputs, op.attrs.clone(), vec![ty])?[0];
    one(stored_like(b, picked, op.output())?)
}

/// For RELU6, whose 6 may lie far from its operand's grid. What the rescaling cuts off, the op would have cut too.
pub fn rescale_first(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    if op.code != Code::Relu6 || limit != Limit::Rescaling {
        return Ok(None);
    }
    let rescaled = stored_like(b, op.inputs[0], op.output())?;
    let ty = b.ty(op.output()).clone();
    one(b.emit_declared(op.code, &[rescaled], op.attrs.clone(), vec![ty])?[0])
}

/// An int8 SOFTMAX takes longer rows if its result is int16. That has 256 steps for each of int8's, and is rounded after.
pub fn softmax_through_int16(b: &mut Builder, op: &Op, limit: Limit) -> Replacement {
    const STEPS: f32 = 65536.0;
    if op.code != Code::Softmax
        || !matches!(limit, Limit::Other(_))
        || b.dtype(op.output()) != DType::I8
    {
        return Ok(None);
    }
    let parameters = Quantization::per_tensor(1.0 / STEPS, i16::MIN.into());
    let ty = b.ty(op.output()).quantized(DType::I16, parameters.into());
    let fine = b.emit_declared(op.code, &op.inputs, without_file_marks(op), vec![ty])?[0];
    one(stored_like(b, fine, op.output())?)
}

/// When the weights of an op that goes back to float get their real values.
#[derive(Clone, Copy, PartialEq)]
enum Restore {
    /// They stay small in the file, behind a DEQUANTIZE.
    WhenRun,
    Now,
}

pub fn restore_when_run(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    if !Usage::of(b, op).is_hybrid() {
        return Ok(None);
    }
    in_float(b, op, Restore::WhenRun)
}

pub fn restore_now(b: &mut Builder, op: &Op, _: Limit) -> Replacement {
    match (op.code, &op.inputs[..]) {
        (Code::Dequantize, &[stored]) => {
            let real = real_constant(b, stored).context("it is not constant")?;
            one(b.constant(real))
        }
        (Code::Quantize | Code::Dequantize | Code::Custom | Code::If | Code::While, _) => Ok(None),
        _ => in_float(b, op, Restore::Now),
    }
}

fn real_constant(graph: &Graph, value: Value) -> Option<Tensor> {
    let stored = graph.as_constant(value)?;
    match graph.quantization(value) {
        Some(quantization) => quantization
            .fits(stored.shape())
            .then(|| stored.dequantized(quantization)),
        None => Some(stored.cast(DType::F32)),
    }
}

fn in_float(b: &mut Builder, op: &Op, restore: Restore) -> Replacement {
    let usage = Usage::of(b, op);
    if usage
        .operands()
        .any(|input| b.is_state(input) && usage.is_quantized(input))
    {
        return Ok(None);
    }
    let is_stored = |&position: &usize| {
        let input = op.inputs[position];
        let is_bias = Roles::of(op).biases.contains(&position) && b.quantization(input).is_some();
        usage.is_quantized(input) || (is_bias && usage.has_quantized_data())
    };
    let stored_positions: Vec<_> = (0..op.inputs.len()).filter(is_stored).collect();

    let mut inputs = op.inputs.clone();
    for position in stored_positions {
        let real = if restore == Restore::Now {
            real_constant(b, inputs[position])
        } else {
            None
        };
        inputs[position] = match real {
            Some(real) => b.constant(real),
            None => b.dequantize(inputs[position])?,
        };
    }

    let options = without_file_marks(op)
        .without(ASYMMETRIC_QUANTIZE_INPUTS)
        .without(POT_SCALE_INT16)
        .without(QUANTIZED_BIAS_TYPE);
    let mut results = b.emit_several(op.code, &inputs, options)?;
    for (result, &old) in results.iter_mut().zip(&op.outputs) {
        *result = stored_like(b, *result, old)?;
    }
    Ok(Some(results))
}

/// `value` with the scale and zero point of `old`, if that has any that matter.
fn stored_like(b: &mut Builder, value: Value, old: Value) -> Result<Value> {
    let dtype = b.dtype(old);
    match b.quantization(old).cloned() {
        Some(parameters) if dtype.size() <= 2 => b.quantize(value, dtype, parameters),
        _ => Ok(value),
    }
}

/// Counts the quantized ops that have gone back to float, by name.
#[derive(Default)]
pub struct BackInFloat(BTreeMap<String, usize>);

impl BackInFloat {
    /// `op` has been replaced by the ops created since `mark`.
    pub fn note(&mut self, graph: &Graph, op: &Op, mark: usize) {
        let gives_floats = |id| {
            !graph.is_erased(id)
                && Usage::of(graph, graph.op(id)).result_dtype() == Some(DType::F32)
        };
        let name = if op.code == Code::Dequantize {
            "weights behind DEQUANTIZE".into()
        } else if graph.is_quantized(op) && graph.ops_since(mark).any(gives_floats) {
            op.name()
        } else {
            return;
        };
        *self.0.entry(name).or_default() += 1;
    }

    pub fn warning(&self, platform: &Platform) -> Option<Diagnostic> {
        if self.0.is_empty() {
            return None;
        }
        let counts: Vec<_> = self
            .0
            .iter()
            .map(|(name, count)| format!("{name} ({count})"))
            .collect();
        Some(diagnostic!(
            NoQuantizedKernel,
            "{platform} lacks their quantized form, so these are in float: {}",
            counts.join(", ")
        ))
    }
}
