//! Matrix products.

mod einsum;
mod equation;

use super::prelude::*;

const TRANSPOSES: [&str; 2] = ["transpose_a", "transpose_b"];
const ADJOINTS: [&str; 2] = ["adj_x", "adj_y"];

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MatMul", |b, n| product(b, n, TRANSPOSES, None)).ignoring(&["grad_a", "grad_b"]),
        one("SparseMatMul", |b, n| {
            product(b, n, TRANSPOSES, Some(DType::F32))
        })
        .ignoring(&["a_is_sparse", "b_is_sparse"]),
        one("BatchMatMul BatchMatMulV2", |b, n| {
            product(b, n, ADJOINTS, None)
        })
        .ignoring(&["grad_x", "grad_y"]),
        one("BatchMatMulV3", |b, n| {
            product(b, n, ADJOINTS, Some(n.attr("Tout")?))
        })
        .ignoring(&["grad_x", "grad_y"]),
        one("Einsum XlaEinsum", einsum::lower),
    ]
}

/// `dtype` is the result's, where it may differ from the operands'.
fn product(
    b: &mut Builder,
    n: &Node,
    transposes: [&str; 2],
    dtype: Option<DType>,
) -> Result<Value> {
    let ([x, y], flip_x, flip_y) = (n.inputs()?, n.flag(transposes[0])?, n.flag(transposes[1])?);
    let dtype = dtype.unwrap_or(b.dtype(x));
    let depth = b
        .ty(y)
        .dims
        .as_ref()
        .and_then(|dims| dims.iter().rev().nth(usize::from(!flip_y))?.value());
    let in_float = dtype == DType::I32 && is_exact_in_float(b.dtype(x), b.dtype(y), depth);
    let working = if in_float { DType::F32 } else { dtype };
    let mut factors = [b.cast(x, working)?, b.cast(y, working)?];
    for (factor, is_flipped) in factors.iter_mut().zip([flip_x, flip_y]) {
        if is_flipped && transposes == ADJOINTS {
            *factor = b.conjugate(*factor)?;
        }
    }
    let result = b.emit(
        Code::BatchMatmul,
        &factors,
        attrs![ADJ_X = flip_x, ADJ_Y = flip_y],
    )?;
    b.cast(result, dtype)
}

/// Whether float32, which has a fast kernel, holds every sum of `depth` products of such integers.
fn is_exact_in_float(x: DType, y: DType, depth: Option<i64>) -> bool {
    let bound = |dtype| match dtype {
        DType::I8 => Some(128),
        DType::U8 => Some(255),
        _ => None,
    };
    bound(x)
        .zip(bound(y))
        .zip(depth)
        .is_some_and(|((x, y), depth)| depth <= (1 << f32::MANTISSA_DIGITS) / (x * y))
}
