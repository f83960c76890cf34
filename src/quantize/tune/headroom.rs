//! Widens the ranges of int16 tensors. They have steps to spare for inputs that go beyond the samples.

use crate::quantize::draft::Draft;
use crate::quantize::observe::Range;
use crate::quantize::sites::{OpSite, floats, sites};
use crate::schema::Code;
use crate::tensor::DType;
use rustc_hash::FxHashMap;

const HEADROOM: f32 = 3.0;

pub fn widen(draft: &mut Draft) {
    let dtype = |site: OpSite| draft.precisions.activations(site.place());
    let mut widened = FxHashMap::default();
    for site in sites(&draft.module).filter(|&site| dtype(site) == Some(DType::I16)) {
        for value in floats(site.graph, &site.op.tensors().collect::<Vec<_>>()) {
            let mut ops = site.readers(value).chain(site.source_of(value));
            if site.graph.as_constant(value).is_none()
                && ops.all(|own| dtype(own) != Some(DType::I8) && !needs_every_step(own.op.code))
                && let Some(Range { low, high }) = draft.ranges.get(site.index, site.graph, value)
            {
                let range = Range::between([low.min(HEADROOM * low), high.max(HEADROOM * high)]);
                widened.insert((site.index, value), range);
            }
        }
    }
    for (value, range) in widened {
        if (range.high - range.low).is_finite() {
            draft.ranges.set(value, range);
        }
    }
}

/// These depend on their smallest values, or have a kernel only for some ranges.
fn needs_every_step(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        Div | FloorDiv | FloorMod | Sqrt | Rsqrt | Log | Exp | ReduceProd
    ) || matches!(
        code,
        Softmax | Logistic | Tanh | AssignVariable | ReadVariable | While | If
    )
}
