//! TF2's TensorList ops. Each reads its operands, and leaves the work to [`List`].

use super::{List, one_tensor};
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
        structural("TensorListReserve", reserve),
        structural("EmptyTensorList", empty),
        structural("TensorListFromTensor", from_tensor),
        structural("TensorListGetItem", get_item),
        structural("TensorListSetItem", set_item),
        structural("TensorListPushBack", push_back),
        structural("TensorListPopBack", pop_back),
        structural("TensorListStack", stack).ignoring(&["num_elements"]),
        structural("TensorListGather", gather),
        structural("TensorListConcat TensorListConcatV2", concat).ignoring(&["element_shape"]),
        structural("TensorListSplit", split),
        structural("TensorListScatter TensorListScatterV2", scatter),
        structural("TensorListScatterIntoExistingList", scatter_into_existing),
        structural("TensorListResize", resize),
        structural("TensorListLength", length),
        structural("TensorListElementShape", element_shape),
    ]
}

fn reserve(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [shape, len] = s.tensors(n.items()?)?;
    let element = element_type(&s.b, shape, n.attr("element_dtype")?);
    one_list(List::reserve(&s.b, element, len)?)
}

fn empty(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    if holds_variants(n)? {
        unsupported!("a list of lists has no dense form");
    }
    let [shape, _max_num_elements] = s.tensors(n.items()?)?;
    let zero = s.b.int(0);
    let element = element_type(&s.b, shape, n.attr("element_dtype")?);
    one_list(List::reserve(&s.b, element, zero)?)
}

fn from_tensor(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    if holds_variants(n)? {
        let rows = as_list(n.all_items().first())?;
        return one_list(rows.as_vector(false));
    }
    let [rows, shape] = s.tensors(n.items()?)?;
    let element = element_type(&s.b, shape, s.b.dtype(rows));
    one_list(List::from_tensor(&s.b, element, rows)?)
}

fn get_item(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [index, shape]) = operands(s, n)?;
    if holds_variants(n)? {
        return one_tensor(list.get(&mut s.b, index)?);
    }
    let list = with_element_shape(&s.b, &list, shape);
    one_tensor(list.get(&mut s.b, index)?)
}

fn set_item(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    if let [_, _, Item::List(_)] = n.all_items() {
        unsupported!("a list of lists has no dense form");
    }
    let (list, [index, value]) = operands(s, n)?;
    let grows = n.flag("resize_if_index_out_of_bounds")?;
    one_list(list.set(&mut s.b, index, value, grows)?)
}

fn push_back(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [value]) = operands(s, n)?;
    one_list(list.push(&mut s.b, value)?)
}

fn pop_back(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [_shape]) = operands(s, n)?;
    let (rest, last) = list.pop(&mut s.b)?;
    Ok(vec![Item::List(Rc::new(rest)), Item::Tensor(last)])
}

fn stack(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [shape]) = operands(s, n)?;
    if holds_variants(n)? {
        return one_list(list.as_vector(true));
    }
    let list = with_element_shape(&s.b, &list, shape);
    let stacked = list.stack(&mut s.b)?;

    // TensorFlow checks the length and the element shape here, so both are known from here on.
    let len = Dim::from_declared(n.attr_or("num_elements", -1)?);
    let mut promised = element_type(&s.b, shape, list.dtype());
    if let Some(dims) = &mut promised.dims {
        dims.insert(0, len);
    }
    one_tensor(s.b.assume_type(stacked, &promised).unwrap_or(stacked))
}

fn gather(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [indices, shape]) = operands(s, n)?;
    let list = with_element_shape(&s.b, &list, shape);
    one_tensor(list.gather(&mut s.b, indices)?)
}

fn concat(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let list = as_list(n.all_items().first())?;
    concat_results(&mut s.b, &list)
}

fn split(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let [joined, _shape, lengths] = s.tensors(n.items()?)?;
    one_list(split_into_list(&mut s.b, joined, lengths)?)
}

fn scatter(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    // Only V2 has this operand, after the three that both forms share.
    const NUM_ELEMENTS: usize = 3;
    let num_elements = n.all_items().get(NUM_ELEMENTS);
    let input_count = NUM_ELEMENTS + usize::from(num_elements.is_some());
    let [rows, indices, shape] = s.tensors(n.items_at(0, input_count)?)?;

    let zero = s.b.int(0);
    let element = element_type(&s.b, shape, s.b.dtype(rows));
    let least = match num_elements {
        Some(item) => s.tensor(item)?,
        None => zero,
    };
    let len = len_covering(&mut s.b, indices, least)?;

    let empty = List::reserve(&s.b, element, zero)?;
    one_list(empty.scatter(&mut s.b, indices, rows, len)?)
}

fn scatter_into_existing(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [rows, indices]) = operands(s, n)?;
    let old_len = list.len(&mut s.b)?;
    let len = len_covering(&mut s.b, indices, old_len)?;
    one_list(list.scatter(&mut s.b, indices, rows, len)?)
}

fn resize(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, [len]) = operands(s, n)?;
    one_list(list.resize(&mut s.b, len)?)
}

fn length(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, []) = operands(s, n)?;
    one_tensor(list.len(&mut s.b)?)
}

fn element_shape(s: &mut Scope, n: &Node) -> Result<Vec<Item>> {
    let (list, []) = operands(s, n)?;
    let shape = list.element_shape(&mut s.b);
    one_tensor(s.b.cast(shape, n.attr("shape_type")?)?)
}

/// The shape that such a node states is the variant's, not that of the row inside.
fn holds_variants(n: &Node) -> Result<bool> {
    Ok(n.attr_or("element_dtype", DType::F32)? == DType::Variant)
}

/// The list, and the tensors after it.
fn operands<const N: usize>(s: &mut Scope, n: &Node) -> Result<(Rc<List>, [Value; N])> {
    let list = as_list(n.all_items().first())?;
    let tensors = s.tensors(n.items_at(1, N + 1)?)?;
    Ok((list, tensors))
}

/// Reads a shape operand, in which -1 is an unknown extent and a scalar an unknown rank.
fn element_type(b: &Builder, shape: Value, dtype: DType) -> Type {
    if b.ty(shape).rank() != Some(1) {
        return Type::unranked(dtype);
    }
    let Some(elements) = b.fact(shape).elements() else {
        return Type::unranked(dtype);
    };

    let extent = |element: Option<Dim>| match element {
        Some(dim) if dim.value().is_none_or(|size| size >= 0) => dim,
        _ => Dim::fresh(),
    };
    let dims: Vec<_> = elements.into_iter().map(extent).collect();
    Type::new(dtype, dims)
}

fn with_element_shape(b: &Builder, list: &List, shape: Value) -> List {
    list.declaring(&element_type(b, shape, list.dtype()))
}

/// The results of a node that gives one list.
pub(super) fn one_list(list: List) -> Result<Vec<Item>> {
    Ok(vec![Item::List(Rc::new(list))])
}

pub(super) fn as_list(item: Option<&Item>) -> Result<Rc<List>> {
    let Some(Item::List(list)) = item else {
        unsupported!("it needs a list that the model itself makes")
    };
    Ok(list.clone())
}

/// The length that has room for all `indices`, and is at least `least`.
pub(super) fn len_covering(b: &mut Builder, indices: Value, least: Value) -> Result<Value> {
    let last = b.reduce(Code::ReduceMax, indices, &[0], false)?;
    let needed = b.add(last, 1.0)?;
    b.maximum(needed, least)
}

/// The results of a node that concatenates `list`: the joined elements, and the length of each as int64.
pub(super) fn concat_results(b: &mut Builder, list: &List) -> Result<Vec<Item>> {
    let concatenation = list.concat(b)?;
    let lengths = b.cast(concatenation.lengths, DType::I64)?;
    Ok(vec![
        Item::Tensor(concatenation.joined),
        Item::Tensor(lengths),
    ])
}

/// Cuts `joined` along its first axis into pieces of `lengths`.
pub(super) fn split_into_list(b: &mut Builder, joined: Value, lengths: Value) -> Result<List> {
    let count = b.dims(lengths)?.first().copied().unwrap_or(Dim::ONE);
    let count = b.known(count, "the number of pieces")?;

    let axis = b.int(0);
    let operands = [joined, lengths, axis];
    let pieces = b.emit_several(Code::SplitV, &operands, attrs![NUM_SPLITS = count])?;
    Ok(List::of_values(Type::unranked(b.dtype(joined)), pieces))
}
