//! Learns the range of every float tensor, from samples and from training.

use super::kernels::{self, Rule};

use super::samples::{Sample, Samples};
use crate::data::Batches;
use crate::error::error;
use crate::eval::{Evaluator, Session};
use crate::ir::{Graph, Module, Value};
use crate::ops::{Grid, Site};
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use anyhow::{Result, ensure};
use rayon::prelude::*;

/// Accuracy is judged on this many samples of each signature; they are the only ones kept.
const JUDGED_SAMPLES: usize = 8;
/// A model this small is judged on more.
const JUDGED_ELEMENTS: usize = 1 << 14;
/// Errors build up in a model's state, so it is judged on this many times as many.
const STATE_FACTOR: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub low: f32,
    pub high: f32,
}

impl Range {
    pub const ZERO: Range = Range {
        low: 0.0,
        high: 0.0,
    };

    /// An infinity or a NaN makes the range unusable: no integer stands for either.
    pub fn of(tensor: &Tensor) -> Option<Range> {
        let values = tensor.values::<f32>();
        let (lanes, rest) = values.as_chunks::<16>();
        let (mut lows, mut highs) = ([f32::INFINITY; 16], [f32::NEG_INFINITY; 16]);
        for chunk in lanes.iter().map(<[f32; 16]>::as_slice).chain([rest]) {
            for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(chunk) {
                let value = if value.is_nan() { f32::INFINITY } else { value };
                (*low, *high) = (
                    if value < *low { value } else { *low },
                    if value > *high { value } else { *high },
                );
            }
        }
        lows.into_iter()
            .zip(highs)
            .map(|(low, high)| Range { low, high })
            .reduce(Range::union)
            .filter(|range| range.low <= range.high)
    }

    fn stated([low, high]: [f32; 2]) -> Result<Range> {
        let is_usable = low <= 0.0 && high >= 0.0 && (high - low).is_normal();
        ensure!(
            is_usable,
            error!(
                InvalidOptions,
                "the range from {low} to {high} must be finite, and include zero"
            )
        );
        Ok(Range { low, high })
    }

    /// The largest magnitude.
    pub fn reach(self) -> f32 {
        self.high.max(-self.low)
    }

    pub fn union(self, other: Range) -> Range {
        Range {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

fn union(a: Option<Range>, b: Option<Range>) -> Option<Range> {
    a.into_iter().chain(b).reduce(Range::union)
}

/// By graph and value.
pub struct Ranges(Vec<Vec<Option<Range>>>);

impl Ranges {
    pub fn of(module: &Module) -> Ranges {
        Ranges(
            module
                .graphs
                .iter()
                .map(|graph| vec![None; graph.value_capacity()])
                .collect(),
        )
    }

    /// `None` for a tensor that never had a value, or had an infinite one.
    pub fn get(&self, index: usize, graph: &Graph, value: Value) -> Option<Range> {
        self.with_infinities(index, graph, value)
            .filter(|range| (range.high - range.low).is_finite())
    }

    /// A constant has the range of its elements, unless one was set.
    pub fn with_infinities(&self, index: usize, graph: &Graph, value: Value) -> Option<Range> {
        self.0[index][value.index()].or_else(|| Range::of(graph.as_constant(value)?))
    }

    pub fn set(&mut self, index: usize, value: Value, range: Range) {
        self.0[index][value.index()] = Some(range);
    }

    fn absorb(&mut self, other: Ranges) {
        let pairs = self
            .0
            .iter_mut()
            .flatten()
            .zip(other.0.into_iter().flatten());
        pairs.for_each(|(own, other)| *own = union(*own, other));
    }

    fn observe(&mut self, module: &Module, session: &mut Session, sample: &Sample) -> Result<()> {
        let mut note = |graph: usize, value: Value, tensor: &Tensor| {
            let slot = &mut self.0[graph][value.index()];
            *slot = union(
                *slot,
                (tensor.dtype() == DType::F32)
                    .then(|| Range::of(tensor))
                    .flatten(),
            );
        };
        session.run(
            module.entries[sample.entry].graph,
            sample.inputs.clone(),
            &mut note,
        )?;
        for ((graph, cell), peak) in session.cell_peaks.drain() {
            let slot = &mut self.0[graph][cell.index()];
            *slot = union(
                *slot,
                Some(Range {
                    low: -peak,
                    high: peak,
                }),
            );
        }
        Ok(())
    }

    /// An input that every sample leaves at zero has no range, and nor has what is computed from it.
    pub fn check_for_blank_inputs(&self, module: &Module) -> Result<()> {
        for entry in &module.entries {
            let graph = &module.graphs[entry.graph];
            for (name, &input) in entry.inputs.iter().zip(&graph.inputs) {
                let reads_elements =
                    |user| !matches!(graph.op(user).code, Code::Shape | Code::Rank);
                if self.0[entry.graph][input.index()] == Some(Range::ZERO)
                    && graph.users(input).any(reads_elements)
                {
                    return Err(error!(
                        InvalidOptions,
                        "input '{name}' is zero in every calibration sample, so the model would take any value for zero\n\
                         give values that it really has (for a state, those of later steps), or state them with \
                         --input-range {name}=LOW,HIGH"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Sets the ranges that the user gives for inputs.
    pub fn state(&mut self, module: &Module, given: &[(String, [f32; 2])]) -> Result<()> {
        for (name, bounds) in given {
            let name = module
                .only_input()
                .filter(|_| name.is_empty())
                .unwrap_or(name);
            ensure!(
                !name.is_empty(),
                error!(
                    InvalidOptions,
                    "--input-range: write NAME=LOW,HIGH to say which input is meant"
                )
            );
            let places = module.entries.iter().filter_map(|entry| {
                Some((
                    entry.graph,
                    entry.inputs.iter().position(|own| own == name)?,
                ))
            });
            let (range, places) = (Some(Range::stated(*bounds)?), places.collect::<Vec<_>>());
            ensure!(
                !places.is_empty(),
                error!(
                    InvalidOptions,
                    "--input-range: the model has no input '{name}'"
                )
            );
            places.into_iter().for_each(|(graph, position)| {
                self.0[graph][module.graphs[graph].inputs[position].index()] = range
            });
        }
        Ok(())
    }

    /// Gives every tensor that still has no range this one.
    pub fn assume(&mut self, module: &Module, bounds: [f32; 2]) -> Result<()> {
        let default = Some(Range::stated(bounds)?);
        for (graph, ranges) in module.graphs.iter().zip(&mut self.0) {
            let read = graph
                .ops()
                .flat_map(|op| op.inputs.iter().chain(&op.outputs))
                .chain(&graph.inputs);
            for value in read.filter(|&&value| graph.as_constant(value).is_none()) {
                ranges[value.index()] = ranges[value.index()].or(default);
            }
        }
        Ok(())
    }

    /// Adds the ranges that follow from training, for the tensors that no sample has reached.
    pub fn fill_in(&mut self, module: &Module) {
        for (index, graph) in module.graphs.iter().enumerate() {
            for op in graph.ops() {
                let floats = |values: &[Value]| {
                    values
                        .iter()
                        .copied()
                        .filter(|&value| kernels::is_float(graph, value))
                        .collect::<Vec<_>>()
                };
                let (range, targets) = match kernels::kernel(op).map(|kernel| kernel.rule) {
                    Some(Rule::Trained) => {
                        let range = Grid::of(&Site::of(graph, op))
                            .ok()
                            .map(Grid::bounds)
                            .map(|[low, high]| Range { low, high });
                        let sole_inputs = op.inputs.iter().filter(|&&input| {
                            graph.users(input).len() == 1 && graph.as_constant(input).is_none()
                        });
                        (
                            range,
                            op.outputs.iter().chain(sole_inputs).copied().collect(),
                        )
                    }
                    Some(Rule::Same) => {
                        let ranges: Option<Vec<_>> = floats(&op.inputs)
                            .into_iter()
                            .map(|input| self.get(index, graph, input))
                            .collect();
                        (
                            ranges.and_then(|ranges| ranges.into_iter().reduce(Range::union)),
                            floats(&op.outputs),
                        )
                    }
                    Some(Rule::Fixed(scale, zero)) => (
                        Some(Range {
                            low: scale * (-128 - zero) as f32,
                            high: scale * (127 - zero) as f32,
                        }),
                        floats(&op.outputs),
                    ),
                    _ => continue,
                };
                targets.into_iter().for_each(|value| {
                    self.0[index][value.index()] = self.0[index][value.index()].or(range)
                });
            }
        }
    }
}

/// Runs every sample, a few at a time on all cores, and returns the first ones and the number of all.
pub fn measure(
    module: &Module,
    batches: Batches,
    progress: &dyn Fn(usize, Option<usize>),
    ranges: &mut Ranges,
) -> Result<(Vec<Sample>, usize)> {
    let evaluator = Evaluator::new(module);
    // A model with state sees its samples in order, as it would in an app.
    let has_state = evaluator.has_state();
    let (mut samples, mut session) = (Samples::new(&evaluator, batches), evaluator.session());
    let (mut kept, mut count) = (Vec::<Sample>::new(), 0);
    let mut kept_by_entry = vec![0; module.entries.len()];
    loop {
        let group = samples.take(4 * rayon::current_num_threads())?;
        if group.is_empty() {
            break;
        }
        if has_state {
            group
                .iter()
                .try_for_each(|sample| ranges.observe(module, &mut session, sample))?;
        } else {
            let observe = |sample| {
                let mut own = Ranges::of(module);
                own.observe(module, &mut evaluator.session(), sample)
                    .map(|()| own)
            };
            group
                .par_iter()
                .map(observe)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .for_each(|own| ranges.absorb(own));
        }
        let group: Vec<_> = group.into_iter().filter(|sample| !sample.is_part).collect();
        count += group.len();
        progress(count, samples.expected());
        for sample in group {
            let elements = sample
                .inputs
                .iter()
                .map(Tensor::len)
                .sum::<usize>()
                .max(JUDGED_ELEMENTS / 64);
            let most = JUDGED_SAMPLES.max(JUDGED_ELEMENTS / elements)
                * if has_state { STATE_FACTOR } else { 1 };
            if kept_by_entry[sample.entry] < most {
                kept_by_entry[sample.entry] += 1;
                kept.push(sample);
            }
        }
    }
    samples.finish().map(|()| (kept, count))
}
