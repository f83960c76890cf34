//! A run of a graph that its caller advances one op at a time.
//!
//! Several runs can then go in step and share each op's weights, which are read only once. A caller may also change an
//! op's operands or results, or copy a run to see where a change leads.

use super::frame::Frame;
use super::meter::Meter;
use super::session::{real_outputs, stored_inputs};
use super::{Observer, Session};
use crate::ir::{Op, Value};
use crate::tensor::Tensor;
use anyhow::Result;

/// One for each operand of an op.
pub type Operands = Vec<Option<Tensor>>;

#[derive(Clone)]
pub struct Run<'e> {
    pub session: Session<'e>,
    index: usize,
    frame: Frame<'e>,
}

impl<'e> Run<'e> {
    /// `inputs` are real numbers for the graph `index`.
    pub fn start(
        mut session: Session<'e>,
        index: usize,
        inputs: &[Tensor],
        observer: Observer,
    ) -> Result<Run<'e>> {
        let graph = &session.evaluator.module.graphs[index];
        let mut frame = Frame::new(session.evaluator, index);
        frame.store(&graph.inputs, stored_inputs(graph, inputs)?, observer)?;
        session.meter = Meter::default();
        Ok(Run {
            session,
            index,
            frame,
        })
    }

    /// Runs the next op. `constants` are from [`Evaluator::constants_of`](super::Evaluator::constants_of).
    pub fn step(&mut self, op: &Op, constants: &Operands, observer: Observer) -> Result<()> {
        let operands = self.operands(op, constants)?;
        let results = self.evaluate(op, operands, observer)?;
        self.store(op, results, observer)
    }

    /// The first of the three parts of a step.
    pub fn operands(&mut self, op: &Op, constants: &Operands) -> Result<Operands> {
        self.frame.operands(op, constants.clone())
    }

    pub fn evaluate(
        &mut self,
        op: &Op,
        operands: Operands,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        self.session.evaluate(self.index, op, operands, observer)
    }

    pub fn store(&mut self, op: &Op, results: Vec<Tensor>, observer: Observer) -> Result<()> {
        self.frame.store(&op.outputs, results, observer)
    }

    /// A computed tensor that a later op will read.
    pub fn peek(&self, value: Value) -> Option<&Tensor> {
        self.frame.peek(value)
    }

    /// The graph's results as real numbers, once every op has run.
    pub fn outputs(&mut self) -> Result<Vec<Tensor>> {
        let graph = &self.session.evaluator.module.graphs[self.index];
        Ok(real_outputs(graph, &self.frame.outputs()?))
    }
}
