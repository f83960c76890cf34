//! Changes to a decoded graph that leave it a valid protobuf, so that they reach the lowerings.

use super::{Random, huge_size, pick};
use crate::tf::proto::attr_value::Value;
use crate::tf::proto::{self};
use prost::Message;
use std::sync::LazyLock;

const INTEGERS: [i64; 18] = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    7,
    40,
    1 << 16,
    -1,
    -1,
    -2,
    -5,
    0x7fff_ffff,
    -0x8000_0000,
    i64::MAX,
    i64::MIN,
];
const FLOATS: [f32; 7] = [0.0, 1.0, -1.0, 1e30, 1e-40, f32::INFINITY, f32::NAN];
const WORDS: [&str; 9] = [
    "", "SAME", "VALID", "EXPLICIT", "NCHW", "NDHWC", "REFLECT", "ab,b->", "...a->aa",
];

/// TensorFlow numbers its dtypes from 0, which is invalid, to uint64.
const DTYPES: usize = 24;

static FAMILIES: LazyLock<Vec<crate::OpFamily>> = LazyLock::new(crate::supported_ops);

pub fn mutate(graph: &mut proto::Graph, random: &mut Random) {
    if random.below(5) == 0 {
        return enlarge(&mut graph.node, random);
    }
    for _ in 0..1 + random.below(3) {
        let functions = graph
            .library
            .as_mut()
            .map_or(&mut [][..], |library| &mut library.function);
        if functions.is_empty() || random.below(3) == 0 {
            nodes(&mut graph.node, random);
            continue;
        }
        let encoded = &mut functions[random.below(functions.len())];
        let Ok(mut function) = proto::Function::decode(encoded.clone()) else {
            continue;
        };
        match (random.below(16), &mut function.signature) {
            (0, Some(signature)) => resize(&mut signature.input_arg, random),
            (1, Some(signature)) => resize(&mut signature.output_arg, random),
            _ => nodes(&mut function.node_def, random),
        }
        *encoded = function.encode_to_vec().into();
    }
}

/// Makes one size huge in all inputs, so that the model mostly stays valid.
fn enlarge(nodes: &mut [proto::Node], random: &mut Random) {
    let attributes = nodes.iter_mut().flat_map(|node| &mut node.attr);
    let mut extents = Vec::new();
    for holder in attributes.filter_map(|entry| entry.value.as_mut()) {
        if let Some(Value::Shape(shape)) = &mut holder.value {
            extents.extend(&mut shape.dim);
        }
    }
    if extents.is_empty() {
        return;
    }

    let old = pick(&extents, random).size;
    let new = huge_size(random);
    for extent in extents.into_iter().filter(|extent| extent.size == old) {
        extent.size = new.into();
    }
}

fn nodes(nodes: &mut [proto::Node], random: &mut Random) {
    if nodes.is_empty() {
        return;
    }

    let other = pick(nodes, random).name.clone();
    let node = &mut nodes[random.below(nodes.len())];
    match random.below(14) {
        0 | 6 | 7 => node.op = another_op(&node.op, random),
        1 if !node.input.is_empty() => resize(&mut node.input, random),
        2 | 3 if !node.input.is_empty() => {
            change_one(&mut node.input, random, |input, _| *input = other)
        }
        4 if node.input.len() > 1 => node.input.rotate_left(1),
        5 => resize(&mut node.attr, random),
        _ => change_one(&mut node.attr, random, |entry, random| {
            if let Some(holder) = &mut entry.value
                && let Some(value) = &mut holder.value
            {
                attribute(value, random);
            }
        }),
    }
}

/// An op of the same family is more likely to find the operands and attributes that it needs.
fn another_op(op: &str, random: &mut Random) -> String {
    let family = match FAMILIES.iter().find(|family| family.ops.contains(&op)) {
        Some(own) if random.below(3) > 0 => own,
        _ => pick(&FAMILIES, random),
    };
    pick(&family.ops, random).to_string()
}

fn attribute(value: &mut Value, random: &mut Random) {
    match value {
        Value::I(value) => integer(value, random),
        Value::F(value) => *value = *pick(&FLOATS, random),
        Value::B(flag) => *flag = !*flag,
        Value::S(text) => *text = (*pick(&WORDS, random)).into(),
        Value::Type(dtype) => *dtype = random.below(DTYPES) as i32,
        Value::Shape(value) => shape(value, random),
        Value::Tensor(value) => tensor(value, random),
        Value::List(list) if random.below(3) == 0 => {
            resize(&mut list.i, random);
            resize(&mut list.r#type, random);
            resize(&mut list.func, random);
        }
        Value::List(list) => {
            change_one(&mut list.i, random, integer);
            change_one(&mut list.shape, random, shape);
        }
        Value::Func(_) | Value::Placeholder(_) => *value = Value::I(0),
    }
}

fn integer(value: &mut i64, random: &mut Random) {
    *value = *pick(&INTEGERS, random);
}

fn shape(shape: &mut proto::Shape, random: &mut Random) {
    match random.below(8) {
        0 => {
            *shape = proto::Shape {
                dim: Vec::new(),
                unknown_rank: !shape.unknown_rank,
            }
        }
        1 => shape.dim.push(proto::Extent {
            size: random.below(3) as i64,
        }),
        2 => resize(&mut shape.dim, random),
        3 => shape.dim.clear(),
        _ => change_one(&mut shape.dim, random, |extent, random| {
            integer(&mut extent.size, random)
        }),
    }
}

/// Listed values fit any shape, so the constant stays valid where packed ones would not.
fn tensor(tensor: &mut proto::Tensor, random: &mut Random) {
    let packed = std::mem::take(&mut tensor.tensor_content);
    for &bytes in packed.as_chunks().0 {
        tensor.int_val.push(i32::from_le_bytes(bytes));
        tensor.float_val.push(f32::from_le_bytes(bytes));
    }
    for &bytes in packed.as_chunks().0 {
        tensor.int64_val.push(i64::from_le_bytes(bytes));
    }

    match random.below(8) {
        0 => tensor.dtype = random.below(DTYPES) as i32,
        1..=3 => shape(tensor.tensor_shape.get_or_insert_default(), random),
        _ => {
            change_one(&mut tensor.int_val, random, |value, random| {
                *value = *pick(&INTEGERS, random) as i32
            });
            change_one(&mut tensor.int64_val, random, integer);
            change_one(&mut tensor.float_val, random, |value, random| {
                *value = *pick(&FLOATS, random)
            });
        }
    }
}

fn change_one<T>(items: &mut [T], random: &mut Random, change: impl FnOnce(&mut T, &mut Random)) {
    if !items.is_empty() {
        change(&mut items[random.below(items.len())], random);
    }
}

/// Drops one item, or repeats one.
fn resize<T: Clone>(items: &mut Vec<T>, random: &mut Random) {
    match random.below(2) {
        _ if items.is_empty() => {}
        0 => drop(items.remove(random.below(items.len()))),
        _ => items.push(pick(items, random).clone()),
    }
}
