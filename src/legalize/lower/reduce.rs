//! Ops that reduce axes.

mod scan;

use super::layout::channels_first;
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
        one("Cumsum", |b, n| {
            b.emit(
                Code::Cumsum,
                n.all_inputs(),
                attrs![
                    EXCLUSIVE = n.flag("exclusive")?,
                    REVERSE = n.flag("reverse")?
                ],
            )
        }),
        one("Cumprod", scan::cumprod),
        one("CumulativeLogsumexp", scan::cumulative_logsumexp),
        one("EuclideanNorm", euclidean_norm),
        one("L2Loss", l2_loss),
        one("BiasAddGrad", bias_add_grad),
    ]
}

fn reduce(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let ([x, axes], keep_dims) = (n.inputs()?, n.flag("keep_dims")?);
    if b.ty(axes).count() == Some(0) {
        Ok(x)
    } else {
        b.emit(code, &[x, axes], attrs![KEEP_DIMS = keep_dims])
    }
}

fn euclidean_norm(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, axes] = n.inputs()?;
    let dtype = b.dtype(x);
    if dtype.is_integer() {
        unsupported!("TFLite has no exact square root of integers");
    }
    let sizes = if dtype.is_complex() {
        b.apply(Code::ComplexAbs, &[x])?
    } else {
        x
    };
    let squares = b.square(sizes)?;
    let sum = b.emit(
        Code::Sum,
        &[squares, axes],
        attrs![KEEP_DIMS = n.flag("keep_dims")?],
    )?;
    let norm = b.sqrt(sum)?;
    b.cast(norm, dtype)
}

fn l2_loss(b: &mut Builder, n: &Node) -> Result<Value> {
    let mut squares = b.square(n.input()?)?;
    if b.ty(squares).rank().is_none() {
        squares = b.reshape_to(squares, &[-1])?;
    }
    let axes: Vec<_> = (0..b.rank(squares)? as i64).collect();
    let total = if axes.is_empty() {
        squares
    } else {
        b.reduce(Code::Sum, squares, &axes, false)?
    };
    b.div(total, 2.0)
}

fn bias_add_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let rank = b.rank(n.input()?)? as i64;
    ensure!(rank >= 2, "it needs at least two axes");
    let channels = if channels_first(n)? { 1 } else { rank - 1 };
    let axes: Vec<_> = (0..rank).filter(|&axis| axis != channels).collect();
    b.reduce(Code::Sum, n.input()?, &axes, false)
}
