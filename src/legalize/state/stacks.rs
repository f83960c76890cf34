//! TF1's stacks. Only control edges order their ops, so they live in run-time variables, not in the dataflow.
//!
//! One variable holds all elements flattened, and another their shapes. Each starts with a dummy entry, since the
//! runtime cannot keep an empty variable.

use super::Cell;
use super::lists::one_tensor;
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
    origin: Origin,
    data: Cell,
    shapes: Cell,
}

fn create(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (origin, stacks) = (s.b.origin.clone(), &mut s.cx.state.stacks);
    let cell = |part, dtype| Cell {
        name: format!("{}:{part}", origin.path()),
        ty: Type::of_rank(dtype, Some(1)),
    };
    let stack = Stack {
        data: cell("data", n.attr("elem_type")?),
        shapes: cell("shapes", DType::I32),
        origin,
    };
    for cell in [&stack.data, &stack.shapes] {
        let dummy = s.b.constant(Tensor::zeros(cell.ty.dtype, &[1]));
        cell.write(&mut s.b, dummy)?;
    }
    stacks.push(stack);
    Ok(vec![Item::Stack(stacks.len() - 1)])
}

fn index(item: &Item) -> Result<usize> {
    if let Item::Stack(index) = item {
        Ok(*index)
    } else {
        unsupported!("it needs a stack that the model itself makes")
    }
}

fn push(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [handle, value] = n.items()?;
    let (value, b, state) = (s.tensor(value)?, &mut s.b, &mut s.cx.state);
    let stack = &state.stacks[index(handle)?];
    let known = state
        .knowledge
        .stack_shapes
        .entry(stack.origin.clone())
        .or_insert_with(|| Shape(b.ty(value).sizes()));
    *known = Shape(
        known
            .with_dtype(b.dtype(value))
            .join(b.ty(value))
            .and_then(|ty| ty.sizes()),
    );
    for (cell, entry) in [
        (&stack.data, b.reshape_to(value, &[-1])?),
        (&stack.shapes, b.shape(value)?),
    ] {
        let old = cell.read(b)?;
        let new = b.concat(&[old, entry], 0)?;
        cell.write(b, new)?;
    }
    one_tensor(value)
}

fn pop(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (b, stack) = (&mut s.b, &s.cx.state.stacks[index(&n.items::<1>()?[0])?]);
    let Some(known @ Shape(Some(sizes))) = s.cx.state.knowledge.stack_shapes.get(&stack.origin)
    else {
        unsupported!("the rank of the stack's elements is unknown");
    };
    let rank = b.int(sizes.len() as i64);
    let shape = take_last(b, &stack.shapes, rank)?;
    let count = b.reduce(Code::ReduceProd, shape, &[0], false)?;
    let flat = take_last(b, &stack.data, count)?;
    let value = b.reshape(flat, shape)?;
    one_tensor(b.assume_type(value, &known.with_dtype(stack.data.ty.dtype))?)
}

fn take_last(b: &mut Builder, cell: &Cell, count: Value) -> Result<Value> {
    let all = cell.read(b)?;
    let len = b.dim(all, 0)?;
    let kept = b.sub(len, count)?;
    let (start, kept, count) = (b.ints(&[0]), b.pack(&[kept], 0)?, b.pack(&[count], 0)?);
    let rest = b.apply(Code::Slice, &[all, start, kept])?;
    cell.write(b, rest)?;
    b.apply(Code::Slice, &[all, kept, count])
}
