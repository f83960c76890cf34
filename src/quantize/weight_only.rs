//! The modes that shrink weights and leave activations in float.

mod four_bits;

use super::kernels::{self, Rule};
use super::tables::{self, Lookup};
use super::{Quantize, Settings, balance, weights, whole_numbers};
use crate::ir::{Attrs, Graph, Module, Op, OpId, PINNED_VERSION, Value};
use crate::ops::{self, Builder, Site, lstm};
use crate::schema::Code;
use crate::schema::keys::{ADJ_Y, ASYMMETRIC_QUANTIZE_INPUTS};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Smaller weights gain too little to be worth their error.
const LEAST_INTEGER_ELEMENTS: usize = 1024;
const LEAST_HALF_ELEMENTS: usize = 32;

pub fn compress(
    module: &mut Module,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let mut changed = false;
    balance::balance_raw_inputs(module, settings)?;
    let exact = whole_numbers::exact_values(module);
    for (index, graph) in module.graphs.iter_mut().enumerate() {
        let mut compressor = Compressor {
            settings,
            is_trained: module.is_quantization_aware,
            restored: FxHashMap::default(),
        };
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            let is_exact = op
                .inputs
                .iter()
                .any(|&input| exact.contains(&(index, input)))
                && op
                    .outputs
                    .iter()
                    .any(|&output| exact.contains(&(index, output)));
            if !op.is_pinned() && !settings.keeps_float(&op) && !is_exact {
                changed |= compressor.op(&mut Builder::before(graph, id), id, &op)?;
            }
        }
    }
    warnings.extend(
        (settings.mode == Some(Quantize::Int4))
            .then(|| four_bits::slow_convolutions(module))
            .flatten(),
    );
    warnings.extend(
        settings
            .block_size
            .and_then(|size| four_bits::without_blocks(module, size)),
    );
    if !changed
        && matches!(
            settings.mode,
            Some(Quantize::Float16 | Quantize::Dynamic | Quantize::Int4)
        )
    {
        warnings.push("the model has no float weights that are large enough to quantize".into());
    }
    Ok(())
}

/// Undoes the float16 storage of an existing file, so that its layers have constant weights again.
pub fn widen_halves(graph: &mut Graph) {
    for id in graph.op_ids().collect::<Vec<_>>() {
        let op = graph.op(id).clone();
        if let (Code::Dequantize, &[stored], &[restored]) =
            (op.code, &op.inputs[..], &op.outputs[..])
            && let Some(half) = graph
                .as_constant(stored)
                .filter(|half| half.dtype() == DType::F16)
            && !graph.outputs().contains(&restored)
        {
            let real = graph.add_value(half.cast(DType::F32).into());
            graph.replace_uses(restored, real);
            graph.erase(id);
        }
    }
}

/// Gives each fused LSTM int8 weights. Its activations stay float, even where the other ops run on integers.
pub fn compress_recurrent(module: &mut Module, settings: &Settings) -> Result<()> {
    let compressor = Compressor {
        settings,
        is_trained: module.is_quantization_aware,
        restored: FxHashMap::default(),
    };
    for graph in &mut module.graphs {
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            if op.code == Code::UnidirectionalSequenceLstm
                && !op.is_pinned()
                && !settings.keeps_float(&op)
            {
                compressor.make_hybrid(&mut Builder::before(graph, id), id, &op, None)?;
            }
        }
    }
    Ok(())
}

/// Gives a scale per row to each table that has stayed in float because one scale would erase rows.
pub fn compress_uneven_tables(module: &mut Module, settings: &Settings) -> Result<()> {
    let exact = whole_numbers::exact_values(module);
    for (index, graph) in module.graphs.iter_mut().enumerate() {
        for id in graph.op_ids().collect::<Vec<_>>() {
            let op = graph.op(id).clone();
            let is_free = !op.is_pinned() && !settings.keeps_float(&op);
            if is_free
                && tables::one_scale_erases_rows(graph, &op)
                && !exact.contains(&(index, op.output()))
            {
                scale_each_row(&mut Builder::before(graph, id), id, &op, settings)?;
            }
        }
    }
    Ok(())
}

/// Returns whether the op changed. If not, its table stays in float.
fn scale_each_row(b: &mut Builder, id: OpId, op: &Op, settings: &Settings) -> Result<bool> {
    /// A row's scale and zero point take as many bytes as three floats.
    const LEAST_ROW_ELEMENTS: usize = 8;
    let Some(lookup) = Lookup::of(b, op).filter(|_| !settings.per_tensor) else {
        return Ok(false);
    };
    let Some(real) = float_constant(b, lookup.table, LEAST_INTEGER_ELEMENTS) else {
        return Ok(false);
    };
    let is_wide = real.len() >= LEAST_ROW_ELEMENTS * real.shape()[0];
    let Some(scales) = weights::symmetric(&real, Some(0), DType::I8).filter(|_| is_wide) else {
        return Ok(false);
    };

    let table = stored_constant(b, &real, scales, DType::I8);
    let ty = b.ty(op.output()).clone();
    let rows = Lookup { table, ..lookup }.emit(b, ty, 4)?;
    replace(b, id, rows);
    Ok(true)
}

pub fn pinned(attrs: &Attrs, version: u32) -> Attrs {
    attrs.clone().with(PINNED_VERSION, version.into())
}

/// Removes an op with one result, for which `new` now stands.
pub fn replace(graph: &mut Graph, id: OpId, new: Value) {
    let old = graph.op(id).output();
    graph
        .value_name(old)
        .map(Into::into)
        .into_iter()
        .for_each(|name| graph.set_value_name(new, name));
    graph.replace_uses(old, new);
    graph.erase(id);
}

pub fn stored_constant(
    graph: &mut Graph,
    real: &Tensor,
    quantization: Quantization,
    dtype: DType,
) -> Value {
    let value = graph.add_value(real.quantized(&quantization, dtype).into());
    graph.set_quantization(value, quantization.into());
    value
}

pub fn dequantize(b: &mut Builder, stored: Value) -> Result<Value> {
    let version = match b.dtype(stored) {
        DType::I8
            if b.quantization(stored)
                .is_some_and(|quantization| quantization.is_per_channel()) =>
        {
            5
        }
        DType::I8 => 2,
        _ => 3,
    };
    let ty = b.ty(stored).with_dtype(DType::F32);
    Ok(b.emit_declared(
        Code::Dequantize,
        &[stored],
        pinned(&Attrs::default(), version),
        vec![ty],
    )?[0])
}

struct Compressor<'a> {
    settings: &'a Settings<'a>,
    is_trained: bool,
    /// Each float constant that is now the result of a DEQUANTIZE.
    restored: FxHashMap<Value, Value>,
}

impl Compressor<'_> {
    /// Returns whether the op changed.
    fn op(&mut self, b: &mut Builder, id: OpId, op: &Op) -> Result<bool> {
        let channel_axis = kernels::kernel(op).and_then(|kernel| {
            if let Rule::Layer(layout) = kernel.rule {
                Some(layout.channel_axis)
            } else {
                None
            }
        });

        let hybrid = match self.settings.mode {
            Some(Quantize::Int4)
                if self.settings.per_tensor && tables::one_scale_erases_rows(b, op) =>
            {
                return Ok(false);
            }
            Some(Quantize::Int4) if self.make_four_bits(b, id, op)? => true,
            Some(Quantize::Dynamic | Quantize::Int4) if tables::one_scale_erases_rows(b, op) => {
                return scale_each_row(b, id, op, self.settings);
            }
            Some(Quantize::Dynamic | Quantize::Int4) => {
                self.make_hybrid(b, id, op, channel_axis)?
            }
            _ => false,
        };
        if hybrid {
            return Ok(true);
        }
        let mut inputs = op.inputs.clone();
        for (operand, input) in inputs.iter_mut().enumerate() {
            let (is_weights, axis) = (
                weight_operands(op).contains(&operand),
                channel_axis.filter(|_| operand == 1),
            );
            if !self.restored.contains_key(input)
                && let Some(stored) = self.smaller_form(b, op, *input, is_weights, axis)
            {
                self.restored.insert(*input, dequantize(b, stored)?);
            }
            *input = self.restored.get(input).copied().unwrap_or(*input);
        }
        b.set_inputs(id, &inputs);
        Ok(inputs != op.inputs)
    }

    /// For an operand that the kernel takes only in float32. `weights_axis` is set for a layer's weights.
    fn smaller_form(
        &self,
        b: &mut Builder,
        op: &Op,
        value: Value,
        is_weights: bool,
        weights_axis: Option<usize>,
    ) -> Option<Value> {
        let real = float_constant(b, value, 1)?;
        if let Some(grid) = weights_axis
            .filter(|_| self.is_trained)
            .and_then(|axis| weights::exact(&real, Some(axis), false))
        {
            return Some(stored_constant(b, &real, grid, DType::I8));
        }
        match self.settings.mode? {
            Quantize::Float16
                if real.len() >= LEAST_HALF_ELEMENTS
                    && fits_half(
                        &real,
                        is_weights,
                        vital_axis(b, op, weights_axis).filter(|_| is_weights),
                    ) =>
            {
                Some(b.constant(real.cast(DType::F16)))
            }
            Quantize::Dynamic | Quantize::Int4
                if is_weights
                    && real.len() >= LEAST_INTEGER_ELEMENTS
                    && op.code != Code::UnidirectionalSequenceLstm =>
            {
                let by = weights::symmetric(
                    &real,
                    weights_axis.filter(|_| !self.settings.per_tensor),
                    DType::I8,
                )?;
                Some(stored_constant(b, &real, by, DType::I8))
            }
            _ => None,
        }
    }

    /// Gives an op int8 weights, where its kernel takes them beside a float input.
    fn make_hybrid(
        &self,
        b: &mut Builder,
        id: OpId,
        op: &Op,
        channel_axis: Option<usize>,
    ) -> Result<bool> {
        let (axis, float_version) = (
            channel_axis.filter(|_| !self.settings.is_per_tensor(op)),
            ops::row(op.code)?.needed_version(&Site::of(b, op)),
        );
        let by_axis = |per_channel, per_tensor| {
            if axis.is_some() {
                per_channel
            } else {
                per_tensor
            }
        };
        let is_one_matrix = |value: Value| {
            b.ty(value)
                .sizes()
                .is_some_and(|sizes| sizes.iter().rev().skip(2).all(|&size| size == 1))
        };
        let version = match op.code {
            // The hybrid kernel has no groups.
            Code::Conv2d if float_version == 1 => by_axis(5, 2),
            Code::DepthwiseConv2d if axis.is_some() => 6,
            Code::TransposeConv => 2,
            Code::FullyConnected => by_axis(12, 9),
            // It gives wrong results for a stack of matrices.
            Code::BatchMatmul if !op.attrs.get(ADJ_Y) && is_one_matrix(op.inputs[1]) => 4,
            Code::UnidirectionalSequenceLstm => 3,
            Code::EmbeddingLookup => 3,
            Code::Gather => 2,
            _ => return Ok(false),
        };
        let mut inputs = op.inputs.clone();
        for input in inputs.get_mut(weight_operands(op)).unwrap_or_default() {
            let Some(real) = float_constant(b, *input, LEAST_INTEGER_ELEMENTS) else {
                return Ok(false);
            };
            let trained = self
                .is_trained
                .then(|| weights::exact(&real, axis, true))
                .flatten();
            let trained = trained.map(|grid| per_channel(grid, &real, axis));
            let Some(quantization) = trained.or_else(|| weights::symmetric(&real, axis, DType::I8))
            else {
                return Ok(false);
            };
            *input = stored_constant(b, &real, quantization, DType::I8);
        }
        let attrs = pinned(&op.attrs, version.max(float_version));
        if op.code != Code::Gather {
            b.set_inputs(id, &inputs);
            let is_optional = op
                .code
                .fields()
                .iter()
                .any(|field| field.name == ASYMMETRIC_QUANTIZE_INPUTS.name);
            b.set_attrs(
                id,
                if is_optional {
                    attrs.with(ASYMMETRIC_QUANTIZE_INPUTS, true)
                } else {
                    attrs
                },
            );
            return Ok(true);
        }
        // Only the rows that are picked need restoring.
        let (ty, quantization) = (
            b.ty(op.output()).with_dtype(DType::I8),
            b.quantization(inputs[0]).cloned(),
        );
        let picked = b.emit_declared(Code::Gather, &inputs, attrs, vec![ty])?[0];
        quantization
            .into_iter()
            .for_each(|quantization| b.set_quantization(picked, quantization));
        let result = dequantize(b, picked)?;
        b.replace_uses(op.output(), result);
        b.erase(id);
        Ok(true)
    }
}

/// The operands that hold weights, where they are constant.
fn weight_operands(op: &Op) -> Range<usize> {
    use Code::*;
    match op.code {
        Conv2d | DepthwiseConv2d | TransposeConv | Conv3d | Conv3dTranspose => 1..2,
        FullyConnected | BatchMatmul | EmbeddingLookup => 1..2,
        UnidirectionalSequenceLstm => lstm::INPUT_WEIGHTS.start..lstm::RECURRENT_WEIGHTS.end,
        Gather => 0..1,
        _ => 0..0,
    }
}

/// Repeats a single scale for each channel, for the kernels that want one each.
pub fn per_channel(grid: Quantization, real: &Tensor, axis: Option<usize>) -> Quantization {
    match axis.filter(|&axis| !grid.is_per_channel() && real.shape()[axis] > 1) {
        Some(axis) => Quantization::symmetric(vec![grid.scales[0]; real.shape()[axis]], axis),
        None => grid,
    }
}

fn float_constant(graph: &Graph, value: Value, least_elements: usize) -> Option<Tensor> {
    graph
        .as_constant(value)
        .filter(|tensor| tensor.dtype() == DType::F32 && tensor.len() >= least_elements)
        .cloned()
}

/// The axis of an op's weights along which each slice matters however small it is: a table's rows, and the channels of
/// a layer that gives a result, which may each have a unit of their own.
fn vital_axis(graph: &Graph, op: &Op, channel_axis: Option<usize>) -> Option<usize> {
    if Lookup::of(graph, op).is_some() {
        return Some(0);
    }
    channel_axis.filter(|_| graph.users(op.output()).any(|user| user == OpId::RETURN))
}

/// Weights may lose their smallest values beside larger ones. Any other constant may be an epsilon or
/// a mask, so each of its elements must keep its size. Whole numbers may be ids, and must stay as they are.
fn fits_half(real: &Tensor, is_weights: bool, vital_axis: Option<usize>) -> bool {
    const HALF_NORMALS: std::ops::RangeInclusive<f32> = 6.2e-5..=65504.0;
    const MOST_EXACT_WHOLE: f32 = 2048.0;
    let fits = |magnitude: &f32| *magnitude == 0.0 || HALF_NORMALS.contains(magnitude);
    let is_table = real.len() >= 16 * LEAST_INTEGER_ELEMENTS;
    let magnitudes = if is_weights || is_table {
        let wide_slices = vital_axis.filter(|&axis| real.len() >= 4 * real.shape()[axis]);
        weights::magnitudes(real, wide_slices)
    } else {
        Some(real.values::<f32>().iter().map(|x| x.abs()).collect())
    };
    let Some(magnitudes) = magnitudes else {
        return false;
    };
    let loses_ids = || {
        magnitudes.iter().any(|&most| most > MOST_EXACT_WHOLE)
            && whole_numbers::is_whole(real)
            && real.cast(DType::F16).cast(DType::F32) != *real
    };
    magnitudes.iter().all(fits) && !loses_ids()
}
