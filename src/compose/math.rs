//! Elementwise functions that are no single op.

use super::prelude::*;

pub fn atan(b: &mut Builder, x: Value) -> Result<Value> {
    let one = b.scalar_like(x, 1.0);
    b.apply(Code::Atan2, &[x, one])
}

/// The remainder has the sign of the dividend.
pub fn truncate_mod(b: &mut Builder, [x, y]: [Value; 2]) -> Result<Value> {
    if b.dtype(x).is_integer() {
        let quotient = b.div(x, y)?;
        let multiple = b.mul(quotient, y)?;
        return b.sub(x, multiple);
    }

    // For floats, FLOOR_MOD is exact and a quotient is not.
    let dividend = b.abs(x)?;
    let divisor = b.abs(y)?;
    let remainder = b.floor_mod(dividend, divisor)?;
    let sign = b.sign(x)?;
    b.mul(remainder, sign)
}

pub fn is_nan(b: &mut Builder, x: Value) -> Result<Value> {
    b.not_equal(x, x)
}

pub fn is_infinite(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    b.equal(magnitude, f64::INFINITY)
}

pub fn is_finite(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    b.less(magnitude, f64::INFINITY)
}

pub const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

pub const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;

pub fn softsign(b: &mut Builder, x: Value) -> Result<Value> {
    let size = b.abs(x)?;
    let divisor = b.add(size, 1.0)?;
    b.div(x, divisor)
}

/// ELU keeps the sign, so a leaky ReLU after it scales the negative side alone.
pub fn selu(b: &mut Builder, x: Value) -> Result<Value> {
    let elu = b.apply(Code::Elu, &[x])?;
    let bent = b.emit(Code::LeakyRelu, &[elu], attrs![ALPHA = SELU_ALPHA as f32])?;
    b.mul(bent, SELU_SCALE)
}

/// Rounds towards zero.
pub fn truncate(b: &mut Builder, x: Value) -> Result<Value> {
    if b.dtype(x).is_integer() {
        return Ok(x);
    }
    let is_negative = b.less(x, 0.0)?;
    let ceiling = b.apply(Code::Ceil, &[x])?;
    let floor = b.floor(x)?;
    b.select(is_negative, ceiling, floor)
}

pub fn cube_root(b: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = b.abs(x)?;
    let third = b.scalar_like(x, 1.0 / 3.0);
    let root = b.apply(Code::Pow, &[magnitude, third])?;
    let sign = b.sign(x)?;
    b.mul(sign, root)
}

/// SOFTMAX or LOG_SOFTMAX along any axis.
pub fn softmax(b: &mut Builder, code: Code, x: Value, axis: i64) -> Result<Value> {
    let rank = b.rank(x)?;
    let axis = axis_index(axis, rank)?;
    let options = if code == Code::Softmax {
        attrs![BETA = 1.0]
    } else {
        attrs![]
    };
    let moved = b.move_axis(x, axis, rank - 1)?;
    let y = b.emit(code, &[moved], options)?;
    b.move_axis(y, rank - 1, axis)
}
