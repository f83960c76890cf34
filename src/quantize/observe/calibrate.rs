//! Runs the float model on every sample, takes notes of each tensor, and holds some samples for later.

use super::held::{Held, Holder};
use super::notes::{Focus, Notes, Notetaker};
use super::player::{Player, play_apart, samples_together};
use super::samples::{Sample, Samples};
use crate::data::{Batch, Feedback, SampleSource};
use crate::eval::Evaluator;
use crate::ir::Module;
use crate::progress::{Monitor, Phase};
use anyhow::Result;

/// Errors build up in a model's state, so a trial runs as many first samples as have this many elements, within these bounds.
const OPENING_ELEMENTS: usize = 1 << 19;
const LEAST_OPENING: usize = 256;
const MOST_OPENING: usize = 2048;

/// The samples that a plan is fitted to and measured on.
pub struct TestSamples<'a> {
    /// How many were calibrated on.
    pub count: usize,
    /// By entry. They run apart from each other.
    pub held: Vec<Held>,
    /// For a model with state.
    pub sequence: Option<Sequence<'a>>,
}

impl TestSamples<'_> {
    /// A batch for each held sample, or for each at the start of the sequence.
    pub fn as_batches(&self, module: &Module) -> Vec<Batch> {
        let as_batch =
            |sample: &Sample| Batch::of_inputs(&module.entries[sample.entry], &sample.inputs);
        match &self.sequence {
            Some(sequence) => sequence.opening.iter().map(as_batch).collect(),
            None => self
                .held
                .iter()
                .flat_map(|held| &held.samples)
                .map(as_batch)
                .collect(),
        }
    }
}

/// All the samples, to be run in order.
pub struct Sequence<'a> {
    pub source: &'a SampleSource,
    /// The first ones of each entry.
    pub opening: Vec<Sample>,
    pub feedback: Feedback,
}

pub struct Calibrator<'a> {
    pub module: &'a Module,
    pub focus: Focus,
    pub monitor: &'a Monitor,
}

impl Calibrator<'_> {
    pub fn run<'s>(
        &self,
        source: &'s SampleSource,
        feedback: Feedback,
        notes: &mut Notes,
    ) -> Result<TestSamples<'s>> {
        let evaluator = Evaluator::new(self.module);
        let entries = self.module.entries.iter();
        let mut holders: Vec<_> = entries.map(|_| Holder::default()).collect();

        let mut sequence = None;
        if evaluator.has_state() || !feedback.is_empty() {
            let opening = self.in_order(&evaluator, source, &feedback, notes, &mut holders)?;
            sequence = Some(Sequence {
                source,
                opening,
                feedback,
            });
        } else {
            self.in_parallel(&evaluator, source, notes, &mut holders)?;
        }
        Ok(TestSamples {
            count: offered(&holders),
            held: holders.into_iter().map(Holder::finish).collect(),
            sequence,
        })
    }

    /// A model with state sees its samples in order, as it would in an app. Returns the first ones.
    fn in_order(
        &self,
        evaluator: &Evaluator,
        source: &SampleSource,
        feedback: &Feedback,
        notes: &mut Notes,
        holders: &mut [Holder],
    ) -> Result<Vec<Sample>> {
        let mut samples = Samples::new(evaluator, source.read(), feedback);
        let mut player = Player::new(evaluator, feedback);
        let mut opening = Vec::new();

        while let Some(sample) = samples.next().transpose()? {
            let with_state = player.with_state(&sample)?;
            let mut notetaker = Notetaker::new(self.module, &self.focus, offered(holders));
            player.run(&sample, &mut notetaker)?;
            notes.merge(notetaker.notes);
            if sample.is_part {
                continue;
            }

            let holder = &mut holders[sample.entry];
            holder.offer(with_state, notetaker.work);
            if holder.offered <= opening_len(&sample) {
                opening.push(sample);
            }
            self.report(holders, &samples)?;
        }
        samples.finish()?;
        Ok(opening)
    }

    fn in_parallel(
        &self,
        evaluator: &Evaluator,
        source: &SampleSource,
        notes: &mut Notes,
        holders: &mut [Holder],
    ) -> Result<()> {
        let feedback = Feedback::default();
        let mut samples = Samples::new(evaluator, source.read_once(), &feedback);
        let mut turns = 0..;
        loop {
            let group = samples.by_ref().take(samples_together());
            let group = group.collect::<Result<Vec<_>>>()?;
            if group.is_empty() {
                return samples.finish();
            }

            let notetaker = |turn| Notetaker::new(self.module, &self.focus, turn);
            let own_turns = turns.by_ref().take(group.len());
            let mut notetakers: Vec<_> = own_turns.map(notetaker).collect();
            let listed: Vec<_> = group.iter().collect();
            play_apart(evaluator, &listed, &mut notetakers)?;

            for (sample, notetaker) in group.into_iter().zip(notetakers) {
                notes.merge(notetaker.notes);
                if !sample.is_part {
                    holders[sample.entry].offer(sample, notetaker.work);
                }
            }
            self.report(holders, &samples)?;
        }
    }

    fn report(&self, holders: &[Holder], samples: &Samples) -> Result<()> {
        self.monitor
            .report(Phase::Calibrating, offered(holders), samples.expected())
    }
}

fn offered(holders: &[Holder]) -> usize {
    holders.iter().map(|holder| holder.offered).sum()
}

fn opening_len(sample: &Sample) -> usize {
    let elements: usize = sample.inputs.iter().map(|input| input.len()).sum();
    (OPENING_ELEMENTS / elements.max(1)).clamp(LEAST_OPENING, MOST_OPENING)
}
