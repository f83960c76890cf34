//! What is decided before a module is rebuilt: which ops can run on integers, and which tensors share parameters.

use super::calls::{Ports, steering_values};
use super::variables::Name;
use crate::ir::{Dim, Graph, Module, Op, Value};
use crate::ops::{Class, Grid, Site};
use crate::quantize::calibrate::{Range, Ranges};
use crate::quantize::kernels::{self, Layout, Rule, is_float};
use crate::quantize::parameters::Parameters;
use crate::quantize::{Place, Settings, places, tables, weights, whole_numbers};
use crate::schema::Code;
use crate::tensor::DType;
use rustc_hash::{FxHashMap, FxHashSet};

/// Past this, the int16 kernels that look their results up overflow as they scale their operand.
const MOST_TABLE_REACH: f32 = 80_000.0;
/// Below this, the table's own error is as large as the result.
const LEAST_TANH_REACH: f32 = 1e-3;
/// REDUCE_PROD rounds after each multiplication. Over more factors than this, only similar ones keep their precision.
const MOST_UNLIKE_FACTORS: i64 = 32;

pub struct Plan<'a> {
    pub(super) module: &'a Module,
    ranges: &'a Ranges,
    /// Of the activations.
    pub(super) dtype: DType,
    pub(super) settings: &'a Settings<'a>,
    /// How often each graph is named by an op or an entry.
    pub(super) callers: Vec<usize>,
    pub(super) steering: FxHashSet<(usize, Value)>,
    /// The floats that hold integers.
    pub(super) exact: FxHashSet<(usize, Value)>,
    pub(super) variables: FxHashMap<Name, Parameters>,
}

impl<'a> Plan<'a> {
    pub fn new(
        module: &'a Module,
        ranges: &'a Ranges,
        dtype: DType,
        settings: &'a Settings,
    ) -> Self {
        let (mut callers, called) = (
            vec![0; module.graphs.len()],
            places(module).flat_map(|(.., op)| op.callees()),
        );
        called
            .map(|(_, callee)| callee)
            .chain(module.entries.iter().map(|entry| entry.graph))
            .for_each(|graph| callers[graph] += 1);
        let (steering, variables) = (steering_values(module), FxHashMap::default());
        let exact = whole_numbers::exact_values(module);
        let plan = Plan {
            module,
            ranges,
            dtype,
            settings,
            callers,
            steering,
            exact,
            variables,
        };
        Plan {
            variables: plan.stored_variables(),
            ..plan
        }
    }

    pub(super) fn range(&self, index: usize, value: Value) -> Option<Range> {
        self.ranges.get(index, &self.module.graphs[index], value)
    }

    /// For an input whose range the user gives: the app has that scale built in, so nothing may change it.
    pub(super) fn stated_parameters(&self, index: usize, input: Value) -> Option<Parameters> {
        let position = self.module.graphs[index]
            .inputs
            .iter()
            .position(|&own| own == input)?;
        let name = &self
            .module
            .entries
            .iter()
            .find(|entry| entry.graph == index)?
            .inputs[position];
        let [low, high] = self
            .settings
            .input_ranges
            .iter()
            .find(|(own, _)| own == name)?
            .1;
        Some(Parameters::covering(Range { low, high }, self.dtype))
    }

    pub fn can_quantize(&self, (index, id): Place) -> bool {
        let (graph, op) = (&self.module.graphs[index], self.module.graphs[index].op(id));
        let Some(kernel) =
            kernels::kernel(op).filter(|kernel| kernel.version(graph, op, self.dtype).is_some())
        else {
            return false;
        };
        let has_range = |&value: &Value| {
            !is_float(graph, value)
                || (!graph.is_state(value) && self.range(index, value).is_some())
        };
        match kernel.rule {
            Rule::Trained => true,
            Rule::Variable => self.variable_parameters(index, op).is_some(),
            Rule::Call => self.call_ports(index, op).is_some(),
            _ if self.steers_a_loop(index, op)
                || op
                    .outputs
                    .iter()
                    .any(|&output| self.exact.contains(&(index, output))) =>
            {
                false
            }
            _ if self.needs_scale_per_row(graph, op) => false,
            Rule::Recurrent => self.state_parameters(index, op).is_some(),
            _ if self.feeds_float_divisor(index, op) => false,
            // The kernel compares in 256ths, and its multiplier must be below one.
            Rule::Comparison => {
                op.inputs
                    .iter()
                    .all(|input| is_float(graph, *input) && has_range(input))
                    && self
                        .compared_parameters(index, op)
                        .is_some_and(|by| (1.0 / 256.0..1.0).contains(&by.scale))
                    && self.is_within_domain(index, op)
            }
            Rule::Layer(layout) => {
                has_stored_weights(graph, op, layout)
                    && [op.inputs[layout.data], op.output()].iter().all(has_range)
            }
            _ => {
                op.inputs.iter().chain(&op.outputs).all(has_range)
                    && op.inputs.iter().any(|&input| is_float(graph, input))
                    && self.is_within_domain(index, op)
            }
        }
    }

    /// GATHER has one scale for a table. Where that would erase rows, the lookup takes float results.
    pub fn needs_scale_per_row(&self, graph: &Graph, op: &Op) -> bool {
        self.dtype == DType::I8
            && !self.settings.integer_only
            && tables::one_scale_erases_rows(graph, op)
    }

    /// The integer kernels' own limits. Past them, some fail at run time and some abort.
    fn is_within_domain(&self, index: usize, op: &Op) -> bool {
        let (graph, range) = (&self.module.graphs[index], |operand: usize| {
            self.range(index, op.inputs[operand])
        });
        let broadcasts = crate::ops::row(op.code).is_ok_and(|row| row.class == Class::Elementwise)
            && Site::of(graph, op).broadcasts();
        match op.code {
            Code::Sqrt | Code::Rsqrt | Code::Log => range(0).is_some_and(|range| range.low >= 0.0),
            Code::Div => self.is_safe_divisor(index, op.inputs[1]),
            Code::Tanh | Code::Logistic if self.dtype == DType::I16 => {
                range(0).is_some_and(|range| {
                    let reach = range.reach();
                    reach < MOST_TABLE_REACH
                        && (op.code == Code::Logistic || reach > LEAST_TANH_REACH)
                })
            }
            // A lone factor is never rescaled.
            Code::ReduceProd => factors(graph, op)
                .zip(range(0))
                .is_some_and(|(count, range)| {
                    count > 1 && (count <= MOST_UNLIKE_FACTORS || range.high <= 2.0 * range.low)
                }),
            Code::Prelu => graph.as_constant(op.inputs[1]).is_some(),
            _ => !broadcasts || graph.ty(op.output()).rank().is_none_or(|rank| rank <= 6),
        }
    }

    /// A divisor must stay a few steps clear of zero. One that the model guards with an epsilon is expected to get
    /// there, whatever the samples show.
    fn is_safe_divisor(&self, index: usize, divisor: Value) -> bool {
        let (graph, Some(range)) = (&self.module.graphs[index], self.range(index, divisor)) else {
            return false;
        };
        let clearance = 2.0 * Parameters::covering(range, self.dtype).scale;
        let source = |value: Value| graph.producer(value).map(|id| graph.op(id));
        let guard = source(
            source(divisor)
                .filter(|op| op.code == Code::Sqrt)
                .map_or(divisor, |root| root.inputs[0]),
        );
        let is_epsilon = |&operand: &Value| {
            graph
                .as_constant(operand)
                .and_then(Range::of)
                .is_some_and(|own| own.high.abs() < clearance)
        };
        let is_guarded = guard.is_some_and(|op| {
            matches!(op.code, Code::Add | Code::Maximum) && op.inputs.iter().any(is_epsilon)
        });
        range.low.max(-range.high) > clearance && !is_guarded
    }

    /// Rounding such a divisor, or its square, could make it zero.
    fn feeds_float_divisor(&self, index: usize, op: &Op) -> bool {
        let graph = &self.module.graphs[index];
        let readers = |value: Value| graph.users(value).map(|id| graph.op(id));
        let is_at_risk = |value: Value| {
            readers(value).any(|reader| reader.code == Code::Div && reader.inputs[1] == value)
                && !self.is_safe_divisor(index, value)
        };
        op.outputs.iter().any(|&output| {
            is_at_risk(output)
                || readers(output)
                    .any(|reader| reader.code == Code::Sqrt && is_at_risk(reader.output()))
        })
    }

    pub(super) fn compared_parameters(&self, index: usize, op: &Op) -> Option<Parameters> {
        let range = op
            .inputs
            .iter()
            .filter_map(|&input| self.range(index, input))
            .reduce(Range::union)?;
        Some(Parameters::covering(range, self.dtype))
    }

    /// The parameters for an op that joins several tensors.
    pub(super) fn joint_parameters(
        &self,
        index: usize,
        op: &Op,
        wanted: &FxHashMap<Value, Parameters>,
    ) -> Option<Parameters> {
        let graph = &self.module.graphs[index];
        let floats = op
            .inputs
            .iter()
            .chain(&op.outputs)
            .filter(|&&value| is_float(graph, value));
        let is_table = op
            .inputs
            .iter()
            .all(|&input| !is_float(graph, input) || graph.as_constant(input).is_some());
        // What lies outside the result's range is clipped or not chosen, so a constant such as a bound needs no room.
        // A choice among constants alone may give any of them, whatever the samples chose.
        let computed = floats.filter(|&&value| is_table || graph.as_constant(value).is_none());
        let covering = || {
            Some(Parameters::covering(
                computed
                    .filter_map(|&value| self.range(index, value))
                    .reduce(Range::union)?,
                self.dtype,
            ))
        };
        wanted.get(&op.output()).copied().or_else(covering)
    }

    /// Hands the parameters that a joining op, a trained range or a call needs back to the ops that feed only it.
    pub(super) fn wanted(
        &self,
        index: usize,
        chosen: &FxHashSet<Place>,
        ports: &Ports,
    ) -> FxHashMap<Value, Parameters> {
        let graph = &self.module.graphs[index];
        let passed = |values: &[Value], stored: &[Option<Parameters>]| {
            let sole = values
                .iter()
                .zip(stored)
                .filter(|&(&value, _)| graph.users(value).len() == 1);
            sole.filter_map(|(&value, &parameters)| Some((value, parameters?)))
                .collect::<FxHashMap<_, _>>()
        };
        let mut wanted = passed(graph.outputs(), &ports.outputs);
        for id in graph
            .op_ids()
            .filter(|&id| chosen.contains(&(index, id)))
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
        {
            let op = graph.op(id);
            let floats: Vec<_> = op
                .inputs
                .iter()
                .copied()
                .filter(|&input| is_float(graph, input))
                .collect();
            let mixes = matches!(op.code, Code::AveragePool2d | Code::ResizeBilinear);
            let parameters = match kernels::kernel(op).map(|kernel| kernel.rule) {
                Some(Rule::Trained) => Grid::of(&Site::of(graph, op)).ok().map(Parameters::of_grid),
                Some(Rule::Same) if floats.len() > 1 => self.joint_parameters(index, op, &wanted),
                Some(Rule::Same) if op.outputs.len() == 1 && !mixes => {
                    wanted.get(&op.output()).copied()
                }
                Some(Rule::Variable) => self.variable_parameters(index, op),
                Some(Rule::Call) => {
                    wanted.extend(passed(
                        &op.inputs,
                        &self.call_ports(index, op).unwrap_or_default().inputs,
                    ));
                    None
                }
                _ => None,
            };
            let sole = floats
                .into_iter()
                .filter(|&input| graph.users(input).len() == 1);
            wanted.extend(sole.filter_map(|input| Some((input, parameters?))));
        }
        wanted
    }
}

/// How many elements a reduction takes for each result.
fn factors(graph: &Graph, op: &Op) -> Option<i64> {
    let count = |value| graph.ty(value).dims.as_deref().map(Dim::product);
    count(op.inputs[0])?.exact_div(count(op.output())?).value()
}

fn has_stored_weights(graph: &Graph, op: &Op, layout: Layout) -> bool {
    let is_finite = |&value: &Value| {
        graph
            .as_constant(value)
            .is_some_and(|tensor| !tensor.is_empty() && weights::magnitudes(tensor, None).is_some())
    };
    is_float(graph, op.inputs[1])
        && is_finite(&op.inputs[1])
        && op
            .inputs
            .get(layout.bias)
            .filter(|&&bias| bias != Value::ABSENT)
            .is_none_or(is_finite)
}
