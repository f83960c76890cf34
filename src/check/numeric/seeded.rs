//! Invents calls: for each signature without data at several sizes, and then for all signatures in turn.

use super::bench::{Bench, Call, Ending};
use crate::data::{Inventor, OpenSizes};
use crate::tensor::Tensor;
use anyhow::{Context, Error, Result};

/// A signature runs at this many sizes, if it takes as many.
const LEAST_SIZES: usize = 3;
/// It runs at all the usual sizes as long as it has computed fewer elements than this.
const CHEAP_ELEMENTS: usize = 1 << 20;
/// Large sizes are not tried for an input that would have more elements than this.
const MOST_INPUT_ELEMENTS: usize = 1 << 22;
/// How many calls a sequence has, so that a model's state shows.
const STEPS_WITH_STATE: usize = 4;
/// How many a model without state gets, if it has no open sizes to vary.
const STEPS_AT_ONE_SIZE: usize = 2;
/// A detector gets this many times more, so that one box on the edge of being kept does not decide its figure.
const DETECTOR_FACTOR: usize = 4;

const ADVICE: &str = "on seeded inputs; --data gives real ones, and --shape other sizes";

/// `examples` has for each pair some calls from the data, or none.
pub fn run(bench: &mut Bench, mut examples: Vec<Vec<Call>>) -> Result<()> {
    let mut inventor = Inventor::seeded();
    let takes_turns = bench.has_state() && bench.pairs.len() > 1;
    for (pair, examples) in examples.iter_mut().enumerate() {
        if !examples.is_empty() {
            continue;
        }
        let trial = run_at_several_sizes(bench, pair, &mut inventor)?;
        *examples = trial.taken;
        if examples.is_empty()
            && let Some((call, cause)) = trial.first_rejected
        {
            // It may need what another signature stores.
            if !takes_turns {
                return Err(cause.context(ADVICE));
            }
            examples.push(call);
        }
    }
    if takes_turns {
        run_in_turns(bench, &examples).context("with the signatures in turn")?;
    }
    Ok(())
}

#[derive(Default)]
struct Trial {
    /// A call for each size that the first model takes.
    taken: Vec<Call>,
    first_rejected: Option<(Call, Error)>,
}

fn run_at_several_sizes(bench: &mut Bench, pair: usize, inventor: &mut Inventor) -> Result<Trial> {
    let usual = distinct_shapes(bench, pair, OpenSizes::USUAL);
    let mut large = distinct_shapes(bench, pair, OpenSizes::LARGE);
    let is_small = |shape: &Vec<usize>| {
        let len = shape
            .iter()
            .fold(1usize, |len, &size| len.saturating_mul(size));
        len <= MOST_INPUT_ELEMENTS
    };
    large.retain(|shapes| !usual.contains(shapes) && shapes.iter().all(is_small));
    let steps = steps_at_each_size(bench, pair, usual.len());

    let elements_before = bench.elements;
    let mut trial = Trial::default();
    for (position, shapes) in usual.iter().chain(&large).enumerate() {
        let is_cheap = position < usual.len() && bench.elements - elements_before < CHEAP_ELEMENTS;
        if trial.taken.len() >= LEAST_SIZES && !is_cheap {
            break;
        }
        let mut calls = invented(bench, pair, shapes, steps, inventor)?;
        match bench.run(&calls, &mut drop).context(ADVICE)? {
            Ending::Compared | Ending::Failed => trial.taken.push(calls.swap_remove(0)),
            Ending::Rejected(cause) => {
                let rejected = (calls.swap_remove(0), cause);
                trial.first_rejected.get_or_insert(rejected);
            }
        }
    }

    if let Some(call) = trial.taken.first()
        && bench.pairs[pair].has_only_nan_output()
    {
        let mut positive = Inventor::seeded();
        positive.avoids_negatives = true;
        let calls = invented(bench, pair, &call.shapes(), steps, &mut positive)?;
        bench.run(&calls, &mut drop).context(ADVICE)?;
    }
    Ok(trial)
}

fn steps_at_each_size(bench: &Bench, pair: usize, size_count: usize) -> usize {
    let steps = match (bench.has_state(), size_count) {
        (true, _) => STEPS_WITH_STATE,
        (false, 1) => STEPS_AT_ONE_SIZE,
        (false, _) => 1,
    };
    if bench.pairs[pair].has_detections {
        steps * DETECTOR_FACTOR
    } else {
        steps
    }
}

/// The shapes of a signature's inputs at each of `sizes`, without repeats.
fn distinct_shapes(bench: &Bench, pair: usize, sizes: &[OpenSizes]) -> Vec<Vec<Vec<usize>>> {
    let types = &bench.pairs[pair].input_types;
    let mut distinct = Vec::new();
    for sizes in sizes {
        let shapes: Vec<_> = types.iter().map(|ty| sizes.shape_for(ty)).collect();
        if !distinct.contains(&shapes) {
            distinct.push(shapes);
        }
    }
    distinct
}

/// A sequence of `steps` calls, whose fed states start at zero.
fn invented(
    bench: &Bench,
    position: usize,
    shapes: &[Vec<usize>],
    steps: usize,
    inventor: &mut Inventor,
) -> Result<Vec<Call>> {
    let pair = &bench.pairs[position];
    let values = pair.input_values(pair.first.graph);
    let mut calls = Vec::new();
    for _ in 0..steps {
        let mut inputs = Vec::new();
        for (input, &(own, other)) in values.iter().enumerate() {
            let dtype = pair.input_types[input].dtype;
            let ports = [(pair.first.graph, own), (pair.second.graph, other)];
            let mut tensor = inventor.input(ports, dtype, &shapes[input])?;
            if bench.feedback.feeds(&pair.first.entry.inputs[input]) {
                tensor = Tensor::zeros(dtype, tensor.shape());
            }
            inputs.push(tensor);
        }
        calls.push(Call {
            pair: position,
            inputs,
            is_given: false,
            labels: None,
        });
    }
    Ok(calls)
}

/// Calls each signature straight after each other one, so that it reads what that one has stored. At least one such round
/// must run.
fn run_in_turns(bench: &mut Bench, examples: &[Vec<Call>]) -> Result<()> {
    let rounds = examples.iter().map(Vec::len).max().unwrap_or(0);
    let mut rejections = Vec::new();
    for round in 0..rounds.min(LEAST_SIZES) {
        let example = |pair: usize| examples[pair][round % examples[pair].len()].clone();
        // Where one signature cannot run before another, the order that works may be either.
        let forward: Vec<_> = (0..examples.len()).collect();
        let backward = forward.iter().rev().copied().collect();
        for order in [forward, backward] {
            let calls: Vec<_> = turns(&order).into_iter().map(example).collect();
            match bench.run(&calls, &mut drop)? {
                Ending::Rejected(cause) => rejections.push(cause),
                Ending::Compared | Ending::Failed => break,
            }
        }
    }
    if rejections.len() == 2 * rounds.min(LEAST_SIZES) {
        return Err(rejections.swap_remove(0));
    }
    Ok(())
}

/// `order`, and then every ordered pair of its items.
fn turns(order: &[usize]) -> Vec<usize> {
    let mut turns = order.to_vec();
    for &writer in order {
        for &reader in order.iter().filter(|&&reader| reader != writer) {
            turns.extend([writer, reader]);
        }
    }
    turns
}
