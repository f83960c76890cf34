//! Turns ranges into a [`Plan`].
//!
//! First it finds the ops that are meant to run on integers and can: those that have a kernel on the platform, ranges for
//! their tensors, and no reason to stay exact. A plan then comes from one pass over each graph: `activations` gives
//! the integer ops their parameters, and `weights` shrinks the constants of the others.

mod activations;
mod bounds;
mod calls;
mod domain;
mod fallbacks;
mod layers;
mod parameters;
mod recurrent;
mod resizing;
mod steering;
mod tables;
mod variables;
mod weights;

pub use tables::{is_lookup, tied_layer};
pub use weights::{LEAST_INTEGER_ELEMENTS, rounds_to_four_bits};

use super::draft::Draft;
use super::observe::{Range, Ranges};
use super::plan::{Form, GraphPlan, OpPlan, Plan, Precision};
use super::precisions::{OpMode, Precisions};
use super::sites::{
    Located, OpSite, Place, Places, StateSetter, is_trained_range, sites, sites_in,
};
use super::{Settings, whole_numbers};
use crate::ir::{Module, Value};
use crate::kernels::{Platform, Proposal};
use crate::ops::{self, Limit};
use crate::schema::Code;
use crate::tensor::DType;
use activations::Activations;
use anyhow::Result;
use parameters::Parameters;
use rustc_hash::{FxHashMap, FxHashSet};
use weights::Weights;

/// The ops that a plan quantizes.
#[derive(Clone, Copy)]
enum Scope<'a> {
    All,
    /// For a trial of these. The inputs and outputs then stay float, since no choice of ops changes their rounding.
    Only(&'a Places),
}

pub struct Chooser<'a> {
    pub module: &'a Module,
    ranges: &'a Ranges,
    precisions: &'a Precisions,
    settings: &'a Settings,
    platform: &'a Platform,
    /// The dtype of the integers that graphs and variables pass on. Trained ranges are int8 in a float mode too.
    dtype: DType,
    /// How often each graph is named by an op or an entry.
    caller_counts: Vec<usize>,
    /// The floats that decide when a loop ends.
    steering: FxHashSet<Located>,
    /// The floats that hold integers.
    exact: FxHashSet<Located>,
    variables: FxHashMap<variables::Name, Parameters>,

    /// The ops that run on integers.
    integer_ops: Places,
    /// The ops that were to run on integers, but have no kernel on any platform or no range.
    without_kernel: Vec<Place>,
    /// Those that only this platform has no integer kernel for.
    refused_by_platform: Vec<Place>,
}

impl<'a> Chooser<'a> {
    pub fn new(draft: &'a Draft, settings: &'a Settings, platform: &'a Platform) -> Result<Self> {
        let module = &draft.module;
        let mut chooser = Chooser {
            module,
            ranges: &draft.ranges,
            precisions: &draft.precisions,
            settings,
            platform,
            dtype: settings.activations().unwrap_or(DType::I8),
            caller_counts: calls::caller_counts(module),
            steering: steering::steering_values(module),
            exact: whole_numbers::exact_values(module, settings),
            variables: FxHashMap::default(),
            integer_ops: Places::default(),
            without_kernel: Vec::new(),
            refused_by_platform: Vec::new(),
        };
        chooser.variables = chooser.stored_variables();
        chooser.find_integer_ops();
        chooser.check_integer_only()?;
        chooser.ask_platform()?;
        Ok(chooser)
    }

    pub fn plan(&self) -> Result<Plan> {
        self.plan_within(Scope::All, &self.integer_ops)
    }

    /// The plan in which all but `ops` stay as they are. A trained range is part of what the model computes, and holds too.
    pub fn plan_only(&self, ops: &Places) -> Result<Plan> {
        let counts = |place: &&Place| {
            ops.contains(place) || is_trained_range(OpSite::at(self.module, **place).op)
        };
        let integer_ops = self.integer_ops.iter().filter(counts).copied().collect();
        self.plan_within(Scope::Only(ops), &integer_ops)
    }

    fn plan_within(&self, scope: Scope, integer_ops: &Places) -> Result<Plan> {
        let mut callee_ports = self.callee_ports(integer_ops);
        let mut plan = Plan::default();
        for index in 0..self.module.graphs.len() {
            let ports = callee_ports.remove(&index).unwrap_or_default();
            plan.graphs
                .push(self.graph_plan(index, scope, integer_ops, &ports)?);
        }
        Ok(plan)
    }

    fn graph_plan(
        &self,
        index: usize,
        scope: Scope,
        integer_ops: &Places,
        ports: &calls::Ports,
    ) -> Result<GraphPlan> {
        let is_entry = self.module.entries.iter().any(|entry| entry.graph == index);
        let has_interface = is_entry && matches!(scope, Scope::All);
        let asked =
            |dtype: Option<DType>| dtype.filter(|&dtype| has_interface && dtype != DType::F32);

        // A tensor that passes from one dtype to the other is converted, so neither side's parameters bind the other's.
        let other_dtype = if self.dtype == DType::I8 {
            DType::I16
        } else {
            DType::I8
        };
        let mut usual = Activations::new(self, index, self.dtype, integer_ops, ports);
        let mut other =
            Activations::new(self, index, other_dtype, integer_ops, &Default::default());
        let mut weights = Weights::new(self);
        let inputs = usual.inputs(ports, asked(self.settings.input_type))?;

        let mut ops = FxHashMap::default();
        for site in sites_in(self.module, index) {
            let setter = StateSetter::of(site.graph, site.op);
            let is_integer = integer_ops.contains(&site.place());
            let plan = match scope {
                _ if setter.is_some_and(|own| integer_ops.contains(&(index, own.lstm))) => {
                    Some(OpPlan::integer(self.dtype, Form::Absorbed))
                }
                _ if is_integer && self.dtype_of(site) == self.dtype => Some(usual.plan_op(site)?),
                _ if is_integer => Some(other.plan_op(site)?),
                Scope::Only(ops) if !ops.contains(&site.place()) => None,
                _ => weights.plan_op(site),
            };
            ops.extend(plan.map(|plan| (site.id, plan)));
        }

        let outputs = usual.outputs(ports, asked(self.settings.output_type))?;
        Ok(GraphPlan {
            inputs,
            ops,
            outputs,
        })
    }

    fn mode_of(&self, site: OpSite) -> OpMode {
        self.precisions.of(site.place())
    }

    /// The dtype of the op's activations, if it runs on integers.
    fn dtype_of(&self, site: OpSite) -> DType {
        let own = self.precisions.activations(site.place());
        own.filter(|_| !is_trained_range(site.op))
            .unwrap_or(self.dtype)
    }

    fn range(&self, index: usize, value: Value) -> Option<Range> {
        self.ranges.get(index, &self.module.graphs[index], value)
    }

    fn find_integer_ops(&mut self) {
        for site in sites(self.module) {
            if is_trained_range(site.op) && self.dtype == DType::I8 {
                self.integer_ops.insert(site.place());
            } else if self.is_meant_for_integers(site) {
                self.add_candidate(site);
            }
        }
    }

    fn is_meant_for_integers(&self, site: OpSite) -> bool {
        self.precisions.activations(site.place()).is_some()
            && site.op.tensors().any(|value| site.is_float(value))
            && StateSetter::of(site.graph, site.op).is_none()
            && !matches!(site.op.code, Code::Custom | Code::Dequantize)
            && !self.looks_up_floats(site)
    }

    fn add_candidate(&mut self, site: OpSite) {
        let can_run = self.can_run_on_integers(site);
        if can_run {
            self.integer_ops.insert(site.place());
        }
        if !can_run || self.still_passes_floats(site) {
            self.without_kernel.push(site.place());
        }
    }

    /// An integer GATHER holds its table as the activations are, with one scale. Where that would erase rows, double a large
    /// table or make a second copy of a layer's weights, the lookup gives floats.
    fn looks_up_floats(&self, site: OpSite) -> bool {
        let harms_table = || match self.dtype_of(site) {
            DType::I16 => tables::is_large(site),
            _ => tables::one_scale_erases_rows(site.graph, site.op),
        };
        !self.settings.integer_only
            && (tables::tied_layer(site, self.settings).is_some() || harms_table())
    }

    /// Leaves in float the ops that the platform does not run with the types that they would get. That changes their
    /// neighbours' parameters, so it asks again until none is refused.
    fn ask_platform(&mut self) -> Result<()> {
        // With no float to fall back on, the refusal is left to the check of the whole model, which words it best.
        while self.platform.is_restricted()
            && !self.settings.integer_only
            && !self.integer_ops.is_empty()
        {
            let plan = self.plan()?;
            let is_refused = |site: &OpSite| {
                plan.op(site.place())
                    .is_some_and(|own| self.is_refused(*site, own))
            };
            let refused: Vec<_> = sites(self.module)
                .filter(is_refused)
                .map(|site| site.place())
                .collect();
            if refused.is_empty() {
                break;
            }
            for place in &refused {
                self.integer_ops.remove(place);
            }
            self.refused_by_platform.extend(refused);
        }
        Ok(())
    }

    fn is_refused(&self, site: OpSite, plan: &OpPlan) -> bool {
        if !matches!(plan.precision, Precision::Integer(_))
            || !matches!(plan.form, Form::Same | Form::Lstm)
        {
            return false;
        }
        match proposal(site, plan).kernel(self.platform) {
            Ok(_) => false,
            // The rewrites for a platform mend these on the integers themselves.
            Err(Limit::Rescaling) => false,
            Err(Limit::Quantized(_)) => site.op.code != Code::Gather,
            Err(_) => !ops::only_moves(site.op.code),
        }
    }
}

/// The op with the types that `plan` gives it.
fn proposal(site: OpSite, plan: &OpPlan) -> Proposal {
    let mut proposal = Proposal::of(site.graph, site.op);
    for (fact, operand) in proposal.operands.iter_mut().zip(&plan.operands) {
        if let (Some(fact), Some(storage)) = (fact, operand.storage()) {
            *fact = storage.fact_of(fact);
        }
    }
    for (ty, storage) in proposal.results.iter_mut().zip(&plan.results) {
        if let Some(storage) = storage {
            *ty = storage.type_of(ty);
        }
    }
    proposal
}
