//! Embedding tables. GATHER takes one scale for a whole table; EMBEDDING_LOOKUP takes one for each row.

use super::kernels::is_float;
use super::weight_only::pinned;
use super::weights;
use crate::ir::{Attrs, Graph, Op, Type, Value};
use crate::ops::{Builder, axis_index};
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};
use crate::tensor::DType;
use anyhow::Result;

/// A row this many times smaller than the largest is left about ten steps of int8.
const MOST_ROW_SPREAD: f32 = 12.0;
/// In a healthy table, about this share of the single elements is that small.
const SMALL_BY_CHANCE: f32 = 0.3;

/// Whether `op` picks from a constant table whose rows differ too much in size to share a scale.
pub fn one_scale_erases_rows(graph: &Graph, op: &Op) -> bool {
    let Some((table, axis)) = table_of(graph, op) else {
        return false;
    };
    let Some(table) = graph.as_constant(table).filter(|table| !table.is_empty()) else {
        return false;
    };
    let Some(rows) = weights::magnitudes(table, Some(axis)) else {
        return false;
    };

    let largest = rows.iter().copied().fold(0.0, f32::max);
    let small_rows = rows
        .iter()
        .filter(|&&row| row > 0.0 && row * MOST_ROW_SPREAD < largest)
        .count();
    let width = (table.len() / rows.len()).min(i32::MAX as usize) as i32;
    let by_chance = rows.len() as f32 * SMALL_BY_CHANCE.powi(width);
    small_rows as f32 > 2.0 * by_chance
}

/// The float operand that a lookup picks from, and the axis of its rows.
fn table_of(graph: &Graph, op: &Op) -> Option<(Value, usize)> {
    let (table, axis) = match op.code {
        Code::Gather => (op.inputs[0], op.attrs.get(AXIS)),
        Code::GatherNd => (op.inputs[0], 0),
        Code::EmbeddingLookup => (op.inputs[1], 0),
        _ => return None,
    };
    let axis = axis_index(axis, graph.ty(table).rank()?).ok()?;
    is_float(graph, table).then_some((table, axis))
}

/// The operands of an op that EMBEDDING_LOOKUP can stand for.
pub struct Lookup {
    pub table: Value,
    pub indices: Value,
}

impl Lookup {
    pub fn of(graph: &Graph, op: &Op) -> Option<Lookup> {
        let picks_rows = op.attrs.get(AXIS) == 0 && op.attrs.get(BATCH_DIMS) == 0;
        let lookup = match op.code {
            Code::Gather if picks_rows => Lookup {
                table: op.inputs[0],
                indices: op.inputs[1],
            },
            Code::EmbeddingLookup => Lookup {
                table: op.inputs[1],
                indices: op.inputs[0],
            },
            _ => return None,
        };
        graph.ty(lookup.indices).rank().map(|_| lookup)
    }

    /// Gives a result of type `ty`. The kernel takes only a vector of int32 indices.
    pub fn emit(&self, b: &mut Builder, ty: Type, version: u32) -> Result<Value> {
        let row = b.dims(self.table)?[1..].to_vec();
        let is_vector = b.rank(self.indices)? == 1;
        let flat = if is_vector {
            self.indices
        } else {
            b.reshape_to(self.indices, &[-1])?
        };
        let flat = b.cast(flat, DType::I32)?;

        let rows_type = Type::new(DType::F32, [b.dims(flat)?, row.clone()].concat());
        let attrs = pinned(&Attrs::default(), version);
        let rows = b.emit_declared(
            Code::EmbeddingLookup,
            &[flat, self.table],
            attrs,
            vec![rows_type],
        )?[0];
        if is_vector {
            return Ok(rows);
        }

        let shape = match b.constant_shape(&[b.dims(self.indices)?, row.clone()].concat()) {
            Some(shape) => shape,
            None => {
                let row_sizes: Vec<_> = row.iter().filter_map(|dim| dim.value()).collect();
                let parts = [b.shape(self.indices)?, b.ints(&row_sizes)];
                b.concat(&parts, 0)?
            }
        };
        Ok(b.emit_declared(Code::Reshape, &[rows, shape], Attrs::default(), vec![ty])?[0])
    }
}
