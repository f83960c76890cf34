//! Ops that reduce axes.

use super::prelude::*;

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Sum", |b, n| reduce(b, n, Code::Sum)),
        one("Mean", |b, n| reduce(b, n, Code::Mean)),
        one("Prod", |b, n| reduce(b, n, Code::ReduceProd)),
        one("Max", |b, n| reduce(b, n, Code::ReduceMax)),
        one("Min", |b, n| reduce(b, n, Code::ReduceMin)),
        one("Any", |b, n| reduce(b, n, Code::ReduceAny)),
        one("All", |b, n| reduce(b, n, Code::ReduceAll)),
    ]
}

fn reduce(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    b.emit(code, n.all_inputs(), attrs![KEEP_DIMS = n.flag("keep_dims")?])
}
