//! Runs the stages in order.

use super::{Options, Stage};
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
    let module = legalize::legalize(&program);
    let (checksums, mut warnings) = (program.take_checksums(), program.warnings);
    let mut verified = Ok(());
    let module = rayon::in_place_scope(|scope| {
        scope.spawn(|_| verified = checksums.verify());
        transform(module?, last, &mut warnings)
    });
    // Damaged weights may be what made a later stage fail, so they are reported first.
    verified.and(module).map(|module| (module, warnings))
}

fn transform(mut module: Module, last: Stage, warnings: &mut Vec<String>) -> Result<Module> {
    if last != Stage::Legalize {
        optimize::optimize(&mut module);
    }
    if last == Stage::Conform {
        warnings.extend(conform::conform(&mut module)?);
        optimize::tidy(&mut module);
        conform::finish(&mut module)?;
        conform::check(&module)?;
    }
    ops::verify(&module)?;
    Ok(module)
}
