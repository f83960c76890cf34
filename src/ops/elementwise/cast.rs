//! Ops that change the dtype.

use super::extents;
use crate::ir::{Dim, Type};
use crate::ops::shapes::may_equal;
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
        Row::new(Code::Bitcast, 1..=1, infer_bitcast).eval(eval_bitcast),
    ]
}

/// A smaller dtype adds a last axis, and a larger one removes it.
fn infer_bitcast(s: &Site) -> Result<Type> {
    let from = s.dtype(0);
    let to = s.result_dtype();
    ensure!(
        from.size() > 0 && to.size() > 0,
        "{from} cannot be read as {to}"
    );
    let Some(mut dims) = s.dims(0).map(<[_]>::to_vec) else {
        return Ok(Type::unranked(to));
    };

    if from.size() > to.size() {
        dims.push(Dim::from(from.size() / to.size()));
    } else if from.size() < to.size() {
        let parts = to.size() / from.size();
        let last = dims.pop();
        ensure!(
            last.is_some_and(|last| may_equal(last, parts.into())),
            "{} needs a last axis of size {parts} to be read as {to}",
            s.ty(0)
        );
    }
    Ok(Type::new(to, dims))
}

fn eval_bitcast(s: &Site) -> Result<Tensor> {
    Tensor::from_bytes(s.result_dtype(), &s.output_shape()?, s.tensor(0).bytes())
}

fn infer_cast(s: &Site) -> Result<Type> {
    let from = s.dtype(0);
    let to = s.attr(OUT_DATA_TYPE);
    ensure!(
        from.size() > 0 && to.size() > 0,
        "{from} cannot be cast to {to}"
    );
    Ok(s.ty(0).with_dtype(to))
}

fn cast_limit(s: &Site) -> Option<Limit> {
    let is_missing = |dtype: DType| matches!(dtype, U64 | C128);
    let lacks_dtype = is_missing(s.dtype(0)) || is_missing(s.outputs[0].dtype);
    lacks_dtype.then_some(Limit::Other("has no uint64 or complex128"))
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
