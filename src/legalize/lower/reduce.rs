//! Ops that reduce axes.

use super::layout::channels_first;
use super::prelude::*;
use crate::compose::scan::{self, Scan};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("Sum", |b, n| reduce(b, n, Code::Sum)),
        one("Mean", |b, n| reduce(b, n, Code::Mean)),
        one("Prod", |b, n| reduce(b, n, Code::ReduceProd)),
        one("Max", |b, n| reduce(b, n, Code::ReduceMax)),
        one("Min", |b, n| reduce(b, n, Code::ReduceMin)),
        one("Any", |b, n| reduce(b, n, Code::ReduceAny)),
        one("All", |b, n| reduce(b, n, Code::ReduceAll)),
        one("Cumsum", cumsum),
        one("Cumprod", |b, n| scan_with(b, n, scan::cumprod)),
        one("CumulativeLogsumexp", |b, n| {
            scan_with(b, n, scan::cumulative_logsumexp)
        }),
        one("EuclideanNorm", euclidean_norm),
        one("L2Loss", l2_loss),
        one("BiasAddGrad", bias_add_grad),
    ]
}

fn reduce(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let [x, axes] = n.inputs()?;
    let keep_dims = n.flag("keep_dims")?;
    if b.ty(axes).count() == Some(0) {
        return Ok(x);
    }
    b.emit(code, &[x, axes], attrs![KEEP_DIMS = keep_dims])
}

fn cumsum(b: &mut Builder, n: &Node) -> Result<Value> {
    let options = attrs![
        EXCLUSIVE = n.flag("exclusive")?,
        REVERSE = n.flag("reverse")?
    ];
    b.emit(Code::Cumsum, n.all_inputs(), options)
}

fn scan_with(
    b: &mut Builder,
    n: &Node,
    compute: fn(&mut Builder, Value, &Scan) -> Result<Value>,
) -> Result<Value> {
    let [x, axis] = n.inputs()?;
    let mut scan = Scan::along(b, x, b.known_int(axis, "the axis")?)?;
    scan.exclusive = n.flag("exclusive")?;
    scan.reverse = n.flag("reverse")?;
    compute(b, x, &scan)
}

fn euclidean_norm(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, axes] = n.inputs()?;
    let dtype = b.dtype(x);
    if dtype.is_integer() {
        unsupported!("TFLite has no exact square root of integers");
    }

    let reals = if dtype.is_complex() {
        b.apply(Code::ComplexAbs, &[x])?
    } else {
        x
    };
    let squares = b.square(reals)?;
    let options = attrs![KEEP_DIMS = n.flag("keep_dims")?];
    let sum = b.emit(Code::Sum, &[squares, axes], options)?;
    let norm = b.sqrt(sum)?;
    b.cast(norm, dtype)
}

/// Half the sum of all squares.
fn l2_loss(b: &mut Builder, n: &Node) -> Result<Value> {
    let squares = b.square(n.input()?)?;
    let total = sum_all(b, squares)?;
    b.div(total, 2.0)
}

fn sum_all(b: &mut Builder, mut x: Value) -> Result<Value> {
    if b.ty(x).rank().is_none() {
        x = b.flatten(x)?;
    }
    let axes: Vec<_> = (0..b.rank(x)? as i64).collect();
    if axes.is_empty() {
        return Ok(x);
    }
    b.reduce(Code::Sum, x, &axes, false)
}

/// Sums over every axis but the channels.
fn bias_add_grad(b: &mut Builder, n: &Node) -> Result<Value> {
    let gradient = n.input()?;
    let rank = b.rank(gradient)? as i64;
    ensure!(rank >= 2, "it needs at least two axes");

    let channel_axis = if channels_first(n)? { 1 } else { rank - 1 };
    let axes: Vec<_> = (0..rank).filter(|&axis| axis != channel_axis).collect();
    b.reduce(Code::Sum, gradient, &axes, false)
}
