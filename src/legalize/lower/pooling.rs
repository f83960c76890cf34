//! Pooling.

mod unpool;

use super::layout::{Border, Layout};
use super::prelude::*;
use super::windows::{Sliding, Windows};

pub(in crate::legalize) fn rows() -> Vec<Lowering> {
    vec![
        one("MaxPool", |b, n| {
            pool_2d(
                b,
                n,
                Code::MaxPool2d,
                n.input()?,
                [n.attr("ksize")?, n.attr("strides")?],
            )
        }),
        one("MaxPoolV2", |b, n| {
            let [x, size, strides] = n.inputs()?;
            pool_2d(b, n, Code::MaxPool2d, x, constant_window(b, size, strides)?)
        }),
        one("AvgPool", |b, n| {
            pool_2d(
                b,
                n,
                Code::AveragePool2d,
                n.input()?,
                [n.attr("ksize")?, n.attr("strides")?],
            )
        }),
        one("MaxPool3D", |b, n| pool_3d(b, n, Code::MaxPool2d)),
        one("AvgPool3D", |b, n| pool_3d(b, n, Code::AveragePool2d)),
        one("AvgPoolGrad", unpool::average::<2>),
        one("AvgPool3DGrad", unpool::average::<3>),
        one("MaxPoolGrad", |b, n| {
            unpool::max::<2>(b, n, n.inputs()?, [n.attr("ksize")?, n.attr("strides")?])
        }),
        one("MaxPoolGradV2", |b, n| {
            let [operands @ .., size, strides] = n.inputs::<5>()?;
            unpool::max::<2>(b, n, operands, constant_window(b, size, strides)?)
        }),
        one("MaxPool3DGrad", |b, n| {
            unpool::max::<3>(b, n, n.inputs()?, [n.attr("ksize")?, n.attr("strides")?])
        }),
        one("MaxPoolGradWithArgmax", unpool::by_positions)
            .ignoring(&["ksize", "strides", "padding"]),
    ]
}

fn constant_window(b: &Builder, size: Value, strides: Value) -> Result<[Vec<i64>; 2]> {
    Ok([
        b.known_ints(size, "the window's size")?,
        b.known_ints(strides, "the strides")?,
    ])
}

/// A window's size and course, from lists with an entry for each of the node's axes.
fn window_steps<const N: usize>(
    n: &Node,
    layout: Layout<N>,
    [size, strides]: [Vec<i64>; 2],
) -> Result<([i64; N], Sliding<N>)> {
    let sliding = Sliding {
        strides: layout.spatial("strides", &strides, 1)?,
        dilations: [1; N],
        border: layout.border(n)?,
    };
    Ok((layout.spatial("ksize", &size, 1)?, sliding))
}

/// For integers that the pooling kernel's floats would round.
fn exact_max_pool(b: &mut Builder, x: Value, size: [i64; 2], sliding: Sliding<2>) -> Result<Value> {
    let (windows, channels) = (Windows::over(b, x, size, sliding)?, b.dim(x, 3)?);
    let taps = windows.read(b, x, f64::NEG_INFINITY)?;
    let maxima = b.reduce(Code::ReduceMax, taps, &[2], false)?;
    windows.image(b, maxima, channels)
}

fn pool(
    b: &mut Builder,
    code: Code,
    x: Value,
    size: [i64; 2],
    strides: [i64; 2],
    border: Border<2>,
) -> Result<Value> {
    if code == Code::MaxPool2d && matches!(b.dtype(x), DType::I32 | DType::I64) {
        return exact_max_pool(
            b,
            x,
            size,
            Sliding {
                strides,
                dilations: [1; 2],
                border,
            },
        );
    }
    // Only MaxPool has explicit padding.
    let (x, padding) = border.apply(b, x, f64::NEG_INFINITY)?;
    if size == [1, 1] && strides == [1, 1] {
        return Ok(x);
    }
    let options = attrs![
        PADDING = padding,
        FILTER_HEIGHT = size[0],
        FILTER_WIDTH = size[1],
        STRIDE_H = strides[0],
        STRIDE_W = strides[1]
    ];
    b.emit(code, &[x], options)
}

fn pool_2d(
    b: &mut Builder,
    n: &Node,
    code: Code,
    x: Value,
    [size, strides]: [Vec<i64>; 2],
) -> Result<Value> {
    let layout = Layout::of(n)?;
    let (x, border) = (layout.enter(b, x)?, layout.border(n)?);
    let in_order = |list: &[i64]| {
        layout
            .order()
            .iter()
            .map(|&axis| list.get(axis).copied())
            .collect::<Option<Vec<_>>>()
    };
    let y = match in_order(&size).as_deref() {
        Some(&[1, 1, 1, run]) if run > 1 && size == strides && code == Code::MaxPool2d => {
            pool_channels(b, x, run)?
        }
        _ => pool(
            b,
            code,
            x,
            layout.spatial("ksize", &size, 1)?,
            layout.spatial("strides", &strides, 1)?,
            border,
        )?,
    };
    layout.leave(b, y)
}

/// The greatest of each `run` of channels.
fn pool_channels(b: &mut Builder, x: Value, run: i64) -> Result<Value> {
    let channels = b.dim(x, 3)?;
    let extents = [
        b.dim(x, 0)?,
        b.dim(x, 1)?,
        b.dim(x, 2)?,
        b.floor_div(channels, run)?,
        b.int(run),
    ];
    let runs = b.reshape_by(x, &extents)?;
    b.reduce(Code::ReduceMax, runs, &[4], false)
}

/// Pools each plane, and then across the planes. That holds for averages too, since a clipped window is still a box.
fn pool_3d(b: &mut Builder, n: &Node, code: Code) -> Result<Value> {
    let layout = Layout::<3>::of(n)?;
    let (size, strides, x) = (
        layout.steps(n, "ksize")?,
        layout.steps(n, "strides")?,
        layout.enter(b, n.input()?)?,
    );
    let Border::Implied(padding) = layout.border(n)? else {
        bail!("its padding cannot be explicit")
    };
    let (batch, depth, channels) = (b.dim(x, 0)?, b.dim(x, 1)?, b.dim(x, 4)?);
    let extents = [b.mul(batch, depth)?, b.dim(x, 2)?, b.dim(x, 3)?, channels];
    let planes = b.reshape_by(x, &extents)?;
    let planes = pool(
        b,
        code,
        planes,
        [size[1], size[2]],
        [strides[1], strides[2]],
        Border::Implied(padding),
    )?;
    let (height, width) = (b.dim(planes, 1)?, b.dim(planes, 2)?);
    let area = b.mul(height, width)?;
    let stacks = b.reshape_by(planes, &[batch, depth, area, channels])?;
    let stacks = pool(
        b,
        code,
        stacks,
        [size[0], 1],
        [strides[0], 1],
        Border::Implied(padding),
    )?;
    let depth = b.dim(stacks, 1)?;
    let y = b.reshape_by(stacks, &[batch, depth, height, width, channels])?;
    layout.leave(b, y)
}
