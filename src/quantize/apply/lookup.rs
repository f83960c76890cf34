//! EMBEDDING_LOOKUP in place of a GATHER. It takes a scale for each row, but only a vector of int32 indices.

use super::Rebuilder;
use crate::ir::{Attrs, Dim, Op, Type, Value};
use crate::ops::{Builder, Roles};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Context, Result};

impl Rebuilder<'_> {
    /// `inputs` are the new operands of `op`. Gives the float rows.
    pub(super) fn lookup(&mut self, op: &Op, inputs: &[Value]) -> Result<Value> {
        let roles = Roles::of(op);
        let table = inputs[roles.weights.start];
        let indices = inputs[roles.indices.context("the op is no lookup")?];
        let b = &mut self.b;
        let row = b.dims(table)?[1..].to_vec();

        let is_vector = b.rank(indices)? == 1;
        let flat = if is_vector {
            indices
        } else {
            b.reshape_to(indices, &[-1])?
        };
        let flat = b.cast(flat, DType::I32)?;
        let rows_type = Type::new(DType::F32, [b.dims(flat)?, row.clone()].concat());
        let rows = b.emit_declared(
            Code::EmbeddingLookup,
            &[flat, table],
            Attrs::default(),
            vec![rows_type],
        )?[0];
        if is_vector {
            return Ok(rows);
        }

        let shape = result_shape(b, indices, &row)?;
        let ty = self.old.ty(op.output()).clone();
        Ok(b.emit_declared(Code::Reshape, &[rows, shape], Attrs::default(), vec![ty])?[0])
    }
}

/// The shape of the indices, followed by that of a row.
fn result_shape(b: &mut Builder, indices: Value, row: &[Dim]) -> Result<Value> {
    if let Some(shape) = b.constant_shape(&[&b.dims(indices)?, row].concat()) {
        return Ok(shape);
    }
    let row_sizes: Vec<_> = row.iter().filter_map(|dim| dim.value()).collect();
    let parts = [b.shape(indices)?, b.ints(&row_sizes)];
    b.concat(&parts, 0)
}
