//! Operations on the bits of integers.

use crate::legalize::lower::prelude::*;

pub fn rows() -> Vec<Lowering> {
    vec![
        direct("BitwiseAnd", Code::BitwiseAnd),
        direct("BitwiseXor", Code::BitwiseXor),
        direct("RightShift", Code::RightShift),
        one("BitwiseOr", |b, n| {
            let halves = [
                b.apply(Code::BitwiseXor, n.all_inputs())?,
                b.apply(Code::BitwiseAnd, n.all_inputs())?,
            ];
            b.apply(Code::BitwiseXor, &halves)
        }),
        one("Invert", |b, n| {
            let ones = Tensor::scalar(-1i64).cast(integer_dtype(b, n.input()?)?);
            let operands = [n.input()?, b.constant(ones)];
            b.apply(Code::BitwiseXor, &operands)
        }),
        one("LeftShift", left_shift),
        one("PopulationCount", population_count),
    ]
}

fn integer_dtype(b: &Builder, x: Value) -> Result<DType> {
    ensure!(
        b.dtype(x).is_integer(),
        "it needs integers, not {}",
        b.dtype(x)
    );
    Ok(b.dtype(x))
}

/// A product that wraps around. TensorFlow clamps the count to the width.
fn left_shift(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, count] = n.inputs()?;
    let dtype = integer_dtype(b, x)?;
    let (bits, working) = (
        8 * dtype.size() as i64,
        if dtype.size() == 8 {
            DType::I64
        } else {
            DType::I32
        },
    );
    let powers =
        b.constant(Tensor::vector((0..bits).map(|bit| 1i64 << bit).collect()).cast(working));
    let count = b.minimum(count, bits - 1)?;
    let count = if dtype.is_unsigned() {
        count
    } else {
        b.maximum(count, 0)?
    };
    let count = b.cast(count, DType::I32)?;
    let (x, factor) = (b.cast(x, working)?, b.gather(powers, count, 0)?);
    let product = b.mul(x, factor)?;
    b.cast(product, dtype)
}

/// Looks up each byte.
fn population_count(b: &mut Builder, n: &Node) -> Result<Value> {
    let (size, bytes) = (
        integer_dtype(b, n.input()?)?.size(),
        b.bitcast(n.input()?, DType::U8)?,
    );
    let table = b.ints(
        &(0..=u8::MAX)
            .map(|byte| byte.count_ones().into())
            .collect::<Vec<_>>(),
    );
    let bytes = b.cast(bytes, DType::I32)?;
    let counts = b.gather(table, bytes, 0)?;
    let total = if size == 1 {
        counts
    } else {
        b.reduce(Code::Sum, counts, &[-1], false)?
    };
    b.cast(total, DType::U8)
}
