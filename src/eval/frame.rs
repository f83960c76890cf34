//! The tensors of one run of a graph. Each is dropped with its last read.

use super::{Evaluator, Observer};
use crate::budget;
use crate::ir::{Graph, Op, Value};
use crate::tensor::{DType, Quantization, Tensor};
use anyhow::{Context, Result};

#[derive(Clone)]
struct Live {
    tensor: Tensor,
    reads_to_come: usize,
}

#[derive(Clone)]
pub struct Frame<'a> {
    evaluator: &'a Evaluator<'a>,
    index: usize,
    graph: &'a Graph,
    /// By value.
    slots: Vec<Option<Live>>,
    live_bytes: u64,
}

impl<'a> Frame<'a> {
    pub fn new(evaluator: &'a Evaluator<'a>, index: usize) -> Self {
        let graph = &evaluator.module.graphs[index];
        Frame {
            evaluator,
            index,
            graph,
            slots: vec![None; graph.value_capacity()],
            live_bytes: 0,
        }
    }

    pub fn store(
        &mut self,
        values: &[Value],
        tensors: Vec<Tensor>,
        observer: Observer,
    ) -> Result<()> {
        for (&value, tensor) in values.iter().zip(tensors) {
            let bytes = tensor.byte_len() as u64;
            match tensor.stored() {
                Some(_) => budget::admit_run_bytes(self.live_bytes + bytes, 0)?,
                None => budget::admit_run_bytes(self.live_bytes, bytes)?,
            }
            let tensor = tensor.materialized();
            observer(self.index, value, &as_real(self.graph, value, &tensor));

            let reads_to_come = self.graph.users(value).len();
            if reads_to_come > 0 {
                self.live_bytes += bytes;
                self.slots[value.index()] = Some(Live {
                    tensor,
                    reads_to_come,
                });
            }
        }
        Ok(())
    }

    /// Fills in the operands that are not among the op's `constants`.
    pub fn operands(
        &mut self,
        op: &Op,
        mut constants: Vec<Option<Tensor>>,
    ) -> Result<Vec<Option<Tensor>>> {
        for (operand, &value) in constants.iter_mut().zip(&op.inputs) {
            if operand.is_none() && value != Value::ABSENT {
                *operand = Some(self.read(value)?);
            }
        }
        Ok(constants)
    }

    pub fn outputs(&mut self) -> Result<Vec<Tensor>> {
        let outputs = self.graph.outputs().iter();
        outputs.map(|&output| self.read(output)).collect()
    }

    /// A tensor that is still to be read. Looking at it counts as no read.
    pub fn peek(&self, value: Value) -> Option<&Tensor> {
        Some(&self.slots[value.index()].as_ref()?.tensor)
    }

    fn read(&mut self, value: Value) -> Result<Tensor> {
        let slot = &mut self.slots[value.index()];
        if let Some(Live {
            tensor,
            reads_to_come,
        }) = slot.take()
        {
            if reads_to_come > 1 {
                *slot = Some(Live {
                    tensor: tensor.clone(),
                    reads_to_come: reads_to_come - 1,
                });
            } else {
                self.live_bytes -= tensor.byte_len() as u64;
            }
            return Ok(tensor);
        }
        match self.graph.as_constant(value) {
            Some(constant) => Ok(self
                .evaluator
                .constants
                .ready(self.index, value, constant, false)),
            None => self
                .fresh_state(value)
                .context("a tensor is read that nothing computes"),
        }
    }

    /// A recurrent state that nothing sets is as it is after a reset.
    fn fresh_state(&self, value: Value) -> Option<Tensor> {
        let shape = self
            .graph
            .ty(value)
            .shape()
            .filter(|_| self.graph.is_state(value))?;
        Some(as_stored(
            self.graph,
            value,
            &Tensor::zeros(DType::F32, &shape),
        ))
    }
}

/// The parameters of `value`, if they can be applied to `tensor`.
fn quantization<'a>(graph: &'a Graph, value: Value, tensor: &Tensor) -> Option<&'a Quantization> {
    let quantization = graph.quantization(value)?;
    let applies = graph.dtype(value).is_integer()
        && tensor.dtype().size() > 0
        && quantization.fits(tensor.shape());
    applies.then_some(&**quantization)
}

/// The real numbers that `value` stands for when it holds `stored`. They are worked out only if they are read.
pub fn as_real(graph: &Graph, value: Value, stored: &Tensor) -> Tensor {
    match quantization(graph, value, stored) {
        Some(quantization) => stored.dequantized(quantization),
        None => stored.clone(),
    }
}

pub fn as_stored(graph: &Graph, value: Value, real: &Tensor) -> Tensor {
    match quantization(graph, value, real) {
        Some(quantization) => real.quantized(quantization, graph.dtype(value)),
        None => real.clone(),
    }
}
