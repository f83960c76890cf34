//! The small questions that every step asks about a module's ops.

use crate::ir::{Graph, Module, Op, OpId, Value};
use crate::kernels::{self, IntegerRule};
use crate::ops::Roles;
use crate::schema::Code;
use crate::schema::keys::{NARROW_RANGE, NUM_BITS};
use crate::tensor::{DType, Tensor};
use rustc_hash::{FxHashMap, FxHashSet};

/// An op of a module: the index of its graph, and its id there.
pub type Place = (usize, OpId);
pub type Places = FxHashSet<Place>;
/// A value of a module: the index of its graph, and the value there.
pub type Located = (usize, Value);

/// An op, with all that locates it.
#[derive(Clone, Copy)]
pub struct OpSite<'a> {
    /// The index of `graph` in its module.
    pub index: usize,
    pub id: OpId,
    pub graph: &'a Graph,
    pub op: &'a Op,
}

/// Every op of a module, graph by graph, in the order of execution.
pub fn sites(module: &Module) -> impl Iterator<Item = OpSite<'_>> {
    (0..module.graphs.len()).flat_map(|index| sites_in(module, index))
}

pub fn sites_in(module: &Module, index: usize) -> impl Iterator<Item = OpSite<'_>> {
    module.graphs[index]
        .op_ids()
        .map(move |id| OpSite::at(module, (index, id)))
}

impl<'a> OpSite<'a> {
    pub fn at(module: &'a Module, (index, id): Place) -> OpSite<'a> {
        let graph = &module.graphs[index];
        OpSite {
            index,
            id,
            graph,
            op: graph.op(id),
        }
    }

    /// Another op of the same graph.
    pub fn neighbour(&self, id: OpId) -> OpSite<'a> {
        OpSite {
            id,
            op: self.graph.op(id),
            ..*self
        }
    }

    pub fn place(&self) -> Place {
        (self.index, self.id)
    }

    pub fn rule(&self) -> Option<IntegerRule> {
        integer_rule(self.graph, self.op)
    }

    pub fn is_float(&self, value: Value) -> bool {
        is_float(self.graph, value)
    }

    /// The constant weights of a float convolution in two dimensions, or of a dense layer.
    pub fn layer_weights(&self) -> Option<&'a Tensor> {
        let roles = Roles::of(self.op).as_layer()?;
        let weights = float_constant(self.graph, self.op.inputs[roles.weights])?;
        (self.rule()? == IntegerRule::Layer && !weights.is_empty()).then_some(weights)
    }

    /// The constant bias of a layer.
    pub fn layer_bias(&self) -> Option<&'a Tensor> {
        let roles = Roles::of(self.op).as_layer()?;
        float_constant(self.graph, *self.op.inputs.get(roles.bias)?)
    }

    /// What a layer multiplies by its weights.
    pub fn layer_input(&self) -> Option<Value> {
        Some(self.op.inputs[Roles::of(self.op).as_layer()?.input])
    }

    pub fn readers(&self, value: Value) -> impl ExactSizeIterator<Item = OpSite<'a>> + use<'a> {
        let site = *self;
        self.graph.users(value).map(move |id| site.neighbour(id))
    }

    pub fn source_of(&self, value: Value) -> Option<OpSite<'a>> {
        Some(self.neighbour(self.graph.producer(value)?))
    }

    pub fn float_operands(&self) -> Vec<Value> {
        floats(self.graph, &self.op.inputs)
    }
}

/// How messages name an op.
pub fn label(op: &Op) -> String {
    format!("{} '{}'", op.name(), op.origin.path())
}

/// `None` for an op that has no integer kernel, or that a file has quantized already.
pub fn integer_rule(graph: &Graph, op: &Op) -> Option<IntegerRule> {
    kernels::integer_rule(op.code).filter(|_| graph.is_ordinary(op))
}

/// Whether the op is a range from training, which becomes the parameters of its tensor and no op. A grid of another width
/// stays a FAKE_QUANT, which the runtime has except for narrow ranges.
pub fn is_trained_range(op: &Op) -> bool {
    op.code == Code::FakeQuant
        && !op.is_opaque()
        && (op.attrs.get(NUM_BITS) == 8 || op.attrs.get(NARROW_RANGE))
}

/// Whether every result of an op with the rule [`IntegerRule::Same`] is one of its operands' elements, not a mean of several.
pub fn only_picks(code: Code) -> bool {
    !matches!(code, Code::AveragePool2d | Code::ResizeBilinear)
}

/// An op that gives an LSTM's state its first value before each call.
pub struct StateSetter {
    pub first_value: Value,
    pub lstm: OpId,
}

impl StateSetter {
    pub fn of(graph: &Graph, op: &Op) -> Option<StateSetter> {
        let &state = op.outputs.first()?;
        if !graph.is_state(state) || graph.users(state).len() != 1 {
            return None;
        }
        let first_value = match (op.code, &op.inputs[..]) {
            (Code::Fill, &[_, value]) | (Code::BroadcastTo, &[value, _]) => value,
            _ => return None,
        };
        let lstm = graph
            .users(state)
            .find(|&id| graph.op(id).code == Code::UnidirectionalSequenceLstm)?;
        Some(StateSetter { first_value, lstm })
    }

    /// `None` for a state that nothing sets, which lasts from call to call.
    pub fn of_state(graph: &Graph, state: Value) -> Option<StateSetter> {
        StateSetter::of(graph, graph.op(graph.producer(state)?))
    }
}

pub fn is_float(graph: &Graph, value: Value) -> bool {
    value != Value::ABSENT && graph.dtype(value) == DType::F32
}

pub fn floats(graph: &Graph, values: &[Value]) -> Vec<Value> {
    values
        .iter()
        .copied()
        .filter(|&value| is_float(graph, value))
        .collect()
}

pub fn float_constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    graph
        .as_constant(value)
        .filter(|tensor| tensor.dtype() == DType::F32)
}

/// Tells the layers whose weights can be changed for their sake. For any other, the file would hold a second copy.
pub struct ExclusiveWeights {
    /// How many layers of the module read each constant as their weights.
    readers: FxHashMap<Tensor, usize>,
}

impl ExclusiveWeights {
    pub fn of(module: &Module) -> ExclusiveWeights {
        let mut readers = FxHashMap::default();
        for weights in sites(module).filter_map(|site| site.layer_weights()) {
            *readers.entry(weights.clone()).or_default() += 1;
        }
        ExclusiveWeights { readers }
    }

    /// The lookups that have the layer's weights as their table. `None` if anything else reads those, or if the op is no
    /// layer with constant weights and bias.
    pub fn tied_lookups<'a>(&self, site: OpSite<'a>) -> Option<Vec<OpSite<'a>>> {
        let roles = Roles::of(site.op).as_layer()?;
        let bias = site.op.inputs.get(roles.bias).copied();
        let has_constant_bias = bias
            .is_none_or(|own| own == Value::ABSENT || float_constant(site.graph, own).is_some());
        if self.readers.get(site.layer_weights()?) != Some(&1) || !has_constant_bias {
            return None;
        }

        let users = site.graph.users(site.op.inputs[roles.weights]);
        let others = users
            .filter(|&id| id != site.id)
            .map(|id| site.neighbour(id));
        let as_lookup = |other: OpSite<'a>| (other.op.code == Code::Gather).then_some(other);
        others.map(as_lookup).collect()
    }

    pub fn has(&self, site: OpSite) -> bool {
        self.tied_lookups(site)
            .is_some_and(|lookups| lookups.is_empty())
    }
}
