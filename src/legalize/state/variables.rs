//! Variables.
//!
//! One that no signature writes becomes the constant that the checkpoint or the init op gives it. The others live in the
//! runtime, each in a [`Cell`]. A write may be found only after a read has been lowered as a constant, and the model is
//! then lowered again: see [`Knowledge`](super::Knowledge).

use super::one_tensor;
use crate::compose::scatter::{scatter_sum, scatter_update};
use crate::compose::state::Cell;
use crate::error::unsupported;
use crate::ir::Value;
use crate::legalize::lower::scatter::{by_rows, replace_slice};
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use crate::tf::{self, Shape};
use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;

/// The state of a Philox generator: the low and the high half of its counter, and its key.
const PHILOX_STATE_LEN: usize = 3;

/// How far TensorFlow advances that counter for each sample.
const PHILOX_COUNTS_PER_SAMPLE: i64 = 256;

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
        structural("ReadVariableOp", read),
        structural("VarIsInitializedOp IsVariableInitialized", |s, _| {
            one_tensor(s.b.scalar(DType::Bool, 1.0))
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
            update_rows(s, n, scatter_update)
        }),
        assigning("ResourceScatterAdd ScatterAdd", |s, n| {
            update_rows(s, n, scatter_add)
        }),
        assigning("ResourceScatterSub ScatterSub", |s, n| {
            update_rows(s, n, scatter_sub)
        }),
        assigning("ResourceScatterNdUpdate ScatterNdUpdate", |s, n| {
            update_nd(s, n, scatter_update)
        }),
        assigning("ResourceScatterNdAdd ScatterNdAdd", |s, n| {
            update_nd(s, n, scatter_add)
        }),
        assigning("ResourceScatterNdSub ScatterNdSub", |s, n| {
            update_nd(s, n, scatter_sub)
        }),
        structural(
            "ResourceStridedSliceAssign StridedSliceAssign",
            assign_slice,
        ),
        structural("RngReadAndSkip", skip_random_numbers),
    ]
}

/// What a variable holds before any signature has run.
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
    /// Whether a write has been lowered so far. From then on it may be read without an initial value.
    is_assigned: bool,
}

#[derive(Default)]
pub(super) struct Variables {
    all: Vec<Variable>,
    by_name: FxHashMap<String, usize>,
}

fn handle(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let name = n.definition.resource_name();
    let shape = n.attr_or("shape", Shape(None))?;
    let ty = shape.with_dtype(n.attr("dtype")?);

    let variables = &mut s.cx.state.variables;
    if let Some(&index) = variables.by_name.get(&name) {
        return Ok(vec![Item::Variable(index)]);
    }

    let index = variables.all.len();
    variables.by_name.insert(name.clone(), index);
    variables.all.push(Variable {
        definition: n.definition.clone(),
        cell: Cell { name, ty },
        initial: Initial::Unread,
        is_assigned: false,
    });
    Ok(vec![Item::Variable(index)])
}

pub(super) fn variable_index(handle: &Item) -> Result<usize> {
    let Item::Variable(index) = handle else {
        unsupported!("what it writes to is not a variable of the model")
    };
    Ok(*index)
}

fn read(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [variable] = n.items()?;
    one_tensor(s.tensor(variable)?)
}

/// The TF1 forms return the variable, and the others nothing; no node reads a result that is not there.
fn assign(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [variable, value] = n.items()?;
    let index = variable_index(variable)?;
    match s.tensor(value) {
        Ok(value) => s.write_variable(index, value)?,
        // An initial value that cannot be lowered matters only if the variable is used.
        Err(_) if s.cx.state.is_initializing => {
            s.cx.state.variables.all[index].initial = Initial::Computed;
        }
        Err(error) => return Err(error),
    }
    Ok(vec![variable.clone()])
}

/// Assigns what `compute` makes of the variable's old value and the node's other operands.
fn update<const N: usize>(
    s: &mut Scope,
    n: &Node,
    compute: impl FnOnce(&mut Builder, Value, [Value; N]) -> Result<Value>,
) -> Result<Vec<Item>> {
    let (variable, items) = n.all_items().split_first().context("it has no inputs")?;
    let mut operands = Vec::new();
    for item in items {
        operands.push(s.tensor(item)?);
    }
    let index = variable_index(variable)?;
    let Ok(operands) = operands.try_into() else {
        bail!("it needs {} inputs", N + 1)
    };

    let old = s.read_variable(index)?;
    let new = compute(&mut s.b, old, operands)?;
    s.write_variable(index, new)?;
    Ok(vec![variable.clone()])
}

/// Takes a tensor, indices into it and updates, and gives the updated tensor.
type Scatter = fn(&mut Builder, [Value; 3]) -> Result<Value>;

fn update_rows(s: &mut Scope, n: &Node, scatter: Scatter) -> Result<Vec<Item>> {
    update(s, n, |b, old, [rows, updates]| {
        by_rows(b, [old, rows, updates], scatter)
    })
}

fn update_nd(s: &mut Scope, n: &Node, scatter: Scatter) -> Result<Vec<Item>> {
    update(s, n, |b, old, [indices, updates]| {
        scatter(b, [old, indices, updates])
    })
}

fn scatter_add(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Add, operands)
}

fn scatter_sub(b: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    scatter_sum(b, Code::Sub, operands)
}

fn assign_slice(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    update(s, n, |b, old, [begin, end, strides, new]| {
        replace_slice(b, n, [old, begin, end, strides, new])
    })
}

/// Gives a generator's state, and advances its counter past the samples that will be drawn from it.
fn skip_random_numbers(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [variable, _algorithm, _samples] = n.items()?;
    let state = s.tensor(variable)?;
    if s.b.ty(state).shape() != Some(vec![PHILOX_STATE_LEN]) {
        unsupported!("tf2lite has only the Philox generator");
    }

    update(s, n, |b, old, [_algorithm, samples]| {
        let samples = b.bitcast(samples, DType::I64)?;
        let per_sample = b.constant(Tensor::vector(vec![PHILOX_COUNTS_PER_SAMPLE, 0, 0]));
        let advance = b.mul(samples, per_sample)?;
        b.add(old, advance)
    })?;
    one_tensor(state)
}

impl Scope<'_, '_> {
    /// `None` if neither the init op nor the checkpoint has a value for the variable.
    fn initial_value(&mut self, index: usize) -> Result<Option<Tensor>> {
        let variable = &mut self.cx.state.variables.all[index];
        if let Initial::Unread = variable.initial {
            let saved = self.cx.program.saved_value(&variable.definition)?;
            variable.initial = saved.map_or(Initial::Missing, Initial::Known);
        }

        match &variable.initial {
            Initial::Known(tensor) => Ok(Some(tensor.clone())),
            Initial::Unread | Initial::Missing => Ok(None),
            Initial::Computed => unsupported!(
                "the model computes variable '{}' when it is loaded",
                variable.definition.name
            ),
        }
    }

    /// Whether any signature writes the variable, as far as is known yet.
    fn is_written(&self, index: usize) -> bool {
        let state = &self.cx.state;
        let name = &state.variables.all[index].cell.name;
        state.knowledge.written.contains(name)
    }

    pub(in crate::legalize) fn read_variable(&mut self, index: usize) -> Result<Value> {
        let initial = self.initial_value(index)?;
        let is_constant = self.cx.state.is_initializing || !self.is_written(index);
        let variable = &self.cx.state.variables.all[index];
        match initial {
            Some(tensor) if is_constant => Ok(self.b.constant(tensor)),
            None if !variable.is_assigned => bail!(
                "variable '{}' has no saved value\nfreeze the graph, or export a SavedModel",
                variable.definition.name
            ),
            _ => variable.cell.read(&mut self.b),
        }
    }

    /// Keras on JAX assigns its variables their own values after every call. They are constants all the same.
    fn holds_already(&self, index: usize, value: Value) -> bool {
        match &self.cx.state.variables.all[index].initial {
            Initial::Known(tensor) => {
                !self.is_written(index) && self.b.as_constant(value) == Some(tensor)
            }
            _ => false,
        }
    }

    /// A write by the init op emits nothing, and gives the variable its initial value.
    pub(super) fn write_variable(&mut self, index: usize, value: Value) -> Result<()> {
        if self.holds_already(index, value) {
            return Ok(());
        }
        let state = &mut self.cx.state;
        let variable = &mut state.variables.all[index];
        if state.is_initializing {
            let known = self.b.as_constant(value).cloned();
            variable.initial = known.map_or(Initial::Computed, Initial::Known);
            return Ok(());
        }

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

    /// For a node of the init op that would have changed these variables, but could not be lowered.
    pub(in crate::legalize) fn forget_initial_values(&mut self, items: &[Item]) {
        if !self.cx.state.is_initializing {
            return;
        }
        for item in items {
            if let Item::Variable(index) = item {
                self.cx.state.variables.all[*index].initial = Initial::Computed;
            }
        }
    }

    /// Assigns the runtime's variables their initial values.
    pub(super) fn initialize_variables(&mut self) -> Result<()> {
        for index in 0..self.cx.state.variables.all.len() {
            if self.is_written(index)
                && let Some(tensor) = self.initial_value(index)?
            {
                let value = self.b.constant(tensor);
                let cell = &self.cx.state.variables.all[index].cell;
                cell.write(&mut self.b, value)?;
            }
        }
        Ok(())
    }
}
