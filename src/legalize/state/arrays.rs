//! TF1's TensorArray ops. The flow, a dummy scalar that orders the accesses, stands for the contents.

use super::List;
use super::lists::{as_list, len_covering, one_list, one_tensor, split};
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
        structural("TensorArrayWriteV3", |s, n| {
            let (list, [index, value]) = operands(s, n)?;
            one_list(list.set(&mut s.b, index, value, grows(n))?)
        }),
        structural("TensorArrayReadV3", |s, n| {
            let (list, [index]) = operands(s, n)?;
            one_tensor(list.get(&mut s.b, index)?)
        }),
        structural("TensorArrayScatterV3", |s, n| {
            let (list, [indices, rows]) = operands(s, n)?;
            let own = list.len(&mut s.b)?;
            let len = if grows(n) {
                len_covering(&mut s.b, indices, own)?
            } else {
                own
            };
            one_list(list.scatter(&mut s.b, indices, rows, len)?)
        }),
        structural("TensorArrayGatherV3", |s, n| {
            let (list, [indices]) = operands(s, n)?;
            let element = n
                .attr_or("element_shape", Shape(None))?
                .with_dtype(list.dtype());
            one_tensor(list.declaring(&element).gather(&mut s.b, indices)?)
        }),
        structural("TensorArraySplitV3", |s, n| {
            let (_, [joined, lengths]) = operands(s, n)?;
            one_list(split(&mut s.b, joined, lengths)?)
        }),
        structural("TensorArrayConcatV3", |s, n| {
            Ok(operands::<0>(s, n)?
                .0
                .concat(&mut s.b)?
                .map(Item::Tensor)
                .into())
        })
        .ignoring(&["element_shape_except0"]),
        structural("TensorArraySizeV3", |s, n| {
            one_tensor(operands::<0>(s, n)?.0.len(&mut s.b)?)
        }),
        structural("TensorArrayCloseV3", |_, _| Ok(Vec::new())),
    ]
}

fn create(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let ([len], element) = (
        s.tensors(n.items()?)?,
        n.attr_or("element_shape", Shape(None))?
            .with_dtype(n.attr("dtype")?),
    );
    Ok(vec![
        Item::Array {
            grows: n.flag("dynamic_size")?,
        },
        Item::List(Rc::new(List::reserve(&s.b, element, len)?)),
    ])
}

fn grows(n: &Node) -> bool {
    n.all_items().first() == Some(&Item::Array { grows: true })
}

/// The contents, which come last, and the tensors between the handle and them.
fn operands<const N: usize>(s: &mut Scope, n: &Node) -> Result<(Rc<List>, [Value; N])> {
    Ok((
        as_list(n.all_items().last())?,
        s.tensors(n.items_at(1, N + 2)?)?,
    ))
}
