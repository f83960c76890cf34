//! Stores weights, and perhaps activations, in fewer bits. It works on the graph that will really run, in four steps:
//!
//! 1. `prepare` makes float rewrites that help.
//! 2. `observe` learns each tensor's range from samples, from training and from the user.
//! 3. `choose` turns that into a [`Plan`]: a precision for each op, among those that `kernels` allows, and a scale for each
//!    tensor. A plan is a plain value, so `repair` can try many.
//! 4. `apply` builds the module that a plan describes, and decides nothing.
//!
//! An op gets an integer form by a line in `kernels/integer.rs`. If its kernel fails on some ranges, `choose/domain.rs`
//! says which.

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

/// Returns the accuracy of a module that was calibrated.
pub fn quantize(
    module: &mut Module,
    cx: &Context,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Option<Accuracy>> {
    cx.settings.check(cx.samples.is_some())?;
    // A misspelt name is an error even where nothing is calibrated.
    Feedback::new(module, &cx.settings.feedback)?;
    diagnostics.extend(cx.settings.idle_patterns(module));
    if !cx.settings.changes(module) {
        return Ok(None);
    }

    prepare::prepare(module, cx.settings, cx.platform, diagnostics)?;
    let statistics = observe::observe(module, cx, diagnostics)?;
    let chooser = Chooser::new(module, &statistics.ranges, cx)?;
    let mut plan = chooser.plan(&chooser.integer_ops)?;

    let mut accuracy = None;
    if let Some(samples) = statistics.samples {
        let meter = Meter::new(module, samples);
        accuracy = Some(repair::reach_goal(
            &mut plan,
            &chooser,
            &meter,
            cx,
            diagnostics,
        )?);
    }

    diagnostics.extend(chooser.shortfalls(&plan));
    *module = apply::apply(module, &plan)?.module;
    Ok(accuracy)
}

/// The plan for a module that needs no samples, as text.
#[cfg(test)]
pub fn plan_text(module: &Module, cx: &Context) -> Result<String> {
    let statistics = observe::observe(module, cx, &mut Vec::new())?;
    let chooser = Chooser::new(module, &statistics.ranges, cx)?;
    Ok(chooser.plan(&chooser.integer_ops)?.text(module))
}
