//! Runs a planned op in float, with its operands and results rounded as its kernel would round them. That is quicker than
//! the kernel's own arithmetic, and within a step of it.

use crate::eval::{Evaluator, InputRounding, Operands, Run, ignore};
use crate::ir::Value;
use crate::ops::Roles;
use crate::quantize::plan::{Form, OpPlan, Plan, Precision, Storage};
use crate::quantize::sites::OpSite;
use crate::schema::Code;
use crate::tensor::{Tensor, map_vectorized};
use anyhow::Result;

#[derive(Clone, Copy)]
pub enum Rounding {
    /// The bounds are in steps from zero.
    Fixed {
        scale: f32,
        bounds: [f32; 2],
    },
    AsItRuns(InputRounding),
}

impl Rounding {
    fn to(storage: &Storage) -> Option<Rounding> {
        let quantization = storage.quantization.as_ref()?;
        let scale = quantization.scales[0];
        let bounds = quantization
            .bounds(storage.dtype)
            .map(|end| (end / scale).round());
        Some(Rounding::Fixed { scale, bounds })
    }

    /// What happens to a computed operand before the op's kernel gets it.
    pub fn of_operand(site: OpSite, position: usize, plan: &Plan) -> Option<Rounding> {
        let own = plan.op(site.place())?;
        let roles = Roles::of(site.op);
        if let Precision::Hybrid(_) = own.precision {
            let scales = own.stored_as(roles.weights.start)?.quantization.as_ref()?;
            let rounding = InputRounding::of(site.graph, site.op, scales, true);
            return rounding
                .filter(|_| roles.input == Some(position))
                .map(Rounding::AsItRuns);
        }
        let storage = own.stored_as(position)?;
        let is_stored_so = result_storage(site, site.op.inputs[position], plan) == Some(storage);
        Rounding::to(storage).filter(|_| !is_stored_so)
    }

    pub fn apply(self, tensor: &Tensor) -> Tensor {
        let (scale, [lowest, highest]) = match self {
            Rounding::Fixed { scale, bounds } => (scale, bounds),
            Rounding::AsItRuns(rounding) => return rounding.apply(tensor),
        };
        let per_unit = scale.recip();
        let rounded = map_vectorized(&tensor.values(), move |value: f32| {
            let steps = value * per_unit;
            let steps = if steps < lowest { lowest } else { steps };
            let steps = if steps > highest { highest } else { steps };
            steps.round_ties_even() * scale
        });
        Tensor::from_vec(tensor.shape(), rounded)
    }
}

/// How the op that computes `value` stores it.
fn result_storage<'p>(site: OpSite, value: Value, plan: &'p Plan) -> Option<&'p Storage> {
    let source = site.source_of(value)?;
    let position = source.op.outputs.iter().position(|&own| own == value)?;
    plan.op(source.place())?.results.get(position)?.as_ref()
}

/// One op, ready for any number of runs.
pub struct Simulation<'a> {
    site: OpSite<'a>,
    float_constants: Operands,
    rounded_constants: Operands,
    operands: Vec<Option<Rounding>>,
    results: Vec<Option<Rounding>>,
}

impl<'a> Simulation<'a> {
    pub fn of(site: OpSite<'a>, plan: &Plan, evaluator: &Evaluator) -> Self {
        let constants = evaluator.constants_of(site.index, site.op);
        let mut simulation = Simulation {
            site,
            rounded_constants: constants.clone(),
            float_constants: constants,
            operands: Vec::new(),
            results: Vec::new(),
        };
        let Some(own) = plan.op(site.place()) else {
            return simulation;
        };
        let results = own.results.iter();
        simulation.results = results.map(|own| Rounding::to(own.as_ref()?)).collect();
        // An LSTM's states have forms that its float kernel does not know.
        if matches!(own.form, Form::Lstm | Form::Absorbed) {
            return simulation;
        }

        for (position, constant) in simulation.rounded_constants.iter_mut().enumerate() {
            let rounding = Rounding::of_operand(site, position, plan);
            simulation
                .operands
                .push(rounding.filter(|_| constant.is_none()));
            if let Some(constant) = constant {
                *constant = rounded_constant(site, own, position, constant);
            }
        }
        simulation
    }

    pub fn step_in_float(&self, run: &mut Run) -> Result<()> {
        run.step(self.site.op, &self.float_constants, &mut ignore)
    }

    pub fn step_rounded(&self, run: &mut Run) -> Result<()> {
        let op = self.site.op;
        let mut operands = run.operands(op, &self.rounded_constants)?;
        for (operand, rounding) in operands.iter_mut().zip(&self.operands) {
            if let (Some(operand), Some(rounding)) = (operand, rounding) {
                *operand = rounding.apply(operand);
            }
        }
        let mut results = run.evaluate(op, operands, &mut ignore)?;
        for (result, rounding) in results.iter_mut().zip(&self.results) {
            if let Some(rounding) = rounding {
                *result = rounding.apply(result);
            }
        }
        run.store(op, results, &mut ignore)?;
        Ok(())
    }
}

fn rounded_constant(site: OpSite, plan: &OpPlan, position: usize, real: &Tensor) -> Tensor {
    let rounded = match (plan.fitted_for(position), plan.stored_as(position)) {
        (Some(fitted), _) => fitted.clone(),
        (None, Some(storage)) => storage.rounded(real),
        (None, None) => return real.clone(),
    };
    // A lookup reads only a few rows of its table.
    if matches!(site.op.code, Code::Gather | Code::EmbeddingLookup) {
        rounded
    } else {
        rounded.copied()
    }
}
