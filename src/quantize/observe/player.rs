//! Runs samples as an app would: one after the other, with whatever state the model keeps or has fed back.

use super::samples::Sample;
use crate::data::{Carried, Feedback};
use crate::eval::{Evaluator, Observer, Session};
use crate::ir::Module;
use crate::tensor::Tensor;
use anyhow::Result;

pub struct Player<'a> {
    module: &'a Module,
    pub session: Session<'a>,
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

    pub fn run(&mut self, sample: &Sample, observer: Observer) -> Result<Vec<Tensor>> {
        let entry = &self.module.entries[sample.entry];
        let graph = &self.module.graphs[entry.graph];
        let inputs = self.carried.fed(graph, entry, &sample.inputs)?;
        let outputs = self.session.run(entry.graph, inputs, observer)?;
        for (name, output) in entry.outputs.iter().zip(&outputs) {
            self.carried.keep(name, output);
        }
        Ok(outputs)
    }
}
