//! The ends of a range that no reader of the tensor tells apart. HARD_SWISH gives zero for all below -3, so a tensor that
//! only it reads needs no steps down there.

use crate::ir::Value;
use crate::quantize::draft::Draft;
use crate::quantize::observe::Range;
use crate::quantize::sites::{Located, OpSite, floats, sites};
use crate::schema::Code;
use crate::tensor::DType;

/// Beyond these, GELU is within 1e-5 of zero, and LOGISTIC and TANH are within a tenth of an int8 step of their limits.
const GELU_END: f32 = -4.75;
const LOGISTIC_END: f32 = 8.0;
const TANH_END: f32 = 4.0;

pub fn narrow(draft: &mut Draft) {
    let mut narrowed = Vec::new();
    for site in sites(&draft.module) {
        for value in floats(site.graph, &site.op.outputs) {
            let limits = told_apart(draft, (site.index, value));
            if let Some(Range { low, high }) = draft.ranges.get(site.index, site.graph, value) {
                let range = Range::between([low, high].map(|end| limits.nearest(end)));
                narrowed.push(((site.index, value), range));
            }
        }
    }
    for (value, range) in narrowed {
        draft.ranges.set(value, range);
    }
}

/// The values that some reader tells apart.
pub fn told_apart(draft: &Draft, (index, value): Located) -> Range {
    let users = draft.module.graphs[index].users(value);
    let of_readers =
        users.map(|id| told_apart_by(draft, OpSite::at(&draft.module, (index, id)), value));
    of_readers.reduce(Range::union).unwrap_or(Range::ALL)
}

fn told_apart_by(draft: &Draft, reader: OpSite, value: Value) -> Range {
    let is_int8 = draft.precisions.activations(reader.place()) == Some(DType::I8);
    Range::between(match reader.op.code {
        _ if reader.rule().is_none() => return Range::ALL,
        Code::Relu => [0.0, f32::INFINITY],
        Code::Relu6 => [0.0, 6.0],
        Code::HardSwish => [-3.0, f32::INFINITY],
        Code::Gelu => [GELU_END, f32::INFINITY],
        Code::Logistic if is_int8 => [-LOGISTIC_END, LOGISTIC_END],
        Code::Tanh if is_int8 => [-TANH_END, TANH_END],
        Code::Mul if is_int8 && is_swish(reader, value) => [-LOGISTIC_END, f32::INFINITY],
        _ => return Range::ALL,
    })
}

fn is_swish(product: OpSite, x: Value) -> bool {
    let mut sources = product
        .op
        .inputs
        .iter()
        .filter_map(|&factor| product.source_of(factor));
    sources.any(|source| source.op.code == Code::Logistic && source.op.inputs[0] == x)
}
