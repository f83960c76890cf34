//! Runs the stages in order.

use super::{Options, Stage};
use crate::conform::Findings;
use crate::error::{Error, ErrorKind};
use crate::ir::Module;
use crate::tf::{Located, Program, Selection};
use crate::{conform, legalize, ops, optimize};
use anyhow::Result;

/// Inlining recurses once per level of calls, up to its limit. Only the part in use takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs `work` on a stack that is large enough, and turns a panic into an error.
pub fn guarded<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let outcome =
            thread.map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))?.join();
        outcome
            .unwrap_or_else(|panic| {
                let message =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Err(crate::error::error!(Internal, "internal error: {}", message.unwrap_or("unknown")))
            })
            .map_err(Error::from_internal)
    })
}

/// The module after `last`, and the warnings so far.
pub fn run(source: &Located, options: &Options, last: Stage) -> Result<(Module, Vec<String>)> {
    let selection = Selection {
        tags: options.tags.clone(),
        signatures: options.signatures.clone(),
        inputs: options.inputs.clone(),
        outputs: options.outputs.clone(),
        shapes: options.shapes.clone(),
    };
    let program = Program::load(source, &selection)?;
    let mut settings = legalize::Settings {
        allow_custom_ops: options.allow_custom_ops,
        allow_flex: options.allow_flex,
        composites: !options.no_composites,
        rules: options.custom_op_rules.clone(),
        foreign_nodes: Default::default(),
    };
    loop {
        let mut findings = Findings { warnings: program.warnings.clone(), refused: Vec::new() };
        let module = attempt(&program, &settings, last, &mut findings);
        // Only `conform` knows which ops cannot run, and only `legalize` can hand their nodes to Flex or the app.
        let known = settings.foreign_nodes.len();
        settings.foreign_nodes.extend(findings.refused);
        if settings.foreign_nodes.len() == known || !(options.allow_flex || options.allow_custom_ops) {
            return Ok((module?, findings.warnings));
        }
    }
}

fn attempt(program: &Program, settings: &legalize::Settings, last: Stage, findings: &mut Findings) -> Result<Module> {
    let (legalized, checksums) = (legalize::legalize(program, settings), program.take_checksums());
    let mut verified = Ok(());
    let module = rayon::in_place_scope(|scope| {
        scope.spawn(|_| verified = checksums.verify());
        let (module, warnings) = legalized?;
        findings.warnings.extend(warnings);
        transform(module, last, findings)
    });
    // Damaged weights may be what made a later stage fail, so they are reported first.
    verified.and(module)
}

fn transform(mut module: Module, last: Stage, findings: &mut Findings) -> Result<Module> {
    if last != Stage::Legalize {
        optimize::optimize(&mut module);
    }
    if last == Stage::Conform {
        conform::conform(&mut module, findings)?;
        optimize::tidy(&mut module);
        conform::finish(&mut module)?;
        conform::check(&module)?;
    }
    ops::verify(&module)?;
    Ok(module)
}
