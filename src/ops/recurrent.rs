//! The fused LSTM. In the IR its two state operands are the initial state; `conform` makes them tensors of their own.

pub mod lstm;

use super::Site;
use super::roles::Roles;
use super::row::{Row, version_if};
use crate::ir::Type;
use crate::schema::Code;
use crate::schema::keys::DIAGONAL_RECURRENT_TENSORS;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(
            Code::UnidirectionalSequenceLstm,
            1..=lstm::OPERANDS,
            infer_lstm,
        )
        .roles(Roles {
            input: Some(0),
            weights: lstm::INPUT_WEIGHTS.start..lstm::RECURRENT_WEIGHTS.end,
            biases: lstm::BIASES,
            states: lstm::STATES,
            ..Roles::NONE
        })
        .eval(eval_lstm)
        .dtypes(&[DType::F32])
        .version(|s| version_if(s.attr(DIAGONAL_RECURRENT_TENSORS), 4)),
    ]
}

fn infer_lstm(s: &Site) -> Result<Type> {
    ensure!(
        lstm::STATES.into_iter().all(|operand| s.has(operand)),
        "it needs both of its states"
    );

    // The batch and the steps, in either order, stay as they are.
    let [first, second, _] = s.dims_of_rank(lstm::INPUT)?;
    let [_, units] = s.dims_of_rank(lstm::STATES.start)?;
    Ok(Type::new(s.dtype(lstm::INPUT), [first, second, units]))
}

fn eval_lstm(s: &Site) -> Result<Tensor> {
    let operands: Vec<_> = (0..s.arity())
        .map(|operand| s.has(operand).then(|| s.tensor(operand).clone()))
        .collect();
    Ok(lstm::run(s.attrs, &operands)?.sequence)
}
