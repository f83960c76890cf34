//! Runs the float model on every sample, and notes the range of each tensor.

use super::ranges::{Range, Ranges};
use super::samples::{Sample, Samples};
use crate::data::SampleSource;
use crate::eval::{Evaluator, Session};
use crate::ir::{Module, Value};
use crate::progress::{Monitor, Phase};
use crate::tensor::{DType, Tensor};
use anyhow::Result;
use rayon::prelude::*;

/// Accuracy is measured on this many samples of each signature at least. They are the only ones held in memory.
const LEAST_HELD: usize = 8;
/// A model with small inputs is measured on more: as many as have this many elements, up to [`MOST_HELD`].
const HELD_ELEMENTS: usize = 1 << 14;
const MOST_HELD: usize = 64;
/// Errors build up in a model's state, so this many times as many are held for one that has any.
const STATE_FACTOR: usize = 32;
/// Each thread gets this many samples at a time.
const SAMPLES_PER_THREAD: usize = 4;

/// The samples on which accuracy is measured.
pub struct TestSamples<'a> {
    /// The first few of each signature.
    pub held: Vec<Sample>,
    /// How many were calibrated on.
    pub count: usize,
    /// For a model with state that has more samples than are held: where to read them all again.
    sequence: Option<&'a SampleSource>,
}

impl TestSamples<'_> {
    /// All samples in order, if the held ones are too few to show how errors build up.
    pub fn whole_sequence<'a>(
        &'a self,
        evaluator: &'a Evaluator,
    ) -> Option<impl Iterator<Item = Result<Sample>> + 'a> {
        let samples = Samples::new(evaluator, self.sequence?.read());
        Some(samples.filter(|sample| !sample.as_ref().is_ok_and(|sample| sample.is_part)))
    }
}

pub fn calibrate<'a>(
    module: &Module,
    source: &'a SampleSource,
    monitor: &Monitor,
    ranges: &mut Ranges,
) -> Result<TestSamples<'a>> {
    let evaluator = Evaluator::new(module);
    // A model with state sees its samples in order, as it would in an app.
    let mut lasting_session = evaluator.has_state().then(|| evaluator.session());
    let batches = if lasting_session.is_some() {
        source.read()
    } else {
        source.read_once()
    };
    let mut samples = Samples::new(&evaluator, batches);
    let mut holder = Holder::new(module, lasting_session.is_some());

    loop {
        let group = samples
            .by_ref()
            .take(SAMPLES_PER_THREAD * rayon::current_num_threads());
        let group = group.collect::<Result<Vec<_>>>()?;
        if group.is_empty() {
            break;
        }
        match &mut lasting_session {
            Some(session) => observe_in_order(module, session, &group, ranges)?,
            None => observe_in_parallel(&evaluator, &group, ranges)?,
        }
        holder.add(group);
        monitor.report(Phase::Calibrating, holder.count, samples.expected())?;
    }
    samples.finish()?;

    let is_sequence_longer = lasting_session.is_some() && holder.count > holder.held.len();
    Ok(TestSamples {
        held: holder.held,
        count: holder.count,
        sequence: is_sequence_longer.then_some(source),
    })
}

fn observe_in_order(
    module: &Module,
    session: &mut Session,
    group: &[Sample],
    ranges: &mut Ranges,
) -> Result<()> {
    for sample in group {
        observe_one(module, session, sample, ranges)?;
    }
    Ok(())
}

fn observe_in_parallel(evaluator: &Evaluator, group: &[Sample], ranges: &mut Ranges) -> Result<()> {
    let module = evaluator.module();
    let observe = |sample| {
        let mut own = Ranges::empty(module);
        observe_one(module, &mut evaluator.session(), sample, &mut own)?;
        Ok(own)
    };
    for own in group.par_iter().map(observe).collect::<Result<Vec<_>>>()? {
        ranges.widen_all(own);
    }
    Ok(())
}

fn observe_one(
    module: &Module,
    session: &mut Session,
    sample: &Sample,
    ranges: &mut Ranges,
) -> Result<()> {
    let mut note = |index: usize, value: Value, tensor: &Tensor| {
        if tensor.dtype() == DType::F32
            && let Some(range) = Range::of(tensor)
        {
            ranges.widen((index, value), range);
        }
    };
    session.run(
        module.entries[sample.entry].graph,
        sample.inputs.clone(),
        &mut note,
    )?;
    for (cell, peak) in session.cell_peaks.drain() {
        ranges.widen(
            cell,
            Range {
                low: -peak,
                high: peak,
            },
        );
    }
    Ok(())
}

/// Counts the samples, and holds on to the first of each entry.
struct Holder {
    held: Vec<Sample>,
    held_by_entry: Vec<usize>,
    factor: usize,
    count: usize,
}

impl Holder {
    fn new(module: &Module, has_state: bool) -> Holder {
        Holder {
            held: Vec::new(),
            held_by_entry: vec![0; module.entries.len()],
            factor: if has_state { STATE_FACTOR } else { 1 },
            count: 0,
        }
    }

    fn add(&mut self, group: Vec<Sample>) {
        for sample in group.into_iter().filter(|sample| !sample.is_part) {
            self.count += 1;
            let elements: usize = sample.inputs.iter().map(Tensor::len).sum();
            let most = (HELD_ELEMENTS / elements.max(1)).clamp(LEAST_HELD, MOST_HELD) * self.factor;
            if self.held_by_entry[sample.entry] < most {
                self.held_by_entry[sample.entry] += 1;
                self.held.push(sample);
            }
        }
    }
}
