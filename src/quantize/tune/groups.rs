//! Finds the tensors whose channels must be scaled together.
//!
//! A factor passes unchanged through ReLU, pools, pads and sums. So a group spreads from a layer's input, backwards and
//! forwards, until every way ends at a layer whose weights can take the factor up. If one does not, there is no group.

use super::View;
use crate::ir::Value;
use crate::ops::axis_index;
use crate::quantize::sites::OpSite;
use crate::schema::keys::FUSED_ACTIVATION_FUNCTION;
use crate::schema::{Activation, Code};
use rustc_hash::FxHashSet;

pub struct Group<'a> {
    /// In the order in which they were found.
    pub tensors: Vec<Value>,
    /// The layers that give the channels, and those that take them.
    pub sources: Vec<Source<'a>>,
    pub sinks: Vec<OpSite<'a>>,
    /// Those of the tensors that are cut off at 6.
    pub capped: Vec<Value>,
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub layer: OpSite<'a>,
    /// A HARD_SWISH of its result, or the LOGISTIC of a swish. It needs the true values, but only to compute a gate.
    pub gate: Option<OpSite<'a>>,
}

/// `visited` gets all tensors that were looked at, whether or not they form a group.
pub fn group_around<'a>(
    view: &View,
    layer: OpSite<'a>,
    visited: &mut FxHashSet<(usize, Value)>,
) -> Option<Group<'a>> {
    let input = layer.layer_input()?;
    let count = channel_count(layer, input)?;
    let mut finder = Finder {
        view,
        site: layer,
        count,
        group: Group {
            tensors: vec![input],
            sources: Vec::new(),
            sinks: Vec::new(),
            capped: Vec::new(),
        },
        members: [input].into_iter().collect(),
    };

    let mut position = 0;
    while let Some(&value) = finder.group.tensors.get(position) {
        if !visited.insert((layer.index, value)) {
            return None;
        }
        finder.follow(value)?;
        position += 1;
    }
    Some(finder.group)
}

fn channel_count(site: OpSite, value: Value) -> Option<i64> {
    site.graph.ty(value).dims.as_ref()?.last()?.value()
}

struct Finder<'a, 'v> {
    view: &'v View<'v>,
    /// Any op of the graph.
    site: OpSite<'a>,
    count: i64,
    group: Group<'a>,
    members: FxHashSet<Value>,
}

impl<'a> Finder<'a, '_> {
    fn follow(&mut self, value: Value) -> Option<()> {
        if channel_count(self.site, value)? != self.count {
            return None;
        }
        self.follow_back(self.site.source_of(value)?)?;
        for reader in self.site.readers(value) {
            if reader.layer_input() == Some(value) && self.view.exclusive.has(reader) {
                self.group.sinks.push(reader);
            } else if reader.op.code != Code::Shape {
                passed_operands(reader).filter(|passed| passed.contains(&value))?;
                self.join(reader.op.output());
            }
        }
        Some(())
    }

    fn follow_back(&mut self, producer: OpSite<'a>) -> Option<()> {
        let activation = producer.op.attrs.get(FUSED_ACTIVATION_FUNCTION);
        match activation {
            Activation::Relu6 => self.group.capped.push(producer.op.output()),
            _ if producer.op.code == Code::Relu6 => self.group.capped.push(producer.op.output()),
            Activation::None | Activation::Relu => {}
            _ => return None,
        }

        let source = gated_source(producer).unwrap_or(Source {
            layer: producer,
            gate: None,
        });
        if self.view.exclusive.has(source.layer) {
            self.group.sources.push(source);
            return Some(());
        }
        for operand in passed_operands(producer)? {
            self.join(operand);
        }
        Some(())
    }

    fn join(&mut self, value: Value) {
        if self.members.insert(value) {
            self.group.tensors.push(value);
        }
    }
}

/// For the last op of a swish or a hard swish that is the only reader of a linear op.
fn gated_source(producer: OpSite) -> Option<Source> {
    let (input, gate, readers) = match (producer.op.code, &producer.op.inputs[..]) {
        (Code::HardSwish, &[x]) => (x, producer, 1),
        (Code::Mul, &[a, b]) => {
            let gate_of = |x: Value, gate: Value| {
                let logistic = producer.source_of(gate)?;
                let is_gate = logistic.op.code == Code::Logistic && logistic.op.inputs[0] == x;
                (is_gate && producer.readers(gate).len() == 1).then_some((x, logistic, 2))
            };
            gate_of(a, b).or_else(|| gate_of(b, a))?
        }
        _ => return None,
    };
    let layer = producer.source_of(input)?;
    let is_linear = layer.op.attrs.get(FUSED_ACTIVATION_FUNCTION) == Activation::None;
    (is_linear && producer.readers(input).len() == readers).then_some(Source {
        layer,
        gate: Some(gate),
    })
}

/// The operands whose channels' factors the op passes on to its result, if it has such.
fn passed_operands(site: OpSite) -> Option<Vec<Value>> {
    use Code::*;
    site.rule()?;
    let OpSite { graph, op, .. } = site;
    let is_constant = |value| graph.as_constant(value).is_some();
    match (op.code, &op.inputs[..]) {
        (Relu | Relu6 | LeakyRelu | Prelu | MaxPool2d | AveragePool2d, &[x, ..]) => Some(vec![x]),
        (Reshape | Squeeze | ExpandDims | ResizeBilinear | ResizeNearestNeighbor, &[x, ..]) => {
            Some(vec![x])
        }
        (Pad | MirrorPad, &[x, amounts]) => graph
            .fact(amounts)
            .ints()?
            .ends_with(&[0, 0])
            .then(|| vec![x]),
        (Mean | Sum | ReduceMax, &[x, axes]) => {
            let rank = graph.ty(x).rank()?;
            let is_other = |&axis: &i64| axis_index(axis, rank).is_ok_and(|axis| axis + 1 < rank);
            graph
                .fact(axes)
                .ints()?
                .iter()
                .all(is_other)
                .then(|| vec![x])
        }
        (Add | Sub, &[a, b]) if !is_constant(a) && !is_constant(b) => Some(vec![a, b]),
        // Any other factor that is smaller than the result is a gate, as in a squeeze and excitation.
        (Mul, &[a, b]) if a != b => {
            let is_whole = |x| !is_constant(x) && graph.ty(x).same_shape(graph.ty(op.output()));
            match (is_whole(a), is_whole(b)) {
                (true, false) => Some(vec![a]),
                (false, true) => Some(vec![b]),
                _ => None,
            }
        }
        _ => None,
    }
}
