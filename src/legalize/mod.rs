//! Turns TensorFlow functions into graphs of ideal TFLite ops.
//!
//! Legalization interprets a function node by node, inlining calls. What flows along an edge is an [`Item`]: a value of
//! the graph being built, or something that exists only during conversion, such as a variable's handle.

mod entry;
mod failure;
mod interpret;
mod lower;
mod node;
mod registry;
mod variables;

pub use registry::supported_ops;

use crate::ir::{Module, Value};
use crate::ops::Builder;
use crate::tf::Program;
use anyhow::Result;
use failure::{FailureId, Failures};
use variables::Variables;

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Tensor(Value),
    /// An index into [`Variables`].
    Variable(usize),
    /// Stands for the results of a node that could not be lowered. It is an error only if the model needs it.
    Failed(FailureId),
}

/// What all the graphs of one conversion share.
struct Context<'p> {
    program: &'p Program,
    module: Module,
    failures: Failures,
    variables: Variables,
    /// The functions being inlined, outermost first.
    call_stack: Vec<String>,
    lowered_nodes: usize,
    /// Whether a placeholder that nothing feeds becomes an input, instead of an error.
    feeds_placeholders: bool,
}

impl<'p> Context<'p> {
    fn new(program: &'p Program) -> Self {
        Context {
            program,
            module: Module::default(),
            failures: Failures::default(),
            variables: Variables::default(),
            call_stack: Vec::new(),
            lowered_nodes: 0,
            feeds_placeholders: false,
        }
    }
}

/// One graph under construction.
struct Scope<'s, 'p> {
    cx: &'s mut Context<'p>,
    b: Builder<'s>,
}

pub fn legalize(program: &Program) -> Result<Module> {
    let mut cx = Context::new(program);
    for signature in &program.signatures {
        entry::lower(&mut cx, signature)?;
    }
    cx.failures.report()?;
    cx.module.compact();
    Ok(cx.module)
}
