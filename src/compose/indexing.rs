//! Reading at computed indices, and reordering elements.

use super::prelude::*;

pub fn roll_axis(b: &mut Builder, x: Value, axis: usize, shift: Value) -> Result<Value> {
    let len = b.dim(x, axis as i64)?;
    // An empty axis must not divide by zero.
    let period = b.maximum(len, 1)?;
    let wide_period = b.cast(period, b.dtype(shift))?;
    let shift = b.floor_mod(shift, wide_period)?;
    if b.fact(shift).int() == Some(0) {
        return Ok(x);
    }

    // Delegates run slices and a concatenation, but no gather. Strings cannot be concatenated.
    if let Some(len) = b.fact(len).int()
        && let Some(shift) = b.fact(shift).int()
        && b.dtype(x) != DType::String
    {
        let tail = b.narrow(x, axis, len - shift, shift)?;
        let head = b.narrow(x, axis, 0, len - shift)?;
        return b.concat(&[tail, head], axis as i64);
    }

    let positions = b.iota(len)?;
    let shift = b.cast(shift, DType::I32)?;
    let indices = b.sub(positions, shift)?;
    let indices = b.floor_mod(indices, period)?;
    b.gather(x, indices, axis as i64)
}

pub fn one_hot(
    b: &mut Builder,
    [mut indices, depth, on, off]: [Value; 4],
    axis: i64,
) -> Result<Value> {
    // The kernel reads only the low 32 bits of an index, which could make a class of one that is out
    // of range.
    if b.dtype(indices) == DType::I64 {
        indices = b.clamp(indices, i64::from(i32::MIN), i64::from(i32::MAX))?;
    }
    b.emit(
        Code::OneHot,
        &[indices, depth, on, off],
        attrs![AXIS = axis],
    )
}

/// The int32 numbers of the places along `axis` of `x`, shaped to broadcast against it.
pub fn places_along(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let len = b.dim(x, axis as i64)?;
    let places = b.iota(len)?;
    let mut shape = vec![1; b.rank(x)? - axis];
    shape[0] = -1;
    b.reshape_to(places, &shape)
}

/// For each line of `x` along `axis`, the elements at that line's `indices`. The other axes of the two must be equal.
pub fn take_along_axis(b: &mut Builder, x: Value, indices: Value, axis: usize) -> Result<Value> {
    let last = b.rank(x)? - 1;
    ensure!(
        b.rank(indices)? == last + 1,
        "its indices must have as many axes as {}",
        b.ty(x)
    );
    let x = b.move_axis(x, axis, last)?;
    let indices = b.move_axis(indices, axis, last)?;
    let options = attrs![AXIS = last as i64, BATCH_DIMS = last as i64];
    let taken = b.emit(Code::Gather, &[x, indices], options)?;
    b.move_axis(taken, last, axis)
}

/// The int32 indices that sort `keys` along `axis`. Equal keys keep their order.
pub fn sorting_order(
    b: &mut Builder,
    keys: Value,
    axis: usize,
    is_descending: bool,
) -> Result<Value> {
    let last = b.rank(keys)? - 1;
    let mut keys = b.move_axis(keys, axis, last)?;
    if !is_descending {
        keys = with_order_reversed(b, keys)?;
    }
    let len = b.dim(keys, -1)?;
    let order = b.emit_several(Code::TopkV2, &[keys, len], attrs![])?[1];
    b.move_axis(order, last, axis)
}

/// Negating the lowest integer would overflow.
fn with_order_reversed(b: &mut Builder, keys: Value) -> Result<Value> {
    match b.dtype(keys) {
        dtype if dtype.is_float() => b.neg(keys),
        DType::I32 | DType::I64 => b.sub(-1, keys),
        dtype if dtype.size() < 4 => {
            let wide = b.cast(keys, DType::I32)?;
            b.neg(wide)
        }
        _ => super::bits::invert(b, keys),
    }
}
