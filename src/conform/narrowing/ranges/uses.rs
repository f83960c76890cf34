//! What the uses of a value tell about it.

use super::Ranges;
use crate::conform::narrowing::interval::Interval;
use crate::ir::{Graph, Op, Value};
use crate::ops::axis_index;
use crate::schema::Code;
use crate::schema::keys::AXIS;
use crate::tensor::DType;

/// For each value, the interval outside of which one of its users fails.
pub fn valid_ranges(graph: &Graph) -> Vec<Interval> {
    let mut valid = vec![Interval::ALL; graph.value_capacity()];
    let ops: Vec<_> = graph.ops().collect();
    for op in ops.into_iter().rev() {
        for (operand, &input) in op.inputs.iter().enumerate() {
            if !graph.dtype(input).is_integer() {
                continue;
            }
            let demand = match op.outputs[..] {
                [output] if operand == 0 && keeps_every_element(graph, op) => valid[output.index()],
                _ => demand(graph, op, operand),
            };
            // Uses that contradict each other always fail, or the tensor has no elements.
            let both = valid[input.index()].intersection(demand);
            if !both.is_empty() {
                valid[input.index()] = both;
            }
        }
    }
    valid
}

fn keeps_every_element(graph: &Graph, op: &Op) -> bool {
    use Code::*;
    match op.code {
        Reshape | ExpandDims | Squeeze | Transpose => true,
        Cast => graph.dtype(op.inputs[0]) == DType::I32 && graph.dtype(op.output()) == DType::I64,
        _ => false,
    }
}

/// Left out are the operands that may be out of range: the indices of ONE_HOT, segment ids, and bounds that are clamped.
fn demand(graph: &Graph, op: &Op, operand: usize) -> Interval {
    use Code::*;
    match (op.code, operand) {
        (Gather, 1) => match gathered_extent(graph, op) {
            Some(extent) => Interval::new(0, i128::from(extent) - 1),
            None => Interval::INT32,
        },
        (
            GatherNd | Reshape | ExpandDims | Transpose | Tile | BroadcastTo | ReverseSequence
            | TopkV2,
            1,
        )
        | (Pad | Padv2 | MirrorPad | SplitV, 1)
        | (Slice, 1 | 2)
        | (Fill | EmbeddingLookup, 0)
        | (ScatterNd, 0 | 2)
        | (SparseToDense, 0 | 1) => Interval::INT32,
        _ => Interval::ALL,
    }
}

fn gathered_extent(graph: &Graph, op: &Op) -> Option<i64> {
    let dims = graph.ty(op.inputs[0]).dims.as_ref()?;
    dims[axis_index(op.attrs.get(AXIS), dims.len()).ok()?].value()
}

/// Says that `lesser + gap <= greater`.
pub struct Comparison {
    lesser: Value,
    greater: Value,
    gap: i128,
}

impl Comparison {
    /// What `value` can be where the comparison holds.
    pub fn allows(&self, value: Value, ranges: &Ranges) -> Interval {
        let mut allowed = Interval::ALL;
        if value == self.lesser {
            allowed.high = ranges.of(self.greater).high - self.gap;
        } else if value == self.greater {
            allowed.low = ranges.of(self.lesser).low + self.gap;
        }
        allowed
    }
}

/// The comparisons of single integers that are true whenever a loop's condition is.
pub fn comparisons_that_hold(condition: &Graph) -> Vec<Comparison> {
    /// Real conditions have two or three parts.
    const MOST_PARTS: usize = 16;
    let is_integer = |value: Value| {
        condition.dtype(value).is_integer()
            && condition.ty(value).count() == Some(1)
            && condition.quantization(value).is_none()
    };
    let mut comparisons = Vec::new();
    let mut parts = condition.outputs().to_vec();
    for _ in 0..MOST_PARTS {
        let Some(part) = parts.pop() else { break };
        let Some(op) = condition.producer(part).map(|id| condition.op(id)) else {
            continue;
        };
        let [x, y] = op.inputs[..] else { continue };
        let gap = i128::from(matches!(op.code, Code::Less | Code::Greater));
        match op.code {
            Code::LogicalAnd => parts.extend([x, y]),
            _ if !is_integer(x) || !is_integer(y) => {}
            Code::Less | Code::LessEqual => comparisons.push(Comparison {
                lesser: x,
                greater: y,
                gap,
            }),
            Code::Greater | Code::GreaterEqual => comparisons.push(Comparison {
                lesser: y,
                greater: x,
                gap,
            }),
            _ => {}
        }
    }
    comparisons
}
