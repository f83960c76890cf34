//! Ops that read or write at computed indices.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Gather ResourceGather", |b, n| {
            let batch_dims = n.attr_or("batch_dims", 0)?;
            b.emit(Code::Gather, &n.inputs::<2>()?, attrs![AXIS = batch_dims, BATCH_DIMS = batch_dims])
        })
        .ignoring(&["validate_indices"]),
        one("GatherV2", |b, n| {
            let [x, indices, axis] = n.inputs()?;
            let options = attrs![AXIS = b.known_int(axis, "the axis")?, BATCH_DIMS = n.attr_or("batch_dims", 0)?];
            b.emit(Code::Gather, &[x, indices], options)
        }),
    ]
}
