//! Pairs the ops of two graphs by structure, in linear time. Names and the order of ops play no part.
//!
//! Each value of the second graph gets a number that says how it is computed, and each of its ops is filed under four
//! hashes: of its content or just its name, with or without its operands' numbers. The first graph's ops are then looked up
//! in order, by the most telling hash first, and each passes its partner's numbers on to its own results. One edit in the
//! middle of a graph therefore does not unsettle what follows.

use super::options::own_options;
use crate::ir::{Graph, Op, OpId, Value};
use rustc_hash::{FxHashMap, FxHasher};
use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

type Numbers = FxHashMap<Value, u64>;

#[derive(Default)]
pub struct Matching {
    /// In the first graph's order.
    pub pairs: Vec<(OpId, OpId)>,
    pub removed: Vec<OpId>,
    pub added: Vec<OpId>,
    /// For a value of the first graph, the number of its counterpart.
    counterparts: Numbers,
    /// For a value of the second graph. Values that are computed alike share a number.
    numbers: Numbers,
}

impl Matching {
    /// `inputs` pairs the graphs' inputs.
    pub fn new(first: &Graph, second: &Graph, inputs: &[(Value, Value)]) -> Matching {
        let mut matching = Matching::default();
        let first_traits = traits(first);
        let mut candidates = Candidates::new(second, &first_traits, &mut matching.numbers);
        matching.counterparts = inputs
            .iter()
            .map(|(own, other)| (*own, matching.numbers[other]))
            .collect();

        for id in first.op_ids() {
            let op = first.op(id);
            let operands = hash_of_operands(first, op, &matching.counterparts);
            let Some(partner) = candidates.take_partner(first_traits[&id], operands) else {
                matching.removed.push(id);
                continue;
            };
            matching.pairs.push((id, partner));
            for (&own, other) in op.outputs.iter().zip(&second.op(partner).outputs) {
                matching.counterparts.insert(own, matching.numbers[other]);
            }
        }
        matching.added = second
            .op_ids()
            .filter(|id| !candidates.is_taken[id.index()])
            .collect();
        matching
    }

    /// Whether `second` is what `first` became; `None` if `first` has no counterpart.
    pub fn corresponds(&self, first: Value, second: Value) -> Option<bool> {
        let counterpart = self.counterparts.get(&first)?;
        Some(self.numbers.get(&second) == Some(counterpart))
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Hashes of what an op is, apart from what it reads.
#[derive(Clone, Copy)]
struct Traits {
    name: u64,
    /// The name, the options, the constants and the results' types.
    content: u64,
}

fn traits(graph: &Graph) -> FxHashMap<OpId, Traits> {
    let mut constant_hashes = FxHashMap::default();
    let mut all = FxHashMap::default();
    for id in graph.op_ids() {
        let op = graph.op(id);
        let of_constant = |&input: &Value| {
            *constant_hashes
                .entry(input)
                .or_insert_with(|| hash_of_constant(graph, input))
        };
        let constants: Vec<_> = op.inputs.iter().map(of_constant).collect();
        let of_result = |&output: &Value| {
            (
                graph.dtype(output),
                graph.ty(output).sizes(),
                graph.quantization(output),
            )
        };
        let results: Vec<_> = op.outputs.iter().map(of_result).collect();
        let options = format!("{:?}", own_options(op).collect::<Vec<_>>());
        all.insert(
            id,
            Traits {
                name: hash(op.name()),
                content: hash((op.name(), options, constants, results)),
            },
        );
    }
    all
}

/// Weights are large, so this uses the faster hash.
fn hash_of_constant(graph: &Graph, value: Value) -> Option<u64> {
    let tensor = graph.as_constant(value)?;
    let content = (
        tensor.dtype(),
        tensor.shape(),
        tensor.bytes(),
        tensor.strings(),
        graph.quantization(value),
    );
    let hash = BuildHasherDefault::<FxHasher>::default().hash_one(content);
    tensor.release();
    Some(hash)
}

fn hash_of_operands(graph: &Graph, op: &Op, numbers: &Numbers) -> u64 {
    let computed = op
        .inputs
        .iter()
        .filter(|&&input| graph.as_constant(input).is_none());
    hash(computed.map(|input| numbers.get(input)).collect::<Vec<_>>())
}

/// How an op may differ from its partner.
#[derive(Clone, Copy)]
struct Leeway {
    /// Only the name has to be the same.
    is_changed: bool,
    /// It may read other values.
    is_moved: bool,
}

impl Leeway {
    const NONE: Leeway = Leeway {
        is_changed: false,
        is_moved: false,
    };
    /// The strictest first.
    const ALL: [Leeway; 4] = [
        Leeway::NONE,
        Leeway {
            is_changed: true,
            is_moved: false,
        },
        Leeway {
            is_changed: false,
            is_moved: true,
        },
        Leeway {
            is_changed: true,
            is_moved: true,
        },
    ];

    fn likeness(self, traits: Traits) -> u64 {
        if self.is_changed {
            traits.name
        } else {
            traits.content
        }
    }

    fn key(self, traits: Traits, operands: u64) -> u64 {
        if self.is_moved {
            self.likeness(traits)
        } else {
            hash((self.likeness(traits), operands))
        }
    }
}

/// The ops of the second graph.
struct Candidates {
    traits: FxHashMap<OpId, Traits>,
    by_key: FxHashMap<u64, VecDeque<OpId>>,
    is_taken: Vec<bool>,
    /// How many more unpaired ops of each name, and of each content, the first graph has than the second.
    surplus: FxHashMap<u64, i64>,
}

impl Candidates {
    /// Also numbers the graph's values.
    fn new(
        graph: &Graph,
        first_traits: &FxHashMap<OpId, Traits>,
        numbers: &mut Numbers,
    ) -> Candidates {
        let mut candidates = Candidates {
            traits: traits(graph),
            by_key: FxHashMap::default(),
            is_taken: vec![false; graph.op_capacity()],
            surplus: FxHashMap::default(),
        };
        numbers.extend(graph.inputs.iter().map(|&input| (input, hash(input))));
        for id in graph.op_ids() {
            let traits = candidates.traits[&id];
            let operands = hash_of_operands(graph, graph.op(id), numbers);
            for leeway in Leeway::ALL {
                candidates
                    .by_key
                    .entry(leeway.key(traits, operands))
                    .or_default()
                    .push_back(id);
            }
            for (position, &output) in graph.op(id).outputs.iter().enumerate() {
                numbers.insert(output, hash((Leeway::NONE.key(traits, operands), position)));
            }
            candidates.count(traits, -1);
        }
        for &traits in first_traits.values() {
            candidates.count(traits, 1);
        }
        candidates
    }

    fn count(&mut self, traits: Traits, change: i64) {
        *self.surplus.entry(traits.name).or_default() += change;
        *self.surplus.entry(traits.content).or_default() += change;
    }

    fn take_partner(&mut self, own: Traits, operands: u64) -> Option<OpId> {
        let partner = Leeway::ALL
            .into_iter()
            .find_map(|leeway| self.next_candidate(own, operands, leeway));
        self.count(own, -1);
        if let Some(partner) = partner {
            self.count(self.traits[&partner], 1);
            self.is_taken[partner.index()] = true;
        }
        partner
    }

    fn next_candidate(&mut self, own: Traits, operands: u64, leeway: Leeway) -> Option<OpId> {
        let has_equal_waiting = self.surplus[&own.content] <= 0;
        let may_be_removed = self.surplus[&leeway.likeness(own)] > 0;
        if (leeway.is_changed && has_equal_waiting) || (leeway.is_moved && may_be_removed) {
            return None;
        }
        let queue = self.by_key.get_mut(&leeway.key(own, operands))?;
        while let Some(other) = queue.pop_front() {
            // A changed op may pair only with one whose equal is not waiting for it elsewhere in the first graph.
            let is_spare = !leeway.is_changed || self.surplus[&self.traits[&other].content] < 0;
            if !self.is_taken[other.index()] && is_spare {
                return Some(other);
            }
        }
        None
    }
}
