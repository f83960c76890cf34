//! Takes each kind of source through the passes.

use super::original::{Original, load_keras};
use super::passes::{Until, run_until};
use super::tflite_file::from_tflite;
use super::{Job, Options, Outcome, single_entry};
use crate::diagnostic::Diagnostic;
use crate::error::{ErrorKind, error, kind_of, listed};
use crate::ir::Module;
use crate::kernels::Platform;
use crate::optimize::Steps;
use crate::tf::{Checksums, Located, Program, Selection, Shape};
use crate::tflite::Contents;
use crate::{conform, legalize};
use anyhow::{Result, ensure};

pub enum Input<'a> {
    Original(&'a Original),
    Tflite(Contents),
}

pub fn run(input: Input, options: &Options, until: Until) -> Result<Outcome> {
    let mut job = Job::new(options)?;
    let module = match input {
        Input::Original(Original::TensorFlow(located)) => {
            from_tensorflow(located, &mut job, until)?
        }
        Input::Original(Original::Keras(file)) => single_entry::from_keras(file, &mut job, until)?,
        Input::Original(Original::StableHlo(file)) => {
            single_entry::from_stablehlo(file, &mut job, until)?
        }
        Input::Tflite(contents) => from_tflite(contents, &mut job, until)?,
    };
    Ok(job.finish(module))
}

pub fn check_signature_count(keys: Vec<&Option<String>>, platform: &Platform) -> Result<()> {
    ensure!(
        keys.len() <= 1 || platform.device.is_none_or(|device| device.has_signatures),
        error!(
            InvalidOptions,
            "{platform} runs only one signature\npick one with --signature: {}",
            listed(keys.into_iter().flatten())
        )
    );
    Ok(())
}

fn from_tensorflow(located: &Located, job: &mut Job, until: Until) -> Result<Module> {
    let options = job.options;
    let program = load(located, job)?;
    job.timings.lap("read");
    if options.allow_flex || options.allow_custom_ops {
        return with_foreign_nodes(&program, job, until);
    }

    let draft = Draft::of(&program, &legalize_settings(options), job);
    // The passes can reuse its memory. Freeing a large graph takes a while, and they need not wait for that.
    rayon::spawn(move || drop(program));
    draft.finish(job, until)
}

/// Only `conform` knows which ops cannot run, and only `legalize` can hand their nodes to Flex or to the app. So the
/// conversion starts again for as long as it finds new such nodes.
fn with_foreign_nodes(program: &Program, job: &mut Job, until: Until) -> Result<Module> {
    let mut settings = legalize_settings(job.options);
    loop {
        job.optimizer.steps = Steps::new(job.options.max_rewrites);
        let outcome = Draft::of(program, &settings, job).finish(job, until);

        let known = settings.foreign_nodes.len();
        settings
            .foreign_nodes
            .extend(job.findings.refused.drain(..));
        if settings.foreign_nodes.len() == known {
            return outcome;
        }
    }
}

fn legalize_settings(options: &Options) -> legalize::Settings {
    legalize::Settings {
        allow_custom_ops: options.allow_custom_ops,
        allow_flex: options.allow_flex,
        flex_ops: options.flex_ops.clone(),
        composites: !options.no_composites,
        rules: options.custom_op_rules.clone(),
        foreign_nodes: Default::default(),
    }
}

/// Legalizes a model again for inputs of known sizes, so that no reasoning about open ones goes into the result. `sizes` is
/// by entry and input, and `None` leaves an input as it is. The weights' checksums are not tested again.
pub fn legalize_at(
    original: &Original,
    options: &Options,
    sizes: &[Vec<Option<Vec<i64>>>],
) -> Result<Module> {
    let mut job = Job::new(options)?;
    let located = match original {
        Original::TensorFlow(located) => located,
        Original::StableHlo(file) => {
            return single_entry::import_stablehlo(file, &mut job, &sizes[0]);
        }
        Original::Keras(file) => {
            return single_entry::import_keras(&load_keras(file)?, &mut job, &sizes[0]);
        }
    };
    let mut program = load(located, &job)?;
    for (signature, sizes) in program.signatures.iter_mut().zip(sizes) {
        for (feed, sizes) in signature.inputs.iter_mut().zip(sizes) {
            if sizes.is_some() {
                feed.shape = Some(Shape(sizes.clone()));
            }
        }
    }
    let (module, _) = legalize::legalize(&program, &legalize_settings(options))?;
    Ok(module)
}

fn load(located: &Located, job: &Job) -> Result<Program> {
    let options = job.options;
    let selection = Selection {
        tags: options.tags.clone(),
        signatures: options.signatures.clone(),
        inputs: options.inputs.clone(),
        outputs: options.outputs.clone(),
        shapes: options.shapes.clone(),
    };
    let mut program = Program::load(located, &selection)?;
    check_signature_count(
        program
            .signatures
            .iter()
            .map(|signature| &signature.key)
            .collect(),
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
        if let Some(fixed) = conform::device_sizes(
            &feed.name,
            sizes.as_deref(),
            &job.platform,
            &mut program.warnings,
        )? {
            *sizes = Some(fixed);
        }
    }
    Ok(program)
}

/// What legalizing a program gives.
struct Draft {
    legalized: Result<(Module, Vec<Diagnostic>)>,
    /// Of the weights that it has read.
    checksums: Checksums,
}

impl Draft {
    fn of(program: &Program, settings: &legalize::Settings, job: &mut Job) -> Draft {
        job.diagnostics = program.warnings.clone();
        let legalized = legalize::legalize(program, settings);
        job.timings.lap("legalize");
        Draft {
            legalized: legalized.map_err(|cause| blame_shapes(cause, job.options)),
            checksums: program.take_checksums(),
        }
    }

    /// Runs the passes, while other threads test the checksums.
    fn finish(self, job: &mut Job, until: Until) -> Result<Module> {
        let mut verified = Ok(());
        let outcome = rayon::in_place_scope(|scope| {
            scope.spawn(|_| verified = self.checksums.verify());
            let (mut module, warnings) = self.legalized?;
            job.diagnostics.extend(warnings);
            conform::fix_sizes(&mut module, &[], &job.platform, &mut job.diagnostics)?;
            run_until(&mut module, job, until)?;
            Ok(module)
        });
        job.timings.lap("checksums");
        // Damaged weights may be what made a pass fail, so they are reported first.
        verified.and(outcome)
    }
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
