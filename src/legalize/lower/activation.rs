//! Activation functions, and the losses built on them.

use super::prelude::*;

pub(super) const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
pub(super) const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;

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
        one("LeakyRelu", |b, n| {
            b.emit(
                Code::LeakyRelu,
                &[n.input()?],
                attrs![ALPHA = n.attr_or("alpha", 0.2)?],
            )
        }),
        direct("Softplus", Code::Softplus),
        one("Softsign", softsign),
        one("Selu", selu),
        several("SoftmaxCrossEntropyWithLogits", cross_entropy),
        several("SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy),
    ]
}

fn softsign(b: &mut Builder, n: &Node) -> Result<Value> {
    let size = b.abs(n.input()?)?;
    let divisor = b.add(size, 1.0)?;
    b.div(n.input()?, divisor)
}

/// ELU keeps the sign, so a leaky ReLU after it scales the negative side alone.
fn selu(b: &mut Builder, n: &Node) -> Result<Value> {
    let elu = b.apply(Code::Elu, &[n.input()?])?;
    let bent = b.emit(Code::LeakyRelu, &[elu], attrs![ALPHA = SELU_ALPHA as f32])?;
    b.mul(bent, SELU_SCALE)
}

fn cross_entropy(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [mut logits, labels] = n.inputs()?;
    // The operands broadcast, so a single logit may stand for every class.
    let classes = |x| b.ty(x).dims.as_ref().and_then(|dims| dims.last().copied());
    if classes(logits)
        .is_none_or(|own| own.value().is_none_or(|size| size == 1) && Some(own) != classes(labels))
    {
        let zeros = b.fill_like(labels, 0.0)?;
        logits = b.add(logits, zeros)?;
    }
    let log_probabilities = b.apply(Code::LogSoftmax, &[logits])?;
    let terms = b.mul(labels, log_probabilities)?;
    loss_and_gradient(b, logits, labels, terms)
}

fn sparse_cross_entropy(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [logits, labels] = n.inputs()?;
    let bounds = [b.int(0), b.dim(logits, -1)?, b.int(1)];
    let classes = b.apply(Code::Range, &bounds)?;
    let (classes, column) = (
        b.cast(classes, b.dtype(labels))?,
        b.expand_dims(labels, -1)?,
    );
    let (is_label, log_probabilities) = (
        b.equal(column, classes)?,
        b.apply(Code::LogSoftmax, &[logits])?,
    );
    // Not a product with the labels: a masked class has a logit of minus infinity.
    let (terms, one_hot) = (
        b.select(is_label, log_probabilities, 0.0)?,
        b.cast(is_label, b.dtype(logits))?,
    );
    loss_and_gradient(b, logits, one_hot, terms)
}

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
