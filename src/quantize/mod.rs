//! Stores weights, and perhaps activations, in fewer bits. It works on the graph that will really run.
//!
//! `prepare` makes float rewrites that help, and `observe` learns each tensor's range from samples, from training and from
//! the user. Then the [`Workshop`] makes a model for given [`Precisions`]:
//!
//! 1. `tune` balances the channels of a copy of the float module, and adjusts its ranges.
//! 2. `choose` turns that into a [`Plan`](plan::Plan): a form for each op, among those that `kernels` allows, and a scale
//!    for each tensor.
//! 3. `fit` rounds the plan's weights so that their errors cancel on the samples.
//! 4. `apply` builds the module that the plan describes, and decides nothing.
//!
//! `measure` compares the result with the float module. If it misses the goal, `search` tries other precisions.
//!
//! An op gets an integer form by a line in `kernels/integer.rs`. If its kernel fails on some ranges, `choose/domain.rs`
//! says which. `CONTRIBUTING.md` lists the other places for a kernel's habits.

mod apply;
mod choose;
mod draft;
mod fit;
mod goal;
mod measure;
mod mode;
mod observe;
mod plan;
mod precisions;
mod prepare;
mod recipe;
mod routes;
mod scales;
mod search;
mod settings;
mod sites;
mod sums;
mod tune;
mod whole_numbers;
mod workshop;

pub use measure::{Accuracy, Layer};
pub use mode::{Effort, Quantize};
pub use recipe::RecipeFile;
pub use settings::Settings;

use crate::data::{Batch, Feedback, SampleSource};
use crate::diagnostic::Diagnostic;
use crate::ir::Module;
use crate::kernels::Platform;
use crate::progress::Monitor;
use anyhow::Result;
use measure::Meter;
use precisions::Precisions;
use workshop::Workshop;

/// All that the quantizer needs besides the module.
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub platform: &'a Platform,
    pub samples: Option<&'a SampleSource>,
    pub monitor: &'a Monitor,
    pub sequel: &'a (dyn Sequel + Sync),
}

/// What the rest of the conversion does with a quantized module.
pub trait Sequel {
    /// Rewrites the ops that the platform lacks.
    fn restrict(&self, module: &mut Module);

    fn file_size(&self, module: &Module) -> Result<u64>;
}

/// What the quantizer has to tell about the module that it has made.
#[derive(Default)]
pub struct Findings {
    /// `None` without samples.
    pub accuracy: Option<Accuracy>,
    /// If the settings ask for it.
    pub recipe: Option<RecipeFile>,
    /// Likewise.
    pub samples: Vec<Batch>,
}

/// Replaces `module` by its quantized form. With samples, it fails if no plan meets the goal.
pub fn quantize(
    module: &mut Module,
    cx: &Context,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Findings> {
    let settings = cx.settings;
    settings.check_consistent(cx.samples.is_some(), cx.platform)?;
    // A misspelt name is an error even where nothing is calibrated.
    Feedback::new(module, &settings.feedback)?;
    diagnostics.extend(settings.unmatched_patterns(module));
    if !settings.would_change(module) {
        return Ok(Findings::default());
    }

    prepare::prepare(module, settings, cx.platform, diagnostics)?;
    let statistics = observe::observe(module, cx, diagnostics)?;
    let precisions = Precisions::asked(module, cx, diagnostics);
    let workshop = Workshop {
        module,
        notes: &statistics.notes,
        cx,
        has_headroom: false,
    };

    let mut findings = Findings::default();
    let product = match &statistics.samples {
        Some(samples) => {
            let meter = Meter::new(module, samples, cx);
            let (attempt, raised) = search::reach_goal(&workshop, &meter, precisions, diagnostics)?;
            findings.accuracy = Some(meter.accuracy(&attempt.product, attempt.outputs, raised)?);
            if settings.keeps_samples {
                findings.samples = samples.as_batches(module);
            }
            attempt.product
        }
        None => workshop.make_plain(&precisions, None)?,
    };

    if settings.keeps_recipe {
        let precisions = &product.draft.precisions;
        findings.recipe = Some(RecipeFile::of(
            module,
            precisions,
            settings.mode,
            settings.block_size,
        ));
    }
    diagnostics.extend(product.warnings);
    *module = product.quantized.module;
    Ok(findings)
}

/// The plan for a module that needs no samples, as text.
#[cfg(test)]
pub fn plan_text(module: &Module, cx: &Context) -> Result<String> {
    let statistics = observe::observe(module, cx, &mut Vec::new())?;
    let precisions = Precisions::asked(module, cx, &mut Vec::new());
    let draft = draft::Draft::new(module, &statistics.notes.ranges, &precisions);
    let chooser = choose::Chooser::new(&draft, cx.settings, cx.platform)?;
    Ok(chooser.plan()?.text(module))
}
