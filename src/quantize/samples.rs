//! Deals calibration data out to a module's signatures.

use crate::data::{self, Batches, Columns, Runs};
use crate::error::printable;
use crate::ir::Module;
use crate::tensor::Tensor;
use anyhow::{Error, Result, bail, ensure};
use std::collections::VecDeque;

/// The inputs of one run of an entry.
pub struct Sample {
    pub entry: usize,
    pub inputs: Vec<Tensor>,
}

pub struct Samples<'a> {
    module: &'a Module,
    batches: Batches<'a>,
    opened: usize,
    /// What is left of the current batch, for each entry that it serves.
    pending: VecDeque<(usize, Runs)>,
    /// By entry: how many samples the opened batches have, and why the first that it could not use did not fit.
    counts: Vec<usize>,
    misfits: Vec<Option<Error>>,
    /// By entry: whether running the rows of an array one by one is known to change nothing.
    takes_batches: Vec<bool>,
}

impl<'a> Samples<'a> {
    pub fn new(module: &'a Module, batches: Batches<'a>) -> Self {
        let (counts, misfits) = module.entries.iter().map(|_| (0, None)).unzip();
        let takes_batches = module
            .entries
            .iter()
            .map(|entry| data::keeps_rows_apart(&module.graphs[entry.graph]))
            .collect();
        Samples {
            module,
            batches,
            opened: 0,
            pending: VecDeque::new(),
            counts,
            misfits,
            takes_batches,
        }
    }

    /// Fewer than `most` only at the end.
    pub fn take(&mut self, most: usize) -> Result<Vec<Sample>> {
        let mut group = Vec::new();
        while group.len() < most {
            match self
                .pending
                .front_mut()
                .map(|(entry, runs)| (*entry, runs.next()))
            {
                Some((entry, Some(inputs))) => group.push(Sample {
                    entry,
                    inputs: inputs?,
                }),
                Some((_, None)) => drop(self.pending.pop_front()),
                None => match self.batches.next() {
                    Some(batch) => self.open(&batch?)?,
                    None => break,
                },
            }
        }
        group
            .iter()
            .try_for_each(|sample| check_finite(self.module, sample))?;
        Ok(group)
    }

    /// How many there are in all, if the batches to come are like those so far.
    pub fn expected(&self) -> Option<usize> {
        let (known, (least, most)) = (self.counts.iter().sum::<usize>(), self.batches.size_hint());
        (most == Some(least))
            .then(|| known.saturating_add(known.saturating_mul(least) / self.opened.max(1)))
    }

    /// Fails unless every signature had samples.
    pub fn finish(self) -> Result<()> {
        ensure!(
            self.counts.iter().any(|&count| count > 0),
            "it has no samples"
        );
        for ((entry, misfit), count) in self
            .module
            .entries
            .iter()
            .zip(self.misfits)
            .zip(self.counts)
        {
            if let Some(misfit) = misfit.filter(|_| count == 0) {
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
        let (mut errors, is_alone) = (
            Vec::new(),
            self.opened == 0 && self.batches.size_hint().1 == Some(0),
        );
        for (index, entry) in self.module.entries.iter().enumerate() {
            let graph = &self.module.graphs[entry.graph];
            // A lone array holds all the samples. Each of several may be one, whose first axis is then no batch.
            let is_one_of_several = !is_alone || batch.is_series(graph);
            let keep_whole =
                data::takes_vectors(graph) || (is_one_of_several && !self.takes_batches[index]);
            match batch.runs(graph, entry, keep_whole && !batch.has_empty_array()) {
                Ok(runs) => {
                    self.counts[index] += runs.len();
                    self.pending.push_back((index, runs));
                }
                Err(error) => errors.push((index, error)),
            }
        }
        self.opened += 1;
        if self.pending.is_empty() && !errors.is_empty() {
            return Err(errors.swap_remove(0).1);
        }
        for (index, error) in errors {
            self.misfits[index].get_or_insert(error);
        }
        Ok(())
    }
}

fn check_finite(module: &Module, sample: &Sample) -> Result<()> {
    for (name, input) in module.entries[sample.entry]
        .inputs
        .iter()
        .zip(&sample.inputs)
    {
        ensure!(
            !input.dtype().is_float() || input.values::<f32>().iter().all(|x| x.is_finite()),
            "input '{}' has a NaN or an infinity",
            printable(name)
        );
    }
    Ok(())
}
