//! Rebuilds a module with chosen ops on integers, converting between real and stored tensors wherever they meet.

mod calls;
mod layers;
mod plan;
mod recurrent;
mod variables;

pub use plan::Plan;

use super::Place;
use super::kernels::{self, Kernel, Rule, is_float};
use super::parameters::{Parameters, least_dividend_scale, least_output_scale};
use super::weight_only::{
    compress_recurrent, compress_uneven_tables, dequantize, pinned, stored_constant,
};
use crate::error::error;
use crate::ir::{Attrs, Graph, Module, Op, OpId, Origin, Value};
use crate::ops::{Builder, Grid, Site};
use crate::schema::Code;
use crate::schema::keys::{NARROW_RANGE, POT_SCALE_INT16};
use crate::tensor::DType;
use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Quantized {
    pub module: Module,
    /// By graph: the float tensor that each op's result stands for.
    pub sources: Vec<FxHashMap<Value, Value>>,
}

impl Plan<'_> {
    /// `with_interface` also gives the inputs and outputs the types that the settings ask for.
    pub fn build(&self, chosen: &FxHashSet<Place>, with_interface: bool) -> Result<Quantized> {
        let (mut module, mut sources) = (
            Module {
                graphs: Vec::new(),
                ..self.module.clone()
            },
            Vec::new(),
        );
        let mut callees = self.callee_ports(chosen);
        for (index, old) in self.module.graphs.iter().enumerate() {
            let is_interface =
                with_interface && module.entries.iter().any(|entry| entry.graph == index);
            let [inputs, outputs] = [self.settings.input_type, self.settings.output_type]
                .map(|dtype| dtype.filter(|&dtype| is_interface && dtype != DType::F32));
            let ports = callees.remove(&index).unwrap_or_default();
            let mut graph = Graph::new(old.name.clone());
            let b = Builder::new(&mut graph, Origin::default());
            let mut rebuild = Rebuild {
                plan: self,
                index,
                old,
                b,
                wanted: self.wanted(index, chosen, &ports),
                forms: FxHashMap::default(),
                sources: FxHashMap::default(),
            };
            for (position, &input) in old.inputs.iter().enumerate() {
                match ports.inputs.get(position) {
                    Some(&Some(parameters)) => {
                        rebuild.stored_input(input, parameters, self.dtype)?
                    }
                    _ => rebuild.input(input, inputs)?,
                }
            }
            old.op_ids().try_for_each(|id| rebuild.op(id, chosen))?;
            let results = match ports.outputs[..] {
                [] => old
                    .outputs()
                    .iter()
                    .map(|&output| rebuild.output(output, outputs))
                    .collect::<Result<_>>()?,
                _ => rebuild.passed_back(&ports)?,
            };
            sources.push(rebuild.sources);
            graph.set_outputs(&results);
            module.graphs.push(graph);
        }
        // An LSTM has no int16 kernel, but its weights can shrink. Repair cannot undo that, so a stated goal rules it out.
        if self.settings.activations() == Some(DType::I16) && self.settings.min_snr_db.is_none() {
            compress_recurrent(&mut module, self.settings)?;
        }
        if self.settings.activations() == Some(DType::I8) {
            compress_uneven_tables(&mut module, self.settings)?;
        }
        Ok(Quantized { module, sources })
    }
}

/// The new values that stand for one old one.
#[derive(Clone, Default)]
struct Forms {
    plain: Option<Value>,
    /// The first is the one that its op computes, if that is an integer op.
    stored: Vec<(Parameters, Value)>,
}

struct Rebuild<'a> {
    plan: &'a Plan<'a>,
    index: usize,
    old: &'a Graph,
    b: Builder<'a>,
    /// The parameters that a tensor's only reader needs, so that it is made with them and not converted.
    wanted: FxHashMap<Value, Parameters>,
    forms: FxHashMap<Value, Forms>,
    sources: FxHashMap<Value, Value>,
}

impl Rebuild<'_> {
    fn own_parameters(&self, value: Value) -> Result<Parameters> {
        let calibrated = || {
            Some(Parameters::covering(
                self.plan.range(self.index, value)?,
                self.plan.dtype,
            ))
        };
        self.wanted
            .get(&value)
            .copied()
            .or_else(calibrated)
            .context("a tensor has no range\ngive calibration data that reaches it")
    }

    fn copy_traits(&mut self, old: Value, new: Value) {
        self.old
            .quantization(old)
            .cloned()
            .into_iter()
            .for_each(|quantization| self.b.set_quantization(new, quantization));
        self.old
            .value_name(old)
            .into_iter()
            .for_each(|name| self.b.set_value_name(new, name.into()));
        if self.old.is_state(old) {
            self.b.mark_state(new);
        }
    }

    fn bind_plain(&mut self, old: Value, new: Value) {
        self.copy_traits(old, new);
        self.forms.entry(old).or_default().plain = Some(new);
    }

    fn bind_stored(&mut self, old: Value, new: Value, parameters: Parameters) {
        self.b
            .set_quantization(new, parameters.quantization().into());
        self.forms
            .entry(old)
            .or_default()
            .stored
            .push((parameters, new));
    }

    fn input(&mut self, old: Value, dtype: Option<DType>) -> Result<()> {
        let Some(dtype) = dtype.filter(|_| is_float(self.old, old)) else {
            let new = self.b.add_input(self.old.ty(old).clone());
            self.bind_plain(old, new);
            return Ok(());
        };
        ensure!(
            !self.plan.exact.contains(&(self.index, old))
                || self.plan.stated_parameters(self.index, old).is_some(),
            error!(
                InvalidOptions,
                "--input-type: the model casts a float input to integers, which rounding would change\nleave the inputs float, or give that one's exact steps with --input-range"
            )
        );
        let parameters = self
            .plan
            .stated_parameters(self.index, old)
            .map_or_else(|| self.own_parameters(old), Ok)?;
        self.stored_input(old, parameters, dtype)
    }

    fn stored_input(&mut self, old: Value, parameters: Parameters, dtype: DType) -> Result<()> {
        let mut new = self.b.add_input(self.old.ty(old).with_dtype(dtype));
        if dtype == DType::U8 {
            self.b
                .set_quantization(new, unsigned(parameters).quantization().into());
            new = self.convert(new, parameters, DType::I8)?;
        }
        self.bind_stored(old, new, parameters);
        Ok(())
    }

    fn output(&mut self, old: Value, dtype: Option<DType>) -> Result<Value> {
        // A custom op's results are its kernel's business: post-processed detections stay float.
        let is_custom = self
            .old
            .producer(old)
            .is_some_and(|id| self.old.op(id).code == Code::Custom);
        let Some(dtype) = dtype.filter(|_| is_float(self.old, old) && !is_custom) else {
            return self.plain(old);
        };
        let (parameters, stored) = self.stored(old)?;
        if dtype == DType::U8 {
            self.convert(stored, unsigned(parameters), dtype)
        } else {
            Ok(stored)
        }
    }

    /// QUANTIZE, from a real or a stored tensor.
    fn convert(&mut self, value: Value, parameters: Parameters, dtype: DType) -> Result<Value> {
        let (ty, attrs) = (
            self.b.ty(value).with_dtype(dtype),
            pinned(&Attrs::default(), if dtype == DType::I16 { 2 } else { 1 }),
        );
        let value = self
            .b
            .without_pole(value, parameters.quantization().bounds(dtype))?;
        let converted = self
            .b
            .emit_declared(Code::Quantize, &[value], attrs, vec![ty])?[0];
        self.b
            .set_quantization(converted, parameters.quantization().into());
        Ok(converted)
    }

    fn plain(&mut self, old: Value) -> Result<Value> {
        let forms = self.forms.get(&old).cloned().unwrap_or_default();
        let new = match (forms.plain, forms.stored.first()) {
            _ if old == Value::ABSENT => return Ok(old),
            (Some(plain), _) => return Ok(plain),
            (None, Some(&(_, stored))) if self.old.as_constant(old).is_none() => {
                dequantize(&mut self.b, stored)?
            }
            _ => self.b.add_value(self.old.fact(old).clone()),
        };
        self.bind_plain(old, new);
        Ok(new)
    }

    /// In the parameters that it has, or else in its own.
    fn stored(&mut self, old: Value) -> Result<(Parameters, Value)> {
        let parameters = self.present_parameters(old)?;
        Ok((parameters, self.stored_as(old, parameters)?))
    }

    fn present_parameters(&self, old: Value) -> Result<Parameters> {
        let existing = self
            .forms
            .get(&old)
            .and_then(|forms| forms.stored.first())
            .filter(|_| self.old.as_constant(old).is_none());
        existing.map_or_else(|| self.own_parameters(old), |stored| Ok(stored.0))
    }

    fn stored_as(&mut self, old: Value, parameters: Parameters) -> Result<Value> {
        let forms = self.forms.get(&old).cloned().unwrap_or_default();
        if let Some(&(_, stored)) = forms.stored.iter().find(|stored| stored.0 == parameters) {
            return Ok(stored);
        }
        let new = self.converted(old, parameters, self.plan.dtype)?;
        self.bind_stored(old, new, parameters);
        Ok(new)
    }

    /// A new stored form, from the most precise one that exists.
    fn converted(&mut self, old: Value, parameters: Parameters, dtype: DType) -> Result<Value> {
        if let Some(real) = self.old.as_constant(old) {
            return Ok(stored_constant(
                &mut self.b,
                real,
                parameters.quantization(),
                dtype,
            ));
        }
        let source = self
            .forms
            .get(&old)
            .and_then(|forms| forms.plain.or(forms.stored.first().map(|stored| stored.1)));
        self.convert(
            source.context("a tensor is read that nothing computes")?,
            parameters,
            dtype,
        )
    }

    fn op(&mut self, id: OpId, chosen: &FxHashSet<Place>) -> Result<()> {
        let (op, is_chosen) = (self.old.op(id), |id| chosen.contains(&(self.index, id)));
        self.b.origin = op.origin.clone();
        match kernels::kernel(op).filter(|_| is_chosen(id)) {
            _ if kernels::sets_state(self.old, op).is_some_and(|(_, lstm)| is_chosen(lstm)) => {
                Ok(())
            }
            Some(kernel) => self.integer_op(op, &kernel),
            None => self.float_op(op),
        }
    }

    fn float_op(&mut self, op: &Op) -> Result<()> {
        let inputs = op
            .inputs
            .iter()
            .map(|&input| self.plain(input))
            .collect::<Result<Vec<_>>>()?;
        self.emit(op, &inputs, op.attrs.clone(), &[]);
        Ok(())
    }

    /// A float result is stored if `parameters` has some at its position.
    fn emit(&mut self, op: &Op, inputs: &[Value], attrs: Attrs, parameters: &[Option<Parameters>]) {
        let stored = |(position, &output): (usize, &Value)| {
            parameters
                .get(position)
                .copied()
                .flatten()
                .filter(|_| is_float(self.old, output))
        };
        let forms: Vec<_> = op.outputs.iter().enumerate().map(stored).collect();
        let fact = |(&output, form): (&Value, &Option<Parameters>)| match form {
            Some(_) => self.old.ty(output).with_dtype(self.plan.dtype).into(),
            None => self.old.fact(output).clone(),
        };
        let facts = op.outputs.iter().zip(&forms).map(fact).collect();
        let id = self.b.insert(
            OpId::RETURN,
            op.code,
            inputs,
            attrs,
            facts,
            op.origin.clone(),
        );
        for ((&old, new), form) in op
            .outputs
            .iter()
            .zip(self.b.op(id).outputs.clone())
            .zip(forms)
        {
            self.sources.insert(new, old);
            match form {
                Some(parameters) => self.bind_stored(old, new, parameters),
                None => self.bind_plain(old, new),
            }
        }
    }

    fn integer_op(&mut self, op: &Op, kernel: &Kernel) -> Result<()> {
        let (dtype, mut scales) = (self.plan.dtype, Vec::new());
        let mut attrs = pinned(&op.attrs, kernel.version(self.old, op, dtype).unwrap_or(1));
        let shared = match kernel.rule {
            Rule::Recurrent => return self.lstm(op, attrs),
            Rule::Variable => return self.variable(op, attrs),
            Rule::Call => return self.call(op, attrs),
            Rule::Trained => return self.trained_range(op),
            Rule::Same => Some(self.shared_parameters(op)?),
            Rule::Comparison => self.plan.compared_parameters(self.index, op),
            // The kernel fails on a negative operand, so its operand's parameters must leave none.
            _ if matches!(op.code, Code::Sqrt | Code::Rsqrt | Code::Log) => {
                Some(self.own_parameters(op.inputs[0])?)
            }
            _ => None,
        };
        let mut operand = |&input: &Value| match shared {
            _ if !is_float(self.old, input) => self.plain(input),
            Some(parameters) => self.stored_as(input, parameters),
            None => self
                .stored(input)
                .inspect(|stored| scales.push(stored.0.scale))
                .map(|stored| stored.1),
        };
        let inputs = match kernel.rule {
            Rule::Layer(layout) => self.layer_operands(op, layout, &mut scales)?,
            _ if op.code == Code::Div => self.division_operands(op)?,
            _ => op.inputs.iter().map(&mut operand).collect::<Result<_>>()?,
        };
        let parameters = match kernel.rule {
            Rule::Fixed(scale, zero_point) => Some(Parameters::fixed(scale, zero_point, dtype)),
            Rule::Free | Rule::Layer(_) => {
                let own = self
                    .own_parameters(op.output())?
                    .with_least_scale(least_output_scale(op.code, &scales));
                Some(if self.shifts_off_grid(op, own, &scales) {
                    own.dithering()
                } else {
                    own
                })
            }
            _ => shared,
        };
        if dtype == DType::I16 && matches!(op.code, Code::Add | Code::Sub) {
            attrs = attrs.with(POT_SCALE_INT16, false);
        }
        self.emit(op, &inputs, attrs, &vec![parameters; op.outputs.len()]);
        Ok(())
    }

    fn division_operands(&mut self, op: &Op) -> Result<Vec<Value>> {
        let ((by, divisor), result) = (
            self.stored(op.inputs[1])?,
            self.own_parameters(op.output())?,
        );
        let parameters = self
            .present_parameters(op.inputs[0])?
            .with_least_scale(least_dividend_scale(by, result));
        Ok([self.stored_as(op.inputs[0], parameters)?, divisor].into())
    }

    /// Whether the op adds a constant that is no whole number of steps, and keeps the size of a step. Every element would
    /// then be rounded the same way, and such a bias survives the averaging that cancels other errors.
    fn shifts_off_grid(&self, op: &Op, result: Parameters, scales: &[f32]) -> bool {
        let is_off_grid =
            |shift: &f32| (shift / result.scale - (shift / result.scale).round()).abs() > 0.1;
        let shifts = |(constant, other): (usize, usize)| {
            self.old
                .as_constant(op.inputs[constant])
                .is_some_and(|shift| {
                    (scales[other] / result.scale - 1.0).abs() < 0.005
                        && shift.values().iter().any(is_off_grid)
                })
        };
        matches!(op.code, Code::Add | Code::Sub)
            && scales.len() == 2
            && !self.wanted.contains_key(&op.output())
            && [(0, 1), (1, 0)].into_iter().any(shifts)
    }

    /// Moving elements adds no error as long as the parameters stay, so those of the operands are kept where they agree.
    fn shared_parameters(&mut self, op: &Op) -> Result<Parameters> {
        let floats: Vec<_> = op
            .inputs
            .iter()
            .copied()
            .filter(|&input| is_float(self.old, input))
            .collect();
        let existing = |input: &Value| {
            Some(
                self.forms
                    .get(input)?
                    .stored
                    .first()
                    .filter(|_| self.old.as_constant(*input).is_none())?
                    .0,
            )
        };
        match floats[..] {
            [only] if self.old.as_constant(only).is_none() => Ok(self.stored(only)?.0),
            [only] => self
                .wanted
                .get(&op.output())
                .map_or_else(|| self.own_parameters(only), |&wanted| Ok(wanted)),
            [first, ..]
                if let Some(common) = existing(&first).filter(|&common| {
                    floats.iter().all(|input| existing(input) == Some(common))
                }) =>
            {
                Ok(common)
            }
            _ => self
                .plan
                .joint_parameters(self.index, op, &self.wanted)
                .context("a tensor has no range"),
        }
    }

    fn trained_range(&mut self, op: &Op) -> Result<()> {
        let (grid, input) = (Grid::of(&Site::of(self.old, op))?, op.inputs[0]);
        let parameters = Parameters::of_grid(grid);
        let stored = if op.attrs.get(NARROW_RANGE) {
            let (stored, lowest) = (
                self.stored_as(input, parameters)?,
                crate::tensor::Tensor::scalar(grid.bounds()[0]),
            );
            let operands = [
                stored,
                stored_constant(&mut self.b, &lowest, parameters.quantization(), DType::I8),
            ];
            let ty = self.b.ty(stored).clone();
            self.b.emit_declared(
                Code::Maximum,
                &operands,
                pinned(&Attrs::default(), 2),
                vec![ty],
            )?[0]
        } else {
            self.stored_as(input, parameters)?
        };
        self.bind_stored(op.output(), stored, parameters);
        Ok(())
    }
}

fn unsigned(parameters: Parameters) -> Parameters {
    Parameters {
        zero_point: parameters.zero_point + 128,
        ..parameters
    }
}
