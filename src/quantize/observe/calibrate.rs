//! Runs the float model on every sample, and notes the range of each tensor.

use super::held::{self, Held};
use super::player::Player;
use super::ranges::{Range, Ranges};
use super::samples::{Sample, Samples};
use crate::data::{Feedback, SampleSource};
use crate::eval::Evaluator;
use crate::ir::{Module, Value};
use crate::progress::{Monitor, Phase};
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rayon::prelude::*;

/// Each thread gets this many samples at a time.
const SAMPLES_PER_THREAD: usize = 4;

/// The samples on which accuracy is measured.
pub struct TestSamples<'a> {
    /// How many were calibrated on.
    pub count: usize,
    /// Those that the search of a repair runs: an even spread, or for a model with state the first ones.
    pub few: Vec<Sample>,
    pub all: AllSamples<'a>,
    pub feedback: Feedback,
}

/// Those that the reported figures come from.
pub enum AllSamples<'a> {
    /// The calls do not depend on each other. These are all that fit the budget.
    Spread(Vec<Sample>),
    /// The model has state, in which errors build up. So every sample is read again, in order.
    Sequence(&'a SampleSource),
}

pub fn calibrate<'a>(
    module: &Module,
    source: &'a SampleSource,
    feedback: Feedback,
    monitor: &Monitor,
    ranges: &mut Ranges,
) -> Result<TestSamples<'a>> {
    let evaluator = Evaluator::new(module);
    if evaluator.has_state() || !feedback.is_empty() {
        calibrate_in_order(&evaluator, source, feedback, monitor, ranges)
    } else {
        calibrate_in_parallel(&evaluator, source, monitor, ranges)
    }
}

/// A model with state sees its samples in order, as it would in an app.
fn calibrate_in_order<'a>(
    evaluator: &Evaluator,
    source: &'a SampleSource,
    feedback: Feedback,
    monitor: &Monitor,
    ranges: &mut Ranges,
) -> Result<TestSamples<'a>> {
    let module = evaluator.module();
    let mut samples = Samples::new(evaluator, source.read(), &feedback);
    let mut player = Player::new(evaluator, &feedback);
    let mut counts = vec![0; module.entries.len()];
    let mut few = Vec::new();

    while let Some(sample) = samples.next().transpose()? {
        observe(module, &mut player, &sample, ranges)?;
        if sample.is_part {
            continue;
        }
        counts[sample.entry] += 1;
        if counts[sample.entry] <= held::count_for_search(&sample, true) {
            few.push(sample);
        }
        monitor.report(Phase::Calibrating, counts.iter().sum(), samples.expected())?;
    }
    samples.finish()?;

    Ok(TestSamples {
        count: counts.iter().sum(),
        few,
        all: AllSamples::Sequence(source),
        feedback: feedback.clone(),
    })
}

fn calibrate_in_parallel<'a>(
    evaluator: &Evaluator,
    source: &SampleSource,
    monitor: &Monitor,
    ranges: &mut Ranges,
) -> Result<TestSamples<'a>> {
    let module = evaluator.module();
    let feedback = Feedback::default();
    let mut samples = Samples::new(evaluator, source.read_once(), &feedback);
    let mut held: Vec<_> = module.entries.iter().map(|_| Held::default()).collect();
    let mut count = 0;

    let observe_alone = |sample: &Sample| {
        let mut own = Ranges::empty(module);
        let mut player = Player::new(evaluator, &feedback);
        let work = observe(module, &mut player, sample, &mut own)?;
        Ok((own, work))
    };
    loop {
        let group = samples
            .by_ref()
            .take(SAMPLES_PER_THREAD * rayon::current_num_threads());
        let group = group.collect::<Result<Vec<_>>>()?;
        if group.is_empty() {
            break;
        }
        let observed: Result<Vec<_>> = group.par_iter().map(observe_alone).collect();
        for (sample, (own, work)) in group.into_iter().zip(observed?) {
            ranges.widen_all(own);
            if !sample.is_part {
                count += 1;
                held[sample.entry].offer(sample, work);
            }
        }
        monitor.report(Phase::Calibrating, count, samples.expected())?;
    }
    samples.finish()?;
    Ok(spread(held, count))
}

/// `held` is by entry.
fn spread<'a>(held: Vec<Held>, count: usize) -> TestSamples<'a> {
    let mut few = Vec::new();
    let mut all = Vec::new();
    for samples in held.into_iter().map(Held::into_samples) {
        if let Some(first) = samples.first() {
            let wanted = held::count_for_search(first, false);
            few.extend(samples.iter().take(wanted).cloned());
        }
        all.extend(samples);
    }
    TestSamples {
        count,
        few,
        all: AllSamples::Spread(all),
        feedback: Feedback::default(),
    }
}

/// Returns the work that the run took.
fn observe(
    module: &Module,
    player: &mut Player,
    sample: &Sample,
    ranges: &mut Ranges,
) -> Result<u64> {
    let mut work = 0;
    let mut note = |index: usize, value: Value, tensor: &Tensor| {
        work += held::work(&module.graphs[index], value, tensor);
        if tensor.dtype() == DType::F32
            && let Some(range) = Range::of(tensor)
        {
            ranges.widen((index, value), range);
        }
    };
    player.run(sample, &mut note)?;
    for (cell, peak) in player.session.cell_peaks.drain() {
        ranges.widen(cell, Range::between([-peak, peak]));
    }
    Ok(work)
}
