//! Variables. One that no signature writes becomes the constant that the checkpoint holds for it.

use super::Cell;
use crate::error::unsupported;
use crate::ir::Value;
use crate::legalize::lower::scatter::{by_rows, replace_slice, scatter_sum, scatter_update};
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::Tensor;
use crate::tf::{self, Shape};
use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    let assigning =
        |ops, lower| structural(ops, lower).ignoring(&["use_locking", "validate_shape"]);
    vec![
        structural("VarHandleOp Variable VariableV2", handle).ignoring(&[
            "shape",
            "shared_name",
            "container",
            "debug_name",
            "allowed_devices",
        ]),
        structural("ReadVariableOp", |s, n| {
            Ok(vec![Item::Tensor(s.tensor(&n.items::<1>()?[0])?)])
        }),
        structural("VarIsInitializedOp IsVariableInitialized", |s, _| {
            Ok(vec![Item::Tensor(s.b.scalar(crate::DType::Bool, 1.0))])
        }),
        structural("DisableCopyOnRead", |_, _| Ok(Vec::new())),
        assigning("AssignVariableOp Assign", assign).taking_failures(),
        assigning("AssignAddVariableOp AssignAdd", |s, n| {
            update(s, n, |b, old, [step]| b.add(old, step))
        }),
        assigning("AssignSubVariableOp AssignSub", |s, n| {
            update(s, n, |b, old, [step]| b.sub(old, step))
        }),
        assigning("ResourceScatterUpdate ScatterUpdate", |s, n| {
            scatter(s, n, |b, all| by_rows(b, all, scatter_update))
        }),
        assigning("ResourceScatterAdd ScatterAdd", |s, n| {
            scatter(s, n, |b, all| by_rows(b, all, scatter_add))
        }),
        assigning("ResourceScatterSub ScatterSub", |s, n| {
            scatter(s, n, |b, all| by_rows(b, all, scatter_sub))
        }),
        assigning("ResourceScatterNdUpdate ScatterNdUpdate", |s, n| {
            scatter(s, n, scatter_update)
        }),
        assigning("ResourceScatterNdAdd ScatterNdAdd", |s, n| {
            scatter(s, n, scatter_add)
        }),
        assigning("ResourceScatterNdSub ScatterNdSub", |s, n| {
            scatter(s, n, scatter_sub)
        }),
        structural("ResourceStridedSliceAssign StridedSliceAssign", |s, n| {
            update(s, n, |b, old, [begin, end, strides, new]| {
                replace_slice(b, n, [old, begin, end, strides, new])
            })
        }),
        structural("RngReadAndSkip", skip_random_numbers),
    ]
}

enum Initial {
    /// The checkpoint has not been asked yet.
    Unread,
    Known(Tensor),
    Missing,
    /// The init op gives it a value that is not a constant.
    Computed,
}

struct Variable {
    definition: tf::Node,
    cell: Cell,
    initial: Initial,
    is_assigned: bool,
}

#[derive(Default)]
pub(super) struct Variables {
    all: Vec<Variable>,
    by_name: FxHashMap<String, usize>,
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (name, ty) = (
        n.definition.resource_name(),
        n.attr_or("shape", Shape(None))?
            .with_dtype(n.attr("dtype")?),
    );
    let Variables { all, by_name } = &mut s.cx.state.variables;
    let index = *by_name.entry(name.clone()).or_insert_with(|| {
        all.push(Variable {
            definition: n.definition.clone(),
            cell: Cell { name, ty },
            initial: Initial::Unread,
            is_assigned: false,
        });
        all.len() - 1
    });
    Ok(vec![Item::Variable(index)])
}

fn target(item: &Item) -> Result<usize> {
    if let Item::Variable(index) = item {
        Ok(*index)
    } else {
        unsupported!("what it writes to is not a variable of the model")
    }
}

/// The TF1 forms return the variable, and the others nothing; no node reads a result that is not there.
fn assign(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [variable, value] = n.items()?;
    let index = target(variable)?;
    if s.cx.state.is_initializing {
        let known = s
            .tensor(value)
            .ok()
            .and_then(|value| s.b.as_constant(value).cloned());
        s.cx.state.variables.all[index].initial = known.map_or(Initial::Computed, Initial::Known);
    } else {
        let value = s.tensor(value)?;
        s.write_variable(index, value)?;
    }
    Ok(vec![variable.clone()])
}

fn update<const N: usize>(
    s: &mut Scope,
    n: &Node,
    new: impl FnOnce(&mut Builder, Value, [Value; N]) -> Result<Value>,
) -> Result<Vec<Item>> {
    let (variable, operands) = n.all_items().split_first().context("it has no inputs")?;
    let operands: Vec<_> = operands
        .iter()
        .map(|item| s.tensor(item))
        .collect::<Result<_>>()?;
    let (index, operands) = (
        target(variable)?,
        operands
            .try_into()
            .ok()
            .with_context(|| format!("it needs {} inputs", N + 1))?,
    );
    let old = s.read_variable(index)?;
    let value = new(&mut s.b, old, operands)?;
    if s.cx.state.is_initializing {
        s.cx.state.variables.all[index].initial =
            s.b.as_constant(value)
                .cloned()
                .map_or(Initial::Computed, Initial::Known);
    } else {
        s.write_variable(index, value)?;
    }
    Ok(vec![variable.clone()])
}

fn scatter(
    s: &mut Scope,
    n: &Node,
    write: fn(&mut Builder, [Value; 3]) -> Result<Value>,
) -> Result<Vec<Item>> {
    update(s, n, |b, old, [at, new]| write(b, [old, at, new]))
}

/// Gives a generator's state, and advances its counter by 256 for each sample.
fn skip_random_numbers(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let old = s.tensor(&n.items::<3>()?[0])?;
    if s.b.ty(old).shape() != Some(vec![3]) {
        unsupported!("tf2lite has only the Philox generator");
    }
    update(s, n, |b, old, [_, samples]| {
        let (samples, strides) = (
            b.bitcast(samples, crate::DType::I64)?,
            b.constant(Tensor::vector(vec![256i64, 0, 0])),
        );
        let advance = b.mul(samples, strides)?;
        b.add(old, advance)
    })?;
    Ok(vec![Item::Tensor(old)])
}

fn scatter_sub(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Sub, operands)
}

fn scatter_add(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Add, operands)
}

impl Scope<'_, '_> {
    fn initial_value(&mut self, index: usize) -> Result<Option<Tensor>> {
        let variable = &mut self.cx.state.variables.all[index];
        if let Initial::Unread = variable.initial {
            variable.initial = self
                .cx
                .program
                .saved_value(&variable.definition)?
                .map_or(Initial::Missing, Initial::Known);
        }
        match &variable.initial {
            Initial::Known(tensor) => Ok(Some(tensor.clone())),
            Initial::Computed => {
                unsupported!(
                    "the model computes variable '{}' when it is loaded",
                    variable.definition.name
                )
            }
            _ => Ok(None),
        }
    }

    pub(in crate::legalize) fn read_variable(&mut self, index: usize) -> Result<Value> {
        let (initial, state) = (self.initial_value(index)?, &self.cx.state);
        let variable = &state.variables.all[index];
        match initial {
            None if !variable.is_assigned => {
                bail!(
                    "variable '{}' has no saved value\nfreeze the graph, or export a SavedModel",
                    variable.definition.name
                )
            }
            Some(tensor)
                if state.is_initializing
                    || !state.knowledge.written.contains(&variable.cell.name) =>
            {
                Ok(self.b.constant(tensor))
            }
            _ => variable.cell.read(&mut self.b),
        }
    }

    fn write_variable(&mut self, index: usize, value: Value) -> Result<()> {
        let state = &mut self.cx.state;
        let variable = &mut state.variables.all[index];
        if variable.cell.ty.merge(self.b.ty(value)).is_none() {
            unsupported!(
                "variable '{}' is declared {}, but is assigned {}",
                variable.definition.name,
                variable.cell.ty,
                self.b.ty(value)
            );
        }
        variable.is_assigned = true;
        state.knowledge.written.insert(variable.cell.name.clone());
        variable.cell.write(&mut self.b, value)
    }

    pub(super) fn initialize_variables(&mut self) -> Result<()> {
        for index in 0..self.cx.state.variables.all.len() {
            if self
                .cx
                .state
                .knowledge
                .written
                .contains(&self.cx.state.variables.all[index].cell.name)
                && let Some(tensor) = self.initial_value(index)?
            {
                let value = self.b.constant(tensor);
                self.cx.state.variables.all[index]
                    .cell
                    .write(&mut self.b, value)?;
            }
        }
        Ok(())
    }
}
