//! Random numbers. They depend on a state inside the kernel, so nothing evaluates them.

use super::Site;
use super::operands::{listed_type, single_extent};
use super::row::{Purity, Row};
use crate::ir::Type;
use crate::schema::Code;
use crate::tensor::DType::{F32, I32, I64};
use anyhow::{Result, ensure};

/// The only operand of the uniform and the normal distribution.
const SHAPE: usize = 0;

// The operands of MULTINOMIAL.
const LOGITS: usize = 0;
const SAMPLE_COUNT: usize = 1;

pub fn rows() -> Vec<Row> {
    vec![
        distribution(Code::RandomUniform),
        distribution(Code::RandomStandardNormal),
        Row::new(Code::Multinomial, 2..=2, infer_multinomial)
            .dtypes(&[F32])
            .int32_operands(&[SAMPLE_COUNT])
            .purity(Purity::Reads),
    ]
}

fn distribution(code: Code) -> Row {
    Row::new(code, 1..=1, infer_samples)
        .data(0..0)
        .int32_operands(&[SHAPE])
        .purity(Purity::Reads)
}

fn infer_samples(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(SHAPE)?;
    listed_type(s, SHAPE, F32)
}

fn infer_multinomial(s: &Site) -> Result<Type> {
    let [batch, classes] = s.dims_of_rank(LOGITS)?;
    s.dims_of_rank::<0>(SAMPLE_COUNT)?;
    ensure!(!classes.is(0), "it needs at least one class");

    let dtype = s.result_dtype();
    ensure!(matches!(dtype, I32 | I64), "its result cannot be {dtype}");
    Ok(Type::new(dtype, [batch, single_extent(s, SAMPLE_COUNT)?]))
}
