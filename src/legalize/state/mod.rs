//! Things that hold values over time: variables, tables, lists and stacks.

mod arrays;
mod list;
mod lists;
mod stacks;
mod tables;
mod variables;

pub(super) use list::List;
pub(super) use tables::rows as table_rows;
pub(super) use variables::rows as variable_rows;

use super::registry::Lowering;
use super::{Context, Item, Scope};
use crate::ir::{Graph, OpId, Origin, Type, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use crate::tf::{Port, Shape};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) fn list_rows() -> Vec<Lowering> {
    [lists::rows(), arrays::rows(), stacks::rows()].concat()
}

/// What shows only once the whole model has been seen. A model is lowered again until this stops changing.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Knowledge {
    /// The variables that a signature writes. All others are constants.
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
    let (program, mut graph) = (cx.program, Graph::new(""));
    let Some(init) = program.init else {
        return Ok(());
    };
    let mut scope = Scope {
        cx,
        b: Builder::new(&mut graph, Origin::default()),
    };
    let attempt = scope.cx.begin_attempt();
    scope.cx.state.is_initializing = true;
    let fed = scope.asset_paths();
    scope.run(
        &*program.root_for(&[init], &fed)?,
        fed,
        &[Port::first(init)],
    )?;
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
    if graph.ops().next().is_some() {
        let init = cx.module.add_graph(graph) as i64;
        for entry in &cx.module.entries {
            let graph = &mut cx.module.graphs[entry.graph];
            graph.insert(
                graph.next(OpId::RETURN),
                Code::CallOnce,
                &[],
                attrs![INIT_SUBGRAPH_INDEX = init],
                Vec::new(),
                Origin::default(),
            );
        }
    }
    Ok(())
}

impl Scope<'_, '_> {
    /// The nodes that a loader would feed with the paths of the model's assets.
    pub(super) fn asset_paths(&mut self) -> FxHashMap<Port, Item> {
        let mut assets: Vec<_> = self.cx.program.assets.iter().collect();
        assets.sort();
        let path = |(&node, name): (&usize, &String)| {
            (
                Port::first(node),
                Item::Tensor(
                    self.b
                        .constant(Tensor::from_strings(&[], vec![name.clone().into()])),
                ),
            )
        };
        assets.into_iter().map(path).collect()
    }
}

/// A variable that lives in the runtime.
struct Cell {
    name: String,
    ty: Type,
}

impl Cell {
    fn handle(&self, b: &mut Builder) -> Result<Value> {
        b.emit(
            Code::VarHandle,
            &[],
            attrs![CONTAINER = String::new(), SHARED_NAME = self.name.clone()],
        )
    }

    /// XNNPACK takes over assignments of floats, and assumes that their shape never changes. It leaves integers alone.
    fn stored_dtype(&self) -> DType {
        match self.ty.dtype {
            DType::F32 if self.ty.shape().is_none() => DType::I32,
            DType::F16 if self.ty.shape().is_none() => DType::I16,
            dtype => dtype,
        }
    }

    fn read(&self, b: &mut Builder) -> Result<Value> {
        let handle = self.handle(b)?;
        // The kernel follows a variable's changing shape only for a result that is declared without one.
        let declared = if self.ty.shape().is_some() {
            self.ty.clone()
        } else {
            Type::unranked(self.stored_dtype())
        };
        let stored = b.emit_declared(Code::ReadVariable, &[handle], attrs![], vec![declared])?[0];
        let shaped = b.assume_type(
            stored,
            &Shape(self.ty.sizes()).with_dtype(self.stored_dtype()),
        )?;
        b.bitcast(shaped, self.ty.dtype)
    }

    fn write(&self, b: &mut Builder, value: Value) -> Result<()> {
        let value = if self.ty.shape().is_some() {
            b.assume_type(value, &self.ty)?
        } else {
            value
        };
        let operands = [self.handle(b)?, b.bitcast(value, self.stored_dtype())?];
        b.emit_declared(Code::AssignVariable, &operands, attrs![], Vec::new())
            .map(drop)
    }
}
