//! Ops that read a shape, change one, or make a tensor from one.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Shape VariableShape", |b, n| shape(b, n, n.input()?)),
        several("ShapeN", shapes),
        direct("Rank", Code::Rank),
        one("Size", size),
        one("Reshape", reshape),
        direct("ExpandDims", Code::ExpandDims),
        one("Squeeze", squeeze),
        direct("Transpose", Code::Transpose),
        direct("BroadcastTo", Code::BroadcastTo),
        direct("BroadcastArgs", Code::BroadcastArgs),
        several("BroadcastGradientArgs", broadcast_axes),
        direct("Tile", Code::Tile),
        direct("Range", Code::Range),
        one("LinSpace", linspace),
        one("Fill", fill),
        one("Empty", empty).ignoring(&["init"]),
        one("ZerosLike", zeros_like),
        one("OnesLike", |b, n| b.fill_like(n.input()?, 1.0)),
    ]
}

/// The shape of `x`, in the dtype that the node asks for.
fn shape(b: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let dtype = n.attr_or("out_type", DType::I32)?;
    b.emit(Code::Shape, &[x], attrs![OUT_TYPE = dtype])
}

fn shapes(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    n.all_inputs().iter().map(|&x| shape(b, n, x)).collect()
}

fn size(b: &mut Builder, n: &Node) -> Result<Value> {
    let shape = shape(b, n, n.input()?)?;
    b.reduce(Code::ReduceProd, shape, &[0], false)
}

/// TensorFlow takes a scalar for a shape of one axis.
fn as_vector(b: &mut Builder, shape: Value) -> Result<Value> {
    match b.ty(shape).rank() {
        Some(1) | None => Ok(shape),
        Some(_) => b.flatten(shape),
    }
}

fn reshape(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, shape] = n.inputs()?;
    let shape = as_vector(b, shape)?;
    b.reshape(x, shape)
}

fn squeeze(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    let axes = n.attr_or("squeeze_dims", vec![])?;
    b.emit(Code::Squeeze, &[x], attrs![SQUEEZE_DIMS = axes])
}

/// For each of two shapes, the axes of their broadcast where it has size one. Equal shapes have none.
fn broadcast_axes(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x_shape, y_shape] = n.inputs()?;
    let dtype = b.dtype(x_shape);
    let x_rank = b.dim(x_shape, 0)?;
    let y_rank = b.dim(y_shape, 0)?;
    let one = b.scalar(dtype, 1.0);

    let rank = b.maximum(x_rank, y_rank)?;
    let x_missing = b.sub(rank, x_rank)?;
    let x_shape = prepend(b, x_shape, one, x_missing)?;
    let y_missing = b.sub(rank, y_rank)?;
    let y_shape = prepend(b, y_shape, one, y_missing)?;

    let extent_differs = b.not_equal(x_shape, y_shape)?;
    let any_extent_differs = b.reduce(Code::ReduceAny, extent_differs, &[0], false)?;
    let rank_differs = b.not_equal(x_rank, y_rank)?;
    let shapes_differ = b.or(any_extent_differs, rank_differs)?;

    let mut axes = Vec::new();
    for shape in [x_shape, y_shape] {
        let is_one = b.equal(shape, 1)?;
        let is_broadcast = b.and(is_one, shapes_differ)?;
        axes.push(b.true_places(is_broadcast, dtype)?);
    }
    Ok(axes)
}

/// Puts `count` copies of `element` before a vector.
fn prepend(b: &mut Builder, vector: Value, element: Value, count: Value) -> Result<Value> {
    let shape = b.vector(&[count])?;
    let copies = b.apply(Code::Fill, &[shape, element])?;
    b.concat(&[copies, vector], 0)
}

fn linspace(b: &mut Builder, n: &Node) -> Result<Value> {
    let [start, stop, count] = n.inputs()?;
    let dtype = b.dtype(start);
    let count = b.narrow_indices(count)?;
    let indices = b.iota(count)?;

    // A single point is `start`, and must not divide by zero.
    let gaps = b.sub(count, 1)?;
    let gaps = b.maximum(gaps, 1)?;

    let multiples = b.cast(indices, dtype)?;
    let divisor = b.cast(gaps, dtype)?;
    let span = b.sub(stop, start)?;
    let step = b.div(span, divisor)?;
    let distances = b.mul(multiples, step)?;
    let points = b.add(start, distances)?;

    // The last point is `stop` itself, however the steps round.
    let is_last = b.equal(indices, gaps)?;
    b.select(is_last, stop, points)
}

fn fill(b: &mut Builder, n: &Node) -> Result<Value> {
    let [shape, value] = n.inputs()?;
    let shape = as_vector(b, shape)?;
    let value = b.reshape_to(value, &[])?;
    b.apply(Code::Fill, &[shape, value])
}

/// Zeros, which serve whether or not the node asks for initialized memory.
fn empty(b: &mut Builder, n: &Node) -> Result<Value> {
    let zero = b.constant(Tensor::zeros(n.attr("dtype")?, &[]));
    b.apply(Code::Fill, &[n.input()?, zero])
}

fn zeros_like(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input()?;
    match b.ty(x).shape() {
        Some(shape) => Ok(b.constant(Tensor::checked_zeros(b.dtype(x), &shape)?)),
        None => b.apply(Code::ZerosLike, &[x]),
    }
}
