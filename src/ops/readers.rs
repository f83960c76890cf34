//! Whether the readers of one value can take another in its place.

use super::check_against_row;
use crate::ir::{Graph, Op, Value};

/// A constant, or a size that `old` leaves open, may show that a reader would fail, as in a branch that is never taken.
/// That is left to the runtime, since every pass relies on valid ops.
pub fn readers_stay_valid(graph: &Graph, old: Value, new: Value) -> bool {
    let may_tell_more =
        graph.as_constant(new).is_some() || graph.ty(old).dims != graph.ty(new).dims;
    !may_tell_more || readers_keep(graph, old, new, |op| check_against_row(graph, op).is_ok())
}

/// Whether each reader of `old` that passes `test` would still pass it if it read `new`.
pub fn readers_keep(graph: &Graph, old: Value, new: Value, test: impl Fn(&Op) -> bool) -> bool {
    /// Checking a longer list once for each of its operands would take quadratic time.
    const MOST_OPERANDS: usize = 8;
    let still_passes = |reader: &Op| {
        let mut changed = reader.clone();
        for input in changed.inputs.iter_mut().filter(|input| **input == old) {
            *input = new;
        }
        test(&changed) || !test(reader)
    };

    let readers = graph.users(old).map(|id| graph.op(id));
    let mut short_readers = readers.filter(|reader| reader.inputs.len() <= MOST_OPERANDS);
    short_readers.all(still_passes)
}
