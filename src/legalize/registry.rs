//! The table of TensorFlow ops: a row per lowering, gathered from the families.

use super::node::Node;
use super::{Item, Scope, control, custom, lower, state};
use crate::ir::Value;
use crate::ops::Builder;
use crate::schema::Code;
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub(super) enum Lower {
    /// One TFLite op with the same operands.
    Direct(Code),
    One(fn(&mut Builder, &Node) -> Result<Value>),
    Several(fn(&mut Builder, &Node) -> Result<Vec<Value>>),
    /// For ops that deal in more than tensors: calls, control flow, lists and state.
    Structural(fn(&mut Scope, &Node) -> Result<Vec<Item>>),
}

#[derive(Clone, Copy)]
pub(super) struct Lowering {
    /// TensorFlow's names for the ops, separated by spaces.
    ops: &'static str,
    pub lower: Lower,
    pub ignored_attrs: &'static [&'static str],
    /// Whether it runs although an input failed, because it may not need that input.
    pub takes_failures: bool,
}

fn row(ops: &'static str, lower: Lower) -> Lowering {
    Lowering {
        ops,
        lower,
        ignored_attrs: &[],
        takes_failures: false,
    }
}

pub(super) fn direct(ops: &'static str, code: Code) -> Lowering {
    row(ops, Lower::Direct(code))
}

pub(super) fn one(ops: &'static str, lower: fn(&mut Builder, &Node) -> Result<Value>) -> Lowering {
    row(ops, Lower::One(lower))
}

pub(super) fn several(
    ops: &'static str,
    lower: fn(&mut Builder, &Node) -> Result<Vec<Value>>,
) -> Lowering {
    row(ops, Lower::Several(lower))
}

pub(super) fn structural(
    ops: &'static str,
    lower: fn(&mut Scope, &Node) -> Result<Vec<Item>>,
) -> Lowering {
    row(ops, Lower::Structural(lower))
}

impl Lowering {
    pub fn is_structural(&self) -> bool {
        matches!(self.lower, Lower::Structural(_))
    }

    /// Lists attributes that do not change the result.
    pub fn ignoring(self, ignored_attrs: &'static [&'static str]) -> Self {
        Lowering {
            ignored_attrs,
            ..self
        }
    }

    pub fn taking_failures(self) -> Self {
        Lowering {
            takes_failures: true,
            ..self
        }
    }
}

/// A title for the documentation, and the rows.
type Family = (&'static str, fn() -> Vec<Lowering>);

const FAMILIES: &[Family] = &[
    ("Graph structure", lower::structure::rows),
    ("Control flow", control::rows),
    ("JAX programs", super::xla_module::rows),
    ("Lists, arrays and stacks", state::list_rows),
    ("Variables", state::variable_rows),
    ("Optimizers", state::optimizer_rows),
    ("Hash tables", state::table_rows),
    ("Arithmetic and logic", lower::math::rows),
    ("Activations", lower::activation::rows),
    ("Gradients of activations", lower::gradient::rows),
    ("Shapes", lower::shape::rows),
    ("Slicing and joining", lower::slicing::rows),
    ("Indexing", lower::indexing::rows),
    ("Reductions", lower::reduce::rows),
    ("Matrix products", lower::matmul::rows),
    ("Linear algebra", lower::linalg::rows),
    ("Convolutions", lower::convolution::rows),
    ("Pooling", lower::pooling::rows),
    ("Normalization", lower::normalization::rows),
    ("Recurrent cells", lower::cells::rows),
    ("Images", lower::image::rows),
    (
        "Complex numbers and Fourier transforms",
        lower::signal::rows,
    ),
    ("Random numbers", lower::random::rows),
    ("Searching and sorting", lower::search::rows),
    ("Scattering and segments", lower::scatter::rows),
    ("Sparse and ragged tensors", lower::sparse::rows),
    ("Diagonals and bands", lower::diagonal::rows),
    ("Detection", lower::detection::rows),
    ("Trained quantization", lower::fake_quant::rows),
    ("Custom ops", custom::rows),
];

static LOWERINGS: LazyLock<FxHashMap<&str, Lowering>> = LazyLock::new(|| {
    let mut lowerings = FxHashMap::default();
    for lowering in FAMILIES.iter().flat_map(|(_, rows)| rows()) {
        for op in lowering.ops.split_whitespace() {
            let earlier = lowerings.insert(op, lowering);
            assert!(earlier.is_none(), "{op} has two lowerings");
        }
    }
    lowerings
});

pub(super) fn find(op: &str) -> Option<&'static Lowering> {
    LOWERINGS.get(op)
}

/// For a node whose op is the name of a function.
pub(super) fn direct_call() -> &'static Lowering {
    &LOWERINGS["PartitionedCall"]
}

/// Each family's title, and its ops in alphabetical order.
pub fn supported_ops() -> Vec<(&'static str, Vec<&'static str>)> {
    let mut families = Vec::new();
    for &(title, rows) in FAMILIES {
        let mut ops = Vec::new();
        for lowering in rows() {
            ops.extend(lowering.ops.split_whitespace());
        }
        ops.sort_unstable();
        families.push((title, ops));
    }
    families
}
