//! Which tensors may share memory, whatever kernels the app has.
//!
//! A copy whose bytes are already in place changes nothing. So a reshape or a run of rows can lie within its source, and a
//! part within its concatenation. Also, an elementwise op can write over an operand that nothing needs any more. Tensors
//! that share in these ways form a cluster, in which each has a fixed place.

use super::block::Buffer;
use super::{ALIGNMENT, count, is_activation, stored_bytes};
use crate::ir::{Graph, Op, Value};
use crate::ops::axis_index;
use crate::schema::Code;
use crate::schema::keys::AXIS;
use rustc_hash::{FxHashMap, FxHashSet};

/// Two clusters are compared member by member before an op in place joins them.
const MOST_PAIRS: usize = 1 << 14;

pub fn is_reshape(op: &Op) -> bool {
    matches!(op.code, Code::Reshape | Code::Squeeze | Code::ExpandDims)
}

/// The operands that the op's result can replace element by element.
pub fn replaceable_operands(graph: &Graph, op: &Op) -> impl Iterator<Item = Value> {
    use Code::*;
    let candidates = match op.code {
        Add | Sub | Mul | Div | Maximum | Minimum | SquaredDifference => 2,
        Relu | Relu6 | LeakyRelu | Prelu | HardSwish | Logistic | Tanh | Quantize
        | DynamicUpdateSlice => 1,
        Abs | Neg | Square | Sqrt | Rsqrt | Exp | Log => 1,
        _ => 0,
    };
    let size = |value| (count(graph, value), stored_bytes(graph, value));
    let is_alike = move |&operand: &Value| {
        is_activation(graph, operand) && op.outputs.len() == 1 && size(operand) == size(op.output())
    };
    op.inputs.iter().copied().take(candidates).filter(is_alike)
}

/// Where a slice starts in its source, in bytes, if it is one unbroken run.
fn run_start(graph: &Graph, op: &Op) -> Option<u64> {
    let (Code::Slice, &[source, begin, _], &[result]) = (op.code, &op.inputs[..], &op.outputs[..])
    else {
        return None;
    };
    let whole = graph.ty(source).shape()?;
    let part = graph
        .ty(result)
        .shape()
        .filter(|part| part.len() == whole.len())?;
    let axis = part
        .iter()
        .position(|&size| size != 1)
        .unwrap_or(part.len());
    if (axis + 1..whole.len()).any(|later| part[later] != whole[later]) {
        return None;
    }
    let first = graph
        .fact(begin)
        .ints()?
        .into_iter()
        .zip(whole)
        .fold(0, |index, (start, size)| index * size as u64 + start as u64);
    Some(first * graph.dtype(source).size() as u64)
}

/// Whether the op only lays its operands one after the other.
fn is_plain_join(graph: &Graph, op: &Op) -> bool {
    let (Code::Concatenation, &[result]) = (op.code, &op.outputs[..]) else {
        return false;
    };
    let Some(shape) = graph.ty(result).shape() else {
        return false;
    };
    let is_outermost = axis_index(op.attrs.get(AXIS), shape.len())
        .is_ok_and(|axis| shape[..axis].iter().all(|&size| size == 1));
    is_outermost
        && op
            .inputs
            .iter()
            .all(|&part| graph.quantization(part) == graph.quantization(result))
}

/// A tensor, and how far into its cluster it starts.
#[derive(Clone, Copy)]
pub struct Member {
    pub value: Value,
    pub offset: i64,
    pub buffer: Buffer,
}

impl Member {
    fn collides_with(&self, other: &Member) -> bool {
        let share_time =
            self.buffer.first <= other.buffer.last && other.buffer.first <= self.buffer.last;
        share_time
            && self.offset < other.offset + other.buffer.bytes as i64
            && other.offset < self.offset + self.buffer.bytes as i64
    }
}

/// The clusters of the tensors `buffers`. In each, the lowest member has the offset zero.
pub fn clusters(graph: &Graph, buffers: &[(Value, Buffer)]) -> Vec<Vec<Member>> {
    let mut sharing = Sharing {
        graph,
        clusters: buffers
            .iter()
            .map(|&(value, buffer)| {
                vec![Member {
                    value,
                    offset: 0,
                    buffer,
                }]
            })
            .collect(),
        places: buffers
            .iter()
            .enumerate()
            .map(|(cluster, &(value, _))| (value, (cluster, 0)))
            .collect(),
        outermost: FxHashMap::default(),
        enclosed: FxHashSet::default(),
    };
    // Nothing has checked an opaque op's shapes.
    let known_ops = || graph.ops().filter(|op| !op.is_opaque());
    for op in known_ops().filter(|op| is_reshape(op)) {
        sharing.reshape(op);
    }
    // A slice that is a part of a join gains more from lying there than from lying in its source.
    for op in known_ops().filter(|op| is_plain_join(graph, op)) {
        sharing.join(op);
    }
    for op in known_ops() {
        if let Some(start) = run_start(graph, op) {
            sharing.enclose(op.output(), op.inputs[0], start);
        }
    }
    for op in known_ops() {
        replaceable_operands(graph, op).any(|operand| sharing.replace(operand, op.output()));
    }

    let mut clusters = sharing.clusters;
    clusters.retain(|members| !members.is_empty());
    for members in &mut clusters {
        let lowest = members
            .iter()
            .map(|member| member.offset)
            .min()
            .unwrap_or(0);
        members
            .iter_mut()
            .for_each(|member| member.offset -= lowest);
    }
    clusters
}

/// Copies form trees, in which each tensor lies within at most one other. So tensors that overlap hold the same bytes.
struct Sharing<'g> {
    graph: &'g Graph,
    clusters: Vec<Vec<Member>>,
    /// Each tensor's cluster, and its index there.
    places: FxHashMap<Value, (usize, usize)>,
    /// For a reshape: the tensor that it, and any reshape before it, is made from.
    outermost: FxHashMap<Value, Value>,
    /// The tensors that lie within another by a slice or a join.
    enclosed: FxHashSet<Value>,
}

impl Sharing<'_> {
    fn member(&self, value: Value) -> Option<(usize, Member)> {
        let &(cluster, index) = self.places.get(&value)?;
        Some((cluster, self.clusters[cluster][index]))
    }

    fn before_reshapes(&self, value: Value) -> Value {
        self.outermost.get(&value).copied().unwrap_or(value)
    }

    fn reshape(&mut self, op: &Op) {
        if let (Some(&source), &[result]) = (op.inputs.first(), &op.outputs[..])
            && stored_bytes(self.graph, source) == stored_bytes(self.graph, result)
            && self.merge(result, source, 0)
        {
            self.outermost.insert(result, self.before_reshapes(source));
        }
    }

    fn join(&mut self, op: &Op) {
        let mut start = 0;
        for &part in &op.inputs {
            self.enclose(part, op.output(), start);
            start += stored_bytes(self.graph, part);
        }
    }

    /// A buffer is rounded up to the alignment, but no kernel writes beyond its elements.
    fn enclose(&mut self, inner: Value, outer: Value, start: u64) {
        let inner = self.before_reshapes(inner);
        if start.is_multiple_of(ALIGNMENT)
            && !self.enclosed.contains(&inner)
            && self.merge(inner, outer, start as i64)
        {
            self.enclosed.insert(inner);
        }
    }

    /// Returns whether `result` now lies on `operand`. No other two tensors of their clusters may meet by that.
    fn replace(&mut self, operand: Value, result: Value) -> bool {
        let (Some((old_cluster, old)), Some((new_cluster, new))) =
            (self.member(operand), self.member(result))
        else {
            return false;
        };
        let [old_members, new_members] =
            [old_cluster, new_cluster].map(|cluster| &self.clusters[cluster]);
        if old.buffer.last != new.buffer.first
            || self.graph.outputs().contains(&operand)
            || old_members.len() * new_members.len() > MOST_PAIRS
        {
            return false;
        }
        let is_clear = |member: &Member| {
            let moved = Member {
                offset: member.offset - new.offset + old.offset,
                ..*member
            };
            old_members.iter().all(|other| {
                !moved.collides_with(other) || (member.value, other.value) == (result, operand)
            })
        };
        new_members.iter().all(is_clear) && self.merge(result, operand, 0)
    }

    /// Makes `inner` start `start` bytes into `outer`, unless their places are already tied.
    fn merge(&mut self, inner: Value, outer: Value, start: i64) -> bool {
        let (Some((inner_cluster, inner)), Some((outer_cluster, outer))) =
            (self.member(inner), self.member(outer))
        else {
            return false;
        };
        if inner_cluster == outer_cluster {
            return false;
        }
        let shift = outer.offset + start - inner.offset;
        let moves_inner = self.clusters[inner_cluster].len() <= self.clusters[outer_cluster].len();
        let (from, to, shift) = if moves_inner {
            (inner_cluster, outer_cluster, shift)
        } else {
            (outer_cluster, inner_cluster, -shift)
        };
        for member in std::mem::take(&mut self.clusters[from]) {
            self.places
                .insert(member.value, (to, self.clusters[to].len()));
            self.clusters[to].push(Member {
                offset: member.offset + shift,
                ..member
            });
        }
        true
    }
}
