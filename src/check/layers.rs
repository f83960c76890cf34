//! Finds which inner tensors of two graphs correspond, and measures how they agree.
//!
//! Where the graphs are built alike, structure tells the counterparts. Otherwise the values have to: a tensor pairs with the
//! one most like it among those of its shape at about the same depth, judged by a few elements from the first run.

use super::matching::Matching;
use super::{Agreement, label};
use crate::eval::Noise;
use crate::ir::{Graph, Op, Value};
use crate::tensor::Tensor;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// How many tensors of the same shape are tried, on each side of the same depth.
const NEARBY: usize = 100;
const LEAST_LIKENESS_DB: f64 = 3.0;
const GLIMPSE_ELEMENTS: usize = 256;

/// A graph, and the tensors that one run of it has computed, in order.
pub struct Trace<'a> {
    pub graph: &'a Graph,
    pub tensors: Vec<(Value, Tensor)>,
}

/// By the tensors of the second graph.
#[derive(Default)]
pub struct Layers(FxHashMap<Value, Layer>);

struct Layer {
    counterpart: Value,
    /// Over the runs so far.
    noise: Noise,
}

impl Layers {
    /// `inputs` pairs the graphs' inputs.
    pub fn add_run(&mut self, first: &Trace, second: &Trace, inputs: &[(Value, Value)]) {
        if self.0.is_empty() {
            let pairs = by_structure(first.graph, second.graph, inputs)
                .unwrap_or_else(|| by_values(first, second));
            let layers = pairs.into_iter().map(|(counterpart, value)| {
                (
                    value,
                    Layer {
                        counterpart,
                        noise: Noise::default(),
                    },
                )
            });
            self.0.extend(layers);
        }

        let references: FxHashMap<_, _> = first.tensors.iter().cloned().collect();
        let compare = |(value, tensor): &(Value, Tensor)| {
            let reference = references.get(&self.0.get(value)?.counterpart)?;
            Some((*value, Noise::between(reference, tensor)))
        };
        let measured: Vec<_> = second.tensors.par_iter().filter_map(compare).collect();
        for (value, noise) in measured {
            self.0
                .entry(value)
                .and_modify(|layer| layer.noise = layer.noise.plus(noise));
        }
    }

    /// In the order of the second graph's ops.
    pub fn agreements(&self, second: &Graph) -> Vec<Agreement> {
        let agreement = |op: &Op| {
            let layer = self.0.get(op.outputs.first()?)?;
            Some(Agreement::new(&label(second, op), layer.noise))
        };
        second.ops().filter_map(|op| agreement(op)).collect()
    }
}

/// `None` unless every op of the first graph has a partner.
fn by_structure(
    first: &Graph,
    second: &Graph,
    inputs: &[(Value, Value)],
) -> Option<Vec<(Value, Value)>> {
    let matching = Matching::new(first, second, inputs);
    if !matching.removed.is_empty() {
        return None;
    }
    let results = matching
        .pairs
        .iter()
        .flat_map(|&(own, other)| first.op(own).outputs.iter().zip(&second.op(other).outputs));
    Some(results.map(|(&own, &other)| (own, other)).collect())
}

struct Candidate {
    /// Its position in the first trace.
    depth: usize,
    value: Value,
    glimpse: Tensor,
}

fn by_values(first: &Trace, second: &Trace) -> Vec<(Value, Value)> {
    let mut by_shape = FxHashMap::<_, Vec<_>>::default();
    for (depth, (value, tensor)) in first.tensors.iter().enumerate() {
        by_shape.entry(tensor.shape()).or_default().push(Candidate {
            depth,
            value: *value,
            glimpse: glimpse(tensor),
        });
    }

    let mut pairs = Vec::new();
    for (depth, (value, tensor)) in second.tensors.iter().enumerate() {
        let Some(candidates) = by_shape.get(tensor.shape()) else {
            continue;
        };
        let is_shallower = |candidate: &Candidate| {
            candidate.depth * second.tensors.len() < depth * first.tensors.len()
        };
        let start = candidates
            .partition_point(is_shallower)
            .saturating_sub(NEARBY);
        let nearby = candidates.iter().skip(start).take(2 * NEARBY);

        let own = glimpse(tensor);
        let rated = nearby.map(|candidate| {
            (
                Noise::between(&candidate.glimpse, &own).snr_db(),
                candidate.value,
            )
        });
        if let Some((likeness_db, counterpart)) = rated.max_by(|a, b| a.0.total_cmp(&b.0))
            && likeness_db > LEAST_LIKENESS_DB
        {
            pairs.push((counterpart, *value));
        }
    }
    pairs
}

/// A few elements from all over the tensor. An odd step meets more channels.
fn glimpse(tensor: &Tensor) -> Tensor {
    let count = tensor.len().min(GLIMPSE_ELEMENTS);
    let step = (tensor.len() / GLIMPSE_ELEMENTS) | 1;
    tensor.take(
        &[count],
        1,
        (0..count).map(|index| index * step % tensor.len()),
    )
}
