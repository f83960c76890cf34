//! Ops that choose between two tensors by a condition.

use super::eval::{aligned, finish};
use super::infer_broadcast;
use crate::ir::Type;
use crate::ops::row::version_if;
use crate::ops::shapes::may_equal;
use crate::ops::{Class, Limit, Row, Site};
use crate::schema::Code;
use crate::tensor::DType::{self, *};
use crate::tensor::Tensor;
use anyhow::{Context, Result, ensure};

const CONDITION: usize = 0;
const IF_TRUE: usize = 1;
const IF_FALSE: usize = 2;

const SELECTABLE: &[DType] = &[F32, I8, I16, I32, I64, U8, U32, Bool];

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::SelectV2, 3..=3, infer_select)
            .class(Class::Elementwise)
            .data(1..3)
            .dtypes(SELECTABLE)
            .dtype_versions(&[(U32, 2)])
            .max_rank(5)
            .limit(select_limit)
            .eval(eval_select),
        Row::new(Code::Select, 3..=3, infer_select_rows)
            .data(1..3)
            .dtypes(SELECTABLE)
            .dtype_versions(&[(U32, 4)])
            .version(|s| version_if(s.rank(IF_TRUE) == Some(5), 3))
            .eval(eval_select_rows),
    ]
}

/// Where each operand has one element, the kernel leaves the result in the shape that the file declares.
fn select_limit(s: &Site) -> Option<Limit> {
    let is_unranked = s.outputs[0].rank().is_none();
    is_unranked.then_some(Limit::Other("needs a known rank"))
}

fn check_condition(s: &Site) -> Result<()> {
    ensure!(
        s.dtype(CONDITION) == Bool,
        "the condition must be bool, but is {}",
        s.ty(CONDITION)
    );
    Ok(())
}

fn infer_select(s: &Site) -> Result<Type> {
    check_condition(s)?;
    infer_broadcast(s, s.dtype(IF_TRUE))
}

/// The condition has the shape of the choices, or picks whole rows, or is a scalar.
fn infer_select_rows(s: &Site) -> Result<Type> {
    check_condition(s)?;
    let if_true = s.ty(IF_TRUE);
    let if_false = s.ty(IF_FALSE);
    let ty = if_true
        .merge(if_false)
        .with_context(|| format!("{if_true} and {if_false} differ in shape"))?;

    if let Some(condition) = s.dims(CONDITION)
        && let Some(dims) = &ty.dims
    {
        let rank_fits = condition.len() == dims.len() || condition.len() <= dims.len().min(1);
        let extents_fit = condition.iter().zip(dims).all(|(&a, &b)| may_equal(a, b));
        ensure!(
            rank_fits && extents_fit,
            "the condition {} does not fit {ty}",
            s.ty(CONDITION)
        );
    }
    Ok(ty)
}

fn eval_select(s: &Site) -> Result<Tensor> {
    let operands = aligned(s)?;
    finish(s, choose(&operands, operands[CONDITION].shape()))
}

fn eval_select_rows(s: &Site) -> Result<Tensor> {
    Ok(choose(&s.tensors(), &s.output_shape()?))
}

/// Each element of the condition picks an equally long run of elements.
fn choose(operands: &[Tensor], shape: &[usize]) -> Tensor {
    let condition = operands[CONDITION].values::<u8>();
    let run = operands[IF_TRUE].len() / condition.len().max(1);

    let sources = [
        operands[IF_FALSE].materialized(),
        operands[IF_TRUE].materialized(),
    ];
    let runs = condition
        .iter()
        .enumerate()
        .map(|(index, &holds)| (usize::from(holds != 0), index * run, run));
    Tensor::join(&sources, shape, runs)
}
