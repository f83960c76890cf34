//! Runs samples: in order as an app would, or apart from each other on all cores.

use super::samples::Sample;
use crate::data::{Carried, Feedback};
use crate::eval::{Evaluator, Observer, Run, Session};
use crate::ir::{Module, Value};
use crate::quantize::sites::Located;
use crate::tensor::Tensor;
use anyhow::Result;
use rayon::prelude::*;

/// How many samples [`play_apart`] is best given at a time.
pub fn samples_together() -> usize {
    4 * rayon::current_num_threads().min(8)
}

/// Looks at the tensors of one run.
pub trait Watcher: Send {
    /// For each input and result, with the index of its graph.
    fn see(&mut self, _index: usize, _value: Value, _tensor: &Tensor) {}

    /// For an LSTM's cell state, with the largest magnitude that it has held.
    fn see_cell(&mut self, _cell: Located, _peak: f32) {}
}

/// It looks at nothing.
impl Watcher for () {}

/// Runs one sample after the other, with whatever state the model keeps or has fed back.
pub struct Player<'a> {
    module: &'a Module,
    session: Session<'a>,
    carried: Carried<'a>,
}

impl<'a> Player<'a> {
    pub fn new(evaluator: &'a Evaluator, feedback: &'a Feedback) -> Self {
        Player {
            module: evaluator.module(),
            session: evaluator.session(),
            carried: feedback.start(),
        }
    }

    /// The sample with the state that it would meet next, so that it can run apart from the others.
    pub fn with_state(&self, sample: &Sample) -> Result<Sample> {
        let entry = &self.module.entries[sample.entry];
        let graph = &self.module.graphs[entry.graph];
        Ok(Sample {
            inputs: self.carried.fed(graph, entry, &sample.inputs)?,
            memory: self.session.memory.clone(),
            ..sample.clone()
        })
    }

    pub fn run(&mut self, sample: &Sample, watcher: &mut impl Watcher) -> Result<Vec<Tensor>> {
        let entry = &self.module.entries[sample.entry];
        let graph = &self.module.graphs[entry.graph];
        let inputs = self.carried.fed(graph, entry, &sample.inputs)?;
        let outputs = self.session.run(entry.graph, inputs, &mut eye(watcher))?;
        show_cells(&mut self.session, watcher);
        for (name, output) in entry.outputs.iter().zip(&outputs) {
            self.carried.keep(name, output);
        }
        Ok(outputs)
    }
}

fn eye(watcher: &mut impl Watcher) -> impl FnMut(usize, Value, &Tensor) {
    |index, value, tensor| watcher.see(index, value, tensor)
}

fn show_cells(session: &mut Session, watcher: &mut impl Watcher) {
    for (cell, peak) in session.cell_peaks.drain() {
        watcher.see_cell(cell, peak);
    }
}

impl Sample {
    /// The model in the state that the sample meets.
    pub fn session<'e>(&self, evaluator: &'e Evaluator) -> Session<'e> {
        let mut session = evaluator.session();
        session.memory = self.memory.clone();
        session
    }

    pub fn start<'e>(&self, evaluator: &'e Evaluator, observer: Observer) -> Result<Run<'e>> {
        let index = evaluator.module().entries[self.entry].graph;
        Run::start(self.session(evaluator), index, &self.inputs, observer)
    }
}

/// Gives each sample's outputs. `watchers` has one for each sample.
pub fn play_apart<W: Watcher>(
    evaluator: &Evaluator,
    samples: &[&Sample],
    watchers: &mut [W],
) -> Result<Vec<Vec<Tensor>>> {
    // Whole runs keep their tensors in the cache, and runs in step their weights.
    if !evaluator.streams_weights() {
        let runs = samples.par_iter().zip(watchers.par_chunks_mut(1));
        let outputs = runs.map(|(&sample, watcher)| play_in_step(evaluator, &[sample], watcher));
        let outputs: Result<Vec<_>> = outputs.collect();
        return Ok(outputs?.concat());
    }
    let mut outputs = Vec::new();
    for group in samples.chunk_by(|a, b| a.entry == b.entry) {
        let watchers = &mut watchers[outputs.len()..][..group.len()];
        outputs.extend(play_in_step(evaluator, group, watchers)?);
    }
    Ok(outputs)
}

/// The samples are for one entry.
fn play_in_step<W: Watcher>(
    evaluator: &Evaluator,
    samples: &[&Sample],
    watchers: &mut [W],
) -> Result<Vec<Vec<Tensor>>> {
    let module = evaluator.module();
    let index = module.entries[samples[0].entry].graph;
    let mut runs = Vec::new();
    for (sample, watcher) in samples.iter().zip(watchers) {
        let run = sample.start(evaluator, &mut eye(watcher))?;
        runs.push((run, watcher));
    }

    for op in module.graphs[index].ops() {
        let constants = evaluator.constants_of(index, op);
        runs.par_iter_mut()
            .try_for_each(|(run, watcher)| run.step(op, &constants, &mut eye(*watcher)))?;
    }

    let finish = |(mut run, watcher): (Run, &mut W)| {
        show_cells(&mut run.session, watcher);
        run.outputs()
    };
    runs.into_iter().map(finish).collect()
}
