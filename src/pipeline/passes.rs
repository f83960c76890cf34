//! The passes between a front end and the writer, in order.

use super::platform::{floats_after_quantizing, floats_before_quantizing};
use super::sequel::Rest;
use super::{Job, Stage};
use crate::conform::{self, Floats};
use crate::diagnostic::diagnostic;
use crate::error::{error, listed};
use crate::ir::Module;
use crate::kernels::Platform;
use crate::progress::Phase;
use crate::tensor::DType;
use crate::{memory, metadata, ops, quantize, tflite};
use anyhow::{Context, Result};

struct Pass {
    /// What timings, dumps and file tests call it.
    name: &'static str,
    /// The stage that it is a part of.
    stage: Stage,
    run: fn(&mut Module, &mut Job) -> Result<()>,
}

/// `passes![Stage: [function, ...], ...]`
macro_rules! passes {
    ($($stage:ident: [$($function:ident),* $(,)?]),* $(,)?) => {
        &[$($(Pass { name: stringify!($function), stage: Stage::$stage, run: $function }),*),*]
    };
}

const PASSES: &[Pass] = passes![
    Optimize: [unroll, simplify, narrow, nest_loops],
    Conform: [
        pick_dtypes,
        expand,
        guard_empty,
        tidy,
        restrict,
        finish,
        check_floats,
        quantize,
        guard_corners,
        restrict_quantized,
        float_count,
        check_limits,
        guard_quirks,
        store_sparse,
        pick_sizes,
        shrink_arena,
        strip_names,
    ],
];

/// Where a conversion stops.
#[derive(Clone, Copy)]
pub enum Until<'a> {
    EndOf(Stage),
    Pass(&'a str),
}

impl Until<'_> {
    pub const END: Until<'static> = Until::EndOf(Stage::Conform);

    fn passes(self) -> Result<&'static [Pass]> {
        let count = match self {
            Until::EndOf(stage) => PASSES
                .iter()
                .take_while(|pass| pass.stage as u8 <= stage as u8)
                .count(),
            Until::Pass(name) => position(name)? + 1,
        };
        Ok(&PASSES[..count])
    }
}

pub fn pass_names() -> impl Iterator<Item = &'static str> {
    PASSES.iter().map(|pass| pass.name)
}

fn position(name: &str) -> Result<usize> {
    let position = pass_names().position(|own| own == name);
    position.ok_or_else(|| {
        error!(
            InvalidOptions,
            "there is no pass '{name}'; there are {}",
            listed(pass_names())
        )
    })
}

pub(super) fn run_until(module: &mut Module, job: &mut Job, until: Until) -> Result<()> {
    let passes = until.passes()?;
    for (done, pass) in passes.iter().enumerate() {
        job.monitor
            .report(Phase::Converting, done, Some(passes.len()))?;
        pass.run_and_verify(module, job)?;
        job.timings.lap(pass.name);
    }
    ops::verify(module)?;
    job.timings.lap("verify");

    if let Some(rewrite) = job.optimizer.steps.last() {
        job.diagnostics.push(diagnostic!(
            RewriteLimit,
            "the last rewrite within the limit was {rewrite}"
        ));
    }
    Ok(())
}

/// Runs one pass alone.
#[cfg(test)]
pub fn run_named(name: &str, module: &mut Module, job: &mut Job) -> Result<()> {
    PASSES[position(name)?].run_and_verify(module, job)
}

impl Pass {
    /// A release build verifies only the last module.
    fn run_and_verify(&self, module: &mut Module, job: &mut Job) -> Result<()> {
        (self.run)(module, job)?;
        crate::budget::check()?;
        if cfg!(debug_assertions) {
            ops::verify(module).with_context(|| format!("after the pass {}", self.name))?;
        }
        Ok(())
    }
}

/// Spells out the loops for a platform that has none.
fn unroll(module: &mut Module, job: &mut Job) -> Result<()> {
    if !job.platform.has_loops() {
        conform::unroll(module);
    }
    Ok(())
}

fn simplify(module: &mut Module, job: &mut Job) -> Result<()> {
    job.optimizer.optimize(module);
    Ok(())
}

/// Computes wide numbers in narrower types, and simplifies the casts that this leaves.
fn narrow(module: &mut Module, job: &mut Job) -> Result<()> {
    if conform::narrow(
        module,
        &job.platform,
        &mut job.findings,
        &mut job.diagnostics,
    ) {
        job.optimizer.optimize(module);
    }
    Ok(())
}

/// It hides loops from the rewrites, so it is the last of them.
fn nest_loops(module: &mut Module, job: &mut Job) -> Result<()> {
    if !job.platform.is_restricted() {
        job.optimizer.nest_long_loops(module);
    }
    Ok(())
}

/// The platform as it judges ops that are yet to be quantized.
fn before_quantizing(job: &Job) -> (Platform, Floats) {
    let floats = floats_before_quantizing(&job.quantization);
    (
        Platform {
            awaits_integers: floats == Floats::MustBeQuantized,
            ..job.platform
        },
        floats,
    )
}

/// Where the runtime lacks a dtype, picks a stand-in that the platform has too.
fn pick_dtypes(module: &mut Module, job: &mut Job) -> Result<()> {
    let (platform, floats) = before_quantizing(job);
    conform::restrict_ideal_ops(module, &platform, floats, &mut job.diagnostics);
    Ok(())
}

/// Rewrites every op that the newest runtime does not run.
fn expand(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::conform(module, &mut job.findings)
}

/// It follows `expand`, which makes more of the ops that need a guard.
fn guard_empty(module: &mut Module, job: &mut Job) -> Result<()> {
    let will_be_integers = job.quantization.activations().is_some();
    if conform::guard_empty_operands(module, &job.platform, will_be_integers)? {
        conform::conform(module, &mut job.findings)?;
    }
    Ok(())
}

fn tidy(module: &mut Module, job: &mut Job) -> Result<()> {
    job.optimizer.tidy(module);
    Ok(())
}

/// Rewrites what the platform lacks. No rewrite may follow, since it would fuse the pieces back.
fn restrict(module: &mut Module, job: &mut Job) -> Result<()> {
    let (platform, floats) = before_quantizing(job);
    conform::restrict(module, &platform, floats, &mut job.diagnostics);
    Ok(())
}

fn finish(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::finish(module, &job.platform)
}

/// Refuses what quantizing cannot mend, before any time is spent on samples.
fn check_floats(module: &mut Module, job: &mut Job) -> Result<()> {
    let (platform, floats) = before_quantizing(job);
    if platform.awaits_integers {
        platform.check(module, |op| !floats.defers(op))?;
    }
    conform::settle_narrowing(
        &mut job.findings,
        job.options.narrowing(),
        &mut job.diagnostics,
    )
}

fn quantize(module: &mut Module, job: &mut Job) -> Result<()> {
    let samples = job.options.calibration.as_ref();
    let samples = samples.map(|own| own.source(module, job.options, &mut job.diagnostics));
    let samples = samples.transpose()?;
    let context = quantize::Context {
        settings: &job.quantization,
        platform: &job.platform,
        samples: samples.as_ref(),
        monitor: &job.monitor,
        sequel: &Rest {
            platform: &job.platform,
            settings: &job.quantization,
            is_sparse: job.options.sparse,
        },
    };
    job.quantized = quantize::quantize(module, &context, &mut job.diagnostics)?;
    Ok(())
}

/// It follows the quantizer, which would round its constants.
fn guard_corners(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::guard_corners(module, &mut job.findings)
}

/// Rewrites what the platform lacks of a quantized file, and the ops that were left whole for the quantizer.
fn restrict_quantized(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::restrict(
        module,
        &job.platform,
        floats_after_quantizing(&job.quantization),
        &mut job.diagnostics,
    );
    Ok(())
}

fn check_limits(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::check(module)?;
    job.platform.check(module, |_| true)?;
    job.diagnostics.extend(job.platform.caveats(module));
    Ok(())
}

/// Whether an op is exposed to a quirk depends on its neighbours, so this comes last. It asks the platform about its own ops.
fn guard_quirks(module: &mut Module, job: &mut Job) -> Result<()> {
    conform::separate_factors(module, &job.platform)?;
    conform::defer_preparation(module, &job.platform)?;
    conform::guard_shared_memory(module, &job.platform)
}

/// No other pass knows sparse constants.
fn store_sparse(module: &mut Module, job: &mut Job) -> Result<()> {
    if !job.options.sparse {
        return Ok(());
    }
    let dtypes = tflite::mark_sparse(module);
    if dtypes.is_empty() {
        let idle = diagnostic!(
            NoEffect,
            "--sparse: no weights have enough zeros to take less room"
        );
        job.diagnostics.push(idle);
    }
    if dtypes.contains(&DType::I8) {
        let slow = diagnostic!(
            SlowKernel,
            "XNNPACK leaves layers with sparse int8 weights to the slower built-in kernels"
        );
        job.diagnostics.push(slow);
    }
    Ok(())
}

fn float_count(module: &mut Module, job: &mut Job) -> Result<()> {
    let Some(described) = &job.options.metadata else {
        return Ok(());
    };
    metadata::count_in_floats(module, &metadata::Request::read(described)?)
}

fn pick_sizes(module: &mut Module, _: &mut Job) -> Result<()> {
    conform::pick_starting_sizes(module);
    Ok(())
}

/// No op may change after this, since the plan holds only for the ops as they are.
fn shrink_arena(module: &mut Module, job: &mut Job) -> Result<()> {
    let Some(goal) = job.options.arena_goal() else {
        return Ok(());
    };
    let platform = &job.platform;
    memory::shrink(module, goal, &|module| {
        conform::guard_shared_memory(module, platform)?;
        platform.check(module, |_| true)
    })
}

fn strip_names(module: &mut Module, job: &mut Job) -> Result<()> {
    module.omits_names = job.options.strip_names;
    Ok(())
}
