//! The lowest and the highest value of each float tensor.

use crate::diagnostic::diagnostic;
use crate::error::{ErrorKind, error};
use crate::ir::{Graph, Module, Value};
use crate::kernels::IntegerRule;
use crate::ops::{Grid, Site};
use crate::quantize::sites::{Located, OpSite, floats, is_trained_range, sites};
use crate::schema::Code;
use crate::tensor::{DType, Quantization, Tensor, vectorized};
use anyhow::{Result, ensure};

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

    pub const ALL: Range = Range {
        low: f32::NEG_INFINITY,
        high: f32::INFINITY,
    };

    /// `None` for an empty tensor. A NaN counts as an infinity above zero: no integer stands for either.
    pub fn of(tensor: &Tensor) -> Option<Range> {
        // Separate lanes let the loop vectorize.
        const LANES: usize = 32;
        let mut lows = [f32::INFINITY; LANES];
        let mut highs = [f32::NEG_INFINITY; LANES];
        let values = tensor.values::<f32>();
        vectorized(
            #[inline(always)]
            || {
                let (chunks, rest) = values.as_chunks::<LANES>();
                for chunk in chunks {
                    widen_lanes(&mut lows, &mut highs, chunk);
                }
                widen_lanes(&mut lows, &mut highs, rest);
            },
        );

        let lanes = lows
            .into_iter()
            .zip(highs)
            .map(|(low, high)| Range { low, high });
        lanes
            .reduce(Range::union)
            .filter(|range| range.low <= range.high)
    }

    /// For channels with these extremes, once each is divided by its factor.
    pub fn of_channels(lows: &[f32], highs: &[f32], factors: &[f32]) -> Range {
        let ends = lows.iter().zip(highs).zip(factors);
        let ranges =
            ends.map(|((low, high), factor)| Range::between([low / factor, high / factor]));
        ranges.reduce(Range::union).unwrap_or(Range::ZERO)
    }

    pub fn between([low, high]: [f32; 2]) -> Range {
        Range { low, high }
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
    pub fn magnitude(self) -> f32 {
        self.high.max(-self.low)
    }

    /// The number in the range that is nearest to `value`.
    pub fn nearest(self, value: f32) -> f32 {
        value.max(self.low).min(self.high)
    }

    pub fn union(self, other: Range) -> Range {
        Range {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

/// By graph and value.
#[derive(Clone)]
pub struct Ranges(Vec<Vec<Option<Range>>>);

impl Ranges {
    pub fn empty(module: &Module) -> Ranges {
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
        let range = self.with_infinities(index, graph, value)?;
        (range.high - range.low).is_finite().then_some(range)
    }

    /// What runs have shown so far.
    pub fn seen(&self, (index, value): Located) -> Option<Range> {
        self.0[index][value.index()]
    }

    /// A constant has the range of its elements, unless one was set.
    pub fn with_infinities(&self, index: usize, graph: &Graph, value: Value) -> Option<Range> {
        let known = self.0[index].get(value.index()).copied().flatten();
        known.or_else(|| Range::of(graph.as_constant(value)?))
    }

    /// The value may be newer than these ranges.
    pub fn set(&mut self, (index, value): Located, range: Range) {
        let ranges = &mut self.0[index];
        ranges.resize(ranges.len().max(value.index() + 1), None);
        ranges[value.index()] = Some(range);
    }

    /// Sets a range that is not known yet.
    fn fill(&mut self, (index, value): Located, range: Range) {
        self.0[index][value.index()].get_or_insert(range);
    }

    pub fn widen(&mut self, (index, value): Located, range: Range) {
        widen(&mut self.0[index][value.index()], range);
    }

    pub fn widen_all(&mut self, other: Ranges) {
        for (own, other) in self
            .0
            .iter_mut()
            .flatten()
            .zip(other.0.into_iter().flatten())
        {
            if let Some(other) = other {
                widen(own, other);
            }
        }
    }

    /// Sets the ranges that the user gives for inputs. An empty name means the only input.
    pub fn set_stated(&mut self, module: &Module, stated: &[(String, [f32; 2])]) -> Result<()> {
        for (name, bounds) in stated {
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
            let range = Range::stated(*bounds)?;
            let inputs: Vec<_> = named_inputs(module)
                .filter(|(own, _)| *own == name)
                .collect();
            ensure!(
                !inputs.is_empty(),
                error!(
                    InvalidOptions,
                    "--input-range: the model has no input '{name}'"
                )
            );
            for (_, input) in inputs {
                self.set(input, range);
            }
        }
        Ok(())
    }

    /// An input that every sample leaves at zero has no range, and nor has what is computed from it.
    pub fn check_for_blank_inputs(&self, module: &Module) -> Result<()> {
        for (name, (index, input)) in named_inputs(module) {
            let graph = &module.graphs[index];
            let reads_elements = |user| !matches!(graph.op(user).code, Code::Shape | Code::Rank);
            if self.0[index][input.index()] == Some(Range::ZERO)
                && graph.users(input).any(reads_elements)
            {
                let blank = diagnostic!(
                    NeedsSamples,
                    "input '{name}' is zero in every calibration sample, so the model would take any value for zero"
                );
                let remedy = format!(
                    "give values that it really has, or state them with --input-range {name}=LOW,HIGH\nfor a state, name the output that feeds it with --feedback OUTPUT={name}"
                );
                return Err(blank
                    .about(name)
                    .remedy(remedy)
                    .error(ErrorKind::InvalidOptions)
                    .into());
            }
        }
        Ok(())
    }

    /// Gives every computed tensor that still has no range this one.
    pub fn set_default(&mut self, module: &Module, bounds: [f32; 2]) -> Result<()> {
        let default = Range::stated(bounds)?;
        for (index, graph) in module.graphs.iter().enumerate() {
            let values = graph
                .ops()
                .flat_map(|op| op.tensors())
                .chain(graph.inputs.iter().copied());
            for value in values.filter(|&value| graph.as_constant(value).is_none()) {
                self.fill((index, value), default);
            }
        }
        Ok(())
    }

    /// Adds the ranges that follow from training, for the tensors that no sample has reached.
    pub fn add_trained(&mut self, module: &Module) {
        for site in sites(module) {
            let Some(range) = self.implied_range(site) else {
                continue;
            };
            for output in floats(site.graph, &site.op.outputs) {
                self.fill((site.index, output), range);
            }

            // What lies outside a trained range is clipped, so a tensor that nothing else reads needs no more.
            let input = site.op.inputs[0];
            if is_trained_range(site.op)
                && site.graph.users(input).len() == 1
                && site.graph.as_constant(input).is_none()
            {
                self.fill((site.index, input), range);
            }
        }
    }

    /// The range of an op's results, where it follows from the op or from its operands' ranges.
    fn implied_range(&self, site: OpSite) -> Option<Range> {
        if is_trained_range(site.op) {
            return Some(Range::between(
                Grid::of(&Site::of(site.graph, site.op)).ok()?.bounds(),
            ));
        }
        match site.rule()? {
            IntegerRule::Fixed { scale, zero_point } => Some(Range::between(
                Quantization::per_tensor(scale, zero_point).bounds(DType::I8),
            )),
            IntegerRule::Same => {
                let operands = site.float_operands().into_iter();
                let ranges: Option<Vec<_>> = operands
                    .map(|input| self.get(site.index, site.graph, input))
                    .collect();
                ranges?.into_iter().reduce(Range::union)
            }
            _ => None,
        }
    }
}

#[inline(always)] // into each instruction set's copy of the caller
pub fn widen_lanes(lows: &mut [f32], highs: &mut [f32], values: &[f32]) {
    for ((low, high), &value) in lows.iter_mut().zip(highs).zip(values) {
        let value = if value < f32::INFINITY {
            value
        } else {
            f32::INFINITY
        };
        *low = low.min(value);
        *high = high.max(value);
    }
}

fn widen(known: &mut Option<Range>, range: Range) {
    *known = Some(known.map_or(range, |known| known.union(range)));
}

/// Every input of every entry, with its name.
fn named_inputs(module: &Module) -> impl Iterator<Item = (&str, Located)> {
    module.entries.iter().flat_map(|entry| {
        let inputs = entry.inputs.iter().zip(&module.graphs[entry.graph].inputs);
        inputs.map(|(name, &input)| (name.as_str(), (entry.graph, input)))
    })
}
