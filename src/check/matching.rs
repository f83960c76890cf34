//! Pairs the ops of two graphs by structure, in linear time. Names and the order of ops play no part.

use crate::ir::{Attr, Graph, Op, OpId, PINNED_VERSION, Value};
use rustc_hash::{FxHashMap, FxHasher};
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

pub struct Matching {
    /// In the first graph's order.
    pub pairs: Vec<(OpId, OpId)>,
    pub removed: Vec<OpId>,
    pub added: Vec<OpId>,
    /// For a value of the first graph, the number of its counterpart.
    counterparts: FxHashMap<Value, u64>,
    /// For a value of the second graph. Values that are computed alike share a number.
    numbers: FxHashMap<Value, u64>,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The options that belong to the op itself, as opposed to its place in a file.
pub fn own_options(op: &Op) -> impl Iterator<Item = (&'static str, &Attr)> {
    op.attrs
        .iter()
        .filter(|(name, _)| *name != PINNED_VERSION.name && !name.ends_with("subgraph_index"))
}

/// Fingerprints of what an op is, apart from what it reads.
#[derive(Clone, Copy)]
struct Traits {
    name: u64,
    /// The name, the options, the constants and the results' types.
    content: u64,
}

fn traits(graph: &Graph) -> FxHashMap<OpId, Traits> {
    let mut constants = FxHashMap::default();
    let mut fingerprint = |value: Value| {
        let tensor = graph.as_constant(value)?;
        Some(*constants.entry(value).or_insert_with(|| {
            let mut hasher = FxHasher::default();
            (
                tensor.dtype(),
                tensor.shape(),
                tensor.bytes(),
                tensor.strings(),
                graph.quantization(value),
            )
                .hash(&mut hasher);
            hasher.finish()
        }))
    };
    let of = |id: OpId| {
        let op = graph.op(id);
        let constants: Vec<_> = op.inputs.iter().map(|&input| fingerprint(input)).collect();
        let results: Vec<_> = op
            .outputs
            .iter()
            .map(|&output| {
                (
                    graph.dtype(output),
                    graph.ty(output).sizes(),
                    graph.quantization(output),
                )
            })
            .collect();
        let options = format!("{:?}", own_options(op).collect::<Vec<_>>());
        (
            id,
            Traits {
                name: hash(op.name()),
                content: hash((op.name(), options, constants, results)),
            },
        )
    };
    graph.op_ids().map(of).collect()
}

/// The keys under which an op is looked up, from the most to the least telling.
fn keys(graph: &Graph, op: &Op, own: Traits, numbers: &FxHashMap<Value, u64>) -> [u64; 4] {
    let computed = op
        .inputs
        .iter()
        .filter(|&&input| graph.as_constant(input).is_none());
    let operands = hash(computed.map(|input| numbers.get(input)).collect::<Vec<_>>());
    [
        hash((own.content, operands)),
        hash((own.name, operands)),
        own.content,
        own.name,
    ]
}

impl Matching {
    /// `inputs` pairs the graphs' inputs.
    pub fn new(first: &Graph, second: &Graph, inputs: &[(Value, Value)]) -> Matching {
        let (first_traits, second_traits) = (traits(first), traits(second));
        let mut numbers: FxHashMap<_, _> = second
            .inputs
            .iter()
            .map(|&input| (input, hash(input)))
            .collect();
        let mut index = FxHashMap::<u64, VecDeque<OpId>>::default();
        for id in second.op_ids() {
            let keys = keys(second, second.op(id), second_traits[&id], &numbers);
            keys.iter()
                .for_each(|&key| index.entry(key).or_default().push_back(id));
            numbers.extend(
                second
                    .op(id)
                    .outputs
                    .iter()
                    .enumerate()
                    .map(|(position, &output)| (output, hash((keys[0], position)))),
            );
        }
        // How many more ops of each name, and of each content, the first graph has than the second.
        let mut surplus = FxHashMap::<u64, i64>::default();
        for (all, sign) in [(&first_traits, 1), (&second_traits, -1)] {
            all.values()
                .flat_map(|own| [own.name, own.content])
                .for_each(|key| *surplus.entry(key).or_default() += sign);
        }

        let counterparts = inputs
            .iter()
            .map(|(own, other)| (*own, numbers[other]))
            .collect();
        let mut matching = Matching {
            pairs: Vec::new(),
            removed: Vec::new(),
            added: Vec::new(),
            counterparts,
            numbers,
        };
        let mut is_taken = vec![false; second.op_capacity()];
        for id in first.op_ids() {
            let (op, own) = (first.op(id), first_traits[&id]);
            let mut take = |(level, key): (usize, u64)| {
                // A changed op may pair only with one whose like is not waiting for it elsewhere in the first graph.
                let (is_changed, is_elsewhere) = (level % 2 == 1, level >= 2);
                let may_be_gone = surplus[&if is_changed { own.name } else { own.content }] > 0;
                if (is_changed && surplus[&own.content] <= 0) || (is_elsewhere && may_be_gone) {
                    return None;
                }
                let candidates = index.get_mut(&key)?;
                std::iter::from_fn(|| candidates.pop_front()).find(|other| {
                    !is_taken[other.index()]
                        && (!is_changed || surplus[&second_traits[other].content] < 0)
                })
            };
            let found = keys(first, op, own, &matching.counterparts)
                .into_iter()
                .enumerate()
                .find_map(&mut take);
            let other = found.map(|other| second_traits[&other]);
            for (own, sign) in [(Some(own), -1), (other, 1)] {
                own.iter()
                    .flat_map(|own| [own.name, own.content])
                    .for_each(|key| *surplus.entry(key).or_default() += sign);
            }
            found
                .iter()
                .for_each(|other| is_taken[other.index()] = true);
            matching.record(id, op, found.map(|other| (other, &**second.op(other))));
        }
        matching.added = second.op_ids().filter(|id| !is_taken[id.index()]).collect();
        matching
    }

    fn record(&mut self, id: OpId, op: &Op, found: Option<(OpId, &Op)>) {
        let Some((other_id, other)) = found else {
            return self.removed.push(id);
        };
        self.pairs.push((id, other_id));
        self.counterparts.extend(
            op.outputs
                .iter()
                .zip(&other.outputs)
                .map(|(&own, other)| (own, self.numbers[other])),
        );
    }

    /// Whether `second` is what `first` became; `None` if `first` has no counterpart.
    pub fn corresponds(&self, first: Value, second: Value) -> Option<bool> {
        Some(Some(self.counterparts.get(&first)?) == self.numbers.get(&second))
    }
}
