//! Embedding tables. GATHER takes one scale for a whole table; EMBEDDING_LOOKUP takes one for each row.

use crate::ir::{Graph, Op, Value};
use crate::ops::{Roles, axis_index};
use crate::quantize::sites::{OpSite, is_float};
use crate::quantize::{Settings, scales};
use crate::schema::Code;
use crate::schema::keys::{AXIS, BATCH_DIMS};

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
    let Some(rows) = scales::magnitudes(table, Some(axis)) else {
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
        _ if op.is_opaque() => return None,
        Code::Gather => (op.inputs[0], op.attrs.get(AXIS)),
        Code::GatherNd => (op.inputs[0], 0),
        Code::EmbeddingLookup => (op.inputs[1], 0),
        _ => return None,
    };
    let axis = axis_index(axis, graph.ty(table).rank()?).ok()?;
    is_float(graph, table).then_some((table, axis))
}

/// Whether EMBEDDING_LOOKUP can stand for the op.
pub fn is_lookup(graph: &Graph, op: &Op) -> bool {
    let picks_rows = op.attrs.get(AXIS) == 0 && op.attrs.get(BATCH_DIMS) == 0;
    let indices = Roles::of(op).indices;
    picks_rows && indices.is_some_and(|operand| graph.ty(op.inputs[operand]).rank().is_some())
}

/// The dense layer whose weights, with a scale for each row, are the table that this op picks rows from.
pub fn tied_layer<'a>(site: OpSite<'a>, settings: &Settings) -> Option<OpSite<'a>> {
    if site.op.code != Code::Gather || !is_lookup(site.graph, site.op) {
        return None;
    }
    let table = site.op.inputs[0];
    site.graph.as_constant(table)?;
    let mut readers = site.graph.users(table).map(|id| site.neighbour(id));
    readers.find(|reader| {
        reader.op.code == Code::FullyConnected
            && Roles::of(reader.op).weights_of(reader.op) == Some(table)
            && !settings.is_per_tensor(reader.op)
    })
}

/// Whether these scales of a table's rows, which are `width` long, gain a bit of precision for a few percent of its size.
pub fn rows_are_worth_scales(scales: &[f32], width: usize) -> bool {
    const LEAST_WIDTH: usize = 256;
    let largest = scales.iter().copied().fold(0.0, f32::max);
    let squares = scales
        .iter()
        .map(|&scale| f64::from(scale / largest).powi(2));
    width >= LEAST_WIDTH && squares.sum::<f64>() < scales.len() as f64 / 4.0
}

/// Whether the op picks rows from a constant table that is much of a small model's size.
pub fn is_large(site: OpSite) -> bool {
    const LEAST_ELEMENTS: usize = 1 << 16;
    let table = table_of(site.graph, site.op).and_then(|(table, _)| site.graph.as_constant(table));
    table.is_some_and(|table| table.len() >= LEAST_ELEMENTS) && is_lookup(site.graph, site.op)
}
