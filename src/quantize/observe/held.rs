//! Picks the samples on which accuracy is measured, as they stream past.
//!
//! All are held until they exceed a budget of work or of memory. Beyond it, those that stay must be spread evenly, although
//! nobody knows how many are still to come. So the n-th sample gets the fraction of n times the golden ratio as its rank,
//! and the highest ranks are dropped. The ranks below any limit are evenly spaced, and fall in with no period of the data.

use super::samples::Sample;
use crate::ir::{Graph, Value};
use crate::ops::Roles;
use crate::tensor::Tensor;
use std::collections::BTreeMap;

/// These three are for each signature. MobileNetV2 fits the work about 13 times.
const MOST_WORK: u64 = 5_000_000_000;
const MOST_BYTES: u64 = 8 << 20;
const LEAST_SAMPLES: usize = 8;

/// The search of a repair runs as many samples as have this many elements, from [`LEAST_SAMPLES`] to [`MOST_FOR_SEARCH`].
const SEARCH_ELEMENTS: usize = 1 << 14;
const MOST_FOR_SEARCH: usize = 64;
/// Errors build up in a model's state, so it runs this many times as many for one that has any.
const STATE_FACTOR: usize = 32;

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

/// The samples of one signature.
#[derive(Default)]
pub struct Held {
    by_rank: BTreeMap<u64, Kept>,
    /// The lowest rank that has been dropped.
    dropped: Option<u64>,
    offered: u64,
    work: u64,
    bytes: u64,
}

struct Kept {
    sample: Sample,
    work: u64,
}

impl Held {
    pub fn offer(&mut self, sample: Sample, work: u64) {
        let rank = self.offered.wrapping_mul(GOLDEN_STEP);
        self.offered += 1;
        if self.dropped.is_some_and(|dropped| rank > dropped) {
            return;
        }
        self.work += work;
        self.bytes += bytes(&sample);
        self.by_rank.insert(rank, Kept { sample, work });

        while (self.work > MOST_WORK || self.bytes > MOST_BYTES)
            && self.by_rank.len() > LEAST_SAMPLES
            && let Some((rank, last)) = self.by_rank.pop_last()
        {
            self.work -= last.work;
            self.bytes -= bytes(&last.sample);
            self.dropped = Some(rank);
        }
    }

    /// In an order in which the first few, too, are spread evenly.
    pub fn into_samples(self) -> Vec<Sample> {
        self.by_rank.into_values().map(|kept| kept.sample).collect()
    }
}

fn bytes(sample: &Sample) -> u64 {
    let of_input = |input: &Tensor| TENSOR_BYTES + input.byte_len() as u64;
    sample.inputs.iter().map(of_input).sum()
}

/// How many samples like this one the search of a repair runs.
pub fn count_for_search(sample: &Sample, has_state: bool) -> usize {
    let elements: usize = sample.inputs.iter().map(Tensor::len).sum();
    let count = (SEARCH_ELEMENTS / elements.max(1)).clamp(LEAST_SAMPLES, MOST_FOR_SEARCH);
    if has_state {
        count * STATE_FACTOR
    } else {
        count
    }
}
