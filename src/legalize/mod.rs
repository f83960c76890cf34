//! Turns TensorFlow functions into graphs of ideal TFLite ops.
//!
//! Legalization interprets a function node by node, inlining calls. What flows along an edge is an [`Item`]: a value of
//! the graph being built, or something that exists only during conversion, such as a variable's handle.
//!
//! How state is lowered depends on uses that may come later, or in another signature. So the whole program is lowered
//! again with what was learnt, until a round learns nothing new.

mod control;
mod custom;
mod dispatch;
mod entry;
mod failure;
mod inner;
mod interpret;
mod lone;
mod lower;
mod node;
mod registry;
mod state;
mod xla_module;

pub use custom::{CustomOp, CustomOpRule, OpCall, TensorType};
pub use lone::lower_lone_node;
pub use registry::supported_ops;

use crate::diagnostic::Diagnostic;
use crate::ir::{Module, Origin, Value};
use crate::ops::Builder;
use crate::tf::Program;
use anyhow::Result;
use failure::{FailureId, Failures};
use state::{Knowledge, List, State};
use std::rc::Rc;

#[derive(Default)]
pub struct Settings {
    pub allow_custom_ops: bool,
    pub allow_flex: bool,
    /// Further ops that the app's Flex delegate has.
    pub flex_ops: Vec<String>,
    pub composites: bool,
    pub rules: Vec<CustomOpRule>,
    /// Nodes whose lowering turned out not to run, and which leave as Flex or custom ops instead.
    pub foreign_nodes: rustc_hash::FxHashSet<Origin>,
}

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Tensor(Value),
    List(Rc<List>),
    /// The handle of a TensorArray, whose contents travel separately as a list.
    Array {
        grows: bool,
    },
    /// These three are indices into the [`State`].
    Variable(usize),
    Table(usize),
    Stack(usize),
    /// Stands for the results of a node that could not be lowered. It is an error only if the model needs it.
    Failed(FailureId),
}

impl Item {
    fn failure(&self) -> Option<FailureId> {
        match self {
            Item::Failed(failure) => Some(*failure),
            _ => None,
        }
    }

    fn is_state(&self) -> bool {
        matches!(self, Item::Variable(_) | Item::Table(_) | Item::Stack(_))
    }
}

/// What all the graphs of one conversion share.
struct Context<'p> {
    program: &'p Program,
    settings: &'p Settings,
    warnings: Vec<Diagnostic>,
    module: Module,
    failures: Failures,
    state: State,
    /// The functions being inlined, outermost first.
    call_stack: Vec<String>,
    /// How many loops and branches lie around the graph that is being built.
    nesting: usize,
    lowered_nodes: usize,
    /// By the function's name.
    inlined_sizes: rustc_hash::FxHashMap<String, usize>,
    /// Whether a placeholder that nothing feeds becomes an input, instead of an error.
    feeds_placeholders: bool,
    /// Set while a signature with inner outputs is lowered, but for its loops and branches.
    inner_nodes: Option<inner::Nodes>,
}

impl<'p> Context<'p> {
    fn new(program: &'p Program, settings: &'p Settings) -> Self {
        Context {
            program,
            settings,
            warnings: Vec::new(),
            module: Module::default(),
            failures: Failures::default(),
            state: State::default(),
            call_stack: Vec::new(),
            nesting: 0,
            lowered_nodes: 0,
            inlined_sizes: Default::default(),
            feeds_placeholders: false,
            inner_nodes: None,
        }
    }

    /// Starts work that may be thrown away.
    fn begin_attempt(&self) -> Attempt {
        Attempt {
            needed_failures: self.failures.needed_count(),
            warnings: self.warnings.len(),
        }
    }

    /// Forgets what an attempt had to complain about.
    fn discard(&mut self, attempt: Attempt) {
        self.failures.take_needed_since(attempt.needed_failures);
        self.warnings.truncate(attempt.warnings);
    }
}

/// How many complaints there were when an attempt began.
struct Attempt {
    needed_failures: usize,
    warnings: usize,
}

/// One graph under construction.
struct Scope<'s, 'p> {
    cx: &'s mut Context<'p>,
    b: Builder<'s>,
}

/// Returns the module and the warnings.
pub fn legalize(program: &Program, settings: &Settings) -> Result<(Module, Vec<Diagnostic>)> {
    let mut knowledge = Knowledge::default();
    let mut cx = loop {
        let cx = lower_program(program, settings, knowledge.clone())?;
        if cx.state.knowledge == knowledge {
            break cx;
        }
        knowledge = cx.state.knowledge;
    };

    cx.failures.report()?;
    state::add_initializer(&mut cx)?;
    cx.module.compact();
    Ok((cx.module, cx.warnings))
}

fn lower_program<'p>(
    program: &'p Program,
    settings: &'p Settings,
    knowledge: Knowledge,
) -> Result<Context<'p>> {
    let mut cx = Context::new(program, settings);
    cx.state = State::knowing(knowledge);

    state::interpret_init(&mut cx)?;
    for signature in &program.signatures {
        entry::lower(&mut cx, signature)?;
    }
    Ok(cx)
}
