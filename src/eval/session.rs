//! Runs a module's graphs op by op, and keeps what lasts from one run to the next.

use super::frame::{Frame, as_real, as_stored};
use super::meter::{Meter, admit_operands};
use super::resources::Resources;
use super::{Evaluator, Observer, Random, custom, hybrid, in_place, integer, lasts, steppers};
use crate::budget;
use crate::ir::{DECOMPOSITION_SUBGRAPH_INDEX, Graph, Op, Value};
use crate::ops::{self, Class, Work, lstm};
use crate::schema::Code;
use crate::schema::keys::*;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

const MAX_DEPTH: usize = 200;
/// What it costs to check an op's operands and to pass on its results, however small they are.
const STEPS_PER_OP: u64 = 2;

/// What a model keeps from one run to the next. By default it is freshly loaded.
#[derive(Clone, Default)]
pub struct Memory {
    resources: Resources,
    /// By graph and value: the recurrent states that the last run has left.
    states: FxHashMap<(usize, Value), Tensor>,
}

impl Memory {
    /// Those that change from run to run.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.resources
            .variables
            .values()
            .chain(self.states.values())
    }
}

#[derive(Clone)]
pub struct Session<'e> {
    pub(super) evaluator: &'e Evaluator<'e>,
    pub memory: Memory,
    random: Random,
    depth: usize,
    /// Of the run at hand.
    pub(super) meter: Meter,
    /// By graph and value: the largest magnitude that each float LSTM's cell state has held, which no result shows.
    pub cell_peaks: FxHashMap<(usize, Value), f32>,
}

impl<'e> Session<'e> {
    pub(super) fn new(evaluator: &'e Evaluator<'e>) -> Self {
        Session {
            evaluator,
            memory: Memory::default(),
            random: Random::new(0),
            depth: 0,
            meter: Meter::default(),
            cell_peaks: FxHashMap::default(),
        }
    }

    /// Takes and gives real numbers, also for quantized inputs and outputs.
    pub fn run(
        &mut self,
        index: usize,
        inputs: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let graph = self.graph(index);
        self.meter = Meter::default();
        let results = self.run_stored(index, stored_inputs(graph, &inputs)?, observer)?;
        Ok(real_outputs(graph, &results))
    }

    fn graph(&self, index: usize) -> &'e Graph {
        &self.evaluator.module.graphs[index]
    }

    fn run_stored(
        &mut self,
        index: usize,
        inputs: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let graph = self.graph(index);
        check_arity(graph, &inputs)?;
        let mut frame = Frame::new(self.evaluator, index);
        frame.store(&graph.inputs, inputs, observer)?;

        for op in graph.ops() {
            let operands = frame.operands(op, self.evaluator.constants_of(index, op))?;
            let results = self.evaluate(index, op, operands, observer)?;
            frame.store(&op.outputs, results, observer)?;
        }
        frame.outputs()
    }

    /// Runs one op of the graph `index`.
    pub(super) fn evaluate(
        &mut self,
        index: usize,
        op: &Op,
        operands: Vec<Option<Tensor>>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        self.counted_op(index, op, operands, observer)
            .with_context(|| op.origin.to_string())
    }

    fn counted_op(
        &mut self,
        index: usize,
        op: &Op,
        operands: Vec<Option<Tensor>>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        // A loop's lists pass through it, and through its branches, unread.
        if matches!(op.code, Code::If | Code::While) {
            return self.op(index, op, operands, observer);
        }
        let work = Work::of(op.code, &op.attrs, operands.iter().map(Option::as_ref));
        let least_steps = work.steps(0);
        self.meter.spend(STEPS_PER_OP + least_steps)?;

        let (results, written) = if in_place::takes(self.graph(index), op, &operands) {
            let (list, written) = in_place::evaluate(op, operands)?;
            (vec![list], written)
        } else {
            let results = self.op(index, op, operands, observer)?;
            // A view that is not a recipe shares its operand's memory.
            let is_view = ops::known_row(op.code).is_some_and(|row| row.class == Class::View);
            let new = results
                .iter()
                .filter(|result| !is_view || result.stored().is_none());
            let written = new.map(Tensor::len).sum();
            (results, written)
        };
        self.meter.spend(work.steps(written as u64) - least_steps)?;
        Ok(results)
    }

    fn call(&mut self, index: i64, inputs: Vec<Tensor>, observer: Observer) -> Result<Vec<Tensor>> {
        ensure!(
            self.depth < MAX_DEPTH,
            "subgraphs nest past the limit of {MAX_DEPTH} levels"
        );
        self.meter.spend(1)?;
        self.depth += 1;
        let results = self.run_stored(index as usize, inputs, observer);
        self.depth -= 1;
        results
    }

    fn op(
        &mut self,
        index: usize,
        op: &Op,
        operands: Vec<Option<Tensor>>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        match op.code {
            Code::If => self.branch(op, present(operands)?, observer),
            Code::While => self.repeat(op, present(operands)?, observer),
            Code::CallOnce => self.initialize(op, observer),
            Code::StablehloComposite => self.call(
                op.attrs.get(DECOMPOSITION_SUBGRAPH_INDEX),
                present(operands)?,
                observer,
            ),
            Code::Svdf | Code::Lstm => Ok(vec![self.step(index, op, operands)?]),
            Code::UnidirectionalSequenceLstm => Ok(vec![self.lstm(index, op, operands)?]),
            code if Resources::handles(code) => {
                self.memory.resources.evaluate(op, &present(operands)?)
            }
            _ => self.compute(self.graph(index), op, operands),
        }
    }

    fn branch(
        &mut self,
        op: &Op,
        mut operands: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let branch = if holds(&operands)? {
            THEN_SUBGRAPH_INDEX
        } else {
            ELSE_SUBGRAPH_INDEX
        };
        operands.remove(0);
        self.call(op.attrs.get(branch), operands, observer)
    }

    fn repeat(
        &mut self,
        op: &Op,
        mut variables: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        loop {
            let verdict = self.call(
                op.attrs.get(COND_SUBGRAPH_INDEX),
                variables.clone(),
                observer,
            )?;
            if !holds(&verdict)? {
                return Ok(variables);
            }
            variables = self.call(op.attrs.get(BODY_SUBGRAPH_INDEX), variables, observer)?;
        }
    }

    fn initialize(&mut self, op: &Op, observer: Observer) -> Result<Vec<Tensor>> {
        let initializer = op.attrs.get(INIT_SUBGRAPH_INDEX);
        if !self.memory.resources.is_first_call(initializer) {
            return Ok(Vec::new());
        }
        self.call(initializer, Vec::new(), observer)
    }

    fn lstm(&mut self, index: usize, op: &Op, mut operands: Vec<Option<Tensor>>) -> Result<Tensor> {
        let graph = self.graph(index);
        let Some(&[output, cell]) = op.inputs.get(lstm::STATES) else {
            bail!("it needs both of its states")
        };
        for operand in lstm::STATES {
            if let Some(state) = self.memory.states.get(&(index, op.inputs[operand])) {
                operands[operand] = Some(state.clone());
            }
        }

        admit_operands(&operands)?;
        let run = match integer::lstm(&self.integer_call(graph, op, &operands))? {
            Some(run) => run,
            None => lstm::run(&op.attrs, &real_operands(graph, op, &operands))?,
        };
        for (value, state) in [output, cell].into_iter().zip(run.states) {
            if lasts(graph, value) {
                self.memory.states.insert((index, value), state);
            }
        }
        let peak = self.cell_peaks.entry((index, cell)).or_default();
        *peak = peak.max(run.cell_peak);
        Ok(run.sequence)
    }

    /// The states are kept as real numbers.
    fn step(&mut self, index: usize, op: &Op, operands: Vec<Option<Tensor>>) -> Result<Tensor> {
        let graph = self.graph(index);
        let mut operands = real_operands(graph, op, &operands);
        let states: Vec<_> = steppers::states(op.code)
            .filter_map(|position| Some((position, *op.inputs.get(position)?)))
            .collect();
        for &(position, value) in &states {
            if let Some(state) = self.memory.states.get(&(index, value)) {
                operands[position] = Some(state.clone());
            }
        }
        let results = steppers::step(op.code, &op.attrs, &operands)?;
        for (&(_, value), state) in states.iter().zip(&results[1..]) {
            self.memory
                .states
                .insert((index, value), state.materialized());
        }
        Ok(as_stored(
            graph,
            *op.outputs.first().context("it has no result")?,
            &results[0],
        ))
    }

    fn integer_call<'a>(
        &self,
        graph: &'a Graph,
        op: &'a Op,
        operands: &'a [Option<Tensor>],
    ) -> integer::Call<'a> {
        integer::Call {
            runtime: self.evaluator.runtime,
            graph,
            op,
            operands,
        }
    }

    /// A quantized op that has no integer kernel runs on the real numbers that its operands stand for.
    fn compute(
        &mut self,
        graph: &Graph,
        op: &Op,
        operands: Vec<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if !graph.is_quantized(op) {
            return self.compute_real(graph, op, operands);
        }
        if let Some(results) = integer::evaluate(&self.integer_call(graph, op, &operands))? {
            return Ok(results);
        }

        let results = self.compute_real(graph, op, real_operands(graph, op, &operands))?;
        let outputs = op.outputs.iter().zip(&results);
        Ok(outputs
            .map(|(&value, real)| as_stored(graph, value, real))
            .collect())
    }

    fn compute_real(
        &mut self,
        graph: &Graph,
        op: &Op,
        operands: Vec<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        match op.code {
            Code::Custom => {
                let work = Work::of(op.code, &op.attrs, operands.iter().map(Option::as_ref));
                budget::admit_scratch(work.scratch(0, DType::F64))?;
                custom::evaluate(op, &present(operands)?, &mut self.meter)
            }
            Code::RandomUniform | Code::RandomStandardNormal | Code::Multinomial => {
                let operands = present(operands)?;
                Ok(vec![self.random.evaluate(
                    graph,
                    op,
                    &operands,
                    &mut self.meter,
                )?])
            }
            code => ops::evaluate(code, &op.attrs, &operands),
        }
    }
}

pub(super) fn stored_inputs(graph: &Graph, real: &[Tensor]) -> Result<Vec<Tensor>> {
    check_arity(graph, real)?;
    let inputs = graph.inputs.iter().zip(real);
    Ok(inputs
        .map(|(&value, real)| as_stored(graph, value, real))
        .collect())
}

pub(super) fn real_outputs(graph: &Graph, stored: &[Tensor]) -> Vec<Tensor> {
    let outputs = graph.outputs().iter().zip(stored);
    outputs
        .map(|(&value, stored)| as_real(graph, value, stored).materialized())
        .collect()
}

fn check_arity(graph: &Graph, inputs: &[Tensor]) -> Result<()> {
    ensure!(
        inputs.len() == graph.inputs.len(),
        "graph '{}' takes {} inputs, not {}",
        graph.name,
        graph.inputs.len(),
        inputs.len()
    );
    Ok(())
}

/// With the rounding that a hybrid kernel gives its input.
fn real_operands(graph: &Graph, op: &Op, stored: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
    let real = |(&value, operand): (&Value, &Option<Tensor>)| {
        Some(as_real(graph, value, operand.as_ref()?))
    };
    let mut operands: Vec<_> = op.inputs.iter().zip(stored).map(real).collect();
    hybrid::round_input(graph, op, &mut operands);
    operands
}

/// For an op that takes no optional operand, and that reads all of them.
fn present(operands: Vec<Option<Tensor>>) -> Result<Vec<Tensor>> {
    admit_operands(&operands)?;
    operands
        .into_iter()
        .collect::<Option<_>>()
        .context("an operand is absent")
}

/// Reads the first tensor as a predicate.
fn holds(tensors: &[Tensor]) -> Result<bool> {
    let predicate = tensors.first().filter(|predicate| predicate.len() == 1);
    let value = predicate
        .and_then(Tensor::uniform_value)
        .context("the predicate is not one boolean")?;
    Ok(value != 0.0)
}
