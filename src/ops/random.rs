//! Random numbers. They depend on a state inside the kernel, so nothing evaluates them.

use super::Site;
use super::row::{Purity, Row};
use crate::ir::{Dim, Type};
use crate::schema::Code;
use crate::tensor::DType::{F32, I32, I64};
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    let samples = |code| {
        Row::new(code, 1..=1, infer_samples)
            .data(0..0)
            .int32_operands(&[0])
            .purity(Purity::Reads)
    };
    vec![
        samples(Code::RandomUniform),
        samples(Code::RandomStandardNormal),
        Row::new(Code::Multinomial, 2..=2, infer_multinomial)
            .dtypes(&[F32])
            .int32_operands(&[1])
            .purity(Purity::Reads),
    ]
}

fn infer_samples(s: &Site) -> Result<Type> {
    s.dims_of_rank::<1>(0)?;
    Ok(Type {
        dtype: F32,
        dims: s.extents(0)?,
    })
}

fn infer_multinomial(s: &Site) -> Result<Type> {
    let ([batch, classes], []) = (s.dims_of_rank(0)?, s.dims_of_rank(1)?);
    ensure!(!classes.is(0), "it needs at least one class");
    ensure!(
        matches!(s.result_dtype(), I32 | I64),
        "its result cannot be {}",
        s.result_dtype()
    );
    Ok(Type::new(
        s.result_dtype(),
        [
            batch,
            s.extents(1)?.map_or_else(Dim::fresh, |count| count[0]),
        ],
    ))
}
