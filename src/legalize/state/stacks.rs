//! TF1's stacks. Only control edges order their ops, so they live in run-time variables, not in the dataflow.
//!
//! One variable holds all elements flattened, and another their shapes. Each starts with a dummy entry, since the
//! runtime cannot keep an empty variable.

use super::one_tensor;
use crate::compose::state::Cell;
use crate::error::unsupported;
use crate::ir::{Origin, Type, Value};
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::{DType, Tensor};
use crate::tf::Shape;
use anyhow::Result;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("StackV2", create).ignoring(&["stack_name"]),
        structural("StackPushV2", push).ignoring(&["swap_memory"]),
        structural("StackPopV2", pop).ignoring(&["elem_type"]),
        structural("StackCloseV2", |_, _| Ok(Vec::new())),
    ]
}

pub(super) struct Stack {
    /// The node that makes it, by which it is known again when the model is lowered once more.
    origin: Origin,
    data: Cell,
    shapes: Cell,
}

fn create(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let origin = s.b.origin.clone();
    let vector_cell = |part, dtype| Cell {
        name: format!("{}:{part}", origin.path()),
        ty: Type::of_rank(dtype, Some(1)),
    };
    let stack = Stack {
        data: vector_cell("data", n.attr("elem_type")?),
        shapes: vector_cell("shapes", DType::I32),
        origin,
    };

    for cell in [&stack.data, &stack.shapes] {
        let dummy = s.b.constant(Tensor::zeros(cell.ty.dtype, &[1]));
        cell.write(&mut s.b, dummy)?;
    }

    let stacks = &mut s.cx.state.stacks;
    stacks.push(stack);
    Ok(vec![Item::Stack(stacks.len() - 1)])
}

fn stack_index(handle: &Item) -> Result<usize> {
    let Item::Stack(index) = handle else {
        unsupported!("it needs a stack that the model itself makes")
    };
    Ok(*index)
}

fn push(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, value] = n.items()?;
    let value = s.tensor(value)?;
    let b = &mut s.b;
    let state = &mut s.cx.state;
    let stack = &state.stacks[stack_index(handle)?];

    // A pop knows of its result only what all pushes agree on.
    let ty = b.ty(value);
    let shapes = &mut state.knowledge.stack_shapes;
    let common = shapes
        .entry(stack.origin.clone())
        .or_insert_with(|| Shape(ty.sizes()));
    let joined = common.with_dtype(ty.dtype).join(ty);
    *common = Shape(joined.and_then(|joined| joined.sizes()));

    let flat = b.reshape_to(value, &[-1])?;
    let shape = b.shape(value)?;
    append(b, &stack.data, flat)?;
    append(b, &stack.shapes, shape)?;
    one_tensor(value)
}

fn pop(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle] = n.items()?;
    let b = &mut s.b;
    let state = &s.cx.state;
    let stack = &state.stacks[stack_index(handle)?];
    let Some(common @ Shape(Some(sizes))) = state.knowledge.stack_shapes.get(&stack.origin) else {
        unsupported!("the rank of the stack's elements is unknown");
    };

    let rank = b.int(sizes.len() as i64);
    let shape = take_last(b, &stack.shapes, rank)?;
    let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let flat = take_last(b, &stack.data, count)?;

    let value = b.reshape(flat, shape)?;
    let ty = common.with_dtype(stack.data.ty.dtype);
    one_tensor(b.assume_type(value, &ty)?)
}

/// Adds `entries` to the end of the vector in `cell`.
fn append(b: &mut Builder, cell: &Cell, entries: Value) -> Result<()> {
    let old = cell.read(b)?;
    let new = b.concat(&[old, entries], 0)?;
    cell.write(b, new)
}

/// Removes the last `count` entries from the vector in `cell`, and returns them.
fn take_last(b: &mut Builder, cell: &Cell, count: Value) -> Result<Value> {
    let all = cell.read(b)?;
    let len = b.dim(all, 0)?;
    let kept = b.sub(len, count)?;

    let start = b.ints(&[0]);
    let kept = b.pack(&[kept], 0)?;
    let count = b.pack(&[count], 0)?;
    let rest = b.apply(Code::Slice, &[all, start, kept])?;
    cell.write(b, rest)?;
    b.apply(Code::Slice, &[all, kept, count])
}
