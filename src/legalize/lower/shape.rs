//! Ops that read a shape, change one, or make a tensor from one.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Shape VariableShape", |b, n| shape(b, n, n.input()?)),
        several("ShapeN", |b, n| n.all_inputs().iter().map(|&x| shape(b, n, x)).collect()),
        direct("Rank", Code::Rank),
        one("Size", |b, n| {
            let shape = shape(b, n, n.input()?)?;
            b.reduce(Code::ReduceProd, shape, &[0], false)
        }),
        one("Reshape", reshape),
        direct("ExpandDims", Code::ExpandDims),
        one("Squeeze", |b, n| {
            b.emit(Code::Squeeze, &[n.input()?], attrs![SQUEEZE_DIMS = n.attr_or("squeeze_dims", vec![])?])
        }),
        direct("Transpose", Code::Transpose),
        direct("BroadcastTo", Code::BroadcastTo),
        direct("BroadcastArgs", Code::BroadcastArgs),
        direct("Tile", Code::Tile),
        direct("Range", Code::Range),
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
    b.emit(Code::Shape, &[x], attrs![OUT_TYPE = n.attr_or("out_type", DType::I32)?])
}

/// TensorFlow takes a scalar for a shape of one axis.
fn as_vector(b: &mut Builder, shape: Value) -> Result<Value> {
    if b.ty(shape).rank().is_some_and(|rank| rank != 1) { b.reshape_to(shape, &[-1]) } else { Ok(shape) }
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
