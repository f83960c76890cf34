//! Picks the samples that a plan is fitted to and measured on, as they stream past.
//!
//! All are held until they exceed a budget of work or of memory. Beyond it, those that stay must be spread evenly, although
//! nobody knows how many are still to come. So the n-th sample gets the fraction of n times the golden ratio as its rank,
//! and the highest ranks are dropped. The ranks below any limit are evenly spaced, and fall in with no period of the data.

use super::samples::Sample;
use crate::ir::{Graph, Value};
use crate::ops::Roles;
use crate::tensor::Tensor;
use std::collections::BTreeMap;

/// The budgets are for each signature. Within these two, every sample is held. MobileNetV2 fits the work about 13 times.
const CHEAP_WORK: u64 = 5_000_000_000;
const CHEAP_BYTES: u64 = 8 << 20;
/// Beyond them, this many are held while they fit this memory, and at least `LEAST_SAMPLES`.
const USEFUL_SAMPLES: usize = 128;
const MOST_BYTES: u64 = 80 << 20;
/// With fewer, nothing is fitted.
const LEAST_SAMPLES: usize = 8;

/// One sample in so many is kept from fitting, to check it on.
pub const CHECKED_ONE_IN: usize = 4;

/// The fraction of the golden ratio, in units of 2^-64.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// What a tensor takes in memory besides its elements.
const TENSOR_BYTES: u64 = 256;

/// About how many multiply-adds take as long as it took to compute `tensor` for `value`.
pub fn work(graph: &Graph, value: Value, tensor: &Tensor) -> u64 {
    const PER_OP: u64 = 2000;
    const PER_ELEMENT: u64 = 8;
    let mut work = PER_OP + PER_ELEMENT * tensor.len() as u64;
    if let Some(id) = graph.producer(value)
        && let Some(&channels) = tensor.shape().last()
        && Roles::of(graph.op(id)).input.is_some()
    {
        // A layer applies all of its weights at each position.
        let op = graph.op(id);
        let weights = Roles::of(op)
            .weights
            .clone()
            .filter_map(|at| op.inputs.get(at));
        let constants = weights.filter_map(|&weights| graph.as_constant(weights));
        let weight_count: usize = constants.map(Tensor::len).sum();
        work += (tensor.len() / channels.max(1)) as u64 * weight_count as u64;
    }
    work
}

/// The samples that are held for one signature.
pub struct Held {
    /// In an order in which every run of them is spread evenly.
    pub samples: Vec<Sample>,
    /// The mean of one sample's.
    pub work: usize,
}

impl Held {
    /// Those that nothing is fitted to.
    pub fn checked(&self) -> &[Sample] {
        &self.samples[..self.samples.len() / CHECKED_ONE_IN]
    }

    pub fn fitted(&self) -> &[Sample] {
        &self.samples[self.checked().len()..]
    }

    pub fn can_be_fitted(&self) -> bool {
        self.samples.len() >= LEAST_SAMPLES
    }

    /// How many samples fit `budget` of work, but at least `least`, as far as there are so many.
    pub fn count_within(&self, budget: usize, least: usize) -> usize {
        (budget / self.work).max(least).min(self.samples.len())
    }
}

#[derive(Default)]
pub struct Holder {
    by_rank: BTreeMap<u64, Kept>,
    /// The lowest rank that has been dropped.
    dropped: Option<u64>,
    pub offered: usize,
    work: u64,
    bytes: u64,
}

struct Kept {
    sample: Sample,
    work: u64,
}

impl Holder {
    pub fn offer(&mut self, sample: Sample, work: u64) {
        let rank = (self.offered as u64).wrapping_mul(GOLDEN_STEP);
        self.offered += 1;
        if self.dropped.is_some_and(|dropped| rank > dropped) {
            return;
        }
        self.work += work;
        self.bytes += bytes(&sample);
        self.by_rank.insert(rank, Kept { sample, work });

        while self.holds_too_many()
            && let Some((rank, last)) = self.by_rank.pop_last()
        {
            self.work -= last.work;
            self.bytes -= bytes(&last.sample);
            self.dropped = Some(rank);
        }
    }

    fn holds_too_many(&self) -> bool {
        let count = self.by_rank.len();
        let is_cheap = self.work <= CHEAP_WORK && self.bytes <= CHEAP_BYTES;
        let is_useful = count <= USEFUL_SAMPLES && self.bytes <= MOST_BYTES;
        !is_cheap && !is_useful && count > LEAST_SAMPLES
    }

    pub fn finish(self) -> Held {
        Held {
            work: (self.work as usize / self.by_rank.len().max(1)).max(1),
            samples: self.by_rank.into_values().map(|kept| kept.sample).collect(),
        }
    }
}

fn bytes(sample: &Sample) -> u64 {
    let of_input = |input: &Tensor| TENSOR_BYTES + input.byte_len() as u64;
    let tensors = sample.inputs.iter().chain(sample.memory.tensors());
    tensors.map(of_input).sum()
}
