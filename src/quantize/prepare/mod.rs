//! Float rewrites that change no result, and let more of a model be quantized, or more accurately.

mod balance;
mod long_rows;
mod mean_square;
mod planes;
mod substitute;

pub use substitute::substitute_op;

use super::sites::{is_float, sites};
use super::{Quantize, Settings, whole_numbers};
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::ir::{Graph, Module, OPAQUE, Op, STATED_VERSION};
use crate::kernels::Platform;
use crate::ops::{Builder, lstm};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;

pub fn prepare(
    module: &mut Module,
    settings: &Settings,
    platform: &Platform,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<()> {
    let Some(mode) = settings.mode else {
        return Ok(());
    };
    for graph in &mut module.graphs {
        if mode != Quantize::Float16 {
            widen_halves(graph)?;
        }
        open_float_lstms(graph);
    }
    if sites(module).any(|site| {
        site.op
            .inputs
            .iter()
            .any(|&input| site.graph.quantization(input).is_some())
    }) {
        let warning = diagnostic!(
            NoEffect,
            "the model is already quantized, so only its float ops change"
        );
        diagnostics.push(warning.remedy("start from the float model"));
    }

    if matches!(mode, Quantize::Dynamic | Quantize::Int4) {
        super::routes::give_returned_weights_a_reader(
            module,
            super::choose::LEAST_INTEGER_ELEMENTS,
        )?;
    }
    let Some(dtype) = settings.activations() else {
        return balance::balance_raw_inputs(module, settings);
    };
    let exact = whole_numbers::truncated_values(module);
    for (index, graph) in module.graphs.iter_mut().enumerate() {
        let may_round =
            |op: &Op| !settings.keeps_float(op) && !exact.contains(&(index, op.output()));
        substitute::substitute(graph, dtype, platform, may_round)?;
    }
    Ok(())
}

/// Undoes the float16 storage of an existing file, so that its layers have constant weights again.
fn widen_halves(graph: &mut Graph) -> Result<()> {
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if let (Code::Dequantize, &[stored], &[restored]) =
            (op.code, &op.inputs[..], &op.outputs[..])
            && let Some(half) = graph
                .as_constant(stored)
                .filter(|half| half.dtype() == DType::F16)
            && !graph.outputs().contains(&restored)
        {
            let real = half.cast(DType::F32);
            Builder::try_replace(graph, id, |b| Ok(Some(vec![b.constant(real)])))?;
        }
    }
    Ok(())
}

/// A file's LSTM is opaque because of its states, which keeps it from the optimizer. Its weights may still shrink.
fn open_float_lstms(graph: &mut Graph) {
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if op.code == Code::UnidirectionalSequenceLstm && is_plain_float_lstm(graph, &op) {
            graph.set_attrs(id, op.attrs.clone().without(OPAQUE).without(STATED_VERSION));
        }
    }
}

fn is_plain_float_lstm(graph: &Graph, op: &Op) -> bool {
    let has = |operand| {
        op.inputs
            .get(operand)
            .is_some_and(|&input| is_float(graph, input))
    };
    let rank = |operand: usize| graph.ty(op.inputs[operand]).rank();
    op.outputs.len() == 1
        && lstm::is_plain(&op.attrs, has)
        && rank(0) == Some(3)
        && rank(lstm::STATES.start) == Some(2)
}
