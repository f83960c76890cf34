//! Activation functions, and the losses built on them.

use super::prelude::*;
use crate::compose::math;

/// TensorFlow's default for `alpha`.
pub(super) const LEAKY_RELU_ALPHA: f32 = 0.2;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Relu", Code::Relu),
        direct("Relu6", Code::Relu6),
        direct("Elu", Code::Elu),
        direct("Tanh", Code::Tanh),
        direct("Sigmoid", Code::Logistic),
        direct("LogSoftmax", Code::LogSoftmax),
        one("Softmax", |b, n| {
            b.emit(Code::Softmax, &[n.input()?], attrs![BETA = 1.0])
        }),
        one("LeakyRelu", leaky_relu),
        direct("Softplus", Code::Softplus),
        one("Softsign", |b, n| math::softsign(b, n.input()?)),
        one("Selu", |b, n| math::selu(b, n.input()?)),
        several("SoftmaxCrossEntropyWithLogits", cross_entropy),
        several("SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy),
    ]
}

fn leaky_relu(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let alpha = n.attr_or("alpha", LEAKY_RELU_ALPHA)?;
    b.emit(Code::LeakyRelu, &[x], attrs![ALPHA = alpha])
}

fn cross_entropy(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [mut logits, labels] = n.inputs()?;
    if may_broadcast_over_classes(b, logits, labels) {
        let zeros = b.fill_like(labels, 0.0)?;
        logits = b.add(logits, zeros)?;
    }

    let log_probabilities = b.apply(Code::LogSoftmax, &[logits])?;
    let terms = b.mul(labels, log_probabilities)?;
    loss_and_gradient(b, logits, labels, terms)
}

/// Whether a single logit may stand for every class.
fn may_broadcast_over_classes(b: &Builder, logits: Value, labels: Value) -> bool {
    let last_dim = |x| b.ty(x).dims.as_ref().and_then(|dims| dims.last().copied());
    let Some(classes) = last_dim(logits) else {
        return true;
    };
    let may_be_one = classes.value().is_none_or(|size| size == 1);
    may_be_one && Some(classes) != last_dim(labels)
}

fn sparse_cross_entropy(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [logits, labels] = n.inputs()?;
    let class_count = b.dim(logits, -1)?;
    let classes = b.iota(class_count)?;
    let classes = b.cast(classes, b.dtype(labels))?;
    let label_column = b.expand_dims(labels, -1)?;
    let is_label = b.equal(label_column, classes)?;

    let log_probabilities = b.apply(Code::LogSoftmax, &[logits])?;
    // Not a product with the labels: a masked class has a logit of minus infinity.
    let terms = b.select(is_label, log_probabilities, 0.0)?;
    let one_hot = b.cast(is_label, b.dtype(logits))?;
    loss_and_gradient(b, logits, one_hot, terms)
}

/// `terms` are the log-probabilities, weighted by the labels.
fn loss_and_gradient(
    b: &mut Builder,
    logits: Value,
    labels: Value,
    terms: Value,
) -> Result<Vec<Value>> {
    let total = b.reduce(Code::Sum, terms, &[-1], false)?;
    let probabilities = b.emit(Code::Softmax, &[logits], attrs![BETA = 1.0])?;
    Ok(vec![b.neg(total)?, b.sub(probabilities, labels)?])
}
