//! Tries a fusion before it is trusted: the function's body and the ops that are to replace it must agree.
//!
//! An annotation is only a claim. So both forms are lowered once more, into graphs of their own with fixed sizes, and
//! the evaluator runs them on seeded inputs that the contract draws. Constant arguments keep their values. A second round
//! follows where sizes are open, or the contract has values on which a body is free to fail, such as an id out of range.

use super::contracts::{Call, Contract, Draw};
use crate::budget;
use crate::error::{ErrorKind, kind_of};
use crate::eval::{Evaluator, Random};
use crate::ir::{Graph, Type, Value, dims_of};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::tensor::{DType, Tensor, checked_len};
use crate::tf::Function;
use anyhow::{Context, Result, bail, ensure};
use std::cell::Cell;

/// By round and axis: what an open size is taken to be. They differ, so that a mix-up of two axes shows.
const OPEN_SIZES: [[usize; 4]; 2] = [[2, 4, 6, 3], [3, 5, 3, 2]];

/// No tensor of a trial has more elements.
const MOST_ELEMENTS: usize = 1 << 28;

/// Floats may differ by this share of the largest.
const TOLERANCE: f32 = 1e-4;

pub enum Verdict {
    Agrees,
    /// The body gives constants, so only the annotation says what is meant.
    Dummy,
    /// The op computes something else. This says how that showed.
    Differs(String),
    /// The two could not be compared, for this reason.
    Unknown(anyhow::Error),
}

/// Draws the arguments for one round.
pub struct Sampler<'a> {
    /// The graph that holds the call.
    pub graph: &'a Graph,
    pub call: &'a Call<'a>,
    round: usize,
    /// Whether another round would draw anything of another kind.
    asks_for_round: Cell<bool>,
    random: Random,
}

impl Sampler<'_> {
    fn round(&self) -> usize {
        self.asks_for_round.set(true);
        self.round
    }

    /// Whether the body may fail on what is drawn now.
    pub fn may_be_invalid(&self) -> bool {
        self.round() > 0
    }

    /// The size of `axis` in the first of `values` that fixes it.
    pub fn fixed_size(&self, values: &[Value], axis: usize) -> Option<usize> {
        let size_in = |&value: &Value| self.graph.ty(value).dims.as_ref()?.get(axis)?.value();
        values.iter().find_map(size_in).map(|size| size as usize)
    }

    /// Sizes for the first `N` axes, which `values` share.
    pub fn shape<const N: usize>(&self, values: &[Value]) -> [usize; N] {
        let open_size = |axis: usize| OPEN_SIZES[self.round()][axis];
        std::array::from_fn(|axis| {
            self.fixed_size(values, axis)
                .unwrap_or_else(|| open_size(axis))
        })
    }

    /// A whole number from 0 up to, and not including, `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        let drawn = (self.random.uniform() * limit as f32) as usize;
        drawn.min(limit.saturating_sub(1))
    }

    pub fn uniform(&mut self, shape: &[usize], [low, high]: [f32; 2]) -> Result<Tensor> {
        let draws = (0..drawn_len(shape)?).map(|_| low + (high - low) * self.random.uniform());
        Ok(Tensor::from_vec(shape, draws.collect()))
    }

    /// Scores between 0 and 1. No two are equal, since the order of equal ones is not defined.
    pub fn scores(&mut self, shape: &[usize]) -> Result<Tensor> {
        let count = drawn_len(shape)?;
        let steps = (0..count).map(|step| (step as f32 + 0.5) / count as f32);
        let mut scores: Vec<_> = steps.collect();
        for last in 1..count {
            scores.swap(last, self.below(last + 1));
        }
        Ok(Tensor::from_vec(shape, scores))
    }
}

/// Comes before a sample of this shape is drawn.
pub fn drawn_len(shape: &[usize]) -> Result<usize> {
    /// A contract may add a copy, and an int64 index for each element.
    const BYTES_PER_ELEMENT: u64 = 24;
    const DRAWS_PER_STEP: u64 = 128;

    let len = bounded_len(shape)?;
    budget::admit_constants(0, len as u64 / DRAWS_PER_STEP)?;
    budget::admit_scratch(len as u64 * BYTES_PER_ELEMENT)?;
    Ok(len)
}

fn bounded_len(shape: &[usize]) -> Result<usize> {
    let len = checked_len(shape)?;
    ensure!(len <= MOST_ELEMENTS, "its tensors are too large to try");
    Ok(len)
}

/// One form of the call, as a graph with an input for each argument that is not constant.
struct Form {
    graph: Graph,
    inputs: Vec<Tensor>,
}

impl Scope<'_, '_> {
    /// Compares `function` with what `contract` makes of `call`. Nothing of that stays in the model.
    pub(super) fn try_fusion(
        &mut self,
        function: &Function,
        contract: &Contract,
        call: &Call,
    ) -> Verdict {
        let Some(draw) = contract.draw else {
            return Verdict::Agrees;
        };
        let attempt = self.cx.begin_attempt();
        let graph_count = self.cx.module.graphs.len();
        let inner_nodes = self.cx.inner_nodes.take();

        let verdict = self.try_rounds(function, contract, call, draw);

        self.cx.inner_nodes = inner_nodes;
        self.cx.module.graphs.truncate(graph_count);
        self.cx.discard(attempt);
        verdict.unwrap_or_else(Verdict::Unknown)
    }

    fn try_rounds(
        &mut self,
        function: &Function,
        contract: &Contract,
        call: &Call,
        draw: Draw,
    ) -> Result<Verdict> {
        for round in 0..OPEN_SIZES.len() {
            let mut sampler = Sampler {
                graph: &self.b,
                call,
                round,
                asks_for_round: Cell::new(false),
                random: Random::new(round as u64),
            };
            let samples = draw(&mut sampler)?;
            let is_last = !sampler.asks_for_round.get();

            let verdict = self.compare(function, contract, call, &samples, round > 0)?;
            if is_last || !matches!(verdict, Verdict::Agrees) {
                return Ok(verdict);
            }
        }
        Ok(Verdict::Agrees)
    }

    fn compare(
        &mut self,
        function: &Function,
        contract: &Contract,
        call: &Call,
        samples: &[Tensor],
        may_fail: bool,
    ) -> Result<Verdict> {
        let body = self.lower_form(call, samples, |s, inputs| s.body_values(function, inputs))?;
        let is_constant = |&output: &Value| body.graph.as_constant(output).is_some();
        if !body.inputs.is_empty() && body.graph.outputs().iter().all(is_constant) {
            return Ok(Verdict::Dummy);
        }
        let fused = self.lower_form(call, samples, |s, inputs| {
            (contract.emit)(
                &mut s.b,
                &Call {
                    inputs,
                    ..call.clone()
                },
            )
        })?;
        if let Some(difference) = conflict_of_types(&body.graph, &fused.graph) {
            return Ok(Verdict::Differs(difference));
        }

        let wanted = match self.run_form(body) {
            Ok(wanted) => wanted,
            Err(error) if kind_of(&error) == ErrorKind::Unsupported => return Err(error),
            Err(_) if may_fail => return Ok(Verdict::Agrees),
            Err(_) => {
                return Ok(Verdict::Differs(
                    "its body fails on operands that the op takes".into(),
                ));
            }
        };
        Ok(match self.run_form(fused) {
            Ok(found) if wanted.iter().zip(&found).all(|(a, b)| are_close(a, b)) => Verdict::Agrees,
            Ok(_) => Verdict::Differs("the op gives other values than its body".into()),
            Err(_) => Verdict::Differs("the op fails on operands that its body takes".into()),
        })
    }

    /// `samples` has a tensor for each argument, or at least up to the last that is not constant.
    fn lower_form(
        &mut self,
        call: &Call,
        samples: &[Tensor],
        lower: impl FnOnce(&mut Scope, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Form> {
        let mut graph = Graph::new("trial");
        let mut inputs = Vec::new();
        let mut arguments = Vec::new();
        for (position, &argument) in call.inputs.iter().enumerate() {
            if let Some(constant) = self.b.as_constant(argument) {
                arguments.push(graph.add_value(constant.clone().into()));
                continue;
            }
            let dtype = self.b.dtype(argument);
            let Some(sample) = samples.get(position).filter(|_| dtype.size() > 0) else {
                bail!("argument {position} must be a constant")
            };
            arguments.push(graph.add_input(Type::new(dtype, dims_of(sample.shape()))));
            inputs.push(sample.cast(dtype));
        }

        let mut scope = Scope {
            cx: self.cx,
            b: Builder::new(&mut graph, self.b.origin.clone()),
        };
        let results = lower(&mut scope, &arguments)?;
        graph.set_outputs(&results);

        for &result in graph.ops().flat_map(|op| &op.outputs) {
            bounded_len(&graph.ty(result).shape().unwrap_or_default())?;
        }
        Ok(Form { graph, inputs })
    }

    fn body_values(&mut self, function: &Function, inputs: &[Value]) -> Result<Vec<Value>> {
        let results = self.inline(function, &super::tensor_items(inputs.to_vec()))?;
        let value_of = |item: &Item| match item {
            Item::Tensor(value) => Some(*value),
            _ => None,
        };
        let values: Option<_> = results.iter().map(value_of).collect();
        values.context("its body does not convert")
    }

    fn run_form(&mut self, form: Form) -> Result<Vec<Tensor>> {
        let index = self.cx.module.add_graph(form.graph);
        let evaluator = Evaluator::new(&self.cx.module);
        evaluator
            .session()
            .run(index, form.inputs, &mut |_, _, _| {})
    }
}

fn conflict_of_types(body: &Graph, fused: &Graph) -> Option<String> {
    for (&wanted, &found) in body.outputs().iter().zip(fused.outputs()) {
        let wanted = body.ty(wanted);
        let found = fused.ty(found);
        if wanted.merge(found).is_none() {
            return Some(format!("its body gives {wanted}, and the op {found}"));
        }
    }
    None
}

fn are_close(wanted: &Tensor, found: &Tensor) -> bool {
    if wanted.dtype() != DType::F32 || wanted.shape() != found.shape() {
        return wanted == found;
    }
    let wanted = wanted.values::<f32>();
    let found = found.values::<f32>();
    let finite = wanted.iter().filter(|value| value.is_finite());
    let largest = finite.fold(0f32, |largest, value| largest.max(value.abs()));

    let is_close = |(a, b): (&f32, &f32)| {
        a == b || (a - b).abs() <= TOLERANCE * largest || (a.is_nan() && b.is_nan())
    };
    wanted.iter().zip(found.iter()).all(is_close)
}
