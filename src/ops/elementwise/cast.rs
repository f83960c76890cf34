//! Ops that change the dtype.

use super::extents;
use crate::ir::{Dim, Type};
use crate::ops::{Class, Limit, Row, Site};
use crate::schema::Code;
use crate::schema::keys::OUT_DATA_TYPE;
use crate::tensor::DType::{self, *};
use crate::tensor::Tensor;
use anyhow::{Result, ensure};

pub fn rows() -> Vec<Row> {
    vec![
        Row::new(Code::Cast, 1..=1, infer_cast)
            .class(Class::Elementwise)
            .eval(|s| Ok(s.tensor(0).cast(s.outputs[0].dtype)))
            .partial(extents::cast)
            .limit(cast_limit)
            .version(cast_version),
        Row::new(Code::Bitcast, 1..=1, infer_bitcast).eval(|s| {
            Tensor::from_bytes(s.result_dtype(), &s.output_shape()?, s.tensor(0).bytes())
        }),
    ]
}

fn infer_bitcast(s: &Site) -> Result<Type> {
    let (from, to) = (s.dtype(0), s.result_dtype());
    ensure!(
        from.size() > 0 && to.size() > 0,
        "{from} cannot be read as {to}"
    );
    let Some(mut dims) = s.ty(0).dims.clone() else {
        return Ok(Type::unranked(to));
    };
    if from.size() > to.size() {
        dims.push(Dim::from(from.size() / to.size()));
    } else if from.size() < to.size() {
        let parts = to.size() / from.size();
        let fits = dims
            .pop()
            .and_then(|last| last.merge(parts.into()))
            .is_some();
        ensure!(
            fits,
            "{} needs a last axis of size {parts} to be read as {to}",
            s.ty(0)
        );
    }
    Ok(Type::new(to, dims))
}

fn infer_cast(s: &Site) -> Result<Type> {
    let (from, to) = (s.dtype(0), s.attr(OUT_DATA_TYPE));
    ensure!(
        from.size() > 0 && to.size() > 0,
        "{from} cannot be cast to {to}"
    );
    Ok(s.ty(0).with_dtype(to))
}

fn cast_limit(s: &Site) -> Option<Limit> {
    let is_missing = |dtype: DType| matches!(dtype, U64 | C128);
    (is_missing(s.dtype(0)) || is_missing(s.outputs[0].dtype))
        .then_some(Limit::Other("has no uint64 or complex128"))
}

fn cast_version(s: &Site) -> u32 {
    let version = |dtype| match dtype {
        BF16 => 7,
        F16 | F64 => 5,
        U16 => 4,
        I8 => 3,
        U32 => 2,
        _ => 1,
    };
    version(s.dtype(0)).max(version(s.outputs[0].dtype))
}
