//! The product of one-hot rows with a table, as a lookup.

use super::Call;
use crate::ir::Value;
use crate::legalize::custom::trial::{Sampler, drawn_len};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::Result;

/// An id outside the table, such as -1 for padding, has a one-hot row of zeros. The kernel would fail on it.
pub fn embedding(b: &mut Builder, call: &Call) -> Result<Vec<Value>> {
    let [table, ids] = call.arguments()?;
    let row_count = b.dim(table, 0)?;
    let last_row = b.sub(row_count, 1)?;
    let last_row = b.cast(last_row, b.dtype(ids))?;
    let inside = b.clamp(ids, 0, last_row)?;
    let places = b.cast(inside, DType::I32)?;
    let rows = b.apply(Code::EmbeddingLookup, &[places, table])?;

    let is_inside = b.equal(inside, ids)?;
    let factors = b.cast(is_inside, b.dtype(rows))?;
    let factors = b.expand_dims(factors, 1)?;
    Ok(vec![b.mul(rows, factors)?])
}

pub fn draw_embedding(sampler: &mut Sampler) -> Result<Vec<Tensor>> {
    let [table, ids] = sampler.call.arguments()?;
    let shape @ [row_count, _] = sampler.shape(&[table]);
    let [id_count] = sampler.shape(&[ids]);

    let mut drawn: Vec<_> = (0..drawn_len(&[id_count])?)
        .map(|_| sampler.below(row_count) as i64)
        .collect();
    if sampler.may_be_invalid() {
        for (id, outside) in drawn.iter_mut().zip([-1, row_count as i64]) {
            *id = outside;
        }
    }
    let table = match sampler.graph.as_constant(table) {
        Some(stored) => stored.clone(),
        None => sampler.uniform(&shape, [-9.0, 9.0])?,
    };
    Ok(vec![table, Tensor::vector(drawn)])
}
