//! The samples' runs, which all stand at the same op.
//!
//! An image model's first layers have large tensors with many rows, and its last ones small tensors with few. So the runs
//! start with as many samples as the memory holds, and more catch up as the tensors shrink.

use super::simulation::Simulation;
use crate::eval::{Evaluator, Run, ignore};
use crate::ir::{Graph, OpId};
use crate::quantize::observe::{CHECKED_ONE_IN, Held, Notes, Sample};
use crate::quantize::plan::Plan;
use crate::quantize::sites::{OpSite, sites_in};
use anyhow::Result;
use rayon::prelude::*;

const MOST_BYTES: usize = 128 << 20;
/// A run has a slot of about this size for each value of its graph.
const SLOT_BYTES: usize = 96;

/// One sample, run both ways.
pub struct Lane<'e> {
    pub float: Run<'e>,
    pub rounded: Run<'e>,
    /// Whether it only checks what is fitted to the others.
    pub is_check: bool,
}

pub struct Lanes<'e> {
    evaluator: &'e Evaluator<'e>,
    sites: Vec<OpSite<'e>>,
    /// By op: how many lanes the memory holds from there on.
    capacities: Vec<usize>,
    /// Each with whether it is a check. The first ones are in `lanes`.
    samples: Vec<(&'e Sample, bool)>,
    pub lanes: Vec<Lane<'e>>,
    /// The position of the op that runs next.
    next: usize,
}

impl<'e> Lanes<'e> {
    /// For `count` of the samples of the graph `index`.
    pub fn new(
        evaluator: &'e Evaluator,
        index: usize,
        held: &'e Held,
        count: usize,
        notes: &Notes,
    ) -> Self {
        let mut checked = held.checked().iter();
        let mut fitted = held.fitted().iter();
        let next_sample = |position: usize| {
            let is_check = (position + 1).is_multiple_of(CHECKED_ONE_IN);
            let samples = if is_check { &mut checked } else { &mut fitted };
            Some((samples.next()?, is_check))
        };
        let module = evaluator.module();
        Lanes {
            evaluator,
            sites: sites_in(module, index).collect(),
            capacities: capacities(index, &module.graphs[index], notes),
            samples: (0..count).filter_map(next_sample).collect(),
            lanes: Vec::new(),
            next: 0,
        }
    }

    /// Runs all ops before `id`.
    pub fn advance_to(&mut self, id: OpId, plan: &Plan) -> Result<()> {
        let ahead = self.sites[self.next..]
            .iter()
            .take_while(|site| site.id != id);
        let end = self.next + ahead.count();
        let mut lanes = std::mem::take(&mut self.lanes);
        self.run(&mut lanes, &self.sites[self.next..end], plan)?;
        self.next = end;

        // Catching up reads all weights again, so it waits until it brings many.
        let capacity = self.capacities[end].min(self.samples.len());
        let is_worth_it = capacity >= 2 * lanes.len() || capacity == self.samples.len();
        let newcomers =
            &self.samples[lanes.len()..if is_worth_it { capacity } else { lanes.len() }];
        for group in newcomers.chunks(self.capacities[0]) {
            let mut started = group
                .iter()
                .map(|&own| self.start(own))
                .collect::<Result<Vec<_>>>()?;
            self.run(&mut started, &self.sites[..end], plan)?;
            lanes.extend(started);
        }
        self.lanes = lanes;
        Ok(())
    }

    fn start(&self, (sample, is_check): (&Sample, bool)) -> Result<Lane<'e>> {
        let float = sample.start(self.evaluator, &mut ignore)?;
        Ok(Lane {
            rounded: float.clone(),
            float,
            is_check,
        })
    }

    fn run(&self, lanes: &mut [Lane], sites: &[OpSite], plan: &Plan) -> Result<()> {
        if lanes.is_empty() {
            return Ok(());
        }
        for &site in sites {
            let simulation = Simulation::of(site, plan, self.evaluator);
            lanes.par_iter_mut().try_for_each(|lane| {
                simulation.step_in_float(&mut lane.float)?;
                simulation.step_rounded(&mut lane.rounded)
            })?;
        }
        Ok(())
    }
}

/// By op: how many lanes fit the memory, there and at every later layer. There are always enough to include a check.
fn capacities(index: usize, graph: &Graph, notes: &Notes) -> Vec<usize> {
    let mut reads_to_come = vec![0; graph.value_capacity()];
    let mut live = 0;
    let mut lives = Vec::new();
    for op in graph.ops() {
        lives.push(live);
        for &result in &op.outputs {
            reads_to_come[result.index()] = graph.users(result).len();
            live += notes.size(index, graph, result);
        }
        for &operand in &op.inputs {
            if reads_to_come[operand.index()] == 1 {
                live -= notes.size(index, graph, operand);
            }
            reads_to_come[operand.index()] = reads_to_come[operand.index()].saturating_sub(1);
        }
    }

    let slot_bytes = SLOT_BYTES * graph.value_capacity();
    let mut peak = 0;
    let capacity = |&live: &usize| {
        peak = live.max(peak);
        (MOST_BYTES / (2 * (peak * size_of::<f32>() + slot_bytes))).max(CHECKED_ONE_IN)
    };
    let mut capacities: Vec<_> = lives.iter().rev().map(capacity).collect();
    capacities.reverse();
    capacities
}
