//! Runs a module, for calibration and for comparing models. It shares every kernel with constant folding.
//!
//! Quantized ops are simulated: their operands are restored to real numbers, and their results rounded to the stored
//! form and back. So every tensor that this module takes or gives is a real one.

mod agreement;
mod custom;
mod hybrid;
mod random;
mod resources;
mod tables;

pub use agreement::{Figure, Noise, OutputPair, Outputs, detection_outputs};
pub use random::Random;

use crate::error::unsupported;
use crate::ir::{Graph, Module, Op, Value};
use crate::ops::{self, lstm};
use crate::schema::Code;
use crate::schema::keys::*;
use crate::tensor::{DType, Tensor};
use anyhow::{Context, Result, bail, ensure};
use resources::Resources;
use rustc_hash::FxHashMap;
use std::sync::OnceLock;

/// Stops a loop that would never end on invented inputs.
const MAX_ITERATIONS: usize = 1_000_000;
const MAX_DEPTH: usize = 200;

/// Sees each input and each result: the graph's index, the value and its content.
pub type Observer<'a> = &'a mut dyn FnMut(usize, Value, &Tensor);

/// What all runs of one module share, on any number of threads.
pub struct Evaluator<'m> {
    module: &'m Module,
    /// By graph and value. A constant's recipe runs once, when it is first needed.
    constants: Vec<Vec<OnceLock<Tensor>>>,
}

impl<'m> Evaluator<'m> {
    pub fn new(module: &'m Module) -> Self {
        Evaluator {
            module,
            constants: module
                .graphs
                .iter()
                .map(|graph| vec![OnceLock::new(); graph.value_capacity()])
                .collect(),
        }
    }

    pub fn module(&self) -> &'m Module {
        self.module
    }

    /// Whether a run can depend on the runs before it.
    pub fn has_state(&self) -> bool {
        let has_state = |graph: &Graph| {
            graph.ops().any(|op| {
                op.code == Code::AssignVariable
                    || op.inputs.iter().any(|&input| lasts(graph, input))
            })
        };
        self.module.graphs.iter().any(has_state)
    }

    /// A model freshly loaded. Its variables last from one run to the next.
    pub fn session(&self) -> Session<'_> {
        Session {
            evaluator: self,
            resources: Resources::default(),
            random: Random::new(0),
            depth: 0,
            states: FxHashMap::default(),
            cell_peaks: FxHashMap::default(),
        }
    }

    fn constant(&self, index: usize, value: Value) -> Option<Tensor> {
        let graph = &self.module.graphs[index];
        let stored = graph.as_constant(value)?;
        let prepare = || match graph.quantization(value) {
            Some(quantization) => stored.dequantized(quantization),
            // A copy is aligned, so that kernels can use it in place.
            None if stored.dtype() == DType::F32 && stored.splat_element().is_none() => {
                Tensor::from_vec(stored.shape(), stored.values::<f32>().into_owned())
            }
            None => stored.clone(),
        };
        Some(
            self.constants[index][value.index()]
                .get_or_init(prepare)
                .clone(),
        )
    }
}

pub struct Session<'e> {
    evaluator: &'e Evaluator<'e>,
    resources: Resources,
    random: Random,
    depth: usize,
    /// By graph and value: the recurrent states that the last run has left.
    states: FxHashMap<(usize, Value), Tensor>,
    /// By graph and value: the largest magnitude that each LSTM's cell state has held, which no result shows.
    pub cell_peaks: FxHashMap<(usize, Value), f32>,
}

impl Session<'_> {
    pub fn run(
        &mut self,
        index: usize,
        inputs: Vec<Tensor>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let graph = &self.evaluator.module.graphs[index];
        ensure!(
            inputs.len() == graph.inputs.len(),
            "graph '{}' takes {} inputs, not {}",
            graph.name,
            graph.inputs.len(),
            inputs.len()
        );
        let mut frame = Frame {
            evaluator: self.evaluator,
            index,
            graph,
            slots: vec![None; graph.value_capacity()],
        };
        frame.store(&graph.inputs, inputs, observer);
        for op in graph.ops() {
            let mut operands = frame.take(&op.inputs)?;
            hybrid::round_input(graph, op, &mut operands);
            let results = self
                .op(index, op, operands, observer)
                .with_context(|| op.origin.to_string())?;
            frame.store(&op.outputs, results, observer);
        }
        frame
            .take(graph.outputs())?
            .into_iter()
            .collect::<Option<_>>()
            .context("a result is absent")
    }

    fn call(&mut self, index: i64, inputs: Vec<Tensor>, observer: Observer) -> Result<Vec<Tensor>> {
        ensure!(
            self.depth < MAX_DEPTH,
            "subgraphs nest past the limit of {MAX_DEPTH} levels"
        );
        self.depth += 1;
        let results = self.run(index as usize, inputs, observer);
        self.depth -= 1;
        results
    }

    fn lstm(&mut self, index: usize, op: &Op, operands: &[Option<Tensor>]) -> Result<Tensor> {
        let graph = &self.evaluator.module.graphs[index];
        let Some(&[output, cell]) = op.inputs.get(lstm::STATES) else {
            bail!("it needs both of its states")
        };
        let stored = graph.quantization(output).zip(graph.quantization(cell));
        let stored = stored
            .filter(|_| graph.dtype(output) == DType::I8)
            .map(|(output, cell)| lstm::StoredStates {
                output_scale: output.scales[0],
                output_zero_point: output.zero_points[0].clamp(-128, 127),
                cell_scale: cell.scales[0],
            });
        let mut operands = operands.to_vec();
        for operand in lstm::STATES {
            if let Some(state) = self.states.get(&(index, op.inputs[operand])) {
                operands[operand] = Some(state.clone());
            }
        }
        let run = lstm::run(&op.attrs, &operands, stored)?;
        for (value, state) in [output, cell].into_iter().zip(run.states) {
            if lasts(graph, value) {
                self.states.insert((index, value), state);
            }
        }
        let peak = self.cell_peaks.entry((index, cell)).or_default();
        *peak = peak.max(run.cell_peak);
        Ok(run.sequence)
    }

    fn op(
        &mut self,
        index: usize,
        op: &Op,
        operands: Vec<Option<Tensor>>,
        observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let graph = &self.evaluator.module.graphs[index];
        let present = || {
            operands
                .iter()
                .cloned()
                .collect::<Option<Vec<_>>>()
                .context("an operand is absent")
        };
        match op.code {
            Code::If => {
                let inputs = present()?;
                let branch = if holds(&inputs)? {
                    THEN_SUBGRAPH_INDEX
                } else {
                    ELSE_SUBGRAPH_INDEX
                };
                self.call(op.attrs.get(branch), inputs[1..].to_vec(), observer)
            }
            Code::While => {
                let mut variables = present()?;
                for _ in 0..MAX_ITERATIONS {
                    if !holds(&self.call(
                        op.attrs.get(COND_SUBGRAPH_INDEX),
                        variables.clone(),
                        observer,
                    )?)? {
                        return Ok(variables);
                    }
                    variables =
                        self.call(op.attrs.get(BODY_SUBGRAPH_INDEX), variables, observer)?;
                }
                unsupported!("the loop runs past the limit of {MAX_ITERATIONS} iterations")
            }
            Code::CallOnce
                if self
                    .resources
                    .is_first_call(op.attrs.get(INIT_SUBGRAPH_INDEX)) =>
            {
                self.call(op.attrs.get(INIT_SUBGRAPH_INDEX), Vec::new(), observer)
            }
            Code::CallOnce => Ok(Vec::new()),
            Code::UnidirectionalSequenceLstm => Ok(vec![self.lstm(index, op, &operands)?]),
            Code::Custom => custom::evaluate(op, &present()?),
            Code::RandomUniform | Code::RandomStandardNormal | Code::Multinomial => {
                Ok(vec![self.random.evaluate(graph, op, &present()?)?])
            }
            code if Resources::handles(code) => self.resources.evaluate(op, &present()?),
            _ if let Some(result) = tables::interpolated(graph, op, &operands) => Ok(vec![result]),
            code => ops::evaluate(code, &op.attrs, &operands),
        }
    }
}

/// Whether `value` is a recurrent state that no op sets, so that it lasts from one run to the next.
fn lasts(graph: &Graph, value: Value) -> bool {
    graph.is_state(value) && graph.producer(value).is_none()
}

/// Reads the first tensor as a predicate.
fn holds(tensors: &[Tensor]) -> Result<bool> {
    Ok(tensors
        .first()
        .filter(|pred| pred.len() == 1)
        .and_then(Tensor::uniform_value)
        .context("the predicate is not one boolean")?
        != 0.0)
}

/// The live values of one run of a graph, each with the number of reads still to come.
struct Frame<'a> {
    evaluator: &'a Evaluator<'a>,
    index: usize,
    graph: &'a Graph,
    slots: Vec<Option<(Tensor, usize)>>,
}

impl Frame<'_> {
    fn store(&mut self, values: &[Value], tensors: Vec<Tensor>, observer: Observer) {
        for (&value, tensor) in values.iter().zip(tensors) {
            let tensor = match self.graph.quantization(value).filter(|quantization| {
                quantization.fits(tensor.shape()) && tensor.dtype().size() > 0
            }) {
                Some(quantization) => tensor.rounded(quantization, self.graph.dtype(value)),
                None => tensor.materialized(),
            };
            observer(self.index, value, &tensor);
            self.slots[value.index()] =
                Some((tensor, self.graph.users(value).len())).filter(|slot| slot.1 > 0);
        }
    }

    fn take(&mut self, values: &[Value]) -> Result<Vec<Option<Tensor>>> {
        values
            .iter()
            .map(|&value| {
                (value != Value::ABSENT)
                    .then(|| self.take_one(value))
                    .transpose()
            })
            .collect()
    }

    fn take_one(&mut self, value: Value) -> Result<Tensor> {
        if let Some((tensor, reads)) = self.slots[value.index()].take() {
            self.slots[value.index()] = (reads > 1).then(|| (tensor.clone(), reads - 1));
            return Ok(tensor);
        }
        // A recurrent state that nothing sets is as it is after a reset.
        let fresh_state = || {
            Some(Tensor::zeros(
                DType::F32,
                &self
                    .graph
                    .ty(value)
                    .shape()
                    .filter(|_| self.graph.is_state(value))?,
            ))
        };
        self.evaluator
            .constant(self.index, value)
            .or_else(fresh_state)
            .context("a tensor is read that nothing computes")
    }
}
