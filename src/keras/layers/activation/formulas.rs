//! The activations that take more than one op, or one with options.

use crate::compose::indexing::places_along;
use crate::compose::math;
use crate::keras::prelude::*;

pub fn leaky_relu(b: &mut Builder, x: Value, slope: f64) -> Result<Value> {
    b.emit(Code::LeakyRelu, &[x], attrs![ALPHA = slope as f32])
}

/// ELU keeps the sign, so a leaky ReLU after it scales the negative side alone.
pub fn elu(b: &mut Builder, x: Value, alpha: f64) -> Result<Value> {
    let y = b.apply(Code::Elu, &[x])?;
    if alpha == 1.0 {
        Ok(y)
    } else {
        leaky_relu(b, y, alpha)
    }
}

pub fn celu(b: &mut Builder, x: Value, alpha: f64) -> Result<Value> {
    ensure!(alpha > 0.0, "its 'alpha' must be positive");
    let scaled = b.div(x, alpha)?;
    let y = b.apply(Code::Elu, &[scaled])?;
    b.mul(y, alpha)
}

pub fn gelu(b: &mut Builder, x: Value, is_approximate: bool) -> Result<Value> {
    b.emit(Code::Gelu, &[x], attrs![APPROXIMATE = is_approximate])
}

pub fn silu(b: &mut Builder, x: Value, beta: f64) -> Result<Value> {
    let scaled = b.mul(x, beta)?;
    let gate = b.apply(Code::Logistic, &[scaled])?;
    b.mul(x, gate)
}

pub fn hard_sigmoid(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, 3.0)?;
    let clipped = b.apply(Code::Relu6, &[shifted])?;
    b.div(clipped, 6.0)
}

/// A line through one half at zero, clipped to lie from zero to one.
pub fn line_within_unit(b: &mut Builder, x: Value, slope: f64) -> Result<Value> {
    let scaled = b.mul(x, slope)?;
    let line = b.add(scaled, 0.5)?;
    b.clamp(line, 0.0, 1.0)
}

pub fn threshold(b: &mut Builder, x: Value, start: f64, otherwise: f64) -> Result<Value> {
    let is_above = b.greater(x, start)?;
    b.select(is_above, x, otherwise)
}

pub fn hard_shrink(b: &mut Builder, x: Value, limit: f64) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let is_large = b.greater(magnitude, limit)?;
    b.select(is_large, x, 0.0)
}

pub fn soft_shrink(b: &mut Builder, x: Value, limit: f64) -> Result<Value> {
    let inner = b.clamp(x, -limit, limit)?;
    b.sub(x, inner)
}

pub fn tanh_shrink(b: &mut Builder, x: Value) -> Result<Value> {
    let squashed = b.apply(Code::Tanh, &[x])?;
    b.sub(x, squashed)
}

pub fn squareplus(b: &mut Builder, x: Value, smoothness: f64) -> Result<Value> {
    let square = b.square(x)?;
    let raised = b.add(square, smoothness)?;
    let root = b.sqrt(raised)?;
    let sum = b.add(x, root)?;
    b.mul(sum, 0.5)
}

/// Zero up to -1, `x` from 1 on, and a parabola between.
pub fn sparse_plus(b: &mut Builder, x: Value) -> Result<Value> {
    let shifted = b.add(x, 1.0)?;
    let shifted = b.apply(Code::Relu, &[shifted])?;
    let square = b.square(shifted)?;
    let parabola = b.mul(square, 0.25)?;
    let is_curved = b.less(x, 1.0)?;
    b.select(is_curved, parabola, x)
}

pub fn log_sigmoid(b: &mut Builder, x: Value) -> Result<Value> {
    let negated = b.neg(x)?;
    let softplus = b.apply(Code::Softplus, &[negated])?;
    b.neg(softplus)
}

pub fn mish(b: &mut Builder, x: Value) -> Result<Value> {
    let softplus = b.apply(Code::Softplus, &[x])?;
    let gate = b.apply(Code::Tanh, &[softplus])?;
    b.mul(x, gate)
}

pub fn glu(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    let axis = b.int(axis);
    let halves = b.emit_several(Code::Split, &[axis, x], attrs![NUM_SPLITS = 2])?;
    let gate = b.apply(Code::Logistic, &[halves[1]])?;
    b.mul(halves[0], gate)
}

/// Subtracts the one level above which the logits sum to one. That is the greatest of the levels at which the `k` largest do.
pub fn sparsemax(b: &mut Builder, x: Value, axis: i64) -> Result<Value> {
    let last = b.rank(x)?.saturating_sub(1);
    let axis = axis_index(axis, b.rank(x)?)?;
    let logits = b.move_axis(x, axis, last)?;
    let len = b.dim(logits, -1)?;
    let sorted = b.emit_several(Code::TopkV2, &[logits, len], attrs![])?[0];
    let last_axis = b.int(last as i64);
    let sums = b.apply(Code::Cumsum, &[sorted, last_axis])?;

    let places = places_along(b, sorted, last)?;
    let counts = b.add(places, 1)?;
    let counts = b.cast(counts, b.dtype(x))?;
    let excess = b.sub(sums, 1.0)?;
    let levels = b.div(excess, counts)?;
    let level = b.reduce(Code::ReduceMax, levels, &[-1], true)?;
    let above = b.sub(logits, level)?;
    let y = b.apply(Code::Relu, &[above])?;
    b.move_axis(y, last, axis)
}

/// Over all of the sorted `axes` together.
pub fn softmax_over(b: &mut Builder, x: Value, axes: &[i64]) -> Result<Value> {
    if let &[axis] = axes {
        return math::softmax(b, Code::Softmax, x, axis);
    }
    let highest = b.reduce(Code::ReduceMax, x, axes, true)?;
    let shifted = b.sub(x, highest)?;
    let terms = b.exp(shifted)?;
    let sum = b.reduce(Code::Sum, terms, axes, true)?;
    b.div(terms, sum)
}

/// Where all of a row is masked, the result is even over it, unless it `clears_masked` elements.
pub fn masked_softmax(
    b: &mut Builder,
    x: Value,
    axes: &[i64],
    mask: Option<Value>,
    clears_masked: bool,
) -> Result<Value> {
    let Some(mask) = mask else {
        return softmax_over(b, x, axes);
    };
    let very_low = if b.dtype(x) == DType::F16 { -3e4 } else { -1e9 };
    let logits = b.select(mask, x, very_low)?;
    let y = softmax_over(b, logits, axes)?;
    if clears_masked {
        b.select(mask, y, 0.0)
    } else {
        Ok(y)
    }
}
