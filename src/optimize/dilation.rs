//! Dilated convolutions that TensorFlow spells as SpaceToBatchND, a plain convolution and BatchToSpaceND.

use super::pattern::require;
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, MAX_TRACKED_ELEMENTS, Op, Value};
use crate::ops::{self, Builder, Class, Site, Window};
use crate::schema::keys::{DILATION_D_FACTOR, DILATION_H_FACTOR, DILATION_W_FACTOR};
use crate::schema::{Code, Padding};
use crate::tensor::Tensor;

pub const RULES: &[Rule] = rules![dilate_convolution: BatchToSpaceNd];

/// How many ops back a padding is traced.
const MAX_DEPTH: usize = 12;

/// The three ops are a dilated VALID convolution of the input with the paddings less the crops around it.
fn dilate_convolution(b: &mut Builder, op: &Op) -> Option<Value> {
    let conv = b.sole_source(before_reshapes(b, op.inputs[0]))?;
    let window = Window::per_axis(&conv.attrs, &filter_size(b, &conv)?);
    require(
        window
            .iter()
            .all(|axis| (axis.stride, axis.dilation, axis.padding) == (1, 1, Padding::Valid)),
    )?;
    let split = b.made_by(before_reshapes(b, conv.inputs[0]), Code::SpaceToBatchNd)?;
    let mut block = b.fact(op.inputs[1]).ints()?;
    require(
        b.fact(split.inputs[1]).ints()? == block && b.rank(op.output()).ok()? == block.len() + 2,
    )?;
    let mut margins: Vec<_> = (0..2 * block.len())
        .map(|end| surplus(b, split.inputs[2], op.inputs[2], end))
        .collect::<Option<_>>()?;

    let added = added_axis(
        b,
        [split.output(), op.inputs[0]],
        [conv.inputs[0], conv.output()],
    )?;
    let mut x = split.inputs[0];
    if let Some(axis) = added {
        block.insert(axis - 1, 1);
        margins.splice(2 * (axis - 1)..2 * (axis - 1), [0, 0]);
        x = b.expand_dims(x, axis as i64).ok()?;
    }
    require(block.len() == window.len())?;
    if margins.iter().any(|&margin| margin != 0) {
        x = b
            .pad(x, &[&[[0, 0]], margins.as_chunks().0, &[[0, 0]]].concat())
            .ok()?;
    }
    let keys = [DILATION_W_FACTOR, DILATION_H_FACTOR, DILATION_D_FACTOR];
    let attrs = keys
        .into_iter()
        .zip(block.into_iter().rev())
        .fold(conv.attrs.clone(), |all, (key, step)| all.with(key, step));
    b.origin = conv.origin.clone();
    let y = b
        .emit(conv.code, &[&[x], &conv.inputs[1..]].concat(), attrs)
        .ok()?;
    added.map_or(Some(y), |axis| b.squeeze(y, &[axis as i64]).ok())
}

/// The spatial extents of a convolution's filter.
fn filter_size(b: &Builder, conv: &Op) -> Option<Vec<Dim>> {
    let axes = match conv.code {
        Code::Conv2d | Code::DepthwiseConv2d => 1..3,
        Code::Conv3d => 0..3,
        _ => return None,
    };
    Some(b.dims(conv.inputs[1]).ok()?.get(axes)?.to_vec())
}

fn before_reshapes(b: &Builder, mut value: Value) -> Value {
    while let Some(op) = b
        .source(value)
        .filter(|op| matches!(op.code, Code::Reshape | Code::Squeeze | Code::ExpandDims))
    {
        value = op.inputs[0];
    }
    value
}

/// The spatial axis of size one, if any, by which both `inner` values differ from the `outer` ones.
fn added_axis(b: &Builder, outer: [Value; 2], inner: [Value; 2]) -> Option<Option<usize>> {
    let explains = |added: &Option<usize>| {
        outer.iter().zip(inner).all(|(&outer, inner)| {
            let Ok(mut dims) = b.dims(outer) else {
                return false;
            };
            if let Some(axis) = *added {
                dims.insert(axis, Dim::ONE);
            }
            b.ty(inner).dims == Some(dims)
        })
    };
    [None]
        .into_iter()
        .chain((1..b.rank(outer[0]).ok()?).map(Some))
        .find(explains)
}

/// By how much an element of the paddings exceeds that of the crops, if that is fixed and not negative.
///
/// Under dynamic sizes, both have the same run-time amount added, which rounds the size up to whole blocks.
fn surplus(b: &mut Builder, paddings: Value, crops: Value, index: usize) -> Option<i64> {
    let (padding, crop) = (
        trace(b, paddings, index, MAX_DEPTH),
        trace(b, crops, index, MAX_DEPTH),
    );
    require(padding.unknown == crop.unknown)?;
    padding
        .known
        .checked_sub(crop.known)
        .filter(|&surplus| surplus >= 0)
}

/// An integer as a constant plus at most one element of a computed tensor.
struct Amount {
    known: i64,
    unknown: Option<(Value, usize)>,
}

fn trace(b: &mut Builder, value: Value, index: usize, depth: usize) -> Amount {
    let known = b
        .fact(value)
        .elements()
        .and_then(|elements| elements[index]?.value());
    let traced = match known {
        Some(known) => Some(Amount {
            known,
            unknown: None,
        }),
        None => depth
            .checked_sub(1)
            .and_then(|depth| trace_source(b, value, index, depth)),
    };
    traced.unwrap_or(Amount {
        known: 0,
        unknown: Some((value, index)),
    })
}

fn trace_source(b: &mut Builder, value: Value, index: usize, depth: usize) -> Option<Amount> {
    let op = b.source(value).filter(|op| op.outputs.len() == 1)?;
    if op.code != Code::Add {
        let (source, index) = moved_from(b, &op, index)?;
        return Some(trace(b, source, index, depth));
    }
    let [x, y] = [op.inputs[0], op.inputs[1]].map(|term| {
        let own = b
            .ty(term)
            .count()
            .filter(|&own| own == 1 || Some(own) == b.ty(value).count())?;
        Some(trace(b, term, index % own, depth))
    });
    let (x, y) = (x?, y?);
    require(x.unknown.is_none() || y.unknown.is_none())?;
    Some(Amount {
        known: x.known.checked_add(y.known)?,
        unknown: x.unknown.or(y.unknown),
    })
}

/// The operand's element that an op copies to `index`, found by running the op on the elements' numbers.
fn moved_from(b: &mut Builder, op: &Op, index: usize) -> Option<(Value, usize)> {
    let row = ops::row(op.code)
        .ok()
        .filter(|row| matches!(row.class, Class::View | Class::Move))?;
    let (mut inputs, mut places) = (op.inputs.clone(), Vec::new());
    for operand in row.data_operands(&Site::of(b, op)) {
        let (source, first) = (op.inputs[operand], places.len() as i64);
        let count = b
            .ty(source)
            .count()
            .filter(|&count| count <= MAX_TRACKED_ELEMENTS)?;
        places.extend((0..count).map(|index| (source, index)));
        let numbers = Tensor::from_vec(
            &b.ty(source).shape()?,
            (first..places.len() as i64).collect(),
        );
        inputs[operand] = b.constant(numbers);
    }
    let numbers = b.result_facts(op.code, &inputs, &op.attrs).ok()??[0].ints()?;
    places.get(*numbers.get(index)? as usize).copied()
}
