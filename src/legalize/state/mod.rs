//! Things that hold values over time: variables, tables, lists and stacks.
//!
//! Their handles exist only during legalization. A variable that nothing writes becomes a constant, and a list becomes
//! ordinary tensors. What has to live in the runtime gets its first contents from a graph that CALL_ONCE runs.

mod arrays;

mod list;
mod lists;
mod optimizers;
mod ragged_rows;
mod stacks;
mod tables;
mod variables;

pub(super) use list::List;
pub(super) use optimizers::rows as optimizer_rows;
pub(super) use ragged_rows::wraps_strings;
pub(super) use tables::rows as table_rows;
pub(super) use variables::rows as variable_rows;

use super::registry::Lowering;
use super::{Context, Item, Scope};
use crate::ir::{Graph, Origin, Value};
use crate::ops::Builder;
use crate::tensor::Tensor;
use crate::tf::{Port, Shape};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) fn list_rows() -> Vec<Lowering> {
    [
        lists::rows(),
        arrays::rows(),
        ragged_rows::rows(),
        stacks::rows(),
    ]
    .concat()
}

/// What shows only once the whole model has been seen. A model is lowered again until this stops changing.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Knowledge {
    /// The variables and tables that a signature writes. All others are constants.
    written: FxHashSet<String>,
    /// The shape that all of a stack's elements fit.
    stack_shapes: FxHashMap<Origin, Shape>,
}

#[derive(Default)]
pub(super) struct State {
    pub knowledge: Knowledge,
    variables: variables::Variables,
    tables: tables::Tables,
    stacks: Vec<stacks::Stack>,
    /// While the init op is interpreted, what it stores becomes the initial state.
    is_initializing: bool,
}

impl State {
    pub fn knowing(knowledge: Knowledge) -> State {
        State {
            knowledge,
            ..State::default()
        }
    }
}

/// Interprets the model's init op. It emits nothing: it only tells what tables and variables start with.
pub(super) fn interpret_init(cx: &mut Context) -> Result<()> {
    let program = cx.program;
    let Some(init) = program.init else {
        return Ok(());
    };

    let attempt = cx.begin_attempt();
    cx.state.is_initializing = true;
    let mut scratch = Graph::new("");
    let mut scope = Scope {
        cx,
        b: Builder::new(&mut scratch, Origin::default()),
    };
    let fed = scope.asset_paths();
    let root = program.root_for(&[init], &fed)?;
    scope.run(&root, fed, &[Port::first(init)])?;
    cx.state.is_initializing = false;

    // Most of what an init op does is of no concern to the signatures.
    cx.state.tables.init_failures = cx.failures.take_needed_since(attempt.needed_failures);
    Ok(())
}

/// Makes every entry first run a graph that gives the run-time variables and tables their initial contents, once.
pub(super) fn add_initializer(cx: &mut Context) -> Result<()> {
    let mut graph = Graph::new("init");
    let mut scope = Scope {
        cx,
        b: Builder::new(&mut graph, Origin::default()),
    };
    scope.initialize_variables()?;
    scope.initialize_tables()?;
    crate::compose::state::run_first(&mut cx.module, graph);
    Ok(())
}

impl Scope<'_, '_> {
    /// The nodes that a loader would feed with the paths of the model's assets.
    pub(super) fn asset_paths(&mut self) -> FxHashMap<Port, Item> {
        let mut assets: Vec<_> = self.cx.program.assets.iter().collect();
        assets.sort();

        let mut paths = FxHashMap::default();
        for (&node, name) in assets {
            let path = Tensor::from_strings(&[], vec![name.clone().into()]);
            paths.insert(Port::first(node), Item::Tensor(self.b.constant(path)));
        }
        paths
    }
}

/// The results of a node that gives one tensor.
fn one_tensor(value: Value) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(value)])
}
