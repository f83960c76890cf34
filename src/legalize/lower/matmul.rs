//! Matrix products.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MatMul", |b, n| product(b, n, ["transpose_a", "transpose_b"])).ignoring(&["grad_a", "grad_b"]),
        one("BatchMatMul BatchMatMulV2", |b, n| product(b, n, ["adj_x", "adj_y"])).ignoring(&["grad_x", "grad_y"]),
    ]
}

fn product(b: &mut Builder, n: &Node, transposes: [&str; 2]) -> Result<Value> {
    b.emit(Code::BatchMatmul, &n.inputs::<2>()?, attrs![ADJ_X = n.flag(transposes[0])?, ADJ_Y = n.flag(transposes[1])?])
}
