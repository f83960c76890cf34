//! The integer DIV fails the whole run on a divisor of zero, and SQRT and RSQRT on a negative operand. The samples have shown
//! neither, but rounding or another input may bring one about. So such an operand is clamped, unless its sign is proven.

use super::Chooser;
use super::parameters::Parameters;
use crate::ir::{Graph, Value};
use crate::quantize::plan::Bound;
use crate::quantize::sites::OpSite;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};

/// How many ops back a proof may look. A variance with its epsilon takes three.
const MOST_DEPTH: usize = 5;

/// The bound for the operand at `position`, which is stored with `parameters`.
pub fn needed(
    site: OpSite,
    position: usize,
    parameters: Parameters,
    chooser: &Chooser,
) -> Option<Bound> {
    let operand = site.op.inputs[position];
    match (site.op.code, position) {
        (Code::Div, 1) if site.graph.as_constant(operand).is_none() => {
            let is_positive = chooser.range(site.index, operand)?.low > 0.0;
            Some(if is_positive {
                Bound::AtLeast(parameters.scale)
            } else {
                Bound::AtMost(-parameters.scale)
            })
        }
        (Code::Sqrt | Code::Rsqrt, 0) => {
            let (lowest, _) = chooser.dtype_of(site).limits();
            let can_be_negative = parameters.zero_point > lowest
                && !is_never_negative(site.graph, operand, MOST_DEPTH);
            can_be_negative.then_some(Bound::AtLeast(0.0))
        }
        _ => None,
    }
}

fn is_never_negative(graph: &Graph, value: Value, depth: usize) -> bool {
    use Code::*;
    if let Some(constant) = graph.as_constant(value) {
        return constant
            .values::<f32>()
            .iter()
            .all(|&element| element >= 0.0);
    }
    let Some(id) = graph.producer(value).filter(|_| depth > 0) else {
        return false;
    };
    let op = graph.op(id);
    let holds_for = |position: usize| is_never_negative(graph, op.inputs[position], depth - 1);

    if matches!(
        op.attrs.get(FUSED_ACTIVATION_FUNCTION),
        Activation::Relu | Activation::Relu6
    ) {
        return true;
    }
    match op.code {
        Abs | Relu | Relu6 | Square | SquaredDifference | Logistic | Softmax | Sqrt => true,
        Mul if op.inputs[0] == op.inputs[1] => true,
        Add | Mul => holds_for(0) && holds_for(1),
        Maximum => holds_for(0) || holds_for(1),
        Mean | Sum | Reshape | Squeeze | ExpandDims | AveragePool2d => holds_for(0),
        _ => false,
    }
}
