//! Ops that read a shape, change one, or make a tensor from one.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Shape VariableShape", |b, n| shape(b, n, n.input()?)),
        several("ShapeN", |b, n| {
            n.all_inputs().iter().map(|&x| shape(b, n, x)).collect()
        }),
        direct("Rank", Code::Rank),
        one("Size", |b, n| {
            let shape = shape(b, n, n.input()?)?;
            b.reduce(Code::ReduceProd, shape, &[0], false)
        }),
        one("Reshape", reshape),
        direct("ExpandDims", Code::ExpandDims),
        one("Squeeze", |b, n| {
            b.emit(
                Code::Squeeze,
                &[n.input()?],
                attrs![SQUEEZE_DIMS = n.attr_or("squeeze_dims", vec![])?],
            )
        }),
        direct("Transpose", Code::Transpose),
        direct("BroadcastTo", Code::BroadcastTo),
        direct("BroadcastArgs", Code::BroadcastArgs),
        several("BroadcastGradientArgs", broadcast_axes),
        direct("Tile", Code::Tile),
        direct("Range", Code::Range),
        one("LinSpace", evenly_spaced),
        one("Fill", |b, n| {
            let [shape, value] = n.inputs()?;
            let (shape, value) = (as_vector(b, shape)?, b.reshape_to(value, &[])?);
            b.apply(Code::Fill, &[shape, value])
        }),
        one("Empty", |b, n| {
            let zero = b.constant(Tensor::zeros(n.attr("dtype")?, &[]));
            b.apply(Code::Fill, &[n.input()?, zero])
        })
        .ignoring(&["init"]),
        one("ZerosLike", zeros_like),
        one("OnesLike", |b, n| b.fill_like(n.input()?, 1.0)),
    ]
}

fn shape(b: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    b.emit(
        Code::Shape,
        &[x],
        attrs![OUT_TYPE = n.attr_or("out_type", DType::I32)?],
    )
}

/// TensorFlow takes a scalar for a shape of one axis.
fn as_vector(b: &mut Builder, shape: Value) -> Result<Value> {
    if b.ty(shape).rank().is_some_and(|rank| rank != 1) {
        b.reshape_to(shape, &[-1])
    } else {
        Ok(shape)
    }
}

fn reshape(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, shape] = n.inputs()?;
    let shape = as_vector(b, shape)?;
    b.reshape(x, shape)
}

fn zeros_like(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    match b.ty(x).shape() {
        Some(shape) => Ok(b.constant(Tensor::zeros(b.dtype(x), &shape))),
        None => b.apply(Code::ZerosLike, &[x]),
    }
}

/// For each of two shapes, the axes of their broadcast where it has size one. Equal shapes have none.
fn broadcast_axes(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, y] = n.inputs()?;
    let (x_len, y_len, one) = (b.dim(x, 0)?, b.dim(y, 0)?, b.scalar_like(x, 1.0));
    let rank = b.maximum(x_len, y_len)?;
    let mut aligned = |shape, len| {
        let added = b.sub(rank, len)?;
        let added = b.vector(&[added])?;
        let ones = b.apply(Code::Fill, &[added, one])?;
        b.concat(&[ones, shape], 0)
    };
    let shapes = [aligned(x, x_len)?, aligned(y, y_len)?];
    let sizes_differ = b.not_equal(shapes[0], shapes[1])?;
    let (any_size, length) = (
        b.reduce(Code::ReduceAny, sizes_differ, &[0], false)?,
        b.not_equal(x_len, y_len)?,
    );
    let differ = b.or(any_size, length)?;
    let axes = |shape| {
        let is_one = b.equal(shape, 1)?;
        let is_listed = b.and(is_one, differ)?;
        b.true_places(is_listed, b.dtype(x))
    };
    shapes.into_iter().map(axes).collect()
}

fn evenly_spaced(b: &mut Builder, n: &Node) -> Result<Value> {
    let [start, stop, count] = n.inputs()?;
    let count = b.narrow_indices(count)?;
    let (places, gaps) = (b.iota(count)?, b.sub(count, 1)?);
    let gaps = b.maximum(gaps, 1)?;
    let (steps, divisor) = (
        b.cast(places, b.dtype(start))?,
        b.cast(gaps, b.dtype(start))?,
    );
    let span = b.sub(stop, start)?;
    let step = b.div(span, divisor)?;
    let distances = b.mul(steps, step)?;
    let (points, is_last) = (b.add(start, distances)?, b.equal(places, gaps)?);
    b.select(is_last, stop, points)
}
