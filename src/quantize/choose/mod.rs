//! Turns ranges into a [`Plan`].
//!
//! First it finds the ops that can run on integers: those that have a kernel on the platform, ranges for their tensors,
//! and no reason to stay exact. A plan for any subset of them then comes from one pass over each graph: `activations` gives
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

use super::observe::{Range, Ranges};
use super::plan::{Form, GraphPlan, OpPlan, Plan, Precision};
use super::sites::{
    Located, OpSite, Place, Places, StateSetter, is_trained_range, sites, sites_in,
};
use super::{Context, Settings, whole_numbers};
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

/// The types in which an app passes its floats.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    AsAsked,
    Float,
}

pub struct Chooser<'a> {
    pub module: &'a Module,
    ranges: &'a Ranges,
    settings: &'a Settings,
    platform: &'a Platform,
    /// The dtype of the activations that are integers. Trained ranges are int8 in a float mode too.
    dtype: DType,
    /// How often each graph is named by an op or an entry.
    caller_counts: Vec<usize>,
    /// The floats that decide when a loop ends.
    steering: FxHashSet<Located>,
    /// The floats that hold integers.
    exact: FxHashSet<Located>,
    variables: FxHashMap<variables::Name, Parameters>,

    /// The ops that run on integers, unless accuracy has to be repaired.
    pub integer_ops: Places,
    /// The ops that were to run on integers, but have no kernel on any platform or no range.
    without_kernel: Vec<Place>,
    /// Those that only this platform has no integer kernel for.
    refused_by_platform: Vec<Place>,
}

impl<'a> Chooser<'a> {
    pub fn new(module: &'a Module, ranges: &'a Ranges, cx: &Context<'a>) -> Result<Chooser<'a>> {
        let mut chooser = Chooser {
            module,
            ranges,
            settings: cx.settings,
            platform: cx.platform,
            dtype: cx.settings.activations().unwrap_or(DType::I8),
            caller_counts: calls::caller_counts(module),
            steering: steering::steering_values(module),
            exact: whole_numbers::exact_values(module, cx.settings),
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

    /// The plan in which every op that can runs on integers.
    pub fn first_plan(&self) -> Result<Plan> {
        self.plan(&self.integer_ops)
    }

    /// The plan in which just `integer_ops` run on integers.
    pub fn plan(&self, integer_ops: &Places) -> Result<Plan> {
        self.plan_with(integer_ops, Interface::AsAsked)
    }

    pub fn plan_with(&self, integer_ops: &Places, interface: Interface) -> Result<Plan> {
        let mut callee_ports = self.callee_ports(integer_ops);
        let mut plan = Plan::default();
        for index in 0..self.module.graphs.len() {
            let ports = callee_ports.remove(&index).unwrap_or_default();
            plan.graphs
                .push(self.graph_plan(index, integer_ops, &ports, interface)?);
        }
        Ok(plan)
    }

    fn graph_plan(
        &self,
        index: usize,
        integer_ops: &Places,
        ports: &calls::Ports,
        interface: Interface,
    ) -> Result<GraphPlan> {
        let is_entry = self.module.entries.iter().any(|entry| entry.graph == index);
        let asked = |dtype: Option<DType>| {
            dtype
                .filter(|&dtype| is_entry && interface == Interface::AsAsked && dtype != DType::F32)
        };
        let mut activations = Activations::new(self, index, integer_ops, ports);
        let mut weights = Weights::new(self);
        let inputs = activations.inputs(ports, asked(self.settings.input_type))?;

        let mut ops = FxHashMap::default();
        for site in sites_in(self.module, index) {
            let setter = StateSetter::of(site.graph, site.op);
            let plan = if setter.is_some_and(|setter| integer_ops.contains(&(index, setter.lstm))) {
                Some(self.integer_plan(Form::Absorbed))
            } else if integer_ops.contains(&site.place()) {
                Some(activations.plan_op(site)?)
            } else {
                weights.plan_op(site)
            };
            if let Some(plan) = plan {
                ops.insert(site.id, plan);
            }
        }

        let outputs = activations.outputs(ports, asked(self.settings.output_type))?;
        Ok(GraphPlan {
            inputs,
            ops,
            outputs,
        })
    }

    /// The start of an integer op's plan, with no operands or results yet.
    fn integer_plan(&self, form: Form) -> OpPlan {
        OpPlan {
            precision: Precision::Integer(self.dtype),
            form,
            operands: Vec::new(),
            results: Vec::new(),
        }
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
        self.settings.activations().is_some()
            && site.op.tensors().any(|value| site.is_float(value))
            && StateSetter::of(site.graph, site.op).is_none()
            && !matches!(site.op.code, Code::Custom | Code::Dequantize)
            && !self.settings.keeps_float(site.op)
            && !self.needs_scale_per_row(site)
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

    /// GATHER has one scale for a table. Where that would erase rows, the lookup gives floats.
    fn needs_scale_per_row(&self, site: OpSite) -> bool {
        self.dtype == DType::I8
            && !self.settings.integer_only
            && tables::one_scale_erases_rows(site.graph, site.op)
    }

    /// Leaves in float the ops that the platform does not run with the types that they would get. That changes their
    /// neighbours' parameters, so it asks again until none is refused.
    fn ask_platform(&mut self) -> Result<()> {
        // With no float to fall back on, the refusal is left to the check of the whole model, which words it best.
        while self.platform.is_restricted()
            && !self.settings.integer_only
            && !self.integer_ops.is_empty()
        {
            let plan = self.first_plan()?;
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
