//! The fused LSTM. In the IR its two state operands are the initial state; `conform` makes them tensors of their own.

use super::Site;
use super::row::Row;
use crate::error::unsupported;
use crate::ir::Type;
use crate::schema::keys::{CELL_CLIP, DIAGONAL_RECURRENT_TENSORS, FUSED_ACTIVATION_FUNCTION, TIME_MAJOR};
use crate::schema::{Activation, Code};
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use std::ops::Range;

/// The operands of UNIDIRECTIONAL_SEQUENCE_LSTM. Each range has the gates in the order input, forget, cell, output.
pub mod lstm {
    use super::Range;

    pub const INPUT_WEIGHTS: Range<usize> = 1..5;
    pub const RECURRENT_WEIGHTS: Range<usize> = 5..9;
    pub const BIASES: Range<usize> = 12..16;
    /// The output state, then the cell state.
    pub const STATES: Range<usize> = 18..20;
    pub const OPERANDS: usize = 24;
}

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::UnidirectionalSequenceLstm, 1..=lstm::OPERANDS, infer_lstm)
            .eval(eval_lstm)
            .dtypes(&[DType::F32])
            .version(|s| super::row::version_if(s.attr(DIAGONAL_RECURRENT_TENSORS), 4)),
    ]
}

fn infer_lstm(s: &Site) -> Result<Type> {
    ensure!(lstm::STATES.into_iter().all(|operand| s.has(operand)), "it needs both of its states");
    let ([first, second, _], [_, units]) = (s.dims_of_rank(0)?, s.dims_of_rank(lstm::STATES.start)?);
    Ok(Type::new(s.dtype(0), [first, second, units]))
}

fn eval_lstm(s: &Site) -> Result<Tensor> {
    let (x, shape, time_major) = (s.tensor(0), s.output_shape()?, s.attr(TIME_MAJOR));
    let (steps, batch) = if time_major { (shape[0], shape[1]) } else { (shape[1], shape[0]) };
    let (depth, units) = (x.shape()[2], shape[2]);
    let groups = [
        (lstm::INPUT_WEIGHTS, units * depth),
        (lstm::RECURRENT_WEIGHTS, units * units),
        (lstm::BIASES, units),
        (lstm::STATES, batch * units),
    ];
    let expected_len = |operand| groups.iter().find(|group| group.0.contains(&operand)).map(|group| group.1);
    let is_plain =
        (1..lstm::OPERANDS).all(|operand| s.has(operand).then(|| s.tensor(operand).len()) == expected_len(operand));
    if !is_plain || s.attr(FUSED_ACTIVATION_FUNCTION) != Activation::Tanh {
        unsupported!("only an LSTM with tanh, and without peepholes, projection or normalization, can be evaluated");
    }
    let [weights, recurrent, biases, states] =
        groups.map(|(operands, _)| operands.map(|operand| s.tensor(operand).values::<f32>()).collect::<Vec<_>>());
    let clip = Some(s.attr(CELL_CLIP)).filter(|&clip| clip > 0.0).unwrap_or(f32::INFINITY);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let sigmoid = |z: f32| 1.0 / (1.0 + (-z).exp());
    let (x, mut sequence) = (x.values::<f32>(), vec![0.0; steps * batch * units]);
    for item in 0..batch {
        let [mut output, mut cell] = [0, 1].map(|state| states[state][item * units..][..units].to_vec());
        for step in 0..steps {
            let row = if time_major { step * batch + item } else { item * steps + step };
            for unit in 0..units {
                let [input, forget, candidate, show] = [0, 1, 2, 3].map(|gate| {
                    dot(&weights[gate][unit * depth..], &x[row * depth..][..depth])
                        + dot(&recurrent[gate][unit * units..], &output)
                        + biases[gate][unit]
                });
                cell[unit] = (sigmoid(forget) * cell[unit] + sigmoid(input) * candidate.tanh()).clamp(-clip, clip);
                sequence[row * units + unit] = sigmoid(show) * cell[unit].tanh();
            }
            output.copy_from_slice(&sequence[row * units..][..units]);
        }
    }
    Ok(Tensor::from_vec(&shape, sequence))
}
