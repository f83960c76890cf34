//! TF1's TensorArray ops.
//!
//! Each takes the array's handle first, and last its *flow*: a dummy scalar that orders the accesses. Here the flow
//! stands for the contents, as a [`List`], and the handle only says whether the array may grow.

use super::lists::{as_list, concat_results, len_covering, one_list, split_into_list};
use super::{List, one_tensor};
use crate::ir::Value;
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::tf::Shape;
use anyhow::Result;
use std::rc::Rc;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("TensorArrayV3", create).ignoring(&[
            "clear_after_read",
            "identical_element_shapes",
            "tensor_array_name",
        ]),
        structural("TensorArrayWriteV3", write),
        structural("TensorArrayReadV3", read),
        structural("TensorArrayScatterV3", scatter),
        structural("TensorArrayGatherV3", gather),
        structural("TensorArraySplitV3", split),
        structural("TensorArrayConcatV3", concat).ignoring(&["element_shape_except0"]),
        structural("TensorArraySizeV3", size),
        structural("TensorArrayCloseV3", |_, _| Ok(Vec::new())),
    ]
}

fn create(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [len] = s.tensors(n.items()?)?;
    let shape = n.attr_or("element_shape", Shape(None))?;
    let element = shape.with_dtype(n.attr("dtype")?);
    let grows = n.flag("dynamic_size")?;

    let list = List::reserve(&s.b, element, len)?;
    Ok(vec![Item::Array { grows }, Item::List(Rc::new(list))])
}

fn write(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [index, value]) = operands(s, n)?;
    one_list(list.set(&mut s.b, index, value, grows(n))?)
}

fn read(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [index]) = operands(s, n)?;
    one_tensor(list.get(&mut s.b, index)?)
}

fn scatter(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [indices, rows]) = operands(s, n)?;
    let mut len = list.len(&mut s.b)?;
    if grows(n) {
        len = len_covering(&mut s.b, indices, len)?;
    }
    one_list(list.scatter(&mut s.b, indices, rows, len)?)
}

fn gather(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [indices]) = operands(s, n)?;
    let shape = n.attr_or("element_shape", Shape(None))?;
    let list = list.declaring(&shape.with_dtype(list.dtype()));
    one_tensor(list.gather(&mut s.b, indices)?)
}

fn split(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (_, [joined, lengths]) = operands(s, n)?;
    one_list(split_into_list(&mut s.b, joined, lengths)?)
}

fn concat(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, []) = operands(s, n)?;
    concat_results(&mut s.b, &list)
}

fn size(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, []) = operands(s, n)?;
    one_tensor(list.len(&mut s.b)?)
}

fn grows(n: &Node) -> bool {
    n.all_items().first() == Some(&Item::Array { grows: true })
}

/// The contents, which come last, and the tensors between the handle and them.
fn operands<const N: usize>(s: &mut Scope, n: &Node) -> Result<(Rc<List>, [Value; N])> {
    let list = as_list(n.all_items().last())?;
    let tensors = s.tensors(n.items_at(1, N + 2)?)?;
    Ok((list, tensors))
}
