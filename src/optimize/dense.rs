//! Matrix products as dense layers, and the reshapes and transposes that they can do themselves.

use super::pattern::{is_elementwise, require};
use super::reshapes::permutation;
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{ADJ_X, ADJ_Y, KEEP_NUM_DIMS};

pub const RULES: &[Rule] = rules![
    product_as_dense: BatchMatmul,
    transpose_as_adjoint: BatchMatmul,
    keep_leading_axes: Reshape,
    flatten_implicitly: FullyConnected,
];

/// `BATCH_MATMUL(x, w)` → `FULLY_CONNECTED(x, wᵀ)`, where `w` is one constant matrix
fn product_as_dense(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = op.inputs[0];
    let rank = b.ty(x).rank();
    require(b.is_f32(x) && !op.attrs.get(ADJ_X))?;

    let constant = b.as_constant(op.inputs[1])?;
    let (batch, matrix_shape) = constant.shape().split_last_chunk::<2>()?;
    require(!constant.is_empty() && batch.iter().all(|&size| size == 1))?;
    // The constant must add no axes to the result. A factor has at least two of its own.
    require(rank.unwrap_or(2) >= constant.rank())?;

    let matrix = constant.reshaped(matrix_shape);
    let weights = if !op.attrs.get(ADJ_Y) {
        b.constant(matrix.permuted(&[1, 0]))
    } else if batch.is_empty() {
        op.inputs[1]
    } else {
        b.constant(matrix)
    };

    let keeps_axes = rank != Some(2);
    let inputs = [x, weights, Value::ABSENT];
    let options = attrs![KEEP_NUM_DIMS = keeps_axes];
    b.emit(Code::FullyConnected, &inputs, options).ok()
}

/// `BATCH_MATMUL(xᵀ, y)` → `BATCH_MATMUL(x, y)` with `adj_x` flipped, and the same for `y`
fn transpose_as_adjoint(b: &mut Builder, op: &Op) -> Option<Value> {
    (0..2).find_map(|operand| {
        let mut factors = op.inputs.clone();
        factors[operand] = before_matrix_transpose(b, op.inputs[operand])?;

        let options = op.attrs.clone();
        let options = match operand {
            0 => options.with(ADJ_X, !op.attrs.get(ADJ_X)),
            _ => options.with(ADJ_Y, !op.attrs.get(ADJ_Y)),
        };
        b.emit(op.code, &factors, options).ok()
    })
}

/// `x` where `value` is `x` with its last two axes swapped.
fn before_matrix_transpose(b: &Builder, value: Value) -> Option<Value> {
    let transpose = b.made_by(value, Code::Transpose)?;
    let mut axes = permutation(b, &transpose)?;
    axes.last_chunk_mut::<2>()?.reverse();
    axes.is_sorted().then_some(transpose.inputs[0])
}

/// `x` where `value` is a reshape of `x` that keeps its last axis.
fn before_regrouping_rows(b: &Builder, value: Value) -> Option<Value> {
    let x = b.operand_of(value, Code::Reshape)?;
    let before = b.dims(x).ok()?;
    let after = b.dims(value).ok()?;
    (before.last()? == after.last()?).then_some(x)
}

/// `reshape(f(dense(reshape(x))))` → `f(dense(x))` with `keep_num_dims`
///
/// The outer reshape must restore the leading axes of `x`. The inner one and the activation `f` may
/// be missing.
fn keep_leading_axes(b: &mut Builder, op: &Op) -> Option<Value> {
    let source = b.sole_source(op.inputs[0])?;
    let is_activated = is_elementwise(source.code) && source.inputs.len() == 1;
    let dense_result = if is_activated {
        source.inputs[0]
    } else {
        op.inputs[0]
    };
    let dense = b.solely_made_by(dense_result, Code::FullyConnected)?;
    let x = before_regrouping_rows(b, dense.inputs[0]).unwrap_or(dense.inputs[0]);

    let input_dims = b.dims(x).ok()?;
    let output_dims = b.dims(op.output()).ok()?;
    let (&depth, leading) = input_dims.split_last()?;
    let (&units, output_leading) = output_dims.split_last()?;
    require(!leading.is_empty() && leading == output_leading)?;
    require(b.dims(dense.inputs[1]).ok()? == [units, depth])?;

    b.origin = dense.origin.clone();
    let options = dense.attrs.clone().with(KEEP_NUM_DIMS, leading.len() > 1);
    let y = b.emit_variant(&dense, x, options)?;
    if is_activated {
        b.with_first_operand(&source, y)
    } else {
        Some(y)
    }
}

/// `dense(reshape(x, [rows, depth]))` → `dense(x)`, since the kernel flattens its input
fn flatten_implicitly(b: &mut Builder, op: &Op) -> Option<Value> {
    require(!op.attrs.get(KEEP_NUM_DIMS) && b.ty(op.inputs[0]).rank()? == 2)?;
    let x = before_regrouping_rows(b, op.inputs[0])?;
    require(b.ty(x).shape()?.len() >= 2)?;
    b.with_first_operand(op, x)
}
