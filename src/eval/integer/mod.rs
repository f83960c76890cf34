//! Runs quantized ops as the runtimes' reference kernels do: in integers, with their rounding and their overflow.
//!
//! A kernel works on *steps*: stored integers less their zero point. It gets from its operands' scales to its result's with
//! a [`Multiplier`](multiplier::Multiplier), adds the result's zero point, and clamps. The scheme is that of Jacob et al.,
//! "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference" (2018).
//!
//! Whether a multiplier is worked out in float32 or in float64 decides the last bit of a result, so each function here
//! does as its kernel does. `converter-tests/differential/test_integer_kernels.py` compares them on the real runtimes.

mod activations;
mod arithmetic;
mod fixed_point;
mod format;
mod layers;
mod lstm;
mod movement;
mod multiplier;
mod normalization;
mod products;
mod reduce;
mod resize;
mod sigmoid;
mod tables;

pub use lstm::run as lstm;

use super::Runtime;
use crate::budget;
use crate::ir::{Graph, Op, Value};
use crate::ops;
use crate::schema::Code;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result};
use format::{Format, Output, Stored};

/// One run of an op. Its operands are as they are stored.
pub struct Call<'a> {
    pub runtime: Runtime,
    pub graph: &'a Graph,
    pub op: &'a Op,
    pub operands: &'a [Option<Tensor>],
}

/// `None` for an op that has no integer kernel, or whose kernel computes in float.
pub fn evaluate(call: &Call) -> Result<Option<Vec<Tensor>>> {
    if movement::takes(call) {
        return movement::evaluate(call).map(Some);
    }
    let Some(kernel) = kernel(call) else {
        return Ok(None);
    };
    // A kernel whose result may be larger than its input asks for its shape.
    call.admit(0)?;
    Ok(Some(vec![kernel(call)?]))
}

fn kernel(call: &Call) -> Option<fn(&Call) -> Result<Tensor>> {
    use Code::*;
    let code = call.op.code;
    let data = ops::Roles::of(call.op).input.unwrap_or(0);
    let Some(input) = call.format_of_operand(data) else {
        let is_quantizing = code == Quantize && call.format_of_result().is_some();
        return is_quantizing.then_some(arithmetic::quantize);
    };
    if matches!(
        code,
        Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual
    ) {
        return Some(arithmetic::compare);
    }

    call.format_of_result()?;
    Some(match code {
        Conv2d | DepthwiseConv2d | TransposeConv | FullyConnected => layers::layer,
        BatchMatmul => layers::batch_matmul,
        Add | Sub => arithmetic::add,
        Mul => arithmetic::multiply,
        Div => arithmetic::divide,
        SquaredDifference => arithmetic::squared_difference,
        Prelu => arithmetic::prelu,
        Quantize => arithmetic::requantize,
        Relu | Relu6 | ReluN1To1 | Relu0To1 => activations::clamp,
        LeakyRelu => activations::leaky_relu,
        Abs => activations::abs,
        Sqrt => activations::sqrt,
        Rsqrt => activations::rsqrt,
        HardSwish => activations::hard_swish,
        Exp | Log | Elu | Gelu => activations::tabulated,
        Logistic | Tanh => sigmoid::evaluate,
        Softmax => normalization::softmax,
        LogSoftmax => normalization::log_softmax,
        L2Normalization => normalization::l2_normalization,
        Mean | Sum => reduce::mean_or_sum,
        ReduceProd => reduce::product,
        AveragePool2d => reduce::average_pool,
        ResizeBilinear if input.dtype != DType::U8 => resize::bilinear,
        _ => return None,
    })
}

impl Call<'_> {
    fn tensor(&self, operand: usize) -> Result<&Tensor> {
        self.optional(operand).context("an operand is absent")
    }

    fn optional(&self, operand: usize) -> Option<&Tensor> {
        self.operands.get(operand)?.as_ref()
    }

    fn format_of(&self, value: Value) -> Option<Format> {
        Format::new(self.graph.dtype(value), self.graph.quantization(value)?)
    }

    fn format_of_operand(&self, operand: usize) -> Option<Format> {
        let tensor = self.optional(operand)?;
        let format = self.format_of(self.op.inputs[operand])?;
        (format.dtype == tensor.dtype()).then_some(format)
    }

    fn format_of_result(&self) -> Option<Format> {
        self.format_of(*self.op.outputs.first()?)
    }

    fn stored(&self, operand: usize) -> Result<Stored> {
        let format = self.format_of_operand(operand);
        Ok(Stored {
            tensor: self.tensor(operand)?.clone(),
            format: format.with_context(|| {
                format!("its operand {operand} must be quantized, with one scale")
            })?,
        })
    }

    /// Where the result goes, within the bounds of any fused activation.
    fn output(&self) -> Result<Output> {
        let format = self
            .format_of_result()
            .context("its result must be quantized")?;
        Output::activated(format, self.op.attrs.get(FUSED_ACTIVATION_FUNCTION))
    }

    /// Also checks that the operands' shapes fit each other.
    fn result_shape(&self) -> Result<Vec<usize>> {
        let as_float = |(position, operand): (usize, &Option<Tensor>)| match operand {
            Some(tensor) if self.graph.ty(self.op.inputs[position]).is_quantized() => {
                Some(Tensor::zeros(DType::F32, tensor.shape()))
            }
            _ => operand.clone(),
        };
        let operands: Vec<_> = self.operands.iter().enumerate().map(as_float).collect();
        let shape = ops::result_shape(self.op.code, &self.op.attrs, &operands)?;
        self.admit(shape.iter().product())?;
        Ok(shape)
    }

    /// Comes before a kernel writes that many elements.
    fn admit(&self, written: usize) -> Result<()> {
        let work = ops::Work::of(
            self.op.code,
            &self.op.attrs,
            self.operands.iter().map(Option::as_ref),
        );
        budget::admit_run_steps(work.steps(written as u64))?;
        budget::admit_scratch(work.scratch(written as u64, DType::I64))
    }
}
