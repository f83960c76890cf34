//! Finds which inner tensors of two graphs correspond, and measures how they agree.
//!
//! Where the graphs are built alike, structure tells the counterparts. Otherwise the values have to: a tensor pairs with the
//! one most like it among those of its shape at about the same depth, judged by a few elements from the first run.

use super::matching::Matching;
use super::{Agreement, label};
use crate::eval::{Effect, Noise, Session};
use crate::ir::{Graph, Op, RESCALED, Value};
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// How many tensors of the same shape are tried, on each side of the same depth.
const NEARBY: usize = 100;
const LEAST_LIKENESS_DB: f64 = 3.0;
const GLIMPSE_ELEMENTS: usize = 256;
/// What one trace may hold. Each op has an equal share, and of a larger tensor only an excerpt is kept.
const TRACE_ELEMENTS: usize = 8 << 20;
/// An excerpt consists of runs of this many elements.
const EXCERPT_RUN: usize = 64;

/// A graph, and the tensors that one run of it has computed, in order.
pub struct Trace<'a> {
    graph: &'a Graph,
    most_elements: usize,
    tensors: Vec<Traced>,
}

struct Traced {
    value: Value,
    shape: Vec<usize>,
    excerpt: Tensor,
}

impl<'a> Trace<'a> {
    /// Empty traces of two graphs, which keep the same elements of tensors of the same shape.
    pub fn pair(graphs: [&'a Graph; 2]) -> [Trace<'a>; 2] {
        let op_count = graphs[0].ops().count().max(graphs[1].ops().count());
        graphs.map(|graph| Trace {
            graph,
            most_elements: (TRACE_ELEMENTS / op_count.max(1)).max(GLIMPSE_ELEMENTS),
            tensors: Vec::new(),
        })
    }

    pub fn add(&mut self, value: Value, tensor: &Tensor) {
        let is_rescaled = self
            .graph
            .value_name(value)
            .is_some_and(|name| name.contains(RESCALED));
        if tensor.dtype().size() > 0 && !is_rescaled {
            self.tensors.push(Traced {
                value,
                shape: tensor.shape().into(),
                excerpt: excerpt(tensor, self.most_elements),
            });
        }
    }

    /// How many elements the run has computed.
    pub fn elements(&self) -> usize {
        let len = |traced: &Traced| traced.shape.iter().product::<usize>();
        self.tensors.iter().map(len).sum()
    }
}

/// A copy of the tensor, or of runs from all over it. Even a small one is copied, since it may be a view of a large one.
fn excerpt(tensor: &Tensor, most_elements: usize) -> Tensor {
    if tensor.len() <= most_elements {
        return tensor.take(tensor.shape(), tensor.len(), [0]);
    }
    let runs = most_elements / EXCERPT_RUN;
    let last_start = tensor.len() - EXCERPT_RUN;
    let starts = (0..runs).map(|run| run * last_start / (runs - 1));
    tensor.take(&[runs * EXCERPT_RUN], EXCERPT_RUN, starts)
}

/// The maps are by the tensors of the second graph.
#[derive(Default)]
pub struct Layers {
    counterparts: FxHashMap<Value, Value>,
    /// The edition of the first graph that the counterparts belong to.
    edition: usize,
    /// Over the runs so far.
    noises: FxHashMap<Value, Noise>,
    /// In decibels, once they have been measured.
    effects: Option<FxHashMap<Value, f64>>,
}

impl Layers {
    /// `inputs` pairs the graphs' inputs. `edition` changes whenever the first graph is built anew.
    pub fn add_run(
        &mut self,
        [first, second]: &[Trace; 2],
        inputs: &[(Value, Value)],
        edition: usize,
    ) {
        if self.counterparts.is_empty() || self.edition != edition {
            let pairs = by_structure(first.graph, second.graph, inputs)
                .unwrap_or_else(|| by_values(first, second));
            self.counterparts = pairs.into_iter().map(|(own, other)| (other, own)).collect();
            self.edition = edition;
        }

        let references = first.tensors.iter().map(|traced| (traced.value, traced));
        let references: FxHashMap<_, _> = references.collect();
        let compare = |traced: &Traced| {
            let reference = references.get(self.counterparts.get(&traced.value)?)?;
            let noise = if reference.shape == traced.shape {
                Noise::between(&reference.excerpt, &traced.excerpt)
            } else {
                Noise::APART
            };
            Some((traced.value, noise))
        };
        let measured: Vec<_> = second.tensors.par_iter().filter_map(compare).collect();
        for (value, noise) in measured {
            let total = self.noises.entry(value).or_default();
            *total = total.plus(noise);
        }
    }

    pub fn has_effects(&self) -> bool {
        self.effects.is_some()
    }

    /// Runs the second graph, and gives its tensors by their counterparts. Of several for one, the last counts.
    pub fn stand_ins(
        &self,
        session: &mut Session,
        index: usize,
        inputs: Vec<Tensor>,
    ) -> Result<FxHashMap<Value, Tensor>> {
        let mut stand_ins = FxHashMap::default();
        session.run(index, inputs, &mut |graph, value, tensor| {
            if let Some(&counterpart) = self.counterparts.get(&value)
                && graph == index
                && self.noises.contains_key(&value)
            {
                stand_ins.insert(counterpart, tensor.clone());
            }
        })?;
        Ok(stand_ins)
    }

    /// `effects` are by the tensors of the first graph. Each goes to the first of its counterparts.
    pub fn set_effects(&mut self, effects: Vec<Effect>) {
        let mut by_first: FxHashMap<_, _> =
            effects.iter().map(|own| (own.value, own.snr_db)).collect();
        let mut pairs: Vec<_> = self.counterparts.iter().collect();
        pairs.sort();
        let effect = |(&second, first): (&Value, &Value)| Some((second, by_first.remove(first)?));
        self.effects = Some(pairs.into_iter().filter_map(effect).collect());
    }

    /// In the order of the second graph's ops.
    pub fn agreements(&self, second: &Graph) -> Vec<Agreement> {
        let agreement = |op: &Op| {
            let result = op.outputs.first()?;
            Some(Agreement {
                effect_db: self
                    .effects
                    .as_ref()
                    .and_then(|own| own.get(result).copied()),
                ..Agreement::new(&label(second, op), *self.noises.get(result)?)
            })
        };
        second.ops().filter_map(agreement).collect()
    }
}

/// `None` unless every op of the first graph has a partner.
fn by_structure(
    first: &Graph,
    second: &Graph,
    inputs: &[(Value, Value)],
) -> Option<Vec<(Value, Value)>> {
    // Matching reads every weight, which this often saves.
    if first.ops().count() > second.ops().count() {
        return None;
    }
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
    for (depth, traced) in first.tensors.iter().enumerate() {
        by_shape.entry(&traced.shape).or_default().push(Candidate {
            depth,
            value: traced.value,
            glimpse: glimpse(&traced.excerpt),
        });
    }

    let mut pairs = Vec::new();
    for (depth, traced) in second.tensors.iter().enumerate() {
        let Some(candidates) = by_shape.get(&traced.shape) else {
            continue;
        };
        let is_shallower = |candidate: &Candidate| {
            candidate.depth * second.tensors.len() < depth * first.tensors.len()
        };
        let start = candidates
            .partition_point(is_shallower)
            .saturating_sub(NEARBY);
        let nearby = candidates.iter().skip(start).take(2 * NEARBY);

        let own = glimpse(&traced.excerpt);
        let rated = nearby.map(|candidate| {
            (
                Noise::between(&candidate.glimpse, &own).snr_db(),
                candidate.value,
            )
        });
        if let Some((likeness_db, counterpart)) = rated.max_by(|a, b| a.0.total_cmp(&b.0))
            && likeness_db > LEAST_LIKENESS_DB
        {
            pairs.push((counterpart, traced.value));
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
