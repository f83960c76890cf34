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

fn product_as_dense(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, weights) = (op.inputs[0], b.as_constant(op.inputs[1])?);
    let (batch, matrix) = weights.shape().split_last_chunk::<2>()?;
    let is_one_matrix =
        batch.iter().all(|&size| size == 1) && b.ty(x).rank().unwrap_or(2) >= weights.rank();
    require(b.is_f32(x) && !op.attrs.get(ADJ_X) && is_one_matrix && !weights.is_empty())?;
    let weights = match (op.attrs.get(ADJ_Y), weights.reshaped(matrix)) {
        (true, _) if batch.is_empty() => op.inputs[1],
        (true, matrix) => b.constant(matrix),
        (false, matrix) => b.constant(matrix.permuted(&[1, 0])),
    };
    let keep_axes = b.ty(x).rank() != Some(2);
    b.emit(
        Code::FullyConnected,
        &[x, weights, Value::ABSENT],
        attrs![KEEP_NUM_DIMS = keep_axes],
    )
    .ok()
}

fn transpose_as_adjoint(b: &mut Builder, op: &Op) -> Option<Value> {
    (0..2).find_map(|operand| {
        let key = || if operand == 0 { ADJ_X } else { ADJ_Y };
        let transpose = b.made_by(op.inputs[operand], Code::Transpose)?;
        let (mut axes, mut factors) = (permutation(b, &transpose)?, op.inputs.clone());
        axes.last_chunk_mut::<2>()?.reverse();
        require(axes.is_sorted())?;
        factors[operand] = transpose.inputs[0];
        b.emit(
            op.code,
            &factors,
            op.attrs.clone().with(key(), !op.attrs.get(key())),
        )
        .ok()
    })
}

/// The value with the same rows that `value` is a reshape of.
fn before_regrouping_rows(b: &Builder, value: Value) -> Option<Value> {
    let x = b.made_by(value, Code::Reshape)?.inputs[0];
    (b.dims(x).ok()?.last()? == b.dims(value).ok()?.last()?).then_some(x)
}

/// A dense layer, perhaps with an activation, between a reshape to a matrix and the reshape back.
fn keep_leading_axes(b: &mut Builder, op: &Op) -> Option<Value> {
    let activation = b
        .sole_source(op.inputs[0])
        .filter(|inner| is_elementwise(inner.code) && inner.inputs.len() == 1);
    let dense = b.solely_made_by(
        activation.as_deref().unwrap_or(op).inputs[0],
        Code::FullyConnected,
    )?;
    let x = before_regrouping_rows(b, dense.inputs[0]).unwrap_or(dense.inputs[0]);
    let (own, wanted) = (b.dims(x).ok()?, b.dims(op.output()).ok()?);
    let ((depth, rows), (units, wanted_rows)) = (own.split_last()?, wanted.split_last()?);
    require(
        !rows.is_empty()
            && rows == wanted_rows
            && b.dims(dense.inputs[1]).ok()? == [*units, *depth],
    )?;
    b.origin = dense.origin.clone();
    let options = dense.attrs.clone().with(KEEP_NUM_DIMS, rows.len() > 1);
    let y = b
        .emit(dense.code, &[&[x], &dense.inputs[1..]].concat(), options)
        .ok()?;
    activation.map_or(Some(y), |activation| b.with_first_operand(&activation, y))
}

fn flatten_implicitly(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = before_regrouping_rows(b, op.inputs[0]).filter(|_| !op.attrs.get(KEEP_NUM_DIMS))?;
    require(b.ty(x).shape()?.len() >= 2 && b.ty(op.inputs[0]).rank() == Some(2))?;
    b.with_first_operand(op, x)
}
