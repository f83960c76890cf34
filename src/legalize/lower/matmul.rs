//! Matrix products.

use super::prelude::*;
use crate::compose::einsum::einsum;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MatMul", |b, n| product(b, n, Flip::Transpose, None)).ignoring(&["grad_a", "grad_b"]),
        one("SparseMatMul", sparse_matmul).ignoring(&["a_is_sparse", "b_is_sparse"]),
        one("BatchMatMul BatchMatMulV2", batch_matmul).ignoring(&["grad_x", "grad_y"]),
        one("BatchMatMulV3", batch_matmul_v3).ignoring(&["grad_x", "grad_y"]),
        one("Einsum XlaEinsum", |b, n| {
            einsum(b, &n.attr::<String>("equation")?, n.all_inputs())
        }),
    ]
}

/// What an op does to an operand when the attribute for it is set.
#[derive(Clone, Copy, PartialEq)]
enum Flip {
    Transpose,
    /// Also conjugates complex numbers.
    Adjoint,
}

impl Flip {
    fn attr_names(self) -> [&'static str; 2] {
        match self {
            Flip::Transpose => ["transpose_a", "transpose_b"],
            Flip::Adjoint => ["adj_x", "adj_y"],
        }
    }
}

fn sparse_matmul(b: &mut Builder, n: &Node) -> Result<Value> {
    product(b, n, Flip::Transpose, Some(DType::F32))
}

fn batch_matmul(b: &mut Builder, n: &Node) -> Result<Value> {
    product(b, n, Flip::Adjoint, None)
}

fn batch_matmul_v3(b: &mut Builder, n: &Node) -> Result<Value> {
    product(b, n, Flip::Adjoint, Some(n.attr("Tout")?))
}

/// `dtype` is the result's, where it may differ from the operands'.
fn product(b: &mut Builder, n: &Node, flip: Flip, dtype: Option<DType>) -> Result<Value> {
    let [x, y] = n.inputs()?;
    let [x_attr, y_attr] = flip.attr_names();
    let flips_x = n.flag(x_attr)?;
    let flips_y = n.flag(y_attr)?;
    let dtype = dtype.unwrap_or(b.dtype(x));

    let in_float = dtype == DType::I32
        && known_depth(b, y, flips_y)
            .is_some_and(|depth| is_exact_in_float(b.dtype(x), b.dtype(y), depth));
    let working_dtype = if in_float { DType::F32 } else { dtype };
    let mut x = b.cast(x, working_dtype)?;
    let mut y = b.cast(y, working_dtype)?;

    if flips_x && flip == Flip::Adjoint {
        x = b.conjugate(x)?;
    }
    if flips_y && flip == Flip::Adjoint {
        y = b.conjugate(y)?;
    }

    let options = attrs![ADJ_X = flips_x, ADJ_Y = flips_y];
    let result = b.emit(Code::BatchMatmul, &[x, y], options)?;
    b.cast(result, dtype)
}

/// The length of the axis that is summed over, as the right operand has it.
fn known_depth(b: &Builder, y: Value, is_flipped: bool) -> Option<i64> {
    match b.ty(y).dims.as_deref()? {
        [.., depth] if is_flipped => depth.value(),
        [.., depth, _] => depth.value(),
        _ => None,
    }
}

/// Whether float32, which has a fast kernel, holds every sum of `depth` products of such integers.
fn is_exact_in_float(x: DType, y: DType, depth: i64) -> bool {
    let Some(greatest_x) = greatest_magnitude(x) else {
        return false;
    };
    let Some(greatest_y) = greatest_magnitude(y) else {
        return false;
    };
    depth <= (1 << f32::MANTISSA_DIGITS) / (greatest_x * greatest_y)
}

/// Of an 8-bit integer.
fn greatest_magnitude(dtype: DType) -> Option<i64> {
    match dtype {
        DType::I8 => Some(128),
        DType::U8 => Some(255),
        _ => None,
    }
}
