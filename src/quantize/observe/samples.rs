//! Deals calibration data out to a module's signatures.

use crate::data::{self, Batches, Columns, Feedback, Labels, Rows, Runs};
use crate::error::printable;
use crate::eval::{Evaluator, Memory};
use crate::ir::{Entry, Module};
use crate::tensor::Tensor;
use anyhow::{Error, Result, bail, ensure};
use std::collections::VecDeque;

/// The inputs of one run of an entry.
#[derive(Clone)]
pub struct Sample {
    pub entry: usize,
    pub inputs: Vec<Tensor>,
    /// Whether it is only a row of another sample, which the ranges are to cover in case an app runs the rows singly.
    pub is_part: bool,
    /// The true classes, if the data has them.
    pub labels: Option<Tensor>,
    /// The state that the model is in, where the sample runs apart from its sequence.
    pub memory: Memory,
}

pub struct Samples<'a> {
    evaluator: &'a Evaluator<'a>,
    batches: Batches<'a>,
    feedback: &'a Feedback,
    opened: usize,
    /// What is left of the current batch, for each entry that it serves.
    pending: VecDeque<Pending>,
    entries: Vec<EntryState>,
}

struct Pending {
    entry: usize,
    runs: Runs,
    labels: Labels,
    are_parts: bool,
}

struct EntryState {
    /// Whether the types show that running the rows of an array one by one changes nothing.
    takes_batches: bool,
    /// How many samples the opened batches have for it.
    count: usize,
    /// Why the first batch that it could not use did not fit.
    misfit: Option<Error>,
}

impl<'a> Samples<'a> {
    pub fn new(evaluator: &'a Evaluator<'a>, batches: Batches<'a>, feedback: &'a Feedback) -> Self {
        let module = evaluator.module();
        let state = |entry: &Entry| EntryState {
            takes_batches: data::keeps_rows_apart(&module.graphs[entry.graph]),
            count: 0,
            misfit: None,
        };
        Samples {
            evaluator,
            batches,
            feedback,
            opened: 0,
            pending: VecDeque::new(),
            entries: module.entries.iter().map(state).collect(),
        }
    }

    fn try_next(&mut self) -> Result<Option<Sample>> {
        loop {
            let Some(pending) = self.pending.front_mut() else {
                let Some(batch) = self.batches.next() else {
                    return Ok(None);
                };
                self.open(&batch?)?;
                continue;
            };
            if let Some(inputs) = pending.runs.next() {
                let sample = Sample {
                    entry: pending.entry,
                    inputs: inputs?,
                    is_part: pending.are_parts,
                    labels: pending.labels.next(),
                    memory: Memory::default(),
                };
                check_finite(self.evaluator.module(), &sample)?;
                return Ok(Some(sample));
            }
            self.pending.pop_front();
        }
    }

    /// How many there are in all, if the batches to come are like those so far.
    pub fn expected(&self) -> Option<usize> {
        let known: usize = self.entries.iter().map(|entry| entry.count).sum();
        let (least, most) = self.batches.size_hint();
        (most == Some(least))
            .then(|| known.saturating_add(known.saturating_mul(least) / self.opened.max(1)))
    }

    /// Fails unless every signature had samples.
    pub fn finish(self) -> Result<()> {
        ensure!(
            self.entries.iter().any(|state| state.count > 0),
            "it has no samples"
        );
        for (entry, state) in self.evaluator.module().entries.iter().zip(self.entries) {
            if let Some(misfit) = state.misfit.filter(|_| state.count == 0) {
                let key = printable(entry.key.as_deref().unwrap_or_default());
                bail!(
                    "signature '{key}': {misfit:#}\ngive samples for it too, or choose others with --signature"
                );
            }
        }
        Ok(())
    }

    /// A batch serves every signature whose inputs it has and fits.
    fn open(&mut self, batch: &Columns) -> Result<()> {
        let mut misfits = Vec::new();
        for index in 0..self.entries.len() {
            if let Err(misfit) = self.deal(batch, index) {
                misfits.push((index, misfit));
            }
        }
        self.opened += 1;

        if self.pending.is_empty() && !misfits.is_empty() {
            return Err(misfits.swap_remove(0).1);
        }
        for (index, misfit) in misfits {
            self.entries[index].misfit.get_or_insert(misfit);
        }
        Ok(())
    }

    fn deal(&mut self, batch: &Columns, index: usize) -> Result<()> {
        let module = self.evaluator.module();
        let entry = &module.entries[index];
        let graph = &module.graphs[entry.graph];
        let types = data::fed_types(graph);
        let batch = &self.feedback.completed(batch, entry, &types)?;
        let rows = self.rows(batch, index);

        let runs = batch.runs(&types, entry, rows != Rows::Samples)?;
        self.entries[index].count += runs.len();
        self.pending.push_back(Pending {
            entry: index,
            labels: batch.labels(entry, runs.len())?,
            runs,
            are_parts: false,
        });
        if rows == Rows::Either {
            let runs = batch.runs(&types, entry, false)?;
            self.pending.push_back(Pending {
                entry: index,
                runs,
                labels: Labels::default(),
                are_parts: true,
            });
        }
        Ok(())
    }

    fn rows(&self, batch: &Columns, index: usize) -> Rows {
        let module = self.evaluator.module();
        let entry = &module.entries[index];
        let graph = &module.graphs[entry.graph];
        if batch.has_empty_array() {
            return Rows::Samples;
        }
        if data::takes_vectors(graph) {
            return Rows::Sequence;
        }
        // The rows of a stream are its steps.
        if self.entries[index].takes_batches || !self.feedback.is_empty() {
            return Rows::Samples;
        }
        // A lone array may hold all the samples. Each of several is one, whose first axis is then no batch.
        let is_only_batch = self.opened == 0 && self.batches.size_hint().1 == Some(0);
        if is_only_batch && !batch.is_series(graph) {
            data::try_rows(self.evaluator, entry, batch)
        } else {
            Rows::Sequence
        }
    }
}

impl Iterator for Samples<'_> {
    type Item = Result<Sample>;

    fn next(&mut self) -> Option<Result<Sample>> {
        self.try_next().transpose()
    }
}

fn check_finite(module: &Module, sample: &Sample) -> Result<()> {
    for (name, input) in module.entries[sample.entry]
        .inputs
        .iter()
        .zip(&sample.inputs)
    {
        let is_finite =
            !input.dtype().is_float() || input.values::<f32>().iter().all(|x| x.is_finite());
        ensure!(
            is_finite,
            "input '{}' has a NaN or an infinity",
            printable(name)
        );
    }
    Ok(())
}
