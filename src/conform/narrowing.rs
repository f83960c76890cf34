//! Decides where a wide number may be computed in a narrower type.
//!
//! The runtime has no float64 arithmetic, and devices have next to none in int64. [`narrow`] runs on the ideal ops and
//! narrows those for which it can prove that this is harmless, or computes them exactly in integers.
//! Whatever else has to be narrowed, there or later in
//! `conform`, is recorded as a [`Loss`]. [`settle_narrowing`] then refuses the model, unless the user has accepted losses.

mod estimate;
mod fixed_point;
mod float64;
mod int64;
mod integers;
mod interval;
mod ranges;

use super::Findings;
use crate::diagnostic::{Diagnostic, diagnostic};
use crate::error::ErrorKind;
use crate::ir::{Graph, Module, Origin};
use crate::kernels::Platform;
use crate::ops::{Effects, Purity};
use crate::tensor::DType;
use anyhow::Result;
use interval::Interval;
use rustc_hash::FxHashSet;

/// Losses beyond these are counted, not spelled out.
const SHOWN: usize = 8;

/// What becomes of a node whose result may change in a narrower type.
#[derive(Clone, Copy, PartialEq)]
pub enum Narrowing {
    Refuse,
    /// Refuses too, but marks the node so that the next attempt makes it a Flex op.
    LeaveToFlex,
    Allow,
}

/// A node that is computed in a narrower type, in which its result may differ.
pub(super) struct Loss {
    pub origin: Origin,
    /// Completes a sentence that starts with the node.
    pub reason: String,
}

/// Returns whether the module has changed.
pub fn narrow(
    module: &mut Module,
    platform: &Platform,
    findings: &mut Findings,
    diagnostics: &mut Vec<Diagnostic>,
) -> bool {
    findings.losses.clear();
    if !has_wide_values(module) {
        return false;
    }
    let mut has_changed = narrow_harmless(module, Interval::of_dtype(DType::I64));
    if int64::is_due(module, platform) {
        narrow_int64(module, platform, findings, diagnostics);
        has_changed = true;
    }
    has_changed
}

fn has_wide_values(module: &Module) -> bool {
    module.graphs.iter().any(|graph| {
        let mut values = graph
            .ops()
            .flat_map(|op| op.inputs.iter().chain(&op.outputs));
        values.any(|&value| matches!(graph.dtype(value), DType::I64 | DType::F64))
    })
}

/// Returns whether the module has changed. `stored_int64` bounds its int64 inputs and variables.
fn narrow_harmless(module: &mut Module, stored_int64: Interval) -> bool {
    let effects = Effects::of(module);
    let mut has_changed = false;
    for rewrite in [
        integers::simplify,
        float64::narrow_harmless,
        fixed_point::compute_exactly,
    ] {
        let ranges = ranges::analyze(module, stored_int64);
        for (graph, ranges) in module.graphs.iter_mut().zip(&ranges) {
            if rewrite(graph, ranges) {
                erase_unused(graph, &effects);
                has_changed = true;
            }
        }
    }
    has_changed
}

/// A wide op that a rewrite has bypassed must not count as a loss.
fn erase_unused(graph: &mut Graph, effects: &Effects) {
    let ids: Vec<_> = graph.op_ids().collect();
    for id in ids.into_iter().rev() {
        if graph.is_unused(id) && effects.purity(graph.op(id)) == Purity::Pure {
            graph.erase(id);
        }
    }
}

fn narrow_int64(
    module: &mut Module,
    platform: &Platform,
    findings: &mut Findings,
    diagnostics: &mut Vec<Diagnostic>,
) {
    narrow_harmless(module, Interval::INT32);
    diagnostics.push(diagnostic!(
        Narrowing,
        "{}",
        int64::notice(module, platform)
    ));
    let ranges = ranges::analyze(module, Interval::INT32);
    for (graph, ranges) in module.graphs.iter_mut().zip(&ranges) {
        findings
            .losses
            .extend(int64::overflows(graph, ranges, platform));
        int64::narrow_graph(graph);
    }
}

/// Turns the losses into warnings if they are allowed, and into a refusal if not.
pub fn settle_narrowing(
    findings: &mut Findings,
    narrowing: Narrowing,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<()> {
    let mut losses = std::mem::take(&mut findings.losses);
    let mut seen = FxHashSet::default();
    losses.retain(|loss| seen.insert(loss.origin.clone()));
    let warnings = losses.iter().map(|loss| {
        diagnostic!(Narrowing, "{} {}", loss.origin, loss.reason).about(loss.origin.path())
    });
    if losses.is_empty() || narrowing == Narrowing::Allow {
        diagnostics.extend(warnings);
        return Ok(());
    }

    if narrowing == Narrowing::LeaveToFlex {
        findings
            .refused
            .extend(losses.iter().map(|loss| loss.origin.clone()));
    }
    let mut lines: Vec<_> = warnings
        .take(SHOWN)
        .map(|warning| warning.message)
        .collect();
    if losses.len() > SHOWN {
        lines.push(format!("and {} more nodes", losses.len() - SHOWN));
    }
    let problem = diagnostic!(
        Narrowing,
        "fewer bits may change the model's results\n{}",
        lines.join("\n")
    );
    let remedy = "export the model with narrower types, or pass --allow-narrowing if its values are small enough for them";
    Err(problem.remedy(remedy).error(ErrorKind::Unsupported).into())
}
