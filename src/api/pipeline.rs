//! Runs the stages in order.

mod platform;

pub use platform::platform_of;

use super::source::{File, Form};
use super::{Options, Source, Stage};
use crate::conform::{Findings, Floats};
use crate::error::{Error, ErrorKind, error, kind_of, listed};
use crate::ir::Module;
use crate::target::Platform;
use crate::tf::{Located, Program, Selection, Shape};
use crate::{conform, legalize, ops, optimize, quantize};
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

/// Inlining recurses once per level of calls, up to its limit. Only the part in use takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs `work` on a stack that is large enough, and turns a panic into an error.
pub fn guarded<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, work);
        let outcome = thread
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))?
            .join();
        let outcome = outcome.unwrap_or_else(|panic| {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(error!(
                Internal,
                "internal error: {}",
                message.unwrap_or("unknown")
            ))
        });
        outcome.map_err(Error::from_internal)
    })
}

#[derive(Clone)]
pub struct Stopwatch {
    since: Instant,
    pub laps: Vec<(&'static str, Duration)>,
}

impl Stopwatch {
    pub fn lap(&mut self, stage: &'static str) {
        let start = std::mem::replace(&mut self.since, Instant::now());
        self.laps.push((stage, self.since - start));
    }
}

pub struct Outcome {
    pub stopwatch: Stopwatch,
    pub module: Module,
    pub warnings: Vec<String>,
    pub measurement: Option<quantize::Measurement>,
}

/// Runs the stages up to `last`.
pub fn run(source: &Source, options: &Options, last: Stage) -> Result<Outcome> {
    let stopwatch = Stopwatch {
        since: Instant::now(),
        laps: Vec::new(),
    };
    let platform = platform_of(options)?;
    let options = &platform::adapted(options, &platform)?;
    let job = Job {
        options,
        platform,
        last,
        findings: Findings::default(),
        stopwatch,
    };
    let mut outcome = match &source.form {
        Form::TensorFlow(located) => from_tensorflow(located, job),
        Form::Tflite(bytes) => from_file(source.read(bytes)?, job),
    }?;
    if let Some(old) = options
        .match_interface
        .as_ref()
        .filter(|_| last == Stage::Conform)
    {
        super::interface::imitate(
            &mut outcome.module,
            &Source::open(old)?.as_file(&Options::default())?.module,
        )?;
    }
    Ok(outcome)
}

struct Job<'a> {
    options: &'a Options,
    platform: Platform,
    last: Stage,
    findings: Findings,
    stopwatch: Stopwatch,
}

fn from_tensorflow(located: &Located, mut job: Job) -> Result<Outcome> {
    let options = job.options;
    let selection = Selection {
        tags: options.tags.clone(),
        signatures: options.signatures.clone(),
        inputs: options.inputs.clone(),
        outputs: options.outputs.clone(),
        shapes: options.shapes.clone(),
    };
    let mut program = Program::load(located, &selection)?;
    platform::check_signatures(
        program.signatures.iter().map(|signature| &signature.key),
        &job.platform,
    )?;
    // Lowerings do far better with fixed sizes, so those that are declared are fixed first.
    for feed in program
        .signatures
        .iter_mut()
        .flat_map(|signature| &mut signature.inputs)
    {
        let Some(Shape(sizes)) = &mut feed.shape else {
            continue;
        };
        let fixed = conform::device_sizes(
            &feed.name,
            sizes.as_deref(),
            &job.platform,
            &mut program.warnings,
        )?;
        *sizes = fixed.or(sizes.take());
    }
    job.stopwatch.lap("read");
    let mut settings = legalize::Settings {
        allow_custom_ops: options.allow_custom_ops,
        allow_flex: options.allow_flex,
        composites: !options.no_composites,
        rules: options.custom_op_rules.clone(),
        foreign_nodes: Default::default(),
    };
    loop {
        job.findings.warnings = program.warnings.clone();
        let outcome = attempt(&program, &settings, &mut job);
        // Only `conform` knows which ops cannot run, and only `legalize` can hand their nodes to Flex or the app.
        let known = settings.foreign_nodes.len();
        settings
            .foreign_nodes
            .extend(job.findings.refused.drain(..));
        if settings.foreign_nodes.len() == known
            || !(options.allow_flex || options.allow_custom_ops)
        {
            rayon::spawn(move || drop(program));
            return outcome;
        }
    }
}

fn attempt(program: &Program, settings: &legalize::Settings, job: &mut Job) -> Result<Outcome> {
    let (legalized, checksums) = (
        legalize::legalize(program, settings),
        program.take_checksums(),
    );
    job.stopwatch.lap("legalize");
    let mut verified = Ok(());
    let outcome = rayon::in_place_scope(|scope| {
        scope.spawn(|_| verified = checksums.verify());
        let (mut module, warnings) = legalized.map_err(|cause| blame_shapes(cause, job.options))?;
        job.findings.warnings.extend(warnings);
        conform::fix_sizes(&mut module, &[], &job.platform, &mut job.findings.warnings)?;
        transform(module, job)
    });
    // Damaged weights may be what made a later stage fail, so they are reported first.
    verified.and(outcome).map(|mut outcome| {
        outcome.stopwatch.lap("checksums");
        outcome
    })
}

/// A graph that TensorFlow has run is consistent, so a conflict most likely comes from the sizes that were given.
fn blame_shapes(cause: anyhow::Error, options: &Options) -> anyhow::Error {
    if options.shapes.is_empty() || kind_of(&cause) != ErrorKind::InvalidModel {
        return cause;
    }
    error!(
        InvalidModel,
        "{cause:#}\ncheck --shape against the sizes that `tf2lite inspect` shows"
    )
}

fn from_file(
    File {
        mut module,
        mut warnings,
        unknown_options,
        ..
    }: File,
    mut job: Job,
) -> Result<Outcome> {
    if let Some(first) = unknown_options.first() {
        return Err(error!(
            Unsupported,
            "{first}, and converting would lose it\nuse a newer tf2lite, or convert the model that this file was made from"
        ));
    }
    let options = job.options;
    let cuts =
        !(options.inputs.is_empty() && options.outputs.is_empty() && options.tags.is_empty());
    ensure!(
        !cuts,
        error!(
            InvalidOptions,
            "--inputs, --outputs and --tags apply only to TensorFlow models"
        )
    );
    let keys: Vec<_> = module
        .entries
        .iter()
        .filter_map(|entry| entry.key.clone())
        .collect();
    if let Some(missing) = options.signatures.iter().find(|key| !keys.contains(key)) {
        return Err(error!(
            InvalidOptions,
            "--signature: the model has no '{missing}'; it has {}",
            listed(keys)
        ));
    }
    module.entries.retain(|entry| {
        options.signatures.is_empty()
            || entry
                .key
                .as_ref()
                .is_some_and(|key| options.signatures.contains(key))
    });
    platform::check_signatures(module.entries.iter().map(|entry| &entry.key), &job.platform)?;

    // Apps may know inputs and outputs by their tensors' names, which rewriting would lose.
    let ports = |module: &Module, entry: usize| {
        let graph = &module.graphs[module.entries[entry].graph];
        [&graph.inputs, graph.outputs()]
            .concat()
            .into_iter()
            .map(|value| (value, graph.value_name(value).map(Into::into)))
            .collect::<Vec<_>>()
    };
    let before: Vec<_> = (0..module.entries.len())
        .map(|entry| ports(&module, entry))
        .collect();
    ops::unpin(&mut module);
    conform::fix_sizes(&mut module, &options.shapes, &job.platform, &mut warnings)?;
    job.findings.warnings = warnings;
    job.stopwatch.lap("read");
    let mut outcome = transform(module, &mut job)?;
    for (entry, named) in before.into_iter().enumerate() {
        let (graph, now) = (
            outcome.module.entries[entry].graph,
            ports(&outcome.module, entry),
        );
        for ((value, _), (_, name)) in now.into_iter().zip(named).rev() {
            name.into_iter()
                .for_each(|name| outcome.module.graphs[graph].set_value_name(value, name));
        }
    }
    Ok(outcome)
}

fn transform(
    mut module: Module,
    Job {
        options,
        platform,
        last,
        findings,
        stopwatch,
    }: &mut Job,
) -> Result<Outcome> {
    let optimizer = optimize::Optimizer {
        steps: optimize::Steps::new(options.max_rewrites),
        rounding: platform::rounding(options),
    };
    let mut measurement = None;
    if *last != Stage::Legalize {
        if !platform.has_loops() {
            conform::unroll(&mut module);
        }
        optimizer.optimize(&mut module);
        if conform::narrow(&mut module, platform, findings) {
            optimizer.optimize(&mut module);
        }
        if !platform.is_restricted() {
            optimizer.nest_long_loops(&mut module);
        }
        stopwatch.lap("optimize");
    }
    if *last == Stage::Conform {
        make_runnable(
            &mut module,
            platform,
            platform::floats(options).0,
            &optimizer,
            findings,
        )?;
        conform::settle_narrowing(findings, options.narrowing())?;
        stopwatch.lap("conform");
        measurement = super::quantization::quantize(&mut module, options, &mut findings.warnings)?;
        stopwatch.lap("quantize");
        conform::guard_corners(&mut module, findings)?;
        conform::restrict(
            &mut module,
            platform,
            platform::floats(options).1,
            &mut findings.warnings,
        );
        conform::check(&module)?;
        platform.admit(&module, |_| true)?;
        findings.warnings.extend(platform.caveats(&module));
        conform::defer_preparation(&mut module, platform)?;
        conform::guard_shared_memory(&mut module, platform)?;
    }
    ops::verify(&module)?;
    stopwatch.lap("check");
    findings.warnings.extend(
        optimizer
            .steps
            .last()
            .map(|rewrite| format!("the last rewrite within the limit was {rewrite}")),
    );
    Ok(Outcome {
        module,
        measurement,
        warnings: std::mem::take(&mut findings.warnings),
        stopwatch: stopwatch.clone(),
    })
}

fn make_runnable(
    module: &mut Module,
    platform: &Platform,
    floats: Floats,
    optimizer: &optimize::Optimizer,
    findings: &mut Findings,
) -> Result<()> {
    let platform = &Platform {
        awaits_integers: floats == Floats::MustBeQuantized,
        ..*platform
    };
    conform::restrict_ideal_ops(module, platform, floats, &mut findings.warnings);
    conform::conform(module, findings)?;
    optimizer.tidy(module);
    // Only now, since the optimizer would fuse the pieces back.
    conform::restrict(module, platform, floats, &mut findings.warnings);
    conform::finish(module, platform)?;
    if platform.awaits_integers {
        // The quantizer would stop at these too, but could not say what the platform lacks.
        platform.admit(module, |op| !floats.defers(op))?;
    }
    Ok(())
}
