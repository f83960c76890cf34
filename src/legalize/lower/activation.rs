//! Activation functions.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        direct("Relu", Code::Relu),
        direct("Relu6", Code::Relu6),
        direct("Elu", Code::Elu),
        direct("Tanh", Code::Tanh),
        direct("Sigmoid", Code::Logistic),
        direct("LogSoftmax", Code::LogSoftmax),
        one("Softmax", |b, n| b.emit(Code::Softmax, &[n.input()?], attrs![BETA = 1.0])),
        one("LeakyRelu", |b, n| b.emit(Code::LeakyRelu, &[n.input()?], attrs![ALPHA = n.attr_or("alpha", 0.2)?])),
    ]
}
