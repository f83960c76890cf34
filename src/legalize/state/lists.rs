//! TF2's TensorList ops.

use super::List;
use crate::error::unsupported;
use crate::ir::{Dim, Type, Value, attrs};
use crate::legalize::node::Node;
use crate::legalize::registry::{Lowering, structural};
use crate::legalize::{Item, Scope};
use crate::ops::Builder;
use crate::schema::Code;
use crate::tensor::DType;
use anyhow::Result;
use std::rc::Rc;

pub(super) fn rows() -> Vec<Lowering> {
    vec![
        structural("TensorListReserve", |s, n| {
            let [shape, len] = s.tensors(n.items()?)?;
            one_list(List::reserve(
                &s.b,
                element_type(&s.b, shape, n.attr("element_dtype")?),
                len,
            )?)
        }),
        structural("EmptyTensorList", |s, n| {
            let ([shape, _most], zero) = (s.tensors(n.items()?)?, s.b.int(0));
            one_list(List::reserve(
                &s.b,
                element_type(&s.b, shape, n.attr("element_dtype")?),
                zero,
            )?)
        }),
        structural("TensorListFromTensor", |s, n| {
            let [rows, shape] = s.tensors(n.items()?)?;
            one_list(List::from_tensor(
                &s.b,
                element_type(&s.b, shape, s.b.dtype(rows)),
                rows,
            )?)
        }),
        structural("TensorListGetItem", |s, n| {
            let (list, [index, shape]) = operands(s, n)?;
            one_tensor(shaped(s, &list, shape).get(&mut s.b, index)?)
        }),
        structural("TensorListSetItem", |s, n| {
            let (list, [index, value]) = operands(s, n)?;
            one_list(list.set(
                &mut s.b,
                index,
                value,
                n.flag("resize_if_index_out_of_bounds")?,
            )?)
        }),
        structural("TensorListPushBack", |s, n| {
            let (list, [value]) = operands(s, n)?;
            one_list(list.push(&mut s.b, value)?)
        }),
        structural("TensorListPopBack", |s, n| {
            let (list, [_shape]) = operands(s, n)?;
            let (rest, last) = list.pop(&mut s.b)?;
            Ok(vec![Item::List(Rc::new(rest)), Item::Tensor(last)])
        }),
        structural("TensorListStack", stack),
        structural("TensorListGather", |s, n| {
            let (list, [indices, shape]) = operands(s, n)?;
            one_tensor(shaped(s, &list, shape).gather(&mut s.b, indices)?)
        }),
        structural("TensorListConcat TensorListConcatV2", |s, n| {
            let list = as_list(n.all_items().first())?;
            Ok(list.concat(&mut s.b)?.map(Item::Tensor).into())
        })
        .ignoring(&["element_shape"]),
        structural("TensorListSplit", |s, n| {
            let [joined, _shape, lengths] = s.tensors(n.items()?)?;
            one_list(split(&mut s.b, joined, lengths)?)
        }),
        structural("TensorListScatter TensorListScatterV2", scatter),
        structural("TensorListScatterIntoExistingList", |s, n| {
            let (list, [rows, indices]) = operands(s, n)?;
            let own = list.len(&mut s.b)?;
            let len = len_covering(&mut s.b, indices, own)?;
            one_list(list.scatter(&mut s.b, indices, rows, len)?)
        }),
        structural("TensorListResize", |s, n| {
            let (list, [len]) = operands(s, n)?;
            one_list(list.resize(&mut s.b, len)?)
        }),
        structural("TensorListLength", |s, n| {
            one_tensor(operands::<0>(s, n)?.0.len(&mut s.b)?)
        }),
        structural("TensorListElementShape", |s, n| {
            let shape = operands::<0>(s, n)?.0.element_shape(&mut s.b)?;
            one_tensor(s.b.cast(shape, n.attr("shape_type")?)?)
        }),
    ]
}

pub(super) fn one_list(list: List) -> Result<Vec<Item>> {
    Ok(vec![Item::List(Rc::new(list))])
}

pub(super) fn one_tensor(value: Value) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(value)])
}

pub(super) fn as_list(item: Option<&Item>) -> Result<Rc<List>> {
    if let Some(Item::List(list)) = item {
        Ok(list.clone())
    } else {
        unsupported!("it needs a list that the model itself makes")
    }
}

/// The list, and the tensors after it.
fn operands<const N: usize>(s: &mut Scope, n: &Node) -> Result<(Rc<List>, [Value; N])> {
    Ok((
        as_list(n.all_items().first())?,
        s.tensors(n.items_at(1, N + 1)?)?,
    ))
}

/// Reads a shape operand, in which -1 is an unknown extent and a scalar an unknown rank.
fn element_type(b: &Builder, shape: Value, dtype: DType) -> Type {
    let extent = |element: Option<Dim>| {
        element
            .filter(|dim| dim.value().is_none_or(|size| size >= 0))
            .unwrap_or_else(Dim::fresh)
    };
    let elements = b
        .fact(shape)
        .elements()
        .filter(|_| b.ty(shape).rank() == Some(1));
    Type {
        dims: elements.map(|elements| elements.into_iter().map(extent).collect()),
        ..Type::unranked(dtype)
    }
}

fn shaped(s: &Scope, list: &List, shape: Value) -> List {
    list.declaring(&element_type(&s.b, shape, list.dtype()))
}

fn stack(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [shape]) = operands(s, n)?;
    let stacked = shaped(s, &list, shape).stack(&mut s.b)?;
    // TensorFlow checks the length and the element shape here, so both are known from here on.
    let len = Dim::from_declared(n.attr_or("num_elements", -1)?);
    let mut promised = element_type(&s.b, shape, list.dtype());
    promised
        .dims
        .iter_mut()
        .for_each(|dims| dims.insert(0, len));
    one_tensor(s.b.assume_type(stacked, &promised).unwrap_or(stacked))
}

fn scatter(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [rows, indices, shape] = s.tensors(n.items_at(0, n.all_items().len().clamp(3, 4))?)?;
    let (zero, element) = (s.b.int(0), element_type(&s.b, shape, s.b.dtype(rows)));
    let least = n
        .all_items()
        .get(3)
        .map_or(Ok(zero), |item| s.tensor(item))?;
    let len = len_covering(&mut s.b, indices, least)?;
    one_list(List::reserve(&s.b, element, zero)?.scatter(&mut s.b, indices, rows, len)?)
}

/// The length that has room for all `indices`, and is at least `least`.
pub(super) fn len_covering(b: &mut Builder, indices: Value, least: Value) -> Result<Value> {
    let last = b.reduce(Code::ReduceMax, indices, &[0], false)?;
    let needed = b.add(last, 1.0)?;
    b.maximum(needed, least)
}

pub(super) fn split(b: &mut Builder, joined: Value, lengths: Value) -> Result<List> {
    let (count, axis) = (
        b.known(
            b.dims(lengths)?.first().copied().unwrap_or(Dim::ONE),
            "the number of pieces",
        )?,
        b.int(0),
    );
    let pieces = b.emit_several(
        Code::SplitV,
        &[joined, lengths, axis],
        attrs![NUM_SPLITS = count],
    )?;
    Ok(List::of_values(Type::unranked(b.dtype(joined)), pieces))
}
