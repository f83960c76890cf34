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
        direct("GatherNd", Code::GatherNd),
        direct("ReverseV2", Code::ReverseV2),
        one("ReverseSequence", |b, n| {
            let options = attrs![SEQ_DIM = n.attr("seq_dim")?, BATCH_DIM = n.attr_or("batch_dim", 0)?];
            b.emit(Code::ReverseSequence, n.all_inputs(), options)
        }),
        one("OneHot", |b, n| b.emit(Code::OneHot, n.all_inputs(), attrs![AXIS = n.attr_or("axis", -1)?])),
    ]
}
