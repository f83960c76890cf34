//! Ops that leave the converter as custom ops.
//!
//! There are four ways to one. A call of an annotated function is fused (`composite`, `contracts`); a TensorFlow op has a
//! well-known custom kernel (`kernels`); an op without a lowering is passed on as it is (`foreign`); or a rule of the
//! library's user asks for it (`rule`). A fusion counts only if the op computes what the function does (`trial`).

mod attrs;
mod composite;
mod contracts;
mod detection;
mod foreign;
mod kernels;
mod rule;
mod trial;

pub(super) use kernels::rows;
pub use rule::{CustomOp, CustomOpRule, OpCall, TensorType};

use super::Item;
use crate::ir::{Attrs, CUSTOM_CODE, CUSTOM_OPTIONS, Dim, KEPT, Type, Value};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Context, Result};

/// Emits the custom op `name`. Nothing can infer the `types` of its results, so they are declared.
fn emit(
    b: &mut Builder,
    name: &str,
    inputs: &[Value],
    options: Vec<u8>,
    types: Vec<Type>,
) -> Result<Vec<Value>> {
    let attrs = Attrs::default()
        .with(CUSTOM_CODE, name.into())
        .with(CUSTOM_OPTIONS, options.into());
    b.emit_declared(Code::Custom, inputs, attrs, types)
}

/// Keeps the op that gives `results` even if nothing reads them. One without results is kept anyway.
fn keep_for_effect(b: &mut Builder, results: &[Value]) {
    if let Some(id) = results.first().and_then(|&result| b.producer(result)) {
        let attrs = b.op(id).attrs.clone();
        b.set_attrs(id, attrs.with(KEPT, true));
    }
}

/// The dims of an operand that a kernel takes only as float32 of rank `N`.
fn float_dims<const N: usize>(b: &Builder, value: Value, what: &str) -> Result<[Dim; N]> {
    let ty = b.ty(value);
    let required = Type::of_rank(DType::F32, Some(N));
    ty.merge(&required)
        .and_then(|merged| merged.dims.as_deref()?.try_into().ok())
        .with_context(|| format!("{what} must be float32 with {N} axes, but is {ty}"))
}

fn tensor_items(values: Vec<Value>) -> Vec<Item> {
    values.into_iter().map(Item::Tensor).collect()
}
