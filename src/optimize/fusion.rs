//! Moves an activation into the op before it.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value};
use crate::ops::Builder;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};

pub const RULES: &[Rule] = rules![fuse_activation: Relu | Relu6 | ReluN1To1];

/// `relu(layer(x))` → `layer(x)` with `fused_activation_function`
fn fuse_activation(b: &mut Builder, op: &Op) -> Option<Value> {
    require(b.can_take_activation(op.inputs[0]))?;
    let layer = b.source(op.inputs[0])?;

    let activation = match op.code {
        Code::Relu => Activation::Relu,
        Code::Relu6 => Activation::Relu6,
        _ => Activation::ReluN1To1,
    };
    let attrs = layer.attrs.clone();
    let attrs = attrs.with(FUSED_ACTIVATION_FUNCTION, activation);

    b.origin = layer.origin.clone();
    b.emit(layer.code, &layer.inputs, attrs).ok()
}
