//! A module's constants during evaluation.
//!
//! Most are recipes over a mapped file. If all fit a budget, each runs once and its result is kept. Otherwise the large ones
//! run for each use, and their pages are then handed back, so that a model needs little more memory than its largest layer.

use crate::ir::{Graph, Module, Value};
use crate::ops::prepared_filter;
use crate::tensor::{DType, Tensor};
use rustc_hash::FxHashSet;
use std::sync::OnceLock;

const MOST_KEPT_BYTES: usize = 112 << 20;
/// A constant up to this size is always kept.
const SMALL_BYTES: usize = 16 << 10;

pub struct Constants {
    /// By graph and value.
    kept: Vec<Vec<OnceLock<Tensor>>>,
    pub are_streamed: bool,
}

impl Constants {
    pub fn new(module: &Module) -> Constants {
        let graphs = module.graphs.iter();
        let slots = |graph: &Graph| vec![OnceLock::new(); graph.value_capacity()];
        Constants {
            kept: graphs.clone().map(slots).collect(),
            are_streamed: graphs.map(constant_bytes).sum::<usize>() > MOST_KEPT_BYTES,
        }
    }

    /// `constant` is what graph `index` has for `value`. The result's elements lie in memory, unless they are all equal.
    pub fn ready(&self, index: usize, value: Value, constant: &Tensor, is_filter: bool) -> Tensor {
        if constant.splat_element().is_some() || constant.dtype().size() == 0 {
            return constant.clone();
        }
        if self.are_streamed && constant.byte_len() > SMALL_BYTES {
            return copy(constant, is_filter);
        }
        let kept = &self.kept[index][value.index()];
        kept.get_or_init(|| copy(constant, is_filter)).clone()
    }
}

fn constant_bytes(graph: &Graph) -> usize {
    let operands: FxHashSet<_> = graph.ops().flat_map(|op| &op.inputs).collect();
    let constants = operands.iter().filter_map(|&&own| graph.as_constant(own));
    constants.map(Tensor::byte_len).sum()
}

fn copy(constant: &Tensor, is_filter: bool) -> Tensor {
    let is_float_filter = is_filter && constant.dtype() == DType::F32 && constant.rank() == 4;
    let copy = if is_float_filter {
        prepared_filter(constant)
    } else {
        constant.copied()
    };
    constant.release();
    copy
}
