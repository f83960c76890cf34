//! Recognises normalizations that exporters spell out, and shortens those that have no builtin.

use super::operands::{SAFE_RANK, equivalent_orders, is_reshape};
use super::pattern::{both_orders, is_near, require};
use super::rewriter::{Rule, rules};
use crate::ir::{Dim, Op, Value, attrs};
use crate::ops::Builder;
use crate::schema::Code;
use crate::schema::keys::{BETA, KEEP_DIMS};

pub const RULES: &[Rule] = rules![
        mean: Mul | Div,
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
    let op = b.made_by(value, code)?;
    require(op.attrs.get(KEEP_DIMS) && b.is_f32(value))?;

    let last_axis = b.ty(value).rank()?.checked_sub(1)?;
    require(b.reduced_axes(&op)? == [last_axis])?;
    Some(op.inputs[0])
}

/// `x` where `value` is the sum of each row of `x`.
fn row_sum(b: &Builder, value: Value) -> Option<Value> {
    if let Some(x) = row_reduction(b, value, Code::Sum) {
        return Some(x);
    }

    // Where a row has one element, another rule has dropped the sum.
    let row_length = b.ty(value).dims.as_ref()?.last()?;
    (b.is_f32(value) && row_length.is(1)).then_some(value)
}

/// `x` where `value` is `x` less the maximum of each row. Reshapes that keep the rows may lie between.
fn below_maximum(b: &Builder, value: Value) -> Option<Value> {
    let difference = b.made_by(value, Code::Sub)?;
    let [x, maxima] = difference.inputs[..] else {
        return None;
    };
    let maximum = b.made_by(before_reshapes(b, maxima), Code::ReduceMax)?;
    let rows = maximum.inputs[0];
    require(b.is_f32(x) && before_reshapes(b, rows) == before_reshapes(b, x))?;

    let row_dims = b.dims(rows).ok()?;
    let mut dims = b.dims(x).ok()?;
    require(row_dims.last()? == dims.last()? && b.reduced_axes(&maximum)? == [row_dims.len() - 1])?;
    *dims.last_mut()? = Dim::ONE;
    (b.dims(maxima).ok()? == dims).then_some(x)
}

/// Chains of reshapes are merged, so two are as many as there can be while that is under way.
fn before_reshapes(b: &Builder, value: Value) -> Value {
    let before = |value| {
        b.source(value)
            .filter(|op| is_reshape(op.code))
            .map_or(value, |op| op.inputs[0])
    };
    before(before(value))
}

/// `sum(x) / count` → `MEAN(x)`
fn mean(b: &mut Builder, op: &Op) -> Option<Value> {
    let (total, number) = b.with_number(op)?;
    require(op.code == Code::Mul || total == op.inputs[0])?;
    let factor = if op.code == Code::Mul {
        number
    } else {
        number.recip()
    };
    let sum = b.solely_made_by(total, Code::Sum)?;
    let dims = b.dims(sum.inputs[0]).ok()?;
    let extents: Vec<_> = b
        .reduced_axes(&sum)?
        .into_iter()
        .map(|axis| dims[axis])
        .collect();
    let count = Dim::product(&extents).value().filter(|&count| count > 0)?;
    require(b.is_f32(total) && is_near(factor * count as f64, 1.0))?;
    b.emit(Code::Mean, &sum.inputs, sum.attrs.clone()).ok()
}

/// `exp(d) / sum(exp(d))` → `SOFTMAX(x)`, where `d = x - max(x)`
///
/// Only with the maximum subtracted: without, the formula overflows where the kernel does not.
fn softmax(b: &mut Builder, op: &Op) -> Option<Value> {
    let exponentials = op.inputs[0];
    require(row_reduction(b, op.inputs[1], Code::Sum)? == exponentials)?;

    let shifted = b.operand_of(exponentials, Code::Exp)?;
    let x = below_maximum(b, shifted)?;
    b.emit(Code::Softmax, &[x], attrs![BETA = 1.0]).ok()
}

/// `d - log(sum(exp(d)))` → `LOG_SOFTMAX(x)`, where `d = x - max(x)`
///
/// Not the logarithm of a softmax, which is infinite where that underflows.
fn log_softmax(b: &mut Builder, op: &Op) -> Option<Value> {
    let shifted = op.inputs[0];
    let sum = b.operand_of(op.inputs[1], Code::Log)?;
    let exponentials = row_reduction(b, sum, Code::Sum)?;
    require(b.operand_of(exponentials, Code::Exp)? == shifted)?;

    let x = below_maximum(b, shifted)?;
    b.apply(Code::LogSoftmax, &[x]).ok()
}

/// `softmax(x - max(x))` → `softmax(x)`, since the kernel subtracts the maximum itself
fn skip_subtracted_maximum(b: &mut Builder, op: &Op) -> Option<Value> {
    require(op.code == Code::LogSoftmax || op.attrs.get(BETA) > 0.0)?;
    let x = below_maximum(b, op.inputs[0])?;
    b.emit(op.code, &[x], op.attrs.clone()).ok()
}

/// ```text
/// x * rsqrt(max(sum(x²), 1e-12))  →  L2_NORMALIZATION(x)
/// x / sqrt(max(sum(x²), 1e-12))   →  L2_NORMALIZATION(x)
/// x / max(sqrt(sum(x²)), 1e-6)    →  L2_NORMALIZATION(x)
/// ```
fn l2_normalization(b: &mut Builder, op: &Op) -> Option<Value> {
    let x = equivalent_orders(op).find_map(|(x, scale)| {
        let sum = match op.code {
            Code::Mul => under_bounded_root(b, scale, Code::Rsqrt)?,
            _ => under_norm(b, scale)?,
        };
        let squares = row_sum(b, sum)?;
        (b.squared(squares)? == x).then_some(x)
    })?;

    require(b.ty(x).rank()? <= SAFE_RANK)?;
    b.apply(Code::L2Normalization, &[x]).ok()
}

/// `sum` where `value` is `root(max(sum, LEAST_NORM²))`.
fn under_bounded_root(b: &Builder, value: Value, root: Code) -> Option<Value> {
    let bounded = b.operand_of(value, root)?;
    before_lower_bound(b, bounded, LEAST_NORM * LEAST_NORM)
}

/// `sum` where `value` is `sqrt(sum)`, with the kernel's bound inside or outside the root.
fn under_norm(b: &Builder, value: Value) -> Option<Value> {
    match before_lower_bound(b, value, LEAST_NORM) {
        Some(root) => b.operand_of(root, Code::Sqrt),
        None => under_bounded_root(b, value, Code::Sqrt),
    }
}

/// `x` where `value` is `max(x, least)`.
fn before_lower_bound(b: &Builder, value: Value, least: f64) -> Option<Value> {
    let maximum = b.made_by(value, Code::Maximum)?;
    let (x, bound) = b.with_number(&maximum)?;
    is_near(bound, least).then_some(x)
}

/// `mean(c²) - mean(c)²` → `mean(c²)`, where `c = x - mean(x)`
///
/// In the variance of what is already centred, the second term is only rounding error.
fn drop_mean_of_centred(b: &mut Builder, op: &Op) -> Option<Value> {
    require(b.is_f32(op.output()))?;
    let mean_of_squares = b.made_by(op.inputs[0], Code::Mean)?;
    let mean = b.made_by(b.squared(op.inputs[1])?, Code::Mean)?;
    let centred = mean.inputs[0];
    require(b.squared(mean_of_squares.inputs[0])? == centred)?;

    let axes = centred_axes(b, centred)?;
    require(b.reduced_axes(&mean)? == axes && b.reduced_axes(&mean_of_squares)? == axes)?;
    require(mean.attrs.get(KEEP_DIMS) == mean_of_squares.attrs.get(KEEP_DIMS))?;
    Some(op.inputs[0])
}

/// `axes` where `value` is `x - mean(x, axes)`.
fn centred_axes(b: &Builder, value: Value) -> Option<Vec<usize>> {
    let difference = b.made_by(value, Code::Sub)?;
    let mean = b.made_by(difference.inputs[1], Code::Mean)?;
    require(mean.attrs.get(KEEP_DIMS) && mean.inputs[0] == difference.inputs[0])?;
    b.reduced_axes(&mean)
}

/// Whether `value` is `rsqrt(variance + epsilon)`, which cannot be infinite.
fn is_inverse_deviation(b: &Builder, value: Value) -> bool {
    if let Some(radicand) = b.operand_of(value, Code::Rsqrt)
        && let Some(sum) = b.made_by(radicand, Code::Add)
        && let Some((variance, epsilon)) = b.with_number(&sum)
    {
        return b.is_f32(value) && epsilon > 0.0 && b.is_never_negative(variance);
    }
    false
}

/// `inverse_deviation * gain`, where the gain is a finite constant.
struct GainedScale {
    inverse_deviation: Value,
    gain: Value,
}

impl GainedScale {
    fn of(b: &Builder, value: Value) -> Option<GainedScale> {
        let product = b.made_by(value, Code::Mul)?;
        let (inverse_deviation, gain) = b.with_constant(&product)?;
        require(is_inverse_deviation(b, inverse_deviation))?;
        b.finite_constant(gain)?;
        Some(GainedScale {
            inverse_deviation,
            gain,
        })
    }
}

/// `x * scale + (offset - mean * scale)`, which is how `tf.nn.batch_normalization` computes.
struct Normalization {
    x: Value,
    mean: Value,
    scale: Value,
    offset: Value,
}

impl Normalization {
    /// Matches the two terms of the sum.
    fn of(b: &Builder, scaled: Value, shift: Value) -> Option<Normalization> {
        let scaled_x = b.solely_made_by(scaled, Code::Mul)?;
        let difference = b.solely_made_by(shift, Code::Sub)?;
        let scaled_mean = b.solely_made_by(difference.inputs[1], Code::Mul)?;

        let (x, scale) =
            both_orders(&scaled_x).find(|(_, scale)| scaled_mean.inputs.contains(scale))?;
        let (mean, _) = both_orders(&scaled_mean).find(|&(_, other)| other == scale)?;
        require(is_inverse_deviation(b, scale) || GainedScale::of(b, scale).is_some())?;

        Some(Normalization {
            x,
            mean,
            scale,
            offset: difference.inputs[0],
        })
    }
}

/// `x * scale + (offset - mean * scale)` → `(x - mean) * scale + offset`
fn centre_before_scaling(b: &mut Builder, op: &Op) -> Option<Value> {
    let found = both_orders(op).find_map(|(scaled, shift)| Normalization::of(b, scaled, shift))?;

    let centred = b.sub(found.x, found.mean).ok()?;
    let scaled = b.mul(centred, found.scale).ok()?;
    b.add(scaled, found.offset).ok()
}

/// `x * (inverse_deviation * gain)` → `(x * inverse_deviation) * gain`
///
/// From there, the gain can fold into the next layer.
fn apply_gain_last(b: &mut Builder, op: &Op) -> Option<Value> {
    let (x, scale) = both_orders(op).find_map(|(x, scale)| {
        require(b.users(scale).len() == 1 && b.as_constant(x).is_none())?;
        Some((x, GainedScale::of(b, scale)?))
    })?;

    let normalized = b.mul(x, scale.inverse_deviation).ok()?;
    b.mul(normalized, scale.gain).ok()
}
