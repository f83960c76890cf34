//! All that the passes of one conversion share.

use super::{Options, platform};
use crate::conform::Findings;
use crate::diagnostic::Diagnostic;
use crate::error::error;
use crate::ir::Module;
use crate::kernels::{Platform, Target};
use crate::optimize::{Optimizer, Steps};
use crate::progress::Monitor;
use crate::quantize::{self};
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

pub struct Job<'a> {
    pub options: &'a Options,
    pub platform: Platform,
    /// The options' settings for the quantizer, adapted to the platform.
    pub quantization: quantize::Settings,
    /// It holds the budget of rewrites.
    pub optimizer: Optimizer,

    pub monitor: Monitor,

    pub diagnostics: Vec<Diagnostic>,
    pub findings: Findings,
    pub quantized: quantize::Findings,
    pub timings: Timings,
}

/// What a job has made.
pub struct Outcome {
    pub module: Module,
    pub diagnostics: Vec<Diagnostic>,
    pub quantized: quantize::Findings,
    pub timings: Timings,
}

impl<'a> Job<'a> {
    pub fn new(options: &'a Options) -> Result<Job<'a>> {
        let timings = Timings {
            since: Instant::now(),
            laps: Vec::new(),
        };
        let platform = platform::platform_of(options)?;
        ensure!(
            options.arena_goal().is_none() || options.target == Some(Target::Micro),
            error!(
                InvalidOptions,
                "--minimize-arena and --max-arena are for TFLite Micro\npass --target micro too"
            )
        );
        let quantization = platform::quantization_for(options, &platform)?;
        Ok(Job {
            options,
            platform,
            optimizer: Optimizer {
                steps: Steps::new(options.max_rewrites),
                rounding: platform::rounding(&quantization),
            },
            quantization,
            monitor: options.monitor(),
            diagnostics: Vec::new(),
            findings: Findings::default(),
            quantized: Default::default(),

            timings,
        })
    }

    pub(super) fn finish(self, module: Module) -> Outcome {
        Outcome {
            module,
            diagnostics: self.diagnostics,
            quantized: self.quantized,

            timings: self.timings,
        }
    }
}

/// How long each step took, in order.
pub struct Timings {
    since: Instant,
    pub laps: Vec<(&'static str, Duration)>,
}

impl Timings {
    /// Gives the time since the last lap to `step`.
    pub fn lap(&mut self, step: &'static str) {
        let start = std::mem::replace(&mut self.since, Instant::now());
        self.laps.push((step, self.since - start));
    }
}
