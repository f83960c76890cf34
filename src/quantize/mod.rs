//! Stores weights, and perhaps activations, in fewer bits. It works on the graph that will really run, in four steps:
//!
//! 1. `prepare` makes float rewrites that help.
//! 2. `observe` learns each tensor's range from samples, from training and from the user.
//! 3. `choose` turns that into a [`Plan`]: a precision for each op, among those that `kernels` allows, and a scale for each
//!    tensor. A plan is a plain value, so `repair` can try many.
//! 4. `apply` builds the module that a plan describes, and decides nothing.
//!
//! An op gets an integer form by a line in `kernels/integer.rs`. If its kernel fails on some ranges, `choose/domain.rs`
//! says which. `CONTRIBUTING.md` lists the other places for a kernel's habits.

mod apply;
mod choose;
mod measure;
mod observe;
mod plan;
mod prepare;
mod repair;
mod scales;
mod settings;
mod sites;
mod sums;
mod whole_numbers;

pub use measure::Accuracy;
pub use settings::{Quantize, Settings};

use crate::data::{Feedback, SampleSource};
use crate::diagnostic::Diagnostic;
use crate::eval::Runtime;
use crate::ir::Module;
use crate::kernels::Platform;
use crate::progress::Monitor;
use anyhow::Result;
use choose::Chooser;
use measure::Meter;

/// All that the quantizer needs besides the module.
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub platform: &'a Platform,
    pub samples: Option<&'a SampleSource>,
    pub monitor: &'a Monitor,
}

/// Replaces `module` by its quantized form. If there are samples, it returns the accuracy on them, and fails if no plan
/// reaches the floor.
pub fn quantize(
    module: &mut Module,
    cx: &Context,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Option<Accuracy>> {
    let has_samples = cx.samples.is_some();
    cx.settings.check_consistent(has_samples)?;
    // A misspelt name is an error even where nothing is calibrated.
    Feedback::new(module, &cx.settings.feedback)?;
    diagnostics.extend(cx.settings.unmatched_patterns(module));
    if !cx.settings.would_change(module) {
        return Ok(None);
    }

    prepare::prepare(module, cx.settings, cx.platform, diagnostics)?;
    let statistics = observe::observe(module, cx, diagnostics)?;
    let chooser = Chooser::new(module, &statistics.ranges, cx)?;
    let mut plan = chooser.first_plan()?;

    let mut accuracy = None;
    if let Some(samples) = statistics.samples {
        let meter = Meter::new(module, samples, Runtime::of(cx.platform));
        accuracy = Some(repair::reach_goal(
            &mut plan,
            &chooser,
            &meter,
            cx,
            diagnostics,
        )?);
    }

    diagnostics.extend(chooser.fallback_warnings(&plan));
    *module = apply::apply(module, &plan)?.module;
    Ok(accuracy)
}

/// The plan for a module that needs no samples, as text.
#[cfg(test)]
pub fn plan_text(module: &Module, cx: &Context) -> Result<String> {
    let statistics = observe::observe(module, cx, &mut Vec::new())?;
    let chooser = Chooser::new(module, &statistics.ranges, cx)?;
    Ok(chooser.first_plan()?.text(module))
}
