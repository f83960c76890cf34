//! Gives the tensors of one graph's integer ops their scales and zero points.
//!
//! By default a tensor's parameters cover its own range. Two things override that. A backward pass finds the tensors whose
//! only reader needs certain parameters, such as the parts of a concatenation, so that they are made with those and not
//! converted. The forward pass then follows each op's rule, and remembers the first form that each tensor has, which later
//! readers take as it is.

use super::calls::Ports;
use super::parameters::{
    Parameters, least_clamped_scale, least_dividend_scale, least_output_scale,
};
use super::{Chooser, bounds};
use crate::error::error;
use crate::ir::{Graph, Value};
use crate::kernels::IntegerRule;
use crate::ops::{Grid, Site};
use crate::quantize::observe::Range;
use crate::quantize::plan::{Form, OpPlan, Operand, Port};
use crate::quantize::sites::{OpSite, Places, is_float, is_trained_range, only_picks, sites_in};
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

pub struct Activations<'a> {
    pub chooser: &'a Chooser<'a>,
    /// It plans only the ops with activations of this dtype.
    pub dtype: DType,
    index: usize,
    graph: &'a Graph,
    /// The parameters that a tensor's only reader needs.
    wanted: FxHashMap<Value, Parameters>,
    /// The parameters of the first stored form of each computed tensor.
    present: FxHashMap<Value, Parameters>,
}

impl<'a> Activations<'a> {
    /// `ports` are those of the op that runs this graph, if one does so on integers.
    pub fn new(
        chooser: &'a Chooser,
        index: usize,
        dtype: DType,
        integer_ops: &Places,
        ports: &Ports,
    ) -> Self {
        let graph = &chooser.module.graphs[index];
        let mut activations = Activations {
            chooser,
            dtype,
            index,
            graph,
            wanted: FxHashMap::default(),
            present: FxHashMap::default(),
        };
        activations.want_passed(graph.outputs(), &ports.outputs);
        let sites: Vec<_> = sites_in(chooser.module, index)
            .filter(|site| integer_ops.contains(&site.place()) && chooser.dtype_of(*site) == dtype)
            .collect();
        for site in sites.into_iter().rev() {
            activations.want_for(site);
        }
        activations
    }

    fn want(&mut self, value: Value, parameters: Parameters) {
        if self.graph.users(value).len() == 1 {
            self.wanted.insert(value, parameters);
        }
    }

    fn want_passed(&mut self, values: &[Value], passed: &[Option<Parameters>]) {
        for (&value, parameters) in values.iter().zip(passed) {
            if let Some(parameters) = parameters {
                self.want(value, *parameters);
            }
        }
    }

    /// Hands the parameters that an op needs back to its operands.
    fn want_for(&mut self, site: OpSite) {
        let op = site.op;
        let operands = site.float_operands();
        let needed = match site.rule() {
            _ if is_trained_range(op) => trained_parameters(site).ok(),
            Some(IntegerRule::Same) if operands.len() > 1 => self.joint_parameters(site),
            Some(IntegerRule::Same) if op.outputs.len() == 1 && only_picks(op.code) => {
                self.wanted.get(&op.output()).copied()
            }
            Some(IntegerRule::Variable) => self.chooser.variable_parameters(site),
            Some(IntegerRule::Call) => {
                let ports = self.chooser.call_ports(site).unwrap_or_default();
                return self.want_passed(&op.inputs, &ports.inputs);
            }
            _ => None,
        };
        if let Some(needed) = needed {
            for operand in operands {
                self.want(operand, needed);
            }
        }
    }

    /// The parameters for an op that joins several tensors.
    fn joint_parameters(&self, site: OpSite) -> Option<Parameters> {
        if let Some(&wanted) = self.wanted.get(&site.op.output()) {
            return Some(wanted);
        }
        // What lies outside the result's range is clipped or not chosen, so a constant such as a bound needs no room.
        // A choice among constants alone may give any of them, whatever the samples chose.
        let is_constant = |value: Value| self.graph.as_constant(value).is_some();
        let is_choice_of_constants = site.float_operands().into_iter().all(is_constant);
        let counts = |&value: &Value| {
            site.is_float(value) && (is_choice_of_constants || !is_constant(value))
        };
        let ranges = site
            .op
            .tensors()
            .filter(counts)
            .filter_map(|value| self.chooser.range(self.index, value));
        Some(Parameters::covering(
            ranges.reduce(Range::union)?,
            self.dtype,
        ))
    }

    /// The parameters that a tensor is made with.
    pub fn own_parameters(&self, value: Value) -> Result<Parameters> {
        if let Some(&wanted) = self.wanted.get(&value) {
            return Ok(wanted);
        }
        let range = self.chooser.range(self.index, value);
        let range =
            range.context("a tensor has no range\ngive calibration data that reaches it")?;
        Ok(match self.graph.producer(value) {
            Some(_) => Parameters::covering_without_ties(range, self.dtype),
            None => Parameters::covering(range, self.dtype),
        })
    }

    /// The parameters that a tensor has already, or else its own.
    pub fn present_parameters(&self, value: Value) -> Result<Parameters> {
        match self.present.get(&value) {
            Some(&present) => Ok(present),
            None => self.own_parameters(value),
        }
    }

    fn note(&mut self, value: Value, parameters: Parameters) {
        if self.graph.as_constant(value).is_none() {
            self.present.entry(value).or_insert(parameters);
        }
    }

    /// Plans that an op reads `value` with these parameters, if it is a float.
    pub fn read(&mut self, value: Value, parameters: Parameters) -> Operand {
        if !is_float(self.graph, value) {
            return Operand::Plain;
        }
        self.note(value, parameters);
        Operand::Stored(parameters.storage(self.dtype))
    }

    /// Plans that an op reads each of `values` with the parameters at its position, or plain where there are none.
    fn read_passed(&mut self, values: &[Value], passed: &[Option<Parameters>]) -> Vec<Operand> {
        let operand = |(position, &value)| match passed.get(position) {
            Some(&Some(parameters)) => self.read(value, parameters),
            _ => Operand::Plain,
        };
        values.iter().enumerate().map(operand).collect()
    }

    /// The plan of an op that reads `operands`, and gives each float result the parameters at its position.
    pub fn finish(
        &mut self,
        site: OpSite,
        form: Form,
        operands: Vec<Operand>,
        results: &[Option<Parameters>],
    ) -> OpPlan {
        let mut plan = OpPlan {
            operands,
            ..OpPlan::integer(self.dtype, form)
        };
        for (position, &output) in site.op.outputs.iter().enumerate() {
            let parameters = results
                .get(position)
                .copied()
                .flatten()
                .filter(|_| site.is_float(output));
            if let Some(parameters) = parameters {
                self.note(output, parameters);
            }
            plan.results
                .push(parameters.map(|own| own.storage(self.dtype)));
        }
        plan
    }

    pub fn plan_op(&mut self, site: OpSite) -> Result<OpPlan> {
        let Some(rule) = site.rule() else {
            return self.plan_trained_range(site);
        };
        match rule {
            IntegerRule::Layer => self.plan_layer(site),
            IntegerRule::Recurrent => self.plan_lstm(site),
            IntegerRule::Same => {
                let shared = self
                    .shared_parameters(site)?
                    .with_least_scale(least_clamped_scale(site.op));
                Ok(self.plan_shared(site, shared))
            }
            IntegerRule::Comparison => {
                let shared = self
                    .chooser
                    .compared_parameters(site)
                    .context("a tensor has no range")?;
                Ok(self.plan_shared(site, shared))
            }
            IntegerRule::Variable => {
                let shared = self
                    .chooser
                    .variable_parameters(site)
                    .context("the variable has no range")?;
                Ok(self.plan_shared(site, shared))
            }
            IntegerRule::Call => {
                let ports = self.chooser.call_ports(site).unwrap_or_default();
                let operands = self.read_passed(&site.op.inputs, &ports.inputs);
                Ok(self.finish(site, Form::Same, operands, &ports.outputs))
            }
            IntegerRule::Free | IntegerRule::Fixed { .. } | IntegerRule::Plain => {
                self.plan_computation(site, rule)
            }
        }
    }

    fn plan_trained_range(&mut self, site: OpSite) -> Result<OpPlan> {
        let parameters = trained_parameters(site)?;
        let operand = self.read(site.op.inputs[0], parameters);
        Ok(self.finish(site, Form::TrainedRange, vec![operand], &[Some(parameters)]))
    }

    /// An op whose float operands and results all have the same parameters.
    fn plan_shared(&mut self, site: OpSite, shared: Parameters) -> OpPlan {
        let operands = site
            .op
            .inputs
            .iter()
            .map(|&input| self.read(input, shared))
            .collect();
        self.finish(
            site,
            Form::Same,
            operands,
            &vec![Some(shared); site.op.outputs.len()],
        )
    }

    /// Moving elements adds no error as long as the parameters stay, so those of the operands are kept where they agree.
    fn shared_parameters(&self, site: OpSite) -> Result<Parameters> {
        let operands = site.float_operands();
        if let [only] = operands[..] {
            let wanted = self
                .wanted
                .get(&site.op.output())
                .filter(|_| self.graph.as_constant(only).is_some());
            return wanted.map_or_else(|| self.present_parameters(only), |&wanted| Ok(wanted));
        }
        let first = operands.first().and_then(|first| self.present.get(first));
        let common = first.filter(|&first| {
            operands
                .iter()
                .all(|operand| self.present.get(operand) == Some(first))
        });
        common
            .copied()
            .or_else(|| self.joint_parameters(site))
            .context("a tensor has no range")
    }

    /// An op that rescales its operands itself.
    fn plan_computation(&mut self, site: OpSite, rule: IntegerRule) -> Result<OpPlan> {
        let mut operands = Vec::new();
        let mut scales = Vec::new();
        for (position, &input) in site.op.inputs.iter().enumerate() {
            if !site.is_float(input) {
                operands.push(Operand::Plain);
                continue;
            }
            let parameters = self.operand_parameters(site, position)?;
            scales.push(parameters.scale);
            operands.push(
                match (
                    self.read(input, parameters),
                    bounds::needed(site, position, parameters, self.chooser),
                ) {
                    (Operand::Stored(storage), Some(bound)) => Operand::Bounded(storage, bound),
                    (operand, _) => operand,
                },
            );
        }

        let result = match rule {
            IntegerRule::Fixed { scale, zero_point } => {
                Some(Parameters::fixed(scale, zero_point, self.dtype))
            }
            IntegerRule::Free => Some(self.free_result(site, &scales)?),
            _ => None,
        };
        Ok(self.finish(site, Form::Same, operands, &[result]))
    }

    fn operand_parameters(&self, site: OpSite, position: usize) -> Result<Parameters> {
        let op = site.op;
        match op.code {
            // The kernel fails on a negative operand, so its parameters must leave none.
            Code::Sqrt | Code::Rsqrt | Code::Log => self.own_parameters(op.inputs[0]),
            Code::Div if position == 0 => {
                let divisor = self.present_parameters(op.inputs[1])?;
                let least = least_dividend_scale(divisor, self.own_parameters(op.output())?);
                Ok(self
                    .present_parameters(op.inputs[0])?
                    .with_least_scale(least))
            }
            _ => self.present_parameters(op.inputs[position]),
        }
    }

    fn free_result(&self, site: OpSite, operand_scales: &[f32]) -> Result<Parameters> {
        let least =
            least_output_scale(site.op.code, operand_scales).max(least_clamped_scale(site.op));
        let own = self
            .own_parameters(site.op.output())?
            .with_least_scale(least);
        Ok(if self.shifts_off_grid(site, own, operand_scales) {
            own.dithering()
        } else {
            own
        })
    }

    /// Whether the op adds a constant that is no whole number of steps, and keeps the size of a step. Every element would
    /// then be rounded the same way, and such a bias survives the averaging that cancels other errors.
    fn shifts_off_grid(&self, site: OpSite, result: Parameters, operand_scales: &[f32]) -> bool {
        const SAME_SCALE: f32 = 0.005;
        const OFF_GRID: f32 = 0.1;
        let op = site.op;
        if !matches!(op.code, Code::Add | Code::Sub)
            || operand_scales.len() != 2
            || self.wanted.contains_key(&op.output())
        {
            return false;
        }
        let is_off_grid =
            |shift: &f32| (shift / result.scale - (shift / result.scale).round()).abs() > OFF_GRID;
        (0..2).any(|position| {
            let keeps_step = (operand_scales[1 - position] / result.scale - 1.0).abs() < SAME_SCALE;
            keeps_step
                && self
                    .graph
                    .as_constant(op.inputs[position])
                    .is_some_and(|shift| shift.values().iter().any(is_off_grid))
        })
    }

    fn port(&mut self, value: Value, parameters: Parameters, outside: DType) -> Port {
        self.note(value, parameters);
        let outside = (outside == DType::U8).then(|| parameters.unsigned().storage(DType::U8));
        Port {
            stored: parameters.storage(self.dtype),
            outside,
        }
    }

    /// `asked` is the integer dtype in which an app gives this graph its floats, if it does.
    pub fn inputs(&mut self, ports: &Ports, asked: Option<DType>) -> Result<Vec<Option<Port>>> {
        let mut planned = Vec::new();
        for (position, &input) in self.graph.inputs.iter().enumerate() {
            planned.push(match (ports.inputs.get(position), asked) {
                (Some(&Some(parameters)), _) => Some(self.port(input, parameters, self.dtype)),
                (_, Some(dtype)) if is_float(self.graph, input) => {
                    let parameters = self.input_parameters(position)?;
                    Some(self.port(input, parameters, dtype))
                }
                _ => None,
            });
        }
        Ok(planned)
    }

    fn input_parameters(&self, position: usize) -> Result<Parameters> {
        let entries = &self.chooser.module.entries;
        let name = entries
            .iter()
            .find(|entry| entry.graph == self.index)
            .map(|entry| &entry.inputs[position]);
        // The app has a stated range built in, so nothing may change it.
        let is_meant = |own: &String| own.is_empty() || Some(own) == name;
        if let Some((_, bounds)) = self
            .chooser
            .settings
            .input_ranges
            .iter()
            .find(|(own, _)| is_meant(own))
        {
            return Ok(Parameters::covering(Range::between(*bounds), self.dtype));
        }

        let input = self.graph.inputs[position];
        ensure!(
            !self.chooser.exact.contains(&(self.index, input)),
            error!(
                InvalidOptions,
                "--input-type: the model casts a float input to integers, which rounding would change\n\
                 leave the inputs float, or give that one's exact steps with --input-range"
            )
        );
        self.own_parameters(input)
    }

    /// `asked` is the integer dtype in which an app gets this graph's floats, if it does.
    pub fn outputs(&mut self, ports: &Ports, asked: Option<DType>) -> Result<Vec<Option<Port>>> {
        let graph = self.graph;
        // A custom op's results are its kernel's business: post-processed detections stay float.
        let is_custom = |value| {
            graph
                .producer(value)
                .is_some_and(|id| graph.op(id).code == Code::Custom)
        };
        let mut planned = Vec::new();
        for (position, &output) in graph.outputs().iter().enumerate() {
            planned.push(match (ports.outputs.get(position), asked) {
                (Some(&Some(parameters)), _) => Some(self.port(output, parameters, self.dtype)),
                (None, Some(dtype)) if is_float(graph, output) && !is_custom(output) => {
                    let parameters = self.present_parameters(output)?;
                    Some(self.port(output, parameters, dtype))
                }
                _ => None,
            });
        }
        Ok(planned)
    }
}

fn trained_parameters(site: OpSite) -> Result<Parameters> {
    Grid::of(&Site::of(site.graph, site.op)).map(Parameters::of_grid)
}
