//! Operations on the bits of integers.

use crate::compose::prelude::*;

fn integer_dtype(b: &Builder, x: Value) -> Result<DType> {
    let dtype = b.dtype(x);
    ensure!(dtype.is_integer(), "it needs integers, not {dtype}");
    Ok(dtype)
}

pub fn or(b: &mut Builder, [x, y]: [Value; 2]) -> Result<Value> {
    let set_in_one = b.apply(Code::BitwiseXor, &[x, y])?;
    let set_in_both = b.apply(Code::BitwiseAnd, &[x, y])?;
    b.apply(Code::BitwiseXor, &[set_in_one, set_in_both])
}

pub fn invert(b: &mut Builder, x: Value) -> Result<Value> {
    let dtype = integer_dtype(b, x)?;
    let all_set = b.constant(Tensor::scalar(-1i64).cast(dtype));
    b.apply(Code::BitwiseXor, &[x, all_set])
}

/// Multiplies by a power of two, and lets the product wrap around.
pub fn left_shift(b: &mut Builder, [x, count]: [Value; 2]) -> Result<Value> {
    let dtype = integer_dtype(b, x)?;
    let bits = 8 * dtype.size() as i64;
    let working_dtype = if bits == 64 { DType::I64 } else { DType::I32 };

    let powers = (0..bits).map(|bit| 1i64 << bit).collect();
    let powers = b.constant(Tensor::vector(powers).cast(working_dtype));

    // The count is clamped to the width.
    let mut count = b.minimum(count, bits - 1)?;
    if !dtype.is_unsigned() {
        count = b.maximum(count, 0)?;
    }
    let count = b.cast(count, DType::I32)?;

    let x = b.cast(x, working_dtype)?;
    let factor = b.gather(powers, count, 0)?;
    let product = b.mul(x, factor)?;
    b.cast(product, dtype)
}

/// Looks up each byte in a table, and adds up the bytes of each element.
pub fn population_count(b: &mut Builder, x: Value) -> Result<Value> {
    let dtype = integer_dtype(b, x)?;
    let bytes = b.bitcast(x, DType::U8)?;

    let table: Vec<i64> = (0..=u8::MAX).map(|byte| byte.count_ones().into()).collect();
    let table = b.ints(&table);
    let indices = b.cast(bytes, DType::I32)?;
    let mut counts = b.gather(table, indices, 0)?;

    if dtype.size() != 1 {
        counts = b.reduce(Code::Sum, counts, &[-1], false)?;
    }
    b.cast(counts, DType::U8)
}
