//! Builds the module that a [`Plan`] describes.
//!
//! Each graph is copied op by op. A tensor of the old graph may have several forms in the new one: the plain one, and
//! stored ones with different parameters. A form is made where an op first asks for it, by a QUANTIZE or a DEQUANTIZE.

mod forms;
mod lookup;
mod lstm;

use super::plan::{Bound, Form, GraphPlan, OpPlan, Plan, Port, Precision, Storage};
use super::sites::is_trained_range;
use crate::ir::{Attrs, Graph, Module, Op, OpId, Origin, Value};
use crate::ops::{Builder, Grid, Site};
use crate::schema::keys::{
    ASYMMETRIC_QUANTIZE_INPUTS, FUSED_ACTIVATION_FUNCTION, NARROW_RANGE, POT_SCALE_INT16,
};
use crate::schema::{Activation, Code};
use crate::tensor::DType;
use anyhow::{Context, Result};
use forms::Forms;
use rustc_hash::FxHashMap;

pub struct Quantized {
    pub module: Module,
    /// By graph: the float module's tensor that each op's result stands for.
    pub sources: Vec<FxHashMap<Value, Value>>,
}

pub fn apply(module: &Module, plan: &Plan) -> Result<Quantized> {
    let mut graphs = Vec::new();
    let mut sources = Vec::new();
    for (index, (old, plan)) in module.graphs.iter().zip(&plan.graphs).enumerate() {
        let mut graph = Graph::new(old.name.clone());
        let mut rebuilder = Rebuilder {
            old,
            is_entry: module.entries.iter().any(|entry| entry.graph == index),
            b: Builder::new(&mut graph, Origin::default()),
            forms: FxHashMap::default(),
            sources: FxHashMap::default(),
        };
        rebuilder.graph(plan)?;
        sources.push(rebuilder.sources);
        graphs.push(graph);
    }
    Ok(Quantized {
        module: module.with_graphs(graphs),
        sources,
    })
}

struct Rebuilder<'a> {
    old: &'a Graph,
    is_entry: bool,
    /// Appends to the new graph.
    b: Builder<'a>,
    /// By old value.
    forms: FxHashMap<Value, Forms>,
    sources: FxHashMap<Value, Value>,
}

impl Rebuilder<'_> {
    fn graph(&mut self, plan: &GraphPlan) -> Result<()> {
        let old = self.old;
        for (&input, port) in old.inputs.iter().zip(&plan.inputs) {
            self.input(input, port.as_ref())?;
        }
        for id in old.op_ids() {
            self.b.origin = old.op(id).origin.clone();
            let op = old.op(id);
            match (self.measured_form(op), plan.ops.get(&id)) {
                (Some(form), _) => self.copy_op(op, &[form]),
                (None, Some(plan)) => self.planned_op(op, plan)?,
                (None, None) => self.unchanged_op(op)?,
            }
        }

        let outputs = old.outputs().iter().zip(&plan.outputs);
        let mut results = outputs
            .map(|(&output, port)| self.output(output, port.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        if !self.is_entry {
            self.separate_results(&mut results, &plan.outputs)?;
        }
        self.b.set_outputs(&results);
        Ok(())
    }

    fn input(&mut self, old: Value, port: Option<&Port>) -> Result<()> {
        let ty = self.old.ty(old);
        let Some(Port { stored, outside }) = port else {
            let new = self.b.add_input(ty.clone());
            self.bind_plain(old, new);
            return Ok(());
        };
        let mut new = self
            .b
            .add_input(outside.as_ref().unwrap_or(stored).type_of(ty));
        if outside.is_some() {
            new = self.quantize(new, stored)?;
        }
        self.bind_stored(old, new, stored);
        Ok(())
    }

    fn output(&mut self, old: Value, port: Option<&Port>) -> Result<Value> {
        let Some(port) = port else {
            return self.plain(old);
        };
        let stored = self.stored(old, &port.stored)?;
        match &port.outside {
            Some(outside) => self.quantize(stored, outside),
            None => Ok(stored),
        }
    }

    /// WHILE and IF need apart the results that `conform` has kept apart. A trained range leaves no op behind, so it would
    /// join them again.
    fn separate_results(&mut self, results: &mut [Value], ports: &[Option<Port>]) -> Result<()> {
        for (position, port) in ports.iter().enumerate() {
            let result = results[position];
            let source = self.old.producer(self.old.outputs()[position]);
            let is_trained = source.is_some_and(|id| is_trained_range(self.old.op(id)));
            let is_shared = self.b.inputs.contains(&result)
                || results.iter().filter(|&&other| other == result).count() > 1;
            if let Some(port) = port
                && is_trained
                && is_shared
            {
                results[position] = self.quantize(result, &port.stored)?;
            }
        }
        Ok(())
    }

    fn unchanged_op(&mut self, op: &Op) -> Result<()> {
        let inputs = op
            .inputs
            .iter()
            .map(|&input| self.plain(input))
            .collect::<Result<Vec<_>>>()?;
        self.copy_op(op, &inputs);
        Ok(())
    }

    fn copy_op(&mut self, op: &Op, inputs: &[Value]) {
        let results = self.insert(op, inputs, op.attrs.clone(), &[]);
        self.bind_results(op, &results, &[]);
    }

    fn planned_op(&mut self, op: &Op, plan: &OpPlan) -> Result<()> {
        match plan.form {
            Form::Absorbed => return Ok(()),
            Form::Lstm => return self.lstm(op, plan),
            _ => {}
        }
        let inputs = self.operands(op, plan)?;
        let attrs = options(op, plan.precision);
        let result = match plan.form {
            Form::TrainedRange => return self.trained_range(op, inputs[0], plan),
            Form::Lookup => self.lookup(op, &inputs)?,
            Form::SeparateActivation => self.separate_activation(op, &inputs, attrs)?,
            Form::PickThenRestore => {
                let picked = self.insert(op, &inputs, attrs, &plan.results)[0];
                self.b.dequantize(picked)?
            }
            _ => {
                let results = self.insert(op, &inputs, attrs, &plan.results);
                self.bind_results(op, &results, &plan.results);
                return Ok(());
            }
        };
        self.bind_results(op, &[result], &[]);
        Ok(())
    }

    fn operands(&mut self, op: &Op, plan: &OpPlan) -> Result<Vec<Value>> {
        let mut order: Vec<_> = (0..plan.operands.len()).collect();
        // DIV's dividend is rescaled to suit its divisor, so that is converted first.
        if op.code == Code::Div {
            order.reverse();
        }
        let mut inputs = op.inputs.to_vec();
        for position in order {
            let planned = &plan.operands[position];
            inputs[position] = match plan.fitted_for(position) {
                Some(real) => self.fitted(real, planned),
                None => self.operand(inputs[position], planned)?,
            };
        }
        Ok(inputs)
    }

    /// Emits `op` on new operands. A result is stored if `storages` has a form at its position.
    fn insert(
        &mut self,
        op: &Op,
        inputs: &[Value],
        attrs: Attrs,
        storages: &[Option<Storage>],
    ) -> Vec<Value> {
        let fact = |(position, &output): (usize, &Value)| match storages.get(position) {
            Some(Some(storage)) => storage.type_of(self.old.ty(output)).into(),
            _ => self.old.fact(output).clone(),
        };
        let facts = op.outputs.iter().enumerate().map(fact).collect();
        let id = self.b.insert(
            OpId::RETURN,
            op.code,
            inputs,
            attrs,
            facts,
            op.origin.clone(),
        );
        self.b.op(id).outputs.to_vec()
    }

    fn bind_results(&mut self, op: &Op, results: &[Value], storages: &[Option<Storage>]) {
        for (position, (&old, &new)) in op.outputs.iter().zip(results).enumerate() {
            self.sources.insert(new, old);
            match storages.get(position) {
                Some(Some(storage)) => self.bind_stored(old, new, storage),
                _ => self.bind_plain(old, new),
            }
        }
    }

    fn separate_activation(&mut self, op: &Op, inputs: &[Value], attrs: Attrs) -> Result<Value> {
        let activation = match op.attrs.get(FUSED_ACTIVATION_FUNCTION) {
            Activation::Relu => Code::Relu,
            Activation::Relu6 => Code::Relu6,
            Activation::ReluN1To1 => Code::ReluN1To1,
            Activation::Tanh => Code::Tanh,
            // No builtin computes it alone.
            Activation::None | Activation::SignBit => {
                return Ok(self.insert(op, inputs, attrs, &[])[0]);
            }
        };
        let linear = self.insert(op, inputs, attrs.without(FUSED_ACTIVATION_FUNCTION), &[])[0];
        self.b.apply(activation, &[linear])
    }

    /// Storing a tensor with a trained range's parameters is all that the range does, unless it leaves out the lowest value.
    fn trained_range(&mut self, op: &Op, mut stored: Value, plan: &OpPlan) -> Result<()> {
        let storage = plan.results[0]
            .as_ref()
            .context("a trained range has no parameters")?;
        if op.attrs.get(NARROW_RANGE) {
            let [lowest, _] = Grid::of(&Site::of(self.old, op))?.bounds();
            stored = self.bounded(stored, storage, Bound::AtLeast(lowest))?;
        }
        self.bind_stored(op.output(), stored, storage);
        Ok(())
    }
}

/// The op's options, with those that pick the kernel for a precision.
fn options(op: &Op, precision: Precision) -> Attrs {
    let attrs = op.attrs.clone();
    let rounds_asymmetrically_on_request = op
        .code
        .fields()
        .iter()
        .any(|field| field.name == ASYMMETRIC_QUANTIZE_INPUTS.name);
    match precision {
        Precision::Hybrid(_) if rounds_asymmetrically_on_request => {
            attrs.with(ASYMMETRIC_QUANTIZE_INPUTS, true)
        }
        Precision::Integer(DType::I16) if matches!(op.code, Code::Add | Code::Sub) => {
            attrs.with(POT_SCALE_INT16, false)
        }
        _ => attrs,
    }
}
