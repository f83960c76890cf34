//! One op as a target's table sees it. A file may hold anything, so no accessor assumes that an operand exists.

use crate::ir::{AttrType, Graph, INTERMEDIATES, Op, Value};
use crate::ops::{self, Class};
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code, Key};
use crate::tensor::{DType, Quantization};

pub struct Usage<'a> {
    pub graph: &'a Graph,
    pub op: &'a Op,
    pub(super) floats_become: Option<DType>,
}

/// How a tensor holds its numbers. Many kernels take int8 only in one of the two ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain(DType),
    Quantized(DType),
}

impl<'a> Usage<'a> {
    pub fn of(graph: &'a Graph, op: &'a Op) -> Usage<'a> {
        Usage {
            graph,
            op,
            floats_become: None,
        }
    }

    pub fn attr<T: AttrType>(&self, key: Key<T>) -> T {
        self.op.attrs.get(key)
    }

    pub fn operand(&self, index: usize) -> Option<Value> {
        self.op
            .inputs
            .get(index)
            .copied()
            .filter(|&input| input != Value::ABSENT)
    }

    pub fn operands(&self) -> impl Iterator<Item = Value> {
        self.op
            .inputs
            .iter()
            .copied()
            .filter(|&input| input != Value::ABSENT)
    }

    pub fn result(&self) -> Option<Value> {
        self.op.outputs.first().copied()
    }

    /// The operands and the results.
    pub fn tensors(&self) -> impl Iterator<Item = Value> {
        let results = self
            .op
            .outputs
            .len()
            .saturating_sub(self.attr(INTERMEDIATES) as usize);
        self.operands()
            .chain(self.op.outputs[..results].iter().copied())
    }

    /// Those of them that are not constant.
    pub fn activations(&self) -> impl Iterator<Item = Value> {
        self.tensors()
            .filter(|&value| self.graph.as_constant(value).is_none())
    }

    /// The first operand that holds data, as opposed to shapes, axes and indices.
    pub fn data(&self) -> Option<Value> {
        self.operand(ops::row(self.op.code).map_or(0, |row| row.data.start))
    }

    pub fn form_of(&self, value: Value) -> Form {
        match (self.graph.dtype(value), self.floats_become) {
            (DType::F32, Some(dtype)) => Form::Quantized(dtype),
            (dtype, _) if self.is_quantized(value) => Form::Quantized(dtype),
            (dtype, _) => Form::Plain(dtype),
        }
    }

    /// Files also give parameters to wide integers, where they change nothing about the kernel.
    pub fn is_quantized(&self, value: Value) -> bool {
        let ty = self.graph.ty(value);
        ty.is_quantized() && ty.dtype.size() <= 2
    }

    pub fn has_quantized_data(&self) -> bool {
        self.data().is_some_and(|data| self.is_quantized(data))
    }

    /// Whether it computes floats from quantized weights.
    pub fn is_hybrid(&self) -> bool {
        !matches!(
            self.op.code,
            Code::Dequantize | Code::Custom | Code::While | Code::If
        ) && self.result_dtype() == Some(DType::F32)
            && self
                .operands()
                .any(|input| self.is_quantized(input) && self.graph.as_constant(input).is_some())
    }

    pub fn dtype(&self, index: usize) -> Option<DType> {
        self.operand(index).map(|input| self.graph.dtype(input))
    }

    pub fn result_dtype(&self) -> Option<DType> {
        self.result().map(|result| self.graph.dtype(result))
    }

    pub fn is_computed(&self, index: usize) -> bool {
        self.operand(index)
            .is_some_and(|input| !self.is_stored(input))
    }

    /// Delegates see through the DEQUANTIZE of a constant.
    fn is_stored(&self, value: Value) -> bool {
        let stored = match self.graph.producer(value).map(|id| self.graph.op(id)) {
            Some(source) if source.code == Code::Dequantize => {
                source.inputs.first().copied().unwrap_or(value)
            }
            _ => value,
        };
        self.graph.as_constant(stored).is_some()
    }

    /// Empty unless the operand is an integer constant.
    pub fn ints(&self, index: usize) -> Vec<i64> {
        self.operand(index)
            .and_then(|input| self.graph.fact(input).ints())
            .unwrap_or_default()
    }

    pub fn quantization(&self, index: usize) -> Option<&Quantization> {
        self.graph
            .quantization(self.operand(index)?)
            .map(|quantization| &**quantization)
    }

    /// With -1 for an open size, and empty where the rank is unknown.
    pub fn sizes_of(&self, value: Value) -> Vec<i64> {
        self.graph.ty(value).sizes().unwrap_or_default()
    }

    pub fn sizes(&self, index: usize) -> Vec<i64> {
        self.operand(index)
            .map_or(Vec::new(), |input| self.sizes_of(input))
    }

    pub fn result_sizes(&self) -> Vec<i64> {
        self.result()
            .map_or(Vec::new(), |result| self.sizes_of(result))
    }

    pub fn is_static(&self) -> bool {
        let is_handle = |value| self.graph.dtype(value) == DType::Resource;
        self.tensors()
            .all(|value| is_handle(value) || self.graph.ty(value).shape().is_some())
    }

    /// The highest of any operand or result.
    pub fn rank(&self) -> usize {
        self.tensors()
            .filter_map(|value| self.graph.ty(value).rank())
            .max()
            .unwrap_or(0)
    }

    pub fn class(&self) -> Class {
        ops::row(self.op.code).map_or(Class::Other, |row| row.class)
    }

    pub fn broadcasts(&self) -> bool {
        let mut types = self.operands().map(|input| self.graph.ty(input));
        self.class() == Class::Elementwise
            && types
                .next()
                .is_some_and(|first| types.any(|ty| !ty.same_shape(first)))
    }

    pub fn has_activation(&self) -> bool {
        self.attr(FUSED_ACTIVATION_FUNCTION) != Activation::None
    }

    /// The op version that the file will state for it, at the least.
    pub fn version(&self) -> u32 {
        super::version(self.graph, self.op)
    }
}

pub fn usages(module: &crate::ir::Module) -> impl Iterator<Item = Usage<'_>> {
    module
        .graphs
        .iter()
        .flat_map(|graph| graph.ops().map(move |op| Usage::of(graph, op)))
}
