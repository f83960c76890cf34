//! Recognises normalizations that exporters spell out, and shortens those that have no builtin.

use super::pattern::{both_orders, is_near, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{BETA, KEEP_DIMS};

pub const RULES: &[Rule] = rules![
    softmax: Div,
    log_softmax: Sub,
    skip_subtracted_maximum: Softmax | LogSoftmax,
    l2_normalization: Mul | Div,
    drop_mean_of_centred: Sub,
    centre_before_scaling: Add,
    apply_gain_last: Mul,
];

/// The least norm that the L2_NORMALIZATION kernel divides by.
const LEAST_NORM: f64 = 1e-6;

/// `x` where `value` reduces the last axis of `x` to size one.
fn row_reduction(b: &Builder, value: Value, code: Code) -> Option<Value> {
    let op = b
        .made_by(value, code)
        .filter(|op| op.attrs.get(KEEP_DIMS) && b.is_f32(value))?;
    (b.reduced_axes(&op)? == [b.ty(value).rank()?.checked_sub(1)?]).then_some(op.inputs[0])
}

/// The same for a sum, which a row of one element no longer has.
fn row_sum(b: &Builder, value: Value) -> Option<Value> {
    let is_own_sum =
        || (b.is_f32(value) && b.ty(value).dims.as_ref()?.last()?.is(1)).then_some(value);
    row_reduction(b, value, Code::Sum).or_else(is_own_sum)
}

/// `x` where `value` is `x` less the maximum of each row.
fn below_maximum(b: &Builder, value: Value) -> Option<Value> {
    let difference = b.made_by(value, Code::Sub)?;
    row_reduction(b, difference.inputs[1], Code::ReduceMax).filter(|&x| x == difference.inputs[0])
}

/// Only with the maximum subtracted: without, the formula overflows where the kernel does not.
fn softmax(b: &mut Builder, op: &Op) -> Option<Value> {
    require(row_reduction(b, op.inputs[1], Code::Sum)? == op.inputs[0])?;
    let x = below_maximum(b, b.made_by(op.inputs[0], Code::Exp)?.inputs[0])?;
    b.emit(Code::Softmax, &[x], attrs![BETA = 1.0]).ok()
}

/// Not the logarithm of a softmax, which is infinite where that underflows.
fn log_softmax(b: &mut Builder, op: &Op) -> Option<Value> {
    let powers = row_reduction(b, b.made_by(op.inputs[1], Code::Log)?.inputs[0], Code::Sum)?;
    require(b.made_by(powers, Code::Exp)?.inputs[0] == op.inputs[0])?;
    let x = below_maximum(b, op.inputs[0])?;
    b.apply(Code::LogSoftmax, &[x]).ok()
}

fn skip_subtracted_maximum(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.code == Code::LogSoftmax || op.attrs.get(BETA) > 0.0)?;
    let x = below_maximum(b, op.inputs[0])?;
    b.emit(op.code, &[x], op.attrs.clone()).ok()
}

/// `x * rsqrt(max(sum(x²), 1e-12))`, or `x` over the root, with the bound inside or outside it.
fn l2_normalization(b: &mut Builder, op: &Op) -> Option<Value> {
    let operand = |value, code| Some(b.made_by(value, code)?.inputs[0]);
    let bounded = |value, least| {
        b.with_number(&*b.made_by(value, Code::Maximum)?)
            .filter(|&(_, bound)| is_near(bound, least))
            .map(|(x, _)| x)
    };
    let is_norm = |&(x, norm): &(Value, Value)| {
        let root = if op.code == Code::Mul {
            Code::Rsqrt
        } else {
            Code::Sqrt
        };
        let inside = operand(norm, root).and_then(|sum| bounded(sum, LEAST_NORM * LEAST_NORM));
        let outside = || {
            operand(
                bounded(norm, LEAST_NORM).filter(|_| op.code == Code::Div)?,
                Code::Sqrt,
            )
        };
        inside
            .or_else(outside)
            .and_then(|sum| b.squared(row_sum(b, sum)?))
            == Some(x)
    };
    let (x, _) = both_orders(op)
        .take(if op.code == Code::Mul { 2 } else { 1 })
        .find(is_norm)?;
    require(b.ty(x).rank()? <= 4)?;
    b.apply(Code::L2Normalization, &[x]).ok()
}

/// In the variance `mean(c²) - mean(c)²` of `c = x - mean(x)`, the second term is only rounding error.
fn drop_mean_of_centred(b: &mut Builder, op: &Op) -> Option<Value> {
    let mean_of_squares = b
        .made_by(op.inputs[0], Code::Mean)
        .filter(|_| b.is_f32(op.output()))?;
    let mean = b.made_by(b.squared(op.inputs[1])?, Code::Mean)?;
    let centred = b.made_by(mean.inputs[0], Code::Sub)?;
    let centre = b
        .made_by(centred.inputs[1], Code::Mean)
        .filter(|centre| centre.attrs.get(KEEP_DIMS))?;
    require(
        centre.inputs[0] == centred.inputs[0]
            && b.squared(mean_of_squares.inputs[0])? == centred.output(),
    )?;
    let axes = b.reduced_axes(&centre)?;
    require(b.reduced_axes(&mean)? == axes && b.reduced_axes(&mean_of_squares)? == axes)?;
    (mean.attrs.get(KEEP_DIMS) == mean_of_squares.attrs.get(KEEP_DIMS)).then_some(op.inputs[0])
}

/// Whether `value` is `rsqrt(variance + epsilon)`, which cannot be infinite.
fn is_inverse_deviation(b: &Builder, value: Value) -> bool {
    let sum = b
        .made_by(value, Code::Rsqrt)
        .and_then(|root| b.made_by(root.inputs[0], Code::Add));
    let terms = sum.and_then(|sum| b.with_number(&sum));
    b.is_f32(value)
        && terms.is_some_and(|(variance, epsilon)| epsilon > 0.0 && b.is_never_negative(variance))
}

/// The two factors of an inverse deviation times a finite constant.
fn deviation_and_gain(b: &Builder, value: Value) -> Option<(Value, Value)> {
    let (inverse, gain) = b.with_constant(&*b.made_by(value, Code::Mul)?)?;
    (is_inverse_deviation(b, inverse) && b.finite_constant(gain).is_some())
        .then_some((inverse, gain))
}

/// `x * f + (offset - mean * f)` becomes `(x - mean) * f + offset`.
fn centre_before_scaling(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, mean, factor, offset) = both_orders(op).find_map(|(scaled, shift)| {
        let (scaled, shift) = (
            b.solely_made_by(scaled, Code::Mul)?,
            b.solely_made_by(shift, Code::Sub)?,
        );
        let scaled_mean = b.solely_made_by(shift.inputs[1], Code::Mul)?;
        let (x, factor) =
            both_orders(&scaled).find(|(_, factor)| scaled_mean.inputs.contains(factor))?;
        let (mean, _) = both_orders(&scaled_mean).find(|&(_, other)| other == factor)?;
        require(is_inverse_deviation(b, factor) || deviation_and_gain(b, factor).is_some())?;
        Some((x, mean, factor, shift.inputs[0]))
    })?;
    let centred = b.sub(x, mean).ok()?;
    let scaled = b.mul(centred, factor).ok()?;
    b.add(scaled, offset).ok()
}

/// `x * (inverse * gain)` becomes `x * inverse * gain`, where the gain can fold into the next layer.
fn apply_gain_last(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, (inverse, gain)) = both_orders(op).find_map(|(x, factor)| {
        require(b.users(factor).len() == 1 && b.as_constant(x).is_none())?;
        Some((x, deviation_and_gain(b, factor)?))
    })?;
    let normalized = b.mul(x, inverse).ok()?;
    b.mul(normalized, gain).ok()
}
